"""Detect that a search could not see the table, so that its result is not read as an empty table."""

from collections.abc import Iterator

import cv2
import numpy as np

from edge_rgbd.finding.grid import MIN_OBJECT_POINTS, PointGrid
from edge_rgbd.finding.plane import PlanarArea
from edge_rgbd.finding.region import Proposal, Region
from edge_rgbd.finding.surfaces import label_surfaces
from edge_rgbd.vision.depth import without_invalid
from edge_rgbd.vision.lens import pixel_rays

# A component's border is the ring between its dilations by these kernels, which skips the readings at its own edge.
_BORDER_KERNELS = np.ones((5, 5), np.uint8), np.ones((9, 9), np.uint8)
# An unsupported object is this far above the main surface. This fraction of its border is as far behind, or is empty.
_MIN_GAP_M, _MIN_ISOLATED_FRACTION = 0.1, 0.95
# A hole has this many points after an opening with the kernel, which removes speckle and the shadows of objects.
_MIN_HOLE_POINTS, _HOLE_KERNEL = 200, np.ones((5, 5), np.uint8)
# A hole belongs to a surface if this fraction of the readings on its border lies in the surface's plane.
_MIN_COPLANAR_FRACTION = 0.8
# A surface is taken to be too near if its readings stop within this distance, and this fraction of the view is nearer.
_MAX_NEAR_LIMIT_M, _MIN_TOO_NEAR_FRACTION = 0.85, 0.25
# An unseen table's legs can be taken for objects, so a result with up to this many regions is checked. It is discarded
# if the second number of unsupported objects lie in front of all of them.
_MAX_LEG_COUNT, _MIN_UNSUPPORTED_COUNT = 4, 3


def check_visibility(
    grid: PointGrid,
    surface: PlanarArea,
    in_roi: np.ndarray,
    depth_mm: np.ndarray,
    regions: list[Region],
    max_size_m: float,
) -> Proposal | None:
    """Return a status other than `ok` if `in_roi`, outside the `regions` that were found, shows an unseen table."""
    if len(regions) > _MAX_LEG_COUNT:
        return None
    mask, stride = in_roi.copy(), grid.stride
    for x, y, width, height in (region.box for region in regions):
        mask[y // stride : (y + height) // stride, x // stride : (x + width) // stride] = False
    depths_m = _find_unsupported_objects(grid, surface, mask, max_size_m)
    has_reading = (grid.xyz[2] > 0) | (without_invalid(depth_mm[::stride, ::stride]) > 0)
    if (depths_m or not regions) and _has_hole(grid, surface, mask, has_reading):
        return Proposal("no depth", reason="part of the surface has no depth; it may be black, reflective or too near")
    nearest_m = min((x.position_m[2] for x in regions if x.position_m), default=np.inf)
    if sum(depth_m < nearest_m for depth_m in depths_m) >= (_MIN_UNSUPPORTED_COUNT if regions else 1):
        return Proposal("no surface", reason="objects have no surface under them; it may be glass, black or reflective")
    return None


def _find_unsupported_objects(grid: PointGrid, surface: PlanarArea, mask: np.ndarray, max_size_m: float) -> list[float]:
    """Return the depth of each object in `mask` that floats in front of `surface`, as on a glass or black table."""
    z, depths_m = grid.xyz[2], []
    surface_depth_m = np.median(surface.cells.xyz[2, surface.members])
    for component, border in _iterate_components(label_surfaces(grid, z > 0, creases=False), mask, MIN_OBJECT_POINTS):
        xyz = grid.sample_points(pixels := np.flatnonzero(component), 100)
        depth_m = float(np.median(xyz[2]))
        if (
            depth_m < surface_depth_m
            and np.ptp(xyz, axis=1).max() < max_size_m
            and np.median(surface.plane.compute_heights(xyz)) > _MIN_GAP_M
            and np.mean((z[border] == 0) | (z[border] > depth_m + _MIN_GAP_M)) >= _MIN_ISOLATED_FRACTION
            and not grid.touches_edge(pixels)
        ):
            depths_m.append(depth_m)
    return depths_m


def _has_hole(grid: PointGrid, surface: PlanarArea, mask: np.ndarray, has_reading: np.ndarray) -> bool:
    """Return whether part of `surface` in `mask` has no readings, within its outline or where it is too near."""
    z, plane = grid.xyz[2], surface.plane
    is_coplanar = (z > 0) & (np.abs(plane.compute_heights(grid.xyz)) < 2 * grid.estimate_noise_m(z))
    in_outline = cv2.fillConvexPoly(np.zeros(z.shape, np.uint8), surface.cells.to_pixels(surface.hull), (1,)) > 0
    (x, y), nearest_m = pixel_rays(grid.camera, z.shape), z[is_coplanar].min()
    # These pixels' rays meet the plane in front of its nearest reading.
    is_nearer = -(x * plane.normal[0] + y * plane.normal[1] + plane.normal[2]) * nearest_m > plane.camera_height_m
    holes = cv2.morphologyEx((mask & ~has_reading).view(np.uint8), cv2.MORPH_OPEN, _HOLE_KERNEL)
    for hole, border in _iterate_components(cv2.connectedComponents(holes)[1], mask, _MIN_HOLE_POINTS):
        is_too_near = nearest_m < _MAX_NEAR_LIMIT_M and (is_nearer & hole)[mask].mean() > _MIN_TOO_NEAR_FRACTION
        is_on_surface = is_coplanar[border].sum() >= _MIN_COPLANAR_FRACTION * np.count_nonzero(z[border])
        if is_on_surface and (is_too_near or in_outline[hole].mean() > 0.5):
            return True
    return False


def _iterate_components(labels: np.ndarray, mask: np.ndarray, min_size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the masks of each component and of its border, if it has `min_size` points and lies mostly in `mask`."""
    sizes, masked_sizes = (np.bincount(x, minlength=labels.max() + 1)[1:] for x in (labels.ravel(), labels[mask]))
    for label in np.flatnonzero((sizes >= min_size) & (2 * masked_sizes > sizes)) + 1:
        component = labels == label
        inner, outer = (cv2.dilate(component.view(np.uint8), kernel) for kernel in _BORDER_KERNELS)
        yield component, outer > inner
