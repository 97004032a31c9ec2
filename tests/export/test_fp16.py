"""The parity gate passes sound fp16 files, also with a GPU's arithmetic, and fails slightly wrong ones."""

import runpy
from types import SimpleNamespace

import pytest
from support import ROOT

from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.runtime.backends.onnxruntime import OnnxRuntimeBackend
from edge_rgbd.runtime.parity.compare import compare
from edge_rgbd.runtime.parity.examples import Examples

simulation = SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks" / "fp16_margins.py")))


@pytest.fixture(params=["format-1", "format-2", "new"])
def model(request, exported):
    is_new = request.param == "new"
    return ModelFile.read(
        exported("tensorrt", "fp16") if is_new else ROOT / "tests/stored" / request.param / "tensorrt"
    )


def find_failures(model, backend):
    return compare(model, backend, Examples.read(model.path.with_name("parity.npz"), model)).failures


def test_a_sound_file_passes_with_fp16_accumulation(model):
    assert find_failures(model, simulation.SimulatedGpu(model)) == []


def test_noise_on_the_larger_weights_fails(model):
    damaged = simulation.add_weight_noise(model, min_size=500)
    assert any("relative error" in line for line in find_failures(model, OnnxRuntimeBackend(damaged)))


@pytest.mark.parametrize(("output", "figure"), [("logits", "logits: relative error"), ("reject", "reject rule")])
def test_a_backend_that_is_wrong_only_for_a_batch_of_one_fails(model, output, figure):
    backend = OnnxRuntimeBackend(model)
    run_correctly = backend.run

    def run_with_fault(rgb, normals):
        outputs = run_correctly(rgb, normals)
        wrong = ~outputs[output] if output == "reject" else 1.05 * outputs[output]
        return outputs | {output: wrong} if len(rgb) == 1 else outputs

    backend.run = run_with_fault
    (failure,) = find_failures(model, backend)
    assert f"one at a time, {figure}" in failure
