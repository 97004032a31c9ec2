"""Test the attack optimiser and the threat models on a linear model, whose optimum is known in closed form."""

import numpy as np
import pytest
import torch

from edge_rgbd.attacks.feasible_set import build_feasible_set
from edge_rgbd.attacks.judge import to_valid_examples
from edge_rgbd.attacks.loop import descend
from edge_rgbd.attacks.square import run_square_search
from edge_rgbd.data.prepared import Crops
from edge_rgbd.rejection.threats import Threat

COUNT = 5
CORNERS = torch.tensor([[0.0, 1.0]]).expand(COUNT, 2)


def linear(threat):
    """Return a region, weights [N, D] and their linear objective. Images are mid-grey, so clipping has no effect."""
    generator = torch.Generator().manual_seed(0)
    images = [torch.randint(100, 156, (COUNT, side, side, 3), generator=generator) for side in (8, 4)]
    region = build_feasible_set(threat, images, CORNERS)
    weights = torch.randn(region.clean.shape, generator=generator)

    def objective(points, rows, *, gradient=True):
        return ((points - region.clean[rows]) * weights[rows]).sum(1), weights[rows]

    return region, weights, objective


@pytest.mark.parametrize("rule", ["auto", "coarse", "fine", 2.0])
@pytest.mark.parametrize(
    ("threat", "optimum"),
    [
        (Threat(budget=8), lambda w: 8 * w.abs().sum(1)),
        (Threat(budget=3, inputs="normals"), lambda w: 3 * w.abs().sum(1)),
        (Threat(budget=20, norm="l2"), lambda w: 20 * w.norm(dim=1)),
        (Threat(budget=20, norm="l2", inputs="both"), lambda w: 20 * (w[:, :192].norm(dim=1) + w[:, 192:].norm(dim=1))),
        (Threat(budget=20, patch_side=0.5), lambda w: 20 * w.view(-1, 8, 8, 3)[:, 4:, :4].abs().sum((1, 2, 3))),
    ],
    ids=lambda value: str(value) if isinstance(value, Threat) else "",
)
def test_every_step_rule_reaches_the_closed_form_optimum(threat, optimum, rule):
    region, weights, objective = linear(threat)
    best = descend(objective, region, steps=15, rule=rule)[0]
    torch.testing.assert_close(objective(best, torch.arange(COUNT))[0], -optimum(weights), rtol=1e-3, atol=0)


def test_apgd_converges_where_a_fixed_step_size_oscillates():
    region, weights, _ = linear(Threat(budget=8))
    minimum = region.clean + weights.clamp(-3, 3)

    def quadratic(points, rows, *, gradient=True):
        return (points - minimum[rows]).square().sum(1), points - minimum[rows]

    auto, fixed = (
        quadratic(descend(quadratic, region, steps=100, rule=r)[0], torch.arange(COUNT))[0] for r in ("auto", 16.0)
    )
    assert (auto < fixed / 20).all()


def test_only_confirmed_successes_stop_early():
    region, weights, objective = linear(Threat(budget=8))
    seen = []

    def counting(points, rows, *, gradient):
        seen.append(rows.tolist())
        return objective(points, rows)

    best = descend(counting, region, steps=10, rule=1.0, confirm=lambda rows, _: rows % 2 == 0)[0]
    assert (seen[1], seen[2], seen[-1]) == ([0, 1, 2, 3, 4], [1, 3], [1, 3])
    torch.testing.assert_close(best - region.clean, -weights.sign() * torch.tensor([[1], [8], [1], [8], [1]]))


def test_plain_pgd_stops_early_only_where_the_gradient_is_zero():
    region, weights, objective = linear(Threat(budget=8))
    weights[0], weights[1], seen = 0, 1e-12, []

    def always_positive_loss(points, rows, *, gradient):
        seen.append(rows.tolist())
        change, slope = objective(points, rows)
        return 1e6 + change, slope

    descend(always_positive_loss, region, steps=5, rule=1.0)
    assert seen[-1] == [1, 2, 3, 4]


def test_the_square_attack_lowers_the_loss_and_stays_within_the_budget():
    region, weights, _ = linear(Threat(budget=8, patch_side=0.5))

    def query(points, rows):
        return 1e4 + ((points - region.clean[rows]) * weights[rows]).sum(1)

    best = run_square_search(query, region, region.clean, queries=400, generator=torch.Generator().manual_seed(0))
    assert torch.equal(best, region.project(best))
    optimum = 8 * weights.view(-1, 8, 8, 3)[:, 4:, :4].abs().sum((1, 2, 3))
    assert (1e4 - query(best, torch.arange(COUNT)) > 0.8 * optimum).all()


@pytest.mark.parametrize("seed", range(20))
def test_delivered_examples_are_always_within_the_threat(seed):
    rng = np.random.default_rng(seed)
    threat = Threat(
        budget=rng.choice([0, 0.4, 1, 2.5, 30, 255]),
        norm=rng.choice(["linf", "l2"]),
        inputs=rng.choice(["color", "normals", "both"]),
        patch_side=rng.choice([None, 0.5]),
    )
    crops = Crops(*(rng.integers(0, 256, (COUNT, side, side, 3), np.uint8) for side in (8, 4)), np.zeros(COUNT, int))
    unconstrained = torch.tensor(
        rng.normal(128, 300, (COUNT, sum((192, 48)[index] for index in threat.attacked_inputs)))
    ).float()
    unconstrained[0, :9], unconstrained[1, :9] = torch.nan, torch.inf
    shown = to_valid_examples(crops, threat, unconstrained, CORNERS)
    for index, (after, before) in enumerate(((shown.rgb, crops.rgb), (shown.normals, crops.normals))):
        change, half = after.astype(float) - before, len(before[0]) // 2
        assert after.dtype == np.uint8
        size = np.linalg.norm(change.reshape(COUNT, -1), {"linf": np.inf, "l2": 2}[threat.norm], axis=1)
        assert size.max() <= threat.budget * (index in threat.attacked_inputs)
        assert size.min() >= 0.7 * int(threat.budget) * (index in threat.attacked_inputs and threat.budget == 30)
        if threat.patch_side:
            assert not change[:, :half].any()
            assert not change[:, :, half:].any()


def test_rounding_does_not_erase_a_small_l2_perturbation():
    region, weights, _ = linear(Threat(budget=3, norm="l2"))
    change = region.project_and_round(region.clean + 3 * region.compute_direction(weights)) - region.clean
    assert (change.norm(dim=1) > 2.6).all()


@pytest.mark.parametrize(
    ("stronger", "weaker"),
    [
        (Threat(budget=8), Threat(budget=4)),
        (Threat(budget=8, inputs="both"), Threat(budget=8, inputs="normals")),
        (Threat(budget=255), Threat(budget=512, norm="l2")),
        (Threat(budget=20), Threat(budget=20, patch_side=0.5)),
        (Threat(budget=8), Threat(budget=8, targeted=True)),
        (Threat(budget=255, patch_side=0.5, blanks_depth=True), Threat(budget=20, patch_side=0.25)),
    ],
    ids=str,
)
def test_a_stronger_threat_covers_a_weaker_one_but_not_the_reverse(stronger, weaker):
    assert stronger.covers(weaker)
    assert not weaker.covers(stronger)
