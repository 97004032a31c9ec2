"""Importing this installs the substitutes of `ros_stand_ins.py`, and lets their messages pass between real nodes.

A substitute message is published as JSON on a real `std_msgs/String` topic, which is what a substitute's subscription
reads.
"""

import json
import time
from functools import partial
from types import SimpleNamespace

import ros_stand_ins
from rclpy.node import Node
from std_msgs.msg import String

real_publisher = Node.create_publisher


def create_publisher(node, kind, topic, *rest, **options):
    if not isinstance(kind, partial):
        return real_publisher(node, kind, topic, *rest, **options)
    publisher = real_publisher(node, String, topic, *rest, **options)
    # A person starts the subscriber first. A test starts both nodes at once, so the publisher waits.
    deadline = time.monotonic() + 60
    while topic == "~/detections" and not publisher.get_subscription_count() and time.monotonic() < deadline:
        time.sleep(0.02)
    return SimpleNamespace(
        publish=lambda message: publisher.publish(String(data=json.dumps(ros_stand_ins.to_dict(message), default=list)))
    )


ros_stand_ins.install(print)
Node.create_publisher = create_publisher
