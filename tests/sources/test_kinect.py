"""Tests of the Kinect v1 source, with recordings that fakenect replays through the real `freenect` binding."""

import json
import os
import shutil
import signal
import subprocess
import time
from importlib.util import find_spec
from pathlib import Path

import cv2
import pytest
from support import EDGE_RGBD, compute_iou, make_scene, require_dataset, require_tool

from edge_rgbd.data.dataset import read_dataset
from edge_rgbd.vision.images import read_pair


@pytest.fixture
def replay(tmp_path):
    """Yield a function `start(frames, *arguments)` that runs `edge-rgbd` on a simulated Kinect.

    Each frame is (time in seconds, rgb, depth_mm). The function returns the running process.
    """
    require_tool(shutil.which("fakenect") and find_spec("freenect"), "fakenect and the freenect binding")
    shim, directory, started = tmp_path / "shim.so", tmp_path / "recording", []
    subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, Path(__file__).with_name("fakenect_shim.c")], check=True)

    def start(frames, *arguments):
        directory.mkdir()
        names = []
        for number, (seconds, rgb, depth_mm) in enumerate(frames):
            names += [f"d-{1 + seconds:.6f}-{number}.pgm", f"r-{1.001 + seconds:.6f}-{number}.ppm"]
            (directory / names[-2]).write_bytes(b"P5 640 480 65535\n" + depth_mm.astype("<u2").tobytes())
            (directory / names[-1]).write_bytes(b"P6 640 480 255\n" + rgb.tobytes())
        (directory / "INDEX.txt").write_text("\n".join(names) + "\n")
        # fakenect is a wrapper script that sets environment variables and waits. It would receive the signals meant for
        # the command, so copy its environment and start the command directly.
        listing = subprocess.check_output(["fakenect", directory, "env", "-0"], text=True)
        environment = dict(entry.split("=", 1) for entry in listing.split("\0") if entry)
        command = [*EDGE_RGBD, *map(str, arguments), "--source", "kinect", "--json"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
        started.append(subprocess.Popen(command, env=environment | {"LD_PRELOAD": str(shim)}, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def render_static_scene(seed, times):
    """Return frames that show the same scene at each of these times, in seconds."""
    rendered = make_scene(seed)
    return [(seconds, rendered.rgb, rendered.depth_mm) for seconds in times]


def assert_released(process):
    """Check that the driver's process has exited along with its parent."""
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


def test_objects_in_real_frames_are_labelled_correctly(replay, tabletop_model):
    data = require_dataset("tabletop")
    samples = read_dataset(data).split("test")
    files = list(dict.fromkeys((sample.color, sample.depth) for sample in samples))
    frames = [(0.3 * number, *read_pair(*pair)) for number, pair in enumerate(files)]
    process = replay(frames, "run", tabletop_model, "--camera", data / "camera.yaml", "--frames", len(frames))
    lines = [json.loads(line) for line in process.communicate(timeout=120)[0].splitlines()]

    assert (process.returncode, lines[-1]["dropped"]) == (0, 0)
    detections = {color: line["detections"] for (color, _), line in zip(files, lines, strict=True)}
    is_correct = [
        found["label"] == sample.label
        for sample in samples
        for found in detections[sample.color]
        if compute_iou(found["box"], sample.box) >= 0.5 and not found["rejected"]
    ]
    assert is_correct.count(True) >= 0.6 * len(samples)
    assert is_correct.count(False) <= 2


@pytest.mark.parametrize("times", [[0, 0.2, 0.4], [0, 0.2, 0.4, 600]], ids=["unplugged", "stalled"])
def test_a_lost_camera_is_reported_and_reopened(replay, exported, times):
    process = replay(render_static_scene(0, times), "run", exported(), "--frames", 5)
    out, err = process.communicate(timeout=60)
    stamps = [json.loads(line)["stamp"] for line in out.splitlines()]
    assert process.returncode == 0
    assert len(set(stamps)) == 5
    assert stamps == sorted(stamps)
    assert err.index("has stalled") < err.rindex("is delivering frames")
    assert_released(process)


@pytest.mark.parametrize("how", ["SIGINT", "SIGTERM", "closed pipe"])
def test_stopping_releases_the_camera_and_leaves_a_playable_video(replay, exported, tmp_path, how):
    process = replay(
        render_static_scene(0, [n / 10 for n in range(40)]), "run", exported(), "--save", tmp_path / "v.mp4"
    )
    assert [len(json.loads(process.stdout.readline())["detections"]) for _ in range(4)] == [6] * 4
    if how == "closed pipe":
        process.stdout.close()
    else:
        os.killpg(process.pid, getattr(signal, how))
    assert process.wait(30) == 0
    assert "Traceback" not in process.stderr.read()
    assert_released(process)
    video = cv2.VideoCapture(str(tmp_path / "v.mp4"))
    assert [video.read()[0] for _ in range(3)] == [True] * 3


def test_frames_are_dropped_and_counted_when_the_reader_is_slow(replay, exported):
    # Standard output is left unread until its pipe is full, which blocks the loop while the camera keeps sending.
    process = replay(render_static_scene(0, [n / 30 for n in range(150)]), "run", exported(), "--frames", 70)
    lines = [process.stdout.readline()]
    time.sleep(3.5)
    lines = [json.loads(line) for line in lines + process.stdout.readlines()]
    assert lines[-1]["dropped"] >= 10


def test_a_missing_kinect_gives_a_one_line_error(exported, cli):
    require_tool(find_spec("freenect"), "the freenect binding")
    result = cli("run", exported(), "--source", "kinect:99")
    assert result.code == 2
    assert "Kinect" in result.error or "USB" in result.error
