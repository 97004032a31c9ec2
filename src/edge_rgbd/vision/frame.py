"""A frame: the colour and depth images that a camera took at one moment."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edge_rgbd.errors import InputError
from edge_rgbd.vision.camera import Camera
from edge_rgbd.vision.depth import check_depth, has_readings, without_invalid
from edge_rgbd.vision.images import check_pair

# A file of this name marks a dataset or a directory of frames as rendered, so that reports can say so.
SYNTHETIC_MARK = "SYNTHETIC.txt"

# The range in which a frame's median depth must lie. A median outside it suggests a wrong depth unit.
_PLAUSIBLE_MEDIAN_MM = (100, 10_000)


class TargetFrame(NamedTuple):
    """A coordinate frame, such as a robot's base, and where the camera was in it when a frame was taken.

    Attributes:
        name: The coordinate frame's name.
        from_camera: The [4, 4] transform of points from the camera's optical frame to this one, in metres.
    """

    name: str
    from_camera: np.ndarray


@dataclass(frozen=True)
class Frame:
    """A whole colour image, the depth image that is registered to it, and their camera.

    Attributes:
        rgb: uint8 [H, W, 3], in RGB order.
        depth_mm: uint16 or float [H, W], in millimetres. 0, NaN, infinity and 65535 all mean no reading.
        camera: The intrinsics of both images.
        stamp_ns: When the colour image was taken, in nanoseconds on the source's own clock.
        frame_id: The name of the camera's optical coordinate frame in ROS, if the source has one.
        gravity: The direction of gravity in the camera's optical frame, as x, y and z of any length, if it is known.
        target: The coordinate frame in which detections are to be given, if that is not the camera's.
        synthetic: Whether the frame was rendered. A dataset that gets crops of it is marked as synthetic.

    Raises:
        InputError: If an array has the wrong type or shape, if the images do not match each other or the camera, or
            if the depth is not plausible as millimetres. Its median must lie between 0.1 and 10 m.
    """

    rgb: np.ndarray
    depth_mm: np.ndarray
    camera: Camera
    stamp_ns: int = 0
    frame_id: str = ""
    gravity: tuple[float, float, float] | None = None
    target: TargetFrame | None = None
    synthetic: bool = False

    def __post_init__(self) -> None:
        if self.gravity is not None and not (len(self.gravity) == 3 and 0 < math.hypot(*self.gravity) < math.inf):
            raise InputError(f"gravity is {self.gravity}; expected a direction, as three numbers that are not all 0")
        check_pair(self.rgb, self.depth_mm)
        _check_camera(self.camera, *self.depth_mm.shape)
        # A few stray readings say nothing about the unit. Such a frame is accepted here, and the search for objects
        # gives it the status `no depth`.
        if has_readings(self.depth_mm):
            _check_distances(without_invalid(self.depth_mm[::7, ::7]))

    @property
    def up(self) -> np.ndarray | None:
        """The unit vector opposite to gravity, if that is known."""
        return None if self.gravity is None else np.divide(self.gravity, -math.hypot(*self.gravity))

    @property
    def stamp(self) -> float:
        """The time of the frame, in seconds."""
        return self.stamp_ns / 1e9


def _check_camera(camera: Camera, height: int, width: int) -> None:
    """Raise `InputError` if the intrinsics are for another image size, or their principal point suggests so."""
    camera.check_frame_size((height, width))
    if camera.width is None and not (0.25 < camera.cx / width < 0.75 and 0.25 < camera.cy / height < 0.75):
        raise InputError(
            f"the camera's principal point ({camera.cx:g}, {camera.cy:g}) is far from the middle of a "
            f"{width}x{height} frame; give the intrinsics for this size (--camera)"
        )


def _check_distances(depth_mm: np.ndarray) -> None:
    check_depth(depth_mm)
    readings = depth_mm[depth_mm > 0]
    if (
        readings.size
        and not _PLAUSIBLE_MEDIAN_MM[0] <= (median := float(np.median(readings))) <= _PLAUSIBLE_MEDIAN_MM[1]
    ):
        raise InputError(
            f"a median depth of {median:g} mm is implausible; give the depth unit in millimetres (--depth-unit-mm)"
        )
