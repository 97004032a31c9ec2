"""The settings that define a network's layers. A run stores all of them, so changing a preset breaks no saved run."""

from typing import Literal

import msgspec

from edge_rgbd.vision.inputs import Inputs

Fusion = Literal["gru", "none"]


class TrunkShape(msgspec.Struct, frozen=True):
    """The size of a trunk, which is the backbone of the colour stream or of the depth stream.

    The defaults describe a whole ResNet-18, which can be cut to fewer stages, blocks or channels. Other backbones use
    only `input_px`.

    Attributes:
        input_px: The side of the square input image, in pixels.
        widths: The number of channels in each stage.
        blocks: The number of residual blocks in each stage.
    """

    input_px: int
    widths: tuple[int, ...] = (64, 128, 256, 512)
    blocks: tuple[int, ...] = (2, 2, 2, 2)


class GeneralFeatures(msgspec.Struct, frozen=True, kw_only=True):
    """The settings of a network that classifies by the general features of a pretrained colour backbone as well.

    General features were learned from many kinds of object. Unlike features that were trained only to separate the
    user's classes, they keep walls, clutter and noise far from those classes.

    Attributes:
        backbone: The colour backbone, named as in `Architecture`.
        fused_weight: The length of the fused features, as a multiple of the length of the general features.
    """

    backbone: str
    fused_weight: float


class Views(msgspec.Struct, frozen=True, kw_only=True):
    """The settings of the patch guard's network, which classifies views of the crop that each hide a part of it.

    Attributes:
        patch_side: The largest sticker that some view hides, as a share of the crop's width and of its height.
        inputs: Which images the views read.
        width: The length of the vectors that each view averages over its tiles.
    """

    patch_side: float = 0.25
    inputs: Inputs = "both"
    width: int = 256


class Architecture(msgspec.Struct, frozen=True, kw_only=True):
    """The layers of an RCFusion network. "The paper" below is Zheng et al., which docs/paper.md describes.

    Attributes:
        color: The size of the colour backbone.
        depth: The size of the depth backbone, which reads surface normals.
        taps: Which of a ResNet's feature maps are fused. `blocks` takes the output of the first convolution and of
            every block, as the paper does. `stages` takes only the output of each stage.
        projection: How each of those maps is reduced to a vector: `convolved` uses the paper's 7x7 convolution, and
            `pooled` uses average pooling.
        projection_width: The length of that vector.
        gru_hidden_size: The size of the GRU's state. Files store it under the key `memory`.
        backbone: `resnet18`, `alexnet`, another module in `models.backbones`, or the name of a model in timm.
        inputs: Which images affect the logits. The network still takes both as arguments.
        fusion: `gru` is RCFusion. With `none`, the features are the spatial mean of each backbone's last map.
        manifold: Whether a kernelised manifold mapping follows each block of the backbones. Unset means false, and
            keeps the field out of the hash that identifies a checkpoint.
        general: If it is set, the features begin with the colour backbone's own, and `backbone` is only for depth.
        views: If it is set, the network has the patch guard.
    """

    color: TrunkShape
    depth: TrunkShape
    taps: Literal["blocks", "stages"]
    projection: Literal["convolved", "pooled"]
    projection_width: int = 256
    gru_hidden_size: int = msgspec.field(default=100, name="memory")
    backbone: str = "resnet18"
    inputs: Inputs = "both"
    fusion: Fusion = "gru"
    manifold: bool | msgspec.UnsetType = msgspec.UNSET
    general: GeneralFeatures | msgspec.UnsetType = msgspec.UNSET
    views: Views | msgspec.UnsetType = msgspec.UNSET
