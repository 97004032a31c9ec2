"""Test how the TensorRT runner validates each CUDA graph, on a fake GPU whose graphs can be made faulty."""

from contextlib import closing

import numpy as np
import pytest

from edge_rgbd.errors import UnavailableError
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.runtime.backends.onnxruntime import OnnxRuntimeBackend
from edge_rgbd.runtime.backends.tensorrt import gpu
from edge_rgbd.runtime.backends.tensorrt.runner import TensorRtBackend

trt = pytest.importorskip("tensorrt_rtx")

BATCHES = [slice(0, 3), slice(3, 6), slice(6, 7), slice(7, 8)]


def run_batches(card, model, crops):
    """Check two batches each of two sizes against ONNX Runtime, and return what the backend says of its graphs."""
    reference = OnnxRuntimeBackend(ModelFile.read(model))
    with closing(TensorRtBackend(trt, b"", ModelFile.read(model).outputs, model.with_suffix(".kernels"))) as backend:
        for rows in BATCHES:
            images = crops.rgb[rows], crops.normals[rows]
            found = backend.run(*images)
            for name, expected in reference.run(*images).items():
                np.testing.assert_allclose(found[name], expected, rtol=1e-4)
    assert card.is_clean
    return backend.details.get("cuda graphs")


def with_outputs_changed(card, change):
    """Make the engine's outputs pass through `change` in a graph, and only there."""

    def spoil_with(function):
        return lambda: setattr(card, "spoil", function)

    return lambda upload, infer, download: [upload, spoil_with(change), infer, spoil_with(card.spoil), download]


def test_graphs_that_agree_to_within_rounding_are_used(model, plug_in, crops, capsys):
    card = plug_in()
    card.replayed = with_outputs_changed(card, lambda x: x | {"score": x["score"] * np.float32(1 + 1e-5)})
    assert run_batches(card, model, crops) == "for batches of 1, 3"
    assert card.graph_launches == 2 + len(BATCHES)
    assert "CUDA graph" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "replayed",
    [
        lambda upload, infer, download: [],
        lambda upload, infer, download: [infer, download],
        lambda upload, infer, download: [upload, download],
        lambda upload, infer, download: [upload, infer],
    ],
    ids=["does nothing", "ignores new inputs", "computes nothing", "copies nothing back"],
)
def test_a_stale_graph_is_reported_once_and_not_used(model, plug_in, crops, capsys, replayed):
    card = plug_in()
    card.replayed = replayed
    assert run_batches(card, model, crops).startswith("none (a graph's first replay differs")
    assert capsys.readouterr().err.count("without new CUDA graphs") == card.graph_launches == 1


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("score", lambda x: x | {"score": x["score"] * np.nan}),
        ("logits", lambda x: x | {"logits": x["logits"] * 1.01}),
        ("reject", lambda x: x | {"reject": ~x["reject"]}),
        ("certified", lambda x: {name: values for name, values in x.items() if name != "certified"}),
    ],
    ids=["NaN", "off by 1%", "a wrong flag", "an unwritten flag"],
)
def test_a_graph_with_one_wrong_output_is_not_used(model, plug_in, crops, capsys, name, change):
    card = plug_in()
    card.replayed = with_outputs_changed(card, change)
    run_batches(card, model, crops)
    assert capsys.readouterr().err.endswith(f"differs from the plain call in {name}\n")


@pytest.mark.parametrize(
    "call", ["cuStreamBeginCapture", "execute_async_v3", "cuStreamEndCapture", "cuGraphInstantiate"]
)
def test_a_failed_capture_is_reported_once_by_its_first_error(model, plug_in, crops, capsys, call):
    card = plug_in()
    card.enqueue_can_be_captured = call != "execute_async_v3"
    card.can_capture = call not in ("execute_async_v3", "cuStreamEndCapture")
    card.failing = call if card.can_capture else None
    assert call in run_batches(card, model, crops)
    (notice,) = (line for line in capsys.readouterr().err.splitlines() if "CUDA graph" in line)
    assert f"{call} failed" in notice


def test_pycuda_runs_without_graphs_and_without_a_warning(model, plug_in, crops, capsys):
    assert run_batches(plug_in("pycuda"), model, crops) == "none (pycuda cannot capture graphs)"
    assert "CUDA graph" not in capsys.readouterr().err


def test_a_missing_cuda_library_names_both_extras(monkeypatch):
    def not_installed(name):
        raise ModuleNotFoundError(name)

    monkeypatch.setattr(gpu, "import_module", not_installed)
    with pytest.raises(UnavailableError, match=r"\.\[tensorrt\].*\.\[pycuda\]"):
        gpu.open_gpu()
