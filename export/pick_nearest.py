"""An example ROS 2 node, which publish_nearests the nearest certified object of one class for a gripper.

    python export/pick_nearest.py mug

It publishes that object's pose on /pick_target. Distances are from the origin of the frame that the detections are in,
which is the robot's base if `edge-rgbd run` was given `--target-frame base_link`. Both topics are relative,
so `--ros-args -r __ns:=/left` selects that camera.
"""

import argparse
import math

import rclpy
from geometry_msgs.msg import PoseStamped
from rclpy.node import Node
from vision_msgs.msg import Detection3D, Detection3DArray


class PickNearest(Node):
    """Publishes the pose of the nearest certified object with a label, for each frame that has one."""

    def __init__(self, label: str) -> None:
        super().__init__("pick_nearest")
        self._label = label
        self._targets = self.create_publisher(PoseStamped, "pick_target", 1)
        self.create_subscription(Detection3DArray, "edge_rgbd/certified_detections", self.publish_nearest, 1)

    def publish_nearest(self, message: Detection3DArray) -> None:
        """Handle one frame. Every detection on this topic is accepted, so each has one hypothesis."""
        matches = [
            detection for detection in message.detections if detection.results[0].hypothesis.class_id == self._label
        ]
        if matches:
            self._targets.publish(
                PoseStamped(header=message.header, pose=min(matches, key=compute_distance_m).bbox.center)
            )


def compute_distance_m(detection: Detection3D) -> float:
    """Return the distance of an object's centre from the origin."""
    centre = detection.bbox.center.position
    return math.hypot(centre.x, centre.y, centre.z)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("label", help="the class to pick")
    arguments, ros_arguments = parser.parse_known_args()
    rclpy.init(args=ros_arguments)
    rclpy.spin(PickNearest(arguments.label))
