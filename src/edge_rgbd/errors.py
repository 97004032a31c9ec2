"""Errors that a user can fix. Each message is one line that says what went wrong and what to do."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

# The optional extra in pyproject.toml that installs each module.
_EXTRA_OF_MODULE = {
    **dict.fromkeys(["torch", "torchvision", "safetensors", "huggingface_hub", "onnxscript", "timm"], "train"),
    "openvino": "openvino",
    "matplotlib": "plot",
    "freenect": "kinect",
    "pyk4a": "azure-kinect",
    "pyrealsense2": "realsense",
    "rosbags": "bags",
    "backports": "bags",
    "rerun": "view",
    "OpenEXR": "exr",
}
# These modules come from ROS 2 packages in apt, not from an extra.
_ROS_MODULES = ("rclpy", "sensor_msgs", "vision_msgs", "diagnostic_msgs", "tf2_msgs")


class InputError(ValueError):
    """A file, array or option cannot be used. Commands exit with 2."""


class UnavailableError(RuntimeError):
    """A package, driver or device is missing or has failed. Commands exit with 2."""


class GateError(RuntimeError):
    """A pass/fail check, such as the comparison of a model with its network, failed. Commands exit with 1."""


def install_command(extra: str) -> str:
    """Return the instruction for installing an optional extra, for use in an error message."""
    return f'pip install ".[{extra}]" (in the edge-rgbd checkout)'


def has_extra(extra: str) -> bool:
    """Return whether every module of this optional extra is installed, without importing any of them."""
    try:
        return all(find_spec(module) for module, owner in _EXTRA_OF_MODULE.items() if owner == extra)
    # An import hook may refuse a module, and a module that a program has replaced may have no spec.
    except (ImportError, ValueError):
        return False


def get_installed_version(package: str) -> str | None:
    """Return the version of the package that pip knows by this name, or None if it is not installed."""
    # This import takes tens of milliseconds and is seldom needed, so it is kept out of start-up.
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


@contextmanager
def explaining_missing_extras() -> Iterator[None]:
    """Turn the failed import of an optional package into an `UnavailableError` that says how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package in _ROS_MODULES:
            raise UnavailableError(
                f"{package} cannot be imported: sudo apt install ros-$ROS_DISTRO-{package.replace('_', '-')}, "
                "and source /opt/ros/$ROS_DISTRO/setup.bash"
            ) from error
        if package not in _EXTRA_OF_MODULE:
            raise
        command = install_command(_EXTRA_OF_MODULE[package])
        raise UnavailableError(f"{package} is not installed: {command}") from error


@contextmanager
def prefix_errors(source: object) -> Iterator[None]:
    """Start the message of any `InputError` with `source`, such as the path of the file that caused it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from error


def one_line(error: BaseException) -> str:
    """Return an error's message on one line, or the name of its type if it has no message."""
    return " ".join(str(error).split()) or type(error).__name__
