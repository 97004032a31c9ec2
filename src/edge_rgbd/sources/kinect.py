"""Read a Kinect v1 through libfreenect, which registers the depth to the colour image."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack

import freenect
import numpy as np

from edge_rgbd.errors import InputError, UnavailableError
from edge_rgbd.sources.events import Event, try_read_frame
from edge_rgbd.sources.pairing import Pair, Pairing, Stream
from edge_rgbd.sources.settings import Settings
from edge_rgbd.vision.camera import KINECT_V1
from edge_rgbd.vision.frame import Frame


def read_frames(address: str, settings: Settings) -> Iterator[Event]:
    """Yield the frames of the Kinect whose device number is `address` (0 if empty), until it is unplugged."""
    if not (address or "0").isdecimal():
        raise InputError(f"kinect:{address}: expected a device number")
    pairing = Pairing()
    # The pairs that wait to be yielded. Each item is (image, wall time in ns).
    ready: list[Pair] = []

    def make_callback(stream: Stream) -> Callable[[object, np.ndarray, int], None]:
        def receive(_device: object, image: np.ndarray, _ticks: int) -> None:
            # The array is libfreenect's own buffer, which the next frame overwrites.
            ready.extend(pairing.add(stream, time.monotonic_ns(), (image.copy(), time.time_ns())))

        return receive

    with ExitStack() as cleanup:
        if (context := freenect.init()) is None:
            raise UnavailableError("libfreenect could not initialise USB")
        cleanup.callback(freenect.shutdown, context)
        if (device := freenect.open_device(context, int(address or 0))) is None:
            raise UnavailableError("no Kinect could be opened: check its cable and power, and run `edge-rgbd doctor`")
        cleanup.callback(freenect.close_device, device)
        if (
            freenect.set_depth_mode(device, freenect.RESOLUTION_MEDIUM, freenect.DEPTH_REGISTERED) < 0
            or freenect.set_video_mode(device, freenect.RESOLUTION_MEDIUM, freenect.VIDEO_RGB) < 0
        ):
            raise UnavailableError("this Kinect does not support registered depth or RGB at 640x480")
        freenect.set_depth_callback(device, make_callback("depth"))
        freenect.set_video_callback(device, make_callback("color"))
        for start, stop in ((freenect.start_depth, freenect.stop_depth), (freenect.start_video, freenect.stop_video)):
            if start(device) < 0:
                raise UnavailableError("the Kinect's colour or depth stream could not be started")
            cleanup.callback(stop, device)

        while freenect.process_events(context) >= 0:
            yield from pairing.take_unpaired()
            while ready:
                (rgb, stamp_ns), (depth_mm, _), _ = ready.pop(0)
                yield try_read_frame(stamp_ns, Frame, rgb, depth_mm, settings.choose_camera(KINECT_V1), stamp_ns)
        raise UnavailableError("the connection to the Kinect was lost")
