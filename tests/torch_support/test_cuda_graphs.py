"""Training and attacks give the same results with simulated CUDA graphs as they do without graphs."""

from contextlib import contextmanager, nullcontext
from itertools import product

import torch
from graph_double import simulate_gpu
from support import make_tiny_preset

from edge_rgbd import load_run
from edge_rgbd.attacks import losses
from edge_rgbd.attacks.defences import ModelUnderTest
from edge_rgbd.attacks.feasible_set import build_feasible_set
from edge_rgbd.attacks.judge import Judge
from edge_rgbd.attacks.suite import STRONGEST, Attacker, make_paper_attack
from edge_rgbd.attacks.surrogate import Surrogate, make_gradient_copy
from edge_rgbd.model_format.contract import Thresholds
from edge_rgbd.rejection.threats import Threat
from edge_rgbd.torch_support.cuda_graphs import CudaGraphCache
from edge_rgbd.training.train import train


@contextmanager
def with_graphs():
    """Simulate CUDA graphs, and assert that they were replayed and that none failed."""
    with simulate_gpu() as gpu:
        yield
        assert not CudaGraphCache._failed
    assert gpu.replays > 10


def test_training_with_graphs_gives_the_same_weights(small, tmp_path):
    options = {"epochs": 2, "trunk_epochs": 2, "batch_size": 8, "manifold": True, "weights": "none", "device": "cpu"}
    for name, mode in (("plain", nullcontext()), ("replayed", with_graphs())):
        with mode:
            train(small, tmp_path / name, preset=make_tiny_preset(), **options)
    torch.testing.assert_close(*(load_run(tmp_path / name).state_dict() for name in ("plain", "replayed")))


def test_attacks_with_graphs_give_the_same_examples(run, crops):
    network, found = load_run(run), []
    tested = ModelUnderTest(network.copy_for_inference().run, network.thresholds, 2 * network.thresholds["score"], 0.6)
    for mode in (nullcontext(), with_graphs()):
        attack_network, examples = make_gradient_copy(network), []
        with mode:
            for number, inputs in enumerate(["color", "both", "normals", "color"]):
                judge = Judge([tested], crops[8 * number :][:8], Threat(budget=6, inputs=inputs), class_count=6)
                Attacker(attack_network, judge).run(
                    [*STRONGEST, make_paper_attack(judge.threat, adaptive=True)], steps=3
                )
                examples += [torch.tensor(judge.examples.rgb), torch.tensor(judge.examples.normals)]
        found.append(examples)
    torch.testing.assert_close(*found)


def test_a_graph_is_reused_only_for_the_same_loss_and_thresholds(run, crops):
    images, threat, rows = [torch.tensor(x[:4]) for x in (crops.rgb, crops.normals)], Threat(budget=8), torch.arange(4)
    region, target_mask = (
        build_feasible_set(threat, images, torch.zeros(4, 2)),
        torch.arange(6) != torch.tensor(crops.labels[:4, None]),
    )
    found = []
    for mode in (nullcontext(), with_graphs()):
        surrogate = Surrogate(make_gradient_copy(load_run(run)), images, threat.attacked_inputs)
        cases = product(
            range(4),
            (losses.centroid, losses.penalised),
            (Thresholds(score=0.1, guard=None), Thresholds(score=1, guard=0.5)),
        )
        objectives = (
            surrogate.make_objective(rows, region, loss, losses.Goal(target_mask, limits)) for _, loss, limits in cases
        )
        with mode:
            found.append([objective(region.clean, rows, gradient=True) for objective in objectives])
    torch.testing.assert_close(*found)
