"""Write and read directories in the layout of `collect`, without a video or a model."""

import csv
from contextlib import closing

import numpy as np
from support import write_crop

from edge_rgbd.data.saving import get_crop_paths
from edge_rgbd.data.tracks import get_track_directory, read_track_table
from edge_rgbd.robot.collecting.collector import MIN_FRAMES, Collector
from edge_rgbd.vision.camera import Camera
from edge_rgbd.vision.crops import RawCrop
from edge_rgbd.vision.frame import Frame


def write_tracks(root, labels, crop_count=3, proposed="", looks_like=""):
    """Write a table with a row for each label, and random crops for each row."""
    for number in range(1, len(labels) + 1):
        for crop in range(crop_count):
            write_crop(*get_crop_paths(get_track_directory(root, number), crop), (number, crop))
    rows = "".join(f"{number},{label},,{proposed},{looks_like}\n" for number, label in enumerate(labels, 1))
    (root / "tracks.csv").write_text(f"track,label,dropped,proposed,looks_like\n{rows}", "utf-8")
    return root


class WholeFrameRegion:
    def crop(self, frame):
        return RawCrop(frame.rgb, frame.depth_mm, frame.camera)


def add_tracks(root, proposals):
    """Collect one identical track for each proposal, as `collect` does with a model."""
    frame = Frame(np.full((12, 10, 3), 90, np.uint8), np.full((12, 10), 800, np.uint16), Camera(500, 500, 5, 6))
    with closing(Collector(root)) as collector:
        for _ in range(MIN_FRAMES):
            collector.add_frame(frame, [WholeFrameRegion()] * len(proposals), range(len(proposals)), proposals)
    return root


def read_labels(root):
    return [track.label for track in read_track_table(root).tracks]


def read_rows(root):
    with (root / "tracks.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))
