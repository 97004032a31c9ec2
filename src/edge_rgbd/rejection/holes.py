"""The check that rejects a crop with too few depth readings, in a model that has the patch guard.

In other models, preprocessing gives such a crop all-zero normals. That would let a sticker change every tile.
"""

import numpy as np

from edge_rgbd.rejection.check import NO_DEPTH, CropCheck, Evidence
from edge_rgbd.rejection.patch_guard import PATCH_GUARD
from edge_rgbd.vision.crops import MIN_DEPTH_SHARE, RawCrop
from edge_rgbd.vision.depth import is_reading


class Holes(CropCheck):
    """Limits the share of the raw crop's pixels that have no depth reading. The limit is fixed."""

    name = "holes"
    reason = NO_DEPTH
    priority = -10
    budget_shares = (0.0,)

    def is_on(self, detector: object) -> bool:
        """Return True, as no detector accepts a crop without depth."""
        return True

    def measure(self, crop: RawCrop) -> float:
        """Return the share of the crop's pixels that have no reading."""
        return 1 - np.count_nonzero(is_reading(np.ma.filled(crop.depth_mm, 0))) / crop.depth_mm.size

    def is_available(self, evidence: Evidence) -> bool:
        """Tell whether the share was measured, and the model has the patch guard."""
        return self.name in evidence.measurements and PATCH_GUARD.output in evidence.outputs

    def fit(self, values: np.ndarray, max_rejected: int) -> float:
        """Return the fixed limit, whatever the values are."""
        return 1 - MIN_DEPTH_SHARE


HOLES = Holes()
