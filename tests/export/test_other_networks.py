"""The baseline networks (one input only, no fusion, AlexNet) can be exported like the default network."""

import numpy as np
import pytest
from msgspec.structs import replace
from support import make_tiny_preset

from edge_rgbd import InputError, Recognizer
from edge_rgbd.evaluation.evaluate import evaluate
from edge_rgbd.export.model import make_model
from edge_rgbd.export.recipe import Recipe
from edge_rgbd.models.architecture import TrunkShape
from edge_rgbd.runs.run import open_run
from edge_rgbd.runtime.backends.tensorrt import library
from edge_rgbd.runtime.backends.tensorrt.compile import compile_engine
from edge_rgbd.training.train import train


@pytest.mark.parametrize(
    "options",
    [
        {"inputs": "color"},
        {"inputs": "normals", "fusion": "none"},
        {"backbone": "alexnet", "learning_rate": 1e-4, "manifold": True},
    ],
    ids=["colour only", "plain, on normals", "alexnet with manifold mapping"],
)
def test_a_baseline_network_exports_runs_and_compiles(small, tmp_path, options):
    preset = make_tiny_preset()
    if "backbone" in options:
        preset = replace(preset, architecture=replace(preset.architecture, color=TrunkShape(64), depth=TrunkShape(64)))
    train(small, tmp_path / "run", preset=preset, epochs=4, weights="none", **options)
    run = open_run(tmp_path / "run")
    crops = run.load_crops(run.read_dataset(), "train")
    expected = run.network.run(crops.rgb, crops.normals)
    model = make_model(run, Recipe(target="cpu"), tmp_path)
    for backend in ("onnxruntime", "openvino"):
        found = Recognizer(model, backend).run(crops.rgb, crops.normals)
        assert np.linalg.norm(found["logits"] - expected["logits"]) < 0.15 * np.linalg.norm(expected["logits"])
        assert found["allowed"].shape == expected["allowed"].shape
    for name, images in (
        ("color", (crops.rgb, crops.normals[::-1].copy())),
        ("normals", (255 - crops.rgb, crops.normals)),
    ):
        assert np.array_equal(run.network.run(*images)["logits"], expected["logits"]) == (options.get("inputs") == name)
    assert compile_engine(make_model(run, Recipe(), tmp_path), library.import_tensorrt(rtx=True))


def test_a_network_that_ignores_depth_has_no_guard(small, tmp_path):
    options = {"preset": make_tiny_preset(), "epochs": 1, "weights": "none", "inputs": "color"}
    with pytest.raises(InputError, match="no depth guard"):
        train(small, tmp_path / "run", detector="guarded", **options)
    assert train(small, tmp_path / "run", **options).shares["certified"] == 0
    found = evaluate(tmp_path / "run", tmp_path / "out", threats=["normals"], crops=4, steps=1)
    assert any("it has no depth guard" in line for line in found.verdict)
    assert len({point.wrong_accepted["shipped"] for point in found.curves[0].points}) == 1
