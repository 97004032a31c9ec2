"""Estimate the box around a whole object from the points of its visible side."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from edge_rgbd.vision.camera import Camera
from edge_rgbd.vision.rotations import Quaternion, make_level_axes, to_matrix, to_quaternion

# The x, y and z of a position or a size, in metres.
Metres = tuple[float, float, float]

_SAMPLE_POINTS = 250
# The headings that are tried, in steps of 2 degrees. Each row of the matrix is the direction of one of them.
_HEADINGS = np.radians(np.arange(0, 180, 2))
_DIRECTIONS = np.stack([np.cos(_HEADINGS), np.sin(_HEADINGS)], axis=1).astype(np.float32)
# One in this many points is ignored at each end of each axis, because readings at an object's edge stray.
_POINTS_PER_OUTLIER = 120
# The points of a round object lie on average within this fraction of its radius from a circle.
_ROUNDNESS_TOLERANCE = 0.06


@dataclass(frozen=True)
class OrientedBox:
    """A box whose z axis points up, and whose x axis is along its longer horizontal side.

    Attributes:
        center_m: The box's centre.
        orientation: The rotation from the box's axes to those of the frame that `center_m` is in.
        extent_m: The box's size along its own axes.
    """

    center_m: Metres
    orientation: Quaternion
    extent_m: Metres

    @classmethod
    def from_axes(cls, center_m: np.ndarray, axes: np.ndarray, extent_m: np.ndarray | Metres) -> "OrientedBox":
        """Build a box whose axes are the columns of a matrix. Lengths are rounded to 0.1 mm."""
        x, y, z, w = (round(value, 6) for value in to_quaternion(axes))
        return cls(to_metres(center_m), (x, y, z, w), to_metres(extent_m))

    def apply_transform(self, matrix: np.ndarray) -> "OrientedBox":
        """Return the same box in another frame, given the [4, 4] transform to that frame."""
        rotation = matrix[:3, :3]
        return self.from_axes(
            rotation @ self.center_m + matrix[:3, 3], rotation @ to_matrix(self.orientation), self.extent_m
        )


def to_metres(values: np.ndarray | Metres) -> Metres:
    """Round three lengths to 0.1 mm."""
    x, y, z = np.asarray(values).tolist()
    return round(x, 4), round(y, 4), round(z, 4)


def fit_box(xyz: np.ndarray, up: np.ndarray, base_m: float | None, camera: Camera) -> OrientedBox:
    """Fit a box to an object's visible points.

    Args:
        xyz: The points [3, N], in metres from the camera.
        up: The unit vector that points up.
        base_m: The height of the object's underside above the camera. None means that of its lowest point.
        camera: The intrinsics of the grid that the points are from.
    """
    level_axes = make_level_axes(up)
    points = xyz[:, :: len(xyz[0]) // _SAMPLE_POINTS + 1].T @ level_axes.astype(np.float32)
    outlier_count = len(points) // _POINTS_PER_OUTLIER
    heights = np.sort(points[:, 2])
    bottom, top = heights[outlier_count] if base_m is None else base_m, heights[~outlier_count]
    xy = _add_hidden_side(points[:, :2].copy(), top)

    # The smallest perimeter also aligns the box with two visible sides of it, where the smallest area is ambiguous.
    projections = _DIRECTIONS @ cv2.convexHull(xy)[:, 0].T
    widths = (projections.max(1) - projections.min(1)).reshape(2, -1)
    best = widths.sum(0).argmin()
    cos, sin = _DIRECTIONS[best].tolist()
    ordered = np.sort(np.array([[cos, sin], [-sin, cos]], np.float32) @ xy.T)
    (left, near), (right, far) = ordered[:, outlier_count].tolist(), ordered[:, ~outlier_count].tolist()
    axes = level_axes @ np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
    # The outermost points are on average half a pixel inside the object's edge.
    pixel_m = float(xyz[2, 0]) / camera.fx
    center = axes @ ((left + right) / 2, (near + far) / 2, (bottom + top) / 2) + (*camera.origin_m, 0)
    length, width = right - left + pixel_m, far - near + pixel_m
    if width > length:
        axes, length, width = axes[:, [1, 0, 2]] * (-1, 1, 1), width, length
    return OrientedBox.from_axes(center, axes, (length, width, max(top - bottom, 0)))


def _add_hidden_side(xy: np.ndarray, top_m: float) -> np.ndarray:
    """Add points for the far side of an object, by taking its outline to be symmetric about its centre.

    `xy` [N, 2] is the view from above, with the camera at the origin. The two ends of the silhouette of such an object
    lie opposite each other, so the centre is half-way between them.
    """
    x, y = (xy.sum(0) / len(xy)).tolist()
    distance = math.hypot(x, y)
    # From nearly above, the camera sees the whole outline.
    if distance < -0.5 * top_m or distance < 0.1:
        return xy
    axes = np.array([[x, y], [-y, x]], np.float32) / distance
    depths, sideways = axes @ xy.T
    order, count, max_depth = (sideways / np.maximum(depths, 0.01)).argsort(), len(xy) // 25 + 1, depths.max()
    centre = (xy.take(order[:count], 0) + xy.take(order[-count:], 0)).sum(0) / (2 * count)
    # A camera hardly sees the two ends of a round object, so a circle gives a better centre if it fits.
    if max_depth - depths[order[len(order) // 2]] < 0.6 * (sideways[order[-1]] - sideways[order[0]]):
        centre += _fit_circle_centre(xy - centre)
    is_mirrored = depths < 2 * (centre @ axes[0]) - max_depth
    return np.concatenate([xy, 2 * centre - xy.compress(is_mirrored, 0)])


def _fit_circle_centre(xy: np.ndarray) -> np.ndarray:
    """Return the centre [2] of a circle near the origin on which the points [N, 2] lie, or zeros if there is none."""
    terms = np.ones((4, len(xy)))
    terms[:2] = xy.T
    terms[3] = terms[0] ** 2 + terms[1] ** 2
    moments = terms @ terms.T
    centre = cv2.solve(moments[:3, :3], moments[:3, 3:])[1][:2] / 2
    radii = np.hypot(*(terms[:2] - centre))
    radius = radii.sum() / len(radii)
    is_near = math.hypot(*centre.flat) < 0.6 * radius
    is_round = is_near and np.abs(radii - radius).sum() < _ROUNDNESS_TOLERANCE * radius * len(radii)
    return np.asarray(centre[:, 0] * is_round)
