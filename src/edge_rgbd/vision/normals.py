"""Encode depth as an image of surface normals, using only the depth and the focal lengths."""

import cv2
import numpy as np

# The diameter of the bilateral filter that smooths the depth.
_SMOOTHING_PX = 5
# The filter's range sigma, as a depth difference in pixel widths at that distance. Neighbours that differ by much more
# lie on opposite sides of an edge, and are not averaged.
_EDGE_STEP_PX = 6.0
# How far the smoothing and the Sobel filter together read from a pixel.
REACH_PX = _SMOOTHING_PX // 2 + 1


def colourise(depth_mm: np.ndarray, fx: float, fy: float) -> np.ndarray:
    """Encode depth as an image whose three channels are the x, y and z of the surface normal.

    The normal is (dz/dx, dz/dy, 1) scaled to unit length, with x to the right and y down. Each slope is computed as the
    gradient of log depth times the focal length, which holds at any distance.

    Args:
        depth_mm: float32 [H, W], with 0 for no reading. It must have at least one reading.
        fx: The horizontal focal length, in pixels of this image.
        fy: The vertical focal length, in pixels of this image.

    Returns:
        uint8 [H, W, 3], with the values 127.5 * (normal + 1).
    """
    return encode_slopes(*smoothed_slopes(np.log(fill_holes(depth_mm)), fx, fy))


def smoothed_slopes(log_depth: np.ndarray, fx: float, fy: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the surface's slopes dz/dx and dz/dy at each pixel, given the logarithm of a depth image without holes."""
    smooth = cv2.bilateralFilter(log_depth, _SMOOTHING_PX, _EDGE_STEP_PX / min(fx, fy), _SMOOTHING_PX / 2)
    slope_x = cv2.Sobel(smooth, cv2.CV_32F, 1, 0, scale=fx / 8, borderType=cv2.BORDER_REPLICATE)
    slope_y = cv2.Sobel(smooth, cv2.CV_32F, 0, 1, scale=fy / 8, borderType=cv2.BORDER_REPLICATE)
    return slope_x, slope_y


def encode_slopes(slope_x: np.ndarray, slope_y: np.ndarray) -> np.ndarray:
    """Return the unit normals of a surface with these slopes, as uint8 [H, W, 3]."""
    normal_z = 1 / np.sqrt(slope_x * slope_x + slope_y * slope_y + 1)
    return cv2.convertScaleAbs(cv2.merge([slope_x * normal_z, slope_y * normal_z, normal_z]), None, 127.5, 127.5)


def fill_holes(depth_mm: np.ndarray) -> np.ndarray:
    """Give each pixel that has no reading the depth of the nearest pixel that has one."""
    holes = depth_mm == 0
    if not holes.any():
        return depth_mm
    # Each reading is labelled 1, 2, ... in row order, and each hole gets the label of the nearest one.
    _, nearest = cv2.distanceTransformWithLabels(holes.view(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL)
    return depth_mm[~holes].take(nearest - 1)
