"""Find the objects that stand on the supporting surfaces of a scene."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from edge_rgbd.finding.grid import PointGrid
from edge_rgbd.finding.parts import Part, merge_parts
from edge_rgbd.finding.plane import PlanarArea, find_planes
from edge_rgbd.finding.structure import (
    Segment,
    fit_board,
    is_leg,
    is_over_empty_space,
    remove_coplanar_segments,
    remove_wall_segments,
    stands_on_shelf_under,
)
from edge_rgbd.finding.supports import EDGE_MARGIN_M, Support, find_supports, is_wall, select_main_surface
from edge_rgbd.finding.surfaces import group_pixels_by_label, label_surfaces
from edge_rgbd.vision.rotations import make_level_axes

# An object's top must be higher than this above its surface, and well above the depth's noise.
_MIN_OBJECT_HEIGHT_M = 0.015
# The fraction of a segment that must lie over a surface. It is low, because an object at the table's far edge hides the
# part of the table that it stands on.
_MIN_FRACTION_OVER_SUPPORT = 0.2
# What reaches further than this below a surface does not stand on it.
_MAX_PENETRATION_M = 0.05
# A part that is higher than this above all that is under it may not reach down to that. If it leaves the image, it is
# probably a component of a wall or of furniture.
_MAX_BASE_GAP_M = 0.15
# A plane reaches this many points of the grid beyond its outermost cells.
_EDGE_PX = 10
# A smaller part at the edge of the image cannot be told from a corner of a shelf or a wall.
_MIN_TRUNCATED_POINTS = 150
# A segment is described by about this many of its points.
_SAMPLE_POINTS = 400


@dataclass(frozen=True)
class StandingObject:
    """An object and what it stands on.

    Attributes:
        pixels: Its flat indices into the grid of points.
        support: The supporting surface under it.
        base_m: The height of its underside above that surface. It is 0 unless the object is stacked or in a tote.
    """

    pixels: np.ndarray
    support: Support
    base_m: float


def find_standing_objects(
    grid: PointGrid, max_size_m: float, measured_up: np.ndarray | None
) -> tuple[PlanarArea | None, list[StandingObject]]:
    """Return the main supporting surface, or None if there is none, and the objects on all supporting surfaces."""
    grid, areas = find_planes(grid)
    if (main_surface := select_main_surface(areas, measured_up)) is None:
        return None, []
    axes = make_level_axes(up := main_surface.plane.normal)
    level = find_supports(areas, axes, max_size_m)
    walls = [x for x in areas if is_wall(x, max_size_m)]
    structure = list({id(area): area for area in (*walls, *(area for area, _ in level))}.values())
    segments = remove_coplanar_segments(
        _extract_segments(grid, _mask_planes(grid, structure), axes), [x.plane for x in walls], grid
    )

    boards = [fit_board(segment, grid, up) for segment in segments]
    supports = [support for _, support in level]
    supports += [x for x in boards if x and not any(_is_edge_of(x, other) for other in supports)]
    supports.sort(key=lambda support: -support.level_m)
    segments = remove_wall_segments(
        [segment for segment, board in zip(segments, boards, strict=True) if not board], grid
    )
    segments = [segment for segment in segments if not is_leg(segment, supports, grid, up)]
    segment_supports = [_find_support_under(segment, supports) for segment in segments]
    return main_surface, [
        standing
        for support in supports
        for standing in _find_objects_on(
            support,
            [x for x, segment_support in zip(segments, segment_supports, strict=True) if segment_support is support],
            grid,
            max_size_m,
            supports[0].level_m,
        )
    ]


def _mask_planes(grid: PointGrid, areas: list[PlanarArea]) -> np.ndarray:
    """Mark the points that have a reading, and lie on none of these planes within its outline in the image."""
    z = grid.xyz[2]
    mask, tolerance_m = z > 0, 1.3 * grid.estimate_noise_m(z)
    for area in areas:
        hull, in_outline = area.cells.to_pixels(area.hull), np.zeros(z.shape, np.uint8)
        cv2.polylines(cv2.fillConvexPoly(in_outline, hull, (1,)), [hull], True, (1,), 2 * _EDGE_PX)
        x, y, width, height = cv2.boundingRect(in_outline)
        window = np.s_[..., y : y + height, x : x + width]
        mask[window] &= ~(
            in_outline[window].view(bool) & (np.abs(area.plane.compute_heights(grid.xyz[window])) < tolerance_m[window])
        )
    return mask


def _extract_segments(grid: PointGrid, mask: np.ndarray, axes: np.ndarray) -> list[Segment]:
    segments = []
    for pixels in group_pixels_by_label(label_surfaces(grid, mask)):
        xyz = grid.sample_points(pixels, _SAMPLE_POINTS)
        level = xyz.T @ axes.astype(np.float32)
        segments.append(Segment(pixels, xyz, level[:, :2].copy(), *_measure_height_range(level[:, 2])))
    return segments


def _measure_height_range(heights: np.ndarray) -> tuple[float, float]:
    """Return the lowest and the highest of some heights [N], without 1% of outliers at each end."""
    heights, outlier_count = np.sort(heights), len(heights) // 100
    return float(heights[outlier_count]), float(heights[~outlier_count])


def _is_edge_of(board: Support, support: Support) -> bool:
    is_level = abs(board.level_m - support.level_m) < _MAX_PENETRATION_M
    return is_level and min(map(support.measure_distance_m, board.outline[:, 0])) < 2 * EDGE_MARGIN_M


def _find_support_under(segment: Segment, supports: list[Support]) -> Support | None:
    """Return the highest of these surfaces that is under a segment, unless the segment hangs down from it."""
    for support in supports:
        if segment.top_m < support.level_m - 2 * _MAX_PENETRATION_M or not _is_over(segment, support):
            continue
        heights = support.plane.compute_heights(segment.xyz)
        if heights.min() > -_MAX_PENETRATION_M:
            return support
        if -_MAX_PENETRATION_M < heights.max() < _MIN_OBJECT_HEIGHT_M and not support.is_board:
            return next((x for x in supports if stands_on_shelf_under(segment, x, support)), None)
    return None


def _is_over(segment: Segment, support: Support) -> bool:
    centre, sides_m, _ = segment.rectangle
    if (distance_m := support.measure_distance_m(centre)) < 0 or distance_m > EDGE_MARGIN_M + math.hypot(*sides_m) / 2:
        return distance_m < 0
    sample = segment.sample_xy(15)
    return sum(support.measure_distance_m(xy) < EDGE_MARGIN_M for xy in sample) > _MIN_FRACTION_OVER_SUPPORT * len(
        sample
    )


def _find_objects_on(
    support: Support, segments: list[Segment], grid: PointGrid, max_size_m: float, highest_level_m: float
) -> list[StandingObject]:
    z = grid.xyz[2]
    parts = [
        Part(x.pixels, z.shape[1], x.outline, *_measure_height_range(support.plane.compute_heights(x.xyz)))
        for x in segments
    ]
    parts = [x for x in parts if max(2 * x.enclosing_circle[1], x.top_m) <= max_size_m]
    objects = [
        x
        for x in merge_parts(parts, z)
        if x.top_m > max(_MIN_OBJECT_HEIGHT_M, 1.8 * grid.estimate_noise_m(z.flat[x.pixels[0]]))
    ]
    standing_objects = []
    for part in objects:
        if len(part.pixels) < _MIN_TRUNCATED_POINTS and grid.touches_edge(part.pixels):
            continue
        base_m = part.find_base_m(objects)
        if part.bottom_m - base_m > _MAX_BASE_GAP_M:
            if grid.touches_edge(part.pixels):
                continue
            if is_over_empty_space(grid.sample_points(part.pixels, 50), grid, support.plane.normal):
                if support.level_m + part.top_m < highest_level_m:
                    continue
                base_m = part.bottom_m
        standing_objects.append(StandingObject(part.pixels, support, base_m))
    return standing_objects
