"""The settings of an export, which come from command-line options or from a TOML file."""

from pathlib import Path
from typing import Annotated

import msgspec

from edge_rgbd.files import read_text, wrap_parse_errors
from edge_rgbd.model_format.contract import Precision, Target

_Count = Annotated[int, msgspec.Meta(ge=1, le=20_000)]


class Recipe(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How to export a run, and how to run the parity gate, which compares the file with the PyTorch network.

    In a TOML file, each count must be from 1 to 20,000.

    Attributes:
        target: What the file is optimised for: `tensorrt` or `cpu`.
        precision: `fp32`, `fp16` or `int8`. None means fp16 for `tensorrt` and int8 for `cpu`.
        backend: What executes the file during the gate: `auto`, `tensorrt`, `cuda`, `openvino` or `onnxruntime`.
        range_crops: How many crops to measure activations on, for int8 ranges or the fp16 overflow check.
        parity_crops: The largest number of clean crops that the gate compares.
        attacked_crops: The number of crops in each of the gate's two attacked sets, PGD and patch.
        attack_steps: Optimisation steps per attack in the gate.
    """

    target: Target = "tensorrt"
    precision: Precision | None = None
    backend: str = "auto"
    range_crops: _Count = 256
    parity_crops: _Count = 1000
    attacked_crops: _Count = 64
    attack_steps: _Count = 20

    @classmethod
    def from_file(cls, path: str | Path) -> "Recipe":
        """Read a recipe from a TOML file whose keys are the attribute names.

        Args:
            path: The file. Case is ignored in it, and a key may have hyphens in place of underscores.

        Returns:
            The recipe, with defaults for the keys that the file leaves out.

        Raises:
            InputError: If the file cannot be read, is not TOML, or has an unknown key or an invalid value.
        """
        with wrap_parse_errors(path):
            # Every valid key and value is lower case, so lowering the text is safe. Hyphens are accepted because the
            # command-line options are spelt with them.
            fields = msgspec.toml.decode(read_text(Path(path), "a settings file").lower())
            return msgspec.convert({key.replace("-", "_"): value for key, value in fields.items()}, cls, strict=False)

    @property
    def chosen_precision(self) -> Precision:
        """The precision to export in: `precision` if it is set, or else the target's default."""
        return self.precision or ("fp16" if self.target == "tensorrt" else "int8")
