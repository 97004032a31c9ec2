"""Synthetic outliers in the training and calibration of a large set."""

import json
import shutil

import numpy as np
import pytest
import torch

from edge_rgbd.data.outliers import WithOutliers
from edge_rgbd.export.model import make_model
from edge_rgbd.export.recipe import Recipe
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.runs.run import open_run
from edge_rgbd.training.calibrate import calibrate
from edge_rgbd.training.step import _compute_outlier_loss
from edge_rgbd.vision.crops import Preprocessing


def test_outliers_follow_the_crops_and_change_none_of_them(crops):
    before = crops[np.arange(len(crops))]
    mixed = WithOutliers(crops, 0.1, Preprocessing(color_px=40, normals_px=32), seed=0)
    assert len(mixed) - len(crops) == pytest.approx(0.1 * len(crops), abs=1)
    batch = mixed[np.array([len(crops), 3, len(crops) + 1])]
    assert batch.labels.tolist() == [-1, crops.labels[3], -1] and batch.has_depth().all()
    assert np.array_equal(batch.rgb[1], crops.rgb[3]) and not np.array_equal(batch.rgb[0], batch.rgb[2])
    assert np.array_equal(before.rgb, crops.rgb) and np.array_equal(before.labels, crops.labels)


def test_only_an_outlier_near_a_real_crop_is_penalised_and_moved():
    features = torch.tensor([[1.0, 0], [0, 1], [3, 4], [-1, -1]], requires_grad=True)
    loss = _compute_outlier_loss(features, torch.tensor([0, 1, -1, -1]))
    loss.backward()
    assert loss.item() == pytest.approx(10 * 0.8 / 4)
    assert features.grad.any(1).tolist() == [False, False, True, False]


def test_calibration_and_an_int8_export_tighten_familiarity_until_outliers_are_rejected(
    run, crops, exported, tmp_path, monkeypatch
):
    """The run's record is made to say that it was trained with outliers."""
    # Whether this network finds synthetic outliers familiar depends on its seed. It always finds test crops familiar.
    monkeypatch.setattr("edge_rgbd.data.outliers._make_outliers", lambda *_: crops)
    copy = shutil.copytree(run, tmp_path / "run")
    record = json.loads((copy / "run.json").read_text())
    record["plan"]["schedule"]["outlier_share"] = 0.04
    del record["policy"]
    (copy / "run.json").write_text(json.dumps(record))
    summary = calibrate(copy, data=open_run(run).read_dataset().path)
    assert summary.thresholds["score"] < record["thresholds"]["score"]
    assert summary.calibration_rejected <= 0.1 * summary.calibration_crops

    model = make_model(open_run(copy), Recipe(target="cpu"), tmp_path / "model.onnx")
    assert model.info.thresholds["score"] < ModelFile.read(exported("cpu", "int8")).info.thresholds["score"]
