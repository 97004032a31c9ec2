"""Import ONNX Runtime, unless that would abort the process. Code that runs on the robot imports it only from here."""

import platform
import re
import sys
from typing import Any

from edge_rgbd.errors import UnavailableError, get_installed_version, one_line
from edge_rgbd.hardware import offline_cores

# On aarch64 these versions index a table of cores past its end when a core is offline. The failed assertion raises
# SIGABRT, which Python cannot catch. Versions 1.19 and 1.20 abort in the first session, and later ones on import.
_FIRST_THAT_ABORTS = (1, 19)
_FIRST_FIXED = (1, 27)


def import_onnxruntime() -> Any:
    """Return the `onnxruntime` module, or raise `UnavailableError` with the cause and the command that fixes it."""
    if platform.machine() == "aarch64" and (offline := offline_cores()):
        for package in ("onnxruntime", "onnxruntime-gpu"):
            version = get_installed_version(package)
            if version and _FIRST_THAT_ABORTS <= tuple(map(int, re.findall(r"\d+", version)[:2])) < _FIRST_FIXED:
                raise UnavailableError(_format_abort_hint(package, version, len(offline)))
    try:
        import onnxruntime
    except ImportError as error:
        raise UnavailableError(f"{one_line(error)}: pip install --force-reinstall onnxruntime") from error
    return onnxruntime


def _format_abort_hint(package: str, version: str, offline: int) -> str:
    # No fixed version has a wheel for Python 3.10, which is JetPack 6's.
    requirement = "==1.18.1" if sys.version_info < (3, 11) else ">={}.{}".format(*_FIRST_FIXED)
    removal = "" if package == "onnxruntime" else f"pip uninstall -y {package} && "
    return (
        f"{package} {version} would abort this process, because CPU cores are offline ({offline} of them): "
        f'{removal}pip install "onnxruntime{requirement}", or bring every core online (on a Jetson, with nvpmodel)'
    )
