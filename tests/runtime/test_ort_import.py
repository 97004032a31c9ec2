"""Test that ONNX Runtime is imported only when it is needed, and never where it would abort the process."""

import os
import subprocess
import sys

import pytest
from support import ROOT, make_scene, write_frames

from edge_rgbd import Recognizer
from edge_rgbd.errors import UnavailableError

# `bench` imports this script again in its child process, so the set-up is at the top level.
WITHOUT_ONNXRUNTIME = """
import os, sys

class Abort:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            print("onnxruntime was imported", file=sys.stderr, flush=True)
            os._exit(134)

sys.meta_path.insert(0, Abort())

import tensorrt_rtx
from runtime import doubles
from edge_rgbd.cli import main
from edge_rgbd import doctor
from edge_rgbd import hardware
from edge_rgbd.runtime.backends.openvino import OpenVinoBackend
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.runtime.backends.tensorrt import gpu, library

model, frames = sys.argv[1:]
card, file = doubles.Card(), ModelFile.read(model)
doubles.OnnxRuntimeBackend = OpenVinoBackend
gpu.import_module = lambda name: doubles.bindings_driver(card)
library.find_spec = lambda name: name == library.RTX
tensorrt_rtx.Runtime = doubles.tensorrt_runtime(card, file)
hardware._GPU_FILES = (file.path,)

if __name__ == "__main__":
    assert "Test Card" in doctor._probe_tensorrt()
    for command, *options in (
        ["build"],
        ["parity"],
        ["run", "--source", frames],
        ["predict", f"{frames}/0.png", f"{frames}/0_depth.png", "--backend", "tensorrt"],
        ["bench", "--backend", "tensorrt", "--seconds", "0.01"],
    ):
        try:
            main([command, model, *options])
        except SystemExit as stop:
            assert not stop.code, command
"""


@pytest.fixture
def board(tmp_path, monkeypatch):
    """Return a function that simulates a 12-core machine, given its ONNX Runtime version, online cores and CPU type."""

    def pretend(version, online="0-7", machine="aarch64"):
        (tmp_path / "present").write_text("0-11\n")
        (tmp_path / "online").write_text(f"{online}\n")
        metadata = tmp_path / "site" / f"onnxruntime-{version}.dist-info" / "METADATA"
        metadata.parent.mkdir(parents=True)
        metadata.write_text(f"Name: onnxruntime\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path / "site")
        monkeypatch.setattr("edge_rgbd.hardware._CPUS", tmp_path, raising=False)
        monkeypatch.setattr("platform.machine", lambda: machine)

    return pretend


def test_the_tensorrt_path_never_imports_onnxruntime(model, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    (script := tmp_path / "script.py").write_text(WITHOUT_ONNXRUNTIME)
    paths = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, script, model, write_frames(tmp_path / "frames", [make_scene(100)])]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": paths}, check=False)
    assert done.returncode == 0, done.stderr
    assert "Backend: tensorrt" in done.stderr


@pytest.mark.parametrize(("version", "online"), [("1.19.0", "0-7"), ("1.23.2", "0-3,5,7-11"), ("1.26.0", "0")])
def test_a_version_that_would_abort_is_refused(model, board, version, online):
    board(version, online)
    for backend in ("onnxruntime", "cuda"):
        with pytest.raises(UnavailableError, match=rf"onnxruntime {version} would abort.*pip install.*nvpmodel"):
            Recognizer(model, backend)


@pytest.mark.parametrize(
    "state", [("1.18.1",), ("1.27.0",), ("1.23.2", "0-11"), ("1.23.2", "0-7", "x86_64")], ids=" ".join
)
def test_any_other_version_or_machine_runs(model, board, state):
    board(*state)
    assert Recognizer(model, "onnxruntime").backend == "onnxruntime"


def test_an_engine_without_parity_examples_asks_for_them(model, plug_in, board, cli):
    card = plug_in()
    board("1.23.2")
    examples = model.with_name("parity.npz")
    moved = examples.rename(model.with_name("elsewhere"))
    result = cli("build", model)
    assert result.code == 2
    assert "copy parity.npz beside the model" in result.error
    assert "would abort" in result.error
    assert card.is_clean
    moved.rename(examples)
    assert cli("build", model, "--json").json["checked_against"] == "parity.npz"
