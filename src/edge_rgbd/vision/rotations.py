"""Rotations, as matrices [3, 3] and as unit quaternions in ROS's order: x, y, z, w."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

Quaternion = tuple[float, float, float, float]


def to_matrix(quaternion: Sequence[float] | np.ndarray) -> np.ndarray:
    """Convert a quaternion to a matrix. It need not have unit length."""
    x, y, z, w = np.divide(quaternion, math.hypot(*quaternion) or 1)
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    return np.eye(3) + 2 * (w * cross + cross @ cross)


def to_quaternion(matrix: np.ndarray) -> Quaternion:
    """Convert a matrix to the quaternion whose w is not negative."""
    x, y, z = cv2.Rodrigues(matrix)[0].ravel().tolist()
    angle = math.hypot(x, y, z)
    scale = math.sin(angle / 2) / angle if angle else 0.5
    return x * scale, y * scale, z * scale, math.cos(angle / 2)


def make_z_rotation(angle_rad: float) -> np.ndarray:
    """Return the matrix of an anticlockwise rotation about the z axis."""
    cos, sin = math.cos(angle_rad), math.sin(angle_rad)
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])


def make_level_axes(up: np.ndarray, right: np.ndarray | None = None) -> np.ndarray:
    """Return a matrix whose columns are right-handed x, y and z axes, with z along the unit vector `up`.

    The x axis is as close to `right` as possible. That is the camera's x axis by default, unless it is nearly vertical.
    """
    ux, uy, uz = up.tolist()
    rx, ry, rz = ((1, 0, 0) if abs(ux) < 0.9 else (0, 0, 1)) if right is None else right.tolist()
    along = rx * ux + ry * uy + rz * uz
    rx, ry, rz = rx - along * ux, ry - along * uy, rz - along * uz
    rx, ry, rz = (value / math.hypot(rx, ry, rz) for value in (rx, ry, rz))
    return np.array([[rx, uy * rz - uz * ry, ux], [ry, uz * rx - ux * rz, uy], [rz, ux * ry - uy * rx, uz]])
