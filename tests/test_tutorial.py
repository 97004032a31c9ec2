"""Run every shell block of docs/tutorial.md as it is written, from synthetic recordings to a ROS 2 subscriber.

A very small network replaces the preset `edge`, and random weights replace the pretrained download.
"""

import csv
import json
import os
import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import safetensors.torch
import torchvision
from msgspec.structs import replace
from support import IN_NETWORK_NAMESPACE, ROOT, make_tiny_preset, require_tool

from edge_rgbd import Camera
from edge_rgbd.data.synthetic_recording import CLASSES
from edge_rgbd.training.presets import PRESETS


def test_the_tutorial_works_from_a_recording_to_labelled_detections_in_ros(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(PRESETS, "edge", replace(make_tiny_preset(), min_steps=PRESETS["edge"].min_steps))
    safetensors.torch.save_file(torchvision.models.resnet18().state_dict(), weights := tmp_path / "w.safetensors")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: weights)
    page = (ROOT / "docs" / "tutorial.md").read_text()
    *blocks, listener, robot = re.findall(r"^```sh\n(.*?)^```", page, re.MULTILINE | re.DOTALL)

    # Our own commands run in this process, which has the small network. The shell runs all that lies between them.
    printed = ""
    for part in filter(str.strip, re.split(r"^(edge-rgbd .*)", "".join(blocks), flags=re.MULTILINE)):
        if part.startswith("edge-rgbd "):
            result = cli(*shlex.split(part)[1:])
            assert result.code == 0, result.out + result.err
            printed += result.out
        else:
            subprocess.run(["bash", "-eo", "pipefail", "-c", part], check=True)
    assert printed.count("Added 5 tracks") == 4
    assert "Parity passed" in printed
    assert json.loads(Path("report/check.json").read_text())["passed"]
    assert "synthetic" in Path("report/check.html").read_text()

    received = re.findall(r"^(\S+) s: #\d+ (\w+) at (\S+) (\S+) (\S+) m$", run_nodes(listener, robot), re.MULTILINE)
    accepted = [(round(30 * float(time)), label, *map(float, at)) for time, label, *at in received if label in CLASSES]
    assert {label for _, label, *_ in accepted} == set(CLASSES)
    assert [found for found in accepted if not lies_in_its_true_box(Path("room-5"), *found)] == []


def run_nodes(listener, robot):
    """Run two shell blocks side by side, in a network that has only loopback. Return the first one's output."""
    require_tool(find_spec("rclpy"), "rclpy")
    require_tool(
        subprocess.run([*IN_NETWORK_NAMESPACE, "ip link set lo up"], check=False).returncode == 0, "unshare and ip"
    )
    # Python imports this file as it starts, so the page's commands get the stand-in for `vision_msgs` unchanged.
    Path("sitecustomize.py").write_text("import ros_relay\n")
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(Path.cwd()), str(ROOT / "tests" / "sources")]),
    }
    # With `set -m` the listener has a process group of its own, so that `kill` reaches the Python in it.
    script = f"ip link set lo up; set -m; ({listener}) >received 2>&1 &\n({robot}); code=$?; kill -- -$!; exit $code"
    done = subprocess.run(
        [*IN_NETWORK_NAMESPACE, script], env=environment, capture_output=True, text=True, timeout=120, check=False
    )
    assert done.returncode == 0, done.stderr
    return Path("received").read_text()


def lies_in_its_true_box(recording, frame, label, x, y, z):
    """Tell whether a point in the camera's frame projects into the box that the renderer gave for this label."""
    camera = Camera.from_file(recording / "camera.yaml")
    rows = csv.DictReader((recording / "manifest.csv").read_text().splitlines())
    row = [row for row in rows if row["label"] == label][frame]
    left, top, width, height = (int(row[name]) for name in ("x", "y", "width", "height"))
    return 0 < camera.cx + camera.fx * x / z - left < width and 0 < camera.cy + camera.fy * y / z - top < height
