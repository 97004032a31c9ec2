"""The patch guard's network, which classifies every view of a crop in one pass.

A view is the crop without one square of its tiles. A small network reads each tile alone, and each view then averages
the results of the tiles that it does not hide. So nothing under a view's mask can reach that view's answer.
"""

import torch
from torch import Tensor, nn

from edge_rgbd.model_format.views import PatchInfo
from edge_rgbd.models.architecture import Architecture, Views
from edge_rgbd.models.backbones.normalisation import centre_image
from edge_rgbd.models.folding import fold_layers
from edge_rgbd.vision.inputs import uses
from edge_rgbd.vision.tiles import GRID

# The output channels, kernel size, stride and padding of each convolution but the last, which covers what is left.
_COLOR_LAYERS = ((32, 4, 4, 0), (64, 3, 2, 1))
_DEPTH_LAYERS = ((32, 4, 2, 1), (64, 3, 2, 1), (128, 3, 2, 1))
# The number of features that one tile of one input gives.
_TILE_WIDTH = 128


class TileTrunk(nn.Module):
    """Turns each tile of an image into a vector, without reading any other tile."""

    def __init__(self, input_px: int, layers: tuple[tuple[int, int, int, int], ...]) -> None:
        super().__init__()
        self.layers, channels, side = nn.Sequential(), 3, input_px // GRID
        for width, kernel, stride, padding in layers:
            self._append(nn.Conv2d(channels, width, kernel, stride, padding, bias=False))
            channels, side = width, (side + 2 * padding - kernel) // stride + 1
        self._append(nn.Conv2d(channels, _TILE_WIDTH, side, bias=False))

    def _append(self, convolution: nn.Conv2d) -> None:
        self.layers.extend([convolution, nn.BatchNorm2d(convolution.out_channels), nn.ReLU()])

    def forward(self, image: Tensor) -> Tensor:
        """Return [N, tiles, features] for float [N, 3, H, H] images in 0..1. Tiles are numbered row by row."""
        side = image.shape[-1] // GRID
        # The tiles become the rows of a batch, so that no convolution reaches from one to the next.
        rows = image.permute(0, 2, 3, 1).reshape(-1, side, GRID, side * 3)
        tiles = rows.transpose(1, 2).reshape(-1, side, side, 3).permute(0, 3, 1, 2)
        return self.layers(centre_image(tiles, next(self.parameters()))).reshape(-1, GRID**2, _TILE_WIDTH)


class ViewNetwork(nn.Module):
    """Gives the class logits of each view of a crop.

    Call `color` and `depth` on their images, where they are not None, and then call this module on the results.
    """

    visible: Tensor

    def __init__(self, architecture: Architecture, views: Views, class_count: int) -> None:
        super().__init__()
        reads_color, reads_depth = uses(views.inputs)
        self.color = TileTrunk(architecture.color.input_px, _COLOR_LAYERS) if reads_color else None
        self.depth = TileTrunk(architecture.depth.input_px, _DEPTH_LAYERS) if reads_depth else None
        # Each group of this convolution is one tile's own linear layer, so the views know where a feature was seen.
        tile_width, tiles = _TILE_WIDTH * (reads_color + reads_depth), GRID**2
        self.per_tile_linear = nn.Conv2d(tiles * tile_width, tiles * views.width, 1, groups=tiles, bias=False)
        self.norm: nn.Module = nn.BatchNorm2d(views.width)
        self.hidden, self.head = nn.Linear(views.width, _TILE_WIDTH), nn.Linear(_TILE_WIDTH, class_count)
        visible = torch.tensor(PatchInfo.from_side(views.patch_side).compute_visible_tiles())
        self.register_buffer("visible", visible, persistent=False)

    def forward(self, tiles: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return each view's features [N, V, E] and logits [N, V, C], given the outputs of the tile trunks."""
        (count, seen), width = self.visible.shape, self.hidden.in_features
        joined = torch.cat(tiles, dim=2).float().reshape(-1, self.per_tile_linear.in_channels, 1, 1)
        placed = self.per_tile_linear(joined).reshape(-1, GRID**2, width)
        # The tiles are selected by number. Multiplying the hidden ones by zero would let an infinity through.
        means = placed.index_select(1, self.visible.flatten()).reshape(-1, seen, width).mean(1)
        features = self.hidden(self.norm(means[:, :, None, None]).flatten(1).relu()).relu()
        return features.unflatten(0, (-1, count)), self.head(features).unflatten(0, (-1, count))

    @torch.no_grad()
    def fold(self) -> None:
        """Merge each batch norm into a convolution, in place. The last one commutes with the mean of the tiles."""
        if isinstance(norm := self.norm, nn.BatchNorm2d):
            assert norm.running_mean is not None and norm.running_var is not None
            scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
            self.per_tile_linear.weight *= scale.repeat(GRID**2).view(-1, 1, 1, 1)
            self.per_tile_linear.bias = nn.Parameter((norm.bias - scale * norm.running_mean).repeat(GRID**2))
            self.norm = nn.Identity()
        fold_layers(self)
