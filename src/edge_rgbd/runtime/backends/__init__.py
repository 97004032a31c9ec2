"""Choose and open a backend, which is the library that executes a model file."""

import logging

from edge_rgbd.errors import GateError, InputError, UnavailableError, prefix_errors
from edge_rgbd.hardware import has_nvidia_gpu
from edge_rgbd.model_format.contract import Target
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.rejection.rule import output_names
from edge_rgbd.runtime.backends.base import Backend

logger = logging.getLogger(__name__)

GPU_BACKENDS = ("tensorrt", "cuda")
CPU_BACKENDS = ("openvino", "onnxruntime")
BACKENDS = GPU_BACKENDS + CPU_BACKENDS


def get_suitable_backends(target: Target) -> tuple[str, ...]:
    """Return the backends that suit a model exported for this target, fastest first."""
    return BACKENDS if target == "tensorrt" else CPU_BACKENDS


def check_backend_name(name: str) -> None:
    """Raise `InputError` unless `name` is `auto` or the name of a backend."""
    if name != "auto" and name not in BACKENDS:
        raise InputError(f"unknown backend {name!r}; expected auto, {', '.join(BACKENDS)}")


def open_backend(model: ModelFile, name: str = "auto") -> Backend:
    """Load the model on the named backend, or raise an error. It never falls back to another.

    With `auto`, use the fastest backend that works, and log which one that is.
    """
    check_backend_name(name)
    _check_outputs(model)
    if name != "auto":
        return _open(model, name)

    *preferred, last = get_suitable_backends(model.info.target)
    has_gpu = has_nvidia_gpu()
    if has_gpu and model.info.target == "cpu":
        logger.warning(f"Not using the GPU: {model.path} was exported for cpu. Export it with --target tensorrt.")
    for candidate in preferred:
        if candidate in GPU_BACKENDS and not has_gpu:
            continue
        try:
            backend = _open(model, candidate)
            break
        except (UnavailableError, InputError, GateError) as error:
            if candidate in GPU_BACKENDS or not isinstance(error, UnavailableError):
                logger.warning(f"Not using {candidate}: {error}")
    else:
        backend = _open(model, last)
    logger.info(f"Backend: {backend.name}")
    return backend


def _check_outputs(model: ModelFile) -> None:
    """Refuse a model with a check that this release does not know, or whose outputs the graph lacks."""
    with prefix_errors(model.path):
        missing = set(output_names(model.info.thresholds)) - set(model.outputs)
    if missing:
        raise InputError(f"{model.path}: its checks need the outputs {', '.join(sorted(missing))}, which it lacks")


def _open(model: ModelFile, name: str) -> Backend:
    if name == "tensorrt":
        from edge_rgbd.runtime.backends.tensorrt.engines import open_checked_engine

        return open_checked_engine(model)
    if name == "openvino":
        from edge_rgbd.runtime.backends.openvino import OpenVinoBackend

        return OpenVinoBackend(model)
    from edge_rgbd.runtime.backends.onnxruntime import OnnxRuntimeBackend

    return OnnxRuntimeBackend(model, cuda=name == "cuda")
