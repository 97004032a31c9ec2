"""The preset `accurate`. A tiny transformer with random weights replaces DINOv2."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from msgspec.structs import replace
from support import make_backbone, make_tiny_preset

from edge_rgbd import InputError, load_run
from edge_rgbd.attacks import losses
from edge_rgbd.attacks.feasible_set import build_feasible_set
from edge_rgbd.attacks.surrogate import Surrogate, make_gradient_copy
from edge_rgbd.data.synthetic import write_dataset
from edge_rgbd.export.model import make_model
from edge_rgbd.export.pipeline import export
from edge_rgbd.export.recipe import Recipe
from edge_rgbd.export.smoothing import apply_smoothquant
from edge_rgbd.model_format.editing import edit
from edge_rgbd.model_format.format_2 import read_teaching_info
from edge_rgbd.models.architecture import GeneralFeatures, TrunkShape
from edge_rgbd.models.backbones import resnet18, timm_models
from edge_rgbd.models.network import to_float_nchw
from edge_rgbd.models.pooling import CentreWeightedMean
from edge_rgbd.rejection.familiarity import make_nearest_centroid_head
from edge_rgbd.rejection.threats import Threat
from edge_rgbd.runs.plan import Adversary
from edge_rgbd.runs.run import open_run
from edge_rgbd.training.calibrate import calibrate
from edge_rgbd.training.planning import choose_preset
from edge_rgbd.training.presets import ACCURATE
from edge_rgbd.training.train import train

pytestmark = pytest.mark.slow

# These are far looser than any threshold that calibration would choose. The data has six classes.
LIMITS = {"score": 19.0, "guard": 6e-4 / 6}
TINY = replace(
    ACCURATE,
    architecture=replace(
        make_tiny_preset().architecture,
        color=TrunkShape(64),
        general=GeneralFeatures(backbone="test_vit", fused_weight=0.5),
    ),
    schedule=replace(ACCURATE.schedule, learning_rate=1e-2, trunk_rate=1.0, freeze_general=False, general_rate=0.03),
    few_examples=replace(ACCURATE.few_examples, score_threshold=LIMITS["score"], guard_share_of_chance=6e-4),
)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    directory = tmp_path_factory.mktemp("weights")
    for name, model in (("test_vit", timm.create_model("test_vit")), ("resnet18", torchvision.models.resnet18())):
        safetensors.torch.save_file(model.state_dict(), directory / f"{name}.safetensors")
    return str(directory)


@pytest.fixture(scope="module")
def trained(data, weights, tmp_path_factory):
    directory = tmp_path_factory.mktemp("accurate")
    train(data, directory, preset=TINY, weights=weights, epochs=6, trunk_epochs=0)
    return directory


def test_the_colour_backbone_keeps_its_weights_and_the_depth_backbone_does_not(trained, weights):
    rcfusion = load_run(trained).rcfusion
    for stream, shape, is_frozen in (
        (rcfusion.color, TINY.architecture.color, True),
        (rcfusion.depth, TINY.architecture.depth, False),
    ):
        start = make_backbone(shape, backbone=stream.backbone)
        start.load_pretrained(f"{weights}/{stream.backbone}.safetensors")
        same = [torch.equal(a, b) for a, b in zip(start.parameters(), stream.trunk.parameters(), strict=True)]
        assert set(same) == {is_frozen}


def test_on_a_small_set_the_label_is_that_of_the_nearest_centroid(trained):
    run = open_run(trained)
    crops = run.load_crops(run.read_dataset(), "test")
    outputs, centroids = (
        run.network.run(crops.rgb, crops.normals),
        run.network.scale_centroids(run.network.centroids).numpy(),
    )
    distances = np.linalg.norm(outputs["features"][:, None] - centroids, axis=2)
    assert len(set(distances.argmin(1))) > 1
    np.testing.assert_array_equal(outputs["logits"].argmax(1), distances.argmin(1))
    np.testing.assert_allclose(outputs["score"], distances.min(1), atol=1e-4)
    lengths = np.linalg.norm(np.concatenate([outputs["features"], centroids]), axis=1)
    np.testing.assert_allclose(lengths, 10 * np.hypot(1, TINY.few_examples.fused_weight), rtol=1e-4)


def test_the_nearest_centroid_head_allows_for_centroids_of_different_lengths():
    centroids = np.array([[1, 0], [5, 0], [0, 2]], np.float32)
    head, points = make_nearest_centroid_head(centroids), np.array([[2.9, 0], [3.1, 0], [0, 1]])
    assert (points @ head["classifier_weight"].T + head["classifier_bias"]).argmax(1).tolist() == [0, 1, 2]


def test_a_large_set_tunes_the_colour_backbone_slowly_and_keeps_its_fitted_thresholds(small, weights, tmp_path):
    summary = train(small, tmp_path / "run", preset=replace(TINY, min_steps=0), weights=weights, epochs=1)
    plan = open_run(tmp_path / "run").record.plan
    assert not plan.few_examples and plan.architecture.general.fused_weight == 0.5
    assert not plan.schedule.freeze_general
    start = make_backbone(TINY.architecture.color, backbone="test_vit")
    start.load_pretrained(f"{weights}/test_vit.safetensors")
    tuned = load_run(tmp_path / "run").rcfusion.color.trunk
    change = max((a - b).abs().max() for a, b in zip(start.parameters(), tuned.parameters(), strict=True))
    # Adam moves a weight by about the learning rate in each step, and there are two steps.
    assert 0 < change < 3 * plan.schedule.learning_rate * plan.schedule.general_rate
    assert not summary.loosened and summary.thresholds["score"] < LIMITS["score"]


def test_calibrating_again_keeps_the_limits_until_a_target_or_another_place_is_given(trained, data, tmp_path, cli):
    write_dataset(tmp_path / "site", scenes=10, seed=1)
    for number, (options, keeps) in enumerate(
        [({}, True), ({"data": data}, True), ({"false_reject": 0.1}, False), ({"data": tmp_path / "site"}, False)]
    ):
        copy = shutil.copytree(trained, tmp_path / str(number))
        summary = calibrate(copy, **options)
        assert (summary.thresholds.items() >= LIMITS.items()) == keeps == (summary.loosened == list(LIMITS)), options
        again = cli("calibrate", copy)
        assert ("loosened" in again.out) == keeps
        assert json.loads((copy / "run.json").read_text())["thresholds"] == summary.thresholds


def test_a_target_keeps_the_familiarity_cap_that_rejects_clutter(small, weights, tmp_path):
    """The cap is below the distance of most calibration crops, which would otherwise loosen the threshold past it."""
    cap, directory = 0.01, tmp_path / "run"
    preset = replace(TINY, few_examples=replace(TINY.few_examples, score_threshold=cap))
    summaries = [train(small, directory, preset=preset, weights=weights, epochs=1, false_reject=0.1)]
    summaries += [calibrate(directory, **target) for target in ({}, {"false_reject": 0}, {"wrong_accepted": 0.9})]
    write_dataset(tmp_path / "site", scenes=10, seed=1)
    assert calibrate(directory, data=tmp_path / "site", false_reject=0.1).thresholds["score"] > cap
    summaries.append(calibrate(directory, data=small))
    assert [(summary.thresholds["score"], summary.loosened) for summary in summaries] == [(cap, [])] * 5


def test_an_explicit_false_reject_rate_is_not_loosened(data, weights, tmp_path):
    summary = train(data, tmp_path, preset=TINY, weights=weights, epochs=1, false_reject=0.3)
    assert summary.calibration_rejected / summary.calibration_crops == pytest.approx(0.3, abs=0.04)


@pytest.mark.parametrize(
    "options",
    [
        {"inputs": "color"},
        {"inputs": "normals"},
        {"fusion": "none"},
        {"manifold": True},
        {"trunk_epochs": 1},
        {"weights": "none"},
        {"adversary": Adversary(budgets=(4,), inputs="both", steps=1)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_each_option_trains_a_run_that_opens_with_the_same_answers(options, small, weights, tmp_path):
    summary = train(small, tmp_path / "run", preset=TINY, epochs=1, **{"weights": weights} | options)
    again = calibrate(tmp_path / "run").thresholds
    assert again == {name: x and pytest.approx(x, rel=1e-5) for name, x in summary.thresholds.items()}
    has_general_features = options.get("inputs") != "normals" and "weights" not in options
    assert bool(summary.loosened) == has_general_features


def test_a_record_without_a_policy_derives_the_same_one_from_the_keys_of_format_2(trained, tmp_path):
    path = shutil.copytree(trained, tmp_path / "run") / "run.json"
    record = json.loads(path.read_text())
    assert record.pop("policy")["bounds"]["score"] == {"strictest": LIMITS["score"], "loosest": LIMITS["score"]}
    path.write_text(json.dumps(record))
    assert open_run(path.parent).record == open_run(trained).record


def test_a_stored_plan_keeps_its_key_for_the_familiarity_limit(trained):
    assert json.loads((trained / "run.json").read_text())["plan"]["few_examples"]["score"] == LIMITS["score"]


def test_another_backbone_replaces_only_the_colour_backbone_and_drops_dinov2s_threshold():
    preset = choose_preset("accurate", None, backbone="test_vit")
    assert (preset.architecture.general.backbone, preset.architecture.backbone) == ("test_vit", "resnet18")
    assert list(preset.few_examples.compute_bounds(6)) == ["guard", "patch"]
    assert choose_preset("accurate", None, backbone="dinov2") == ACCURATE


def test_one_file_initialises_the_backbone_that_it_fits_and_the_other_is_downloaded(
    small, weights, tmp_path, monkeypatch
):
    asked = []
    monkeypatch.setattr(
        timm_models, "download_weights", lambda x: asked.append(x) or Path(weights, "test_vit.safetensors")
    )
    monkeypatch.setattr(resnet18, "download_weights", None)
    train(small, tmp_path / "run", preset=TINY, weights=f"{weights}/resnet18.safetensors", epochs=1)
    assert asked == ["timm/test_vit.r160_in1k"]
    safetensors.torch.save_file({"other": torch.zeros(1)}, tmp_path / "other.safetensors")
    with pytest.raises(InputError, match="not resnet18 weights"):
        train(small, tmp_path / "other", preset=TINY, weights=str(tmp_path / "other.safetensors"))


@pytest.mark.parametrize("inputs", ["color", "normals", "both"])
def test_attacks_get_the_networks_own_loss_and_gradient(inputs, trained):
    run = open_run(trained)
    crops, threat = run.load_crops(run.read_dataset(), "test")[:4], Threat(budget=4, inputs=inputs)
    images = [torch.tensor(x) for x in (crops.rgb, crops.normals)]
    goal = losses.Goal(~torch.eye(6, dtype=torch.bool)[crops.labels], run.record.thresholds)
    region, rows = build_feasible_set(threat, images, torch.zeros(4, 2)), torch.arange(4)
    surrogate = Surrogate(make_gradient_copy(run.network, exact=True), images, threat.attacked_inputs)
    loss, gradient = surrogate.make_objective(rows, region, losses.margin, goal)(region.clean, rows, gradient=True)

    pixels = [x.float().requires_grad_() for x in images]
    expected = losses.margin(run.network, run.network(*map(to_float_nchw, pixels)), goal)
    expected.sum().backward()
    reference = torch.cat([pixels[index].grad.flatten(1) for index in threat.attacked_inputs], dim=1)
    torch.testing.assert_close(loss, expected, atol=1e-3, rtol=1e-3)
    assert torch.cosine_similarity(gradient, reference, eps=1e-20).min() > 0.99


@pytest.mark.parametrize("target", ["cpu", "tensorrt"])
def test_int8_quantises_a_transformers_linear_layers_and_keeps_the_limits(target, trained, tmp_path):
    run = open_run(trained)
    model = make_model(run, Recipe(target=target, precision="int8"), tmp_path)
    graph = onnx.load_from_string(model.content).graph
    dequantised = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    trunk = [node for node in graph.node if node.name.startswith("rcfusion.color.trunk")]
    in_int8 = [node.op_type for node in trunk if dequantised.intersection(node.input)]
    linear_layers = sum(isinstance(x, torch.nn.Linear) for x in run.network.rcfusion.color.trunk.modules())
    assert in_int8 == ["MatMul"] * linear_layers
    assert model.info.thresholds.items() >= LIMITS.items()
    inferred = onnx.shape_inference.infer_shapes(onnx.load_from_string(model.content))
    types = {value.name: value.type.tensor_type.elem_type for value in inferred.graph.value_info}
    unquantised = [node for node in trunk if node.op_type != "Cast" and not dequantised.intersection(node.input)]
    float_types = {types[node.output[0]] for node in unquantised} - {onnx.TensorProto.INT64, onnx.TensorProto.BOOL}
    assert float_types == {onnx.TensorProto.FLOAT16 if target == "tensorrt" else onnx.TensorProto.FLOAT}
    assert model.info.policy == run.record.policy
    _, inferred = read_teaching_info(edit(model, replace(model.info, heads=None)))
    assert (model.info.heads.classifier, inferred.classifier) == ("nearest_centroid", "nearest_centroid")
    assert inferred.feature_norm == pytest.approx(model.info.heads.feature_norm, rel=1e-3)


def test_smoothing_evens_out_a_large_channel_and_changes_no_output(trained):
    run = open_run(trained)
    crops, path = run.load_crops(run.read_dataset(), "test"), "rcfusion.color.trunk.model.model.blocks.0"
    run.network.get_submodule(f"{path}.norm2").weight.data[0] = 400
    spreads, logits = [], []
    for network, layer in ((run.network, "mlp.fc1"), (apply_smoothquant(run.network, crops), "mlp.fc1.1")):
        inputs = []
        network.get_submodule(f"{path}.{layer}").register_forward_pre_hook(lambda _, x, seen=inputs: seen.append(x[0]))
        logits.append(network.run(crops.rgb, crops.normals)["logits"])
        peaks = torch.cat(inputs).abs().amax((0, 1))
        spreads.append(peaks.max() / peaks.median())
    assert spreads[1] < spreads[0] / 5
    np.testing.assert_allclose(*logits, atol=1e-3)


def test_the_exported_graph_passes_the_parity_gate(trained, tmp_path):
    report = export(trained, tmp_path, Recipe(precision="fp32", backend="onnxruntime", attack_steps=2))
    assert report.passed, report.parity.failures


def test_dinov2s_last_tap_is_the_patch_tokens_that_timm_returns(tmp_path):
    reference = timm.create_model("vit_small_patch14_dinov2", img_size=84).eval()
    torch.nn.init.normal_(reference.norm.weight)
    safetensors.torch.save_file(reference.state_dict(), tmp_path / "w.safetensors")
    ours, image = make_backbone(TrunkShape(84), backbone="dinov2").eval(), torch.rand(2, 3, 84, 84)
    ours.load_pretrained(str(tmp_path / "w.safetensors"))
    assert ours.taps == [(384, 6)] * 4
    expected = reference.forward_features((image - ours.mean) / ours.std)[:, 1:]
    torch.testing.assert_close(ours(image)[-1].flatten(2).mT, expected)


def test_the_corners_of_a_crop_count_for_little():
    feature_map = torch.zeros(1, 2, 6, 6)
    feature_map[0, 0, 2:4, 2:4] = feature_map[0, 1, ::5, ::5] = 1
    centre, corners = CentreWeightedMean(6)(feature_map)[0].tolist()
    assert 0 < corners < 0.05 * centre
    torch.testing.assert_close(CentreWeightedMean(6)(torch.ones(1, 1, 6, 6)), torch.ones(1, 1))
