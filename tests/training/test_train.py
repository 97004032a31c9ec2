"""Training learns, resumes exactly, refuses bad data early, and saves a run that can be loaded."""

import json
import shutil

import numpy as np
import pytest
import torch
from support import make_tiny_preset, write_image
from torch.nn.functional import cross_entropy

from edge_rgbd import InputError, load_run
from edge_rgbd.models.network import to_float_nchw
from edge_rgbd.runs.checkpoint import Checkpoint
from edge_rgbd.runs.plan import Adversary
from edge_rgbd.runs.run import open_run
from edge_rgbd.training import step
from edge_rgbd.training.adversarial import attack_half_of_batch
from edge_rgbd.training.calibrate import calibrate
from edge_rgbd.training.train import train


def train_tiny(data, out, preset="resnet", **options):
    """Train a tiny network from random weights on the CPU, for three epochs unless `options` says otherwise."""
    return train(
        data,
        out,
        **{"preset": make_tiny_preset(preset), "epochs": 3, "weights": "none", "device": "cpu"} | options,
    )


def interrupt_after(monkeypatch, epochs):
    """Make training save every epoch, and raise `KeyboardInterrupt` once this many epochs are saved."""
    save = Checkpoint.save

    def save_then_stop(self, *arguments, epochs_done):
        save(self, *arguments, epochs_done=epochs_done)
        if epochs_done == epochs:
            raise KeyboardInterrupt

    monkeypatch.setattr("edge_rgbd.runs.checkpoint._WORK_PER_SAVE", 0)
    monkeypatch.setattr(Checkpoint, "save", save_then_stop)


def test_training_learns_and_reports_the_classes_that_depth_confuses(run, tmp_path):
    summary = calibrate(shutil.copytree(run, tmp_path / "run"))
    assert summary.shares["correct"] > 0.9
    confusions = {row.name: row.depth_confuses_with for row in summary.classes}
    assert confusions["red_can"] == ["blue_can"]
    assert confusions["cone"] == []


def test_centroids_come_from_training_crops(run):
    opened = open_run(run)
    crops = opened.load_crops(opened.read_dataset(), "train")
    features = opened.network.run(crops.rgb, crops.normals)["features"]
    np.testing.assert_allclose(opened.network.centroids[2], features[crops.labels == 2].mean(0), atol=1e-4)


def test_only_training_crops_are_trained_on(small, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr("edge_rgbd.training.train.fit", lambda _, crops, *a, **k: seen.extend(map(bytes, crops.rgb)))
    train_tiny(small, tmp_path / "run")
    opened = open_run(tmp_path / "run")
    assert len(seen) == 36
    for split in ("calibration", "test"):
        assert not set(seen) & set(map(bytes, opened.load_crops(opened.read_dataset(), split).rgb))


@pytest.mark.parametrize(("preset", "options", "stop"), [("resnet", {}, 1), ("paper", {"trunk_epochs": 2}, 3)])
def test_a_resumed_run_equals_an_uninterrupted_one(small, tmp_path, monkeypatch, preset, options, stop):
    train_tiny(small, tmp_path / "whole", preset, **options)
    with monkeypatch.context() as patch:
        interrupt_after(patch, stop)
        with pytest.raises(KeyboardInterrupt):
            train_tiny(small, tmp_path / "resumed", preset, **options)
    with pytest.raises(InputError, match="unfinished"):
        load_run(tmp_path / "resumed")
    with pytest.raises(InputError, match="other data or settings"):
        train_tiny(small, tmp_path / "resumed", preset, seed=1, **options)
    train_tiny(small, tmp_path / "resumed", preset, **options)
    assert open_run(tmp_path / "resumed").id == open_run(tmp_path / "whole").id


def test_the_paper_preset_freezes_its_backbones_after_fine_tuning_them(small, tmp_path, monkeypatch):
    # Train in fp32, as on a processor without bf16.
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    for epochs in (1, 2):
        train_tiny(small, tmp_path / str(epochs), "paper", epochs=epochs, trunk_epochs=1)
    first, second = (load_run(tmp_path / name).state_dict() for name in "12")
    changed = {name for name in first if not torch.equal(first[name], second[name])}
    assert "rcfusion.classifier.weight" in changed
    assert not any(".trunk." in name for name in changed)


def test_a_run_is_replaced_only_when_asked_and_only_once_the_new_one_is_whole(small, tmp_path, monkeypatch):
    out = tmp_path / "run"
    train_tiny(small, out)
    before = open_run(out).id
    with pytest.raises(InputError, match="--overwrite"):
        train_tiny(small, out)
    with monkeypatch.context() as patch:
        interrupt_after(patch, 2)
        with pytest.raises(KeyboardInterrupt):
            train_tiny(small, out, seed=1, overwrite=True)
    assert open_run(out).id == before
    train_tiny(small, out, seed=1, overwrite=True)
    assert open_run(out).id != before
    assert sorted(path.name.split("-")[0] for path in out.glob("*.safetensors")) == ["crops", "weights"]


def test_a_nan_loss_raises_an_error_and_saves_no_run(small, tmp_path, monkeypatch):
    monkeypatch.setattr(step, "augment", lambda rgb, normals, *a, **k: (rgb * torch.nan, normals))
    with pytest.raises(InputError, match="diverged"):
        train_tiny(small, tmp_path / "run")
    assert not (tmp_path / "run" / "run.json").exists()


def test_a_loss_that_explodes_but_stays_finite_is_divergence_too(small, tmp_path):
    with pytest.raises(InputError, match="diverged"):
        train_tiny(small, tmp_path / "run", learning_rate=30)
    assert train_tiny(small, tmp_path / "run").crops


def test_data_without_any_depth_is_refused_before_training(small, tmp_path, monkeypatch):
    for path in small.glob("*_depth.png"):
        write_image(path, np.zeros((480, 640), np.uint16))
    monkeypatch.setattr("edge_rgbd.training.train.fit", None)
    with pytest.raises(InputError, match=r"36 of 36 train crops have too few depth readings, such as .*_depth\.png"):
        train_tiny(small, tmp_path / "run")


def test_labels_that_differ_only_in_case_are_refused(small, tmp_path):
    (small / "manifest.csv").write_text((small / "manifest.csv").read_text().replace(",cone,", ",Cone,", 1))
    with pytest.raises(InputError, match="'Cone' and 'cone' differ only in case"):
        train_tiny(small, tmp_path / "run")


def test_a_run_finds_data_that_moved_along_with_it(small, tmp_path):
    (tmp_path / "here").mkdir()
    train_tiny(small.rename(tmp_path / "here" / "data"), tmp_path / "here" / "runs" / "mine")
    run = open_run((tmp_path / "here").rename(tmp_path / "d'ailleurs é") / "runs" / "mine")
    assert run.read_dataset().fingerprint == run.record.data.fingerprint


def test_the_network_refuses_images_of_another_size_or_type(run, crops):
    rgb, normals = (to_float_nchw(torch.tensor(x)) for x in (crops.rgb, crops.normals))
    for wrong in (rgb[..., :38, :38], torch.tensor(crops.rgb), rgb.byte()):
        with pytest.raises(InputError, match=r"expected float \[N, 3, 40, 40\]"):
            load_run(run)(wrong, normals)


def test_a_class_without_calibration_crops_is_named(small, tmp_path):
    header, *rows = (small / "manifest.csv").read_text().splitlines()
    splits = ["train" if n < 40 or ",cone," in row else "calibration" for n, row in enumerate(rows)]
    (small / "manifest.csv").write_text("\n".join([f"{header},split", *map(",".join, zip(rows, splits, strict=True))]))
    summary = train_tiny(small, tmp_path / "run")
    assert summary.without_calibration == ["cone"]
    assert summary.split == "calibration"


def test_a_bad_test_image_stops_training_before_it_starts(small, tmp_path):
    write_image(small / "scene_0004_depth.png", np.ones((480, 640), np.uint8))
    with pytest.raises(InputError, match=r"scene_0004_depth\.png: 8-bit"):
        train_tiny(small, tmp_path / "run")
    assert not list(tmp_path.glob("run/*.safetensors"))


def test_overwriting_with_bad_data_keeps_the_unfinished_training(small, tmp_path, monkeypatch):
    interrupt_after(monkeypatch, 1)
    with pytest.raises(KeyboardInterrupt):
        train_tiny(small, tmp_path / "run")
    before = (tmp_path / "run" / "checkpoint.safetensors").read_bytes()
    write_image(small / "scene_0004_depth.png", np.ones((480, 640), np.uint8))
    with pytest.raises(InputError, match="8-bit"):
        train_tiny(small, tmp_path / "run", overwrite=True)
    assert (tmp_path / "run" / "checkpoint.safetensors").read_bytes() == before


def test_moved_and_relabelled_data_keeps_its_splits(small, tmp_path):
    train_tiny(small, tmp_path / "run")
    run = open_run(tmp_path / "run")
    before = run.read_dataset().fingerprint
    moved = small.rename(tmp_path / "moved")
    with pytest.raises(InputError, match="--data"):
        run.read_dataset()
    header, *rows = (moved / "manifest.csv").read_text().splitlines()
    (moved / "manifest.csv").write_text("\n".join([f"{header},split", *(f"{row},calibration" for row in rows)]))
    assert run.read_dataset(moved).fingerprint == before


def test_the_centroid_detector_never_certifies(run, crops, tmp_path):
    directory = shutil.copytree(run, tmp_path / "run")
    calibrate(directory, detector="centroid", false_reject=0.25)
    opened = open_run(directory)
    held_out = opened.load_crops(opened.read_dataset(), "calibration")
    assert opened.network.run(held_out.rgb, held_out.normals)["reject"].mean() == pytest.approx(0.25, abs=0.011)
    outputs = opened.network.run(crops.rgb, crops.normals)
    assert outputs["allowed"].all()
    assert not outputs["certified"].any()


def test_a_newer_or_damaged_run_is_refused(run, tmp_path):
    directory = shutil.copytree(run, tmp_path / "run")
    (weights,) = directory.glob("weights-*")
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(InputError, match="safetensors: damaged"):
        load_run(directory)
    (directory / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match=r"run\.json: format 99 is newer"):
        load_run(directory)


def test_a_held_out_class_is_never_trained_or_calibrated_on(small, tmp_path):
    summary = train_tiny(small, tmp_path / "run", hold_out=["cone"])
    run = open_run(tmp_path / "run")
    assert "cone" not in run.record.classes
    assert summary.unknown_crops == 10
    assert [sample.split for sample in run.read_dataset().unknown] == ["test"] * 10
    with pytest.raises(InputError, match="no class cnoe"):
        train_tiny(small, tmp_path / "other", hold_out=["cnoe"])


def test_adversarial_training_attacks_half_a_batch_within_its_budget(run, crops):
    rcfusion = load_run(run).rcfusion.train()
    before = {name: tensor.clone() for name, tensor in rcfusion.state_dict().items()}
    batch, labels = (
        [to_float_nchw(torch.tensor(x[:16])) for x in (crops.rgb, crops.normals)],
        torch.tensor(crops.labels[:16]),
    )
    rgb, normals = attack_half_of_batch(rcfusion, batch, labels, Adversary(budgets=(6.0,)), torch.Generator())
    assert torch.equal(rgb, batch[0])
    assert torch.equal(normals[8:], batch[1][8:])
    assert 255 * (normals - batch[1]).abs().max() == pytest.approx(6, abs=1e-3)
    assert all(module.training for module in rcfusion.modules())
    assert all(torch.equal(tensor, before[name]) for name, tensor in rcfusion.state_dict().items())
    losses = [cross_entropy(rcfusion.eval().depth(x[:8]).logits, labels[:8]) for x in (batch[1], normals)]
    assert losses[1] > 1.5 * losses[0]


def test_adversarial_training_changes_the_weights_and_is_recorded_in_the_run(small, tmp_path):
    adversary = Adversary(budgets=(2.0, 8.0), inputs="both")
    train_tiny(small, tmp_path / "plain", epochs=1)
    train_tiny(small, tmp_path / "hard", epochs=1, adversary=adversary)
    plain, hard = (open_run(tmp_path / name).record for name in ("plain", "hard"))
    assert hard.plan.schedule.adversary == adversary
    assert hard.weights_sha256 != plain.weights_sha256
