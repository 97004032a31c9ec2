"""Prepare a trained module for inference: merge (fold) layers to save operations, and lower their precision."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from edge_rgbd.models.manifold import FoldedMapping, ManifoldMapping


def fold_layers(module: nn.Module) -> None:
    """Merge each batch norm into the convolution that is registered just before it, and fold each manifold mapping."""
    for parent in list(module.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                # timm's batch norm includes the activation that follows it.
                setattr(parent, norm_name, getattr(norm, "act", nn.Identity()))
        for name, child in parent.named_children():
            if isinstance(child, ManifoldMapping):
                setattr(parent, name, FoldedMapping(child))


def convert_convolutions(module: nn.Module, dtype: torch.dtype) -> None:
    """Convert a module's convolutions to another precision. Manifold mappings stay in fp32."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            layer.to(dtype)
