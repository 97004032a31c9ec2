"""DINOv2-S (Oquab et al. 2023), a vision transformer whose features suit many kinds of object without fine-tuning.

Meta publishes its weights under the Apache 2.0 licence.
"""

from typing import Any

import timm
from torch import Tensor, nn

from edge_rgbd.models.backbones.timm_models import TimmBackbone

# The blocks whose outputs are the taps, counted from 0. They divide the twelve blocks evenly.
_TAPPED_BLOCKS = [2, 5, 8, 11]


class Dinov2(TimmBackbone):
    """Returns the patch tokens of four blocks as feature maps, each after the model's final layer norm."""

    timm_name = "vit_small_patch14_dinov2.lvd142m"

    def _create_timm_model(self, **options: Any) -> Any:
        return _NormalisedTaps(timm.create_model(self.timm_name, **options))


class _NormalisedTaps(nn.Module):
    """Takes the place of timm's `features_only` wrapper, which removes the final layer norm."""

    def __init__(self, transformer: Any) -> None:
        super().__init__()
        self.transformer, self.pretrained_cfg = transformer, transformer.pretrained_cfg

    def forward(self, image: Tensor) -> Any:
        return self.transformer.forward_intermediates(image, _TAPPED_BLOCKS, norm=True, intermediates_only=True)


BACKBONE = Dinov2
