"""Test building, caching, checking and running TensorRT engines. Most tests use a fake GPU from `doubles.py`."""

import gc
import json
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import create_autospec

import numpy as np
import onnx
import pytest
from support import save_sealed

from edge_rgbd import InputError, Recognizer
from edge_rgbd.errors import GateError, UnavailableError
from edge_rgbd.files import compute_sha256
from edge_rgbd.hardware import has_nvidia_gpu
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.runtime.backends.tensorrt import library
from edge_rgbd.runtime.backends.tensorrt.compile import compile_engine
from edge_rgbd.runtime.backends.tensorrt.engines import build
from edge_rgbd.runtime.parity.replay import replay

trt = pytest.importorskip("tensorrt_rtx")


def spoil(outputs):
    """Return the outputs with an error in `score` that is large enough to fail the parity check."""
    return outputs | {"score": outputs["score"] + 0.01}


@pytest.mark.skipif(has_nvidia_gpu(), reason="this machine has a GPU")
def test_without_a_gpu_build_compiles_and_reports_the_engine_as_unchecked(model, cli):
    result = cli("build", model, "--json")
    assert result.code == 0
    assert "unchecked" in result.err
    assert result.json["checked_against"] is None
    assert Path(result.json["engine"]).read_bytes()[:4] == compile_engine(ModelFile.read(model), trt)[:4]


def test_a_cpu_model_is_refused_with_the_command_that_exports_it_again(exported, cli):
    result = cli("build", exported("cpu", "int8"))
    assert result.code == 2
    assert "edge-rgbd export RUN --out DIR --target tensorrt" in result.error


def test_onnx_parser_errors_reach_the_user(model):
    proto = onnx.load(model)
    next(node for node in proto.graph.node if node.op_type == "Tanh").op_type = "NoSuchOperator"
    save_sealed(proto, model)
    with pytest.raises(InputError, match="NoSuchOperator"):
        compile_engine(ModelFile.read(model), trt)


def test_tensorrt_8_is_refused(monkeypatch):
    monkeypatch.setattr(library, "find_spec", lambda name: True)
    monkeypatch.setattr(library, "import_module", lambda name: SimpleNamespace(__version__="8.6.2"))
    with pytest.raises(UnavailableError, match=r"JetPack 6\.1"):
        library.import_tensorrt()


def test_the_timing_cache_is_reused_or_replaced(model, tmp_path, monkeypatch):
    builder, config = (create_autospec(c, spec_set=True, instance=True) for c in (trt.Builder, trt.IBuilderConfig))
    builder.create_builder_config.return_value = config
    builder.build_serialized_network.return_value = b"engine"
    config.get_timing_cache.return_value.serialize.return_value = b"new timings"
    config.set_timing_cache.side_effect = [False, True]
    monkeypatch.setattr(trt, "__name__", "tensorrt")
    monkeypatch.setattr(trt, "Builder", lambda logger: builder)
    monkeypatch.setattr(trt, "OnnxParser", lambda *_: SimpleNamespace(parse=lambda content: True))
    (cache := tmp_path / "timings").write_bytes(b"another card's")
    assert compile_engine(ModelFile.read(model), trt, cache) == b"engine"
    assert [call.args[0] for call in config.create_timing_cache.call_args_list] == [b"another card's", b""]
    assert cache.read_bytes() == b"new timings"


def test_an_engine_is_rebuilt_only_for_a_stated_reason(model, exported, plug_in, capsys):
    card = plug_in()

    def reason():
        capsys.readouterr()
        result = build(model)
        assert result.checked_against == "parity.npz"
        assert compute_sha256(Path(result.engine).read_bytes()) == result.engine_sha256
        return capsys.readouterr().err

    assert "none yet" in reason()
    assert reason() == ""
    Path(build(model).engine).write_bytes(b"half")
    assert "damaged" in reason()
    card.refusals = 1
    assert "cannot load" in reason()
    card.name = "Another Card"
    assert "on Test Card" in reason()
    model.write_bytes(exported("cpu", "fp32").read_bytes())
    assert "the model has changed" in reason()
    assert card.is_clean


def test_an_engine_of_an_earlier_release_is_built_and_checked_again(model, plug_in, capsys):
    card = plug_in()
    record = Path(build(model).engine).with_suffix(".json")
    record.write_text(json.dumps({k: v for k, v in json.loads(record.read_text()).items() if k != "cache_version"}))
    card.spoil = spoil
    with pytest.raises(GateError):
        build(model)
    assert "earlier release" in capsys.readouterr().err


def test_tensorrt_rtx_builds_with_the_flag_that_stream_capture_needs(model, monkeypatch):
    flags, build_network = [], trt.Builder.build_serialized_network

    def record_flag(builder, network, config):
        flags.append(config.get_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION))
        return build_network(builder, network, config)

    monkeypatch.setattr(trt.Builder, "build_serialized_network", record_flag)
    assert compile_engine(ModelFile.read(model), trt)
    assert flags == [True]


def test_tensorrt_rtx_compiles_the_kernels_of_each_batch_size_only_once(model, plug_in, crops):
    card, counts = plug_in(), []
    for _ in range(2):
        with Recognizer(model, "tensorrt") as recognizer:
            recognizer.run(crops.rgb[:5], crops.normals[:5])
        counts.append(card.compilations)
    assert counts[1] == counts[0] > 0


@pytest.mark.parametrize("evidence", ["parity.npz", "probes"])
def test_an_engine_that_disagrees_is_never_used(model, plug_in, evidence, capsys):
    card = plug_in()
    if evidence == "probes":
        model.with_name("parity.npz").unlink()
    assert build(model).checked_against == evidence
    card.spoil = spoil
    with pytest.raises(GateError, match="score: largest error"):
        build(model, force=True)
    with pytest.raises(GateError):
        Recognizer(model, "tensorrt")
    assert Recognizer(model).backend != "tensorrt"
    assert "Not using tensorrt: the engine fails parity" in capsys.readouterr().err
    assert card.is_clean


def test_parity_records_the_engine_and_blocks_one_that_fails(model, plug_in, cli):
    card = plug_in()
    evidence = cli("parity", model, "--json").json
    assert (evidence["backend"], evidence["passed"]) == ("tensorrt", True)
    assert evidence["details"]["engine_sha256"] == build(model).engine_sha256
    assert evidence["model_sha256"] == compute_sha256(model.read_bytes())
    assert model.with_name("parity-tensorrt.json").exists()
    card.spoil = spoil
    assert cli("parity", model).code == 1
    with pytest.raises(GateError):
        Recognizer(model, "tensorrt")


def test_export_checks_the_engines_parity_when_there_is_a_gpu(run, plug_in, tmp_path, cli):
    plug_in().spoil = spoil
    result = cli("export", run, "--out", tmp_path / "out", "--precision", "fp32", "--device", "cpu")
    assert result.code == 1
    assert "parity failed on tensorrt" in result.error


@pytest.mark.parametrize("can_capture", [True, False])
def test_the_backend_allocates_once_replays_graphs_and_frees_everything(model, plug_in, crops, can_capture):
    card = plug_in()
    card.can_capture = can_capture
    recognizer = Recognizer(model, "tensorrt")
    allocations = card.allocations
    first = [recognizer.run(crops.rgb[:size], crops.normals[:size]) for size in (1, 5)]
    card.enqueues = card.graph_launches = 0
    again = [recognizer.run(crops.rgb[:size], crops.normals[:size]) for size in (1, 5)]
    np.testing.assert_equal(again, first)
    assert (card.enqueues, card.graph_launches) == ((0, 2) if can_capture else (2, 0))
    assert card.allocations == allocations
    del recognizer
    gc.collect()
    assert card.is_clean


@pytest.mark.parametrize("call", ["cuMemcpyHtoDAsync", "execute_async_v3", "cuGraphLaunch", "cuStreamSynchronize"])
def test_a_failed_call_is_an_error_not_a_result(model, plug_in, crops, call):
    card = plug_in()
    with Recognizer(model, "tensorrt") as recognizer:
        card.failing = call
        with pytest.raises(UnavailableError, match=call):
            recognizer.run(crops.rgb[:7], crops.normals[:7])
    assert card.is_clean


def test_running_out_of_memory_leaks_nothing(model, plug_in):
    card = plug_in()
    card.failing = "cuMemAlloc"
    with pytest.raises(UnavailableError, match="cuMemAlloc"):
        Recognizer(model, "tensorrt")
    assert card.is_clean


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_a_real_engine_agrees_with_the_original(exported, precision):
    if not library.can_execute():
        pytest.skip("no GPU with TensorRT")
    report = replay(exported("tensorrt", precision), backend="tensorrt")
    assert report.passed, report.failures
