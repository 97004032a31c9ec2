"""The size check, which rejects an object that is much larger or smaller than the training objects of its label.

Normals carry no scale, so the network cannot tell a mug from a bucket of the same shape.
"""

import math

import numpy as np

from edge_rgbd.rejection.check import CropCheck, Evidence
from edge_rgbd.vision.crops import RawCrop
from edge_rgbd.vision.depth import without_invalid

# A class's range lies between these percentiles of its training crops' sizes, so that a few bad crops do not widen it.
_RANGE_PERCENTILES = (2, 98)
# Other objects of a class, and looser boxes, differ in size. So at least this factor beyond the range is accepted.
_MIN_FACTOR = 1.5
# The distance is measured on a grid of at most about twice this many pixels on each side.
_GRID_PX = 16


class Size(CropCheck):
    """Limits the factor by which the crop's longer side, in metres, lies outside the range of its predicted class.

    The longer side is used because an object that is partly hidden or turned mostly keeps it.
    """

    name = "size"
    reason = "wrong size"
    priority = 20

    def measure(self, crop: RawCrop) -> float:
        """Return the length of the crop's longer side, in metres, at the object's distance. NaN if it has no depth."""
        height, width = crop.depth_mm.shape
        middle = crop.depth_mm[height // 4 : height - height // 4, width // 4 : width - width // 4]
        # The inside of a glossy object can be one hole, and then the rest of the crop must give the distance.
        for depth_mm in (middle[:: max(height // 2 // _GRID_PX, 1), :: max(width // 2 // _GRID_PX, 1)], crop.depth_mm):
            cleaned = without_invalid(depth_mm)
            readings = np.sort(cleaned[cleaned > 0])
            if len(readings):
                return float(readings[len(readings) // 2]) / 1000 * max(width / crop.camera.fx, height / crop.camera.fy)
        return math.nan

    def fit_ranges(
        self, measurements: np.ndarray, labels: np.ndarray, class_count: int
    ) -> list[tuple[float, float]] | None:
        """Return the smallest and the largest size of each class, or None if some class has no crop with depth."""
        sizes = [measurements[(labels == label) & np.isfinite(measurements)] for label in range(class_count)]
        if not all(map(len, sizes)):
            return None
        return [(float(low), float(high)) for low, high in (np.percentile(x, _RANGE_PERCENTILES) for x in sizes)]

    def is_available(self, evidence: Evidence) -> bool:
        """Tell whether the size was measured, and the classes' ranges are known."""
        return self.name in evidence.measurements and self.name in evidence.class_ranges

    def values(self, evidence: Evidence) -> np.ndarray:
        """Return how many times too small or too large each crop is. It is at most 1 within the class's range."""
        ranges = evidence.class_ranges[self.name]
        low, high = np.array([ranges[label] for label in evidence.label]).reshape(-1, 2).T
        return np.maximum(low / evidence.measurements[self.name], evidence.measurements[self.name] / high)

    def fit(self, values: np.ndarray, max_rejected: int) -> float:
        """Return the smallest factor that rejects at most `max_rejected` of these crops, but at least 1.5."""
        return max(super().fit(values, max_rejected), _MIN_FACTOR)


SIZE = Size()
