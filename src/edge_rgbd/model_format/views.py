"""The geometry of the patch guard: which tiles of a crop each of its views hides.

A view is the crop without one square of tiles, which is called its mask. The masks are so large that every sticker up
to a given size lies wholly inside one of them.
"""

import math

import msgspec
import numpy as np

from edge_rgbd.vision.tiles import GRID

# A larger sticker could touch every tile.
MAX_PATCH_SIDE = (GRID - 2) / GRID


class PatchInfo(msgspec.Struct, frozen=True, kw_only=True):
    """What a model's patch guard covers.

    Attributes:
        side: The largest sticker that it covers, as a share of the raw crop's width and of its height.
        masks: The rectangle that each view hides, as x, y, width and height in the same shares.
    """

    side: float
    masks: list[tuple[float, float, float, float]]

    @classmethod
    def from_side(cls, side: float) -> "PatchInfo":
        """Return the smallest masks that cover a sticker of this side, at every position on the grid, row by row."""
        size = math.ceil(side * GRID) + 1
        starts = range(GRID - size + 1)
        return cls(side=side, masks=[(x / GRID, y / GRID, size / GRID, size / GRID) for y in starts for x in starts])

    def compute_hidden_pixels(self, height: int, width: int) -> np.ndarray:
        """Return bool [V, height, width]: the pixels that lie under each view's mask, even if only in part."""
        hidden = np.zeros((len(self.masks), height, width), bool)
        for pixels, (x, y, across, down) in zip(hidden, self.masks, strict=True):
            rows = slice(math.floor(y * height), math.ceil((y + down) * height))
            pixels[rows, math.floor(x * width) : math.ceil((x + across) * width)] = True
        return hidden

    def compute_visible_tiles(self) -> np.ndarray:
        """Return int [V, K]: the numbers of the tiles that each view reads. Tiles are numbered row by row."""
        return np.stack([np.flatnonzero(~hidden) for hidden in self.compute_hidden_pixels(GRID, GRID)])


def compute_covered_side(view_count: int) -> float:
    """Return the side of the largest sticker that the masks of `PatchInfo.from_side` cover, given their number."""
    return (GRID - math.isqrt(view_count)) / GRID
