"""Even out the channels of a transformer's activations before int8 quantisation, as SmoothQuant does.

All channels of an activation share one int8 range, so a few large channels leave the others with very few levels.
Dividing an input channel by a factor, and multiplying the weights that read it by the same factor, changes no result.
"""

import copy

import torch
from torch import Tensor, nn

from edge_rgbd.data.prepared import Crops
from edge_rgbd.models.network import Network

# A lower limit for the sizes of channels and weights, so that an unused channel gets a finite factor.
_MIN_MAGNITUDE = 1e-3


class _Scale(nn.Module):
    """Multiplies each channel by a constant."""

    def __init__(self, factors: Tensor) -> None:
        super().__init__()
        self.factors = nn.Parameter(factors, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factors


@torch.no_grad()
def apply_smoothquant(network: Network, crops: Crops) -> Network:
    """Return a copy of a network with the same outputs, whose backbones' linear layers get even channels on `crops`."""
    network = copy.deepcopy(network)
    prefixes = tuple(f"{name}." if name else "" for name in network.rcfusion.plan_precision().reduced)
    modules = network.rcfusion.named_modules()
    linears = {name: x for name, x in modules if isinstance(x, nn.Linear) and name.startswith(prefixes)}
    if not linears:
        return network
    peaks: dict[nn.Module, Tensor] = {}

    def record_peak(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        peak = inputs[0].abs().flatten(0, -2).amax(0)
        peaks[layer] = torch.maximum(peak, peaks.get(layer, peak))

    hooks = [layer.register_forward_pre_hook(record_peak) for layer in linears.values()]
    network.run(crops.rgb, crops.normals)
    for hook in hooks:
        hook.remove()
    for name, layer in linears.items():
        # Some models read a linear layer's weights without calling the layer. Those are left as they are.
        if layer in peaks:
            # The square root leaves each channel's activations and weights equally large.
            factors = (
                peaks[layer].clamp_min(_MIN_MAGNITUDE) / layer.weight.abs().amax(0).clamp_min(_MIN_MAGNITUDE)
            ).sqrt()
            layer.weight *= factors
            network.rcfusion.set_submodule(name, nn.Sequential(_Scale(1 / factors), layer))
    return network
