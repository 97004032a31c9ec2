"""Read an Azure Kinect, live or from an `.mkv` file. Microsoft's SDK registers the depth to the colour image."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import pyk4a

from edge_rgbd.errors import InputError, UnavailableError
from edge_rgbd.listing import to_utf8_path
from edge_rgbd.sources.events import Event, Unpaired, try_read_frame
from edge_rgbd.sources.repair import format_repair_hint
from edge_rgbd.sources.settings import Settings
from edge_rgbd.vision.camera import Camera
from edge_rgbd.vision.camera_info import CameraInfo
from edge_rgbd.vision.frame import Frame

_TIMEOUT_MS = 2000
_TO_RGB = {
    pyk4a.ImageFormat.COLOR_BGRA32: cv2.COLOR_BGRA2RGB,
    pyk4a.ImageFormat.COLOR_NV12: cv2.COLOR_YUV2RGB_NV12,
    pyk4a.ImageFormat.COLOR_YUY2: cv2.COLOR_YUV2RGB_YUY2,
}


def read_frames(address: str, settings: Settings) -> Iterator[Event]:
    """Yield the frames of the camera whose device number is `address`. An empty address means device 0."""
    if not (address or "0").isdecimal():
        raise InputError(f"azure-kinect:{address}: expected a device number")
    config = pyk4a.Config(
        color_resolution=pyk4a.ColorResolution.RES_720P,
        color_format=pyk4a.ImageFormat.COLOR_BGRA32,
        depth_mode=pyk4a.DepthMode.NFOV_UNBINNED,
        synchronized_images_only=True,
    )
    device = pyk4a.PyK4A(config, device_id=int(address or 0))
    try:
        device.start()
        camera = settings.choose_camera(_read_camera_info(device.calibration))
        while True:
            capture = device.get_capture(_TIMEOUT_MS)
            stamp_ns = time.time_ns()
            yield try_read_frame(stamp_ns, _build_frame, capture, config.color_format, camera, stamp_ns)
    except pyk4a.K4AException as error:
        raise UnavailableError(
            "no Azure Kinect is responding: check its cable and power, and run `edge-rgbd doctor`"
        ) from error
    finally:
        if device.is_running:
            device.stop()


def read_recording(address: str, settings: Settings) -> Iterator[Event]:
    """Yield the frames of an `.mkv` file that `k4arecorder` wrote."""
    try:
        with pyk4a.PyK4APlayback(to_utf8_path(address)) as playback:
            camera = settings.choose_camera(_read_camera_info(playback.calibration))
            while True:
                capture = playback.get_next_capture()
                if (images := sum(image is not None for image in (capture.color, capture.depth))) < 2:
                    yield Unpaired(images)
                    continue
                color_format, stamp_ns = playback.configuration["color_format"], 1000 * capture.color_timestamp_usec
                yield try_read_frame(stamp_ns, _build_frame, capture, color_format, camera, stamp_ns)
    except EOFError:
        return
    except pyk4a.K4AException as error:
        raise InputError(
            f"{address} cannot be read as an Azure Kinect recording with colour and depth, for which the SDK needs "
            f"OpenGL (on a headless machine, run under xvfb-run). {format_repair_hint(Path(address))}"
        ) from error


def _read_camera_info(calibration: Any) -> CameraInfo:
    """Return the colour camera's calibration. Depth is registered to the raw colour image, so it shares it."""
    return CameraInfo(
        k=tuple(calibration.get_camera_matrix(pyk4a.CalibrationType.COLOR).ravel()),
        d=tuple(calibration.get_distortion_coefficients(pyk4a.CalibrationType.COLOR)),
        distortion_model="rational_polynomial",
        name="azure_kinect",
    )


def _build_frame(capture: Any, color_format: Any, camera: Camera, stamp_ns: int) -> Frame:
    if color_format != pyk4a.ImageFormat.COLOR_MJPG:
        rgb = cv2.cvtColor(capture.color, _TO_RGB[color_format])
    elif (bgr := cv2.imdecode(capture.color, cv2.IMREAD_COLOR)) is not None:
        rgb = cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)
    else:
        raise InputError("the Azure Kinect's colour image is damaged")
    if (depth_mm := capture.transformed_depth) is None:
        raise UnavailableError(
            "the Azure Kinect SDK could not register depth; on a headless machine, run under xvfb-run"
        )
    return Frame(rgb, depth_mm.copy(), camera, stamp_ns)
