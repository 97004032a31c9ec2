"""Read and validate a model file, which is the ONNX file that `edge-rgbd export` writes.

The file is read once. Backends are given the validated bytes, never the path.
"""

import base64
import zlib
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from edge_rgbd.errors import InputError
from edge_rgbd.files import compute_sha256, from_versioned_json, read_bytes
from edge_rgbd.limits import check_limit
from edge_rgbd.model_format.checksum import append_checksum, make_mismatch_error, verify_checksum
from edge_rgbd.model_format.contract import (
    CHECKSUM_KEY,
    EXAMPLES_KEY,
    FORMAT,
    INPUTS,
    METADATA_KEY,
    PROBES_KEY,
    REQUIRED_OUTPUTS,
    ModelInfo,
)
from edge_rgbd.vision import crops

FILE_NAME = "model.onnx"


@dataclass(frozen=True)
class ModelFile:
    """A validated model file, held in memory.

    Attributes:
        path: Where the file was read from, or where it will be written.
        content: The file's bytes.
        info: The file's metadata.
        encoded_probes: A few synthetic test crops as text, which `decode_probes` reads.
        outputs: The names of the graph's outputs, in the graph's order.
        encoded_examples: The embeddings of some crops as text, which `read_examples` decodes. It may be empty.
    """

    path: Path
    content: bytes
    info: ModelInfo
    encoded_probes: str
    outputs: tuple[str, ...]
    encoded_examples: str = ""

    @classmethod
    def read(cls, path: str | Path) -> "ModelFile":
        """Read a model file, or the `model.onnx` in a directory. Raise `InputError` if it is missing or invalid."""
        path = Path(path)
        path = path / FILE_NAME if path.is_dir() else path
        return cls.from_bytes(read_bytes(path, "a model file"), path)

    @classmethod
    def from_bytes(cls, content: bytes, path: Path) -> "ModelFile":
        """Validate the checksum, metadata and graph of a serialised model. `path` is only recorded, and not read.

        Raises:
            InputError: If the content is damaged, was not written by `export`, or needs a newer edge-rgbd.
        """
        verified = verify_checksum(content, path)
        try:
            proto = _load_schema().ModelProto.FromString(content)
        except DecodeError as error:
            raise InputError(f"{path}: not an ONNX file, or a truncated one") from error
        metadata = {entry.key: entry.value for entry in proto.metadata_props}
        if CHECKSUM_KEY in metadata and not verified:
            raise make_mismatch_error(path)
        if METADATA_KEY not in metadata:
            raise InputError(f"{path}: no {METADATA_KEY} metadata; expected a file from `edge-rgbd export`")
        info = from_versioned_json(metadata[METADATA_KEY], ModelInfo, newest=FORMAT, path=path)
        if info.preprocessing.version > crops.BOTH_BY_TILE:
            raise InputError(f"{path}: it needs preprocessing version {info.preprocessing.version}; upgrade edge-rgbd")
        outputs = tuple(value.name for value in proto.graph.output)
        model = cls(path, content, info, metadata.get(PROBES_KEY, ""), outputs, metadata.get(EXAMPLES_KEY, ""))
        _check_graph(proto, model)
        return model

    @cached_property
    def sha256(self) -> str:
        """The SHA-256 of the whole file, in hexadecimal."""
        return compute_sha256(self.content)

    @property
    def input_shapes(self) -> dict[str, tuple[int, int, int]]:
        """The (height, width, channels) of each input, by name. The batch axis is left out."""
        sides = (self.info.preprocessing.color_px, self.info.preprocessing.normals_px)
        return {name: (side, side, 3) for name, side in zip(INPUTS, sides, strict=True)}

    def decode_probes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the synthetic test crops that the file carries, as uint8 [N, H, W, 3] colour and normals.

        They are used to check a backend when there is no `parity.npz` beside the file.

        Raises:
            InputError: If the crops are missing or damaged.
        """
        try:
            rgb, normals = (
                np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8).reshape(-1, *shape)
                for text, shape in zip(self.encoded_probes.split(), self.input_shapes.values(), strict=True)
            )
        except (ValueError, zlib.error) as error:
            raise InputError(f"{self.path}: its {PROBES_KEY} metadata is missing or damaged") from error
        return rgb, normals


def seal(content: bytes) -> bytes:
    """Give a model a new checksum, in place of any that it had. Use this after editing a model file on purpose.

    Args:
        content: A serialised ONNX model.

    Returns:
        The same model, serialised, with a matching checksum as its last metadata entry.

    Raises:
        google.protobuf.message.DecodeError: If `content` is not a serialised ONNX model.
    """
    proto = _load_schema().ModelProto.FromString(content)
    for entry in [entry for entry in proto.metadata_props if entry.key == CHECKSUM_KEY]:
        proto.metadata_props.remove(entry)
    return append_checksum(proto.SerializeToString())


def encode_probes(rgb: np.ndarray, normals: np.ndarray) -> str:
    """Encode uint8 test crops as text for the file's metadata. `ModelFile.decode_probes` reads them."""
    return " ".join(base64.b64encode(zlib.compress(images.tobytes())).decode() for images in (rgb, normals))


@cache
def _load_schema() -> Any:
    """Load only ONNX's protobuf classes. Importing the whole `onnx` package would double a robot's start-up time."""
    package = find_spec("onnx")
    spec = PathFinder.find_spec("onnx_ml_pb2", package.submodule_search_locations if package else [])
    assert spec and spec.loader
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


def _check_graph(proto: Any, model: ModelFile) -> None:
    """Raise `InputError` unless the graph is self-contained and finite, and fits its metadata and size limits."""
    graph, info, path = proto.graph, model.info, model.path
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    if any(x.data_location == x.EXTERNAL for x in (*graph.initializer, *(attribute.t for attribute in attributes))):
        raise InputError(f"{path}: it points to external data; a model file holds its own weights")
    # Subgraphs, functions, sparse tensors and custom operators could hide external data or load a runtime plug-in.
    nested = any(x.type in (x.GRAPH, x.GRAPHS, x.TENSORS, x.SPARSE_TENSOR, x.SPARSE_TENSORS) for x in attributes)
    if nested or proto.functions or graph.sparse_initializer or any(node.domain for node in graph.node):
        raise InputError(f"{path}: it has subgraphs, sparse tensors or custom operators, which `export` never writes")
    # Non-finite weights must be caught here: a runtime's ReLU turns NaN into 0, so the outputs would not reveal them.
    for tensor in graph.initializer:
        kind = {tensor.FLOAT: np.float32, tensor.FLOAT16: np.float16}.get(tensor.data_type)
        if kind and not np.isfinite(np.frombuffer(tensor.raw_data, kind)).all():
            raise InputError(f"{path}: damaged ({tensor.name} is not finite)")
    inputs = tuple(value.name for value in graph.input)
    if inputs != INPUTS or not set(REQUIRED_OUTPUTS) <= set(model.outputs):
        raise InputError(f"{path}: the graph maps {inputs} to {model.outputs}; expected {INPUTS} to {REQUIRED_OUTPUTS}")
    *shapes, widths = (
        tuple(axis.dim_value for axis in value.type.tensor_type.shape.dim[1:])
        for value in (*graph.input, graph.output[model.outputs.index("logits")])
    )
    if widths != (len(info.classes),):
        raise InputError(f"{path}: its metadata names {len(info.classes)} classes, but its logits have {list(widths)}")
    if shapes != list(model.input_shapes.values()):
        raise InputError(f"{path}: its inputs are {shapes}, which is not what its metadata says")
    check_limit(len(info.classes), "classes", path)
    check_limit(max(height * width for height, width, _ in shapes), "pixels", path)
