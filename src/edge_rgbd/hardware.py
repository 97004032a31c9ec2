"""Facts about this machine's CPU, GPU and memory, found without importing any GPU library."""

import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

_JETSON_RELEASE = Path("/etc/nv_tegra_release")
_CPUS = Path("/sys/devices/system/cpu")
_CPU_TIMES = Path("/proc/stat")
# Any of these files shows that there is an NVIDIA GPU: on a desktop, on a Jetson (two files) or under WSL.
_GPU_FILES = (
    Path("/dev/nvidiactl"),
    Path("/dev/nvhost-gpu"),
    _JETSON_RELEASE,
    Path("/usr/lib/wsl/lib/libcuda.so.1"),
)


def is_jetson() -> bool:
    """Return whether this machine is an NVIDIA Jetson, judging by its release file."""
    return _JETSON_RELEASE.exists()


def has_nvidia_gpu() -> bool:
    """Return whether this machine has an NVIDIA GPU, even if no installed Python package can use it."""
    return any(path.exists() for path in _GPU_FILES) or (os.name == "nt" and bool(shutil.which("nvidia-smi")))


def core_count() -> int:
    """Return the number of CPU cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def busy_core_seconds() -> float:
    """Return the CPU time that all processes have used on the cores of this one, or 0 on systems other than Linux."""
    if not _CPU_TIMES.exists():
        return 0.0
    # A core's line starts with its ticks in user code, in user code of low priority, and in the kernel.
    lines, cores = re.findall(r"cpu(\d+) (\d+) (\d+) (\d+)", _CPU_TIMES.read_text()), os.sched_getaffinity(0)
    return sum(int(x) for core, *ticks in lines if int(core) in cores for x in ticks) / os.sysconf("SC_CLK_TCK")


def offline_cores() -> set[int]:
    """Return the numbers of the CPU cores that are present but switched off, as by a Jetson's power mode."""
    try:
        return _read_core_list("present") - _read_core_list("online")
    except OSError:
        return set()


def _read_core_list(name: str) -> set[int]:
    """Read one of Linux's lists of cores, such as `0-3,6`."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", (_CPUS / name).read_text())
    return {core for first, last in spans for core in range(int(first), int(last or first) + 1)}


def describe_machine() -> dict[str, str]:
    """Return the CPU's name and core counts for a report, and on a Jetson also the release and power mode."""
    cpuinfo = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    details = {"cpu": name[1] if name else platform.machine(), "cores": str(core_count())}
    if offline := offline_cores():
        details["offline cores"] = str(len(offline))
    if is_jetson():
        details["jetson"] = _JETSON_RELEASE.read_text().partition("\n")[0].strip("# ")
        details["power mode"] = _get_power_mode()
    return details


def _get_power_mode() -> str:
    """Return the name of a Jetson's power mode, or `unknown` if `nvpmodel` does not give it."""
    try:
        answer = subprocess.run(["nvpmodel", "-q"], capture_output=True, text=True, timeout=5, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return "unknown"
    mode = re.search(r"NV Power Mode:\s*(.+)", answer)
    return mode[1] if mode else "unknown"


def peak_memory_mb() -> float | None:
    """Return this process's peak resident memory in megabytes, or None on systems other than Linux.

    The value comes from `/proc`, because `getrusage` would include the peak of the parent process.
    """
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return int(peak[1]) * 1024 / 1e6 if peak else None
