"""MobileNetV4-Conv-Small (Qin et al. 2024), a fast network whose last features suit many kinds of object.

Its weights were trained on ImageNet by timm's authors, who publish them under the Apache 2.0 licence.
"""

from typing import Any

import timm
import torch
from torch import Tensor, nn

from edge_rgbd.models.backbones.timm_models import TimmBackbone
from edge_rgbd.models.folding import fold_layers
from edge_rgbd.models.pooling import CentreWeightedMean

# The stages whose outputs are the first two taps, counted from 0.
_TAPPED_STAGES = (1, 2)
# The stages whose blocks add to a residual stream.
_RESIDUAL_STAGES = (2, 3)
# 0 would leave the channels as they are, and 1 would make them equally large, at the cost of uneven weights.
_EQUALISATION_EXPONENT = 0.5
# The input's side as a multiple of the last feature map's.
_STRIDE = 32


class MobileNetV4(TimmBackbone):
    """Returns two stages' feature maps, and then the features that ImageNet's classifier reads, as a 1x1 map."""

    timm_name = "mobilenetv4_conv_small.e2400_r224_in1k"

    def load_pretrained(self, source: str) -> None:
        """Load the weights, and rescale channels so that int8 loses less. The last tap's values do not change."""
        super().load_pretrained(source)
        stages = self.model.network.blocks
        for number in _RESIDUAL_STAGES:
            _equalise_channels(stages[number], stages[number + 1])

    def speed_up_input_gradients(self, dtype: torch.dtype) -> None:
        """Fold batch norm. On a CPU, also replace strided depthwise convolutions, whose gradient is slow there."""
        fold_layers(self.model)
        super().speed_up_input_gradients(dtype)
        for name, layer in list(self.model.named_modules()) if self.mean.is_cpu else ():
            if isinstance(layer, nn.Conv2d) and layer.groups > 1 and layer.stride == (2, 2):
                layer.stride = (1, 1)
                self.model.set_submodule(name, nn.Sequential(layer, nn.AvgPool2d(1, stride=2)))

    def _create_timm_model(self, **options: Any) -> Any:
        network = timm.create_model(self.timm_name, num_classes=0, **options)
        return _WithHead(network, -(-self.shape.input_px // _STRIDE))


@torch.no_grad()
def _equalise_channels(stage: Any, next_stage: Any) -> None:
    """Divide each channel of a stage's residual stream by a factor, and multiply the weights that read it by the same.

    All channels share one int8 range, and some are a hundred times as large as others. A channel's size is estimated
    from the batch norms that add to it.
    """
    writers = [block.pw_proj.bn for block in stage]
    sizes = torch.stack([norm.weight.square() + norm.bias.square() for norm in writers]).sum(0).sqrt()
    factors = sizes.clamp_min(1e-3) ** _EQUALISATION_EXPONENT
    for norm in writers:
        norm.weight /= factors
        norm.bias /= factors
    for block in (*stage[1:], next_stage[0]):
        reader = next(layer for layer in block.modules() if isinstance(layer, nn.Conv2d))
        reader.weight *= factors.view(-1, 1, 1, 1) if reader.groups > 1 else factors.view(1, -1, 1, 1)


class _WithHead(nn.Module):
    """Takes the place of timm's `features_only` wrapper, which removes the layer that follows the pooling."""

    def __init__(self, network: Any, last_side: int) -> None:
        super().__init__()
        self.network, self.pretrained_cfg, self.pool = network, network.pretrained_cfg, CentreWeightedMean(last_side)

    def forward(self, image: Tensor) -> list[Tensor]:
        network = self.network
        x, maps = network.bn1(network.conv_stem(image)), []
        for number, stage in enumerate(network.blocks):
            x = stage(x)
            if number in _TAPPED_STAGES:
                maps.append(x)
        pooled = self.pool(x).to(x.dtype)[:, :, None, None]
        return [*maps, network.norm_head(network.conv_head(pooled))]


BACKBONE = MobileNetV4
