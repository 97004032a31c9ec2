"""A classifier that implements only `forward` can be attacked and exported like RCFusion."""

import numpy as np
import pytest
import torch
from torch import nn

from edge_rgbd.attacks import losses
from edge_rgbd.attacks.feasible_set import build_feasible_set
from edge_rgbd.attacks.surrogate import Surrogate, make_gradient_copy
from edge_rgbd.data.prepared import Crops
from edge_rgbd.export.precision import make_graph
from edge_rgbd.model_format.contract import Thresholds
from edge_rgbd.models.classifier import Classifier
from edge_rgbd.models.network import Network, to_float_nchw
from edge_rgbd.rejection.threats import Threat
from edge_rgbd.runtime.backends.onnxruntime import open_session
from edge_rgbd.runtime.verify import check_contract

CROPS = Crops(*np.random.default_rng(0).integers(0, 256, (2, 6, 8, 8, 3), np.uint8), np.arange(6) % 3)


class EarlyFusion(Classifier):
    input_px, feature_count = (8, 8), 5

    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Conv2d(6, 8, 3), nn.ReLU(), nn.Conv2d(8, 5, 6), nn.Flatten())
        self.head = nn.Linear(5, 3)

    def forward(self, rgb, normals):
        features = self.trunk(torch.cat([rgb, normals], dim=1))
        return self.head(features), features


@pytest.fixture(scope="module")
def network():
    return Network(EarlyFusion(), "abc", torch.rand(3, 5), Thresholds(score=1.0, guard=None))


@pytest.mark.parametrize(
    ("target", "precision", "tolerance"), [("cpu", "fp32", 1e-5), ("tensorrt", "fp16", 1e-2), ("tensorrt", "int8", 0.1)]
)
def test_the_exported_logits_are_the_modules_own(network, target, precision, tolerance):
    model = make_graph(network, target, precision, CROPS)
    check_contract(model)
    session = open_session(model.SerializeToString(), cuda=False, int8_kernels=False)
    logits, certified = session.run(["logits", "certified"], {"rgb": CROPS.rgb, "normals": CROPS.normals})
    expected, _ = network.rcfusion(*(to_float_nchw(torch.tensor(x)) for x in (CROPS.rgb, CROPS.normals)))
    np.testing.assert_allclose(logits, expected.detach(), atol=tolerance)
    assert not certified.any()


def test_a_colour_attack_gets_the_modules_own_gradient(network):
    images, threat, rows = [torch.tensor(x) for x in (CROPS.rgb, CROPS.normals)], Threat(budget=4), torch.arange(6)
    goal = losses.Goal(~torch.eye(3, dtype=torch.bool)[CROPS.labels], network.thresholds)
    region = build_feasible_set(threat, images, torch.zeros(6, 2))
    objective = Surrogate(make_gradient_copy(network), images, threat.attacked_inputs).make_objective
    _, gradient = objective(rows, region, losses.margin, goal)(region.clean, rows, gradient=True)

    rgb = images[0].float().requires_grad_()
    losses.margin(network, network(to_float_nchw(rgb), to_float_nchw(images[1])), goal).sum().backward()
    torch.testing.assert_close(gradient, rgb.grad.flatten(1), atol=1e-6, rtol=1e-3)
