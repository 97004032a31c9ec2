"""Score a model on real frames that are turned by multiples of 90 degrees, as a rolled camera would deliver them.

python benchmarks/rolled.py ../shared/data/tabletop runs/recognition/accurate-tabletop-0/int8
"""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np

from edge_rgbd import Camera
from edge_rgbd.robot.scoring.frames import LabelledFrames
from edge_rgbd.robot.scoring.score import score
from edge_rgbd.vision.images import encode_pair


def write_rotated_frames(frames, directory, quarter_turns):
    """Write the frames, their boxes and their camera, turned anticlockwise this many times."""
    rows = [("color", "depth", "label", "x", "y", "width", "height")]
    for number, objects in enumerate(frames.objects):
        frame, boxes = frames.read(number), [sample.box for sample in objects]
        rgb, depth_mm, camera = frame.rgb, frame.depth_mm, frame.camera
        for _ in range(quarter_turns):
            columns = rgb.shape[1]
            rgb, depth_mm = np.rot90(rgb), np.rot90(depth_mm)
            boxes = [(y, columns - x - width, height, width) for x, y, width, height in boxes]
            camera = Camera(camera.fy, camera.fx, camera.cy, columns - 1 - camera.cx, camera.name)
        names = f"{number}.png", f"{number}_depth.png"
        for name, content in zip(names, encode_pair(rgb, depth_mm), strict=True):
            (directory / name).write_bytes(content)
        rows += [(*names, sample.label, *box) for sample, box in zip(objects, boxes, strict=True)]
    (directory / "camera.yaml").write_bytes(camera.to_yaml(*depth_mm.shape[::-1]))
    with (directory / "manifest.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a manifest of whole frames, whose test frames are used")
    parser.add_argument("model", type=Path)
    arguments = parser.parse_args()
    frames = LabelledFrames.of(arguments.data)
    for quarter_turns in range(4):
        with tempfile.TemporaryDirectory() as directory:
            write_rotated_frames(frames, Path(directory), quarter_turns)
            result = score(arguments.model, directory)
        print(f"{90 * quarter_turns} degrees: recall {result.recall:.1%}, precision {result.precision:.1%}")


if __name__ == "__main__":
    main()
