"""Recognise the surfaces that are furniture and not objects: shelf boards, legs, and the sides of totes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from edge_rgbd.finding.grid import PointGrid
from edge_rgbd.finding.plane import Plane
from edge_rgbd.finding.supports import Support

# A board is at least this long, at most this thick, and is taken to reach this far back from its visible edge.
_MIN_BOARD_LENGTH_M, _MAX_BOARD_THICKNESS_M, _BOARD_DEPTH_M = 0.25, 0.06, 0.45
# How far under a board there must be empty space.
_CLEARANCE_M = 0.04
# A wall's points lie this close to its outline. That allows for a tote's rim and for its sloping sides.
_WALL_THICKNESS_M = 0.035
# The shortest wall segment, and the shorter and the longer side of the smallest tote. Bowls and pots are smaller.
_MIN_WALL_LENGTH_M, _MIN_TOTE_SIDES_M = 0.15, (0.15, 0.28)
# How far the top of a tote's floor may be above the visible bottom of its walls.
_FLOOR_THICKNESS_M = 0.012
# A leg's visible part is at least this high, and this many times as high as it is wide.
_MIN_LEG_HEIGHT_M, _MIN_LEG_ASPECT_RATIO = 0.18, 2.5
_MAX_SHELF_SPACING_M, _MAX_CORNER_DISTANCE_M = 0.5, 0.1
# What ends closer than this under a shelf's upper side touches the board, and is part of the furniture.
_MIN_HEADROOM_M = 0.025


@dataclass(frozen=True, eq=False)
class Segment:
    """One connected surface that belongs to no supporting plane.

    Attributes:
        pixels: Its flat indices into the grid of points.
        xyz: float32 [3, N], a sample of its points in the camera's frame.
        xy: float32 [N, 2], the same points as seen from above, with the camera at the origin.
        bottom_m: The height of its bottom above the camera.
        top_m: The height of its top above the camera.
    """

    pixels: np.ndarray
    xyz: np.ndarray
    xy: np.ndarray
    bottom_m: float
    top_m: float

    @cached_property
    def outline(self) -> np.ndarray:
        """float32 [N, 1, 2], the convex hull of `xy`."""
        return cv2.convexHull(self.xy)

    @cached_property
    def rectangle(self) -> tuple[Sequence[float], Sequence[float], float]:
        """The centre, the sides and the angle of the smallest rectangle around the outline."""
        return cv2.minAreaRect(self.outline)

    @cached_property
    def sides_m(self) -> list[float]:
        """The shorter and the longer side of that rectangle."""
        return sorted(self.rectangle[1])

    def sample_xy(self, count: int) -> list[list[float]]:
        """Return about this many of the points, as seen from above."""
        return self.xy[:: len(self.xy) // count + 1].tolist()


def is_over_empty_space(xyz: np.ndarray, grid: PointGrid, up: np.ndarray) -> bool:
    """Return whether the camera can see through the space under some points [3, N]."""
    heights = up @ xyz
    under = xyz + up[:, None] * (heights.min() - _CLEARANCE_M - heights)
    measured_m = grid.get_depth_towards(under)
    return bool(np.mean((measured_m == 0) | (measured_m > under[2] + 2 * _CLEARANCE_M)) > 0.15)


def fit_board(segment: Segment, grid: PointGrid, up: np.ndarray) -> Support | None:
    """Return the supporting surface on top of a segment, if that is a long, thin board with empty space under it.

    This finds the shelves whose upper side the camera sees edge-on or not at all.
    """
    is_board = segment.top_m - segment.bottom_m < _MAX_BOARD_THICKNESS_M and segment.sides_m[1] > _MIN_BOARD_LENGTH_M
    if not (is_board and is_over_empty_space(segment.xyz, grid, up)):
        return None
    near = segment.outline[:, 0]
    far = near * (1 + _BOARD_DEPTH_M / np.maximum(np.hypot(*near.T), 0.1)[:, None])
    return Support(Plane(up, -segment.top_m), segment.top_m, cv2.convexHull(np.concatenate([near, far])), is_board=True)


def remove_coplanar_segments(segments: list[Segment], walls: list[Plane], grid: PointGrid) -> list[Segment]:
    """Remove the segments that lie in one of these planes. They are noise, or disconnected parts of the plane."""
    normals = np.array([wall.normal for wall in walls], np.float32).reshape(-1, 3)
    offsets = np.array([wall.camera_height_m for wall in walls], np.float32)[:, None]
    limits = grid.estimate_noise_m(np.array([segment.xyz[2, 0] for segment in segments])) * 2
    return [
        x for x, limit in zip(segments, limits, strict=True) if (np.abs(normals @ x.xyz + offsets).max(1) > limit).all()
    ]


def remove_wall_segments(segments: list[Segment], grid: PointGrid) -> list[Segment]:
    """Remove the sides of totes and shelves, and the walls that leave the image.

    Walls are thin as seen from above, and the camera sees their inner side. The sides of a box are thin too if its top
    is hidden, but the camera sees them from outside.
    """
    groups: list[list[Segment]] = []
    for wall in (x for x in segments if x.sides_m[1] >= _MIN_WALL_LENGTH_M and _lies_along(x, x.outline)):
        touching = [any(_are_connected(wall, other) for other in group) for group in groups]
        merged_walls = [other for group, touches in zip(groups, touching, strict=True) if touches for other in group]
        groups = [group for group, touches in zip(groups, touching, strict=True) if not touches] + [
            [wall, *merged_walls]
        ]
    for group in groups:
        outline = cv2.convexHull(np.concatenate([wall.outline for wall in group]))
        if _is_tote(group, outline):
            floor_m = min(wall.bottom_m for wall in group) + _FLOOR_THICKNESS_M
            segments = [x for x in segments if x not in group and not _is_tote_fragment(x, outline, floor_m)]
    return [x for x in segments if not _is_truncated_wall(x, grid)]


def _is_truncated_wall(segment: Segment, grid: PointGrid) -> bool:
    """Return whether a segment at the image's edge is a wall seen from its side, or the narrow end of one."""
    is_side = segment.sides_m[0] < _WALL_THICKNESS_M and segment.sides_m[1] > _MIN_BOARD_LENGTH_M
    is_end = segment.sides_m[1] < _WALL_THICKNESS_M and segment.top_m - segment.bottom_m > _MIN_WALL_LENGTH_M
    return (is_side or is_end) and grid.touches_edge(segment.pixels)


def is_leg(segment: Segment, supports: list[Support], grid: PointGrid, up: np.ndarray) -> bool:
    """Return whether a segment is slender, stands under a surface, and goes up to it or until something hides it."""
    if segment.top_m - segment.bottom_m < max(_MIN_LEG_HEIGHT_M, _MIN_LEG_ASPECT_RATIO * segment.sides_m[1]):
        return False
    centre = segment.rectangle[0]
    near = [x for x in supports if x.measure_distance_m(centre) < _CLEARANCE_M]
    if (upper := min((x for x in near if x.level_m > segment.top_m), key=lambda x: x.level_m, default=None)) is None:
        return False
    # A bottle can be as slender as a leg, and reach nearly up to the next shelf. It seldom stands at a corner.
    is_on_shelf = any(0 < upper.level_m - x.level_m < _MAX_SHELF_SPACING_M for x in near)
    if is_on_shelf and not _is_at_corner(segment, upper):
        return False
    if upper.level_m - segment.top_m < _MAX_BOARD_THICKNESS_M:
        return True
    above = segment.xyz + up[:, None] * (segment.top_m + _CLEARANCE_M / 2 - up @ segment.xyz)
    return bool(np.mean(grid.get_depth_towards(above) < above[2] - _CLEARANCE_M) > 0.5)


def stands_on_shelf_under(segment: Segment, shelf: Support, upper: Support) -> bool:
    """Return whether a segment that nearly reaches a surface stands on a shelf under it, and is no panel or leg."""
    return (
        0 < upper.level_m - shelf.level_m < _MAX_SHELF_SPACING_M
        and upper.level_m - segment.top_m > _MIN_HEADROOM_M
        and abs(segment.bottom_m - shelf.level_m) < _CLEARANCE_M
        and segment.sides_m[1] < _MIN_BOARD_LENGTH_M
        and shelf.measure_distance_m(segment.rectangle[0]) < 0
        and not _is_at_corner(segment, upper)
    )


def _is_at_corner(segment: Segment, support: Support) -> bool:
    corners = cv2.boxPoints(cv2.minAreaRect(support.outline)).tolist()
    return min(math.dist(corner, segment.rectangle[0]) for corner in corners) <= _MAX_CORNER_DISTANCE_M


def _measure_inward_distances(outline: np.ndarray, xy: list[list[float]]) -> np.ndarray:
    """Return how far each point lies inside an outline. It is negative outside."""
    return np.array([cv2.pointPolygonTest(outline, point, True) for point in xy])


def _lies_along(segment: Segment, outline: np.ndarray) -> bool:
    """Return whether nearly all of a segment's points lie close to an outline."""
    distances = _measure_inward_distances(outline, segment.sample_xy(30))
    return bool(np.count_nonzero(np.abs(distances) < _WALL_THICKNESS_M) > 0.85 * len(distances))


def _are_connected(a: Segment, b: Segment) -> bool:
    """Return whether two walls touch and are equally high."""
    if abs(a.top_m - b.top_m) > _WALL_THICKNESS_M:
        return False
    return (
        max(_measure_inward_distances(x.outline, y.outline[:, 0].tolist()).max() for x, y in ((a, b), (b, a)))
        > -_WALL_THICKNESS_M
    )


def _is_tote(walls: list[Segment], outline: np.ndarray) -> bool:
    """Return whether walls enclose a large area, and some of them lie behind that area as seen from the camera."""
    if any(
        side < min_side for side, min_side in zip(sorted(cv2.minAreaRect(outline)[1]), _MIN_TOTE_SIDES_M, strict=True)
    ):
        return False
    xy = np.array([point for wall in walls for point in wall.sample_xy(30)])
    nearer = xy * (1 - 3 * _WALL_THICKNESS_M / np.maximum(np.hypot(*xy.T), 1e-3)[:, None])
    return bool(np.mean(_measure_inward_distances(outline, nearer.tolist()) > _WALL_THICKNESS_M / 2) > 0.2)


def _is_tote_fragment(segment: Segment, outline: np.ndarray, floor_m: float) -> bool:
    if segment.top_m < floor_m:
        return cv2.pointPolygonTest(outline, segment.rectangle[0], False) > 0 and segment.top_m > floor_m - _CLEARANCE_M
    return segment.sides_m[0] < _WALL_THICKNESS_M and _lies_along(segment, outline)
