"""Attack part of each training batch, for adversarial training."""

from types import SimpleNamespace

import torch
from torch import Tensor

from edge_rgbd.attacks.feasible_set import build_feasible_set
from edge_rgbd.attacks.losses import Goal, margin
from edge_rgbd.attacks.quick import run_short_attack
from edge_rgbd.models.network import Network, Outputs, to_float_nchw
from edge_rgbd.models.rcfusion import RCFusion
from edge_rgbd.rejection.rule import UNCALIBRATED
from edge_rgbd.rejection.threats import Threat
from edge_rgbd.runs.plan import Adversary


def attack_half_of_batch(
    rcfusion: RCFusion, batch: list[Tensor], labels: Tensor, adversary: Adversary, generator: torch.Generator
) -> list[Tensor]:
    """Return a copy of a batch in which the first half of the crops are replaced by adversarial examples.

    `batch` and the result are [rgb, normals], each float [N, 3, H, W] in 0..1. The attack's budget is drawn at random
    from `adversary.budgets`. The network's weights, statistics and training modes are left as they were.
    """
    half, modes = (len(labels) + 1) // 2, {module: module.training for module in rcfusion.modules()}
    budget = adversary.budgets[int(torch.randint(len(adversary.budgets), (), generator=generator))]
    threat = Threat(budget=budget, inputs=adversary.inputs, in_float=True)
    images = [255 * x[:half].permute(0, 2, 3, 1) for x in batch]
    # `Network` switches to eval mode, which keeps the attack's steps out of batch norm's running statistics.
    network = Network(rcfusion, [], torch.zeros_like(rcfusion.classifier.weight), UNCALIBRATED)
    points, corners = run_short_attack(
        network, images, labels[:half], threat, _sum_head_margins, steps=adversary.steps, generator=generator
    )
    for module, training in modes.items():
        module.training = training
    batch = [x.clone() for x in batch]
    region = build_feasible_set(threat, images, corners)
    for index, changed in zip(threat.attacked_inputs, region.unflatten_images(points), strict=True):
        batch[index][:half] = to_float_nchw(changed)
    return batch


def _sum_head_margins(network: Network, outputs: Outputs, goal: Goal) -> Tensor:
    """Return the sum of the margin losses of the fused classifier and of the depth-only classifier.

    The depth guard rejects predictions by the depth-only classifier, so the attack must target both equally.
    """
    guard = SimpleNamespace(logits=outputs.depth_probs.clamp_min(1e-30).log())
    return margin(network, outputs, goal) + margin(network, guard, goal)
