"""Fill the gaps in sparse depth, which has isolated readings with a few missing pixels between them.

Some drivers register depth by projecting each reading to one pixel of a larger colour image, which leaves such gaps.
"""

from itertools import product

import cv2
import numpy as np

from edge_rgbd.vision import tiles

# Gaps of up to 4 pixels are filled.
_WINDOW = np.ones((5, 5), np.uint8)
# Readings whose depths differ by more than this share belong to different surfaces, so they are not averaged.
_EDGE_SHARE = 0.03
# A sparse tile lacks at least the first share of its readings, and has the second share once its gaps are filled.
_MIN_GAP_SHARE, _MIN_FILLED_SHARE = 0.3, 0.9
# In a smaller tile, one hole cannot be told from gaps.
_MIN_TILE_AREA_PX = 25


def within_gaps(has_reading: np.ndarray) -> np.ndarray:
    """Mark the pixels that have a reading, or lie in a small gap between readings."""
    return cv2.morphologyEx(has_reading.view(np.uint8), cv2.MORPH_CLOSE, _WINDOW).view(bool)


def fill_sparse_tiles(depth: np.ndarray) -> None:
    """Fill the gaps in each sparse tile of a crop's float32 depth, in place, from that tile's own readings alone.

    So the patch guard's proof still holds. A tile is sparse if it has gaps nearly everywhere, and no larger holes.
    """
    (height, width), has_reading = depth.shape, depth > 0
    if depth.size - np.count_nonzero(has_reading) < _MIN_GAP_SHARE * (height // tiles.GRID - 1) * (
        width // tiles.GRID - 1
    ):
        return
    counts = cv2.integral(has_reading.view(np.uint8)).item
    for (top, bottom), (left, right) in product(tiles.spans(height), tiles.spans(width)):
        area = (bottom - top) * (right - left)
        readings = counts(bottom, right) - counts(top, right) - counts(bottom, left) + counts(top, left)
        if area >= _MIN_TILE_AREA_PX and area / _WINDOW.size <= readings <= (1 - _MIN_GAP_SHARE) * area:
            window = np.s_[top:bottom, left:right]
            if np.count_nonzero(within_gaps(has_reading[window])) > _MIN_FILLED_SHARE * area:
                depth[window] = fill_gaps(depth[window])


def fill_gaps(depth: np.ndarray) -> np.ndarray:
    """Return a copy of float32 depth, which is 0 where there is no reading, with its small gaps filled.

    A gap gets the mean of the readings around it. At an edge it gets the nearest surface, as a mean would invent one.
    """
    gaps = within_gaps(depth > 0)
    for _ in range(len(_WINDOW) // 2):
        has_reading = depth > 0
        count = cv2.boxFilter(has_reading.view(np.uint8), cv2.CV_32F, (3, 3), normalize=False)
        mean = cv2.sepFilter2D(depth, -1, np.ones(3), np.ones(3)) / np.maximum(count, 1)
        nearest = cv2.erode(np.where(has_reading, depth, np.float32(np.inf)), _WINDOW[:3, :3])
        is_edge = mean - nearest > _EDGE_SHARE / 2 * mean
        depth = np.where(gaps & ~has_reading, np.where(is_edge, nearest, mean), depth)
    return depth
