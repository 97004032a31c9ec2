"""The attacks of an evaluation, in the order in which they run. Each skips the crops that need no more attacks.

A target label is a wrong label that the attacker aims for. The centroid attacks are those that move the network's
features towards the mean features of a target label's class.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from edge_rgbd.attacks import losses
from edge_rgbd.attacks.defences import Defence
from edge_rgbd.attacks.feasible_set import FeasibleSet, build_feasible_set, to_tensors
from edge_rgbd.attacks.judge import Judge, to_valid_examples
from edge_rgbd.attacks.loop import StepRule, descend
from edge_rgbd.attacks.losses import Goal, Loss
from edge_rgbd.attacks.square import run_square_search
from edge_rgbd.attacks.surrogate import Surrogate
from edge_rgbd.model_format.contract import Thresholds
from edge_rgbd.models.network import Network
from edge_rgbd.rejection.check import Check
from edge_rgbd.rejection.rule import get_checks
from edge_rgbd.rejection.threats import Threat

# The number of steps of the paper's own attacks.
PAPER_STEPS = 100
# The 3x3 grid of patch positions to try. Each x and y runs from 0 to 1 over the positions where the patch fits.
PATCH_POSITIONS = [(x, y) for y in (0.5, 0.1, 0.9) for x in (0.5, 0.1, 0.9)]
# The most crops to attack at once. It bounds memory, as the optimiser keeps a few float copies of every image.
_MAX_BATCH = 256
# On a whole image, steps are at most those that suit a budget of this many grey levels. MobileNetV4's gradient changes
# so quickly that larger steps miss many examples.
_STEP_SCALE = 6.0


@dataclass(frozen=True, kw_only=True)
class Attack:
    """The settings of one gradient attack.

    Attributes:
        loss: The loss to minimise.
        defences: The attack runs once against each of these, on the crops where it is not yet fooled, and not provably
            safe. The loss uses that defence's checks.
        rule: How the step size is chosen.
        target_rank: If set, aim only at the target label of this rank, where 0 is the most promising.
        restart: Start from a random point and, for a patch, at the second-best position.
        starts_from_target_class: Start as near as the threat permits to another crop, of a target label. Gradient steps
            from the clean image often miss such distant examples.
        only_misclassified: Skip crops on which no attack has yet fooled even the undefended network.
        resumes_below_loss: If set, continue from the best point of the centroid attacks on the same defence, on the
            crops whose loss there is below this value.
        steps_multiplier: The attack takes this many times the requested number of steps.
        step_factor: Multiplies the usual limit on the step size. Unless it is 1, the attack runs only under budgets
            that are above that limit.
    """

    loss: Loss
    defences: tuple[Defence, ...]
    rule: StepRule = "fine"
    target_rank: int | None = None
    restart: bool = False
    starts_from_target_class: bool = False
    only_misclassified: bool = False
    resumes_below_loss: float | None = None
    steps_multiplier: int = 1
    step_factor: float = 1


MARGIN = Attack(loss=losses.margin, defences=("undefended",), rule="coarse")
_DEPTH_ALONE = Attack(loss=losses.depth_alone, defences=("depth_alone",), rule="coarse")
_SHIPPED_AND_DETECTOR: tuple[Defence, ...] = ("shipped", "detector")
# An example that passes a defence also fools the undefended network, so the first attack leaves few crops to `MARGIN`.
CLEAN_START_ATTACKS = (
    Attack(loss=losses.centroid, defences=_SHIPPED_AND_DETECTOR, target_rank=0),
    MARGIN,
    Attack(loss=losses.penalised, defences=("detector",), only_misclassified=True),
    *(
        Attack(loss=losses.centroid, defences=_SHIPPED_AND_DETECTOR, target_rank=rank, only_misclassified=True)
        for rank in (1, 2)
    ),
    Attack(loss=losses.penalised, defences=("shipped",), rule="auto", restart=True, only_misclassified=True),
    Attack(loss=losses.penalised, defences=("shipped",), rule="coarse", only_misclassified=True),
    Attack(loss=losses.centroid, defences=_SHIPPED_AND_DETECTOR, step_factor=4),
    replace(MARGIN, step_factor=4),
)
STRONGEST = (
    *CLEAN_START_ATTACKS,
    Attack(loss=losses.centroid, defences=_SHIPPED_AND_DETECTOR, starts_from_target_class=True),
    _DEPTH_ALONE,
    replace(_DEPTH_ALONE, starts_from_target_class=True, step_factor=4),
    Attack(loss=losses.centroid, defences=_SHIPPED_AND_DETECTOR, resumes_below_loss=1.0, steps_multiplier=2),
    Attack(
        loss=losses.centroid, defences=_SHIPPED_AND_DETECTOR, rule="finest", resumes_below_loss=0.3, steps_multiplier=3
    ),
    Attack(loss=losses.centroid, defences=_SHIPPED_AND_DETECTOR, step_factor=1 / 3, steps_multiplier=2),
)


def compute_step_scale(threat: Threat) -> float:
    """Return the budget above which steps stop growing. It gives a step the same Euclidean length in any patch."""
    return _STEP_SCALE / (threat.patch_side or 1)


def make_paper_attack(threat: Threat, *, adaptive: bool) -> Attack:
    """Return the paper's PGD attack, or its attack on the detector if `adaptive`.

    The paper's step size is 1 grey level for a patch, and otherwise 0.05 for budgets up to 2.5, its largest. For larger
    budgets, the step size keeps that ratio of 1 to 50.
    """
    step = 1.0 if threat.patch_side is not None else max(0.05, threat.budget / 50)
    if adaptive:
        return Attack(loss=losses.paper_adaptive, defences=("detector",), rule=step)
    return Attack(loss=losses.paper, defences=("undefended",), rule=step)


class Attacker:
    """Runs attacks on a judge's crops, and submits the adversarial examples to that judge.

    Args:
        network: The network that gives the gradients, from `make_gradient_copy`.
        judge: Holds the crops and the threat, and records the successes.
        corners: [N, 2], a fixed patch position for each crop. By default, the best positions are searched for.
        seed: Seeds the random restarts and the gradient-free search.
    """

    def __init__(self, network: Network, judge: Judge, *, corners: Tensor | None = None, seed: int = 0) -> None:
        self.judge = judge
        self._device = network.centroids.device
        self._images = to_tensors(judge.crops, self._device)
        self._surrogate = Surrogate(network, self._images, judge.threat.attacked_inputs)
        self._generator = torch.Generator().manual_seed(seed)
        all_rows = torch.arange(len(judge.crops))
        if corners is None and judge.threat.patch_side is not None:
            self._positions = torch.cat([self._find_best_positions(rows) for rows in all_rows.split(64)])
        else:
            corners = torch.zeros(len(all_rows), 2) if corners is None else corners
            self._positions = corners[:, None].repeat(1, 2, 1)
        self._example_corners = self._positions[:, 0].clone()
        # For each defence, the best point that a centroid attack has reached on each crop, and the loss there.
        self._nearest_misses: dict[Defence, tuple[Tensor, Tensor]] = defaultdict(
            lambda: (
                build_feasible_set(judge.threat, self._images, self._example_corners).clean,
                torch.full((len(judge.crops),), math.inf, device=self._device),
            )
        )

    def run(self, attacks: Sequence[Attack], *, steps: int) -> None:
        """Run the attacks in order, each for `steps` times its multiplier, on the crops that still need it."""
        threat = self.judge.threat
        for attack, defence in ((each, name) for each in attacks for name in each.defences):
            if attack.step_factor != 1 and (threat.norm != "linf" or threat.budget <= compute_step_scale(threat)):
                continue
            target_mask, remaining = self._select_targets(attack, defence), self.judge.needs_attack(defence)
            if attack.only_misclassified:
                remaining &= self.judge.succeeded[:, 0].any(0)
            if attack.resumes_below_loss:
                remaining &= (self._nearest_misses[defence][1] < attack.resumes_below_loss).cpu().numpy()
            if len(crops := np.flatnonzero(remaining & target_mask.any(1))):
                for part in torch.tensor(crops).split(_MAX_BATCH):
                    self._descend(attack, defence, part, target_mask, steps * attack.steps_multiplier)

    def search_without_gradients(self, queries: int) -> None:
        """Run the Square attack on the deployed model, starting from the gradient attacks' last examples."""
        judge, tested = self.judge, self.judge.models[-1]
        is_reachable = judge.compute_reachable_labels("shipped")[-1].any(1)
        if not len(crops := np.flatnonzero(judge.needs_attack("shipped") & is_reachable)):
            return
        clean, corners = judge.crops[crops], self._example_corners[crops]
        region, latest = (
            build_feasible_set(judge.threat, to_tensors(x), corners) for x in (clean, judge.examples[crops])
        )
        goal = Goal(torch.tensor(judge.target_mask[crops]), tested.thresholds)

        def query(points: Tensor, rows: Tensor) -> Tensor:
            examples = to_valid_examples(clean[rows.numpy()], judge.threat, points, corners[rows])
            outputs = tested.infer(examples.rgb, examples.normals)
            return losses.compute_output_loss({name: torch.tensor(x) for name, x in outputs.items()}, goal[rows])

        judge.submit(
            crops, run_square_search(query, region, latest.clean, queries=queries, generator=self._generator), corners
        )

    def _select_targets(self, attack: Attack, defence: Defence) -> np.ndarray:
        """Return bool [N, C], the labels that this attack aims for on each crop."""
        reachable, clean = self.judge.compute_reachable_labels(defence), self.judge.clean[-1]
        target_mask = np.asarray(reachable.any(0))
        if attack.target_rank is None:
            return target_mask
        priority = clean["logits"].argsort(1).argsort(1) / target_mask.shape[1] + 2 * target_mask
        if defence == "shipped":
            # The labels that the deployed model's depth guard allows rank first.
            priority += target_mask & clean["allowed"]
        return np.asarray(target_mask & ((-priority).argsort(1).argsort(1) == attack.target_rank))

    def _find_target_class_starts(self, crops: np.ndarray, target_mask: np.ndarray) -> np.ndarray:
        """Return, for each of `crops`, the index of another crop to start the attack from.

        That crop is classified as the target label that the depth head finds most likely. Among several such crops, it
        is the one nearest to its centroid.
        """
        clean = self.judge.clean[-1]
        labels, order = clean["logits"].argmax(1), clean["score"].argsort()
        priority = (target_mask[crops] + clean["depth_probs"][crops] / 2)[:, labels[order]]
        return order[priority.argmax(1)]

    def _build_region(self, crops: Tensor | np.ndarray, corners: Tensor) -> FeasibleSet:
        return build_feasible_set(self.judge.threat, [images[crops] for images in self._images], corners)

    def _make_goal(self, target_mask: np.ndarray, crops: Tensor, defence: Defence) -> Goal:
        """Return the goal for these crops, with those checks of a defence that the attack can influence."""
        thresholds = self.judge.models[-1].get_thresholds(defence)
        # The attack cannot influence a check whose proof covers the threat, so the loss leaves that check out. The
        # target labels already take its result into account.
        fixed = [check.name for check in get_checks(thresholds, Check) if check.covers(self.judge.threat.input_change)]
        return Goal(torch.tensor(target_mask)[crops].to(self._device), Thresholds(thresholds | dict.fromkeys(fixed)))

    def _descend(self, attack: Attack, defence: Defence, crops: Tensor, target_mask: np.ndarray, steps: int) -> None:
        """Run one attack on the crops with these indices, and submit its best points to the judge."""
        judge, corners = self.judge, self._positions[crops, int(attack.restart)]
        on_device = crops.to(self._device)
        region, goal = self._build_region(on_device, corners), self._make_goal(target_mask, crops, defence)

        def confirm(rows: Tensor, points: Tensor) -> Tensor:
            rows = rows.cpu()
            judge.submit(crops[rows].numpy(), points, corners[rows])
            return torch.tensor(~judge.needs_attack(defence)[crops[rows].numpy()], device=self._device)

        start = self._nearest_misses[defence][0][on_device] if attack.resumes_below_loss else region.clean
        if attack.starts_from_target_class:
            start_rows = self._find_target_class_starts(crops.numpy(), target_mask)
            start = region.project(self._build_region(start_rows, corners).clean)
        best, best_loss = descend(
            self._surrogate.make_objective(on_device, region, attack.loss, goal),
            region,
            steps=steps,
            rule=attack.rule,
            start=region.draw_random_point(self._generator) if attack.restart else start,
            confirm=confirm,
            max_step_scale=attack.step_factor * compute_step_scale(judge.threat),
        )
        if attack.loss is losses.centroid:
            nearest, min_loss = self._nearest_misses[defence]
            nearer = best_loss < min_loss[on_device]
            nearest[on_device[nearer]], min_loss[on_device[nearer]] = best[nearer], best_loss[nearer]
        self._example_corners[crops] = corners
        if len(left := torch.tensor(np.flatnonzero(judge.needs_attack(defence)[crops.numpy()]))):
            confirm(left, best[left.to(self._device)])

    def _find_best_positions(self, crops: Tensor) -> Tensor:
        """Return [n, 2, 2]: for each crop, the two grid positions where one step on a patch lowers the loss most."""
        threat, on_device = self.judge.threat, crops.to(self._device)
        goal = self._make_goal(self.judge.target_mask, crops, "undefended")
        regions = [self._build_region(on_device, x.expand(len(crops), 2)) for x in torch.tensor(PATCH_POSITIONS)]
        objective = self._surrogate.make_objective(on_device, regions[0], losses.margin, goal)
        rows = torch.arange(len(crops), device=self._device)
        gradient = objective(regions[0].clean, rows, gradient=True)[1]
        stepped = (r.project(r.clean - min(threat.budget, 32) * r.compute_direction(gradient)) for r in regions)
        found = torch.stack([objective(points, rows, gradient=False)[0] for points in stepped], dim=1)
        return torch.tensor(PATCH_POSITIONS)[found.argsort(dim=1, stable=True)[:, :2].cpu()]
