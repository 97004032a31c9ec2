"""A backbone is one file in `models/backbones/`, or the name of a model in timm."""

import sys

import onnx
import pytest
import safetensors.torch
import timm
import torch
from support import make_backbone, make_tiny_preset

from edge_rgbd import InputError, load_run
from edge_rgbd.export.pipeline import export
from edge_rgbd.export.recipe import Recipe
from edge_rgbd.models import backbones
from edge_rgbd.models.architecture import TrunkShape
from edge_rgbd.training.train import train

# The source of a toy backbone. It has no pooling, batch norm or residual connection, so export cannot rely on those.
ONE_FILE = """
from torch import nn
from edge_rgbd.models.backbones.base import Backbone

class Plain(Backbone):
    def __init__(self, shape, architecture):
        super().__init__(shape, architecture)
        self.layers = nn.ModuleList([nn.Conv2d(3, 16, 4, 4), nn.Conv2d(16, 16, 2, 2)])
        self.taps = [(16, shape.input_px // 4), (16, shape.input_px // 8)]

    def forward(self, image, *, every_block=False):
        first = self.layers[0](image.to(self.layers[0].weight.dtype)).relu()
        return [first, self.layers[1](first).relu()]

BACKBONE = Plain
"""


@pytest.mark.parametrize("name", ["toy_plain", "test_resnet"])
def test_a_new_backbone_trains_and_exports_in_int8(name, data, tmp_path, monkeypatch):
    (tmp_path / "toy_plain.py").write_text(ONE_FILE)
    monkeypatch.setattr(backbones, "__path__", [*backbones.__path__, str(tmp_path)])
    monkeypatch.setitem(sys.modules, "edge_rgbd.models.backbones.toy_plain", None)
    del sys.modules["edge_rgbd.models.backbones.toy_plain"]
    summary = train(data, tmp_path / "run", preset=make_tiny_preset(), backbone=name, epochs=12, weights="none")
    assert summary.shares["correct"] > 0.6
    report = export(tmp_path / "run", tmp_path / "out", Recipe(precision="int8", backend="onnxruntime", attack_steps=2))
    assert report.passed, report.parity.failures

    graph = onnx.load(tmp_path / "out" / "model.onnx").graph
    dequantised = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    convolutions = [node for node in graph.node if node.op_type == "Conv"]
    assert len(convolutions) == sum(isinstance(x, torch.nn.Conv2d) for x in load_run(tmp_path / "run").modules())
    assert all(node.input[0] in dequantised and node.input[1] in dequantised for node in convolutions)


@pytest.mark.parametrize("name", ["mobilenetv4_conv_small_035", "test_vit"])
def test_a_timm_backbone_computes_what_timm_does_with_the_same_weights(name, tmp_path):
    reference = timm.create_model(name, **({"img_size": 64} if "vit" in name else {})).eval()
    safetensors.torch.save_file(reference.state_dict(), tmp_path / "w.safetensors")
    trunk, image = make_backbone(TrunkShape(64), backbone=name).eval(), torch.rand(2, 3, 64, 64)
    trunk.load_pretrained(str(tmp_path / "w.safetensors"))
    trunk.fold()
    mean, std = (torch.tensor(reference.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected = reference.forward_intermediates((image - mean) / std, intermediates_only=True)
    maps = trunk(image)
    assert [tuple(x.shape[1:3]) for x in maps] == trunk.taps
    torch.testing.assert_close(maps[-1], expected[-1])


def test_weights_of_another_model_are_refused(tmp_path):
    safetensors.torch.save_file(timm.create_model("test_vit").state_dict(), tmp_path / "w.safetensors")
    for name in ("test_resnet", "mobilenetv4_conv_small_035", "resnet18", "alexnet"):
        with pytest.raises(InputError, match=name):
            make_backbone(TrunkShape(64), backbone=name).load_pretrained(str(tmp_path / "w.safetensors"))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("resnet-18", {}, "unknown backbone"),
        ("base", {}, "unknown backbone"),
        ("test_resnet", {"manifold": True}, "--manifold"),
    ],
)
def test_an_unusable_backbone_gives_an_error_that_names_the_cause(name, changes, cause):
    with pytest.raises(InputError, match=cause):
        make_backbone(TrunkShape(64), backbone=name, **changes)


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv4", "test_vit"])
def test_the_form_for_attacks_has_the_same_outputs_and_input_gradients(name):
    trunk, image = make_backbone(TrunkShape(64), backbone=name), torch.rand(8, 3, 64, 64, requires_grad=True)
    for norm in (x for x in trunk.modules() if isinstance(x, torch.nn.BatchNorm2d)):
        norm.momentum = 1.0
    trunk(image)

    def compute_results():
        maps = trunk(image)
        return [*maps, *torch.autograd.grad(sum(x.square().mean() for x in maps), image)]

    trunk.eval().requires_grad_(False)
    expected = compute_results()
    trunk.fold()
    trunk.speed_up_input_gradients(torch.float32)
    for actual, reference in zip(compute_results(), expected, strict=True):
        assert (actual - reference).norm() < 0.02 * reference.norm()
