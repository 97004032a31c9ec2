"""Assemble frames from ROS messages, in the same way for live topics and for bags."""

import math
from bisect import insort
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np

from edge_rgbd.errors import InputError
from edge_rgbd.sources.events import BadFrame, Event, Unpaired, try_read_frame
from edge_rgbd.sources.gravity import Gravity
from edge_rgbd.sources.pairing import Pair, Pairing, Stream
from edge_rgbd.sources.ros_images import decode_depth_mm, decode_rgb, get_stamp_ns
from edge_rgbd.sources.ros_topics import is_rectified
from edge_rgbd.sources.settings import Settings
from edge_rgbd.sources.timeline import Time
from edge_rgbd.sources.transforms import MissingTransformError, TooEarlyError, TransformTree
from edge_rgbd.vision.camera import Camera
from edge_rgbd.vision.camera_info import CameraInfo
from edge_rgbd.vision.frame import Frame, TargetFrame
from edge_rgbd.vision.registration import check_aligned, register, scale_aligned

# An image waits this long for the transforms of its moment, which may be published after it.
_TRANSFORM_TIMEOUT_S = 1.0
# This bounds the wait in a bag whose recording times stand still.
_MAX_WAITING_PAIRS = 60


class FrameAssembler:
    """Pairs image messages and builds a frame from each pair, using the calibrations and transforms received so far.

    Attributes:
        infos: The latest `camera_info` of each stream that has sent one.
        transforms: The transforms between coordinate frames, which locate the sensors.
        gravity: The estimator of the direction of gravity.
        has_paired: Whether any two images have been paired.
        too_early: The error of the last image that was left out because it is older than the first transforms.
    """

    def __init__(self, topics: Mapping[Stream, str], settings: Settings, *, name: str = "") -> None:
        self._topics, self._settings, self._name = topics, settings, name
        self.infos: dict[Stream, CameraInfo] = {}
        self._pairing = Pairing()
        self.transforms = TransformTree(self._pairing.clock)
        self.gravity = Gravity(self.transforms, self._pairing.clock)
        self.has_paired = False
        self.too_early: InputError | None = None
        self._waiting: deque[tuple[float, Pair]] = deque()
        # The last epoch in which the camera's pose in the target frame was found.
        self._located_epoch = -1
        self._built: list[tuple[Time, Event]] = []
        self._last_time = Time(0, 0)

    def add_info(self, stream: Stream, message: Any) -> None:
        """Store a stream's `sensor_msgs/CameraInfo` message, replacing any earlier one."""
        self.infos[stream] = CameraInfo.from_message(message, self._name)

    def add_image(self, stream: Stream, message: Any, now_s: float) -> None:
        """Add an image message that arrived at `now_s`, on any monotonic clock."""
        self._waiting.extend((now_s, pair) for pair in self._pairing.add(stream, get_stamp_ns(message), message))

    def add_damaged_image(self, event: BadFrame) -> None:
        """Add the event for an image message that cannot be deserialised, after the frames built so far."""
        self._built.append((self._built[-1][0] if self._built else self._last_time, event))

    def take_events(self, now_s: float, reorder_count: int = 0) -> Iterator[Event]:
        """Yield a frame, or a `BadFrame`, for each pair that need not wait for transforms, in the order of their times.

        Images that precede an epoch's first transforms, or a frame that was already yielded, count as unpaired.

        Args:
            now_s: The time on the clock of `add_image`. Infinity ends the recording.
            reorder_count: How many frames to hold back, so that an out-of-order frame can precede them.
        """
        yield from self._build_waiting_frames(now_s)
        while len(self._built) > (0 if now_s == math.inf else reorder_count):
            time, event = self._built.pop(0)
            yield event if time >= self._last_time else Unpaired(2)
            self._last_time = max(time, self._last_time)

    def _build_waiting_frames(self, now_s: float) -> Iterator[Unpaired]:
        if now_s == math.inf:
            self._waiting.extend((now_s, pair) for pair in self._pairing.finish())
        self.has_paired |= bool(self._waiting)
        yield from self._pairing.take_unpaired()
        while self._waiting:
            arrived_s, pair = self._waiting[0]
            try:
                self._locate_camera(pair)
            except MissingTransformError as error:
                is_before_transforms = isinstance(error, TooEarlyError) and self._located_epoch < pair.time.epoch
                # Only an out-of-order transform can help such an image, so it does not delay the others for long.
                max_count = 2 if is_before_transforms else _MAX_WAITING_PAIRS
                if now_s < arrived_s + _TRANSFORM_TIMEOUT_S and len(self._waiting) <= max_count:
                    return
                if is_before_transforms:
                    self.too_early = error if self._located_epoch < 0 else None
                    self._waiting.popleft()
                    yield Unpaired(2)
                    continue
            self._waiting.popleft()
            self.too_early = None
            event = try_read_frame(pair.time.stamp_ns, self._build_frame, pair)
            insort(self._built, (pair.time, event), key=itemgetter(0))

    def _build_frame(self, pair: Pair) -> Frame:
        color, depth, time = pair
        rgb, depth_mm = decode_rgb(color), decode_depth_mm(depth, self._settings.depth_unit_mm)
        shape = rgb.shape[0], rgb.shape[1]
        camera = self._get_color_camera()
        camera.check_frame_size(shape)
        frame_ids = depth.header.frame_id, color.header.frame_id
        if self._settings.assume_aligned:
            depth_mm = scale_aligned(depth_mm, shape)
        elif len({frame_id.lstrip("/") for frame_id in frame_ids}) == 1:
            depth_mm, camera = self._register_same_frame_id(depth_mm, camera, shape)
        else:
            color_from_depth = self.transforms.lookup_depth_to_color(*frame_ids)
            if (info := self._get_depth_info()) is None:
                raise InputError("the depth topic has no calibrated camera_info, so depth cannot be registered")
            depth_mm = register(depth_mm, self._get_depth_camera(info, depth_mm.shape), camera, shape, color_from_depth)
        frame_id = self.transforms.find_optical_frame(color.header.frame_id)
        gravity = None if self._settings.ignore_gravity else self.gravity.estimate_direction(frame_id, time)
        return Frame(rgb, depth_mm, camera, time.stamp_ns, frame_id, gravity, self._locate_camera(pair))

    def _locate_camera(self, pair: Pair) -> TargetFrame | None:
        """Return the camera's pose in the target frame at a pair's time, or None if there is no target frame."""
        if not (name := self._settings.target_frame):
            return None
        frame_id = self.transforms.find_optical_frame(pair.color.header.frame_id)
        target = TargetFrame(name.lstrip("/"), self.transforms.lookup_transform(name, frame_id, pair.time))
        self._located_epoch = pair.time.epoch
        return target

    def _register_same_frame_id(
        self, depth_mm: np.ndarray, camera: Camera, shape: tuple[int, int]
    ) -> tuple[np.ndarray, Camera]:
        """Register depth that has the same `frame_id` as colour. Return it, and the colour camera with its origin.

        The two images may still differ in size, in lens distortion or in their position in a stereo pair.
        """
        color_info, is_color_rectified = self.infos.get("color"), self._is_rectified("color")
        color_pose = color_info.compute_pose(rectified=is_color_rectified) if color_info else np.eye(4)
        camera = replace(camera, origin_m=(float(color_pose[0, 3]), float(color_pose[1, 3])))
        # Depth that has no calibration of its own uses the colour image's.
        info = self._get_depth_info() or (color_info if self._is_rectified("depth") else None)
        is_like_color = info == color_info and self._is_rectified("depth") == is_color_rectified
        if info is None or not info.is_calibrated or is_like_color:
            return check_aligned(depth_mm, shape), camera
        source = replace(self._get_depth_camera(info, depth_mm.shape), name=camera.name, origin_m=camera.origin_m)
        color_from_depth = np.linalg.inv(color_pose) @ info.compute_pose(rectified=self._is_rectified("depth"))
        return register(depth_mm, source, camera, shape, color_from_depth), camera

    def _get_color_camera(self) -> Camera:
        if (own := self.infos.get("color") or self._settings.camera) is None:
            raise InputError("the color topic has no camera_info in its namespace; give --camera")
        return self._settings.choose_camera(own, rectified=self._is_rectified("color"))

    def _get_depth_info(self) -> CameraInfo | None:
        """Return the depth topic's `camera_info`, or None if there is none or it is not calibrated."""
        info = self.infos.get("depth")
        return info if info and info.is_calibrated else None

    def _get_depth_camera(self, info: CameraInfo, shape: tuple[int, ...]) -> Camera:
        camera = Camera.from_info(info, rectified=self._is_rectified("depth"))
        if camera.width and (camera.height, camera.width) != shape:
            raise InputError(
                f"the depth camera_info is for {camera.width}x{camera.height}, not {shape[1]}x{shape[0]}; if depth "
                "covers exactly the colour image, pass --assume-aligned"
            )
        return camera

    def _is_rectified(self, stream: Stream) -> bool:
        return is_rectified(self._topics[stream]) if self._settings.rectified is None else self._settings.rectified
