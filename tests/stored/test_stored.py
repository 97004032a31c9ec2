"""Datasets, runs (trained networks) and ONNX models from earlier releases still open and give the same results.

Each `format-N` directory was written by the release that introduced the format, from synthetic frames. Never change
one: a new format gets a new directory.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

from edge_rgbd import Recognizer
from edge_rgbd.data.dataset import read_dataset
from edge_rgbd.export.pipeline import export
from edge_rgbd.export.recipe import Recipe
from edge_rgbd.model_format.contract import FORMAT
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.robot.teaching.teach import teach
from edge_rgbd.runs import run as runs
from edge_rgbd.runs.taught import apply_taught_heads
from edge_rgbd.runtime.parity.replay import replay
from edge_rgbd.training.presets import Preset
from edge_rgbd.training.train import train


@pytest.fixture(params=range(1, max(FORMAT, runs.FORMAT) + 1))
def stored(request, tmp_path):
    """A writable copy of each `format-N` directory in turn."""
    return shutil.copytree(Path(__file__).with_name(f"format-{request.param}"), tmp_path / "stored")


def test_a_stored_dataset_and_run_reproduce_their_stored_outputs(stored):
    run, examples = runs.open_run(stored / "run"), np.load(stored / "cpu" / "parity.npz")
    dataset = run.read_dataset(stored / "data")
    assert (dataset.classes, dataset.fingerprint) == (["ball", "cone"], run.record.data.fingerprint)
    crops = run.load_crops(dataset, "test")
    for name in ("rgb", "normals"):
        np.testing.assert_allclose(getattr(crops, name).astype(int), examples[f"clean_{name}"], atol=1)
    outputs = run.network.run(examples["clean_rgb"], examples["clean_normals"])
    for name in ("logits", "score", "depth_probs"):
        np.testing.assert_allclose(outputs[name], examples[f"clean_{name}"], atol=1e-4)
    assert export(stored / "run", stored / "again", Recipe(precision="fp32"), data=stored / "data").passed


@pytest.mark.parametrize("target", ["cpu", "tensorrt"])
def test_a_stored_model_passes_the_parity_check_and_labels_a_crop(stored, target, cli):
    assert replay(stored / target, backend="onnxruntime").passed
    assert Recognizer(stored / target).classes == ["ball", "cone"]
    take = stored / "data" / "cone" / "take-1"
    assert cli("predict", stored / target, take / "00000.png", take / "00000_depth.png").json["candidate"] == "cone"


def test_unfinished_training_resumes(stored, capsys):
    plan = runs.open_run(stored / "run").record.plan
    preset = Preset(name=plan.preset, architecture=plan.architecture, schedule=plan.schedule)
    train(stored / "data", stored / "unfinished", preset=preset, weights="none", device="cpu")
    assert "Resuming after epoch 1 of 60" in capsys.readouterr().err


def test_a_stored_collected_directory_and_taught_model_open_and_the_model_can_be_taught_again(tmp_path):
    stored = Path(__file__).with_name("format-2")
    samples = read_dataset(stored / "collected").samples
    assert [(x.label, x.split, x.group) for x in samples] == (
        [("box", "calibration", "track 1")] * 2 + [("box", "train", "track 2")] * 3
    )
    assert replay(stored / "taught", backend="onnxruntime").passed
    assert (
        apply_taught_heads(runs.open_run(stored / "run"), ModelFile.read(stored / "taught")).network.classes[-1]
        == "box"
    )
    assert teach(stored / "taught", stored / "collected", tmp_path).classes == ["ball", "cone", "box"]


def test_a_stored_run_and_model_with_the_patch_guard_reproduce_their_stored_outputs():
    directory = Path(__file__).with_name("format-2") / "guarded"
    run, examples = runs.open_run(directory), np.load(directory / "parity.npz")
    crops = run.load_crops(run.read_dataset(), "test")
    np.testing.assert_allclose(crops.normals.astype(int), examples["clean_normals"], atol=1)
    outputs = run.network.run(examples["clean_rgb"], examples["clean_normals"])
    np.testing.assert_allclose(outputs["patch_scores"], examples["clean_patch_scores"], atol=1e-4)
    assert ModelFile.read(directory).info.run_id == run.id
    assert replay(directory, backend="onnxruntime").passed
