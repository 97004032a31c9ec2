"""Test what `doctor` and `build` say when TensorRT cannot start. The driver is fake, and TensorRT-RTX is real."""

import json
import os
import shutil
import subprocess

import pytest
from support import EDGE_RGBD, require_tool

from edge_rgbd.errors import UnavailableError
from edge_rgbd.runtime.backends.tensorrt import library

trt = pytest.importorskip("tensorrt_rtx")


def get_tensorrt_row(report):
    return next(row for row in report["backends"] if row["name"] == "tensorrt")


@pytest.fixture
def with_driver(tmp_path):
    """Return a function that runs a command with a fake driver library, which reports the given CUDA version."""
    require_tool(shutil.which("cc"), "a C compiler")

    def call(cuda_version, *arguments):
        source = f"int cuDriverGetVersion(int *version) {{ *version = {cuda_version}; return 0; }}"
        compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
        subprocess.run(compiler, input=source, text=True, check=True)
        environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
        return subprocess.run([*EDGE_RGBD, *arguments], capture_output=True, text=True, env=environment, check=False)

    return call


def test_a_driver_for_cuda_12_is_named_with_the_package_that_works(with_driver, model):
    built = with_driver(12080, "build", model)
    assert built.returncode == 2
    for message in (
        built.stderr,
        get_tensorrt_row(json.loads(with_driver(12080, "doctor", "--json").stdout))["detail"],
    ):
        assert "needs NVIDIA driver r580 or newer, but this driver supports only CUDA 12.8" in message
        assert 'pip install ".[tensorrt-rtx-cu12]"' in message


def test_a_driver_for_cuda_11_must_be_upgraded(with_driver):
    detail = get_tensorrt_row(json.loads(with_driver(11080, "doctor", "--json").stdout))["detail"]
    assert detail.endswith("only CUDA 11.8: upgrade the driver")


@pytest.mark.parametrize(("installed", "supported"), [("cu12", (12, 4)), ("cu12", (13, 0)), ("cu13", (13, 0))])
def test_a_driver_that_is_new_enough_is_not_reported_as_the_cause(monkeypatch, installed, supported):
    from edge_rgbd.runtime.backends.tensorrt import driver

    monkeypatch.setattr(driver, "get_supported_cuda", lambda: supported)
    monkeypatch.setattr(driver, "get_installed_version", {f"tensorrt_{installed}_libs": "11.4"}.get)
    driver.check_driver_version("tensorrt")
    assert driver.format_driver_hint("tensorrt") == ""


@pytest.mark.parametrize("failing", [["Builder"], ["Builder", "Runtime"]], ids=" and ".join)
def test_a_type_error_from_tensorrt_is_reported_with_the_logged_cause(model, plug_in, cli, monkeypatch, failing):
    def refuse(logger):
        logger.log(trt.ILogger.Severity.WARNING, "CUDA initialization failure with error: 35.")
        raise TypeError("pybind11::init(): factory function returned nullptr")

    card = plug_in()
    monkeypatch.setattr(trt, "__name__", "tensorrt")
    if "Runtime" in failing:
        # With an engine in the cache, no builder is made.
        with monkeypatch.context() as patch:
            patch.setattr(trt, "__name__", "tensorrt_rtx")
            patch.setattr(library, "format_version", lambda _: f"tensorrt {trt.__version__}")
            assert cli("build", model).code == 0
    for name in failing:
        monkeypatch.setattr(trt, name, refuse)
    built, row = cli("build", model), get_tensorrt_row(cli("doctor", "--json").json)
    assert (built.code, row["works"]) == (2, False)
    for message in (built.error, row["detail"]):
        assert all(part in message for part in ("error: 35", "older than r580", 'pip install ".[tensorrt-cu12]"'))
    assert card.is_clean


def test_build_names_the_gpus_failure_when_nothing_can_compile_without_it(model, plug_in, cli, monkeypatch):
    plug_in().failing = "cuInit"
    monkeypatch.setattr(library, "find_spec", lambda name: name == "tensorrt" or None)
    assert "cuInit failed" in cli("build", model).error


def test_a_missing_dla_library_is_named_with_its_package(monkeypatch):
    def load(name):
        raise ImportError("libnvdla_compiler.so: cannot open shared object file: No such file or directory")

    monkeypatch.setattr(library, "find_spec", lambda name: True)
    monkeypatch.setattr(library, "import_module", load)
    with pytest.raises(UnavailableError, match="apt install nvidia-l4t-dla-compiler"):
        library.import_tensorrt()
