"""RGB-D object recognition that can reject an input instead of labelling it.

The public names are imported on first use, so a robot that only runs a model never imports PyTorch.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from edge_rgbd.errors import explaining_missing_extras, has_extra

if TYPE_CHECKING:
    from edge_rgbd.errors import InputError
    from edge_rgbd.finding.search import Search
    from edge_rgbd.robot.tracking import Tracker
    from edge_rgbd.runs.run import load_run as load_run
    from edge_rgbd.runtime.recognizer import Detection, Prediction, Recognizer
    from edge_rgbd.sources.feed import open_source
    from edge_rgbd.vision.camera import Camera
    from edge_rgbd.vision.frame import Frame

__all__ = [
    "Camera",
    "Detection",
    "Frame",
    "InputError",
    "Prediction",
    "Recognizer",
    "Search",
    "Tracker",
    "open_source",
]
# A star import loads every name listed here, and `load_run` needs packages that a robot does not have.
if has_extra("train"):
    __all__ += ["load_run"]

# ONNX Runtime sends usage telemetry unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_MODULE_OF_NAME = {
    "Camera": "vision.camera",
    "Detection": "runtime.recognizer",
    "Frame": "vision.frame",
    "Search": "finding.search",
    "Tracker": "robot.tracking",
    "open_source": "sources.feed",
    "InputError": "errors",
    "Prediction": "runtime.recognizer",
    "Recognizer": "runtime.recognizer",
    "load_run": "runs.run",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with explaining_missing_extras():
        return getattr(import_module(f"{__name__}.{_MODULE_OF_NAME[name]}"), name)
