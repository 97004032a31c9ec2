"""Decide which way is up, and which planes are supporting surfaces that objects can stand on."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from edge_rgbd.finding.plane import PlanarArea, Plane
from edge_rgbd.vision.points import dot

# Planes are parallel if their normals differ by less than about 12 degrees.
_PARALLEL_COSINE = 0.978
# A supporting surface may slope by about 25 degrees against a known direction of gravity.
_LEVEL_COSINE = 0.9
# A smaller plane is taken for a side of an object. These are the shorter and the longer side.
_MIN_SIDES_M = (0.06, 0.2)
# Something stands on a plane if it comes this close to it.
_CONTACT_HEIGHT_M = 0.04
# How much the size of a plane counts in the choice of up, against the number of cells that are in contact with it.
_AREA_WEIGHT = 0.25
# Most cameras are upright, so this factor favours a plane that faces the top of the image, if little else decides.
_UPRIGHT_FACTOR = 1.3
# A plane that carries something is furniture, and not a large object, if it is this far above the surface below.
_MIN_FURNITURE_HEIGHT_M = 0.3
# The shorter side of a tote's floor, and of a wall.
_MIN_FLOOR_SIDE_M, _MIN_WALL_SIDE_M = 0.12, 0.2
# A surface that leaves the image is assumed to go on for this far.
_EXTRAPOLATION_M = 0.3
# Cells near a surface's edge have no usable normal, so the surface reaches this much further than its cells.
EDGE_MARGIN_M = 0.03


@dataclass(frozen=True)
class Support:
    """A supporting surface.

    Attributes:
        plane: Its plane, whose normal points up.
        level_m: Its height above the camera, which is negative for most surfaces.
        outline: float32 [N, 1, 2], its convex hull as seen from above, in metres along the scene's level axes.
        is_board: Whether only its edge was seen, so that the outline is a guess.
    """

    plane: Plane
    level_m: float
    outline: np.ndarray
    is_board: bool = False

    def measure_distance_m(self, xy: np.ndarray | Sequence[float]) -> float:
        """Return how far a point lies outside the outline. It is negative inside."""
        return -cv2.pointPolygonTest(self.outline, (float(xy[0]), float(xy[1])), True)


def is_large(area: PlanarArea) -> bool:
    """Return whether a plane is large enough to be a supporting surface."""
    return area.sides_m[0] >= _MIN_SIDES_M[0] and area.sides_m[1] >= _MIN_SIDES_M[1]


def select_main_surface(areas: list[PlanarArea], measured_up: np.ndarray | None) -> PlanarArea | None:
    """Return the main supporting surface, whose normal defines up, or None if there is none.

    Depth alone cannot tell a wall from a table by its direction. The surfaces that face up are those that the most
    small things touch. If gravity was measured, only the planes that agree with it are considered.
    """
    large = [area for area in areas if is_large(area)]
    candidates = [area for area in large if measured_up is None or _may_be_level(area, measured_up)]
    if len(candidates) < 2:
        return candidates[0] if candidates else None
    cells = areas[0].cells
    is_unassigned = cells.xyz[2] > 0
    for area in large:
        is_unassigned &= ~(
            _dilate_members(area) & (np.abs(area.plane.compute_heights(cells.xyz)) < 1.5 * cells.noise_m)
        )
    normals = np.array([area.plane.normal for area in candidates])
    are_parallel = normals @ normals.T > _PARALLEL_COSINE
    sizes = np.array([np.count_nonzero(area.members) for area in candidates])
    contacts = np.array([_count_contacts(area, is_unassigned) for area in candidates])
    scores = are_parallel @ contacts + _AREA_WEIGHT * np.sqrt(are_parallel @ sizes)
    scores *= np.where(-normals[:, 1] > np.abs(normals[:, 0]) + 0.2, _UPRIGHT_FACTOR, 1)
    return candidates[(sizes * are_parallel[scores.argmax()]).argmax()]


def _may_be_level(area: PlanarArea, measured_up: np.ndarray) -> bool:
    """Return whether a plane agrees with gravity, or whether it carries something and gravity may be a placeholder.

    People link a camera to a world frame without any rotation, just so that RViz shows it. The camera then seems to be
    exactly level, or to look straight up.
    """
    is_placeholder = max(-measured_up[1], measured_up[2]) > 1 - 1e-6
    return area.plane.normal @ measured_up > _LEVEL_COSINE or (is_placeholder and _has_supported_object(area))


def _dilate_members(area: PlanarArea) -> np.ndarray:
    """Mark the cells that are within two cells of a plane's own."""
    return cv2.dilate(area.members.reshape(area.cells.shape).view(np.uint8), np.ones((5, 5), np.uint8)).ravel() > 0


def _count_contacts(area: PlanarArea, is_unassigned: np.ndarray, highest_m: float = _CONTACT_HEIGHT_M) -> int:
    """Count the loose cells that are just above a plane, next to its own cells."""
    heights, noise_m = area.plane.compute_heights(area.cells.xyz), area.cells.noise_m
    return int(
        np.count_nonzero(is_unassigned & _dilate_members(area) & (heights > noise_m) & (heights < highest_m + noise_m))
    )


def find_supports(areas: list[PlanarArea], axes: np.ndarray, max_size_m: float) -> list[tuple[PlanarArea, Support]]:
    """Return the planes that are supporting surfaces, from the lowest to the highest.

    A plane that faces up is the top of an object instead, if it is small and not far above another surface.

    Args:
        areas: All planes.
        axes: The scene's level axes, as the columns of a matrix. The third points up.
        max_size_m: The size of the largest object.
    """
    level = [(x, _to_support(x, axes)) for x in areas if x.plane.normal @ axes[:, 2] > _PARALLEL_COSINE and is_large(x)]
    supports: list[tuple[PlanarArea, Support]] = []
    for area, support in sorted(level, key=lambda pair: pair[1].level_m):
        centre = area.get_points(area.components[0]).mean(1)
        below = [x for _, x in supports if x.measure_distance_m(centre @ axes) < area.sides_m[1]]
        rise_m = min((float(x.plane.compute_heights(centre)) for x in below), default=np.inf)
        is_furniture = max(rise_m, area.sides_m[1]) > max_size_m or (
            rise_m > _MIN_FURNITURE_HEIGHT_M and _has_supported_object(area)
        )
        if is_furniture or _is_enclosed(area):
            supports.append((area, support))
    return supports


def _has_supported_object(area: PlanarArea) -> bool:
    """Return whether something stands within a plane's outline."""
    return _count_contacts(area, area.in_hull & (area.cells.xyz[2] > 0), _MIN_FURNITURE_HEIGHT_M) > 3


def _is_enclosed(area: PlanarArea) -> bool:
    """Return whether most of what surrounds a plane is higher than it, as with a tote's floor."""
    is_adjacent = _dilate_members(area) & ~area.in_hull & (area.cells.xyz[2] > 0)
    heights, noise_m = area.plane.compute_heights(area.cells.xyz)[is_adjacent], area.cells.noise_m[is_adjacent]
    higher_count, lower_count = np.count_nonzero(heights > noise_m), np.count_nonzero(heights < -noise_m)
    return bool(area.sides_m[0] > _MIN_FLOOR_SIDE_M and higher_count > lower_count)


def is_wall(area: PlanarArea, max_size_m: float) -> bool:
    """Return whether a plane is larger than any object. Pieces count together if nothing is seen between them."""
    if area.sides_m[0] > _MIN_WALL_SIDE_M and area.sides_m[1] > max_size_m:
        return True
    if len(area.components) == 1 or not is_large(area) or area.measure_sides(area.hull)[1] <= max_size_m:
        return False
    is_behind = area.in_hull & (area.plane.compute_heights(area.cells.xyz) < -2 * area.cells.noise_m)
    return bool(np.count_nonzero(is_behind) < 0.05 * np.count_nonzero(area.members))


def _to_support(area: PlanarArea, axes: np.ndarray) -> Support:
    x, y, z = dot(axes[:, :, None], area.get_points(area.hull)[:, None])
    xy = np.stack([x, y], axis=1)
    outward = xy - xy.mean(0)
    outward /= np.maximum(np.hypot(*outward.T), 1e-6)[:, None]
    is_at_border = ((area.hull <= 1) | (area.hull >= np.array(area.cells.shape[::-1]) - 2)).any(1)
    outline = cv2.convexHull(np.concatenate([xy, (xy + _EXTRAPOLATION_M * outward)[is_at_border]]))
    return Support(area.plane, float(z.mean()), outline)
