"""The commands that a robot uses, on an emulated Jetson.

The emulation is aarch64 under qemu, with JetPack 6's Python and packages, and with 4 of 12 cores offline.
"""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import uv
from support import ROOT, make_scene, require_tool, run_isolated, write_frames

pytestmark = pytest.mark.system


def emulate(directory, *requirements):
    """Create an emulated Jetson environment with these extra requirements, and return its bin directory."""
    require_tool(shutil.which("qemu-aarch64-static") and shutil.which("micromamba"), "qemu-user-static and micromamba")
    require_tool(Path("/usr/aarch64-linux-gnu/lib/libstdc++.so.6").exists(), "libstdc++6-arm64-cross")
    run_isolated("env", f"UV={uv.find_uv_bin()}", ROOT / ".ci" / "emulate-jetson", directory, *requirements)
    return directory / "bin"


@pytest.fixture(scope="module")
def jetson(tmp_path_factory):
    """The bin directory of an emulated environment with the packages that the Jetson set-up script installs."""
    return emulate(tmp_path_factory.mktemp("jetson"))


@pytest.fixture(scope="module")
def unconstrained(tmp_path_factory):
    """Like `jetson`, but with the version of ONNX Runtime that pip chooses without JetPack 6's constraints file."""
    return emulate(tmp_path_factory.mktemp("unconstrained"), "onnxruntime==1.23.2")


def test_doctor_finds_a_working_backend(jetson, exported):
    report = json.loads(run_isolated(jetson / "edge-rgbd", "doctor", exported("cpu", "int8"), "--json").stdout)
    assert report["machine"]["offline cores"] == "4"
    assert {row["name"]: row["detail"] for row in report["backends"] if row["works"]} == {"onnxruntime": "1.18.1"}


@pytest.mark.parametrize("kind", [("cpu", "int8"), ("tensorrt", "int8"), ("tensorrt", "fp16")], ids="-".join)
def test_parity_passes(jetson, exported, tmp_path, kind):
    done = run_isolated(jetson / "edge-rgbd", "parity", exported(*kind), "--json", "--out", tmp_path / "evidence.json")
    report = json.loads(done.stdout)
    assert (report["passed"], report["backend"]) == (True, "onnxruntime")
    assert report["details"]["python"].startswith("3.10.")
    assert "aarch64" in report["details"]["platform"]
    assert "pthread_setaffinity_np" not in done.stderr


def test_run_gives_the_same_labels_emulated_and_natively(jetson, exported, tmp_path, cli):
    frames = write_frames(tmp_path / "frames", [make_scene(seed) for seed in (100, 101, 102)])
    arguments = "run", exported("cpu", "int8"), "--source", frames, "--backend", "onnxruntime", "--json"
    emulated, native = (
        [detection for line in output.splitlines() for detection in json.loads(line)["detections"]]
        for output in (run_isolated(jetson / "edge-rgbd", *arguments).stdout, cli(*arguments).out)
    )
    assert len(emulated) == len(native) == 18
    assert [each["candidate"] for each in emulated] == [each["candidate"] for each in native]
    # int8 kernels round differently on each processor, so a crop on the reject threshold may fall either way.
    assert sum(a["label"] != b["label"] for a, b in zip(emulated, native, strict=True)) <= 2
    assert len({each["label"] for each in emulated} - {None}) > 3
    np.testing.assert_allclose(*([each["position_m"] for each in side] for side in (emulated, native)), atol=0.005)


def test_onnxruntime_1_23_aborts_and_the_commands_give_the_fix_instead(unconstrained, exported, tmp_path):
    done = run_isolated(unconstrained / "python", "-c", "import onnxruntime", code=-signal.SIGABRT)
    assert "Assertion '__n < this->size()' failed" in done.stderr

    tool, model, fix = unconstrained / "edge-rgbd", exported("cpu", "int8"), 'pip install "onnxruntime==1.18.1"'
    rows = {row["name"]: row for row in json.loads(run_isolated(tool, "doctor", "--json").stdout)["backends"]}
    assert all(fix in rows[name]["detail"] and not rows[name]["works"] for name in ("onnxruntime", "cuda"))
    frames = write_frames(tmp_path / "frames", [make_scene(100)])
    assert fix in run_isolated(tool, "predict", model, frames / "0.png", frames / "0_depth.png", code=2).stderr
    assert fix in run_isolated(tool, "bench", model, code=2).stderr
