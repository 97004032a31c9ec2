"""Divide a crop into a grid of tiles, and resize it so that no tile reads a pixel of another.

The patch guard's proof needs that: a sticker then changes only the tiles that it touches. Any plain resize would spread
the change across their edges.
"""

from functools import lru_cache

import cv2
import numpy as np

# The number of tiles along each side of a crop.
GRID = 4
# With a shorter side than this, some tile might not contain a whole pixel.
MIN_SIDE_PX = 2 * GRID


def resize_by_tile(image: np.ndarray, size: tuple[int, int], interpolation: int = cv2.INTER_LINEAR) -> np.ndarray:
    """Resize an image to (width, height) as `cv2.resize` does, but make each tile from its own pixels only.

    A pixel that straddles the edge between two tiles belongs to neither.
    """
    width, height = size
    maps = np.empty((2, height, width), np.float32)
    maps[0], maps[1] = _positions(image.shape[1], width), _positions(image.shape[0], height)[:, None]
    return cv2.remap(image, maps[0], maps[1], interpolation, borderMode=cv2.BORDER_REPLICATE)


def spans(length: int) -> list[tuple[int, int]]:
    """Return the first pixel of each tile along one axis, and the pixel after its last."""
    return [(-(-tile * length // GRID), (tile + 1) * length // GRID) for tile in range(GRID)]


@lru_cache(maxsize=1024)
def _positions(old: int, new: int) -> np.ndarray:
    """Return, along one axis, the position in the old image at which each new pixel is sampled."""
    index = np.arange(new)
    start, stop = np.array(spans(old))[index * GRID // new].T
    return ((index + 0.5) * old / new - 0.5).clip(start, stop - 1).astype(np.float32)


def to_tiles(image: np.ndarray) -> np.ndarray:
    """Return the tiles [GRID * GRID, t, t] of a square image with one channel, row by row."""
    side = len(image) // GRID
    return image.reshape(GRID, side, GRID, side).swapaxes(1, 2).reshape(-1, side, side)
