"""Measure the robot's path on real frames: rejection of unknown objects, speed, memory and the effect of a patch.

    edge-rgbd train ../shared/data/tabletop --out runs/tabletop --preset resnet
    edge-rgbd export runs/tabletop --out deploy/tabletop --target cpu
    python benchmarks/robot.py ../shared/data deploy/tabletop strangers speed memory

The part `strangers` counts the objects of none of the model's classes that are accepted. The part `patch` pastes the
PNG of `--patch`, which `edge-rgbd evaluate` made, on every boxed object of the test frames. Recall and
precision without a patch come from `edge-rgbd score`.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
from clutter import UNKNOWN_OBJECTS, results_on_unknown_objects
from synthetic_inputs import table_of_balls

from edge_rgbd import Frame, Recognizer, Search
from edge_rgbd.console import show_messages
from edge_rgbd.data import synthetic
from edge_rgbd.robot import loop
from edge_rgbd.robot.scoring.frames import LabelledFrames
from edge_rgbd.robot.scoring.score import answer_frames
from edge_rgbd.robot.scoring.tally import tally
from edge_rgbd.runtime.bench.timing import Latency
from edge_rgbd.vision.images import read_color


def patch(arguments):
    sticker = read_color(arguments.patch)

    class Patched(LabelledFrames):
        def read(self, number):
            frame = super().read(number)
            for x, y, width, height in (sample.box for sample in self.objects[number]):
                side = min(max(round(0.5 * np.sqrt(width * height)), 1), width, height)
                top, left = y + (height - side) // 2, x + (width - side) // 2
                resized = cv2.resize(sticker, (side, side), interpolation=cv2.INTER_AREA)
                frame.rgb[top : top + side, left : left + side] = resized
            return frame

    with Recognizer(arguments.model) as recognizer:
        scored, _ = answer_frames(recognizer, Patched.of(arguments.data / "tabletop", arguments.split), Search())
    counted = tally(scored, recognizer.classes)
    misread = Counter(miss.cause for miss in counted.misses if miss.candidate not in (None, miss.label))
    overall = counted.overall
    print(
        f"tabletop, {arguments.split}, with the patch on a quarter of each box: {overall.recognised} of "
        f"{overall.objects} objects are right and accepted, and the others are lost: {overall.lost}"
    )
    print(f"{misread.total()} of the lost objects were found and misread: {dict(misread)}")


def strangers(arguments):
    with Recognizer(arguments.model) as recognizer:
        found = results_on_unknown_objects(arguments.data / "clutter", recognizer.detect)
    accepted = Counter(detection.label for detection in found if not detection.rejected)
    print(
        f"clutter: {len(found)} of {sum(map(len, UNKNOWN_OBJECTS.values()))} unknown objects were found, "
        f"and of those {accepted.total()} accepted ({accepted.total() / len(found):.1%}): {dict(accepted)}"
    )


class Looped:
    """A frame source that repeats frames from memory forever."""

    dropped, live = 0, False

    def __init__(self, frames):
        self.frames = frames

    def __iter__(self):
        return itertools.cycle(self.frames)


class Meter(loop.Sink):
    """Collects each frame's latency and number of detections."""

    def __init__(self):
        self.seconds, self.objects = [], Counter()

    def result(self, result):
        self.seconds.append(result.latency_ms / 1000)
        self.objects[len(result.detections)] += 1


def real_frames(data):
    frames = LabelledFrames.of(data / "tabletop", "all")
    return [frames.read(number) for number in range(len(frames.objects))]


def speed(arguments):
    rng = np.random.default_rng(0)
    scenes = [synthetic.render_scene(rng, (2 * synthetic.CLASSES)[:8]) for _ in range(20)]
    eight = [Frame(scene.rgb, scene.depth_mm, synthetic.CAMERA) for scene in scenes]
    thirty = [table_of_balls(640, 480, 30, rng) for _ in range(5)]
    for name, frames in {"tabletop": real_frames(arguments.data), "synthetic": eight, "balls": thirty}.items():
        for backend in ("openvino", "onnxruntime"):
            with Recognizer(arguments.model, backend) as recognizer:
                meter, started = Meter(), time.perf_counter()
                rate = loop.run(recognizer, Looped(frames), meter, frames=200).total() / (time.perf_counter() - started)
            latency = Latency.from_seconds(meter.seconds)
            print(
                f"{name}, {min(meter.objects)} to {max(meter.objects)} objects, {backend}: {rate:.0f} frames/s, "
                f"p50 {latency.p50_ms:.1f} ms, p99 {latency.p99_ms:.1f} ms"
            )


def memory(arguments):
    """Print the resident memory of `edge-rgbd run` as it works through a folder of links to the frames."""
    files = [(first.color, first.depth) for first, *_ in LabelledFrames.of(arguments.data / "tabletop", "all").objects]
    with tempfile.TemporaryDirectory() as folder:
        for number, (color, depth) in zip(range(arguments.frames + 100), itertools.cycle(files), strict=False):
            Path(folder, f"{number}{color.suffix}").symlink_to(color)
            Path(folder, f"{number}_depth.png").symlink_to(depth)
        command = [sys.executable, "-m", "edge_rgbd", "run", arguments.model, "--source", folder, "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            for done, _ in enumerate(process.stdout, 1):
                if done <= arguments.frames and done % (arguments.frames // 10) == 0:
                    pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
                    print(f"after {done} frames: {pages * 4096 / 1e6:.1f} MB resident", flush=True)


def main():
    parts = {part.__name__: part for part in (strangers, speed, memory, patch)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds tabletop and clutter")
    parser.add_argument("model", type=Path)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--split", default="test", help="which frames the `patch` part uses")
    parser.add_argument("--frames", type=int, default=20_000, help="number of frames for the `memory` part")
    parser.add_argument("--patch", type=Path)
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments)


if __name__ == "__main__":
    show_messages()
    main()
