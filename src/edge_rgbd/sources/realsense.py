"""Read a RealSense camera, live or from a recording by its SDK. The SDK aligns the depth to the colour image."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pyrealsense2 as rs

from edge_rgbd.errors import InputError, UnavailableError, one_line
from edge_rgbd.listing import to_utf8_path
from edge_rgbd.sources.events import Event, Unpaired, try_read_frame
from edge_rgbd.sources.pairing import Pair, Pairing, Stream
from edge_rgbd.sources.repair import format_repair_hint
from edge_rgbd.sources.settings import Settings
from edge_rgbd.vision.camera_info import CameraInfo
from edge_rgbd.vision.depth import to_millimetres
from edge_rgbd.vision.frame import Frame

_TIMEOUT_MS = 2000
_TO_RGB = {
    rs.format.bgr8: cv2.COLOR_BGR2RGB,
    rs.format.rgba8: cv2.COLOR_RGBA2RGB,
    rs.format.bgra8: cv2.COLOR_BGRA2RGB,
}


def read_frames(address: str, settings: Settings) -> Iterator[Event]:
    """Yield the frames of the camera whose serial number is `address`, or of any camera if it is empty."""
    config = rs.config()
    if address:
        config.enable_device(address)
    config.enable_stream(rs.stream.color, 640, 480, rs.format.rgb8, 30)
    config.enable_stream(rs.stream.depth, rs.format.z16, 30)
    try:
        if not len(rs.context().devices):
            raise UnavailableError("no RealSense is connected; run `edge-rgbd doctor`")
        yield from _read_pipeline(config, settings, live=True)
    except RuntimeError as error:
        raise UnavailableError(one_line(error)) from error


def read_recording(address: str, settings: Settings) -> Iterator[Event]:
    """Yield the frames of a file that the SDK recorded."""
    config = rs.config()
    config.enable_device_from_file(to_utf8_path(address), repeat_playback=False)
    try:
        yield from _read_pipeline(config, settings, live=False)
    except RuntimeError as error:
        raise InputError(f"{address}: {one_line(error)}. {format_repair_hint(Path(address))}") from error


def _read_pipeline(config: Any, settings: Settings, *, live: bool) -> Iterator[Event]:
    """Start the SDK's pipeline, and yield its frames until none arrives within the timeout."""
    pipeline, align, pairing = rs.pipeline(), rs.align(rs.stream.color), Pairing()
    if not live:
        # Turn off real-time playback before the pipeline starts, or the first frames would be lost.
        config.resolve(pipeline).get_device().as_playback().set_real_time(False)
    pipeline.start(config)

    def build_events(pairs: list[Pair]) -> Iterator[Event]:
        yield from pairing.take_unpaired()
        for with_color, with_depth, _ in pairs:
            # The SDK can align two images only if it has delivered them in the same frameset.
            stamps = {"color": _get_stamps(with_color)["color"], "depth": _get_stamps(with_depth)["depth"]}
            framesets_with_both = [frameset for frameset in (with_color, with_depth) if _get_stamps(frameset) == stamps]
            stamp_ns = time.time_ns() if live else stamps["color"]
            yield (
                try_read_frame(stamp_ns, _build_frame, align.process(framesets_with_both[0]), settings, stamp_ns)
                if framesets_with_both
                else Unpaired(2)
            )

    try:
        while (received := pipeline.try_wait_for_frames(_TIMEOUT_MS))[0]:
            # The frameset may have to wait for its partner. `keep` stops it from using up the SDK's small buffer pool.
            received[1].keep()
            # When one stream falls behind, the pipeline repeats its last image, which the pairing ignores.
            for stream, stamp_ns in _get_stamps(received[1]).items():
                yield from build_events(pairing.add(stream, stamp_ns, received[1]))
        yield from build_events(pairing.finish())
    finally:
        pipeline.stop()


def _get_stamps(frameset: Any) -> dict[Stream, int]:
    """Return the time, in nanoseconds, of each image in one of the SDK's framesets."""
    found: dict[Stream, Any] = {"color": frameset.get_color_frame(), "depth": frameset.get_depth_frame()}
    return {stream: round(1e6 * image.get_timestamp()) for stream, image in found.items() if image}


def convert_intrinsics(intrinsics: Any) -> CameraInfo:
    """Convert the SDK's intrinsics of one stream."""
    return CameraInfo(
        k=(intrinsics.fx, 0, intrinsics.ppx, 0, intrinsics.fy, intrinsics.ppy, 0, 0, 1),
        d=tuple(intrinsics.coeffs),
        distortion_model=intrinsics.model.name,
        width=intrinsics.width,
        height=intrinsics.height,
        name="realsense",
    )


def _build_frame(aligned: Any, settings: Settings, stamp_ns: int) -> Frame:
    color, depth = aligned.get_color_frame(), aligned.get_depth_frame()
    profile = color.profile.as_video_stream_profile()
    rgb = np.array(color.get_data())
    if profile.format() in _TO_RGB:
        rgb = cv2.cvtColor(rgb, _TO_RGB[profile.format()])
    elif profile.format() != rs.format.rgb8:
        raise InputError(f"the RealSense colour format {profile.format()} is not supported; record it as rgb8")
    camera = settings.choose_camera(convert_intrinsics(profile.intrinsics))
    return Frame(rgb, to_millimetres(np.asarray(depth.get_data()), 1000 * depth.get_units()), camera, stamp_ns)
