"""A faulty CUDA graph is reported once and changes no result. A graph that differs only by rounding is used.

Each subclass of `Graph` below simulates one kind of fault on the CPU.
"""

import math
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from graph_double import Graph, simulate_gpu
from msgspec.structs import replace
from support import make_tiny_preset

from edge_rgbd.attacks import losses
from edge_rgbd.attacks.feasible_set import build_feasible_set
from edge_rgbd.attacks.surrogate import Surrogate, make_gradient_copy
from edge_rgbd.data.prepared import Crops
from edge_rgbd.model_format.contract import Thresholds
from edge_rgbd.models.network import Network
from edge_rgbd.models.rcfusion import RCFusion
from edge_rgbd.rejection.threats import Threat
from edge_rgbd.torch_support.cuda_graphs import CudaGraphCache
from edge_rgbd.torch_support.processes import SINGLE_PROCESS
from edge_rgbd.training.step import Step, choose_memory_format, fused_loss

NOTICE = "Continuing without CUDA graphs"
aten = torch.ops.aten
CROPS = Crops(
    *(np.random.default_rng(side).integers(0, 256, (16, side, side, 3), np.uint8) for side in (40, 32)),
    np.arange(16) % 3,
)


class FailsInForward(Graph):
    def permits(self, name, arguments):
        return name != "tanh"


class FailsInBackward(Graph):
    def permits(self, name, arguments):
        return name != "convolution_backward"


class CannotLaunch(Graph):
    def replay(self):
        super().replay()
        raise RuntimeError("CUDA error: out of memory")


class DoesNothing(Graph):
    def replay(self):
        pass


class IgnoresNewInputs(Graph):
    """Replays with the colour crops from the capture, which it recognises by their size as uint8 or as float32."""

    def replay(self):
        for storage, content in self.earlier.values():
            if storage.nbytes() in (CROPS.rgb[:4].size, 4 * CROPS.rgb[:4].size):
                storage.copy_(content)
        super().replay()


class GivesNan(Graph):
    def compute(self, function, arguments, options):
        results = function(*arguments, **options)
        return results * math.nan if function == aten.tanh.default else results


class SkipsTheCounters(Graph):
    """Does not increment batch norm's `num_batches_tracked`."""

    def compute(self, function, arguments, options):
        counts = function == aten.add_.Tensor and arguments[0].dtype == torch.int64
        return arguments[0] if counts else function(*arguments, **options)


class UpdatesVariancesTooFast(Graph):
    """Updates the running variances too far, by about 1% of their value, which is a fifth of their change."""

    def compute(self, function, arguments, options):
        if function == aten.native_batch_norm.default:
            mean = arguments[3].clone()
            function(*arguments[:6], 0.02, arguments[7])
            arguments[3].copy_(mean)
        return function(*arguments, **options)


class KeepsOldGradients(Graph):
    def compute(self, function, arguments, options):
        return arguments[0] if function == aten.zero_.default else function(*arguments, **options)


class HalvesOneGradient(Graph):
    def compute(self, function, arguments, options):
        if function == aten.add_.Tensor and arguments[0].shape == (8, 3, 7, 7):
            return function(*arguments, alpha=0.5)
        return function(*arguments, **options)


class RoundsDifferently(Graph):
    """Changes every value of every convolution's gradients by about one bf16 rounding step."""

    def compute(self, function, arguments, options):
        results, generator = function(*arguments, **options), torch.Generator().manual_seed(0)
        if function != aten.convolution_backward.default:
            return results
        return [x if x is None else x * (1 + 2**-7 * torch.randn(x.shape, generator=generator)) for x in results]


def make_rcfusion(**changes):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        rcfusion = RCFusion(replace(make_tiny_preset().architecture, **changes), 3)
    return rcfusion.to(memory_format=choose_memory_format(rcfusion, torch.device("cpu")))


def train_steps(**changes):
    """Return the loss, the gradients and the whole state after each of four steps."""
    rcfusion, generator, history = make_rcfusion(**changes), torch.Generator().manual_seed(0), []
    step = Step(rcfusion, fused_loss, make_tiny_preset().schedule, flip=True, processes=SINGLE_PROCESS)
    optimizer = torch.optim.SGD(rcfusion.parameters(), lr=0.01)
    for rows in np.arange(16).reshape(4, 4):
        loss = step(CROPS, rows, generator)
        optimizer.step()
        state = {name: x.clone() for name, x in rcfusion.state_dict().items()}
        history.append((loss, [x.grad.clone() for x in rcfusion.parameters()], state))
    return history


def attack_steps():
    """Return the losses and gradients at four points, of which the first two are the same."""
    network = make_gradient_copy(Network(make_rcfusion(), "abc", torch.eye(3, 64), Thresholds(score=1.0, guard=0.3)))
    images, rows = [torch.tensor(x[:4]) for x in (CROPS.rgb, CROPS.normals)], torch.arange(4)
    threat, goal = Threat(budget=8), losses.Goal(torch.eye(4, 3) == 0, network.thresholds)
    region = build_feasible_set(threat, images, torch.zeros(4, 2))
    objective = Surrogate(network, images, threat.attacked_inputs).make_objective(rows, region, losses.penalised, goal)
    return [objective(x, rows, gradient=True) for x in (region.clean, region.clean, region.lower, region.upper)]


@pytest.mark.parametrize(
    ("steps", "kind", "reason"),
    [
        (train_steps, FailsInForward, "tanh.default is not permitted"),
        (train_steps, FailsInBackward, "convolution_backward.default is not permitted"),
        (train_steps, CannotLaunch, "out of memory"),
        (train_steps, DoesNothing, "in output 0"),
        (train_steps, IgnoresNewInputs, "differs from the plain call"),
        (train_steps, GivesNan, "in output 0"),
        (train_steps, SkipsTheCounters, "in the buffer color.trunk.bn1.num_batches_tracked"),
        (train_steps, UpdatesVariancesTooFast, "in the buffer color.trunk.bn1.running_var"),
        (train_steps, KeepsOldGradients, "in the gradient of"),
        (train_steps, HalvesOneGradient, "in the gradient of color.trunk.conv1.weight"),
        (attack_steps, FailsInBackward, "convolution_backward.default is not permitted"),
        (attack_steps, DoesNothing, "in output 0"),
        (attack_steps, IgnoresNewInputs, "differs from the plain call"),
    ],
)
def test_a_faulty_graph_is_reported_once_and_changes_nothing(steps, kind, reason, capsys):
    expected = steps()
    with simulate_gpu(kind) as gpu:
        # A second cache, as in training's second stage, must neither try again nor repeat the notice.
        for _ in range(2):
            torch.testing.assert_close(steps(), expected, rtol=0, atol=0)
    (notice,) = capsys.readouterr().err.splitlines()
    assert notice.startswith(NOTICE)
    assert reason in notice
    assert gpu.captures == 1


@pytest.mark.parametrize("steps", [attack_steps, lambda: train_steps(manifold=True)], ids=["attack", "training"])
def test_a_graph_that_differs_by_rounding_is_used(steps, capsys):
    """The manifold mapping is the hard case: its bias precedes batch norm, so its gradient is only rounding error."""
    with simulate_gpu(RoundsDifferently) as gpu:
        steps()
    assert (gpu.replays, capsys.readouterr().err) == (3, "")


def test_a_graph_that_stores_a_python_value_from_its_capture_is_caught(capsys):
    cache = CudaGraphCache()
    with simulate_gpu():
        found = [cache.call(None, lambda x, n=n: (n * x,), torch.ones(1))[0].item() for n in (1, 2, 3)]
    assert found == [1, 2, 3]
    assert NOTICE in capsys.readouterr().err


@pytest.mark.parametrize(("kind", "is_faulty"), [(Graph, False), (DoesNothing, True)])
def test_nan_in_the_plain_call_neither_fails_a_graph_nor_passes_it(kind, is_faulty, capsys):
    cache, values = CudaGraphCache(), torch.tensor([[1.0], [math.nan], [math.inf], [4.0]])
    with simulate_gpu(kind):
        found = [cache.call(None, lambda x: (2 * x,), x)[0] for x in values]
    torch.testing.assert_close(torch.stack(found), 2 * values, equal_nan=True)
    assert (NOTICE in capsys.readouterr().err) == is_faulty


def test_a_checked_graph_is_replayed_without_calling_the_step():
    cache, calls = CudaGraphCache(), []
    with simulate_gpu():
        for value in range(6):
            assert (
                cache.call(None, lambda x: (calls.append(None) or 2 * x,), torch.tensor([1.0 * value]))[0] == 2 * value
            )
    # The step runs three times: for the warm-up, for the capture, and as the reference for the first replay.
    assert len(calls) == 3


@pytest.mark.parametrize("fault", ["out of memory", "replaces its .grad"])
def test_side_effects_happen_once_when_a_step_falls_back_from_a_graph(fault, capsys):
    def compute_final_state(mode):
        norm, calls = torch.nn.BatchNorm1d(1), []
        cache = CudaGraphCache(norm)

        def step(x):
            calls.append(loss := norm(x).exp().sum())
            if fault == "out of memory" and cache._captured and len(calls) == 3:
                raise torch.OutOfMemoryError(fault)
            norm.zero_grad(set_to_none=fault != "out of memory")
            loss.backward()
            return (loss.detach(),)

        with mode:
            for x in torch.arange(12.0).square().view(4, 3, 1):
                cache.call(None, step, x)
        return norm.state_dict(), norm.weight.grad

    torch.testing.assert_close(compute_final_state(simulate_gpu()), compute_final_state(nullcontext()))
    assert fault in capsys.readouterr().err


def test_a_fault_of_the_step_itself_is_raised_and_not_blamed_on_graphs(capsys):
    with simulate_gpu(), pytest.raises(RuntimeError, match="must match the size"):
        CudaGraphCache().call(None, lambda x: (x + torch.ones(3),), torch.ones(2))
    assert capsys.readouterr().err == ""
