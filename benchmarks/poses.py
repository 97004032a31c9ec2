"""Compare the oriented boxes with the true ones of `ycb` (YCB-Video, Xiang et al. 2018).

    python benchmarks/poses.py ../shared/data/ycb

An object stands free if its true box is upright, rests on the table, and comes no closer than 5 mm to another true box.
It is elongated if one of its horizontal sides is at least 1.5 times the other.
"""

import argparse
import csv
from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby, product
from pathlib import Path

import numpy as np

from edge_rgbd import Camera, Detection, Search, Tracker
from edge_rgbd.finding.search import find_objects
from edge_rgbd.robot.scoring.matching import match_boxes
from edge_rgbd.vision.crops import Box
from edge_rgbd.vision.images import read_depth
from edge_rgbd.vision.rotations import to_matrix

GRID = np.array(list(product(np.linspace(-0.5, 0.5, 21), repeat=3)))


@dataclass(frozen=True, eq=False)
class Truth:
    box: Box
    centre: np.ndarray
    size: np.ndarray
    axes: np.ndarray

    @classmethod
    def from_row(cls, row):
        centre, size = (np.array([float(row[f"{name}_{axis}"]) for axis in "xyz"]) for name in ("centre", "size"))
        axes = np.array([[float(row[f"r{a}{b}"]) for b in "123"] for a in "123"])
        return cls(Box.of([row[name] for name in Box._fields]), centre, size, axes)

    @property
    def points(self):
        return self.centre + (GRID * self.size) @ self.axes.T

    def measure_gap_m(self, other):
        outside = np.maximum(np.abs((other.points - self.centre) @ self.axes) - self.size / 2, 0)
        return np.linalg.norm(outside, axis=1).min()

    def stands_free(self, truths, up):
        bottoms = [(x.points @ up).min() for x in truths]
        is_on_table = bottoms[truths.index(self)] < min(bottoms) + 0.02 and np.abs(up @ self.axes).max() > 0.98
        return is_on_table and all(self.measure_gap_m(other) > 0.005 for other in truths if other is not self)


def compute_errors(truth, region):
    """Return the errors of the centre and the three sides, in centimetres, and that of the heading in degrees."""
    axes = to_matrix(region.orientation)
    vertical = np.abs(axes[:, 2] @ truth.axes).argmax()
    longer, shorter = sorted({0, 1, 2} - {vertical}, key=lambda axis: -truth.size[axis])
    heading = np.degrees(np.arccos(min(abs(axes[:, 0] @ truth.axes[:, longer]), 1)))
    sides = 100 * np.abs(region.extent_m - truth.size[[longer, shorter, vertical]])
    is_elongated = truth.size[longer] >= 1.5 * truth.size[shorter]
    return 100 * np.linalg.norm(region.center_m - truth.centre), *sides, heading if is_elongated else np.nan


def measure_errors(directory, is_tracked):
    """Return the errors of each object, or None if it was not found, by whether it stands free."""
    camera, results = Camera.from_file(directory / "camera.yaml"), defaultdict(list)
    trackers, prediction = defaultdict(Tracker), (None, "", 0, 0, True, "unfamiliar", False)
    for frame, rows in groupby(
        csv.DictReader((directory / "objects.csv").read_text().splitlines()), lambda x: x["frame"]
    ):
        truths = list(map(Truth.from_row, rows))
        regions = find_objects(read_depth(directory / f"{frame}_depth.png", unit_mm=0.1), camera, Search())
        if is_tracked:
            regions = trackers[frame.partition("_")[0]].update([Detection(*prediction, **vars(x)) for x in regions])
        pairs = match_boxes([truth.box for truth in truths], [region.box for region in regions])
        up = to_matrix(regions[0].orientation)[:, 2]
        for index, truth in enumerate(truths):
            kind = "free" if truth.stands_free(truths, up) else "touching or stacked"
            results[kind].append(compute_errors(truth, regions[pairs[index]]) if index in pairs else None)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the ycb folder")
    parser.add_argument("--tracked", action="store_true", help="accumulate the boxes over each scene's two frames")
    arguments = parser.parse_args()
    print("| Median error | Found | Centre, cm | Length | Width | Height | Heading, degrees |")
    for kind, results in sorted(measure_errors(arguments.data, arguments.tracked).items()):
        found = np.array([x for x in results if x])
        medians = " | ".join(f"{value:.1f}" for value in np.nanmedian(found, axis=0))
        print(f"| {kind} | {len(found)} of {len(results)} | {medians} ({np.isfinite(found[:, -1]).sum()} elongated) |")


if __name__ == "__main__":
    main()
