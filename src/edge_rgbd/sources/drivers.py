"""Choose the driver, which is the function that reads frames, for a value of `--source`."""

from collections.abc import Generator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from edge_rgbd.errors import InputError, UnavailableError, explaining_missing_extras, one_line
from edge_rgbd.listing import list_files
from edge_rgbd.sources.events import Event
from edge_rgbd.sources.repair import format_repair_hint
from edge_rgbd.sources.settings import Settings
from edge_rgbd.vision.pairs import match_files

_CAMERAS = ("kinect", "azure-kinect", "realsense", "ros")
_BAG_SUFFIXES = (".mcap", ".db3", ".bag")


def list_bag_paths(path: Path) -> list[Path]:
    """List what a bag reader has to open for this file or directory. The list is empty if it is not a bag."""
    if not path.is_dir():
        return [path] if path.suffix.lower() in _BAG_SUFFIXES else []
    if (metadata := path / "metadata.yaml").is_file() and metadata.stat().st_size:
        return [path]
    # ROS 2 writes metadata.yaml only when a recording ends normally, and people often copy the data without it.
    bags = next(filter(None, (list_files(path, suffix) for suffix in _BAG_SUFFIXES)), [])
    # If the directory also holds frames that were extracted from the bag, it is read as a directory of frames.
    return bags if bags and not match_files(path).pairs else []


@dataclass(frozen=True)
class Driver:
    """A reference to the generator function that reads one source. It can be pickled for the capture process.

    The generator yields frames and other events, and releases its device when it is closed.

    Attributes:
        module: The module in this package that holds the function. It is imported only when frames are read.
        function: The function's name.
        address: What the function opens: a device number, a serial number or a path. It may be empty for a camera.
        live: Whether the source is a camera rather than a recording.
    """

    module: str
    function: str
    address: str
    live: bool

    @classmethod
    def from_source(cls, source: str) -> "Driver":
        """Choose the driver for a camera's name or a path. Raise `InputError` if no driver can read it."""
        kind, _, address = source.partition(":")
        if kind == "realsense" and address.lower().endswith((".db3", ".bag")):
            return cls("realsense", "read_recording", address, live=False)
        if kind in _CAMERAS:
            return cls(kind.replace("-", "_"), "read_frames", address, live=True)
        path = Path(source)
        if not path.exists():
            raise InputError(f"{source}: no such file or directory, and not one of {', '.join(_CAMERAS)}")
        if path.suffix.lower() == ".mkv":
            return cls("azure_kinect", "read_recording", source, live=False)
        if list_bag_paths(path):
            return cls("bag", "read_frames", source, live=False)
        if path.name.endswith(".bag.active"):
            raise InputError(f"{source}: the recorder has not closed this bag. {format_repair_hint(path)}")
        if path.is_dir():
            return cls("directory", "read_frames", source, live=False)
        raise InputError(f"{source}: expected a directory of frames, a ROS bag, or an Azure Kinect .mkv file")

    def read_frames(self, settings: Settings) -> Generator[Event, None, None]:
        """Import the driver and yield its events. Raise `UnavailableError` if a package that it needs is missing."""
        try:
            with explaining_missing_extras():
                yield from getattr(import_module(f"{__package__}.{self.module}"), self.function)(self.address, settings)
        except ImportError as error:
            raise UnavailableError(f"the {self.module} driver could not be loaded: {one_line(error)}") from error
