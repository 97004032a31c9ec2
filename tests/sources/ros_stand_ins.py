"""Substitutes for `vision_msgs` and `tf2_msgs`, which have no wheels.

`rosbags` builds their messages from the definitions. A message that would be published is serialised to CDR, read
back, and passed to a function. One that would be received is made from a JSON line on a real `std_msgs/String` topic.
"""

import dataclasses
import json
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
from rclpy.node import Node
from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from std_msgs.msg import String

DEFINITIONS = {
    "ObjectHypothesis": "string class_id\nfloat64 score",
    "ObjectHypothesisWithPose": "ObjectHypothesis hypothesis\ngeometry_msgs/PoseWithCovariance pose",
    "BoundingBox3D": "geometry_msgs/Pose center\ngeometry_msgs/Vector3 size",
    "Detection3D": "std_msgs/Header header\nObjectHypothesisWithPose[] results\nBoundingBox3D bbox\nstring id",
    "Detection3DArray": "std_msgs/Header header\nDetection3D[] detections",
}
store = get_typestore(Stores.ROS2_HUMBLE)
for name, text in DEFINITIONS.items():
    store.register(get_types_from_msg(text, f"vision_msgs/msg/{name}"))


def default_message(kind):
    """Build a message of this type whose fields are all zero or empty."""

    def default(node, detail):
        if node == Nodetype.NAME:
            return default_message(detail)
        if node == Nodetype.BASE:
            return "" if detail[0] == "string" else 0
        return np.zeros(detail[1]) if node == Nodetype.ARRAY else []

    return store.types[kind](*(default(*field) for _, field in store.fielddefs[kind][1]))


def to_dict(message):
    """Return the fields of a substitute message, after a round trip through CDR."""
    kind = message.__msgtype__
    return dataclasses.asdict(store.deserialize_cdr(store.serialize_cdr(message, kind), kind))


def install(write):
    """Replace the two packages, and call `write(topic, fields)` for each of their messages that is published."""
    vision = SimpleNamespace(**{name: partial(default_message, f"vision_msgs/msg/{name}") for name in DEFINITIONS})
    tf2 = SimpleNamespace(TFMessage=partial(default_message, "tf2_msgs/msg/TFMessage"))
    sys.modules["vision_msgs"] = sys.modules["vision_msgs.msg"] = vision
    sys.modules["tf2_msgs"] = sys.modules["tf2_msgs.msg"] = tf2
    publisher, subscription = Node.create_publisher, Node.create_subscription

    def create_publisher(node, kind, topic, *rest, **options):
        if not isinstance(kind, partial):
            return publisher(node, kind, topic, *rest, **options)
        return SimpleNamespace(publish=lambda message: write(topic, to_dict(message)))

    def create_subscription(node, kind, topic, callback, *rest, **options):
        if not isinstance(kind, partial):
            return subscription(node, kind, topic, callback, *rest, **options)
        parse = partial(json.loads, object_hook=lambda fields: SimpleNamespace(**fields))
        return subscription(node, String, topic, lambda message: callback(parse(message.data)), *rest, **options)

    Node.create_publisher, Node.create_subscription = create_publisher, create_subscription
