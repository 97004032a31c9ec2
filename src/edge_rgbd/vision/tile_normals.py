"""Encode depth as normals, as `normals.colourise` does, but compute each tile of the image from its own depth only.

One call of OpenCV for each tile would be slow. So the tiles are laid out in one image, with gaps between them that are
wider than any filter reaches.
"""

from functools import cache

import numpy as np

from edge_rgbd.vision.normals import REACH_PX, encode_slopes, fill_holes, smoothed_slopes
from edge_rgbd.vision.tiles import GRID, to_tiles

# The range to which the logarithm of the depth is clipped, which is about 2 cm to 60 m.
_LOG_RANGE = (3.0, 11.0)


def colourise_by_tile(depth_mm: np.ndarray, fx: float, fy: float, min_share: float) -> np.ndarray:
    """Return the normals, uint8 [h, h, 3], of a square depth image.

    Args:
        depth_mm: float32 [h, h], with 0 for no reading.
        fx: The horizontal focal length, in pixels of this image.
        fy: The vertical focal length, in pixels of this image.
        min_share: A tile's normals are all zero unless more than this share of its pixels have a reading.
    """
    tiles = to_tiles(depth_mm)
    side = tiles.shape[1]
    readings = (tiles > 0).reshape(len(tiles), -1).sum(1)
    is_empty = readings <= min_share * side**2
    tiles[is_empty] = 1
    if len(with_holes := np.flatnonzero(~is_empty & (readings < side**2))):
        # The gap below each tile is longer than its diagonal, so the nearest reading is always in the same tile.
        column = np.zeros((len(with_holes), side + side * 3 // 2, side), np.float32)
        column[:, :side] = tiles[with_holes]
        tiles[with_holes] = fill_holes(column.reshape(-1, side)).reshape(column.shape)[:, :side]

    nearest, mirrored, inside = _layout(side)
    log_depth = np.log(tiles)
    # Each tile is continued into its gap by a point reflection, which keeps the slope of a plane up to the edge.
    spaced = (2 * log_depth.take(nearest) - log_depth.take(mirrored)).clip(*_LOG_RANGE)
    # OpenCV scales the bilateral filter's table of weights to the image's smallest and largest value. Fixing both, in
    # the last row, keeps one tile's depth from changing how another is rounded.
    spaced[-1, :2] = _LOG_RANGE
    normals = encode_slopes(*(slope.take(inside) for slope in smoothed_slopes(spaced, fx, fy)))
    if is_empty.any():
        normals.reshape(GRID, side, GRID, side, 3).swapaxes(1, 2)[is_empty.reshape(GRID, GRID)] = 0
    return normals


@cache
def _layout(side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return three arrays of flat indices, for the image in which every tile has a border of `REACH_PX`.

    The first two give each of its pixels the nearest pixel of its tile, and its mirror image in that tile. They have
    one more row, which no tile reads. The third selects the tiles, without their borders, from that image.
    """
    numbers = np.arange(GRID**2 * side**2).reshape(GRID, GRID, side, side).swapaxes(1, 2)
    borders, width = [(0, 0), (REACH_PX, REACH_PX)] * 2, GRID * (side + 2 * REACH_PX)
    nearest, mirrored = (
        np.pad(spaced.reshape(width, width), [(0, 1), (0, 0)])
        for spaced in (np.pad(numbers, borders, "edge"), np.pad(numbers, borders, "reflect"))
    )
    inside = np.arange(width**2).reshape(GRID, -1, GRID, width // GRID)[:, REACH_PX:-REACH_PX, :, REACH_PX:-REACH_PX]
    return nearest, mirrored, inside.reshape(GRID * side, -1)
