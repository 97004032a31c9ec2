"""Convert the result of a frame to ROS 2 messages."""

from collections.abc import Mapping
from typing import Any

from geometry_msgs.msg import TransformStamped
from sensor_msgs.msg import Image
from std_msgs.msg import Header
from tf2_msgs.msg import TFMessage
from vision_msgs.msg import Detection3D, Detection3DArray, ObjectHypothesisWithPose
from visualization_msgs.msg import Marker, MarkerArray

from edge_rgbd.robot.loop import Result
from edge_rgbd.robot.pictures import color_of, picture_of
from edge_rgbd.robot.text import caption
from edge_rgbd.runtime.recognizer import Detection

# RViz removes a marker after this long, so that it shows nothing old if this process is killed.
_MARKER_LIFETIME_S = 1
_BOX_OPACITY, _TEXT_HEIGHT_M = 0.5, 0.025


def build_header(frame_id: str, stamp_ns: int) -> Header:
    """Return a header with a coordinate frame and a time."""
    header = Header(frame_id=frame_id)
    header.stamp.sec, header.stamp.nanosec = divmod(stamp_ns, 10**9)
    return header


def build_detection_array(header: Header, detections: list[Detection]) -> Detection3DArray:
    """Convert some of a frame's detections, which must have positions.

    A rejected object has a box but no hypothesis, so that no subscriber can mistake it for a known class.
    """
    message = Detection3DArray()
    message.header = header
    for detection in detections:
        entry = Detection3D()
        entry.header, entry.id = header, str(detection.track_id)
        _set_pose(entry.bbox.center.position, entry.bbox.center.orientation, detection)
        _set_fields(entry.bbox.size, "xyz", detection.extent_m)
        if detection.label is not None:
            hypothesis = ObjectHypothesisWithPose()
            hypothesis.hypothesis.class_id, hypothesis.hypothesis.score = detection.label, detection.confidence
            hypothesis.pose.pose = entry.bbox.center
            entry.results.append(hypothesis)
        message.detections.append(entry)
    return message


def build_object_frames(header: Header, detections: Mapping[str, Detection]) -> TFMessage:
    """Return a coordinate frame at the centre of each detection's box. The keys of `detections` are the names."""
    message = TFMessage()
    for name, detection in detections.items():
        link = TransformStamped(header=header, child_frame_id=name)
        _set_pose(link.transform.translation, link.transform.rotation, detection)
        message.transforms.append(link)
    return message


def build_markers(header: Header, detections: list[Detection]) -> MarkerArray:
    """Return a box and a caption for each detection, which replace those of the previous frame."""
    message = MarkerArray(markers=[Marker(header=header, action=Marker.DELETEALL)])
    for detection in detections:
        box = Marker(header=header, ns="boxes", type=Marker.CUBE)
        text = Marker(header=header, ns="captions", type=Marker.TEXT_VIEW_FACING, text=caption(detection))
        _set_fields(box.scale, "xyz", detection.extent_m)
        _set_fields(box.color, "rgba", (*(level / 255 for level in color_of(detection)), _BOX_OPACITY))
        _set_fields(text.color, "rgba", (1, 1, 1, 1))
        text.scale.z = _TEXT_HEIGHT_M
        for marker in (box, text):
            marker.id, marker.lifetime.sec = detection.track_id, _MARKER_LIFETIME_S
            _set_pose(marker.pose.position, marker.pose.orientation, detection)
            message.markers.append(marker)
    return message


def build_annotated_image(header: Header, result: Result) -> Image:
    """Return the colour image with the detections drawn on it. The result must have a frame."""
    picture = picture_of(result)
    height, width = picture.shape[:2]
    message = Image(header=header, height=height, width=width, encoding="rgb8", step=3 * width)
    message.data.frombytes(picture.tobytes())
    return message


def _set_pose(position: Any, orientation: Any, detection: Detection) -> None:
    _set_fields(position, "xyz", detection.center_m)
    _set_fields(orientation, "xyzw", detection.orientation)


def _set_fields(message: Any, fields: str, values: Any) -> None:
    for name, value in zip(fields, values, strict=True):
        setattr(message, name, float(value))
