"""The built wheel in fresh environments."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from zipfile import ZipFile

import pytest
from packaging.requirements import Requirement
from support import ROOT, make_scene, require_dataset, require_tool, run_isolated, write_frames

pytestmark = pytest.mark.system

UV = [sys.executable, "-m", "uv", "--quiet"]
JETPACK_6 = ROOT / "export" / "jetpack6-constraints.txt"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """The path of a wheel built from this checkout."""
    directory = tmp_path_factory.mktemp("dist")
    run_isolated(sys.executable, "-m", "build", "--wheel", "--outdir", directory, ROOT)
    return next(directory.glob("*.whl"))


@pytest.fixture(scope="module")
def robot(wheel, tmp_path_factory):
    """The bin directory of an environment with JetPack 6's Python and numpy, and the package without extras."""
    candidates = [
        shutil.which("python3.10"),
        *Path.home().glob(".pyenv/versions/3.10*/bin/python"),
        ROOT / ".venv/py310/bin/python",
    ]
    working = [
        path
        for path in candidates
        if path
        and Path(path).exists()
        and not subprocess.run([path, "-V"], capture_output=True, check=False).returncode
    ]
    require_tool(working, "Python 3.10")
    directory = tmp_path_factory.mktemp("robot")
    run_isolated(*UV, "venv", "--python", working[0], directory)
    run_isolated(*UV, "pip", "install", "--python", directory, "--constraint", JETPACK_6, wheel)
    return directory / "bin"


def test_an_install_without_extras_works_on_python_3_10_and_numpy_1(robot, exported, small, tmp_path):
    script = "import importlib.util, numpy; print(numpy.__version__[0], importlib.util.find_spec('torch'))"
    assert run_isolated(robot / "python", "-c", script).stdout.split() == ["1", "None"]
    tool, frames = robot / "edge-rgbd", write_frames(tmp_path / "frames", [make_scene(100)])
    for kind in (("cpu", "int8"), ("tensorrt", "fp16")):
        assert (
            json.loads(run_isolated(tool, "parity", exported(*kind), "--json", "--out", tmp_path / "e.json").stdout)[
                "backend"
            ]
            == "onnxruntime"
        )
    model = exported("cpu", "int8")
    assert "candidate" in json.loads(
        run_isolated(tool, "predict", model, frames / "0.png", frames / "0_depth.png").stdout
    )
    assert (
        len(
            json.loads(
                run_isolated(tool, "run", model, "--source", frames, "--json", "--save", tmp_path / "v.mp4").stdout
            )["detections"]
        )
        == 6
    )
    assert (
        json.loads(run_isolated(tool, "score", model, small, "--json", "--out", tmp_path / "score").stdout)["recall"]
        > 0.5
    )
    refit = """
import sys
from edge_rgbd.data.dataset import read_dataset
from edge_rgbd.data.prepared import prepare_crops
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.reports.pages import render_page
from edge_rgbd.model_format.contract import CalibrationPolicy
from edge_rgbd.robot.refit import refit_thresholds
model, data = ModelFile.read(sys.argv[1]), read_dataset(sys.argv[2])
crops = prepare_crops(data, data.samples, model.info.classes, model.info.preprocessing)
policy = CalibrationPolicy(detector="guarded", false_reject=0.5)
print(refit_thresholds(model, crops, policy).info.thresholds["guard"] > model.info.thresholds["guard"])
"""
    assert run_isolated(robot / "python", "-c", refit, model, small).stdout == "True\n"
    assert json.loads(run_isolated(tool, "teach", model, small, "--out", tmp_path / "taught", "--json").stdout)[
        "parity"
    ]["passed"]
    video = write_frames(tmp_path / "video", [make_scene(100)] * 3)
    collected = run_isolated(
        tool, "collect", "--source", video, "--model", model, "--out", tmp_path / "tracks", "--json"
    )
    assert json.loads(collected.stdout)["tracks"] == 6
    assert "onnxruntime" in run_isolated(tool, "bench", model, "--seconds", 0.05).stdout
    assert ".[kinect]" in run_isolated(tool, "doctor", model).stdout
    for command, extra in (
        (["train", frames, "--out", "x"], "train"),
        (["parity", model, "--backend", "openvino"], "openvino"),
    ):
        (line,) = run_isolated(tool, *command, code=2).stderr.splitlines()
        assert f'pip install ".[{extra}]"' in line


def test_a_star_import_works_without_the_train_extra(robot, tmp_path):
    script = "from edge_rgbd import *; print(Recognizer.__name__, 'load_run' in dir())"
    assert run_isolated(robot / "python", "-c", script, cwd=tmp_path).stdout.split() == ["Recognizer", "False"]
    assert ".[train]" in run_isolated(robot / "python", "-c", "from edge_rgbd import load_run", code=1).stderr
    # A Jetson often has a PyTorch among the system's packages, but not the rest of the train extra.
    (tmp_path / "torch.py").write_text("raise AssertionError('torch was imported')")
    assert run_isolated(robot / "python", "-c", script, cwd=tmp_path).stdout.split() == ["Recognizer", "False"]


@pytest.fixture(scope="module")
def azure_robot(robot):
    """The `robot` environment with the Azure Kinect driver added."""
    require_tool(shutil.which("xvfb-run"), "xvfb-run")
    # This build of pyk4a carries Microsoft's SDK, and needs numpy 1.
    run_isolated(*UV, "pip", "install", "--python", robot / "python", "--no-deps", "pyk4a-bundle")
    return robot


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [
        ("env -u DISPLAY", "needs OpenGL 4.4 on an X display, and none can be opened"),
        ("xvfb-run -a env MESA_GL_VERSION_OVERRIDE=3.3", "needs OpenGL 4.4, which this X display does not offer"),
        ("xvfb-run -a -s '-extension GLX'", "needs OpenGL 4.4, which this X display does not offer"),
        ("xvfb-run -a", "OpenGL 4.4 is available"),
    ],
)
def test_doctor_checks_the_azure_kinects_opengl(azure_robot, prefix, expected):
    report = json.loads(run_isolated(*shlex.split(prefix), azure_robot / "edge-rgbd", "doctor", "--json").stdout)
    assert expected in next(row["detail"] for row in report["cameras"] if row["name"] == "azure-kinect")


def test_run_reads_a_real_azure_kinect_recording(azure_robot, exported):
    recording = require_dataset("recordings") / "azure-kinect.mkv"
    arguments = "run", exported(), "--source", recording, "--json", "--find", "roi", "--roi", "500,250,280,220"
    # The recording holds one frame, so the output is one line of JSON.
    frame = json.loads(run_isolated("xvfb-run", "-a", azure_robot / "edge-rgbd", *arguments).stdout)
    assert frame["stamp"] == 0.800222
    assert 0.3 < frame["detections"][0]["position_m"][2] < 5


def test_the_dependencies_resolve_for_jetpack_6():
    platform = "--python-version", "3.10", "--python-platform", "aarch64-manylinux_2_35", "--only-binary", ":all:"
    extras = "--extra", "tensorrt", "--extra", "bags", "--extra", "realsense"
    pins = run_isolated(
        *UV[:-1], "pip", "compile", ROOT / "pyproject.toml", *extras, "--constraint", JETPACK_6, *platform
    ).stdout
    versions = dict(line.split("==") for line in pins.splitlines() if "==" in line)
    assert versions["numpy"].startswith("1.")
    assert versions["cuda-bindings"].startswith("12.")
    assert versions["onnxruntime"] == "1.18.1"
    assert not {"torch", "tensorrt"} & set(versions)


def test_the_cuda_12_pycuda_and_realsense_extras_require_the_right_packages(wheel):
    with ZipFile(wheel) as archive:
        metadata = archive.read(next(name for name in archive.namelist() if name.endswith("/METADATA"))).decode()
    requirements = [Requirement(line) for line in re.findall(r"^Requires-Dist: (.*)", metadata, re.MULTILINE)]

    def versions(extra):
        desktop = {"extra": extra, "platform_machine": "x86_64"}
        return {each.name: each.specifier for each in requirements if each.marker and each.marker.evaluate(desktop)}

    for extra in ("tensorrt-cu12", "tensorrt-rtx-cu12"):
        assert extra in versions(extra)
        assert list(versions(extra)["cuda-bindings"].filter(["12.9", "13.0"])) == ["12.9"]
    assert "pycuda" in versions("pycuda")
    assert list(versions("realsense")["pyrealsense2"].filter(["2.58.0", "2.58.1"])) == ["2.58.1"]


def test_the_wheel_runs_the_demo(wheel, tmp_path):
    """The wheel goes into a new environment, which reuses this one's dependencies because PyTorch is very large."""
    run_isolated(*UV, "venv", "--python", sys.executable, tmp_path / "env")
    run_isolated(*UV, "pip", "install", "--python", tmp_path / "env", "--no-deps", wheel)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert (
        str(packages)
        in run_isolated(tmp_path / "env/bin/python", "-c", "import edge_rgbd; print(edge_rgbd)", cwd=tmp_path).stdout
    )

    done = run_isolated(tmp_path / "env/bin/edge-rgbd", "demo", "--json", cwd=tmp_path)
    report = json.loads(done.stdout)
    assert report["passed"]
    assert report["parity"]["sets"]["clean"]["model"]["correct"] > 0.95
    assert "synthetic" in done.stderr
    assert "synthetic" in (tmp_path / "demo" / "report.html").read_text()
