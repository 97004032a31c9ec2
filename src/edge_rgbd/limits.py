"""Size limits on inputs. Each limit is checked before memory is allocated for the input."""

from typing import Literal

from edge_rgbd.errors import InputError

FileKind = Literal[
    "a settings file", "a label file", "a list or record", "an image file", "a model file", "a file of tensors"
]

FILE_BYTES: dict[FileKind, int] = {
    # Camera files and export recipes.
    "a settings file": 2**20,
    # The YOLO boxes or polygons of one image.
    "a label file": 2**24,
    # Manifests, split lists, run.json and evaluation.json.
    "a list or record": 2**29,
    "an image file": 2**29,
    # ONNX files and TensorRT engines. The largest model that `export` writes is about 300 MB.
    "a model file": 2**30,
    # Weights, checkpoints and saved attack results.
    "a file of tensors": 2**32,
}

# Each key is also the wording that the error message uses for the quantity.
_LIMITS = {
    # The Azure Kinect's largest colour image has 12.6 million pixels.
    "pixels": 2**25,
    # `cv2.remap` addresses pixels with 16-bit integers.
    "pixels along one side": 32_000,
    "values in an EXR file": 2**28,
    "values in a YAML file": 2**20,
    "classes": 2_000,
    "crops in one call": 2**18,
    "boxes in one frame": 4_096,
    "crops in one training batch": 4_096,
    "crops to compare layers on": 2_048,
    **{f"bytes in {kind}": size for kind, size in FILE_BYTES.items()},
}


def check_limit(count: int, what: str, source: object = "") -> None:
    """Raise `InputError` if `count` exceeds the limit on `what`. The message starts with `source`, if there is one."""
    if count > _LIMITS[what]:
        raise InputError(f"{f'{source}: ' if source else ''}{count:,} {what}; the limit is {_LIMITS[what]:,}")
