"""The poster's small networks, which all take images from 0 to 1.

Their `layer` argument is None, or a function that makes a manifold mapping layer for a given number of channels.
"""

import torch
from art.defences.preprocessor import FeatureSqueezing, SpatialSmoothing
from torch import nn

from edge_rgbd.models.manifold import ManifoldMapping


class RootMapping(ManifoldMapping):
    """The mapping in the authors' code. It takes the root of the distance D, so distant kernels do not underflow."""

    def kernels(self, features):
        operands = self.compute_operands()
        return torch.exp(-(-operands.widths * operands.compute_exponents(features)).clamp_min(1e-12).sqrt())

    def forward(self, features):
        return nn.functional.conv2d(self.kernels(features), self.mix[..., None, None], self.bias)


class Joined(nn.Module):
    """Concatenates the features (the poster's f) with their manifold mapping (its g)."""

    def __init__(self, channels, layer):
        super().__init__()
        self.mapping = layer(channels)

    def forward(self, features):
        return torch.cat([features, self.mapping(features)], dim=1)


def classifier(classes, layer=None):
    """The authors' network for 28x28 images."""
    parts, channels = [], 1
    for width, kernel, stride, padding in ((16, 8, 2, 3), (32, 6, 2, 0), (32, 5, 1, 0)):
        parts += [nn.Conv2d(channels, width, kernel, stride, padding), nn.ReLU()]
        parts += [Joined(width, layer)] if layer else []
        channels = 2 * width if layer else width
    return nn.Sequential(*parts, nn.Flatten(), nn.Linear(channels, classes))


class Segmenter(nn.Module):
    """A U-Net or V-Net with three levels. The V-Net adds residual blocks, PReLU and learned downsampling."""

    def __init__(self, kind, layer=None, widths=(8, 16, 32)):
        super().__init__()
        self.residual = kind == "V-Net"
        self.down, self.shrink, self.grow, self.up = (nn.ModuleList() for _ in range(4))
        growth, channels = 2 if layer else 1, 3
        for width in widths:
            self.down.append(Block(channels, width, layer, self.residual))
            channels = growth * width
            if width != widths[-1]:
                self.shrink.append(nn.Conv2d(channels, channels, 2, 2) if self.residual else nn.MaxPool2d(2))
        for width in widths[-2::-1]:
            self.grow.append(nn.ConvTranspose2d(channels, width, 2, 2))
            self.up.append(Block(width + growth * width, width, layer, self.residual))
            channels = growth * width
        self.head = nn.Conv2d(channels, 2, 1)

    def forward(self, images):
        x, skips = self.down[0](images.contiguous(memory_format=torch.channels_last)), []
        for shrink, block in zip(self.shrink, self.down[1:], strict=True):
            skips.append(x)
            x = block(shrink(x))
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([grow(x), skips.pop()], dim=1))
        return self.head(x)


class Block(nn.Module):
    def __init__(self, channels, width, layer, residual):
        super().__init__()
        self.residual = residual
        self.first, self.second = (
            nn.Sequential(
                nn.Conv2d(inputs, width, 3, padding=1), nn.BatchNorm2d(width), nn.PReLU() if residual else nn.ReLU()
            )
            for inputs in (channels, width)
        )
        self.last = Joined(width, layer) if layer else nn.Identity()

    def forward(self, x):
        x = self.first(x)
        return self.last(x + self.second(x) if self.residual else self.second(x))


class Squeezed(nn.Module):
    """A network behind one of ART's feature squeezers. The backward pass treats the squeezer as the identity (BPDA)."""

    def __init__(self, network, *, bits=None):
        super().__init__()
        self.network = network
        self.squeezer = FeatureSqueezing((0, 1), bits) if bits else SpatialSmoothing(3, channels_first=True)

    def forward(self, images):
        squeezed = torch.from_numpy(self.squeezer(images.detach().numpy())[0]).float()
        return self.network(squeezed + (images - images.detach()))


@torch.no_grad()
def strongest_responses(network, images):
    """Return, as text, each mapping's largest kernel response averaged over pixels. Near zero, it has no effect."""
    found = []

    def note(mapping, inputs):
        is_root = isinstance(mapping, RootMapping)
        kernels = mapping.kernels(*inputs) if is_root else mapping.compute_operands().compute_exponents(*inputs).exp()
        found.append(kernels.amax(1).mean().item())

    hooks = [m.register_forward_pre_hook(note) for m in network.modules() if isinstance(m, ManifoldMapping)]
    network(images)
    for hook in hooks:
        hook.remove()
    return ", ".join(f"{response:.2g}" for response in found)
