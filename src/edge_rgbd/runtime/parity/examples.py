"""Read and write `parity.npz`, which holds example inputs and the PyTorch network's outputs for them.

With that file, a robot can compare its model with the original network without installing PyTorch.
"""

import io
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edge_rgbd.errors import InputError, one_line
from edge_rgbd.files import wrap_os_errors
from edge_rgbd.model_format.contract import Arrays, Thresholds, get_threshold_constant
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.rejection.familiarity import FAMILIARITY

FORMAT = 1
FILE_NAME = "parity.npz"
# Clean crops, crops attacked by projected gradient descent, and crops with an adversarial patch.
SETS = ("clean", "pgd", "patch")


@dataclass(frozen=True)
class ExampleSet:
    """A batch of N examples.

    Attributes:
        rgb: uint8 [N, H, W, 3], the colour inputs.
        normals: uint8 [N, h, w, 3], the colourised depth inputs.
        labels: int [N], the true class indices.
        original: The PyTorch network's outputs, by name.
    """

    rgb: np.ndarray
    normals: np.ndarray
    labels: np.ndarray
    original: Arrays


@dataclass(frozen=True)
class Examples:
    """The contents of `parity.npz`.

    Attributes:
        run_id: Identifies the network that gave the outputs.
        model_sha256: The hash of the model file that was exported with these examples.
        thresholds: The network's thresholds, except for those of checks that are turned off.
        sets: The examples, by the names in `SETS`.
    """

    run_id: str
    model_sha256: str
    thresholds: Thresholds
    sets: dict[str, ExampleSet]

    def to_bytes(self) -> bytes:
        """Return the contents as a compressed `.npz` archive."""
        arrays = {
            "format": np.array(FORMAT),
            "run_id": np.array(self.run_id),
            "model_sha256": np.array(self.model_sha256),
            **{get_threshold_constant(name): np.array(x) for name, x in self.thresholds.items() if x is not None},
        }
        for name, part in self.sets.items():
            fields = {"rgb": part.rgb, "normals": part.normals, "labels": part.labels}
            fields |= part.original
            arrays |= {f"{name}_{field}": values for field, values in fields.items()}
        buffer = io.BytesIO()
        np.savez_compressed(buffer, **arrays)  # type: ignore[arg-type]
        return buffer.getvalue()

    @classmethod
    def read(cls, path: Path, model: ModelFile) -> "Examples":
        """Load the file. Raise `InputError` if it is damaged, of a newer format, or from another run than `model`."""
        try:
            # The archive is read member by member, so a large file of another kind is never loaded.
            with (
                wrap_os_errors(path),
                path.open("rb") as file,
                np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays,
            ):
                if (version := int(arrays["format"])) > FORMAT:
                    raise InputError(f"{path}: format {version} is newer than format {FORMAT}; upgrade edge-rgbd")
                if str(arrays["run_id"]) != model.info.run_id:
                    raise InputError(f"{path}: it belongs to another model than {model.path}; copy both together")
                sets = {
                    name: ExampleSet(
                        rgb=arrays[f"{name}_rgb"],
                        normals=arrays[f"{name}_normals"],
                        labels=arrays[f"{name}_labels"],
                        original={output: arrays[f"{name}_{output}"] for output in model.outputs},
                    )
                    for name in SETS
                }
                keys = {name: get_threshold_constant(name) for name in model.info.thresholds}
                # The familiarity check's threshold is always there, so a file without it is damaged.
                stored = {
                    name: float(arrays[key]) for name, key in keys.items() if key in arrays or name == FAMILIARITY.name
                }
                return cls(model.info.run_id, str(arrays["model_sha256"]), Thresholds(stored), sets)
        except InputError:
            raise
        except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError) as error:
            raise InputError(f"{path}: damaged, or not a parity file ({one_line(error)})") from error
