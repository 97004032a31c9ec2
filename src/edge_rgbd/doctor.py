"""The checks of `edge-rgbd doctor`: which backends and cameras work here, and what a model file contains.

A model is an exported ONNX file, and a backend is a library that executes it.
"""

import os
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.metadata import distributions
from pathlib import Path
from typing import Literal

from edge_rgbd.errors import UnavailableError, explaining_missing_extras, one_line
from edge_rgbd.hardware import describe_machine
from edge_rgbd.model_format.contract import ModelInfo
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.runtime.backends.onnxruntime import open_session
from edge_rgbd.runtime.backends.onnxruntime_import import import_onnxruntime
from edge_rgbd.runtime.backends.tensorrt import gpu, library
from edge_rgbd.runtime.parity import examples
from edge_rgbd.sources.opengl import check_opengl

_USB_DEVICES = Path("/sys/bus/usb/devices")
_USB_NODES = Path("/dev/bus/usb")
# For each camera: its driver's Python module, its USB vendor ID, and the prefixes of its USB product IDs.
_CAMERAS = {
    "kinect": ("freenect", "045e", ("02ae", "02bf", "02b0", "02c2")),
    "azure-kinect": ("pyk4a", "045e", ("097c", "097d")),
    "realsense": ("pyrealsense2", "8086", ("0a", "0b")),
}


@dataclass(frozen=True)
class Finding:
    """Whether one backend or camera works on this machine."""

    name: str
    works: bool
    detail: str
    """What was found, such as a version, if it works. Otherwise, the cause and how to fix it."""

    @classmethod
    def from_probe(cls, name: str, probe: Callable[[], str]) -> "Finding":
        """Call `probe`, and record the text that it returns, or its error if a package or device is unavailable."""
        try:
            return cls(name, True, probe())
        except (UnavailableError, ImportError, OSError) as error:
            return cls(name, False, one_line(error))


@dataclass(frozen=True)
class ModelDescription:
    """A model file and its metadata. `has_examples` says whether the `parity.npz` of its export is beside it."""

    path: str
    size_bytes: int
    sha256: str
    has_examples: bool
    info: ModelInfo


@dataclass(frozen=True)
class DoctorReport:
    """Everything that `doctor` prints. `model` is None if no model file was given."""

    machine: dict[str, str]
    backends: list[Finding]
    cameras: list[Finding]
    model: ModelDescription | None
    kind: Literal["doctor"] = "doctor"


def examine(path: str | Path | None = None) -> DoctorReport:
    """Check every backend and camera driver, and describe the model file at `path` if one is given."""
    description = None
    if path:
        model = ModelFile.read(path)
        has_examples = model.path.with_name(examples.FILE_NAME).exists()
        description = ModelDescription(str(model.path), len(model.content), model.sha256, has_examples, model.info)
    cameras = [_examine_camera(name) for name in _CAMERAS]
    for name, module in (("ros", "rclpy"), ("bags", "rosbags")):
        cameras.append(Finding.from_probe(name, partial(_probe_import, module)))
    # The fastest backend comes first.
    probes = {
        "tensorrt": _probe_tensorrt,
        "cuda": _probe_cuda,
        "openvino": _probe_openvino,
        "onnxruntime": _probe_onnxruntime,
    }
    backends = [Finding.from_probe(name, probe) for name, probe in probes.items()]
    return DoctorReport(describe_machine(), backends, cameras, description)


def _probe_tensorrt() -> str:
    trt = library.import_tensorrt()
    version = library.format_version(trt)
    try:
        with closing(gpu.open_gpu()) as device:
            library.create_object(trt, "Builder")
            return f"{version} on {device.name}, through {device.library}"
    except UnavailableError as error:
        raise UnavailableError(f"{version} is installed, but cannot run engines: {error}") from error


def _probe_cuda() -> str:
    _probe_onnxruntime()
    from onnx import TensorProto, helper

    # ONNX Runtime lists its CUDA provider even if the CUDA libraries cannot load, so open a session to find out.
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "probe", [x], [y])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    return open_session(model.SerializeToString(), cuda=True).get_providers()[0]


def _probe_openvino() -> str:
    from edge_rgbd.runtime.backends.openvino import import_openvino

    openvino = import_openvino()
    return f"{openvino.__version__} on {openvino.Core().get_property('CPU', 'FULL_DEVICE_NAME').strip()}"


def _probe_onnxruntime() -> str:
    installed = {(package.name or "").lower().replace("_", "-") for package in distributions()}
    if {"onnxruntime", "onnxruntime-gpu"} <= installed:
        raise UnavailableError(
            "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other. Run: "
            "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"
        )
    return import_onnxruntime().__version__


def _examine_camera(name: str) -> Finding:
    """Check that a camera's driver is installed, and then that the camera is connected and can be opened."""
    module, vendor, products = _CAMERAS[name]
    if not (driver := Finding.from_probe(name, partial(_probe_import, module))).works:
        return driver
    findings = [Finding.from_probe(name, partial(_probe_usb_camera, module, vendor, products))]
    # Playing an Azure Kinect recording also needs OpenGL, so it is checked even when no camera is connected.
    if name == "azure-kinect" and sys.platform == "linux":
        findings.append(Finding.from_probe(name, check_opengl))
    return Finding(name, all(each.works for each in findings), "; ".join(each.detail for each in findings))


def _probe_import(module: str) -> str:
    with explaining_missing_extras():
        import_module(module)
    return f"{module} is installed"


def _probe_usb_camera(module: str, vendor: str, products: tuple[str, ...]) -> str:
    """Raise `UnavailableError` unless a matching USB device is connected and this user may read and write it."""
    nodes = []
    for device in (path.parent for path in _USB_DEVICES.glob("*/idVendor")):
        maker, product, bus, number = (
            (device / name).read_text().strip() for name in ("idVendor", "idProduct", "busnum", "devnum")
        )
        if maker == vendor and product.startswith(products):
            nodes.append(_USB_NODES / bus.zfill(3) / number.zfill(3))
    if not nodes:
        raise UnavailableError(
            f"{module} is installed, but its camera is not connected by USB: check its cable and power"
        )
    if not all(os.access(node, os.R_OK | os.W_OK) for node in nodes):
        rule = f'SUBSYSTEM=="usb", ATTR{{idVendor}}=="{vendor}", MODE="0660", GROUP="plugdev"'
        raise UnavailableError(
            f"connected, but this user has no permission to open it. Run: echo '{rule}' | sudo tee "
            f"/etc/udev/rules.d/60-{module}.rules"
            " && sudo usermod -aG plugdev $USER && sudo udevadm control --reload, then log in again and reconnect it"
        )
    return f"connected, through {module}"
