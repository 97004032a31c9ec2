"""Publish detections as ROS 2 messages, and the camera's status on `/diagnostics`."""

import logging
import time
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.executors import SingleThreadedExecutor
from sensor_msgs.msg import Image
from tf2_msgs.msg import TFMessage
from vision_msgs.msg import Detection3DArray
from visualization_msgs.msg import MarkerArray

from edge_rgbd.robot import messages
from edge_rgbd.robot.frame_names import FrameNames
from edge_rgbd.robot.loop import Result, Sink, describe
from edge_rgbd.runtime.recognizer import Detection
from edge_rgbd.sources.events import Stall
from edge_rgbd.sources.transforms import MOVING_TRANSFORMS, NODE_NAME

logger = logging.getLogger(__name__)

# The fields of a detection that have a topic of their own, which carries only the detections for which they are true.
_CERTIFICATES = ("certified", "patch_certified")
_DIAGNOSTICS_PERIOD_S = 1.0
# Every other status is an error.
_LEVELS = {"ok": DiagnosticStatus.OK, "no surface": DiagnosticStatus.WARN, "stopped": DiagnosticStatus.STALE}
# DDS discards the messages that it has not delivered when the node is destroyed.
_SHUTDOWN_DELAY_S = 0.3
# One `spin_once` runs one callback, and both `/clock` and a parameter request may be waiting.
_SPIN_COUNT = 3


class Publisher(Sink):
    """An output that publishes detections, their frames, markers, an image and diagnostics through an rclpy node.

    Whenever there are no current detections, it publishes empty arrays, so that subscribers stop acting on old ones.
    """

    def __init__(self, node: Any, target_frame: str | None = None) -> None:
        self._clock, self._node_name = node.get_clock(), node.get_fully_qualified_name().lstrip("/")
        self._executor = SingleThreadedExecutor(context=node.context)
        self._executor.add_node(node)
        self._detections = node.create_publisher(Detection3DArray, "~/detections", 1)
        self._certified = {x: node.create_publisher(Detection3DArray, f"~/{x}_detections", 1) for x in _CERTIFICATES}
        self._frames = node.create_publisher(TFMessage, MOVING_TRANSFORMS, 100)
        self._markers = node.create_publisher(MarkerArray, "~/markers", 1)
        self._image = node.create_publisher(Image, "~/image", 1)
        self._diagnostics = node.create_publisher(DiagnosticArray, "/diagnostics", 10)
        self._frame_names, self._has_exhausted_names = FrameNames(), False
        self._frame_id = (target_frame or "").lstrip("/")
        self._last_status, self._last_report_s = "", 0.0

    def result(self, result: Result) -> None:
        """Publish the detections, and the status whenever it changes and at least once a second."""
        self._run_callbacks()
        # Two cameras whose sources name no coordinate frame must not share the default one.
        is_named = self._node_name == NODE_NAME or (result.frame and result.frame.frame_id)
        camera_frame_id = result.camera_frame_id if is_named else f"{self._node_name}/{result.camera_frame_id}"
        if result.frame or not self._frame_id:
            self._frame_id = result.frame_id if result.frame and result.frame.target else camera_frame_id
        located = [detection for detection in result.detections if detection.center_m]
        self._publish_arrays(result.stamp_ns, located)
        if result.frame:
            self._publish_object_frames(result.stamp_ns, located)
            if self._image.get_subscription_count():
                header = messages.build_header(camera_frame_id, result.stamp_ns)
                self._image.publish(messages.build_annotated_image(header, result))
        if result.status != self._last_status or time.monotonic() - self._last_report_s >= _DIAGNOSTICS_PERIOD_S:
            values = {"dropped frames": str(result.dropped), "latency ms": f"{result.latency_ms:.1f}"}
            self._publish_diagnostics(result.status, describe(result), values)

    def stall(self, stall: Stall) -> None:
        """Publish empty arrays, and the status `no camera`."""
        self._clear_detections("no camera", stall.reason)

    def close(self) -> None:
        """Publish empty arrays, and the status `stopped`."""
        self._clear_detections("stopped", "stopped")
        time.sleep(_SHUTDOWN_DELAY_S)

    def _run_callbacks(self) -> None:
        for _ in range(_SPIN_COUNT):
            self._executor.spin_once(timeout_sec=0)

    def _clear_detections(self, status: str, text: str) -> None:
        self._run_callbacks()
        self._publish_arrays(self._clock.now().nanoseconds, [])
        self._publish_diagnostics(status, text, {})

    def _publish_arrays(self, stamp_ns: int, detections: list[Detection]) -> None:
        header = messages.build_header(self._frame_id, stamp_ns)
        self._detections.publish(messages.build_detection_array(header, detections))
        for certificate, publisher in self._certified.items():
            publisher.publish(
                messages.build_detection_array(header, [x for x in detections if getattr(x, certificate)])
            )
        if self._markers.get_subscription_count():
            self._markers.publish(messages.build_markers(header, detections))

    def _publish_object_frames(self, stamp_ns: int, detections: list[Detection]) -> None:
        self._frame_names.advance_time(stamp_ns)
        named = {}
        for detection in detections:
            if detection.label is None or detection.track_id is None:
                continue
            if name := self._frame_names.assign_name(detection.label, detection.track_id):
                named[f"{self._node_name}/{name}"] = detection
            elif not self._has_exhausted_names:
                self._has_exhausted_names = True
                logger.warning(f"Every TF name for {detection.label!r} is reserved, so some objects get no TF frame.")
        if named:
            self._frames.publish(messages.build_object_frames(messages.build_header(self._frame_id, stamp_ns), named))

    def _publish_diagnostics(self, status: str, text: str, values: dict[str, str]) -> None:
        self._last_status, self._last_report_s = status, time.monotonic()
        entry = DiagnosticStatus(
            level=_LEVELS.get(status, DiagnosticStatus.ERROR),
            name=f"{self._node_name}: camera",
            message=text,
            values=[KeyValue(key=key, value=value) for key, value in {"status": status, **values}.items()],
        )
        header = messages.build_header("", self._clock.now().nanoseconds)
        self._diagnostics.publish(DiagnosticArray(header=header, status=[entry]))
