"""Check that the NVIDIA driver is new enough for the CUDA version that the installed TensorRT was built for."""

import ctypes
import os

from edge_rgbd.errors import UnavailableError, get_installed_version, install_command
from edge_rgbd.hardware import is_jetson

_DRIVER_LIBRARY = "nvcuda.dll" if os.name == "nt" else "libcuda.so.1"
# The oldest driver release that supports each major version of CUDA.
_FIRST_DRIVER = {12: "r525", 13: "r580"}


def get_supported_cuda() -> tuple[int, int] | None:
    """Return the newest CUDA version that the driver supports, as (major, minor), or None if there is no driver."""
    version = ctypes.c_int()
    try:
        status = ctypes.CDLL(_DRIVER_LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return (version.value // 1000, version.value % 1000 // 10) if status == 0 and version.value else None


def check_driver_version(module: str) -> None:
    """Raise `UnavailableError` if the driver is too old for pip's build of `module` (`tensorrt` or `tensorrt_rtx`)."""
    if (supported := get_supported_cuda()) is None or supported[0] >= max(_FIRST_DRIVER):
        return
    builds = _list_installed_builds(module)
    if builds and supported[0] < (needed := min(builds)):
        fix = _format_cuda_12_hint(module) if supported[0] == 12 else "upgrade the driver"
        raise UnavailableError(
            f"{module} is built for CUDA {needed}, which needs NVIDIA driver {_FIRST_DRIVER[needed]} or newer, but "
            f"this driver supports only CUDA {supported[0]}.{supported[1]}: {fix}"
        )


def format_driver_hint(module: str) -> str:
    """Return what to add to the message when `module` cannot start, or nothing if an old driver is ruled out."""
    supported = get_supported_cuda()
    if is_jetson() or _list_installed_builds(module) == [12] or (supported and supported[0] >= 13):
        return ""
    return f". The usual cause is an NVIDIA driver older than r580, which CUDA 13 needs: {_format_cuda_12_hint(module)}"


def _list_installed_builds(module: str) -> list[int]:
    """Return the major CUDA versions for which pip has installed TensorRT's libraries. apt's builds are not listed."""
    return [major for major in _FIRST_DRIVER if get_installed_version(f"{module}_cu{major}_libs")]


def _format_cuda_12_hint(module: str) -> str:
    name = module.replace("_", "-")
    # The two builds install the same files, so the one for CUDA 13 has to go first.
    return (
        f"upgrade the driver, or change to {name}-cu12 with pip uninstall -y {name} {name}-cu13 {name}-cu13-libs "
        f"{name}-cu13-bindings && {install_command(f'{name}-cu12')}"
    )
