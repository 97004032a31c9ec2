"""The result of `export`."""

from dataclasses import dataclass
from typing import Literal

from edge_rgbd.model_format.contract import ModelInfo, Thresholds
from edge_rgbd.runtime.parity.compare import ParityReport


@dataclass(frozen=True)
class ExportReport:
    """The result of an export, which is also saved as `report.json`.

    Attributes:
        passed: Whether the file passed the parity gate.
        model: The path of the model file, or None if the gate failed.
        size_bytes: The size of the model file.
        info: The model file's metadata.
        original_thresholds: The run's thresholds. An int8 file has its own, which are in `info`.
        split: The split that the gate's crops came from: `test`, or `calibration` if there are no test crops.
        tensorrt: A sentence that says how far TensorRT has checked the file. None for the `cpu` target.
        parity: Every comparison that the gate made.
        advice: What to try next, or None if the gate passed.
    """

    passed: bool
    model: str | None
    size_bytes: int
    info: ModelInfo
    original_thresholds: Thresholds
    split: str
    tensorrt: str | None
    parity: ParityReport
    advice: str | None
    kind: Literal["export"] = "export"
