"""The input normalisation of the ResNet-18 and AlexNet backbones, and how to adapt torchvision's weights to it."""

import torch
from torch import Tensor

# The first convolution's input is (grey level - ZERO_LEVEL) / LEVELS_PER_UNIT on every channel. That has the form of an
# 8-bit quantisation, so an int8 graph can read the uint8 pixels with no arithmetic and no loss.
ZERO_LEVEL = 128
LEVELS_PER_UNIT = 64

_IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(1, 3, 1, 1)
_IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225]).view(1, 3, 1, 1)


def centre_image(image: Tensor, weight: Tensor) -> Tensor:
    """Normalise an image in 0..1 for the first convolution, and convert it to the dtype of that layer's `weight`."""
    return (image * (255 / LEVELS_PER_UNIT) - ZERO_LEVEL / LEVELS_PER_UNIT).to(weight.dtype)


def adapt_first_kernel(kernel: Tensor) -> tuple[Tensor, Tensor]:
    """Adapt a kernel that expects ImageNet's normalisation to `centre_image`. Return it, and a bias to add."""
    kernel = kernel / _IMAGENET_STD
    return kernel * (LEVELS_PER_UNIT / 255), (kernel * (ZERO_LEVEL / 255 - _IMAGENET_MEAN)).sum((1, 2, 3))
