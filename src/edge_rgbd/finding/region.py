"""The region of one object, and the interface of anything that proposes the regions of a frame."""

import math
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Literal, Protocol

import numpy as np

from edge_rgbd.finding.appearance import Appearance, measure_appearance, measure_exposure
from edge_rgbd.finding.oriented_box import Metres, OrientedBox, fit_box, to_metres
from edge_rgbd.vision.camera import Camera
from edge_rgbd.vision.crops import Box, RawCrop, cut, turned
from edge_rgbd.vision.frame import Frame
from edge_rgbd.vision.rotations import Quaternion

SearchStatus = Literal["ok", "no depth", "no surface"]

# The direction that is up for a level, upright camera. It is used where neither a surface nor gravity gives one.
_IMAGE_UP = np.array([0.0, -1.0, 0.0])
# A camera that looks within about 15 degrees of straight down has no upright side.
_MIN_UP_PROJECTION = 0.25


@dataclass(frozen=True)
class Region:
    """Where one object is, in the image and in the camera's optical frame. `Detection` documents each field."""

    box: Box
    position_m: Metres | None
    size_m: Metres | None
    mask: np.ndarray = field(repr=False, compare=False)
    _: KW_ONLY
    center_m: Metres | None = None
    orientation: Quaternion | None = None
    extent_m: Metres | None = None
    truncated: bool = False
    quarter_turns: int = 0
    appearance: Appearance | None = field(default=None, repr=False, compare=False)

    @property
    def oriented_box(self) -> OrientedBox | None:
        """The box around the whole object, or None if the object has no depth readings."""
        if self.center_m is None or self.orientation is None or self.extent_m is None:
            return None
        return OrientedBox(self.center_m, self.orientation, self.extent_m)

    def crop(self, frame: Frame, margin: float = 0.0) -> RawCrop:
        """Cut the region's box and a margin from its frame, and turn the result upright."""
        rgb, depth_mm = cut(frame.rgb, self.box, margin), cut(frame.depth_mm, self.box, margin)
        return turned(RawCrop(rgb, depth_mm, frame.camera), self.quarter_turns)

    def apply_transform(self, matrix: np.ndarray) -> "Region":
        """Return the region with its position and its oriented box in another frame, given the [4, 4] transform."""
        if self.position_m is None or (oriented := self.oriented_box) is None:
            return self
        position_m = to_metres(matrix[:3, :3] @ self.position_m + matrix[:3, 3])
        return replace(self, position_m=position_m, **vars(oriented.apply_transform(matrix)))


@dataclass(frozen=True)
class Proposal:
    """The regions that a `Proposer` found in one frame.

    Attributes:
        status: `ok` if the frame was searched. With any other status, `regions` is empty.
        regions: One region for each object.
        reason: Why the status is not `ok`.
        ignores_color: Whether colour cannot move the regions. Their detections are certified only if it cannot.
    """

    status: SearchStatus
    regions: list[Region] = field(default_factory=list)
    _: KW_ONLY
    reason: str | None = None
    ignores_color: bool = False

    def add_appearances(self, frame: Frame) -> "Proposal":
        """Return a copy in which each region has its `appearance`."""
        exposure = measure_exposure(frame)
        regions = [replace(x, appearance=measure_appearance(frame, x.box, x.mask, exposure)) for x in self.regions]
        return replace(self, regions=regions)


class Proposer(Protocol):
    """Finds the regions of the objects in a frame."""

    def propose_regions(self, frame: Frame) -> Proposal:
        """Return the frame's status and regions, with positions in the camera's optical frame."""


def count_quarter_turns(up: np.ndarray | None) -> int:
    """Return how many anticlockwise turns by 90 degrees bring this direction closest to the top of the image."""
    if up is None or math.hypot(up[0], up[1]) < _MIN_UP_PROJECTION:
        return 0
    return round(math.atan2(up[0], -up[1]) / (math.pi / 2)) % 4


def measure_region(
    box: Box,
    mask: np.ndarray,
    xyz: np.ndarray,
    camera: Camera,
    truncated: bool,
    quarter_turns: int,
    up: np.ndarray | None,
    base_m: float | None = None,
) -> Region:
    """Return the region of an object with the points `xyz` [3, N]. `fit_box` explains `up` and `base_m`."""
    position, size = xyz.sum(1, dtype=np.float64) / xyz.shape[1] + (*camera.origin_m, 0), xyz.max(1) - xyz.min(1)
    oriented = fit_box(xyz, _IMAGE_UP if up is None else up, base_m, camera)
    return Region(
        box,
        to_metres(position),
        to_metres(size),
        mask,
        **vars(oriented),
        truncated=truncated,
        quarter_turns=quarter_turns,
    )
