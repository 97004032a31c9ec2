"""`check`, on the real results of a small model, and on results that are edited to have known counts."""

import json
import shutil

import pytest
from support import ROOT

from edge_rgbd.evaluation.evaluate import evaluate
from edge_rgbd.files import to_json
from edge_rgbd.model_format.contract import CalibrationPolicy
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.results.evaluation import DEFENCE_TITLES
from edge_rgbd.results.self_checks import MORE_STEPS, PROOF_CHECKS, SelfCheck
from edge_rgbd.results.shares import Share
from edge_rgbd.robot.checking.requirements import Requirements
from edge_rgbd.robot.refit import refit_thresholds
from edge_rgbd.robot.scoring.score import score
from edge_rgbd.robot.teaching.teach import teach
from edge_rgbd.runtime.bench.measure import bench

STORED = ROOT / "tests" / "stored" / "format-2"
LENIENT_REQUIREMENTS = """
min_recall = 0.4
min_precision = 0.6
max_clean_rejected = 0.5
parity = true
max_p99_ms = 1e6
[max_wrong_accepted]
clean = 0.3
"""


@pytest.fixture(scope="module")
def measured(run, exported, data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("measured")
    score(exported(), data, directory, backend="onnxruntime")
    evaluate(run, directory, model=exported(), threats=["patch"], crops=4, steps=1, backend="onnxruntime")
    timed = json.loads(to_json(bench(exported(), backend="onnxruntime", batches=[1], seconds=0.01)))
    # The number of calls depends on this machine's speed.
    timed["backends"][0]["stages"]["classify"]["calls"] = 300
    (directory / "bench.json").write_text(json.dumps(timed))
    shutil.copy(exported().with_name("report.json"), directory)
    return directory


@pytest.fixture
def check(cli, exported, measured, tmp_path):
    shutil.copytree(measured, tmp_path / "results")

    def call(requirements, model=None, results="results"):
        (tmp_path / "r.toml").write_bytes(requirements.encode())
        arguments = model or exported(), tmp_path / "r.toml", tmp_path / results, "--out", tmp_path / "out"
        return cli("check", *arguments, "--overwrite", "--json")

    return call


def make_self_check(name, *, passed):
    return vars(SelfCheck(name, crops=int(not passed), limit=0, passed=passed, tested=True))


def get_verdicts(result):
    return [row["verdict"] for row in result.json["rows"]]


def test_the_same_requirements_pass_a_good_model_and_fail_one_that_rejects_most_objects(
    check, exported, crops, data, tmp_path
):
    good = check(LENIENT_REQUIREMENTS)
    assert (good.code, get_verdicts(good)) == (0, ["pass"] * 6)
    assert "synthetic" in " ".join(good.json["not_tested"])

    (strict := tmp_path / "strict.onnx").write_bytes(
        refit_thresholds(
            ModelFile.read(exported()), crops, CalibrationPolicy(detector="guarded", false_reject=0.95)
        ).content
    )
    assert "it is a result of the model file" in check(LENIENT_REQUIREMENTS, strict).error
    score(strict, data, tmp_path / "strict", backend="onnxruntime")
    bad = check(LENIENT_REQUIREMENTS, strict, "strict")
    assert (bad.code, get_verdicts(bad)[0], get_verdicts(bad)[2:]) == (1, "fail", ["too little data"] * 4)
    assert "Most were rejected" in bad.json["rows"][0]["advice"]
    page = (tmp_path / "out" / "check.html").read_text()
    assert "does not meet its requirements" in page
    assert ("<code>calibrate --data</code>" in page, "`" in page) == (True, False)


@pytest.mark.parametrize(
    ("wrong", "unproven", "total", "checks_pass", "verdict", "is_proven"),
    [
        (0, 2, 200, False, "pass", True),
        (2, 90, 200, True, "pass", False),
        (2, 90, 200, False, "too little data", False),
        (0, 0, 20, True, "too little data", False),
        (21, 90, 200, True, "fail", False),
        # An attack that beats the proof shows that the proof does not hold.
        (50, 2, 200, True, "fail", False),
    ],
)
def test_a_threat_passes_only_with_a_proof_or_with_enough_sound_attacks(
    check, tmp_path, wrong, unproven, total, checks_pass, verdict, is_proven
):
    fields = json.loads((path := tmp_path / "results" / "evaluation.json").read_text())
    point = next(x for x in fields["curves"][0]["points"] if x["level"] == 0.25)
    point["wrong_accepted"]["shipped"], point["ceiling"] = (
        vars(Share.from_counts(n, total)) for n in (wrong, unproven)
    )
    fields["self_checks"] = [make_self_check(MORE_STEPS, passed=checks_pass)]
    path.write_text(json.dumps(fields))
    (row,) = check("max_wrong_accepted.patch = { share = 0.1, up_to = 0.2 }").json["rows"]
    assert (row["verdict"], row["is_proven"]) == (verdict, is_proven)


@pytest.mark.parametrize(
    ("fooled", "failed_check", "expected"),
    [(4, None, ("pass", True)), (200, None, ("fail", False)), (4, PROOF_CHECKS[0], ("too little data", False))],
)
def test_any_change_to_colour_is_judged_on_all_crops_and_not_by_a_broken_proof(
    check, tmp_path, fooled, failed_check, expected
):
    fields = json.loads((path := tmp_path / "results" / "evaluation.json").read_text())
    small_sample = vars(Share.from_counts(0, 48))
    (curve,) = fields["curves"]
    point = {
        "threat": {"budget": 255},
        "level": 255,
        "wrong_accepted": dict.fromkeys(DEFENCE_TITLES, small_sample),
        "ceiling": small_sample,
    }
    curve |= {"name": "color", "points": [curve["points"][0] | point]}
    fields["worst_on_color"] = vars(Share.from_counts(fooled, 1000))
    fields["model"]["clean"]["color_safe"] = vars(Share.from_counts(1000 - fooled, 1000))
    fields["self_checks"] = [make_self_check(failed_check, passed=False)] if failed_check else []
    path.write_text(json.dumps(fields))
    (row,) = check("max_wrong_accepted.color = 0.1").json["rows"]
    assert (row["verdict"], row["is_proven"], row["share"]["total"]) == (*expected, 1000)


def test_a_share_of_no_samples_is_not_shown_as_a_value(check, tmp_path):
    fields = json.loads((path := tmp_path / "results" / "score.json").read_text())
    fields["overall"] |= {"accepted": 0, "false": 0}
    path.write_text(json.dumps(fields))
    result = check("min_precision = 0.5")
    assert (result.code, result.json["rows"][0]["value"]) == (1, "not measured")
    assert "is not shown to meet" in (tmp_path / "out" / "check.html").read_text()


def test_what_was_never_measured_does_not_pass(check):
    result = check("max_unknown_accepted = 0.9\n[max_wrong_accepted]\nsticker = 1\npatch = { share = 1, up_to = 0.75 }")
    assert (result.code, get_verdicts(result)) == (1, ["too little data"] * 3)
    assert "only the threats patch up to 0.5" in result.json["rows"][1]["advice"]


def test_a_result_is_recognised_by_its_kind_and_not_by_its_keys(check, tmp_path):
    kinds = {path.name: json.loads(path.read_text())["kind"] for path in (tmp_path / "results").glob("*.json")}
    assert kinds == {
        "score.json": "score",
        "evaluation.json": "evaluate",
        "bench.json": "bench",
        "report.json": "export",
    }
    fields = json.loads((path := tmp_path / "results" / "score.json").read_text())
    for kind, cause in (("cka", "no result of"), (["score"], "no result of"), ("bench", "run `bench` again")):
        path.write_text(json.dumps(fields | {"kind": kind}))
        assert cause in check(LENIENT_REQUIREMENTS, results=path).error


def test_a_result_with_a_missing_field_is_an_error_that_names_it(check, tmp_path):
    fields = json.loads((path := tmp_path / "results" / "evaluation.json").read_text())
    del fields["model"]["clean"]["rejected"]["shipped"]
    path.write_text(json.dumps(fields))
    assert "missing required field `shipped`" in check(LENIENT_REQUIREMENTS).error


def test_the_report_of_teach_counts_as_a_parity_result(check, tmp_path):
    teach(STORED / "cpu", STORED / "collected", taught := tmp_path / "taught")
    result = check("parity = true", taught, taught)
    assert (result.json["kind"], get_verdicts(result)) == ("check", ["pass"])


def test_the_advice_names_a_sample_size_that_would_be_enough():
    required_total = Share.from_counts(0, 20).compute_required_total(0.05)
    assert Share.from_counts(0, required_total).high <= 0.05 < Share.from_counts(0, required_total - 1).high


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("min_recal = 0.5", "unknown field `min_recal`"),
        ("min_recall = 80", "<= 1.0"),
        ("# nothing", "states no requirement"),
        ("[max_wrong_accepted]\nclean = 0.1\nmin_recall = 0.5", "move min_recall above"),
    ],
)
def test_a_faulty_requirement_is_an_error_and_never_ignored(check, text, cause):
    assert cause in check(text).error


def test_the_example_gives_the_same_requirements_when_windows_has_saved_it(tmp_path):
    example = ROOT / "docs" / "requirements.toml"
    text = example.read_text().replace("min_recall", "Min-Recall").replace("color", "colour").replace("\n", "\r\n")
    (tmp_path / "r.toml").write_bytes(f"\ufeff{text}".encode())
    actual, expected = Requirements.from_file(tmp_path / "r.toml"), Requirements.from_file(example)
    assert (actual.min_recall, actual.threats) == (expected.min_recall, expected.threats)
