"""`run` reports frames that it cannot use, and neither a bad frame nor a failing output stops the detections."""

import json
import os
import resource
import shlex
import subprocess
from dataclasses import replace

import cv2
import numpy as np
import pytest
from support import EDGE_RGBD, make_scene, require_tool, write_frames

from edge_rgbd import Frame, open_source
from edge_rgbd.sources.feed import Stall

IN_MOUNT_NAMESPACE = ["unshare", "--mount", "--map-root-user", "sh", "-c"]


@pytest.fixture(scope="module")
def faulty_frames(tmp_path_factory):
    """Write a directory of seven frames that should get the statuses in `STATUSES`."""
    good, rng = make_scene(100), np.random.default_rng(0)
    one_reading = np.zeros_like(good.depth_mm)
    one_reading[8, 8] = 12_000
    depths = [
        good.depth_mm,
        one_reading,
        rng.integers(500, 2400, one_reading.shape, np.uint16),
        good.depth_mm * 20,
        good.depth_mm,
        np.full_like(one_reading, 900),
        good.depth_mm,
    ]
    directory = write_frames(tmp_path_factory.mktemp("odd"), [replace(good, depth_mm=depth) for depth in depths])
    (directory / "4.png").write_bytes(b"half a file")
    return directory


STATUSES = ["ok", "no depth", "no surface", "bad frame", "bad frame", "ok", "ok"]


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
def test_every_frame_gets_a_json_line_a_video_frame_and_a_status(cli, exported, faulty_frames, tmp_path, suffix):
    result = cli("run", exported(), "--source", faulty_frames, "--json", "--save", tmp_path / f"v{suffix}")
    lines = [json.loads(line) for line in result.out.splitlines()]
    assert result.code == 0, result.err
    assert [line["status"] for line in lines] == STATUSES
    assert [len(line["detections"]) for line in lines] == [6, 0, 0, 0, 0, 0, 6]
    assert [round(30 * line["stamp"]) for line in lines] == list(range(7))
    assert all(cause in result.err for cause in ("3_depth.png: a median depth", "4.png: not a readable image"))
    assert "7 frames processed (1 no depth, 1 no surface, 2 bad frame)" in result.err
    video = cv2.VideoCapture(str(tmp_path / f"v{suffix}"))
    has_banner = [np.abs(video.read()[1][4, 600].astype(int) - (30, 40, 200)).max() < 20 for _ in lines]
    assert has_banner == [status != "ok" for status in STATUSES]


def test_the_terminal_shows_the_status(cli, exported, faulty_frames):
    lines = [line for line in cli("run", exported(), "--source", faulty_frames).out.splitlines() if "frames/s" in line]
    assert [status in line for status, line in zip(STATUSES, lines, strict=True)] == [True] * 7


def test_a_program_that_skips_stalls_skips_bad_frames(faulty_frames):
    with open_source(faulty_frames) as source:
        assert [type(frame) for frame in source if not isinstance(frame, Stall)] == [Frame] * 5


def test_a_bad_first_frame_stops_the_run(cli, exported, tmp_path):
    rendered = make_scene(100)
    source = write_frames(tmp_path, [replace(rendered, depth_mm=rendered.depth_mm * 20), rendered])
    result = cli("run", exported(), "--source", source, "--json")
    assert (result.code, result.json["status"]) == (2, "bad frame")
    assert "--depth-unit-mm" in result.error


def test_record_skips_and_counts_unusable_frames(cli, faulty_frames, tmp_path):
    result = cli("record", "--source", faulty_frames, "--label", "a", "--out", tmp_path, "--find", "nearest", "--json")
    assert (result.json["skipped"]["bad data"], result.json["skipped"]["no depth"]) == (2, 1)


@pytest.fixture(scope="module")
def noisy_frames(tmp_path_factory):
    """Write 30 frames whose colour is noise, so that the video compresses badly and objects are rejected."""
    rendered, rng = make_scene(100), np.random.default_rng(0)
    scenes = [
        replace(rendered, rgb=rng.integers(0, 256, (120, 160, 3), np.uint8).repeat(4, 0).repeat(4, 1))
        for _ in range(30)
    ]
    return write_frames(tmp_path_factory.mktemp("busy"), scenes)


def run_with_small_disk(disk, size, command, then="true"):
    """Run a shell command with a tmpfs of this size at `disk`, and then run `then` while it is still mounted."""
    require_tool(
        subprocess.run([*IN_MOUNT_NAMESPACE, f"mount -t tmpfs none {disk}"]).returncode == 0, "unshare and tmpfs"
    )
    script = f"mount -t tmpfs -o size={size} none {disk}; {command}; code=$?; {then}; exit $code"
    return subprocess.run([*IN_MOUNT_NAMESPACE, script], capture_output=True, text=True)


def command(*arguments):
    """Return the shell command for `edge-rgbd run --json` with these arguments."""
    return shlex.join(map(str, [*EDGE_RGBD, "run", *arguments, "--backend", "onnxruntime", "--json"]))


@pytest.mark.parametrize("suffix", [".mp4", ".avi"])
@pytest.mark.system
def test_a_full_disk_ends_the_video_early_and_leaves_it_playable(exported, noisy_frames, tmp_path, suffix):
    (disk := tmp_path / "disk").mkdir()
    run = command(exported(), "--source", noisy_frames, "--save", disk / f"v{suffix}")
    done = run_with_small_disk(disk, "2m", run, f"cp {disk}/v{suffix} {tmp_path}")
    assert (done.returncode, len(done.stdout.splitlines()), done.stderr.count("No space left")) == (2, 30, 1)
    video = cv2.VideoCapture(str(tmp_path / f"v{suffix}"))
    assert f"the video ends after {sum(video.read()[0] for _ in range(30))} frames" in done.stderr


@pytest.mark.system
def test_a_full_disk_stops_only_the_saving_of_rejected_crops(exported, noisy_frames, tmp_path):
    done = run_with_small_disk(
        tmp_path, "64k", command(exported(), "--source", noisy_frames, "--save-rejected", tmp_path)
    )
    assert (done.returncode, len(done.stdout.splitlines()), done.stderr.count("No space left")) == (2, 30, 1)


@pytest.mark.system
def test_a_write_error_on_standard_output_leaves_the_video_complete(exported, noisy_frames, tmp_path):
    run = command(exported(), "--source", noisy_frames, "--frames", 5, "--save", tmp_path / "v.mp4")
    done = subprocess.run(f"{run} > /dev/full", shell=True, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("No space left")) == (2, 1)
    assert cv2.VideoCapture(str(tmp_path / "v.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 5


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
@pytest.mark.system
def test_a_video_that_a_quota_cuts_short_is_reported(exported, noisy_frames, tmp_path, suffix):
    done = subprocess.run(
        shlex.split(command(exported(), "--source", noisy_frames, "--frames", 15, "--save", tmp_path / f"v{suffix}")),
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (600_000,) * 2),
    )
    assert (done.returncode, len(done.stdout.splitlines())) == (2, 15)
    assert "not written in full" in done.stderr


def test_a_video_name_that_is_not_utf_8_gives_an_error_instead_of_a_crash(exported, faulty_frames, tmp_path):
    name = tmp_path / os.fsdecode(b"caf\xe9.mp4")
    done = subprocess.run(
        [*EDGE_RGBD, "run", exported(), "--source", faulty_frames, "--save", name], capture_output=True
    )
    assert done.returncode == 2
    assert b"not UTF-8" in done.stderr
