"""The network's layers match PyTorch's and torchvision's, and its reject rule matches the documentation."""

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from support import make_backbone
from torch import nn

from edge_rgbd import InputError, load_run
from edge_rgbd.errors import UnavailableError
from edge_rgbd.models.architecture import TrunkShape
from edge_rgbd.models.gru import UnrolledGRU
from edge_rgbd.models.network import to_float_nchw
from edge_rgbd.models.rcfusion import RCFusion
from edge_rgbd.training.presets import PAPER


@pytest.mark.parametrize("length", [1, 9])
def test_the_unrolled_gru_matches_nn_gru(length):
    reference, ours = nn.GRU(12, 5, batch_first=True), UnrolledGRU(12, 5)
    ours.from_input.weight, ours.from_input.bias = reference.weight_ih_l0, reference.bias_ih_l0
    ours.from_state.weight, ours.from_state.bias = reference.weight_hh_l0, reference.bias_hh_l0
    steps = torch.randn(4, length, 12)
    torch.testing.assert_close(ours(steps), reference(steps)[1][0])


def test_the_paper_preset_has_the_papers_parameter_count():
    with torch.device("meta"):
        network = RCFusion(PAPER.architecture, 51)
    sizes = {name: parameter.numel() for name, parameter in network.named_parameters()}
    assert len(network.color.projections) == len(network.depth.projections) == 9
    assert round(sum(sizes.values()) / 1e6) == 72
    assert round(sum(size for name, size in sizes.items() if "projections" in name) / 1e6) == 49


def test_a_loaded_trunk_computes_what_torchvision_does(tmp_path):
    reference = torchvision.models.resnet18().eval()
    safetensors.torch.save_file(reference.state_dict(), tmp_path / "w.safetensors")
    trunk = make_backbone(TrunkShape(160), taps="blocks").eval()
    trunk.load_pretrained(str(tmp_path / "w.safetensors"))

    image = torch.rand(1, 3, 160, 160)
    normalised = torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])(image)
    expected = nn.Sequential(*list(reference.children())[:6])(normalised)
    # The two normalisations make zero padding a slightly different grey, so compare only the middle of the map.
    torch.testing.assert_close(trunk(image)[4][..., 8:12, 8:12], expected[..., 8:12, 8:12], atol=1e-3, rtol=1e-3)


def test_pruning_drops_the_channels_whose_batch_norm_scale_is_zero(tmp_path):
    weights = torchvision.models.resnet18().state_dict()
    for name, tensor in weights.items():
        if name.startswith("layer2") and name.endswith(("bn1.weight", "bn2.weight", "downsample.1.weight")):
            tensor[::2] = 0
    whole, pruned = (make_backbone(TrunkShape(32, (64, width), (2, 2))).eval() for width in (128, 64))
    safetensors.torch.save_file(weights, tmp_path / "w.safetensors")
    for trunk in (whole, pruned):
        trunk.load_pretrained(str(tmp_path / "w.safetensors"))
    image = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(pruned(image)[-1], whole(image)[-1][:, 1::2], atol=1e-4, rtol=1e-4)


def test_a_loaded_alexnet_computes_what_torchvision_does(monkeypatch):
    reference = torchvision.models.alexnet().eval()
    # The download itself is torchvision's, and is replaced here.
    monkeypatch.setattr(torchvision.models.AlexNet_Weights, "get_state_dict", lambda *a, **k: reference.state_dict())
    trunk = make_backbone(TrunkShape(224), backbone="alexnet")
    trunk.load_pretrained("imagenet")
    image = torch.rand(1, 3, 224, 224)
    expected = reference.features[:12](
        torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])(image)
    )
    maps = trunk(image)
    assert [tuple(x.shape[1:3]) for x in maps] == trunk.taps
    torch.testing.assert_close(maps[-1][..., 5:8, 5:8], expected[..., 5:8, 5:8], atol=1e-5, rtol=1e-3)


def test_pickled_weights_are_refused(tmp_path):
    torch.save({}, tmp_path / "w.pth")
    with pytest.raises(InputError, match="never loaded"):
        make_backbone(TrunkShape(32)).load_pretrained(str(tmp_path / "w.pth"))


def test_a_failed_download_names_the_alternatives(monkeypatch):
    def unreachable(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", unreachable)
    with pytest.raises(UnavailableError, match=r"no route.*--weights FILE.*--weights none"):
        make_backbone(TrunkShape(32)).load_pretrained("imagenet")


def test_the_reject_rule_is_the_documented_one(run, crops):
    network = load_run(run)
    out = network.run(crops.rgb, crops.normals)
    label, rows = out["logits"].argmax(1), np.arange(len(crops))
    distance = np.linalg.norm(out["features"] - network.centroids.numpy()[label], axis=1)
    np.testing.assert_allclose(out["score"], distance, atol=1e-5)
    np.testing.assert_array_equal(out["allowed"], out["depth_probs"] >= network.thresholds["guard"])
    accepted = (out["score"] <= network.thresholds["score"]) & out["allowed"][rows, label]
    np.testing.assert_array_equal(out["reject"], ~accepted)
    np.testing.assert_array_equal(out["certified"], accepted & (out["allowed"].sum(1) == 1))
    assert 0 < out["reject"].sum() < len(crops)
    assert 0 < out["certified"].sum() < accepted.sum()


def test_missing_depth_allows_no_class_and_nan_inputs_are_rejected(run, crops):
    network = load_run(run)
    rgb, normals = to_float_nchw(torch.tensor(crops.rgb[:8])), to_float_nchw(torch.tensor(crops.normals[:8]))
    assert not network(rgb, 0 * normals).allowed.any()
    assert network(rgb * torch.nan, normals).reject.all()
    assert network(rgb, normals * torch.nan).reject.all()


def test_folding_batch_norm_for_inference_keeps_the_logits(run, crops):
    network = load_run(run)
    folded = network.copy_for_inference()
    assert not any(isinstance(module, nn.BatchNorm2d) for module in folded.modules())
    expected, found = (n.run(crops.rgb, crops.normals)["logits"] for n in (network, folded))
    np.testing.assert_allclose(found, expected, atol=1e-4)
