"""The presets with their published weights, on real Kinect data. The schedules are much shorter than the defaults."""

import pytest
from support import require_dataset

from edge_rgbd.data.dataset import read_dataset
from edge_rgbd.export.pipeline import export
from edge_rgbd.export.recipe import Recipe
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.robot.scoring.score import score
from edge_rgbd.training.train import train

pytestmark = pytest.mark.slow


def test_edge_recognises_objects_in_a_room_that_it_was_not_trained_in(tabletop_model):
    result = score(tabletop_model, require_dataset("desk"))
    assert result.recall > 0.6 and result.precision > 0.85


def test_the_default_in_int8_recognises_objects_in_a_room_that_it_was_not_trained_in(tmp_path):
    desk = require_dataset("desk")
    train(require_dataset("tabletop"), tmp_path / "run", epochs=4)
    report = export(tmp_path / "run", tmp_path / "out", Recipe(target="cpu", attacked_crops=32, attack_steps=3))
    assert report.passed, report.parity.failures
    result = score(tmp_path / "out", desk)
    assert result.recall > 0.78 and result.precision > 0.95


def test_resnet_learns_hand_shapes_and_its_int8_file_passes_the_gate(tmp_path):
    hands = require_dataset("hands")
    # Half of the 24 classes are enough, and take half of the time.
    samples = [sample for sample in read_dataset(hands).samples if sample.label < "n"]
    rows = [f"{sample.color},{sample.depth},{sample.label},{sample.split}" for sample in samples]
    (tmp_path / "manifest.csv").write_text("\n".join(["color,depth,label,split", *rows]))
    summary = train(tmp_path / "manifest.csv", tmp_path / "run", preset="resnet", epochs=3)
    report = export(tmp_path / "run", tmp_path / "out", Recipe(target="cpu", attack_steps=5))
    assert summary.shares["correct"] > 0.85
    assert report.passed, report.parity.failures
    assert len(ModelFile.read(tmp_path / "out").content) < 25e6
