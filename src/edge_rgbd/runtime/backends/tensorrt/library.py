"""Import TensorRT or TensorRT-RTX, and explain what to do when neither works."""

from contextlib import closing
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal

from edge_rgbd.errors import UnavailableError, install_command, one_line
from edge_rgbd.hardware import has_nvidia_gpu, is_jetson
from edge_rgbd.runtime.backends.tensorrt import driver, gpu

RTX = "tensorrt_rtx"
_OLDEST_VERSION = (10, 3)


def import_tensorrt(*, rtx: bool = False) -> Any:
    """Import and return `tensorrt`, or else `tensorrt_rtx`. Raise `UnavailableError` if it is missing or too old.

    With `rtx`, only `tensorrt_rtx` is tried, because only that package can compile without a GPU.
    """
    name = _find_installed_module(rtx=rtx)
    if name is None:
        raise UnavailableError(_format_install_hint(rtx))
    if not rtx:
        driver.check_driver_version(name)
    try:
        trt = import_module(name)
    except (ImportError, OSError) as error:
        fix = ": sudo apt install nvidia-l4t-dla-compiler && sudo ldconfig" if "libnvdla_compiler" in str(error) else ""
        raise UnavailableError(f"{name} is installed but does not load: {one_line(error)}{fix}") from error
    if name != RTX and tuple(map(int, trt.__version__.split(".")[:2])) < _OLDEST_VERSION:
        raise UnavailableError(
            f"TensorRT {trt.__version__} is too old for strongly typed engines; 10.3 is needed, which on a "
            "Jetson means JetPack 6.1 or newer"
        )
    return trt


def check_driver() -> None:
    """Raise `UnavailableError` if TensorRT is installed and the NVIDIA driver is too old for it."""
    if name := _find_installed_module(rtx=False):
        driver.check_driver_version(name)


def create_object(trt: Any, kind: Literal["Builder", "Runtime"]) -> Any:
    """Return a new TensorRT `Builder` or `Runtime`, or raise `UnavailableError` with the reason why there is none."""
    recorder = get_logger(trt)
    recorder.take_errors()
    try:
        return getattr(trt, kind)(recorder)
    # When CUDA does not start, the bindings raise "factory function returned nullptr", and only the log has the cause.
    except TypeError as error:
        hint = driver.format_driver_hint(trt.__name__)
        raise UnavailableError(f"{format_version(trt)} cannot start CUDA ({recorder.take_errors()}){hint}") from error


def format_version(trt: Any) -> str:
    """Return the TensorRT module's name and version, as used in messages and in the engine cache."""
    return f"{trt.__name__} {trt.__version__}"


@cache
def get_logger(trt: Any) -> Any:
    """Return the TensorRT logger of this process. Its `take_errors` returns and clears the latest errors.

    It is cached because TensorRT keeps the first logger that it is given for the life of the process.
    """

    class Recorder(trt.ILogger):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            # Some versions log CUDA's failure to start only as a warning.
            if int(severity) <= int(trt.ILogger.Severity.ERROR) or "CUDA initialization failure" in message:
                self.errors = [*self.errors[-4:], message]

        def take_errors(self) -> str:
            errors, self.errors = self.errors, []
            return " | ".join(errors) or "no reason was logged"

    return Recorder()


def can_execute() -> bool:
    """Tell whether TensorRT loads and a GPU opens, so that an engine could run here."""
    if not has_nvidia_gpu():
        return False
    try:
        import_tensorrt()
        with closing(gpu.open_gpu()):
            return True
    except UnavailableError:
        return False


def can_compile_without_gpu() -> bool:
    """Tell whether TensorRT-RTX, which needs no GPU to compile an engine, is installed."""
    return find_spec(RTX) is not None


def _find_installed_module(*, rtx: bool) -> str | None:
    return next((name for name in ((RTX,) if rtx else ("tensorrt", RTX)) if find_spec(name)), None)


def _format_install_hint(rtx: bool) -> str:
    if rtx:
        return f"with no usable GPU, only TensorRT-RTX can compile: {install_command('tensorrt-rtx')}"
    if is_jetson():
        return (
            "this environment cannot see JetPack's TensorRT: sudo apt install python3-libnvinfer, then "
            "make the environment with python3 -m venv --system-site-packages"
        )
    return f"TensorRT is not installed: {install_command('tensorrt')}"
