"""A simulated ROS 2 camera driver for `test_ros.py`, which publishes the frame in the `.npz` file at argv[1].

It sends good frames, then nothing, empty depth, truncated depth and good frames again. In each phase it waits for the
matching status on `/diagnostics`, and it exits with 1 if that takes too long. It also waits for an annotated image, and
for the markers of six objects.
"""

import json
import sys
import time

import numpy as np
import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import CameraInfo, Image
from std_msgs.msg import String
from visualization_msgs.msg import MarkerArray

frame = np.load(sys.argv[1])
rclpy.init()
node = rclpy.create_node("camera")
messages = {
    "/kinect2/qhd/image_color_rect": Image(
        height=480, width=640, encoding="bgr8", step=1920, data=frame["rgb"][..., ::-1].tobytes()
    ),
    "/kinect2/qhd/image_depth_rect": Image(
        height=480, width=640, encoding="16UC1", step=1280, data=frame["depth"].tobytes()
    ),
    "/kinect2/qhd/image_ir_rect": Image(height=480, width=640, encoding="16UC1", step=1280, data=bytes(480 * 1280)),
    "/kinect2/qhd/camera_info": CameraInfo(
        height=480, width=640, k=[525.0, 0.0, 319.5, 0.0, 525.0, 239.5, 0.0, 0.0, 1.0]
    ),
}
# The images are reliable, as DDS loses large best-effort messages at random. The small `camera_info` is best-effort.
publishers = {
    topic: node.create_publisher(type(m), topic, 1 if isinstance(m, Image) else qos_profile_sensor_data)
    for topic, m in messages.items()
}
statuses = []
node.create_subscription(
    DiagnosticArray,
    "/diagnostics",
    lambda m: statuses.append((m.status[0].values[0].value, ord(m.status[0].level))),
    10,
)
drawn = {}
node.create_subscription(Image, "/edge_rgbd/image", lambda m: drawn.update(image=len(m.data) == 640 * 480 * 3), 1)
node.create_subscription(MarkerArray, "/edge_rgbd/markers", lambda m: drawn.update({len(m.markers): True}), 1)
transforms = node.create_publisher(String, "/tf", 10)


def publish_pose(stamp):
    """Place the camera 2 m along the base's x axis. This is sent after the images, as a slower node would."""
    header = {"stamp": {"sec": stamp.sec, "nanosec": stamp.nanosec}, "frame_id": "arm"}
    pose = {"translation": {"x": 2, "y": 0, "z": 0}, "rotation": {"x": 0, "y": 0, "z": 0, "w": 1}}
    link = {"header": header, "child_frame_id": "kinect2_rgb_optical_frame", "transform": pose}
    transforms.publish(String(data=json.dumps({"transforms": [link]})))


OK, ERROR = 0, 2
good, depth = frame["depth"].tobytes(), messages["/kinect2/qhd/image_depth_rect"]
# The depth data to send for each status. None means that nothing is published.
phases = {"no camera": None, "no depth": bytes(len(good)), "bad frame": good[:99]}
deadline = time.monotonic() + 90
for awaited_status, depth_bytes in [("ok", good), *phases.items(), ("ok", good)]:
    depth.data = depth_bytes or b""
    statuses.clear()
    expected = awaited_status, OK if awaited_status == "ok" else ERROR
    while not (expected in statuses and drawn.get("image") and 13 in drawn) and time.monotonic() < deadline:
        stamp = node.get_clock().now().to_msg()
        for topic, message in messages.items() if depth_bytes else ():
            message.header.stamp, message.header.frame_id = stamp, "kinect2_rgb_optical_frame"
            publishers[topic].publish(message)
        publish_pose(stamp)
        for timeout_s in (0.1, 0, 0, 0):
            rclpy.spin_once(node, timeout_sec=timeout_s)
    print(awaited_status, expected in statuses, file=sys.stderr)
sys.exit(time.monotonic() >= deadline)
