"""A short attack whose success is not checked. It makes examples for the parity gate and for adversarial training."""

import torch
from torch import Tensor

from edge_rgbd.attacks.feasible_set import build_feasible_set
from edge_rgbd.attacks.loop import descend
from edge_rgbd.attacks.losses import Goal, Loss
from edge_rgbd.attacks.surrogate import Surrogate
from edge_rgbd.models.network import Network
from edge_rgbd.rejection.threats import Threat


def run_short_attack(
    network: Network,
    images: list[Tensor],
    labels: Tensor,
    threat: Threat,
    loss: Loss,
    *,
    steps: int,
    generator: torch.Generator,
) -> tuple[Tensor, Tensor]:
    """Run one untargeted gradient attack on a batch, and return its best points without rounding them.

    Args:
        network: The network that gives the gradients.
        images: The clean colour and normals batches, each [N, H, W, 3], in grey levels from 0 to 255.
        labels: int [N], the true labels.
        threat: What the attacker may change.
        loss: The loss to minimise.
        steps: The number of gradient steps.
        generator: Draws the position of each patch.

    Returns:
        The perturbed images, flattened to [N, D] as in `FeasibleSet`, and the patch positions [N, 2].
    """
    corners = torch.rand(len(labels), 2, generator=generator)
    region = build_feasible_set(threat, images, corners)
    goal = Goal(torch.arange(len(network.centroids), device=labels.device) != labels[:, None], network.thresholds)
    rows = torch.arange(len(labels), device=labels.device)
    objective = Surrogate(network, images, threat.attacked_inputs).make_objective(rows, region, loss, goal)
    return descend(objective, region, steps=steps, rule="coarse")[0], corners
