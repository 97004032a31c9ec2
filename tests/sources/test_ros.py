"""Test the live ROS 2 source and publisher with the real rclpy, in a network namespace that has only loopback."""

import json
import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from support import IN_NETWORK_NAMESPACE, ROOT, make_scene, require_tool

from edge_rgbd.cli.source_options import rewrite_ros_arguments


def run_in_namespace(script, timeout_s=120):
    """Run a shell script in a network that has only loopback."""
    require_tool(find_spec("rclpy"), "rclpy")
    require_tool(
        subprocess.run([*IN_NETWORK_NAMESPACE, "ip link set lo up"], check=False).returncode == 0, "unshare and ip"
    )
    command = [*IN_NETWORK_NAMESPACE, f"ip link set lo up; {script}"]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout_s, check=False)


def test_run_reads_image_topics_and_publishes_detections_and_diagnostics(exported, tmp_path):
    rendered = make_scene(3)
    # Recolouring the frame makes sure that some objects are rejected.
    np.savez(
        tmp_path / "frame.npz",
        rgb=np.concatenate([rendered.rgb[:, :320], 255 - rendered.rgb[:, 320:]], 1),
        depth=rendered.depth_mm,
    )
    here, published = Path(__file__).parent, tmp_path / "published"
    camera = [sys.executable, here / "ros_camera.py", tmp_path / "frame.npz"]
    robot = [
        sys.executable,
        here / "ros_robot.py",
        published,
        "run",
        exported(),
        "--source",
        "ros",
        "--publish",
        "--json",
        *("--target-frame", "arm"),
    ]
    camera, robot = (shlex.join(map(str, command)) for command in (camera, robot))
    done = run_in_namespace(f"{robot} & {camera}; seen=$?; kill $!; wait $! && exit $seen")
    assert done.returncode == 0, done.stderr
    assert "incompatible QoS" not in done.stderr

    line, first = json.loads(done.stdout.splitlines()[0]), {}
    for topic, fields in map(json.loads, published.read_text().splitlines()):
        # Empty arrays are published until the camera's first frame.
        if first or fields.get("detections"):
            first.setdefault(topic, fields)
    header, detections = first["~/detections"]["header"], line["detections"]
    assert header["frame_id"] == line["frame_id"] == "arm"
    assert header["stamp"]["sec"] + header["stamp"]["nanosec"] / 1e9 == pytest.approx(line["stamp"], abs=1e-6, rel=0)
    assert {found["rejected"] for found in detections} == {True, False}
    for found, entry in zip(detections, first["~/detections"]["detections"], strict=True):
        assert [result["hypothesis"]["class_id"] for result in entry["results"]] == (
            [] if found["rejected"] else [found["label"]]
        )
        assert 1.5 < found["center_m"][0] < 2.5
        assert [entry["bbox"]["center"]["position"][axis] for axis in "xyz"] == found["center_m"]
        assert [entry["bbox"]["center"]["orientation"][axis] for axis in "xyzw"] == found["orientation"]
        assert [entry["bbox"]["size"][axis] for axis in "xyz"] == found["extent_m"]
        assert entry["id"] == str(found["track_id"])
    for certificate in ("certified", "patch_certified"):
        ids = [entry["id"] for entry in first[f"~/{certificate}_detections"]["detections"]]
        assert ids == [str(found["track_id"]) for found in detections if found[certificate]]
    assert {
        x["child_frame_id"]: [x["transform"]["translation"][axis] for axis in "xyz"] for x in first["/tf"]["transforms"]
    } == {f"edge_rgbd/{x['label']}_{x['track_id']}": x["center_m"] for x in detections if x["label"]}


PICK = """
import ros_stand_ins, rclpy, types
ros_stand_ins.install(print)
import pick_nearest
from geometry_msgs.msg import Point, Pose
from std_msgs.msg import Header
S = types.SimpleNamespace
def found(label, x):
    return S(results=[S(hypothesis=S(class_id=label))], bbox=S(center=Pose(position=Point(x=x))))
rclpy.init()
node = pick_nearest.PickNearest("mug")
node._targets = S(publish=lambda target: print(target.header.frame_id, target.pose.position.x))
for detections in ([found("mug", 0.9), found("can", 0.1), found("mug", -0.4)], [found("can", 0.1)]):
    node.publish_nearest(S(header=Header(frame_id="base"), detections=detections))
"""


def test_the_example_node_picks_the_nearest_object_of_its_class():
    script = f"import sys; sys.path += {[str(Path(__file__).parent), str(ROOT / 'export')]}\n{PICK}"
    done = run_in_namespace(shlex.join([sys.executable, "-B", "-c", script]))
    assert done.stdout == "base -0.4\n", done.stderr


def test_two_cameras_run_side_by_side_through_a_simulation_reset(tmp_path):
    rendered = make_scene(3)
    np.savez(tmp_path / "frame.npz", rgb=rendered.rgb[::2, ::2], depth=rendered.depth_mm[::2, ::2])
    command = (
        sys.executable,
        Path(__file__).with_name("ros_two_cameras.py"),
        tmp_path,
        ROOT / "tests/stored/format-2/cpu",
    )
    done = run_in_namespace(shlex.join(map(str, command)), timeout_s=240)
    assert done.returncode == 0, done.stderr


def test_invalid_ros_arguments_are_an_input_error():
    script = "from edge_rgbd import open_source; list(open_source('ros', ros_args=['-r', '__ns:=no slash']))"
    done = run_in_namespace(shlex.join([sys.executable, "-c", script]))
    assert "InputError: --ros-args -r __ns:=no slash" in done.stderr


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("run M --ros-args", "run M"),
        ("run M --ros-args -r a:=b --ros-args --json", "run --ros-args=-r --ros-args=a:=b --ros-args=--json M"),
        ("--ros-args -p -- run --json --ros-args x -- -- M", "run --ros-args=-p --ros-args=x --json -- M"),
    ],
)
def test_ros_arguments_are_separated_as_ros_does(line, expected):
    assert rewrite_ros_arguments(line.split()) == expected.split()


def test_the_launch_file_gives_a_command_whose_options_exist(cli):
    launch = ElementTree.parse(ROOT / "export" / "edge-rgbd.launch.xml").getroot()
    values = {argument.get("name"): argument.get("default", "absent.onnx") for argument in launch.iter("arg")}
    program, *arguments = re.sub(
        r"\$\(var (\w+)\)", lambda x: values[x[1]], launch.find("executable").get("cmd")
    ).split()
    assert program == "edge-rgbd"
    assert "absent.onnx: No such file" in cli(*arguments).error
