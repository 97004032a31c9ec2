"""Commands that are killed or run out of disk space leave no damaged files.

Each command is killed at two points by default. Set EDGE_RGBD_KILLS=30 to try more.
"""

import os
import random
import re
import shutil
import signal

import numpy as np
import pytest
from faults import start_command
from support import make_scene, write_frames

from edge_rgbd.data.dataset import read_dataset
from edge_rgbd.data.prepared import prepare_crops
from edge_rgbd.vision.crops import Preprocessing

pytestmark = pytest.mark.system

KILLS = int(os.environ.get("EDGE_RGBD_KILLS", 2))


def read_files(directory):
    """Return each file's content by path, without timestamps and other parts that differ between identical runs."""

    def read_content(path):
        if path.suffix == ".npz":
            return {name: array.tobytes() for name, array in np.load(path).items()}
        if path.suffix == ".html":
            return path.read_text().endswith("</html>")
        return re.sub(rb'"20\d\d-\d\d-\d\dT[^"]*"', b"", path.read_bytes())

    return {path: read_content(path) for path in directory.rglob("[!.]*") if path.is_file()}


def list_faults(changes):
    """Return the faults to inject, each as the options for `start_command` and the expected exit code.

    The first is a full disk. The others kill the process before one of its `changes` to the disk, because all kills
    between the same two changes leave the same files.
    """
    moments = random.Random(0).sample(range(1, changes), min(KILLS, changes - 1))
    return [({"max_file_bytes": 600}, 2), *(({"kill_at": moment}, -signal.SIGKILL) for moment in moments)]


@pytest.mark.parametrize("name", ["train", "export", "evaluate", "build"])
def test_an_interrupted_command_damages_no_file_and_succeeds_when_repeated(name, run, small, exported, tmp_path):
    out, model = tmp_path / "out", exported("tensorrt", "fp32")
    earlier = run if name == "train" else model.parent
    arguments = {
        "train": [small, "--out", out, "--epochs", 3, "--weights", "none", "--device", "cpu", "--overwrite"],
        "export": [run, "--out", out, "--target", "cpu", "--precision", "fp32", "--device", "cpu", "--overwrite"],
        "evaluate": [run, "--out", out, "--threat", "color-l2", "--crops", 4, "--steps", 1, "--device", "cpu"],
        "build": [model, "--force"],
    }[name]

    def run_command(*, reset_directory=True, **fault):
        if reset_directory:
            shutil.rmtree(out, ignore_errors=True)
            shutil.copytree(earlier, out)
        return start_command(out, [name, *arguments], **fault)()

    before = read_files(shutil.copytree(earlier, out))
    code, changes = run_command()
    assert code == 0
    after = read_files(out)
    for number, (fault, expected) in enumerate(tried := list_faults(changes), 1):
        assert run_command(**fault)[0] == expected
        now = read_files(out)
        for path, content in before.items():
            assert now.get(path) in (content, after.get(path)), fault
        if number == len(tried) or KILLS > 2:
            assert run_command(reset_directory=False)[0] == 0
            assert not list(out.rglob("*.partial"))
            assert read_files(out).keys() == after.keys()
            # TensorRT builds are not reproducible, so the contents of engines are not compared.
            assert name == "build" or read_files(out) == after, fault


def test_an_interrupted_recording_leaves_the_dataset_readable(tmp_path):
    out, frames = tmp_path / "data", write_frames(tmp_path / "frames", [make_scene(n, ["cone"]) for n in range(6)])
    arguments = ["record", "--source", frames, "--label", "cone", "--out", out]
    code, changes = start_command(out, arguments)()
    assert code == 0
    for fault, expected in [*list_faults(changes - 3), ({}, 0)]:
        before = read_files(out)
        assert start_command(out, arguments, **fault)()[0] == expected
        assert before.items() <= read_files(out).items()
        dataset = read_dataset(out)
        crops = prepare_crops(dataset, dataset.samples, ["cone"], Preprocessing(color_px=8, normals_px=8))
        assert crops.has_depth().all()


def test_two_concurrent_builds_leave_one_valid_engine(exported, tmp_path):
    waits = [start_command(tmp_path, ["build", exported("tensorrt", "fp16")]) for _ in range(2)]
    assert [wait()[0] for wait in waits] == [0, 0]
    (engine,) = tmp_path.rglob("*.engine")
    written = engine.stat().st_mtime_ns
    assert start_command(tmp_path, ["build", exported("tensorrt", "fp16")])()[0] == 0
    assert engine.stat().st_mtime_ns == written
