"""Find the planes in a depth image, such as tables, shelves, walls and the floor.

Planes are found on a coarse grid of *cells*. Each cell is one point of the depth image, with its surface normal.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from edge_rgbd.finding.grid import PointGrid
from edge_rgbd.vision.points import dot
from edge_rgbd.vision.rotations import make_level_axes

# The distance between cells, and the distance to the neighbours that give a cell's normal, in points of the grid.
_CELL_PX, _NORMAL_RADIUS_PX = 4, 3
# Two normals agree if they differ by less than about 28 degrees.
_MIN_NORMAL_COSINE = 0.88
_MIN_CELL_COUNT = 20
_MAX_PLANE_COUNT = 10
# Fixed random positions in a list of points, so that the same depth always gives the same planes.
_RANSAC_SAMPLES = np.random.default_rng(0).random((3, 40))
# A shorter component of a plane is probably part of an object that happens to lie in it.
_MIN_COMPONENT_LENGTH_M = 0.13
# A plane that passes this close to the camera is seen edge-on, and is usually made of the readings at an edge.
_MIN_CAMERA_DISTANCE_M = 0.04
# The limit of the noise is about three standard deviations. Depth that is hardly rougher counts as a Kinect's.
_NOISE_PER_MEDIAN_ERROR, _MIN_NOISE_SCALE = 4.0, 1.15


@dataclass(frozen=True)
class Plane:
    """A plane in the camera's optical frame.

    Attributes:
        normal: The unit normal [3].
        camera_height_m: How far the camera is from the plane, on the side to which the normal points.
    """

    normal: np.ndarray
    camera_height_m: float

    @classmethod
    def fit_points(cls, xyz: np.ndarray) -> "Plane":
        """Fit a plane to points [3, N] by least squares. Its normal points to the camera's side."""
        centre = xyz.sum(1) / xyz.shape[1]
        centred = xyz - centre[:, None]
        normal = cv2.eigen(np.einsum("in,jn->ij", centred, centred))[2][2]
        offset = float(normal @ centre)
        return cls(-normal if offset > 0 else normal, abs(offset))

    def compute_heights(self, xyz: np.ndarray) -> np.ndarray:
        """Return the signed height above the plane of points [3, ...], in metres."""
        return dot(self.normal, xyz) + np.float32(self.camera_height_m)


@dataclass(frozen=True)
class Cells:
    """A coarse grid of points. Each array is flat along its last axis, in the order of a grid of this `shape`.

    Attributes:
        shape: The grid's rows and columns.
        xyz: float32 [3, N], in metres. A cell without a reading is all zero.
        normals: float32 [3, N], unit vectors towards the camera. A normal is zero if a reading that it needs is absent.
        noise_m: float32 [N], how far each point may lie from its true surface.
    """

    shape: tuple[int, int]
    xyz: np.ndarray
    normals: np.ndarray
    noise_m: np.ndarray

    @classmethod
    def from_points(cls, grid: PointGrid) -> "Cells":
        """Take every fourth point of every fourth row."""
        height, width = grid.xyz.shape[1:]

        def get_shifted_points(down: int, right: int) -> np.ndarray:
            rows = slice(_NORMAL_RADIUS_PX + down, max(height - _NORMAL_RADIUS_PX + down, 0), _CELL_PX)
            return grid.xyz[:, rows, _NORMAL_RADIUS_PX + right : max(width - _NORMAL_RADIUS_PX + right, 0) : _CELL_PX]

        shape = get_shifted_points(0, 0).shape
        offsets = (
            (0, 0),
            (0, -_NORMAL_RADIUS_PX),
            (0, _NORMAL_RADIUS_PX),
            (-_NORMAL_RADIUS_PX, 0),
            (_NORMAL_RADIUS_PX, 0),
        )
        xyz, left, right, above, below = (get_shifted_points(*offset).reshape(3, -1) for offset in offsets)
        normals = _compute_cross_products(below - above, right - left)
        is_complete = xyz[2] * left[2] * right[2] * above[2] * below[2] > 0
        normals *= is_complete / np.maximum(np.sqrt(dot(normals, normals)), np.float32(1e-12))
        return cls((shape[1], shape[2]), xyz, normals, grid.estimate_noise_m(xyz[2]))

    def to_pixels(self, cells: np.ndarray) -> np.ndarray:
        """Convert the columns and rows of cells to those of the grid of points."""
        return cells * _CELL_PX + _NORMAL_RADIUS_PX


@dataclass(frozen=True)
class PlanarArea:
    """The cells that lie on one plane.

    Attributes:
        plane: The plane.
        cells: The grid that `components` refers to.
        components: The outline of each connected component, largest first, as the columns and rows [N, 2] of cells.
        members: bool [N], which cells lie on the plane.
    """

    plane: Plane
    cells: Cells
    components: list[np.ndarray]
    members: np.ndarray

    def get_points(self, outline: np.ndarray) -> np.ndarray:
        """Return the points [3, N] of the cells with these columns and rows."""
        return self.cells.xyz[:, outline[:, 1] * self.cells.shape[1] + outline[:, 0]]

    def measure_sides(self, outline: np.ndarray) -> list[float]:
        """Return the shorter and the longer side of the smallest rectangle around some cells, in metres."""
        xy = self.get_points(outline).T @ make_level_axes(self.plane.normal)[:, :2]
        return sorted(cv2.minAreaRect(xy.astype(np.float32))[1])

    @cached_property
    def sides_m(self) -> list[float]:
        """The shorter and the longer side of the largest component."""
        return self.measure_sides(self.components[0])

    @cached_property
    def in_hull(self) -> np.ndarray:
        """Bool [N], which cells lie within `hull`."""
        return cv2.fillConvexPoly(np.zeros(self.cells.shape, np.uint8), self.hull, (1,)).ravel() > 0

    @cached_property
    def hull(self) -> np.ndarray:
        """The columns and rows [N, 2] of the cells that form the convex hull of all components."""
        return cv2.convexHull(np.concatenate(self.components))[:, 0]


def find_planes(grid: PointGrid) -> tuple[PointGrid, list[PlanarArea]]:
    """Return the grid with its `noise_scale`, which is measured on planes, and the largest planes."""
    areas = _find_planar_areas(cells := Cells.from_points(grid))
    # Noise shows on every plane, but clutter spoils only some, so the smoothest of the large ones counts.
    sizes = [np.count_nonzero(area.members) for area in areas]
    large = (area for area, size in zip(areas, sizes, strict=True) if size >= max(sizes) / 2)
    if (noise_scale := min(map(_estimate_noise_scale, large), default=1)) > _MIN_NOISE_SCALE:
        grid = replace(grid, noise_scale=noise_scale)
        areas = _find_planar_areas(replace(cells, noise_m=grid.estimate_noise_m(cells.xyz[2])))
    return grid, areas


def _estimate_noise_scale(area: PlanarArea) -> float:
    """Estimate the limit of the noise on a plane, as a multiple of the limit that its cells assume."""
    plane, cells = area.plane, area.cells
    errors = np.abs(plane.compute_heights(cells.xyz)) / cells.noise_m
    errors = np.sort(errors[area.in_hull & (errors < 2) & (dot(plane.normal, cells.normals) > _MIN_NORMAL_COSINE)])
    return _NOISE_PER_MEDIAN_ERROR * float(errors[len(errors) // 2])


def _find_planar_areas(cells: Cells) -> list[PlanarArea]:
    """Find the largest planes. Each smooth, connected group of cells proposes one, which then collects its inliers."""
    if min(cells.shape) < 2:
        return []
    _, groups, stats, _ = cv2.connectedComponentsWithStats(_mark_smooth_cells(cells).view(np.uint8), connectivity=4)
    sizes, is_free = stats[1:, cv2.CC_STAT_AREA], np.ones(cells.xyz.shape[1], bool)
    areas: list[PlanarArea] = []
    for group in np.argsort(-sizes, kind="stable")[: 2 * _MAX_PLANE_COUNT]:
        if sizes[group] < _MIN_CELL_COUNT or len(areas) == _MAX_PLANE_COUNT:
            break
        members = (groups.ravel() == group + 1) & is_free
        if np.count_nonzero(members) >= max(_MIN_CELL_COUNT, sizes[group] / 4) and (
            area := _grow_area(cells, members, is_free)
        ):
            areas.append(area)
            is_free &= ~area.members
    return areas


def _mark_smooth_cells(cells: Cells) -> np.ndarray:
    """Mark the cells whose next neighbours, along the row and the column, continue their plane."""
    xyz, normals, noise_m = (x.reshape(*x.shape[:-1], *cells.shape) for x in (cells.xyz, cells.normals, cells.noise_m))
    is_smooth = normals[2] != 0
    for current, neighbour in ((np.s_[..., :-1], np.s_[..., 1:]), (np.s_[..., :-1, :], np.s_[..., 1:, :])):
        is_level = np.abs(dot(normals[current], xyz[neighbour] - xyz[current])) < noise_m[current]
        is_smooth[current] &= is_level & (dot(normals[current], normals[neighbour]) > _MIN_NORMAL_COSINE)
    return is_smooth


def _select_ransac_inliers(xyz: np.ndarray, noise_m: np.ndarray) -> np.ndarray:
    """Keep the points [3, N] that lie on the best of a few planes through three of them, as RANSAC does.

    A smooth group can run from a table over a sheet of paper or a cap, which would tilt a least-squares fit.
    """
    first, second, third = xyz.take((_RANSAC_SAMPLES * xyz.shape[1]).astype(int), axis=1).swapaxes(0, 1)
    normals = _compute_cross_products(second - first, third - first)
    step = xyz.shape[1] // 200 + 1
    xyz, noise_m = xyz[:, ::step], noise_m[::step]
    errors = np.abs(normals.T @ xyz - dot(normals, first)[:, None])
    is_inlier = errors < np.sqrt(dot(normals, normals))[:, None] * noise_m / 2
    best = is_inlier[is_inlier.sum(1).argmax()]
    return xyz[:, best] if np.count_nonzero(best) > 2 else xyz


def _compute_cross_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the cross products of vectors [3, N], in a fraction of the time that `np.cross` takes."""
    (a, b, c), (x, y, z) = first, second
    return np.array([b * z - c * y, c * x - a * z, a * y - b * x])


def _grow_area(cells: Cells, members: np.ndarray, is_free: np.ndarray) -> PlanarArea | None:
    """Fit a plane to some cells, and then again to all free cells that lie on it. Return None if those are too few."""
    for step in range(2):
        xyz = cells.xyz.compress(members, axis=1)
        plane = Plane.fit_points(
            xyz if step or xyz.shape[1] < 4 * _MIN_CELL_COUNT else _select_ransac_inliers(xyz, cells.noise_m[members])
        )
        is_near = np.abs(plane.compute_heights(cells.xyz)) < cells.noise_m
        members = is_free & is_near & (dot(plane.normal, cells.normals) > _MIN_NORMAL_COSINE)
        if np.count_nonzero(members) < _MIN_CELL_COUNT or plane.camera_height_m < _MIN_CAMERA_DISTANCE_M:
            return None
    mask = members.reshape(cells.shape).view(np.uint8)
    outlines, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    largest, *others = sorted((x[:, 0] for x in outlines), key=lambda x: -cv2.contourArea(x) - len(x) / 2)
    area = PlanarArea(plane, cells, [largest], members)
    area.components.extend(x for x in others if len(x) > 5 and area.measure_sides(x)[1] > _MIN_COMPONENT_LENGTH_M)
    return area
