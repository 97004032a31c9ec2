"""Measure the objects in boxes that come from the caller's own detector."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edge_rgbd.finding.region import Proposal, Region, count_quarter_turns, measure_region
from edge_rgbd.limits import check_limit
from edge_rgbd.vision.camera import Camera
from edge_rgbd.vision.crops import Box, clip
from edge_rgbd.vision.frame import Frame
from edge_rgbd.vision.points import deproject


@dataclass(frozen=True)
class BoxProposer:
    """A `Proposer` that returns one region for each given box, in the same order.

    Attributes:
        boxes: Each box as x, y, width and height in pixels.
        ignores_color: Whether colour has no influence on `boxes`.
        upright: Whether to rotate the crops of a rolled camera upright. That needs the frame's gravity.
    """

    boxes: Sequence[Sequence[float]]
    ignores_color: bool = False
    upright: bool = True

    def propose_regions(self, frame: Frame) -> Proposal:
        """Measure each box. Raise `InputError` if one is malformed or outside the frame, or if there are too many."""
        check_limit(len(self.boxes), "boxes in one frame")
        regions = [measure_box(frame.depth_mm, frame.camera, Box.of(x), frame.up, self.upright) for x in self.boxes]
        return Proposal("ok", regions, ignores_color=self.ignores_color).add_appearances(frame)


def measure_box(depth_mm: np.ndarray, camera: Camera, box: Box, up: np.ndarray | None, upright: bool) -> Region:
    """Return the region of the object in `box`.

    The object is the pixels whose depth differs from the median of the box's central part by at most half of the box's
    longer side, converted to metres.
    """
    x, y, width, height = box = clip(box, depth_mm.shape)
    truncated = min(x, y, depth_mm.shape[1] - x - width, len(depth_mm) - y - height) == 0
    xyz = deproject(depth_mm, camera, np.s_[y : y + height, x : x + width])
    if not (z := xyz[2]).any():
        return Region(box, None, None, z > 0, truncated=truncated)
    central_z = z[height // 4 : height - height // 4, width // 4 : width - width // 4]
    readings = central_z[central_z > 0] if central_z.any() else z[z > 0]
    median_m = np.partition(readings, len(readings) // 2)[len(readings) // 2]
    mask = (z > 0) & (np.abs(z - median_m) <= median_m * max(width, height) / camera.fx / 2)
    return measure_region(box, mask, xyz[:, mask], camera, truncated, count_quarter_turns(up) if upright else 0, up)
