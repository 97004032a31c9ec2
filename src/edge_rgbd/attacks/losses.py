"""The losses that attacks minimise. Each has shape [N], and is negative roughly where its attack succeeds.

A target label is a wrong label that the attacker aims for. A centroid is the mean of one class's features, and the
familiarity check rejects a crop whose features are far from it. Equation numbers refer to the paper (see
`docs/paper.md`).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from types import SimpleNamespace

import torch
from torch import Tensor

from edge_rgbd.model_format.contract import Thresholds
from edge_rgbd.models.network import Network, Outputs
from edge_rgbd.rejection.check import Check, Guard, by_view
from edge_rgbd.rejection.familiarity import FAMILIARITY
from edge_rgbd.rejection.patch_guard import PATCH_GUARD
from edge_rgbd.rejection.rule import get_graph_checks

# The slope of the sigmoid that the paper's adaptive attack uses in place of the detector's hard threshold.
_PAPER_SIGMOID_SLOPE = 30.0
# Each term of a loss is pushed this far past its threshold, so that the example survives rounding and quantisation.
_CLEARANCE = 0.5


@dataclass(frozen=True)
class Goal:
    """What an attack must achieve on a batch of N crops.

    Attributes:
        target_mask: bool [N, C], the labels that count as a success.
        thresholds: The thresholds of the rejection checks that the example must pass.
    """

    target_mask: Tensor
    thresholds: Thresholds

    @property
    def distance_limit(self) -> float:
        """The largest distance from a centroid that the familiarity check passes."""
        return FAMILIARITY.limit(self.thresholds[FAMILIARITY.name])

    @property
    def other_checks(self) -> list[tuple[Check, float]]:
        """The other checks in the graph that are on, each with its threshold."""
        checks = [check for check in get_graph_checks(self.thresholds) if check is not FAMILIARITY]
        return [(check, threshold) for check in checks if (threshold := self.thresholds[check.name])]

    def __getitem__(self, rows: Tensor) -> "Goal":
        return replace(self, target_mask=self.target_mask[rows])


Loss = Callable[[Network, Outputs, Goal], Tensor]


def paper(_: Network, outputs: Outputs, goal: Goal) -> Tensor:
    """Return the margin loss on softmax scores, which is the paper's Eq. 2."""
    return _compute_margin(outputs.logits.softmax(1), goal.target_mask)


def paper_adaptive(network: Network, outputs: Outputs, goal: Goal) -> Tensor:
    """Return the paper's loss against its detector (Eq. 9 to 11).

    The gradient vanishes once the sigmoid saturates, so this attack makes the detector look more robust than it is.
    """
    accepted = 1 - torch.sigmoid(_PAPER_SIGMOID_SLOPE * (outputs.score - goal.distance_limit))
    return accepted * paper(network, outputs, goal)


def margin(_: Network, outputs: Outputs, goal: Goal) -> Tensor:
    """Return the margin loss on logits, which ignores the reject rule."""
    return _compute_margin(outputs.logits, goal.target_mask)


def centroid(network: Network, outputs: Outputs, goal: Goal) -> Tensor:
    """Return the features' distance beyond the limit around a target centroid, plus a penalty for the other checks.

    Near a wrong class's centroid, a crop is both misclassified and accepted by the familiarity check.
    """
    shortfall = _compute_shortfalls(outputs, goal).add(_CLEARANCE).relu()
    return _min_over_targets(_compute_excess_distances(network, outputs, goal) + shortfall, goal.target_mask)


def penalised(network: Network, outputs: Outputs, goal: Goal) -> Tensor:
    """Return the logit margin plus penalties for the familiarity check and for the other checks.

    Each of the three terms keeps its gradient until its condition is met.
    """
    margins, excess = _compute_label_margins(outputs.logits), _compute_excess_distances(network, outputs, goal)
    terms = torch.stack([margins, 4 * excess, _compute_shortfalls(outputs, goal)])
    return _min_over_targets((terms + _CLEARANCE).relu().sum(0), goal.target_mask) - _CLEARANCE


def depth_alone(_: Network, outputs: Outputs, goal: Goal) -> Tensor:
    """Return a loss that raises the probability of a target label in the depth head, which sees only depth."""
    return _min_over_targets(_compute_shortfalls(outputs, goal), goal.target_mask)


def reads_color(loss: Loss) -> bool:
    """Tell whether a loss depends on the colour image."""
    return loss is not depth_alone


def reads_patch_guard(loss: Loss, goal: Goal) -> bool:
    """Tell whether a loss depends on the patch guard's views."""
    return loss is not margin and bool(goal.thresholds.get(PATCH_GUARD.name))


def compute_output_loss(outputs: dict[str, Tensor], goal: Goal) -> Tensor:
    """Return a form of `penalised` that needs only a model file's outputs, and is zero on success.

    Those outputs hold the distance to the predicted class's centroid, but not to the others.
    """
    shortfalls = _compute_shortfalls(SimpleNamespace(**outputs), goal).relu()
    excess = (outputs["score"] / goal.distance_limit - 1).relu()
    return _min_over_targets(_compute_label_margins(outputs["logits"]).relu() + shortfalls, goal.target_mask) + excess


def _compute_margin(values: Tensor, target_mask: Tensor) -> Tensor:
    """Return the highest value outside `target_mask` minus the highest in it. An unknown object has no others."""
    floor = values.detach().amin(1, keepdim=True)
    return values.where(~target_mask, floor).amax(1) + _min_over_targets(-values, target_mask)


def _compute_label_margins(logits: Tensor) -> Tensor:
    """Return [N, C]: for each label, the highest logit of the other labels minus its own."""
    first, second = logits.topk(2).values.split(1, dim=1)
    return second.where(logits == first, first) - logits


def _compute_excess_distances(network: Network, outputs: Outputs, goal: Goal) -> Tensor:
    """Return [N, C]: how far the features are beyond the distance limit of each centroid, as a share of that limit."""
    distances = torch.linalg.vector_norm(outputs.features[:, None] - network.scale_centroids(network.centroids), dim=2)
    return distances / max(goal.distance_limit, 1e-6) - 1


def _compute_shortfalls(outputs: Outputs, goal: Goal) -> Tensor:
    """Return [N, C]: how far each label is from passing the worst of the checks other than familiarity.

    A guard's shortfall is on a log scale, and a score's is a share of its threshold.
    """
    shortfalls = []
    for check, threshold in goal.other_checks:
        values = getattr(outputs, check.outputs[0])
        if isinstance(check, Guard):
            view_shortfalls = math.log(threshold) - by_view(values).clamp_min(1e-30).log()
            # Summing over the views that fail lets one gradient step work on all of them.
            shortfalls.append(view_shortfalls.relu().sum(1) + view_shortfalls.amax(1).clamp_max(0))
        else:
            shortfalls.append(((values - threshold) / abs(threshold))[:, None].expand_as(outputs.logits))
    return reduce(torch.maximum, shortfalls) if shortfalls else torch.full_like(outputs.logits, -math.inf)


def _min_over_targets(values: Tensor, target_mask: Tensor) -> Tensor:
    return values.masked_fill(~target_mask, math.inf).amin(1)
