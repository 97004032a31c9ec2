"""The `score` command, on synthetic frames."""

import csv
import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import msgspec
import numpy as np
import pytest
from support import compute_iou, make_scene, write_frames

from edge_rgbd.data.samples import UNKNOWN
from edge_rgbd.model_format.contract import Thresholds
from edge_rgbd.model_format.editing import edit
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.rejection import rule
from edge_rgbd.rejection.check import CropCheck
from edge_rgbd.vision.crops import Box


@pytest.fixture(scope="module")
def scenes():
    return [make_scene(seed) for seed in range(100, 104)]


@pytest.fixture
def labelled(tmp_path):
    """A function that writes scenes and a manifest of their objects, and returns the directory."""

    def write(scenes, splits=None):
        directory = write_frames(tmp_path / "frames", scenes)
        with (directory / "manifest.csv").open("w", newline="") as file:
            rows = csv.writer(file)
            rows.writerow(["color", "depth", "label", "split", *Box._fields])
            for n, shown in enumerate(scenes):
                split = splits[n] if splits else ""
                rows.writerows([f"{n}.png", f"{n}_depth.png", label, split, *box] for label, box in shown.objects)
        return directory

    return write


@pytest.fixture
def edited(exported, tmp_path):
    """A function that saves the model with other thresholds or class names, and returns its path."""

    def save(classes=None, **changes):
        model = ModelFile.read(exported())
        thresholds = Thresholds(model.info.thresholds | changes)
        info = msgspec.structs.replace(model.info, thresholds=thresholds, classes=classes or model.info.classes)
        (tmp_path / "edited.onnx").write_bytes(edit(model, info, limits=rule.get_graph_limits(thresholds)).content)
        return tmp_path / "edited.onnx"

    return save


def relabel_objects(scenes, **names):
    return [replace(x, objects=[(names.get(label, label), box) for label, box in x.objects]) for x in scenes]


@pytest.mark.parametrize("options", [(), ("--roi", "0,0,320,480")])
def test_score_counts_the_detections_that_run_reports(cli, exported, labelled, scenes, options):
    directory = labelled(scenes)
    lines = cli("run", exported(), "--source", directory, "--json", *options).out.splitlines()
    accepted, recognised = Counter(), Counter()
    for line, shown in zip(lines, scenes, strict=True):
        for detection in (x for x in json.loads(line)["detections"] if x["label"]):
            accepted[detection["label"]] += 1
            recognised[detection["label"]] += (
                compute_iou(detection["box"], dict(shown.objects)[detection["label"]]) >= 0.5
            )
    result = cli("score", exported(), directory, "--json", *options).json
    assert Counter({name: x["accepted"] for name, x in result["classes"].items()}) == accepted
    assert Counter({name: x["recognised"] for name, x in result["classes"].items()}) == recognised
    assert result["recall"] == recognised.total() / 24 > 0


def test_the_curve_predicts_what_a_model_with_that_threshold_scores(cli, exported, edited, labelled, scenes):
    directory = labelled(relabel_objects(scenes, cone=UNKNOWN))
    curve = cli("score", exported(), directory, "--json").json["curve"]
    for point in (curve[3], curve[len(curve) // 2], curve[-1]):
        result = cli("score", edited(score=point["threshold"] * 1.00001), directory, "--json").json
        assert (result["recall"], result["precision"]) == pytest.approx((point["recall"], point["precision"]))
    assert curve[-1]["precision"] < 1


def test_each_cause_of_a_loss_is_named(cli, exported, edited, labelled, scenes):
    def get_losses(model, scenes):
        return cli("score", model, labelled(scenes), "--json").json["overall"]["lost"]

    assert get_losses(edited(score=1e-6), scenes) == {"unfamiliar": 24}
    assert get_losses(edited(score=1e6, guard=1.5), scenes) == {"shape disagrees": 24}
    misplaced = replace(scenes[0], objects=[("ball", Box(0, 0, 20, 20))])
    assert get_losses(exported(), [misplaced]) == {"not found": 1}
    swapped = replace(scenes[0], objects=[("ball", dict(scenes[0].objects)["cone"])])
    assert get_losses(edited(score=1e6, guard=None), [swapped]) == {"wrong label": 1}


@pytest.mark.parametrize(("score", "cause"), [(1e6, "too wide"), (1e-6, "unfamiliar")])
def test_a_new_check_gives_its_reason_and_holds_along_the_curve(
    cli, edited, labelled, scenes, monkeypatch, score, cause
):
    class Width(CropCheck):
        name, reason = "toy_width", "too wide"

        def measure(self, crop):
            return crop.rgb.shape[1]

    checks = (*rule.get_all_checks(), Width())
    monkeypatch.setattr(rule, "get_all_checks", lambda: checks)
    directory = labelled(scenes)
    assert cli("score", edited(score=score, toy_width=1000.0), directory, "--json").json["curve"]
    result = cli("score", edited(score=score, guard=None, toy_width=1.0), directory, "--json").json
    assert (result["overall"]["lost"], result["curve"]) == ({cause: 24}, [])


def test_the_gates_set_the_exit_code_after_the_results_are_written(cli, exported, labelled, scenes, tmp_path):
    arguments = "score", exported(), labelled(relabel_objects(scenes, cone="ball")), "--json"
    result = cli(*arguments).json
    assert cli(*arguments, "--min-recall", result["recall"], "--min-precision", result["precision"]).code == 0
    for name, other in (("recall", "precision"), ("precision", "recall")):
        failed = cli(*arguments, f"--min-{name}", result[name] + 0.001, f"--min-{other}", 0, "--out", tmp_path / name)
        assert (failed.code, name in failed.error, other in failed.error) == (1, True, False)
        assert failed.json == json.loads((tmp_path / name / "score.json").read_text()) == result
    assert cli(*arguments, "--min-recall", 90).code == 2
    assert cli(*arguments, "--min-recall", "nan").code != 0


def test_a_model_that_accepts_nothing_fails_a_precision_gate(cli, edited, labelled, scenes, tmp_path):
    result = cli("score", edited(score=1e-6), labelled(scenes), "--min-precision", 0.1, "--out", tmp_path / "out")
    assert result.code == 1
    assert "24 unfamiliar" in result.out
    assert "no detection was accepted" in (tmp_path / "out" / "score.html").read_text()


def test_the_page_shows_each_mistake_and_keeps_class_names_as_text(cli, exported, edited, labelled, scenes, tmp_path):
    hostile = '<script>alert("x")</script>[/b]'
    model = edited([hostile if name == "cone" else name for name in ModelFile.read(exported()).info.classes])
    directory = labelled(relabel_objects(scenes, ball=hostile, cone="ball"))
    result = cli("score", model, directory, "--out", tmp_path / "out", "--json")
    page, overall = (tmp_path / "out" / "score.html").read_text(), result.json["overall"]
    assert result.json["classes"][hostile]["false"] > 0
    assert "<script" not in page
    assert "<strong>&lt;script&gt;" in page
    assert page.count("data:image/jpeg") == overall["false"] + sum(overall["lost"].values())


def test_an_earlier_result_is_replaced_only_with_overwrite(cli, exported, labelled, scenes, tmp_path):
    arguments = "score", exported(), labelled(scenes[:1]), "--out", tmp_path
    (tmp_path / "score.json").write_text("earlier")
    assert "--overwrite" in cli(*arguments).error
    assert (tmp_path / "score.json").read_text() == "earlier"
    assert cli(*arguments, "--overwrite", "--json").json == json.loads((tmp_path / "score.json").read_text())


def test_score_imports_no_training_package(exported, labelled, scenes, tmp_path):
    script = """
import sys
from edge_rgbd.cli import main
try:
    main(sys.argv[1:])
finally:
    print("imported:", *{"torch", "timm", "matplotlib"} & set(sys.modules))
"""
    arguments = "score", exported(), labelled(scenes[:1]), "--out", tmp_path / "out", "--backend", "onnxruntime"
    assert subprocess.check_output([sys.executable, "-c", script, *arguments], text=True).endswith("imported:\n")


def test_the_test_frames_are_scored_if_the_manifest_names_any(cli, exported, labelled, scenes):
    def get_scored_frames(*options):
        result = cli("score", exported(), directory, "--json", *options).json
        return result["split"], result["frames"]["ok"]

    directory = labelled(scenes, ["train", "train", "", "test"])
    assert [get_scored_frames(), get_scored_frames("--split", "train"), get_scored_frames("--split", "all")] == [
        ("test", 1),
        ("train", 2),
        ("all", 4),
    ]
    assert "--split all" in cli("score", exported(), directory, "--split", "calibration").error
    labelled(scenes)
    assert get_scored_frames() == ("all", 4)


@pytest.mark.parametrize(("label", "warns"), [(UNKNOWN, False), ("teapot", True)])
def test_objects_of_no_class_do_not_count_for_recall(cli, exported, labelled, scenes, label, warns):
    result = cli("score", exported(), labelled(relabel_objects(scenes, cone=label)), "--json")
    assert (result.json["overall"]["objects"], result.json["unknown_objects"]) == (20, 4)
    assert result.json["classes"]["cone"]["precision"] == 0
    assert (f"no class {label}" in result.err) == warns


def test_the_objects_of_unusable_frames_are_not_found(cli, exported, labelled, scenes, tmp_path):
    noise = np.random.default_rng(0).integers(500, 2400, (480, 640), np.uint16)
    unusable = [replace(scenes[1], depth_mm=noise), replace(scenes[2], depth_mm=0 * noise), scenes[3]]
    directory = labelled([scenes[0], *unusable])
    (directory / "3.png").write_bytes(b"damaged")
    result = cli("score", exported(), directory, "--json", "--out", tmp_path / "out")
    assert result.json["frames"] == {"ok": 1, "no surface": 1, "no depth": 1, "bad frame": 1}
    assert result.json["overall"]["lost"]["not found"] == 18
    assert "3.png" in result.err


def test_a_wrong_depth_unit_gives_a_hint_and_the_right_one_gives_the_same_counts(cli, exported, labelled, scenes):
    expected = cli("score", exported(), labelled(scenes[:1]), "--json").json["overall"]
    directory = labelled([replace(scenes[0], depth_mm=5 * scenes[0].depth_mm)])
    assert "--depth-unit-mm" in cli("score", exported(), directory).err
    assert cli("score", exported(), directory, "--depth-unit-mm", 0.2, "--json").json["overall"] == expected


def test_a_labelled_box_is_clipped_to_its_frame(cli, exported, labelled, scenes):
    directory = labelled([replace(scenes[0], objects=[("ball", Box(-1000, -1000, 3000, 3000))])])
    result = cli("score", exported(), directory, "--json", "--find", "roi", "--roi", "0,0,640,480").json
    assert "not found" not in result["overall"]["lost"]


@pytest.mark.parametrize(
    ("objects", "cause"),
    [
        ([("ball", ())], "have no box"),
        ([("teapot", Box(0, 0, 9, 9))], "none of the model's classes"),
        ([(UNKNOWN, Box(0, 0, 9, 9))], "none of the model's classes"),
        ([("ball", Box(9, 9, 0, 0))], "covers nothing"),
        ([("ball", Box(700, 0, 9, 9))], "covers nothing"),
    ],
)
def test_unusable_labels_give_one_error_and_write_nothing(cli, exported, labelled, scenes, tmp_path, objects, cause):
    result = cli("score", exported(), labelled([replace(scenes[0], objects=objects)]), "--out", tmp_path / "out")
    assert (result.code, result.out) == (2, "")
    assert cause in result.error
    assert not (tmp_path / "out").exists()


def test_a_bad_first_frame_is_an_error(cli, exported, labelled, scenes):
    directory = labelled(scenes)
    (directory / "0_depth.png").write_bytes(b"damaged")
    assert "0_depth.png" in cli("score", exported(), directory).error
