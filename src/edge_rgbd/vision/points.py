"""Convert between depth images and 3D points.

Points are in the camera's optical frame, in metres: x is to the right, y is down and z is ahead.
"""

import numpy as np

from edge_rgbd.vision.camera import Camera
from edge_rgbd.vision.depth import without_invalid
from edge_rgbd.vision.lens import pixel_rays, rays_to_pixels


def deproject(depth_mm: np.ndarray, camera: Camera, window: tuple[slice, slice] = np.s_[:, :]) -> np.ndarray:
    """Convert a whole frame's depth, or the rows and columns in `window`, to points: float32 [3, h, w]."""
    readings = without_invalid(depth_mm[window])
    x, y = (rays[window] for rays in pixel_rays(camera, depth_mm.shape))
    xyz = np.empty((3, *readings.shape), np.float32)
    np.divide(readings, np.float32(1000), out=xyz[2])
    np.multiply(x, xyz[2], out=xyz[0])
    np.multiply(y, xyz[2], out=xyz[1])
    if not camera.is_pinhole:
        np.copyto(xyz, 0, where=np.isnan(x))
    return xyz


def project(xyz: np.ndarray, camera: Camera, shape: tuple[int, int]) -> tuple[np.ndarray, ...]:
    """Return the column and the row of points [3, ...] in an image of this shape."""
    z = np.maximum(xyz[2], 1e-6)
    return rays_to_pixels(xyz[0] / z, xyz[1] / z, camera, shape)


def dot(vector: np.ndarray, xyz: np.ndarray) -> np.ndarray:
    """Return dot products along the first axis.

    This avoids BLAS, whose idle threads would slow down the inference that follows.
    """
    return np.einsum("i...,i...->...", vector.astype(np.float32, copy=False), xyz)
