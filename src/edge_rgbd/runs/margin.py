"""Keep the margin around bounding boxes the same in training, in calibration and on the robot.

The margin is the context that is added on each side of a box, as a share of the box's size. The robot adds a model's
margin to every box. A stored crop without a box is already cut out, so no margin can be added to it.
"""

from collections.abc import Sequence
from typing import Literal

from edge_rgbd.data.samples import Sample
from edge_rgbd.errors import InputError

# How many crops have a box. `all` means every crop of the dataset. The other values count only the training crops:
# `most` is at least half of them, and `few` is less than half.
Boxes = Literal["all", "most", "few", "none"]


def summarise_boxes(training: Sequence[Sample], all_samples: Sequence[Sample]) -> Boxes:
    """Return how many crops have a box, given a dataset's training crops and all of its crops."""
    if all(sample.box for sample in all_samples):
        return "all"
    count = sum(sample.box is not None for sample in training)
    return "none" if not count else "most" if 2 * count >= len(training) else "few"


def require_boxes(samples: Sequence[Sample], margin: float, remedy: str) -> None:
    """Raise `InputError`, which ends with `remedy`, if `margin` cannot be added to every sample."""
    if margin and (boxless := [sample for sample in samples if sample.box is None]):
        raise InputError(
            f"{len(boxless)} of {len(samples)} crops have no box, such as {boxless[0].color}, so they cannot get the "
            f"margin of {margin:g} that the robot would add; give whole frames with boxes, or {remedy}"
        )
