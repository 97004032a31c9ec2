"""The subsampled grid of 3D points on which the search works."""

from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from edge_rgbd.vision.camera import Camera
from edge_rgbd.vision.depth import is_reading, without_invalid
from edge_rgbd.vision.points import deproject, project
from edge_rgbd.vision.sparse import fill_gaps, within_gaps

# An object needs at least this many points of the grid.
MIN_OBJECT_POINTS = 80
# Depth is sparse if filling its small gaps would add this fraction to its readings. A Kinect's dropouts add under 3%.
_MIN_SPARSE_GAIN = 0.1


@dataclass(frozen=True)
class PointGrid:
    """A depth image as a grid of points.

    Attributes:
        xyz: float32 [3, h, w], in metres. A point is all zero where there is no reading.
        camera: The intrinsics of this grid, which may be coarser than the image.
        stride: The distance between neighbouring points of the grid, in pixels of the image.
        noise_scale: How much noisier than a Kinect's the depth is. It is at least 1.
    """

    xyz: np.ndarray
    camera: Camera
    stride: int
    noise_scale: float = 1.0

    @classmethod
    def from_depth(cls, depth_mm: np.ndarray, camera: Camera, stride: int, max_distance_m: float) -> "PointGrid":
        """Turn every `stride`-th pixel of a whole frame's depth into a point, unless it is too far away.

        The gaps of sparse depth are filled first.
        """
        # Bands of rows are enough to tell, and take less time.
        sampled_rows = is_reading(np.ma.filled(depth_mm, 0)[np.arange(len(depth_mm)) % 64 < 12])
        if np.count_nonzero(within_gaps(sampled_rows)) > (1 + _MIN_SPARSE_GAIN) * np.count_nonzero(sampled_rows):
            depth_mm = fill_gaps(without_invalid(depth_mm))
        fx, fy, cx, cy = (value / stride for value in (camera.fx, camera.fy, camera.cx, camera.cy))
        grid_camera = replace(camera, fx=fx, fy=fy, cx=cx, cy=cy, width=None, height=None)
        xyz = deproject(depth_mm[::stride, ::stride], grid_camera)
        np.multiply(xyz, xyz[2] <= max_distance_m, out=xyz)
        return cls(xyz, grid_camera, stride)

    def sample_points(self, pixels: np.ndarray, count: int) -> np.ndarray:
        """Return the points [3, N] at these flat indices, evenly thinned to fewer than twice `count`."""
        return self.xyz.reshape(3, -1).take(pixels[:: max(len(pixels) // count, 1)], axis=1)

    def get_depth_towards(self, xyz: np.ndarray) -> np.ndarray:
        """Return the depth that was measured in the direction of each point [3, N], or at the nearest edge."""
        z = self.xyz[2]
        columns, rows = project(xyz, self.camera, z.shape)
        return z[rows.round().clip(0, len(z) - 1).astype(int), columns.round().clip(0, z.shape[1] - 1).astype(int)]

    def touches_edge(self, pixels: np.ndarray) -> bool:
        """Return whether any of these flat indices into the grid is at the edge of the depth sensor's view."""
        return bool(self._is_at_edge.take(pixels).any())

    @cached_property
    def _is_at_edge(self) -> np.ndarray:
        """Mark the two outermost points on each side, and the empty border that registered depth has."""
        (x, y, width, height), (rows, columns) = cv2.boundingRect((self.xyz[2] > 0).view(np.uint8)), self.xyz.shape[1:]
        # More than a tenth of the image without readings is an empty part of the scene, and no border.
        left, right = (2 + border * (border < columns / 10) for border in (x, columns - x - width))
        top, bottom = (2 + border * (border < rows / 10) for border in (y, rows - y - height))
        is_edge = np.ones((rows, columns), bool)
        is_edge[top:-bottom, left:-right] = False
        return is_edge

    def estimate_noise_m(self, z: np.ndarray) -> np.ndarray:
        """Return how far a reading at the depth `z` may lie from its true surface. Both are in metres."""
        # A Kinect's error grows with the square of the distance.
        return np.float32(0.004 * self.noise_scale) * (1 + z * z)
