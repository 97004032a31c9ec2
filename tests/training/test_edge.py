"""The preset `edge` at its full size, with a MobileNetV4 whose weights are random, and what its model file holds."""

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from support import make_backbone, make_scene

from edge_rgbd import Frame, InputError, Recognizer
from edge_rgbd.data.synthetic import CAMERA
from edge_rgbd.export import quantize
from edge_rgbd.export.model import make_model
from edge_rgbd.export.pipeline import export
from edge_rgbd.export.recipe import Recipe
from edge_rgbd.model_format.editing import edit, read_heads
from edge_rgbd.model_format.stored_examples import read_examples
from edge_rgbd.models.architecture import TrunkShape
from edge_rgbd.runs.run import open_run
from edge_rgbd.runtime.backends.tensorrt import library
from edge_rgbd.runtime.backends.tensorrt.compile import compile_engine
from edge_rgbd.training.train import train
from edge_rgbd.vision.crops import cut

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def mobilenet():
    """A random MobileNetV4 with uneven channels, whose batch norms have the statistics of smooth images."""
    model = timm.create_model("mobilenetv4_conv_small")
    for norm in (x for x in model.modules() if isinstance(x, torch.nn.BatchNorm2d)):
        torch.nn.init.uniform_(norm.weight, 0.2, 1)
        torch.nn.init.uniform_(norm.bias, 0, 1)
        norm.momentum = 1.0
    model(torch.nn.functional.interpolate(torch.randn(32, 3, 6, 6), size=96, mode="bilinear"))
    return model.eval()


@pytest.fixture(scope="module")
def weights(mobilenet, tmp_path_factory):
    directory = tmp_path_factory.mktemp("weights")
    for name, model in (("mobilenetv4", mobilenet), ("resnet18", torchvision.models.resnet18())):
        safetensors.torch.save_file(model.state_dict(), directory / f"{name}.safetensors")
    return directory


@pytest.fixture(scope="module")
def trained(data, weights, tmp_path_factory):
    directory = tmp_path_factory.mktemp("edge")
    train(data, directory, preset="edge", weights=str(weights), epochs=3)
    return open_run(directory)


@pytest.fixture(scope="module")
def recognizer(trained, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    report = export(trained.directory, directory, Recipe(precision="fp32", backend="onnxruntime", attack_steps=2))
    assert report.passed, report.parity.failures
    return Recognizer(directory, "onnxruntime")


def test_the_last_tap_is_what_timms_classifier_reads_although_channels_are_rescaled(mobilenet, weights):
    # At 64 pixels the last feature map has 2x2 cells, which the window weighs equally.
    ours, image = make_backbone(TrunkShape(64), backbone="mobilenetv4").eval(), torch.rand(2, 3, 64, 64)
    ours.load_pretrained(str(weights / "mobilenetv4.safetensors"))
    expected = mobilenet.forward_head(mobilenet.forward_features((image - ours.mean) / ours.std), pre_logits=True)
    torch.testing.assert_close(ours(image)[-1].flatten(1), expected, atol=1e-3, rtol=1e-3)
    assert not torch.equal(ours.model.network.blocks[2][0].pw_proj.bn.weight, mobilenet.blocks[2][0].pw_proj.bn.weight)


def test_the_centroids_are_the_means_of_the_features_output(trained, recognizer):
    crops = trained.load_crops(trained.read_dataset(), "train")
    features = recognizer.run(crops.rgb, crops.normals)["features"]
    means = [features[crops.labels == label].mean(0) for label in range(6)]
    np.testing.assert_allclose(trained.network.centroids, means, atol=1e-3)


@pytest.mark.parametrize("factor", [0.4, 3])
def test_the_same_shape_at_another_scale_has_the_wrong_size(recognizer, factor):
    shown = make_scene(100)
    found = next(x for x in recognizer.detect(Frame(shown.rgb, shown.depth_mm, CAMERA)) if not x.rejected)
    rgb, depth_mm = cut(shown.rgb, found.box, 0), factor * cut(shown.depth_mm, found.box, 0).astype(np.float32)
    scaled = recognizer.classify(rgb, depth_mm, CAMERA)
    assert (scaled.candidate, scaled.reason, scaled.certified) == (found.label, "wrong size", False)
    # Prepared inputs have no scale, so only the graph's checks apply to them.
    assert recognizer.predict(*(x[None] for x in recognizer.prepare(rgb, depth_mm, CAMERA)))[0].label == found.label


def test_the_heads_can_be_fitted_again_from_the_stored_examples(trained, recognizer):
    examples, heads = read_examples(recognizer.model), read_heads(recognizer.model)
    for is_calibration in (False, True):
        counts = np.bincount(examples["labels"][examples["is_calibration"] == is_calibration])
        assert len(counts) == 6 and 0 < counts.min() <= counts.max() <= 16
    assert examples["has_depth"].all() and (examples["size"] > 0).all()

    crops, rows = trained.load_crops(trained.read_dataset(), "test"), ~examples["is_calibration"]
    outputs = recognizer.run(crops.rgb, crops.normals)
    logits = outputs["depth_features"] @ heads["depth_head_weight"].T + heads["depth_head_bias"]
    np.testing.assert_allclose(torch.tensor(logits).softmax(1), outputs["depth_probs"], atol=1e-4)
    weight = np.linalg.pinv(examples["depth_features"][rows], 1e-2) @ np.eye(6)[examples["labels"][rows]]
    refitted = edit(
        recognizer.model, recognizer.info, heads={"depth_head_weight": weight.T, "depth_head_bias": np.zeros(6)}
    )
    assert (Recognizer(refitted).run(crops.rgb, crops.normals)["depth_probs"].argmax(1) == crops.labels).mean() > 0.6
    assert refitted.encoded_examples == recognizer.model.encoded_examples
    with pytest.raises(InputError, match="metadata is damaged"):
        read_examples(edit(refitted, refitted.info, encoded_examples="AAAA"))


def test_no_colour_reaches_the_depth_features(trained, recognizer):
    crops = trained.load_crops(trained.read_dataset(), "test")[:4]
    before, after = (recognizer.run(rgb, crops.normals) for rgb in (crops.rgb, 255 - crops.rgb))
    np.testing.assert_array_equal(before["depth_features"], after["depth_features"])
    assert not np.allclose(before["features"], after["features"], atol=0.01)


def test_careful_rounding_lowers_the_int8_error_of_the_features(trained, tmp_path, monkeypatch):
    crops = trained.load_crops(trained.read_dataset(), "test")
    expected = trained.network.run(crops.rgb, crops.normals)["features"]

    def error():
        model = make_model(trained, Recipe(target="cpu", range_crops=64), tmp_path)
        return np.linalg.norm(Recognizer(model, "onnxruntime").run(crops.rgb, crops.normals)["features"] - expected)

    careful = error()
    monkeypatch.setattr(quantize, "round_convolutions", lambda *_: None)
    assert careful < 0.9 * error()


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_tensorrt_compiles_it(precision, trained, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    model = make_model(trained, Recipe(precision=precision, range_crops=16), tmp_path)
    assert len(compile_engine(model, library.import_tensorrt(rtx=True))) > len(model.content) / 10
