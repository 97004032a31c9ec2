"""Test the attacks on a small trained network."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from edge_rgbd import load_run
from edge_rgbd.attacks import losses, universal
from edge_rgbd.attacks.defences import DEFENCES, ModelUnderTest
from edge_rgbd.attacks.feasible_set import build_feasible_set
from edge_rgbd.attacks.judge import Judge
from edge_rgbd.attacks.loop import descend
from edge_rgbd.attacks.suite import MARGIN, STRONGEST, Attack, Attacker, make_paper_attack
from edge_rgbd.attacks.surrogate import Surrogate, make_gradient_copy
from edge_rgbd.models.network import to_float_nchw
from edge_rgbd.rejection.threats import Threat


@pytest.fixture(scope="module")
def network(run):
    return load_run(run)


def run_attacks(network, crops, threat, attacks=STRONGEST, steps=20, infer=None):
    """Run the attacks. Return the attacker and, for each defence, a bool array that marks the fooled crops."""
    tested = ModelUnderTest(
        infer or network.copy_for_inference().run, network.thresholds, network.thresholds["score"], 0.6
    )
    judge = Judge([tested], crops, threat, class_count=6)
    attacker = Attacker(make_gradient_copy(network), judge)
    attacker.run(attacks, steps=steps)
    return attacker, dict(zip(DEFENCES, judge.succeeded[0], strict=True))


def test_the_papers_losses_match_its_equations(network, crops):
    out = network(*(to_float_nchw(torch.tensor(x)) for x in (crops.rgb, crops.normals)))
    goal = losses.Goal(torch.arange(6) != torch.tensor(crops.labels)[:, None], network.thresholds)
    scores, rows = out.logits.detach().double().softmax(1).numpy(), np.arange(len(crops))
    rejection = 1 / (1 + np.exp(-30 * (out.score.detach().double().numpy() - network.thresholds["score"])))
    for loss, s in ((losses.paper, scores), (losses.paper_adaptive, (1 - rejection)[:, None] * scores)):
        expected = s[rows, crops.labels] - [np.delete(row, y).max() for row, y in zip(s, crops.labels, strict=True)]
        np.testing.assert_allclose(loss(network, out, goal).detach(), expected, atol=1e-5)


def test_the_fast_copy_gives_the_same_gradient_as_the_network(network, crops):
    images, threat = [torch.tensor(x[:21]) for x in (crops.rgb, crops.normals)], Threat(budget=8)
    goal = losses.Goal(torch.arange(6) != torch.tensor(crops.labels[:21])[:, None], network.thresholds)
    region, rows = build_feasible_set(threat, images, torch.zeros(21, 2)), torch.arange(21)
    objective = Surrogate(make_gradient_copy(network, exact=True), images, [0]).make_objective(
        rows, region, losses.penalised, goal
    )
    rgb = images[0].float().requires_grad_()
    expected = losses.penalised(network, network(to_float_nchw(rgb), to_float_nchw(images[1])), goal)
    values, gradient = objective(region.clean[3:], rows[3:], gradient=True)
    torch.testing.assert_close(values, expected[3:], atol=1e-3, rtol=1e-3)
    exact = torch.autograd.grad(expected.sum(), rgb)[0].flatten(1)[3:]
    assert torch.cosine_similarity(gradient, exact).min() > 0.99


def test_colour_attacks_approach_the_proven_upper_bound_and_never_exceed_it(network, crops):
    attacker, succeeded = run_attacks(network, crops, Threat(budget=255))
    clean = attacker.judge.clean[0]
    exposed = (clean["allowed"] & (np.arange(6) != crops.labels[:, None])).any(1)
    assert 0 < exposed.sum() < len(crops)
    assert (succeeded["detector"] & ~exposed).any()
    assert not (succeeded["shipped"] & ~exposed).any()
    assert succeeded["shipped"].sum() >= 0.9 * exposed.sum()


def test_starting_from_the_target_class_finds_most_successes_of_swapping_colour_images(network, crops):
    swapped = np.zeros(len(crops), bool)
    for other in crops.rgb[:12]:
        outputs = network.run(np.broadcast_to(other, crops.rgb.shape), crops.normals)
        swapped |= ~outputs["reject"] & (outputs["logits"].argmax(1) != crops.labels)
    _, succeeded = run_attacks(
        network, crops, Threat(budget=255), [a for a in STRONGEST if a.starts_from_target_class], steps=1
    )
    assert succeeded["shipped"][swapped].mean() >= 0.8


def test_every_success_is_a_reproducible_8_bit_example(network, crops):
    attacker, succeeded = run_attacks(network, crops, Threat(budget=12, inputs="both"))
    examples = attacker.judge.examples
    out = network.run(examples.rgb, examples.normals)
    assert 10 < succeeded["shipped"].sum() < len(crops)
    np.testing.assert_array_equal(~out["reject"] & (out["logits"].argmax(1) != crops.labels), succeeded["shipped"])
    assert np.abs(examples.normals.astype(int) - crops.normals).max() == 12


def test_our_attacks_fool_the_detector_more_often_than_the_papers_attack(network, crops):
    threat = Threat(budget=16, inputs="both")
    papers = run_attacks(network, crops, threat, [make_paper_attack(threat, adaptive=True)], 100)[1]
    assert run_attacks(network, crops, threat)[1]["detector"].sum() > papers["detector"].sum()


def test_the_attack_on_the_detector_ignores_the_checks_that_the_detector_lacks(network, crops):
    seen = {}

    def recorded(network, outputs, goal):
        seen[defence] = {check.name for check, _ in goal.other_checks}
        return losses.centroid(network, outputs, goal)

    for defence in ("detector", "shipped"):
        run_attacks(
            network, crops[:8], Threat(budget=8, inputs="both"), [Attack(loss=recorded, defences=(defence,))], 1
        )
    assert seen == {"detector": set(), "shipped": {"guard"}}


def test_a_targeted_attack_succeeds_only_with_its_target_label(network, crops):
    attacker, succeeded = run_attacks(network, crops[:24], Threat(budget=255, inputs="both", targeted=True))
    judge = attacker.judge
    assert succeeded["shipped"].mean() > 0.8
    assert (judge.target_mask.sum(1) == 1).all()
    np.testing.assert_array_equal(
        judge.answers[2][succeeded["shipped"]], judge.target_mask.argmax(1)[succeeded["shipped"]]
    )


def test_success_is_decided_by_the_model_under_test_not_the_gradient_network(network, crops):
    def always_rejects(rgb, normals):
        return network.run(rgb, normals) | {"reject": np.ones(len(rgb), bool)}

    succeeded = run_attacks(network, crops[:8], Threat(budget=255, inputs="both"), infer=always_rejects)[1]
    assert succeeded["undefended"].all()
    assert not succeeded["shipped"].any()


def test_the_gradient_free_attack_finds_successes_by_itself(network, crops):
    attacker, succeeded = run_attacks(network, crops[:32], Threat(budget=40, inputs="both"), attacks=[])
    before = succeeded["shipped"].sum()
    attacker.search_without_gradients(150)
    assert succeeded["shipped"].sum() > before + 2


def test_searching_for_the_patch_position_succeeds_more_often_than_a_fixed_corner(network, crops):
    threat = Threat(budget=255, patch_side=0.25)
    attacker, searched = run_attacks(network, crops, threat, [MARGIN])
    judge = Judge(attacker.judge.models, crops, threat, class_count=6)
    Attacker(make_gradient_copy(network), judge, corners=torch.zeros(len(crops), 2)).run([MARGIN], steps=20)
    assert searched["undefended"].sum() > judge.succeeded[0, 0].sum()


def test_our_apgd_is_as_strong_as_the_adversarial_robustness_toolboxs(network, crops):
    from art.attacks.evasion import AutoProjectedGradientDescent
    from art.estimators.classification import PyTorchClassifier

    class OnNormals(torch.nn.Module):
        def forward(self, normals):
            return network.rcfusion.depth(normals).logits

    normals, labels = to_float_nchw(torch.tensor(crops.normals)), torch.tensor(crops.labels)
    classifier = PyTorchClassifier(
        OnNormals(), torch.nn.CrossEntropyLoss(), tuple(normals.shape[1:]), 6, clip_values=(0, 1)
    )
    art = AutoProjectedGradientDescent(
        classifier, eps=4 / 255, eps_step=8 / 255, max_iter=20, nb_random_init=1, verbose=False
    )
    theirs = torch.tensor(art.generate(normals.numpy(), crops.labels))

    images = [torch.tensor(crops.rgb), torch.tensor(crops.normals)]
    region = build_feasible_set(Threat(budget=4, inputs="normals"), images, torch.zeros(len(crops), 2))
    goal = losses.Goal(torch.arange(6) != labels[:, None], network.thresholds)

    def depth_head_loss(_, outputs, goal):
        return losses.margin(network, SimpleNamespace(logits=outputs.depth_probs.log()), goal)

    objective = Surrogate(make_gradient_copy(network), images, [1]).make_objective(
        torch.arange(len(crops)), region, depth_head_loss, goal
    )
    ours = to_float_nchw(
        region.unflatten_images(region.project_and_round(descend(objective, region, steps=20, rule="auto")[0]))[0]
    )
    accuracies = [(OnNormals()(x).argmax(1) == labels).float().mean() for x in (normals, theirs, ours)]
    assert 0.05 < accuracies[1] < accuracies[0] - 0.05
    assert accuracies[2] <= accuracies[1] + 0.02


def test_a_universal_patch_works_on_crops_that_it_never_saw(network, crops):
    def gain(source, target):
        others, fooled = crops[crops.labels == source], []
        patch = universal.fit_patch(make_gradient_copy(network), others[::2], target, steps=60)
        for sticker in (np.full_like(patch, 128), patch):
            rgb = universal.paste(*(torch.tensor(x).float() for x in (sticker, others.rgb[1::2])), torch.Generator())
            fooled.append((network.run(rgb.byte().numpy(), others.normals[1::2])["logits"].argmax(1) == target).mean())
        return fooled[1] - fooled[0]

    # A network this small may detect only one of the two colours. A patch cannot remove a colour, so only one direction
    # has to work.
    red, blue = (network.classes.index(name) for name in ("red_can", "blue_can"))
    assert max(gain(red, blue), gain(blue, red)) > 0.3


def test_the_attack_with_small_steps_runs_only_under_large_budgets(network, crops):
    def compute_max_change(budget):
        attacker, _ = run_attacks(network, crops[:8], Threat(budget=budget), STRONGEST[-1:], steps=1)
        return np.abs(attacker.judge.examples.rgb.astype(int) - crops.rgb[:8]).max()

    # Its two steps are at most 4 grey levels each. Those of the other attacks would be three times as large.
    assert compute_max_change(6) == 0 < compute_max_change(255) <= 8
