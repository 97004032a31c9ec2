"""The patch guard in training, in the model file, on the robot and under attack."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import make_scene, make_tiny_preset, write_frames

from edge_rgbd import Frame, InputError, Recognizer
from edge_rgbd.attacks import sticker
from edge_rgbd.data.synthetic import CAMERA
from edge_rgbd.evaluation import attack_runner
from edge_rgbd.evaluation.evaluate import evaluate
from edge_rgbd.model_format.contract import Bounds, CalibrationPolicy
from edge_rgbd.model_format.editing import edit, read_heads
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.model_format.stored_examples import read_examples
from edge_rgbd.rejection.fitting import Scores, fit_thresholds
from edge_rgbd.rejection.outcomes import Outcomes
from edge_rgbd.robot.text import caption
from edge_rgbd.runs.run import open_run
from edge_rgbd.runtime.backends.tensorrt import library
from edge_rgbd.runtime.backends.tensorrt.compile import compile_engine
from edge_rgbd.training.calibrate import calibrate
from edge_rgbd.training.train import train
from edge_rgbd.vision.crops import BOTH_BY_TILE, NORMALS_BY_TILE, WHOLE_CROP, cut
from edge_rgbd.vision.normals import colourise

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def recognizer(guarded):
    return Recognizer(guarded("cpu", "fp32"), "onnxruntime")


@pytest.mark.parametrize("loosened", [{}, {"score": 1e6, "guard": 0.0}], ids=["calibrated", "patch guard alone"])
def test_the_metadata_and_the_outputs_follow_the_contract(recognizer, guarded_run, loosened):
    patch, limits = recognizer.info.patch, recognizer.info.thresholds | loosened
    recognizer = Recognizer(edit(recognizer.model, recognizer.info, limits=loosened), "onnxruntime")
    assert (patch.side, len(patch.masks), patch.masks[5]) == (0.25, 9, (0.5, 0.25, 0.5, 0.5))
    crops = guarded_run.load_crops(guarded_run.read_dataset(), "test")
    # Crops with the normals of another crop make the views disagree with the label.
    outputs = recognizer.run(np.tile(crops.rgb, (2, 1, 1, 1)), np.concatenate([crops.normals, crops.normals[::-1]]))
    scores, allowed, labels = outputs["patch_scores"], outputs["patch_allowed"], np.tile(crops.labels, 2)
    assert scores.shape == (2 * len(crops), 9, 6) and allowed.any(2).all()
    np.testing.assert_array_equal(allowed, scores >= limits["patch"])

    rows, best = np.arange(len(scores)), outputs["logits"].argmax(1)
    others_pass = (outputs["score"] <= limits["score"]) & outputs["allowed"][rows, best]
    accepted = others_pass & allowed[rows, :, best].all(1)
    # With the calibrated thresholds, the other checks may reject every crop that the patch guard rejects.
    assert 0 < accepted.sum() < len(accepted) and others_pass.all() == bool(loosened)
    np.testing.assert_array_equal(outputs["reject"], ~accepted)
    np.testing.assert_array_equal(outputs["patch_certified"], accepted & (allowed.sum((1, 2)) == 9))
    np.testing.assert_array_equal(outputs["certified"], accepted & (outputs["allowed"].sum(1) == 1))
    safe = Outcomes.from_outputs(outputs, labels, limits).patch_safe
    np.testing.assert_array_equal(safe, [set(np.nonzero(x)[1]) == {y} for x, y in zip(allowed, labels, strict=True)])
    assert safe[: len(crops)].mean() > 0.5


@pytest.mark.parametrize(("useful", "useless"), [("guard", "patch"), ("patch", "guard")])
def test_the_guard_that_makes_more_crops_safe_gets_more_of_the_budget(useful, useless):
    rng, every = np.random.default_rng(0), np.ones(999, bool)
    values = {name: rng.random(999) for name in ("score", "guard", "patch")}
    scores = Scores(values, every, every, {useful: rng.random(999) / 10, useless: np.ones(999)})
    thresholds, _ = fit_thresholds(scores, CalibrationPolicy(detector="guarded", false_reject=0.1))
    assert thresholds[useful] > thresholds[useless] and (~scores.compute_accepted(thresholds)).sum() == 97
    assert thresholds["score"] < np.sort(values["score"])[-9]


@pytest.mark.parametrize(("patch", "rejected"), [(0.05, 97), (0.1, 100)])
def test_the_guards_keep_their_thresholds_even_if_a_few_changed_crops_exceed_the_budget(patch, rejected):
    every, ramp = np.ones(999, bool), np.arange(999) / 1000
    scores = Scores({"score": ramp, "guard": ramp, "patch": ramp}, every, every, {"guard": ramp, "patch": ramp})
    bounds = {name: Bounds(strictest=x, loosest=x) for name, x in (("guard", 0.01), ("patch", patch))}
    kept, _ = fit_thresholds(scores, CalibrationPolicy(detector="guarded", false_reject=0.1, bounds=bounds))
    assert (kept["guard"], kept["patch"]) == (0.01, patch)
    assert (~scores.compute_accepted(kept)).sum() == rejected


def test_the_views_head_can_be_fitted_again_from_the_stored_examples(recognizer, guarded_run):
    examples = read_examples(recognizer.model)
    features, labels = examples["patch_features"].reshape(-1, 128), examples["labels"].repeat(9)
    weight = np.linalg.pinv(features, 1e-2) @ np.eye(6)[::-1][labels]
    assert read_heads(recognizer.model)["patch_head_weight"].shape == weight.T.shape
    heads = {"patch_head_weight": weight.T, "patch_head_bias": np.zeros(6)}
    crops = guarded_run.load_crops(guarded_run.read_dataset(), "test")
    scores = Recognizer(edit(recognizer.model, recognizer.info, heads=heads), "onnxruntime").run(
        crops.rgb, crops.normals
    )
    assert (scores["patch_scores"].argmax(2) == 5 - crops.labels[:, None]).mean() > 0.8


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_tensorrt_compiles_the_guard(guarded, precision):
    pytest.importorskip("tensorrt_rtx")
    assert (
        len(compile_engine(ModelFile.read(guarded("tensorrt", precision)), library.import_tensorrt(rtx=True))) > 10_000
    )


def test_own_boxes_are_patch_certified_only_if_they_ignore_colour(recognizer):
    shown = make_scene(100)
    frame = Frame(shown.rgb, shown.depth_mm, CAMERA)
    found = next(x for x in recognizer.detect(frame) if x.patch_certified)
    assert caption(found).endswith(", patch-certified")
    assert not recognizer.detect(frame, boxes=[found.box])[0].patch_certified
    assert recognizer.detect(frame, boxes=[found.box], boxes_ignore_color=True)[0].patch_certified


def test_a_crop_with_few_readings_or_a_tiny_one_has_no_depth(recognizer):
    shown = make_scene(100)
    rgb, depth_mm = (cut(x, shown.objects[0][1], 0).copy() for x in (shown.rgb, shown.depth_mm))
    assert recognizer.classify(rgb[:7], depth_mm[:7], CAMERA).reason == "no depth"
    depth_mm[len(depth_mm) // 12 :] = 0
    assert recognizer.prepare(rgb, depth_mm, CAMERA)[1].any()
    prediction = recognizer.classify(rgb, depth_mm, CAMERA)
    assert (prediction.reason, prediction.patch_certified) == ("no depth", False)


@pytest.mark.parametrize("required", [["certified"], ["patch-certified"], ["certified", "patch-certified"]])
def test_run_rejects_what_lacks_a_required_certificate(required, guarded, tmp_path, cli):
    # With low thresholds, the guards allow several labels for some objects.
    model = ModelFile.read(guarded("cpu", "fp32"))
    (tmp_path / "model.onnx").write_bytes(edit(model, model.info, limits={"guard": 0.03, "patch": 0.05}).content)
    source = write_frames(tmp_path / "frames", [make_scene(seed) for seed in range(100, 104)])
    command = ["run", tmp_path, "--source", source, "--json", "--backend", "onnxruntime"]
    plain, strict = (
        [x for line in cli(*command, *options).out.splitlines() for x in json.loads(line)["detections"]]
        for options in ([], [x for name in required for x in ("--require", name)])
    )
    kept = [all(x[name.replace("-", "_")] for name in required) for x in plain]
    assert 0 < sum(kept) < sum(not x["rejected"] for x in plain)
    for before, after, is_kept in zip(plain, strict, kept, strict=True):
        if is_kept or before["rejected"]:
            # A rejection in another frame can change the track, and so its accumulated box.
            track_fields = "track_id", "track_label", "center_m", "orientation", "extent_m"
            assert after | {name: before[name] for name in track_fields} == before
        else:
            assert after["reason"] in [f"not {name}" for name in required]
            assert after["rejected"] and not (after["label"] or after["certified"] or after["patch_certified"])


@pytest.mark.parametrize(("name", "cause"), [("patch-certified", "lacks the guard"), ("safe", "expected certified or")])
def test_run_refuses_a_certificate_that_the_model_cannot_give(name, cause, exported, tmp_path, cli):
    result = cli("run", exported(), "--source", write_frames(tmp_path, [make_scene(100)]), "--require", name)
    assert result.code == 2 and cause in result.error


@pytest.mark.parametrize(
    ("options", "version", "views"),
    [
        ({"patch_side": 0.4}, BOTH_BY_TILE, 4),
        ({"patch_side": 0.25, "inputs": "normals"}, NORMALS_BY_TILE, 9),
        ({"patch_side": 0}, WHOLE_CROP, 0),
    ],
)
def test_the_side_decides_the_views_and_the_preprocessing(options, version, views, small, tmp_path):
    summary = train(small, tmp_path / "run", preset=make_tiny_preset(), weights="none", epochs=1, **options)
    run = open_run(tmp_path / "run")
    assert run.record.preprocessing.version == version
    assert ("patch" in summary.thresholds) == ("holes" in summary.thresholds) == bool(views)
    if views:
        network = run.network.rcfusion.views
        assert (len(network.visible), network.color is None) == (views, "inputs" in options)
        centroid = calibrate(run.directory, detector="centroid")
        assert centroid.thresholds["patch"] is None and centroid.shares["patch_safe"] == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"patch_side": 0.6}, "from 0 to 0.5"),
        ({"patch_side": float("nan")}, "from 0 to 0.5"),
        ({"patch_side": 0.25, "inputs": "color"}, "needs raw depth"),
    ],
)
def test_a_side_that_cannot_be_covered_is_refused(options, cause, small, tmp_path):
    with pytest.raises(InputError, match=cause):
        train(small, tmp_path / "run", preset=make_tiny_preset(), weights="none", **options)


def test_the_stickers_depth_gradient_points_the_way_that_the_real_normals_move():
    rng = np.random.default_rng(0)
    rows, columns = np.indices((32, 32))
    depth_mm = np.float32(1000 + 1.5 * rows + 6 * np.sin(columns / 4))
    weights = np.kron(rng.normal(size=(8, 8, 3)), np.ones((4, 4, 1)))
    normals = colourise(depth_mm, 500, 500)
    gradient = sticker._compute_depth_gradient(torch.tensor(normals[None]), torch.tensor(weights[None]))[0].numpy()
    gains = [
        ((colourise(np.float32(depth_mm + step / step.std()), 500, 500) * 1.0 - normals) * weights).sum()
        for step in (gradient, gradient.T, -gradient)
    ]
    assert gains[0] > 4 * abs(gains[1]) and gains[2] < 0


def test_stickers_beat_the_other_checks_but_stay_under_the_proven_ceiling(guarded, guarded_run, tmp_path):
    found = evaluate(
        guarded_run.directory, tmp_path, model=guarded("cpu", "int8"), threats=["sticker"], crops=24, steps=8
    )
    small, covered, _, large = found.curves[0].points
    assert (small.ceiling is None, covered.ceiling is None, large.ceiling is None) == (False, False, True)
    assert covered.wrong_accepted["shipped"].count <= covered.ceiling.count < 12
    assert covered.wrong_accepted["undefended"].count > covered.ceiling.count
    assert large.wrong_accepted["detector"].count > covered.ceiling.count
    assert (found.self_checks[-1].tested, found.self_checks[-1].passed) == (True, True)
    assert any("are patch-safe" in line for line in found.verdict)
    assert "What the patch guard does not promise" in (tmp_path / "evaluation.html").read_text()


def test_a_broken_patch_safe_crop_fails_the_self_checks(guarded_run, tmp_path, monkeypatch):
    def with_too_large_a_sticker(network, judge, raw):
        judge.threat = replace(judge.threat, patch_side=0.8)
        return sticker.StickerAttacker(network, judge, raw)

    monkeypatch.setattr(attack_runner, "StickerAttacker", with_too_large_a_sticker)
    found = evaluate(guarded_run.directory, tmp_path, threats=["sticker"], crops=6, steps=3)
    assert any("A patch or a sticker broke" in message for message in found.failed_self_checks)
