"""Test that every backend behaves the same way, and how a backend is chosen."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import onnxruntime
import pytest

from edge_rgbd import InputError, Recognizer, load_run
from edge_rgbd.errors import UnavailableError
from edge_rgbd.hardware import has_nvidia_gpu
from edge_rgbd.model_format.contract import REQUIRED_OUTPUTS


@pytest.fixture(
    params=[
        "onnxruntime",
        "openvino",
        "tensorrt double on cuda-bindings",
        "tensorrt double on pycuda",
        pytest.param("tensorrt", marks=pytest.mark.gpu),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def recognizer(request, model):
    name, *double = request.param.split()
    if double:
        request.getfixturevalue("plug_in")(double[-1])
    try:
        opened = Recognizer(model, name)
    except UnavailableError as error:
        if request.node.get_closest_marker("gpu") is None:
            raise
        pytest.skip(str(error))
    with opened:
        assert opened.backend == name
        yield opened


@pytest.fixture(scope="module")
def expected(run, crops):
    return load_run(run).run(crops.rgb, crops.normals)


def assert_matches(outputs, expected, rows):
    assert tuple(outputs) == (*REQUIRED_OUTPUTS, "features", "depth_features")
    for name, values in outputs.items():
        assert values.dtype == expected[name].dtype
        np.testing.assert_allclose(values, expected[name][rows], atol=1e-3)


def test_any_batch_size_gives_the_originals_outputs(recognizer, crops, expected):
    for size in (1, 3, 0, 8, 1, 33, 70):
        assert_matches(recognizer.run(crops.rgb[:size], crops.normals[:size]), expected, slice(size))


def test_results_are_not_overwritten_by_the_next_call(recognizer, crops, expected):
    first = recognizer.run(crops.rgb[:1], crops.normals[:1])
    recognizer.run(crops.rgb[40:41], crops.normals[40:41])
    recognizer.close()
    assert_matches(first, expected, slice(1))


def test_strided_and_read_only_inputs_are_accepted(recognizer, crops, expected):
    rgb = crops.rgb[:4].copy()
    rgb.flags.writeable = False
    assert_matches(recognizer.run(rgb, crops.normals[:4]), expected, slice(4))
    assert_matches(recognizer.run(crops.rgb[::-9], crops.normals[::-9]), expected, slice(None, None, -9))


def test_threads_get_their_own_answers(recognizer, crops, expected):
    batches = [slice(start, start + 1 + start % 3) for start in range(60)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda rows: recognizer.run(crops.rgb[rows], crops.normals[rows]), batches))
    for rows, outputs in zip(batches, results, strict=True):
        assert_matches(outputs, expected, rows)


def test_a_closed_backend_raises_an_error(recognizer, crops):
    recognizer.close()
    with pytest.raises(UnavailableError, match="closed"):
        recognizer.run(crops.rgb[:1], crops.normals[:1])


@pytest.mark.skipif(has_nvidia_gpu(), reason="this machine has a GPU")
@pytest.mark.parametrize("name", ["tensorrt", "cuda"])
def test_a_named_backend_never_falls_back(model, name):
    with pytest.raises(UnavailableError):
        Recognizer(model, name)


def test_a_silent_fallback_from_cuda_to_the_cpu_is_an_error(model, monkeypatch):
    import onnxruntime

    real = onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(
        onnxruntime,
        "InferenceSession",
        lambda content, *a, **k: real(content, providers=["CPUExecutionProvider"]),
    )
    with pytest.raises(UnavailableError, match="could not load CUDA"):
        Recognizer(model, "cuda")


def test_a_failed_call_never_moves_to_another_provider(model, crops, monkeypatch):
    import onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import EPFail

    real, sessions = onnxruntime.InferenceSession, []

    def ignoring_enable_fallback(content, options, providers, **_):
        """This is what ONNX Runtime 1.18 does."""
        sessions.append(real(content, options, providers=providers))
        return sessions[-1]

    monkeypatch.setattr(onnxruntime, "InferenceSession", ignoring_enable_fallback)
    recognizer = Recognizer(model, "onnxruntime")
    monkeypatch.setattr(sessions[0], "_sess", Mock(wraps=sessions[0]._sess, run=Mock(side_effect=EPFail("lost"))))
    with pytest.raises(UnavailableError, match="backend failed: lost"):
        recognizer.run(crops.rgb[:1], crops.normals[:1])


def test_bench_reports_a_process_that_dies(model, cli, monkeypatch, tmp_path):
    # The child process inherits this path, and so imports this module in the place of the real one.
    (tmp_path / "onnxruntime.py").write_text("import os; os._exit(134)")
    monkeypatch.syspath_prepend(tmp_path)
    result = cli("bench", model, "--backend", "onnxruntime")
    assert (result.code, result.error) == (2, "error: the process that measured onnxruntime crashed or was killed")


def test_a_star_import_on_a_workstation_gives_load_run():
    names = {}
    exec("from edge_rgbd import *", names)
    assert names["load_run"] is load_run


def test_auto_takes_the_gpu_or_says_why_not(model, exported, plug_in, capsys):
    card = plug_in()
    assert Recognizer(model).backend == "tensorrt"
    assert Recognizer(exported("cpu", "int8")).backend == "openvino"
    assert "Not using the GPU" in capsys.readouterr().err
    card.failing = "cuInit"
    assert Recognizer(model).backend != "tensorrt"
    assert "Not using tensorrt: no usable NVIDIA GPU" in capsys.readouterr().err


def test_an_unknown_backend_is_an_error(model):
    with pytest.raises(InputError, match="unknown backend 'tpu'"):
        Recognizer(model, "tpu")


def test_the_recogniser_imports_neither_torch_nor_telemetry(model):
    script = (
        "import os, sys, edge_rgbd; edge_rgbd.Recognizer(sys.argv[1], 'openvino');"
        "print('torch' in sys.modules, sys.modules['openvino_telemetry'], os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    assert subprocess.check_output([sys.executable, "-c", script, model], text=True).split() == [
        "False",
        "None",
        "1",
    ]


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_an_int8_file_for_tensorrt_does_not_saturate_on_a_cpu(exported, crops, backend):
    """Its 8-bit weights overflow the integer instructions of x86 processors without VNNI, such as Zen 3."""
    path, options = exported("tensorrt", "int8"), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # White crops give the largest sums.
    rgb, normals = (np.concatenate([x, np.full_like(x[:8], 255)]) for x in (crops.rgb, crops.normals))
    (exact,) = onnxruntime.InferenceSession(path, options).run(["features"], {"rgb": rgb, "normals": normals})
    with Recognizer(path, backend) as recognizer:
        error = recognizer.run(rgb, normals)["features"] - exact
    assert np.linalg.norm(error) < 0.005 * np.linalg.norm(exact)
