"""The kernelised manifold mapping layer computes the published formula, and can be trained and exported."""

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
import torchvision
from support import make_backbone, make_tiny_preset
from torch.utils._python_dispatch import TorchDispatchMode

from edge_rgbd.evaluation.evaluate import evaluate
from edge_rgbd.export.pipeline import export
from edge_rgbd.export.recipe import Recipe
from edge_rgbd.models.architecture import TrunkShape
from edge_rgbd.models.manifold import FoldedMapping, ManifoldMapping
from edge_rgbd.runs.run import load_run
from edge_rgbd.training.train import train


def make_perturbed_mapping(channels, spread=0.3):
    """Return a mapping whose parameters have Gaussian noise added, as a substitute for training."""
    mapping = ManifoldMapping(channels, scale=1 / channels)
    for parameter in mapping.parameters():
        parameter.data += spread * torch.randn_like(parameter)
    return mapping.requires_grad_(False)


def test_the_mapping_computes_the_published_formula():
    mapping, features = make_perturbed_mapping(5), torch.rand(2, 5, 3, 4)
    factor, centres, widths, mix, bias = (
        x.double().numpy() for x in (mapping.factor, mapping.centres, mapping.widths, mapping.mix, mapping.bias)
    )
    psi, expected = np.linalg.inv(factor.T @ factor), np.empty(features.shape)
    for n, y, x in np.ndindex(2, 3, 4):
        f = features[n, :, y, x].double().numpy()
        phi = [np.exp(-beta * (f - c) @ np.linalg.solve(psi, f - c)) for beta, c in zip(widths, centres, strict=True)]
        expected[n, :, y, x] = mix @ phi + bias
    assert expected.std((0, 2, 3)).min() > 0.01
    with torch.autocast("cpu", torch.bfloat16):
        for layer in (mapping, FoldedMapping(mapping)):
            np.testing.assert_allclose(layer(features), expected, atol=2e-6)


def test_the_mapping_has_the_authors_initial_values_and_its_metric_stays_positive_definite():
    fresh, perturbed = ManifoldMapping(6), make_perturbed_mapping(6, spread=3)
    assert torch.equal(fresh.factor, torch.eye(6))
    assert fresh.widths.tolist() == [2] * 6
    assert perturbed.widths.min() > 0
    assert torch.linalg.svdvals(perturbed.factor.double()).min() > 0


def test_no_intermediate_tensor_is_larger_than_the_feature_map():
    sizes = []

    class RecordSizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            sizes.extend(x.numel() for x in (result if isinstance(result, tuple) else [result]) if torch.is_tensor(x))
            return result

    features = torch.rand(2, 32, 8, 8, requires_grad=True)
    with RecordSizes():
        ManifoldMapping(32)(features).sum().backward()
    assert max(sizes) == features.numel()


def test_new_mappings_leave_a_pretrained_backbone_unchanged_but_receive_gradients(tmp_path):
    weights, image = torchvision.models.resnet18().state_dict(), torch.rand(2, 3, 64, 64)
    safetensors.torch.save_file(weights, tmp_path / "w.safetensors")
    plain, mapped = (make_backbone(TrunkShape(64), taps="blocks", manifold=x).eval() for x in (False, True))
    for trunk in (plain, mapped):
        trunk.load_pretrained(str(tmp_path / "w.safetensors"))
    torch.testing.assert_close(mapped(image), plain(image), atol=0, rtol=0)
    mapped.train()(image)[-1].square().mean().backward()
    assert len(mapped.mappings) == 8
    assert all(mapping.mix.grad.abs().max() > 1e-7 for mapping in mapped.mappings)


@pytest.fixture(scope="module")
def mapped_run(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("manifold")
    train(data, directory, preset=make_tiny_preset(), epochs=20, weights="none", manifold=True, device="cpu")
    assert all(x.mix.abs().max() > 0.01 for x in load_run(directory).rcfusion.depth.trunk.mappings)
    return directory


@pytest.mark.parametrize(
    ("target", "precision"), [("tensorrt", "fp32"), ("tensorrt", "fp16"), ("tensorrt", "int8"), ("cpu", "int8")]
)
def test_a_network_with_mappings_exports_with_their_distances_in_fp32(mapped_run, tmp_path, target, precision):
    report = export(mapped_run, tmp_path, Recipe(target=target, precision=precision, attack_steps=5))
    assert report.passed, report.parity.failures
    assert (report.tensorrt is not None) == (target == "tensorrt")
    graph = onnx.shape_inference.infer_shapes(onnx.load(report.model)).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    producers = {name: node for node in graph.node for name in node.output}
    kernels = [node for node in graph.node if node.op_type == "Exp"]
    assert len(kernels) == 4
    for node in kernels:
        for operator in ("Sub", "Conv", "Conv"):
            assert types[node.input[0]] == onnx.TensorProto.FLOAT
            node = producers[node.input[0]]
            assert node.op_type == operator
        assert node.input[1] not in producers
    if target == "cpu":
        found = evaluate(mapped_run, tmp_path / "out", model=report.model, threats=["normals"], crops=4, steps=3)
        assert all(check.passed for check in found.self_checks[:2])
