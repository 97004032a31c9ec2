"""Read whole frames from a directory that holds `NAME.png` with `NAME_depth.png`, or `rgb/` beside `depth/`."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from edge_rgbd.errors import InputError, prefix_errors
from edge_rgbd.sources.events import Event, Unpaired, try_read_frame
from edge_rgbd.sources.settings import Settings
from edge_rgbd.vision.camera import CAMERA_FILE, KINECT_V1, Camera, find_camera_file, read_camera_info
from edge_rgbd.vision.camera_info import CameraInfo
from edge_rgbd.vision.frame import SYNTHETIC_MARK, Frame
from edge_rgbd.vision.images import orient_to_depth, read_color, read_depth
from edge_rgbd.vision.pairs import match_files
from edge_rgbd.vision.registration import check_aligned, scale_aligned

logger = logging.getLogger(__name__)

_NOMINAL_PERIOD_NS = 33_333_333


def read_frames(address: str, settings: Settings) -> Iterator[Event]:
    """Yield the frames in the natural order of their names, stamped as if taken at 30 frames a second."""
    directory = Path(address)
    matches = match_files(directory)
    if not matches.pairs:
        raise InputError(f"{directory}: no frames; expected NAME.png with NAME_depth.png, or rgb/ beside depth/")
    if unpaired := list(matches.lone.values()):
        logger.warning(f"Skipped: {len(unpaired)} images lack their colour or depth file, such as {unpaired[0]}.")
        yield Unpaired(len(unpaired))
    intrinsics = settings.camera or _read_intrinsics(directory)
    camera, unit_mm = settings.choose_camera(intrinsics), settings.depth_unit_mm
    if unit_mm is None and isinstance(intrinsics, CameraInfo):
        unit_mm = intrinsics.depth_unit_mm
    align = scale_aligned if settings.assume_aligned else check_aligned
    synthetic = (directory / SYNTHETIC_MARK).is_file()

    def read_frame(color: Path, depth: Path, stamp_ns: int) -> Frame:
        rgb, depth_mm = read_color(color), read_depth(depth, unit_mm=unit_mm)
        rgb = orient_to_depth(rgb, color, depth_mm.shape)
        with prefix_errors(depth):
            return Frame(rgb, align(depth_mm, (rgb.shape[0], rgb.shape[1])), camera, stamp_ns, synthetic=synthetic)

    for index, (color, depth) in enumerate(matches.pairs.values()):
        stamp_ns = index * _NOMINAL_PERIOD_NS
        yield try_read_frame(stamp_ns, read_frame, color, depth, stamp_ns)


def _read_intrinsics(directory: Path) -> Camera | CameraInfo:
    """Read the directory's camera file. If there is none, warn and assume a Kinect v1 at 640x480."""
    if file := find_camera_file(directory):
        return read_camera_info(file)
    logger.warning(f"Assuming that the camera is a Kinect v1, because there is no --camera or {CAMERA_FILE}.")
    return replace(KINECT_V1, width=640, height=480)
