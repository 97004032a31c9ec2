"""Test that an evaluation's verdict and HTML page state only what was measured."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from edge_rgbd.data.prepared import Crops
from edge_rgbd.evaluation.evaluate import evaluate
from edge_rgbd.evaluation.findings import compute_tradeoff_curve
from edge_rgbd.evaluation.page import build_overview
from edge_rgbd.evaluation.verdict import build_verdict, format_headline
from edge_rgbd.model_format.contract import CalibrationPolicy
from edge_rgbd.rejection.fitting import Scores
from edge_rgbd.results.self_checks import PROOF_CHECKS, SelfCheck
from edge_rgbd.results.shares import Share
from edge_rgbd.training.calibrate import calibrate


@pytest.fixture(scope="module")
def evaluated(run, data, tmp_path_factory):
    """An evaluation on the red cans alone, of which only 8 are judged."""
    directory = tmp_path_factory.mktemp("verdict")
    header, *rows = (data / "manifest.csv").read_text().splitlines()
    rows = [row.replace("scene_", f"{data}/scene_", 2) for row in rows if ",red_can," in row]
    (directory / "m.csv").write_text("\n".join([header, *rows]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("edge_rgbd.evaluation.setup._MAX_CLEAN_CROPS", 8)
        copy = shutil.copytree(run, directory / "run")
        result = evaluate(copy, directory / "out", data=directory / "m.csv", threats=["both"], crops=4, steps=1)
    return replace(result, self_checks=[]), (directory / "out" / "evaluation.html").read_text()


def make_share(count, total=100):
    return Share.from_flags(np.arange(total) < count)


def replace_rates(result, *, safe, certified=50, rejected=10, fooled=0):
    clean = result.original.clean
    clean = replace(
        clean,
        correct=clean.correct | {"shipped": make_share(100 - rejected)},
        wrong_accepted=clean.wrong_accepted | {"shipped": make_share(0)},
        rejected=clean.rejected | {"shipped": make_share(rejected)},
        color_safe=make_share(safe),
        certified=make_share(certified),
    )
    return replace(result, original=replace(result.original, clean=clean), worst_on_color=make_share(fooled))


def test_the_page_says_which_crops_and_classes_were_judged(evaluated):
    result, page = evaluated
    assert "8 of the 16 test crops" in page
    assert any(line.startswith("No figure covers ball") for line in result.verdict)
    assert page[page.index("<h2>Classes") :].count("not measured") == 5
    assert result.universal_patch.wrong_accepted["shipped"].total == 8


@pytest.mark.parametrize(
    ("figures", "headline"),
    [
        ({"safe": 100}, "On these 100 crops, no change to colour"),
        ({"safe": 96, "fooled": 4}, "On 96 of these 100 crops, no change to colour"),
        ({"safe": 100, "certified": 0, "rejected": 100}, "it rejects all 100 clean crops"),
        ({"safe": 0, "certified": 0}, "it certifies none of the 100"),
        ({"safe": 50, "fooled": 0}, "no proof covers the others"),
        ({"safe": 50, "fooled": 30}, "A change to colour can fool this model"),
    ],
)
def test_the_first_sentence_matches_the_figures(evaluated, figures, headline):
    assert headline in build_verdict(replace_rates(evaluated[0], **figures))[0]


@pytest.mark.parametrize(("fooled", "ceiling", "expected"), [(0, 0, False), (3, 3, False), (3, 2, True)])
def test_depth_is_called_undefended_only_above_what_colour_could_do(evaluated, fooled, ceiling, expected):
    (curve,) = evaluated[0].curves
    points = [replace(point, wrong_accepted={"shipped": make_share(fooled, 4)}) for point in curve.points]
    result = replace(evaluated[0], curves=[replace(curve, points=points)], color_ceiling=make_share(ceiling, 4))
    assert any("Depth is not defended" in line for line in build_verdict(result)) == expected


def get_attack_lines(result):
    return [(x.value, x.basis) for x in build_overview(result).lines if x.group.startswith("Under attack")]


def test_the_first_screen_tells_a_proof_from_a_measurement_and_from_an_attack_that_was_not_run(evaluated):
    result = replace_rates(evaluated[0], safe=70, fooled=20)
    assert get_attack_lines(result)[:3] == [("20.0%", "measured"), ("30.0%", "proven"), ("not measured", None)]
    not_tested = " ".join(build_overview(result).not_tested)
    assert all(words in not_tested for words in ("sticker, color-targeted", "Unknown objects", "Only the PyTorch"))


def test_weak_attacks_put_the_measured_figures_in_doubt_but_not_the_proof(evaluated):
    failed = SelfCheck("Twice the steps change little", 3, 1, passed=False, tested=True)
    result = replace(replace_rates(evaluated[0], safe=100), self_checks=[failed])
    assert get_attack_lines(result)[:2] == [("0.0%", "measured, may be too low"), ("0.0%", "proven")]
    assert build_overview(result).tone == "bad"


@pytest.mark.parametrize("name", PROOF_CHECKS)
def test_nothing_is_called_proven_after_an_attack_beat_a_proof(evaluated, name):
    assert f"<th>{name}</th>" in evaluated[1]
    result = replace(
        replace_rates(evaluated[0], safe=100), self_checks=[SelfCheck(name, 1, 0, passed=False, tested=True)]
    )
    assert "proven" not in [basis for _, basis in get_attack_lines(result)]
    assert format_headline(result).startswith("Do not rely")
    assert "no colour attack can exceed" not in " ".join(build_verdict(result))


def test_the_page_does_not_describe_a_depth_guard_that_the_model_lacks(run, small, tmp_path):
    calibrate(directory := shutil.copytree(run, tmp_path / "run"), data=small, detector="centroid")
    evaluate(directory, tmp_path / "out", threats=["color-l2"], crops=2, steps=1)
    page = (tmp_path / "out" / "evaluation.html").read_text()
    assert "What the depth guard does not promise" not in page
    assert "nothing to check" in page
    assert "none of its labels is certified" in page
    assert "<td>proven</td>" not in page


def test_the_trade_curve_counts_crops_without_depth_as_rejected():
    ones, labels = np.ones(4), np.zeros(4, int)
    outputs = {
        "logits": np.eye(2)[labels],
        "depth_probs": np.eye(2)[labels],
        "score": ones,
        "allowed": np.eye(2, dtype=bool)[labels],
    }
    normals = np.arange(4).reshape(4, 1, 1, 1)
    result = compute_tradeoff_curve(
        Scores({"score": ones, "guard": ones}, ones > 0, ones > 0),
        outputs,
        Crops(normals, normals, labels),
        {},
        CalibrationPolicy(detector="guarded", false_reject=0.1),
    )
    assert {(trade.rejected.count, trade.rejected.total) for trade in result} == {(1, 4)}
