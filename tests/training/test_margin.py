"""Training, calibration and the robot all add the same margin of context around each bounding box."""

import json
import shutil

import numpy as np
import pytest
from support import ROOT, make_tiny_preset

from edge_rgbd import InputError
from edge_rgbd.evaluation.evaluate import evaluate
from edge_rgbd.export.pipeline import export
from edge_rgbd.export.recipe import Recipe
from edge_rgbd.runs.checkpoint import Checkpoint
from edge_rgbd.runs.run import open_run
from edge_rgbd.training import train as training
from edge_rgbd.training.calibrate import calibrate

STORED = ROOT / "tests" / "stored" / "format-1"


def train(data, out, **options):
    return training.train(data, out, preset=make_tiny_preset(), epochs=1, weights="none", device="cpu", **options)


def write_manifest_without_boxes(directory, rows):
    """Write a second manifest in which these rows have no box, and return its path."""
    header, *lines = (directory / "manifest.csv").read_text().splitlines()
    for row in rows:
        lines[row] = ",".join(lines[row].split(",")[:4])
    (directory / "other.csv").write_text("\n".join([header, *lines]))
    return directory / "other.csv"


def rewrite_as_release_0_2(directory, margin):
    """Make `run.json` state this margin without recording which crops had boxes, as release 0.2 did."""
    record = json.loads((directory / "run.json").read_text())
    record["plan"]["preprocessing"]["margin"] = margin
    for key in ("calibration", "crops_sha256", "policy"):
        record.pop(key, None)
    record["data"].pop("boxes", None)
    (directory / "run.json").write_text(json.dumps(record))


def test_training_refuses_a_margin_if_any_crop_has_no_box(small, tmp_path):
    for data, count in ((STORED / "data", "24 of 24"), (write_manifest_without_boxes(small, [3]), "1 of 60")):
        with pytest.raises(InputError, match=f"{count} crops have no box.*leave out --margin"):
            train(data, tmp_path / "run", margin=0.1)
    assert not (tmp_path / "run").exists()


def test_a_run_with_a_margin_refuses_crops_without_a_box(small, tmp_path):
    directory, out = tmp_path / "run", tmp_path / "out"
    train(small, directory, margin=0.1)
    data = write_manifest_without_boxes(small, range(0, 60, 6))
    (unknown := small / "unknown.csv").write_text("color,depth,label\nscene_0000.jpg,scene_0000_depth.png,table")
    for command in (
        lambda: calibrate(directory, data=data),
        lambda: export(directory, out, Recipe(precision="fp32"), data=data),
        lambda: evaluate(directory, out, data=data),
        lambda: evaluate(directory, out, unknown=unknown),
    ):
        with pytest.raises(InputError, match=r"no box.*margin of 0\.1"):
            command()


def test_a_run_whose_margin_was_ignored_exports_a_margin_of_zero(tmp_path):
    directory = shutil.copytree(STORED / "run", tmp_path / "run")
    rewrite_as_release_0_2(directory, 0.1)
    recipe = Recipe(target="cpu", attack_steps=1, attacked_crops=4)
    assert export(directory, tmp_path / "out", recipe, data=STORED / "data").info.preprocessing.margin == 0


def test_a_file_that_states_the_ignored_margin_is_not_evaluated(tmp_path):
    directory = shutil.copytree(STORED / "run", tmp_path / "run")
    rewrite_as_release_0_2(directory, 0.1)
    content = (STORED / "cpu" / "model.onnx").read_bytes().replace(b'"margin":0.0', b'"margin":0.1')
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(InputError, match=r"margin of 0\.1 to boxes, but training used 0; export it again"):
        evaluate(
            directory, tmp_path / "out", model=tmp_path / "model.onnx", data=STORED / "data", backend="onnxruntime"
        )


@pytest.mark.parametrize(("boxless", "margin"), [(0, 0.1), (6, 0.1), (54, 0), (60, 0)])
def test_a_run_trained_with_and_without_boxes_has_the_margin_of_most_training_crops(small, tmp_path, boxless, margin):
    directory, data = tmp_path / "run", write_manifest_without_boxes(small, range(boxless))
    train(data, directory)
    plain = open_run(directory).load_crops(dataset := open_run(directory).read_dataset(small), "train")
    rewrite_as_release_0_2(directory, 0.1)
    calibrate(directory, data=data)
    assert np.array_equal(open_run(directory).load_crops(dataset, "train").rgb, plain.rgb) == (margin == 0)


def test_unfinished_training_with_an_ignored_margin_resumes(tmp_path, monkeypatch, capsys):
    save = Checkpoint.save

    def save_then_stop(*arguments, **options):
        save(*arguments, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(training, "require_boxes", lambda *_: None)
        patch.setattr(Checkpoint, "save", save_then_stop)
        with pytest.raises(KeyboardInterrupt):
            train(STORED / "data", tmp_path, margin=0.1)
    train(STORED / "data", tmp_path, margin=0.1)
    assert open_run(tmp_path).record.preprocessing.margin == 0
    assert "none of the training crops" in capsys.readouterr().err
