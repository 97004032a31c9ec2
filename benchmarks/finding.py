"""Count the labelled objects that `find_objects` locates with an intersection over union (IoU) of at least 0.5.

    python benchmarks/finding.py ../shared/data --frames test

`--frames tuning` uses only the `learn` frames of the clutter dataset, on which that function's constants were chosen.
"""

import argparse
from pathlib import Path

import numpy as np
from clutter import clutter_frames

from edge_rgbd import Camera
from edge_rgbd.console import show_messages
from edge_rgbd.finding.search import Search, find_objects
from edge_rgbd.robot.scoring.frames import LabelledFrames
from edge_rgbd.robot.scoring.matching import match_boxes
from edge_rgbd.vision.images import read_depth


def count_matches(frames, camera):
    """Return the numbers of matched, labelled and found boxes, summed over the frames."""
    totals = np.zeros(3, int)
    for depth, truths in frames:
        found = [region.box for region in find_objects(read_depth(depth), camera, Search())]
        totals += len(match_boxes(truths, found)), len(truths), len(found)
    return totals


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds clutter and tabletop")
    parser.add_argument("--frames", choices=["tuning", "test"], required=True)
    arguments = parser.parse_args()

    clutter = arguments.data / "clutter"
    frames = clutter_frames(clutter, "learn" if arguments.frames == "tuning" else "test")
    truths = [(depth, list(boxes.values())) for _, depth, boxes in frames]
    matched, labelled, found = count_matches(truths, Camera.from_file(clutter / "camera.yaml"))
    print(f"clutter: {matched} of {labelled} found ({matched / labelled:.1%}), at a precision of {matched / found:.1%}")

    if arguments.frames == "test":
        tabletop = LabelledFrames.of(arguments.data / "tabletop", "all")
        truths = [(objects[0].depth, [sample.box for sample in objects]) for objects in tabletop.objects]
        matched, labelled, _ = count_matches(truths, tabletop.dataset.camera)
        print(f"tabletop: {matched} of {labelled} found ({matched / labelled:.1%}); not all of its objects are boxed")


if __name__ == "__main__":
    show_messages()
    main()
