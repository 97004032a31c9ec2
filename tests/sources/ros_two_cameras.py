"""Simulate two cameras for `test_ros.py`, run `edge-rgbd run` for each, and assert what the two publish.

argv[1] is a directory that holds `frame.npz`, and argv[2] is a model. `left` finds its topics by its namespace. `right`
has another node name, and gets its topics by remapping. Both use the same TF frame names, on different `/tf` topics.
"""

import atexit
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.time import Time
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import CameraInfo, Image
from std_msgs.msg import String
from visualization_msgs.msg import Marker, MarkerArray

NODE_NAMES = {"left": "left/edge_rgbd", "right": "grasp"}
ARGUMENTS = {
    "left": "--ros-args -r __ns:=/left -r /tf:=tf -p use_sim_time:=true --ros-args",
    "right": "--ros-args -r __node:=grasp -r color:=/right/color/image -- --color-topic color --depth-topic depth "
    "--ros-args -r depth:=/right/depth/image -r grasp:/tf:=/right/tf -r ~/markers:=/boxes -p grasp:use_sim_time:=true",
}
PERIOD_NS = 100_000_000
directory = Path(sys.argv[1])
frame, processes = np.load(directory / "frame.npz"), {}
for side, arguments in ARGUMENTS.items():
    with (directory / f"{side}.json").open("w") as output:
        command = [
            sys.executable,
            Path(__file__).with_name("ros_robot.py"),
            directory / f"{side}.sent",
            "run",
            sys.argv[2],
        ]
        options = f"--source ros --publish --json --target-frame arm {arguments}".split()
        processes[side] = subprocess.Popen([*command, *options], stdout=output)
    atexit.register(processes[side].kill)

rclpy.init()
node = rclpy.create_node("simulator")
messages = {
    "color/image": Image(height=240, width=320, encoding="rgb8", step=960, data=frame["rgb"].tobytes()),
    "depth/image": Image(height=240, width=320, encoding="16UC1", step=640, data=frame["depth"].tobytes()),
    "color/camera_info": CameraInfo(height=240, width=320, k=[262.5, 0.0, 159.5, 0.0, 262.5, 119.5, 0.0, 0.0, 1.0]),
    "tf": String(),
}
publishers = {
    (side, x): node.create_publisher(type(messages[x]), f"/{side}/{x}", 5) for side in ARGUMENTS for x in messages
}
clock_publisher = node.create_publisher(Clock, "/clock", 1)
statuses, markers = {}, {}
node.create_subscription(
    DiagnosticArray,
    "/diagnostics",
    lambda m: statuses.update({m.status[0].name: (m.status[0].values[0].value, m.header.stamp.sec)}),
    10,
)
node.create_subscription(MarkerArray, "/left/edge_rgbd/markers", lambda m: markers.update(left=m.markers), 1)
node.create_subscription(MarkerArray, "/boxes", lambda m: markers.update(right=m.markers), 1)
now_ns, episode_index, active_sides = 10**9, 0, set(ARGUMENTS)


def publish_step():
    global now_ns
    now_ns += PERIOD_NS
    stamp = Time(nanoseconds=now_ns).to_msg()
    clock_publisher.publish(Clock(clock=stamp))
    for side in active_sides:
        x_m = 10 * episode_index + 100 * (side == "right")
        pose = {"translation": {"x": x_m, "y": 0, "z": 0}, "rotation": {"x": 0, "y": 0, "z": 0, "w": 1}}
        header = {"stamp": {"sec": stamp.sec, "nanosec": stamp.nanosec}, "frame_id": "arm"}
        messages["tf"].data = json.dumps(
            {"transforms": [{"header": header, "child_frame_id": "optical", "transform": pose}]}
        )
        for topic, message in messages.items():
            if topic != "tf":
                message.header.stamp, message.header.frame_id = stamp, "optical"
            publishers[side, topic].publish(message)


def wait_until(predicate):
    deadline_s = time.monotonic() + 90
    while not predicate():
        assert time.monotonic() < deadline_s, (statuses, {side: len(x) for side, x in markers.items()})
        publish_step()
        step_end_s = time.monotonic() + PERIOD_NS / 1e9
        while time.monotonic() < step_end_s:
            rclpy.spin_once(node, timeout_sec=0.02)


def read_lines(name):
    return [json.loads(line) for line in (directory / name).read_text().split("\n")[:-1]]


def list_positions(side):
    """Return the stamp of each frame that has detections, and the camera's x coordinate to the nearest 10 m."""
    lines = [line for line in read_lines(f"{side}.json") if line["detections"]]
    return [(line["stamp"], round(line["detections"][0]["center_m"][0], -1)) for line in lines]


def is_cleared(side, status):
    """Return whether a side has this status, no markers, and empty arrays as its last messages."""
    last_messages = dict(read_lines(f"{side}.sent"))
    return (
        statuses[f"{NODE_NAMES[side]}: camera"][0] == status
        and [marker.action for marker in markers[side]] == [Marker.DELETEALL]
        and [last_messages[f"~/{x}detections"]["detections"] for x in ("", "certified_", "patch_certified_")]
        == [[]] * 3
    )


wait_until(lambda: all(len(list_positions(side)) >= 8 and len(markers.get(side, ())) > 1 for side in ARGUMENTS))
wait_until(lambda: {status for status, _ in statuses.values()} == {"ok"})
assert statuses.keys() == {f"{name}: camera" for name in NODE_NAMES.values()}
assert all(0 < stamp_s <= now_ns / 1e9 for _, stamp_s in statuses.values()), statuses
names = [
    f"{namespace}/{name}".lstrip("/").rstrip("0123456789") for name, namespace in node.get_node_names_and_namespaces()
]
assert sorted(names) == ["grasp", "grasp_camera_pid", "left/edge_rgbd", "left/edge_rgbd_camera_pid", "simulator"], names

# The stamps after the reset repeat some of the last ones.
now_ns, episode_index = now_ns - 8 * PERIOD_NS, 1
for side, offset_m in (("left", 0), ("right", 100)):
    wait_until(lambda: [x_m for _, x_m in list_positions(side)].count(offset_m + 10) >= 3)  # noqa: B023
    positions = list_positions(side)
    assert positions == sorted(set(positions), key=lambda position: position[::-1]), positions
    assert {x_m for _, x_m in positions} == {offset_m, offset_m + 10}

good_depth, messages["depth/image"].data = messages["depth/image"].data, bytes(9)
wait_until(lambda: is_cleared("left", "bad frame"))
messages["depth/image"].data = good_depth
wait_until(lambda: len(markers["left"]) > 1)
active_sides.remove("left")
wait_until(lambda: is_cleared("left", "no camera"))
wait_until(lambda: len(markers["right"]) > 1)
processes["right"].terminate()
wait_until(lambda: is_cleared("right", "stopped"))
processes["left"].terminate()
assert [process.wait() for process in processes.values()] == [0, 0]
for side, name in NODE_NAMES.items():
    links = [link for topic, fields in read_lines(f"{side}.sent") if topic == "/tf" for link in fields["transforms"]]
    assert {link["child_frame_id"].rpartition("/")[0] for link in links} == {name}
