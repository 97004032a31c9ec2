"""Helpers that several test modules share."""

import copy
import os
import subprocess
import sys
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
import pytest

from edge_rgbd.data import synthetic

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "data"


def require_dataset(name):
    """Return the path of a real dataset, or skip the test if it is absent."""
    if not (SHARED / name).exists():
        pytest.skip(f"the real data set ../shared/data/{name} is absent")
    return SHARED / name


def write_image(path, image):
    """Write a BGR or single-channel image in the format of the path's suffix, and return the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(path.suffix.lower(), image)[1].tobytes())
    return path


def write_crop(color, depth, seed):
    """Write a small random colour image and depth image. Equal seeds give identical files."""
    rng = np.random.default_rng(seed)
    write_image(color, rng.integers(0, 256, (12, 10, 3), np.uint8))
    write_image(depth, rng.integers(700, 900, (12, 10), np.uint16))


def save_sealed(proto, path):
    """Save an edited ONNX model with a valid checksum, so that loading gets past the checksum test."""
    from edge_rgbd.model_format.model_file import seal

    path.write_bytes(seal(proto.SerializeToString()))


def make_tiny_preset(name="resnet"):
    """Return a training preset with very few channels, so that it trains and exports in seconds."""
    from msgspec.structs import replace

    from edge_rgbd.models.architecture import TrunkShape
    from edge_rgbd.training.presets import PRESETS

    preset = PRESETS[name]
    if name == "paper":
        color = depth = TrunkShape(224, (4, 4, 8, 8), (1, 1, 1, 1))
    else:
        color, depth = TrunkShape(40, (8, 16), (1, 1)), TrunkShape(32, (16, 24), (1, 1))
    architecture = replace(preset.architecture, color=color, depth=depth, projection_width=24, gru_hidden_size=64)
    schedule = replace(preset.schedule, learning_rate=1e-2, trunk_rate=1.0) if name == "resnet" else preset.schedule
    return replace(preset, architecture=architecture, schedule=schedule, min_steps=0)


def make_backbone(shape, **architecture):
    """Return a backbone with random weights. It is ResNet-18 unless the `architecture` fields choose another."""
    from msgspec.structs import replace

    from edge_rgbd.models.backbones import create_backbone

    return create_backbone(shape, replace(make_tiny_preset().architecture, **architecture))


def make_scene(seed, labels=None):
    """Render a synthetic table-top scene with these objects, or by default with one of each class."""
    return copy.deepcopy(_render_cached_scene(seed, tuple(labels or synthetic.CLASSES)))


@lru_cache(maxsize=32)
def _render_cached_scene(seed, labels):
    return synthetic.render_scene(np.random.default_rng(seed), labels)


def write_frames(directory, scenes):
    """Write scenes as a directory of frames that `--source` can read, and return the directory."""
    for index, scene in enumerate(scenes):
        write_image(directory / f"{index}.png", scene.rgb[..., ::-1])
        write_image(directory / f"{index}_depth.png", scene.depth_mm)
    return directory


def compute_iou(a, b):
    """Return the intersection over union of two (x, y, width, height) boxes, by counting pixels."""
    first, second = np.zeros((2, 480, 640), bool)
    for mask, (x, y, width, height) in ((first, a), (second, b)):
        mask[y : y + height, x : x + width] = True
    return (first & second).sum() / (first | second).sum()


def require_tool(is_available, name):
    """Skip the test if the system package `name` is missing. Fail instead in CI, which installs them all."""
    if not is_available:
        (pytest.fail if os.environ.get("EDGE_RGBD_ALL_TOOLS") else pytest.skip)(f"needs {name}; see .ci/run")


def run_isolated(*command, cwd=None, code=0):
    """Run a command without PYTHONPATH, assert that it exits with `code`, and return the completed process."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=cwd, env=environment)
    assert done.returncode == code, done.stderr
    return done


EDGE_RGBD = [sys.executable, "-m", "edge_rgbd"]
# Runs a shell script in a network of its own, so that its ROS nodes can reach nothing else.
IN_NETWORK_NAMESPACE = ["unshare", "--net", "--map-root-user", "bash", "-c"]
