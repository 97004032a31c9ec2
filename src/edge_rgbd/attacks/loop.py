"""Projected gradient descent (PGD) and its variants. Every gradient attack uses this one loop.

A point is one crop's perturbed images, flattened to D numbers in grey levels from 0 to 255.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Literal, Protocol

import torch
from torch import Tensor

from edge_rgbd.attacks.feasible_set import FeasibleSet
from edge_rgbd.torch_support.threads import use_free_cores

# Step sizes grow with an L-infinity budget only up to this many grey levels. Larger steps would only flip pixels
# between black and white.
_MAX_STEP_SCALE = 24.0
# The weight of the previous update in Auto-PGD (APGD, Croce and Hein 2020).
_APGD_MOMENTUM = 0.25
# APGD halves the step size unless more than this share of the steps since its last checkpoint lowered the loss.
_APGD_IMPROVING_SHARE = 0.75
# The decay per step of the running sum of normalised gradients.
_GRADIENT_DECAY = 0.6

# How the step size is chosen. `auto` is APGD's rule. `coarse`, `fine` and `finest` follow a running mean of the
# gradient with a cosine-annealed step size, which gets further in few steps. Large steps suit a margin loss, and small
# ones converge on a centroid. A float means plain PGD with that step size, in grey levels.
StepRule = Literal["auto", "coarse", "fine", "finest"] | float
# The first step size of each rule, as a multiple of the budget.
_FIRST_STEP_SIZE = {"auto": 2.0, "coarse": 1.5, "fine": 0.5, "finest": 0.25}
# Takes some rows and their best points so far, and returns a bool mask of those that need no more steps.
Confirm = Callable[[Tensor, Tensor], Tensor]


class Objective(Protocol):
    """The function that an attack minimises, with one loss for each crop."""

    def __call__(self, points: Tensor, rows: Tensor, *, gradient: bool) -> tuple[Tensor, Tensor]:
        """Return the losses [n] at `points`, and their gradients [n, D], which may be zeros unless `gradient`.

        `rows` are the indices of the crops that the points belong to.
        """


@dataclass
class _State:
    """The optimiser's state, with one row for each crop that is still being attacked."""

    rows: Tensor
    point: Tensor
    previous: Tensor
    gradient: Tensor
    best: Tensor
    best_gradient: Tensor
    best_loss: Tensor
    last_loss: Tensor
    step_size: Tensor
    improvements: Tensor
    best_loss_at_checkpoint: Tensor

    def __getitem__(self, kept: Tensor) -> "_State":
        return _State(*(getattr(self, field.name)[kept] for field in fields(self)))


def descend(
    objective: Objective,
    region: FeasibleSet,
    *,
    steps: int,
    rule: StepRule,
    start: Tensor | None = None,
    confirm: Confirm | None = None,
    max_step_scale: float = _MAX_STEP_SCALE,
) -> tuple[Tensor, Tensor]:
    """Minimise each crop's loss within the region.

    Args:
        objective: Gives the losses and gradients. A loss below zero suggests that the attack has succeeded.
        region: The points that the threat permits.
        steps: The number of gradient steps.
        rule: How the step size is chosen.
        start: [N, D], the starting points. The default is the clean images.
        confirm: Is called at some steps with the crops whose loss is below zero. Those that it confirms stop early.
        max_step_scale: Step sizes grow with an L-infinity budget only up to this many grey levels.

    Returns:
        The best point of each crop, [N, D], and its loss, [N].
    """
    point = region.clean if start is None else start
    result, count, threat = point.clone(), len(point), region.threat
    scale = min(threat.budget, max_step_scale) if threat.norm == "linf" else threat.budget
    first_step_size = rule if isinstance(rule, float) else scale * _FIRST_STEP_SIZE[rule]
    anneals = isinstance(rule, str) and rule != "auto"

    zeros, infinite = torch.zeros_like(point), point.new_full((count,), math.inf, dtype=torch.float32)
    step_size, improvements = torch.full_like(infinite, first_step_size), torch.zeros_like(infinite)
    rows = torch.arange(count, device=point.device)
    state = _State(rows, point, point, zeros, point, zeros, infinite, infinite, step_size, improvements, infinite)
    best_loss, checkpoints = infinite.clone(), _compute_apgd_checkpoints(steps) if rule == "auto" else {}

    for step in range(steps + 1):
        use_free_cores()
        losses, gradient = objective(state.point, state.rows, gradient=step < steps)
        if anneals:
            gradient = torch.nn.functional.normalize(gradient, eps=1e-30).add_(state.gradient, alpha=_GRADIENT_DECAY)
        better = losses < state.best_loss
        state.gradient, state.best_loss = gradient, losses.where(better, state.best_loss)
        state.best = state.point.where(better[:, None], state.best)
        if rule == "auto":
            state.best_gradient = gradient.where(better[:, None], state.best_gradient)
            state.improvements, state.last_loss = state.improvements + (losses < state.last_loss), losses
        if step == steps:
            break
        # Crops are checked at steps 1, 3, 6, 10 and so on, so that easy ones stop early and hard ones cost few checks.
        if step and math.sqrt(8 * step + 1).is_integer():
            # Plain PGD can never leave a point whose gradient is zero. A small gradient is no reason to stop, because
            # many successful attacks begin where the loss is almost flat.
            done = ~gradient.any(1) if isinstance(rule, float) else torch.zeros_like(better)
            if confirm and (claimed := state.best_loss < 0).any():
                done |= claimed.masked_scatter(claimed, confirm(state.rows[claimed], state.best[claimed]))
            if done.any():
                result[state.rows[done]], best_loss[state.rows[done]] = state.best[done], state.best_loss[done]
                state, region = state[~done], region[~done]
                if not len(state.rows):
                    break

        if step in checkpoints:
            _halve_stalled_steps(state, checkpoints[step])
        step_size = state.step_size * (0.52 + math.cos(math.pi * step / steps) / 2) if anneals else state.step_size
        moved = region.project(
            torch.addcmul(state.point, step_size[:, None], region.compute_direction(state.gradient), value=-1)
        )
        if rule == "auto" and step:
            moved = region.project(torch.lerp(moved, 2 * state.point - state.previous, _APGD_MOMENTUM))
        state.previous, state.point = state.point, moved
    result[state.rows], best_loss[state.rows] = state.best, state.best_loss
    return result, best_loss


def _compute_apgd_checkpoints(steps: int) -> dict[int, int]:
    """Return the steps at which APGD checks its progress, each with the number of steps since the previous check."""
    checkpoints, step, share = {}, 0, 0.22
    while step < steps:
        gap = max(int(share * steps), 1)
        step, share = step + gap, max(share - 0.03, 0.06)
        checkpoints[step] = gap
    return checkpoints


def _halve_stalled_steps(state: _State, gap: int) -> None:
    """Halve the step size of each crop whose loss oscillates or has stalled, and resume from its best point."""
    stuck = (state.improvements <= _APGD_IMPROVING_SHARE * gap) | (state.best_loss >= state.best_loss_at_checkpoint)
    state.step_size = state.step_size.where(~stuck, state.step_size / 2)
    state.point = state.best.where(stuck[:, None], state.point)
    state.gradient = state.best_gradient.where(stuck[:, None], state.gradient)
    # A crop whose step size was just halved does not count as stalled at the next checkpoint.
    state.best_loss_at_checkpoint = state.best_loss.masked_fill(stuck, math.inf)
    state.improvements = torch.zeros_like(state.improvements)
