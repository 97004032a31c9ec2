"""Describe how a region looks, so that the tracker can tell one object from another at the same position."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from edge_rgbd.vision.crops import Box
from edge_rgbd.vision.depth import SATURATED, without_invalid
from edge_rgbd.vision.frame import Frame

# A region is subsampled to about this many pixels along its longer side.
_SAMPLE_SIDE_PX = 24
# This offset keeps the logarithm from amplifying the noise of dark pixels.
_BLACK_LEVEL = 16
# The columns turn log RGB into brightness, red minus green, and blue minus yellow.
_OPPONENT_AXES = np.array([[1 / 3, 1, -0.5], [1 / 3, -1, -0.5], [1 / 3, 0, 1]], np.float32)
# A region is occluded if this fraction of the pixels around it is nearer than the adjacent ones inside, by this step.
_MIN_OCCLUDED_FRACTION, _MIN_OCCLUDER_STEP_MM, _MAX_SLOPE = 0.08, 15, 2.5
_BORDER_KERNEL = np.ones((5, 5), np.uint8)


@dataclass(frozen=True)
class Appearance:
    """The colours of one region in one frame. They never affect its box or its prediction.

    Attributes:
        colors: For log brightness and for two log colour ratios, the 20%, 50% and 80% quantiles.
        exposure: The log brightness of the whole frame.
        is_occluded: Whether something nearer borders the region, so that part of the object may be hidden.
    """

    colors: list[list[float]]
    exposure: float
    is_occluded: bool

    def measure_distance(self, other: "Appearance") -> float:
        """Return the largest difference of any channel. A change in brightness that the whole frame shares is none."""
        brightness, *chroma = (
            [a - b for a, b in zip(*pair, strict=True)] for pair in zip(self.colors, other.colors, strict=True)
        )
        relative_brightness = [x - self.exposure + other.exposure for x in brightness]
        absolute, relative, *others = (sum(map(abs, x)) / len(x) for x in (brightness, relative_brightness, *chroma))
        return max(min(absolute, relative), *others)


def measure_exposure(frame: Frame) -> float:
    """Return the log brightness of the whole frame."""
    return math.log(sum(cv2.mean(frame.rgb[::32, ::32].copy())) / 3 + _BLACK_LEVEL)


def measure_appearance(frame: Frame, box: Box, mask: np.ndarray, exposure: float) -> Appearance | None:
    """Describe the pixels of `mask` [box.height, box.width]. Return None if its subsample is empty."""
    step = max(box.width, box.height) // _SAMPLE_SIDE_PX + 1
    inside = cv2.copyMakeBorder(mask[::step, ::step].astype(np.uint8), 2, 2, 2, 2, cv2.BORDER_CONSTANT).view(bool)
    if not inside.any():
        return None
    rows, columns = box.y + step * np.arange(-2, len(inside) - 2), box.x + step * np.arange(-2, inside.shape[1] - 2)
    window = rows.clip(0, len(frame.rgb) - 1)[:, None], columns.clip(0, frame.rgb.shape[1] - 1)
    colors = np.sort(np.log(frame.rgb[window][inside] + np.float32(_BLACK_LEVEL)) @ _OPPONENT_AXES, axis=0)
    depth_mm = without_invalid(frame.depth_mm[window])
    adjacent_mm = cv2.erode(np.where(inside & (depth_mm > 0), depth_mm, np.float32(SATURATED)), _BORDER_KERNEL)
    is_border = ~inside & (adjacent_mm < SATURATED) & (depth_mm > 0)
    # The supporting surface in front of the object is nearer too, by up to `_MAX_SLOPE` times the border's width.
    limit_mm = adjacent_mm * (1 - _MAX_SLOPE * 2 * step / frame.camera.fx) - _MIN_OCCLUDER_STEP_MM
    occluder_count = np.count_nonzero(is_border & (depth_mm < limit_mm))
    return Appearance(
        colors[np.array([2, 5, 8]) * len(colors) // 10].T.tolist(),
        exposure,
        bool(occluder_count > _MIN_OCCLUDED_FRACTION * np.count_nonzero(is_border)),
    )
