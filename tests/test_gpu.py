"""Training, attacks and the CUDA driver calls, on a real GPU. Only the last test needs TensorRT."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from support import make_tiny_preset

from edge_rgbd import Recognizer, load_run
from edge_rgbd.attacks import losses
from edge_rgbd.attacks.feasible_set import build_feasible_set
from edge_rgbd.attacks.surrogate import Surrogate, make_gradient_copy
from edge_rgbd.evaluation.cka import cka
from edge_rgbd.evaluation.evaluate import evaluate
from edge_rgbd.export.pipeline import export
from edge_rgbd.export.recipe import Recipe
from edge_rgbd.model_format.contract import REQUIRED_OUTPUTS
from edge_rgbd.rejection.threats import Threat
from edge_rgbd.runs.plan import Adversary
from edge_rgbd.runtime.backends.tensorrt import library
from edge_rgbd.runtime.backends.tensorrt.runner import TensorRtBackend
from edge_rgbd.torch_support.cuda_graphs import CudaGraphCache
from edge_rgbd.training.presets import PRESETS
from edge_rgbd.training.train import train

pytestmark = pytest.mark.gpu


@pytest.fixture
def replays(monkeypatch):
    """A list that grows by one with each replay of a CUDA graph. The test fails if CUDA graphs get disabled."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: seen.append(replay(graph)))
    monkeypatch.setattr(CudaGraphCache, "_failed", False)
    yield seen
    assert not CudaGraphCache._failed, (
        "CUDA graphs were disabled after a failure; the captured standard error has the reason"
    )


@pytest.fixture
def fp32(monkeypatch):
    """Turn off bf16 and TF32, so that results on the GPU can be compared with those on the CPU."""
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("trunk_epochs", [0, 1])
def test_training_with_cuda_graphs_gives_the_same_weights_as_the_cpu(small, tmp_path, fp32, replays, trunk_epochs):
    options = {"epochs": 2, "batch_size": 8, "learning_rate": 1e-3, "trunk_epochs": trunk_epochs, "manifold": True}
    for device in ("cpu", "cuda"):
        train(small, tmp_path / device, preset=make_tiny_preset(), weights="none", device=device, **options)
    assert len(replays) >= 8
    torch.testing.assert_close(*(load_run(tmp_path / x).state_dict() for x in ("cuda", "cpu")), atol=3e-3, rtol=3e-3)


@pytest.mark.parametrize("inputs", ["color", "normals", "both"])
def test_attack_gradients_from_cuda_graphs_match_the_cpu_as_inputs_and_losses_change(run, crops, fp32, replays, inputs):
    threat, found = Threat(budget=8, inputs=inputs), {"cpu": [], "cuda": []}
    for device, results in found.items():
        network = make_gradient_copy(load_run(run).to(device), exact=True)
        for turn in range(6):
            *images, labels = (torch.tensor(x, device=device) for x in vars(crops[turn:][:21]).values())
            goal = losses.Goal(torch.arange(6, device=device) != labels[:, None], network.thresholds)
            region, rows = build_feasible_set(threat, images, torch.zeros(21, 2)), torch.arange(21, device=device)
            loss = (losses.penalised, losses.centroid)[turn % 2]
            objective = Surrogate(network, images, threat.attacked_inputs).make_objective(rows, region, loss, goal)
            results.append([x.cpu() for x in objective(region.clean[3:], rows[3:], gradient=True)])
    assert len(replays) == 4
    for (values, gradient), (expected, exact) in zip(found["cuda"], found["cpu"], strict=True):
        torch.testing.assert_close(values, expected, atol=2e-3, rtol=2e-3)
        assert torch.cosine_similarity(gradient, exact).min() > 0.98


@pytest.mark.parametrize("manifold", [False, True])
def test_cuda_graphs_of_the_full_size_network_pass_their_check_in_default_precision(small, tmp_path, replays, manifold):
    preset = replace(PRESETS["resnet"], min_steps=0)
    train(
        small, tmp_path / "run", preset=preset, epochs=3, batch_size=8, manifold=manifold, weights="none", device="cuda"
    )
    in_training = len(replays)
    evaluate(tmp_path / "run", tmp_path / "out", threats=["both-l2"], crops=4, steps=5, device="cuda")
    assert in_training >= 6
    assert len(replays) - in_training >= 6


@pytest.mark.parametrize("name", ["accurate", "edge"])
def test_cuda_graphs_of_the_presets_with_a_patch_guard_pass_their_check(small, tmp_path, replays, name):
    preset = replace(PRESETS[name], min_steps=0)
    train(small, tmp_path / "run", preset=preset, epochs=3, batch_size=8, weights="none", device="cuda")
    in_training = len(replays)
    evaluate(tmp_path / "run", tmp_path / "out", threats=["both-l2", "sticker"], crops=4, steps=5, device="cuda")
    assert in_training >= 6
    assert len(replays) - in_training >= 6


FAILING_CAPTURE = """
import torch
from edge_rgbd.torch_support.cuda_graphs import CudaGraphCache

norm = torch.nn.BatchNorm1d(1).cuda()
replays, stream = CudaGraphCache(norm), torch.cuda.current_stream()

def step(x):
    norm.zero_grad(set_to_none=False)
    (loss := norm(x).sum()).backward()
    loss.item()  # This waits for the GPU, which no capture permits.
    return (loss.detach(),)

for x in torch.rand(4, 3, 1).cuda():
    replays.call(None, step, x)
    assert torch.cuda.current_stream() == stream
    assert norm.bias.grad.item() == 3
assert norm.num_batches_tracked.item() == 4
"""


def test_training_continues_after_a_cuda_graph_capture_fails():
    """This runs in a separate process, because PyTorch does not promise to capture again after a failure."""
    result = subprocess.run([sys.executable, "-c", FAILING_CAPTURE], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Continuing without CUDA graphs") == 1


def test_train_export_evaluate_and_cka_work_on_the_gpu(data, tmp_path, replays):
    summary = train(data, tmp_path / "run", preset=make_tiny_preset(), epochs=30, weights="none", device="cuda")
    assert summary.shares["correct"] > 0.9
    report = export(tmp_path / "run", tmp_path, Recipe(precision="fp32", backend="onnxruntime"), device="cuda")
    assert report.passed, report.parity.failures
    threats = ["color", "both-l2", "blanking-patch", "sub-level", "both-targeted"]
    found = evaluate(tmp_path / "run", tmp_path / "out", model=report.model, threats=threats, crops=8, device="cuda")
    assert all(check.passed for check in found.self_checks[:2])
    on_gpu, on_cpu = (cka(tmp_path / "run", tmp_path / x, crops=16, device=x) for x in ("cuda", "cpu"))
    assert [x.mean for x in on_gpu.maps] == pytest.approx([x.mean for x in on_cpu.maps], abs=0.02)


def test_adversarial_training_works_on_the_gpu(data, tmp_path):
    options = {"adversary": Adversary(budgets=(1,), steps=1), "weights": "none", "device": "cuda"}
    assert train(data, tmp_path, preset=make_tiny_preset(), epochs=20, **options).shares["correct"] > 0.8


def test_the_tensorrt_runner_works_with_the_real_cuda_driver(monkeypatch, tmp_path):
    """Memory, copies, CUDA graphs and threads are real. A fake engine copies its colour input to every output."""
    from cuda.bindings import driver

    enqueued = []

    def new_context(_):
        places, shapes = {}, {}

        def execute(stream):
            enqueued.append(size := int(np.prod(shapes["rgb"])))
            return not any(
                driver.cuMemcpyDtoDAsync(places[x], places["rgb"], size, stream)[0] for x in REQUIRED_OUTPUTS
            )

        return SimpleNamespace(
            set_device_memory=lambda *_: None,
            set_input_shape=shapes.setdefault,
            set_tensor_address=places.setdefault,
            execute_async_v3=execute,
        )

    engine = SimpleNamespace(
        device_memory_size_v2=1,
        get_tensor_shape=lambda _: (-1, 96, 96, 3),
        get_tensor_dtype=lambda _: np.uint8,
        create_execution_context=new_context,
    )
    trt = SimpleNamespace(
        __name__="double",
        __version__="0",
        Runtime=lambda _: SimpleNamespace(deserialize_cuda_engine=lambda _: engine),
        nptype=np.dtype,
        ExecutionContextAllocationStrategy=SimpleNamespace(USER_MANAGED=None),
    )
    monkeypatch.setattr(library, "get_logger", lambda _: None)
    backend = TensorRtBackend(trt, b"", REQUIRED_OUTPUTS, tmp_path / "kernels")
    batches = [np.random.default_rng(n).integers(0, 256, ((1, 5, 37)[n % 3], 96, 96, 3), np.uint8) for n in range(60)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda rgb: backend.run(rgb, 0 * rgb), batches))
    backend.close()
    assert all(
        np.array_equal(x[name], rgb) for x, rgb in zip(results, batches, strict=True) for name in REQUIRED_OUTPUTS
    )
    assert backend.details["cuda graphs"] == "for batches of 1, 5, 32"
    # Each of the three batch sizes was enqueued twice to check its graph and once to capture it. All other calls
    # replayed a graph.
    assert len(enqueued) == 9


def test_a_real_engine_runs_as_cuda_graphs(exported, crops):
    if not library.can_execute():
        pytest.skip("no GPU with TensorRT")
    with Recognizer(exported("tensorrt", "fp16"), "tensorrt") as recognizer:
        recognizer.run(crops.rgb[:1], crops.normals[:1])
        assert re.fullmatch(r"for batches of 1(, \d+)*", recognizer.details["cuda graphs"])
