"""Match the detections of one frame with its labelled objects."""

from collections.abc import Callable, Sequence

from edge_rgbd.vision.crops import Box

MIN_IOU = 0.5


def _compute_intersection(a: Box, b: Box) -> int:
    """Return the number of pixels that lie in both boxes."""
    width = min(a.x + a.width, b.x + b.width) - max(a.x, b.x)
    height = min(a.y + a.height, b.y + b.height) - max(a.y, b.y)
    return max(width, 0) * max(height, 0)


def compute_iou(a: Box, b: Box) -> float:
    """Return the intersection of two boxes as a share of their union."""
    intersection = _compute_intersection(a, b)
    return intersection / (a.width * a.height + b.width * b.height - intersection)


def overlaps_half(a: Box, b: Box) -> bool:
    """Return whether two boxes share at least half of the smaller one."""
    return 2 * _compute_intersection(a, b) >= min(a.width * a.height, b.width * b.height)


def match_boxes(
    truths: Sequence[Box], detections: Sequence[Box], score_match: Callable[[int, int], int] = lambda *_: 0
) -> dict[int, int]:
    """Pair boxes that overlap at an IoU of at least 0.5, and use each at most once.

    Pairs with a higher `score_match` go first, and then those with a higher IoU. The result maps each index in `truths`
    to one in `detections`.
    """
    overlaps = ((compute_iou(truth, box), i, j) for i, truth in enumerate(truths) for j, box in enumerate(detections))
    ranked = sorted(((score_match(i, j), value, i, j) for value, i, j in overlaps if value >= MIN_IOU), reverse=True)
    pairs: dict[int, int] = {}
    for _, _, truth_index, index in ranked:
        if truth_index not in pairs and index not in pairs.values():
            pairs[truth_index] = index
    return pairs
