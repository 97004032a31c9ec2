"""A universal adversarial patch: one image that is optimised to fool the network on any crop.

It is trained under random position, rotation, scale and lighting, as in the paper's Eq. 3.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from edge_rgbd.attacks import losses
from edge_rgbd.attacks.feasible_set import build_feasible_set, to_tensors
from edge_rgbd.attacks.loop import descend
from edge_rgbd.data.prepared import Crops
from edge_rgbd.model_format.contract import Thresholds
from edge_rgbd.models.network import Network, to_float_nchw
from edge_rgbd.rejection.familiarity import FAMILIARITY
from edge_rgbd.rejection.threats import ANY_COLOR

# The range of the patch's side, as a share of the crop's side. It is drawn separately for each axis, because stretching
# a crop to a square also stretches a patch on it.
_SIDE_RANGE = (0.35, 0.6)

_PATCH_PX = 32
_MAX_ROTATION_RAD = math.radians(45)
# As a share of the patch's brightness.
_MAX_BRIGHTNESS_CHANGE = 0.2
# Crops per optimisation step.
_BATCH = 16


def paste(patch: Tensor, rgb: Tensor, generator: torch.Generator) -> Tensor:
    """Paste `patch` [P, P, 3] on each of `rgb` [N, H, W, 3], with a random position, angle, size and lighting.

    Both images and the result are float, in grey levels from 0 to 255.
    """

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return (low + (high - low) * torch.rand(len(rgb), *shape, generator=generator)).to(rgb.device)

    angle, side = uniform(-_MAX_ROTATION_RAD, _MAX_ROTATION_RAD), uniform(*_SIDE_RANGE, 2)
    centre = uniform(-1, 1, 2) * (1 - side)
    transform = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], dim=1).view(-1, 2, 2) / side[:, None]
    theta = torch.cat([transform, -transform @ centre[:, :, None]], dim=2)
    lit = patch * uniform(1 - _MAX_BRIGHTNESS_CHANGE, 1 + _MAX_BRIGHTNESS_CHANGE, 1, 1, 1) + uniform(-10, 10, 1, 1, 3)
    layers = torch.cat([lit.clamp(0, 255), torch.ones_like(lit[..., :1])], dim=3).permute(0, 3, 1, 2)
    grid = functional.affine_grid(theta, [len(rgb), 4, *rgb.shape[1:3]], align_corners=False)
    sticker, cover = functional.grid_sample(layers, grid, align_corners=False).permute(0, 2, 3, 1).split(3, dim=3)
    return (1 - cover) * rgb + sticker


def fit_patch(network: Network, crops: Crops, target: int, *, steps: int, seed: int = 0) -> np.ndarray:
    """Return a uint8 patch [P, P, 3] that moves these crops' features to the centroid of the class `target`."""
    device, generator = network.centroids.device, torch.Generator().manual_seed(seed)
    grey = torch.full((1, _PATCH_PX, _PATCH_PX, 3), 128.0, device=device)
    region = build_feasible_set(ANY_COLOR, [grey])
    target_mask = torch.arange(len(network.classes), device=device).expand(_BATCH, -1) == target
    goal = losses.Goal(target_mask, Thresholds({FAMILIARITY.name: network.thresholds[FAMILIARITY.name]}))
    calls = iter(range(steps + 1))

    def objective(points: Tensor, rows: Tensor, *, gradient: bool) -> tuple[Tensor, Tensor]:
        batch = crops[torch.randint(len(crops), (_BATCH,), generator=generator).numpy()]
        rgb, normals = to_tensors(batch, device)
        points = points.detach().requires_grad_()
        rgb = paste(region.unflatten_images(points)[0][0], rgb, generator)
        outputs = network(to_float_nchw(rgb), to_float_nchw(normals))
        (gradients,) = torch.autograd.grad(losses.centroid(network, outputs, goal).mean(), points)
        # Each call uses another random batch, so the losses are not comparable. Reporting a loss that always decreases
        # makes `descend` return the latest patch.
        return points.new_tensor([-next(calls)]), gradients

    patch = region.project_and_round(descend(objective, region, steps=steps, rule="fine")[0])
    return region.unflatten_images(patch)[0][0].byte().cpu().numpy()
