"""Test `evaluate`: its report, its release gate, resuming, and the self-checks on its attacks."""

import hashlib
import json
import shutil

import cv2
import numpy as np
import pytest
import torch
from support import make_tiny_preset

from edge_rgbd.attacks.raw_crops import change_raw_crop
from edge_rgbd.evaluation.attack_runner import AttackRunner
from edge_rgbd.evaluation.curves import ALL_INPUTS, CURVES, NO_BUDGET, SANITY_CHECK_THREATS
from edge_rgbd.evaluation.evaluate import evaluate
from edge_rgbd.evaluation.self_checks import run_self_checks
from edge_rgbd.rejection.threats import Threat
from edge_rgbd.results.self_checks import SelfCheck
from edge_rgbd.results.shares import Share
from edge_rgbd.training.train import train
from edge_rgbd.vision.crops import Preprocessing, RawCrop

pytestmark = pytest.mark.slow

QUICK_OPTIONS = {"threats": ["color-targeted"], "crops": 6, "steps": 1}


@pytest.fixture(scope="module")
def evaluated(run, exported, tmp_path_factory):
    """An evaluation with the default steps, of the two curves that hold the self-checks' threats."""
    out = tmp_path_factory.mktemp("evaluation")
    return out, evaluate(run, out, model=exported("cpu", "int8"), threats=["color", "both"], crops=18)


def assert_within_proven_bounds(result):
    for point in result.points:
        assert (point.ceiling is not None) == point.threat.leaves_depth
        assert point.ceiling is None or point.wrong_accepted["shipped"].count <= point.ceiling.count


def test_every_threat_is_evaluated_by_default_and_the_report_names_its_file(run, exported, tmp_path):
    out, result = tmp_path, evaluate(run, tmp_path, model=exported("cpu", "int8"), crops=12, steps=2)
    assert len(result.curves) == len(CURVES)
    assert_within_proven_bounds(result)
    digest = hashlib.sha256(exported("cpu", "int8").read_bytes()).hexdigest()
    assert json.loads((out / "evaluation.json").read_text())["model_sha256"] == digest
    page = (out / "evaluation.html").read_text()
    assert digest in page
    assert "synthetic" in page
    assert page.count("src=") == page.count('src="data:') > len(CURVES)
    assert cv2.imread(str(out / "patch.png")).shape == (1024, 1024, 3)
    assert result.model.thresholds != result.original.thresholds


def test_the_self_checks_pass_and_success_rates_stay_within_their_proven_bounds(evaluated):
    result = evaluated[1]
    assert result.failed_self_checks == []
    assert_within_proven_bounds(result)
    points = {point.threat: point for point in result.points}
    exposed = result.worst_on_color.total - result.model.clean.color_safe.count
    assert 18 < 0.9 * exposed <= result.worst_on_color.count <= exposed
    assert points[ALL_INPUTS].wrong_accepted["shipped"].value == 1
    assert result.trades[0].color_safe.value < result.trades[-1].color_safe.value


def test_the_release_gate_reuses_cached_attack_results(evaluated, run, exported, cli, monkeypatch):
    out, result = evaluated
    monkeypatch.setattr(AttackRunner, "_attack", lambda *_: pytest.fail("it attacked again"))
    arguments = "evaluate", run, "--model", exported("cpu", "int8"), "--out", out, "--crops", 18, "--json"
    arguments += "--threat", "color", "--threat", "both"
    passed = cli(*arguments, "--max-wrong-accepted", result.worst_on_color.value)
    assert (passed.code, passed.json["verdict"]) == (0, result.verdict)
    failed = cli(*arguments, "--max-wrong-accepted", result.worst_on_color.value - 0.01)
    assert failed.code == 1
    assert "colour attacks get a wrong label accepted" in failed.error
    assert "--overwrite" in cli("evaluate", run, "--model", exported(), "--out", out).error


def test_an_interrupted_evaluation_keeps_what_it_finished(run, tmp_path, monkeypatch):
    attack, calls = AttackRunner._attack, []

    def attack_until_interrupt(self, threat, *arguments):
        calls.append(threat)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return attack(self, threat, *arguments)

    monkeypatch.setattr(AttackRunner, "_attack", attack_until_interrupt)
    with pytest.raises(KeyboardInterrupt):
        evaluate(run, tmp_path, **QUICK_OPTIONS)
    result = evaluate(run, tmp_path, **QUICK_OPTIONS)
    assert len(calls) == len(set(calls)) + 1
    assert any("Only the PyTorch original" in line for line in result.verdict)


def test_a_broken_attack_cannot_pass_the_gate(run, tmp_path, monkeypatch, cli):
    monkeypatch.setattr(
        "edge_rgbd.attacks.feasible_set.FeasibleSet.compute_direction", lambda _, gradient: torch.zeros_like(gradient)
    )
    options = "--threat", "color-targeted", "--crops", 6, "--steps", 1, "--max-wrong-accepted", 1
    command = cli("evaluate", run, "--out", tmp_path, *options)
    assert command.code == 1
    assert "unlimited budget" in command.error


@pytest.mark.parametrize(
    ("threat", "key", "name"),
    [
        (NO_BUDGET, "won", "budget of zero"),
        (ALL_INPUTS, "won", "unlimited budget"),
        (ALL_INPUTS, "won_from_the_crop_itself", "unlimited budget"),
        (Threat(budget=1), "won", "larger budget"),
        (SANITY_CHECK_THREATS[1], "won_with_gradients", "Twice the steps"),
        (SANITY_CHECK_THREATS[1], "won", "without gradients"),
        (Threat(budget=255), "won", "colour-safe"),
    ],
)
def test_each_self_check_can_fail(threat, key, name):
    no_successes, keys = np.zeros((1, 4, 20), bool), ("won", "won_at_first", "won_with_gradients")
    results = {
        t: dict.fromkeys(keys, no_successes) for t in (NO_BUDGET, *SANITY_CHECK_THREATS, *CURVES["color"].threats)
    }
    results[ALL_INPUTS] = {"won": ~no_successes, "won_from_the_crop_itself": ~no_successes}

    def get_failed_names():
        return [
            c.name
            for c in run_self_checks(results, [CURVES["color"]], no_successes[0], np.ones(20, bool))
            if not c.passed
        ]

    assert get_failed_names() == []
    results[threat][key] = ~results[threat][key]
    assert any(name in failure for failure in get_failed_names())


def test_a_failed_self_check_gives_the_measurement_the_limit_and_the_remedy():
    check = SelfCheck("Twice the steps change little", crops=2, limit=1, passed=False, tested=True)
    assert check.format_failure(steps=20) == (
        "Doubling the attack steps broke 2 more crops, and the limit is 1. Run again with `--steps 40`."
    )


def test_unknown_objects_are_attacked_and_class_names_are_escaped(small, tmp_path):
    manifest = small / "manifest.csv"
    manifest.write_text(manifest.read_text().replace(",ball,", ",<script>$x$[/b],"))
    train(small, tmp_path / "run", preset=make_tiny_preset(), epochs=10, weights="none", hold_out=["cone"])
    result = evaluate(tmp_path / "run", tmp_path / "out", **QUICK_OPTIONS | {"steps": 2})
    assert result.original.unknown_accepted["undefended"].count == 6
    assert result.unknown[2].wrong_accepted["shipped"].count >= result.original.unknown_accepted["shipped"].count
    page = (tmp_path / "out" / "evaluation.html").read_text()
    assert "&lt;script&gt;$x$[/b]" in page
    assert "<script" not in page


def test_bad_input_is_refused_before_any_attack(run, exported, data, tmp_path, cli):
    other = shutil.copytree(run, tmp_path / "run")
    cli("calibrate", other, "--false-reject", 0.3)
    assert "export it again" in cli("evaluate", other, "--model", exported(), "--out", tmp_path / "a").error
    assert "the threats are color," in cli("evaluate", run, "--threat", "colr", "--out", tmp_path / "a").error
    assert "nothing unknown" in cli("evaluate", run, "--unknown", data, "--out", tmp_path / "a").error
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize(("fit", "rows", "columns"), [("stretch", (15, 35), (0, 40)), ("pad", (10, 40), (0, 40))])
def test_depth_is_blanked_exactly_under_the_patch(fit, rows, columns):
    threat, crop = Threat(budget=255, patch_side=0.5, blanks_depth=True), RawCrop(None, np.ones((40, 80)), None)
    blanked = change_raw_crop(threat, crop, (0, 0.75), Preprocessing(color_px=8, normals_px=8, fit=fit)).depth_mm
    expected = np.ones((40, 80))
    expected[slice(*rows), slice(*columns)] = 0
    np.testing.assert_array_equal(blanked, expected)


def test_the_confidence_interval_matches_scipys_wilson_interval():
    from scipy.stats import binomtest

    for count in (0, 7, 64):
        share, expected = Share.from_flags(np.arange(64) < count), binomtest(count, 64).proportion_ci(method="wilson")
        assert (share.low, share.high) == pytest.approx(tuple(expected), abs=1e-4)
