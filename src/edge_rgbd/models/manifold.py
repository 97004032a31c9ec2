"""Kernelised manifold mapping (Taghanaki et al. 2019), a radial basis function layer proposed against attacks.

The layer maps each pixel's feature vector f to g = W phi + b. Kernel k has the value phi_k = exp(-beta_k * D(f, c_k)),
where c_k is its centre, beta_k is its width, and D(f, c) = (f - c)^T Psi^-1 (f - c) is a squared Mahalanobis distance.
W, b, c, beta and Psi are all learned.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d

# The value of every beta before training, as in the authors' code.
_INITIAL_WIDTH = 2.0


class _Operands(NamedTuple):
    """The weights that compute a mapping as three 1x1 convolutions.

    With Psi^-1 = A^T A and z = A f, the distance D is |z|^2 - 2 z.(A c) + |A c|^2. In this form, no intermediate tensor
    is larger than the feature map. `factor` is A, `cross` is 2 beta A c, `offsets` is -beta |A c|^2, `widths` is beta,
    `mix` is W and `bias` is b.
    """

    factor: Tensor
    cross: Tensor
    offsets: Tensor
    widths: Tensor
    mix: Tensor
    bias: Tensor

    def compute_exponents(self, features: Tensor) -> Tensor:
        """Return -beta_k * D(f, c_k) for each kernel k and each pixel, as [N, K, H, W]."""
        z = conv2d(features.to(self.factor.dtype), self.factor)
        return conv2d(z, self.cross, self.offsets) - self.widths * (z * z).sum(1, keepdim=True)

    def apply(self, features: Tensor) -> Tensor:
        """Return g for each pixel, in the shape and dtype of `features`."""
        # The three terms of the distance nearly cancel, so 16-bit floats are too coarse.
        with torch.autocast(features.device.type, enabled=False):
            return conv2d(self.compute_exponents(features).exp(), self.mix, self.bias).to(features.dtype)


class ManifoldMapping(nn.Module):
    """Maps features [N, K, H, W] to g of the same shape, using one kernel for each of the K channels.

    The inverse metric Psi^-1 starts as `scale` times the identity.
    """

    def __init__(self, channels: int, *, scale: float = 1.0) -> None:
        super().__init__()
        self.scale = scale
        self.centres = nn.Parameter(torch.rand(channels, channels))
        self.log_widths = nn.Parameter(torch.zeros(channels))
        self.raw_factor = nn.Parameter(torch.zeros(channels, channels))
        self.mix = nn.Parameter(nn.init.xavier_uniform_(torch.empty(channels, channels)))
        self.bias = nn.Parameter(torch.zeros(channels))

    @property
    def widths(self) -> Tensor:
        """The kernels' widths beta, as [K]. They are learned as logarithms, so they stay positive."""
        return _INITIAL_WIDTH * self.log_widths.exp()

    @property
    def factor(self) -> Tensor:
        """The [K, K] matrix A in Psi^-1 = A^T A.

        It is triangular with a positive diagonal, so A^T A is positive definite whatever is learned.
        """
        return self.scale**0.5 * (self.raw_factor.tril(-1) + self.raw_factor.diagonal().exp().diag())

    def compute_operands(self) -> _Operands:
        """Compute the convolution weights from the learned parameters. They do not depend on the input."""
        with torch.autocast(self.centres.device.type, enabled=False):
            factor, widths = self.factor, self.widths
            centres = self.centres @ factor.T
        cross, offsets = 2 * widths[:, None] * centres, -widths * centres.square().sum(1)
        factor, cross, widths, mix = (x[..., None, None] for x in (factor, cross, widths, self.mix))
        return _Operands(factor, cross, offsets, widths, mix, self.bias)

    def forward(self, features: Tensor) -> Tensor:
        """Return g for each pixel of `features` [N, K, H, W]."""
        return self.compute_operands().apply(features)


class FoldedMapping(nn.Module):
    """A trained mapping for inference, with everything that does not depend on the input precomputed."""

    def __init__(self, mapping: ManifoldMapping) -> None:
        super().__init__()
        for name, operand in mapping.compute_operands()._asdict().items():
            self.register_buffer(name, operand.detach())

    def forward(self, features: Tensor) -> Tensor:
        """Return the same g as the original mapping, for `features` [N, K, H, W]."""
        return _Operands(*map(self.get_buffer, _Operands._fields)).apply(features)


class Mappings(nn.ModuleList):
    """A backbone's manifold mappings: one for each block, or none if `channels` is empty.

    The authors concatenate g with f, which would widen every pretrained convolution. Here g is added to f and starts at
    zero, so that training begins from exactly the pretrained function.
    """

    def __init__(self, channels: Iterable[int]) -> None:
        # The metric is scaled by the channel count. With hundreds of channels, the plain identity would put every pixel
        # so far from every centre that all kernels, and their gradients, would be zero.
        mappings = [ManifoldMapping(count, scale=1 / count) for count in channels]
        for mapping in mappings:
            nn.init.zeros_(mapping.mix)
        super().__init__(mappings)

    def forward(self, features: Tensor, block: int) -> Tensor:
        """Return `features` plus the output of mapping number `block`, or just `features` if there are no mappings."""
        return features + self[block](features) if self else features
