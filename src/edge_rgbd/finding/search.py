"""Find the objects in a frame, using only its depth.

Colour is never used. A certified detection guarantees that no colour image could get another label accepted, and that
guarantee holds only if colour cannot move the boxes.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from edge_rgbd.errors import InputError
from edge_rgbd.finding.boxes import measure_box
from edge_rgbd.finding.grid import MIN_OBJECT_POINTS, PointGrid
from edge_rgbd.finding.region import Proposal, Region, count_quarter_turns, measure_region
from edge_rgbd.finding.standing import find_standing_objects
from edge_rgbd.finding.surfaces import group_pixels_by_label, label_surfaces
from edge_rgbd.finding.visibility import check_visibility
from edge_rgbd.vision.camera import Camera
from edge_rgbd.vision.crops import Box, clip
from edge_rgbd.vision.depth import has_readings, without_invalid
from edge_rgbd.vision.frame import Frame

Mode = Literal["table", "nearest", "roi"]

# Depth is subsampled to about this focal length, so that thresholds in pixels mean the same for every camera.
_WORKING_FOCAL_PX = 270
# The `nearest` mode considers only points up to this far behind the nearest ones.
_NEAREST_DEPTH_RANGE_M = 0.15

_NO_SURFACE = "there is depth, but no supporting surface was found"
_NO_LEVEL_SURFACE = "no surface is level by the gravity from TF or the IMU; if that is wrong, pass --ignore-gravity"


@dataclass(frozen=True, kw_only=True)
class Search:
    """How and where to look for objects in a frame.

    Attributes:
        mode: `table` finds the objects on every supporting surface, such as a table, a shelf or a tote's floor.
            `nearest` finds the one object that is closest to the camera, such as one held up to it. `roi` treats the
            whole region of interest as one object.
        roi: The region of interest, as x, y, width and height in pixels. Only objects whose centre is inside it are
            kept. None means the whole frame, and is not allowed in the `roi` mode.
        max_distance_m: Ignore points whose depth is greater than this, in metres. The `roi` mode does not use it.
        max_size_m: Ignore objects that are wider or taller than this, in metres. Only the `table` mode uses it.
        upright: Whether to turn the crops of a rolled camera upright, by a multiple of 90 degrees.

    Raises:
        InputError: If the mode is unknown, the `roi` mode has no `roi`, or a limit is not positive.
    """

    mode: Mode = "table"
    roi: Box | None = None
    max_distance_m: float = 2.5
    max_size_m: float = 0.6
    upright: bool = True

    def __post_init__(self) -> None:
        if self.mode not in ("table", "nearest", "roi"):
            raise InputError(f"unknown search mode {self.mode!r}; expected table, nearest or roi")
        if self.mode == "roi" and self.roi is None:
            raise InputError("--find roi needs --roi X,Y,WIDTH,HEIGHT")
        if not (self.max_distance_m > 0 and self.max_size_m > 0):
            raise InputError("--max-distance-m and --max-size-m must be positive")

    def propose_regions(self, frame: Frame) -> Proposal:
        """Search the frame's depth, and return its regions, nearest first. This makes `Search` a `Proposer`."""
        return search_depth(frame.depth_mm, frame.camera, self, frame.up).add_appearances(frame)


def find_objects(depth_mm: np.ndarray, camera: Camera, search: Search, up: np.ndarray | None = None) -> list[Region]:
    """Return the regions of `search_depth`, without the status."""
    return search_depth(depth_mm, camera, search, up).regions


def search_depth(depth_mm: np.ndarray, camera: Camera, search: Search, up: np.ndarray | None = None) -> Proposal:
    """Find the objects in a whole frame's depth [H, W]. `up` is the unit vector opposite to gravity, if that is known.

    Raises:
        InputError: If `search.roi` is not four numbers, or lies outside the image.
    """
    roi = clip(Box.of(search.roi), depth_mm.shape) if search.roi else Box(0, 0, *depth_mm.shape[::-1])
    in_roi = np.zeros(depth_mm.shape, bool)
    in_roi[window := np.s_[roi.y : roi.y + roi.height, roi.x : roi.x + roi.width]] = True
    if not has_readings(depth_mm[window]):
        cause = "in --roi have a depth reading" if search.roi else "have a depth reading; the lens may be covered"
        return Proposal("no depth", reason=f"under 2% of the pixels {cause}")
    if search.mode == "roi":
        return Proposal("ok", [measure_box(depth_mm, camera, roi, up, search.upright)], ignores_color=True)
    stride = max(round(camera.fx / _WORKING_FOCAL_PX), 1)
    grid, in_roi = PointGrid.from_depth(depth_mm, camera, stride, search.max_distance_m), in_roi[::stride, ::stride]
    surface = None
    objects: list[tuple[np.ndarray, np.ndarray | None, float | None]]
    if search.mode == "nearest":
        objects = [(pixels, up, None) for pixels in _find_nearest(grid, in_roi)]
    else:
        surface, standing = find_standing_objects(grid, search.max_size_m, up)
        objects = [(x.pixels, x.support.plane.normal, x.base_m - x.support.plane.camera_height_m) for x in standing]
    quarter_turns = count_quarter_turns(surface.plane.normal if surface else up) if search.upright else 0
    regions = [
        region
        for region in (
            _make_region(grid, depth_mm.shape, quarter_turns, *x) for x in objects if len(x[0]) >= MIN_OBJECT_POINTS
        )
        if 0 <= region.box.x + region.box.width / 2 - roi.x <= roi.width
        and 0 <= region.box.y + region.box.height / 2 - roi.y <= roi.height
    ]
    if not regions and not has_readings(grid.xyz[2][in_roi]):
        return Proposal("no surface", reason=f"the depth is beyond --max-distance-m {search.max_distance_m:g}")
    if search.mode == "table" and not surface:
        return Proposal("no surface", reason=_NO_SURFACE if up is None else _NO_LEVEL_SURFACE)
    if surface and (failure := check_visibility(grid, surface, in_roi, depth_mm, regions, search.max_size_m)):
        return failure
    return Proposal("ok", sorted(regions, key=lambda x: x.position_m[2] if x.position_m else 0), ignores_color=True)


def describe_out_of_range(depth_mm: np.ndarray, search: Search) -> str | None:
    """Return a hint for the user if most depth is beyond the search's maximum distance, and otherwise None.

    This can explain why nothing was found. For example, depth in units of 0.2 mm that is read as millimetres puts a
    table five times too far away.
    """
    readings = (sampled := without_invalid(depth_mm[::8, ::8]))[sampled > 0]
    if not readings.size or np.median(readings) <= 1000 * search.max_distance_m:
        return None
    return f"most depth beyond {search.max_distance_m:g} m (check --depth-unit-mm and --max-distance-m)"


def _find_nearest(grid: PointGrid, in_roi: np.ndarray) -> list[np.ndarray]:
    """Return a list of at most one object: the nearest large surface in `in_roi`, as flat indices into the grid."""
    z = grid.xyz[2]
    inside = in_roi & (z > 0)
    if (readings := z[inside]).size < MIN_OBJECT_POINTS:
        return []
    # Skip the nearest few readings, which may be noise.
    nearest_m = np.partition(readings, MIN_OBJECT_POINTS - 1)[MIN_OBJECT_POINTS - 1]
    surfaces = group_pixels_by_label(
        label_surfaces(grid, inside & (z < nearest_m + _NEAREST_DEPTH_RANGE_M), creases=False)
    )
    large = [pixels for pixels in surfaces if len(pixels) >= MIN_OBJECT_POINTS]
    return sorted(large, key=lambda pixels: z.ravel()[pixels].min())[:1]


def _make_region(
    grid: PointGrid,
    shape: tuple[int, ...],
    quarter_turns: int,
    pixels: np.ndarray,
    up: np.ndarray | None,
    base_m: float | None,
) -> Region:
    """Convert flat indices into the subsampled grid to a region of the full image, which has this shape."""
    rows, columns = np.divmod(pixels, grid.xyz.shape[2])
    top, left, stride = int(rows.min()), int(columns.min()), grid.stride
    coarse = np.zeros((rows.max() - top + 1, columns.max() - left + 1), bool)
    coarse[rows - top, columns - left] = True
    box = clip(Box(left * stride, top * stride, coarse.shape[1] * stride, coarse.shape[0] * stride), shape)
    mask = coarse.repeat(stride, 0).repeat(stride, 1)[: box.height, : box.width]
    xyz = grid.xyz.reshape(3, -1).take(pixels, axis=1)
    return measure_region(box, mask, xyz, grid.camera, grid.touches_edge(pixels), quarter_turns, up, base_m)
