"""The default preset with its published weights, from `train` to `run`, on synthetic data."""

import onnx
import pytest
from export.test_attention import count_unsafe_patterns
from support import compute_iou, make_scene, write_frames

from edge_rgbd.data.synthetic import write_dataset
from edge_rgbd.export.model import make_model
from edge_rgbd.export.pipeline import export
from edge_rgbd.export.recipe import Recipe
from edge_rgbd.runs.run import open_run
from edge_rgbd.runtime.backends.tensorrt import library
from edge_rgbd.runtime.backends.tensorrt.compile import compile_engine
from edge_rgbd.training.train import train

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run with the default options, except for its number of epochs."""
    data = tmp_path_factory.mktemp("data")
    write_dataset(data, scenes=10)
    train(data, directory := tmp_path_factory.mktemp("run"), epochs=4)
    return open_run(directory)


@pytest.fixture(scope="module")
def report(trained, tmp_path_factory):
    """The report of an export with the default recipe, but with fewer attack steps and range crops."""
    return export(trained.directory, tmp_path_factory.mktemp("model"), Recipe(attack_steps=2, range_crops=8))


def test_the_export_passes_the_parity_gate_with_dinov2_and_the_patch_guard(trained, report):
    plan = trained.record.plan
    assert (plan.preset, plan.initial_weights, plan.architecture.general.backbone) == ("accurate", "imagenet", "dinov2")
    assert report.passed, report.parity.failures
    assert (report.info.precision, report.info.patch.side) == ("fp16", 0.25)
    assert count_unsafe_patterns(onnx.load(report.model)) == (0, 0)


def test_run_and_score_recognise_the_objects_of_new_scenes(report, cli, tmp_path):
    rendered = make_scene(100)
    detections = cli("run", report.model, "--source", write_frames(tmp_path / "frames", [rendered]), "--json").json
    labels = [
        (detection["label"], label)
        for detection in detections["detections"]
        for label, box in rendered.objects
        if compute_iou(detection["box"], box) > 0.5
    ]
    assert len(labels) == 6 and sum(actual == expected for actual, expected in labels) >= 3

    (data := tmp_path / "data").mkdir()
    write_dataset(data, scenes=4, seed=1)
    result = cli("score", report.model, data, "--out", tmp_path / "score", "--json").json
    assert result["recall"] > 0.6 and result["precision"] > 0.8


def test_tensorrt_compiles_it_in_fp16_and_int8(trained, report, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    assert "compiled the graph" in report.tensorrt or "engine was built" in report.tensorrt
    model = make_model(trained, Recipe(precision="int8", range_crops=8), tmp_path)
    assert count_unsafe_patterns(onnx.load_from_string(model.content)) == (0, 0)
    assert len(compile_engine(model, library.import_tensorrt(rtx=True))) > len(model.content) / 10
