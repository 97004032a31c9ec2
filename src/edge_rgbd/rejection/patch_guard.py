"""The patch guard, which accepts a label only if every view of the crop allows it.

Each view hides a different part of the crop, and one of them hides the whole of any small sticker. That view's answer
is the same with the sticker as without it.
"""

import numpy as np

from edge_rgbd.model_format.contract import Arrays
from edge_rgbd.model_format.views import compute_covered_side
from edge_rgbd.rejection.check import Change, Guard

# A view's best label has a score of 1. The threshold stays clear of that, so that no rounding can rule the label out.
_MAX_THRESHOLD = 0.99


class PatchGuard(Guard):
    """Allows labels by each view's scores. A label's score is its probability divided by that of the view's best."""

    name = "patch"
    reason = "views disagree"
    output = "patch_scores"
    allowed_output = "patch_allowed"
    certified_output = "patch_certified"
    priority = 15
    budget_shares = (0.9,)

    def fit(self, values: np.ndarray, max_rejected: int) -> float:
        """Return the highest threshold that rejects at most `max_rejected` of these scores, but less than 1."""
        return min(super().fit(values, max_rejected), _MAX_THRESHOLD)

    def bounds(self, change: Change, outputs: Arrays) -> bool:
        """Return True for a change that is confined to a sticker which some view hides."""
        return change.patch_side is not None and change.patch_side <= compute_covered_side(
            outputs[self.output].shape[1]
        )


PATCH_GUARD = PatchGuard()
