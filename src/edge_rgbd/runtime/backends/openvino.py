"""The `openvino` backend, which runs a model on the CPU."""

import sys
import threading
from typing import Any

import numpy as np

from edge_rgbd.errors import InputError, UnavailableError, explaining_missing_extras, one_line
from edge_rgbd.model_format.contract import Arrays
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.runtime.backends.base import run_in_batches, saturates_on_cpu

# The batch sizes to compile for. A fixed size runs faster than a dynamic one, but each needs its own copy of the
# weights.
_COMPILED_SIZES = (1, 4)


def import_openvino() -> Any:
    """Import OpenVINO with its telemetry turned off, or raise `UnavailableError` if it is not installed."""
    # Importing OpenVINO sends usage data to Intel, unless its telemetry package appears to be missing.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    with explaining_missing_extras():
        import openvino

    return openvino


class _Compiled:
    """The model, compiled for one fixed batch size."""

    def __init__(self, compiled: Any, outputs: tuple[str, ...]) -> None:
        self._request = compiled.create_infer_request()
        # With fixed shapes the request keeps its buffers, so views of them are made once.
        self._inputs = [tensor.data for tensor in self._request.input_tensors]
        self._outputs = dict(zip(outputs, (tensor.data for tensor in self._request.output_tensors), strict=True))

    def run(self, rgb: np.ndarray, normals: np.ndarray) -> Arrays:
        count = len(rgb)
        self._inputs[0][:count], self._inputs[1][:count] = rgb, normals
        try:
            self._request.infer(share_outputs=True)
        except RuntimeError as error:
            raise UnavailableError(f"the openvino backend failed: {one_line(error)}") from error
        return {name: values[:count].copy() for name, values in self._outputs.items()}


class OpenVinoBackend:
    """Runs a model with OpenVINO on the CPU. Calls from several threads run one at a time."""

    name = "openvino"

    def __init__(self, model: ModelFile) -> None:
        openvino = import_openvino()
        self._model = model
        self._core = openvino.Core()
        self._lock = threading.Lock()
        self._compiled = {size: self._compile(size) for size in _COMPILED_SIZES}
        self.details = {
            "openvino": openvino.__version__,
            "device": self._core.get_property("CPU", "FULL_DEVICE_NAME").strip(),
        }

    def _compile(self, size: int) -> _Compiled:
        try:
            graph = self._core.read_model(self._model.content)
            graph.reshape({name: [size, *shape] for name, shape in self._model.input_shapes.items()})
            # By default OpenVINO uses bf16 where the CPU has it, which would also round distances and thresholds.
            settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
            if saturates_on_cpu(self._model.info):
                settings["LP_TRANSFORMS_MODE"] = "NO"
            return _Compiled(self._core.compile_model(graph, "CPU", settings), self._model.outputs)
        except RuntimeError as error:
            raise InputError(f"{self._model.path}: openvino cannot load it: {one_line(error)}") from error

    def run(self, rgb: np.ndarray, normals: np.ndarray) -> Arrays:
        """Return the graph's outputs by name, for contiguous uint8 batches [N, H, W, 3]."""
        with self._lock:
            if not self._compiled:
                raise UnavailableError("the openvino backend is closed")
            return run_in_batches(self._run, rgb, normals, _COMPILED_SIZES[-1])

    def _run(self, rgb: np.ndarray, normals: np.ndarray) -> Arrays:
        if len(rgb) in self._compiled:
            return self._compiled[len(rgb)].run(rgb, normals)
        return run_in_batches(self._compiled[1].run, rgb, normals, 1)

    def close(self) -> None:
        """Release the compiled models."""
        with self._lock:
            self._compiled.clear()
