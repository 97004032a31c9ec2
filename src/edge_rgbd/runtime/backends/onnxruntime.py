"""The backends that use ONNX Runtime: `onnxruntime` on the CPU, and `cuda` on a GPU."""

import os
from typing import Any

import numpy as np

from edge_rgbd.errors import InputError, UnavailableError, one_line
from edge_rgbd.hardware import core_count, offline_cores
from edge_rgbd.model_format.contract import Arrays
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.runtime.backends.base import run_in_batches, saturates_on_cpu
from edge_rgbd.runtime.backends.onnxruntime_import import import_onnxruntime

_CUDA_PROVIDER = "CUDAExecutionProvider"
# ONNX Runtime's log severity level for errors.
_ERRORS_ONLY = 3


def open_session(content: bytes, *, cuda: bool, int8_kernels: bool = True) -> Any:
    """Return an `InferenceSession` for the ONNX file's bytes, on the provider that was asked for and no other.

    Without `int8_kernels`, values are still rounded to int8, but the layers between are computed in fp32.
    """
    onnxruntime = import_onnxruntime()
    if cuda and _CUDA_PROVIDER not in onnxruntime.get_available_providers():
        raise UnavailableError(
            "this ONNX Runtime has no CUDA provider: pip uninstall -y onnxruntime onnxruntime-gpu && "
            "pip install onnxruntime-gpu (on a Jetson, use the tensorrt backend)"
        )
    # This finds the CUDA libraries that pip installed. Versions before 1.21 use only the system's.
    if cuda and hasattr(onnxruntime, "preload_dlls"):
        onnxruntime.preload_dlls()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ERRORS_ONLY
    # Worker threads may busy-wait between layers, but must stop after each call so that preprocessing gets the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.disable_quant_qdq", "0" if int8_kernels else "1")
    # By default, ONNX Runtime starts a thread for every core, even for one that is offline or that `taskset` excludes.
    if offline_cores() or core_count() != os.cpu_count():
        options.intra_op_num_threads = core_count()
    provider = (_CUDA_PROVIDER, {"use_tf32": "0"}) if cuda else "CPUExecutionProvider"
    try:
        session = onnxruntime.InferenceSession(content, options, providers=[provider], enable_fallback=False)
    # ONNX Runtime's errors derive from Exception directly.
    except Exception as error:
        raise (UnavailableError if cuda else InputError)(one_line(error)) from error
    # If ONNX Runtime cannot load the requested provider, it only logs a line and runs on the CPU.
    if cuda and _CUDA_PROVIDER not in session.get_providers():
        raise UnavailableError('ONNX Runtime could not load CUDA and cuDNN: pip install "onnxruntime-gpu[cuda,cudnn]"')
    # Older versions, such as JetPack 6's, ignore `enable_fallback`, and would move to the CPU after a failed call.
    session.disable_fallback()
    return session


class OnnxRuntimeBackend:
    """Runs a model with ONNX Runtime on the CPU, or on a GPU if `cuda` is set."""

    def __init__(self, model: ModelFile, *, cuda: bool = False) -> None:
        self._outputs = model.outputs
        self.name = "cuda" if cuda else "onnxruntime"
        try:
            session = open_session(model.content, cuda=cuda, int8_kernels=not saturates_on_cpu(model.info))
        except InputError as error:
            raise InputError(f"{model.path}: onnxruntime cannot load it: {error}") from error
        self._session: Any | None = session
        self.details = {"onnxruntime": import_onnxruntime().__version__, "provider": session.get_providers()[0]}

    def run(self, rgb: np.ndarray, normals: np.ndarray) -> Arrays:
        """Return the graph's outputs by name, for contiguous uint8 batches [N, H, W, 3]."""
        return run_in_batches(self._run, rgb, normals)

    def _run(self, rgb: np.ndarray, normals: np.ndarray) -> Arrays:
        if (session := self._session) is None:
            raise UnavailableError(f"the {self.name} backend is closed")
        try:
            return dict(zip(self._outputs, session.run(self._outputs, {"rgb": rgb, "normals": normals}), strict=True))
        except Exception as error:
            raise UnavailableError(f"the {self.name} backend failed: {one_line(error)}") from error

    def close(self) -> None:
        """Release the inference session."""
        self._session = None
