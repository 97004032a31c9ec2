"""Fixtures for all tests: the command line, a synthetic dataset, and a small network trained and exported from it."""

import gc
import json
import os
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
from sharing import DIRECTORY_VARIABLE, cache_crops, get_shared_directory, share_traces
from support import make_tiny_preset, require_dataset

from edge_rgbd.cli import main
from edge_rgbd.console import show_messages
from edge_rgbd.hardware import has_nvidia_gpu

# The suite runs in one process for each core, so each process gets one thread. A trained network then does not depend
# on the number of cores either.
os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "ORT_INTRA_OP_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1")
# Some machines turn this timeout off with a huge value, but httpcore2 2.19 raises an error for more than 2**31 ms.
if "HF_HUB_ETAG_TIMEOUT" in os.environ:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ["HF_HUB_ETAG_TIMEOUT"]), 2_000_000))
# PyTorch creates so many objects that Python would otherwise spend a third of the time on looking for cycles.
gc.set_threshold(200_000)
# No test may depend on this value. It only makes a test run repeatable.
SEED = int(os.environ.get("EDGE_RGBD_TEST_SEED", 0))


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


def pytest_runtest_setup(item):
    import torch

    torch.default_generator.manual_seed(SEED)
    np.random.seed(SEED)
    if item.get_closest_marker("gpu") and not has_nvidia_gpu():
        pytest.skip("no NVIDIA GPU")


@pytest.fixture(autouse=True, scope="session")
def messages_on_standard_error():
    """Print the library's log as the command line does, so that tests can read it with `capsys`."""
    show_messages()


@pytest.fixture(autouse=True, scope="session")
def shared_results(tmp_path_factory):
    """Choose the directory in which the worker processes share trained networks and traced graphs."""
    base = tmp_path_factory.getbasetemp()
    directory = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "shared"
    directory.mkdir(exist_ok=True)
    os.environ[DIRECTORY_VARIABLE] = str(directory)
    share_traces()
    cache_crops(directory / "data")


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    """Give each test an empty cache directory, so that none touches the user's cache."""
    monkeypatch.setenv("EDGE_RGBD_CACHE", str(tmp_path / "cache"))


@dataclass
class Result:
    """The exit code, standard output and standard error of one command."""

    code: int
    out: str
    err: str

    @property
    def json(self):
        """Standard output, parsed as JSON."""
        return json.loads(self.out)

    @property
    def error(self):
        """The `error:` line that a failing command ends with."""
        last = self.err.strip().splitlines()[-1]
        assert last.startswith("error: "), self.err
        return last


@pytest.fixture
def cli(capsys):
    """A function that runs an `edge-rgbd` command in this process and returns its `Result`."""

    def run_command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return Result(stopped.value.code, *capsys.readouterr())

    return run_command


@pytest.fixture(scope="session")
def data():
    """A synthetic dataset of 80 scenes with six objects each. Tests share it and must not change it."""
    from edge_rgbd.data.synthetic import write_dataset

    return get_shared_directory("data", lambda directory: write_dataset(directory, scenes=80))


@pytest.fixture
def small(data, tmp_path):
    """A copy of the first ten scenes of `data` (60 crops), which a test may change."""
    directory = tmp_path / "small"
    directory.mkdir()
    for path in data.glob("scene_000*"):
        shutil.copy(path, directory)
    (directory / "manifest.csv").write_text("\n".join((data / "manifest.csv").read_text().splitlines()[:61]))
    return directory


@pytest.fixture(scope="session")
def run(data):
    """The directory of a small network trained and calibrated on `data`. Tests copy it before they change it."""
    from edge_rgbd.training.train import train

    options = {
        "preset": make_tiny_preset(),
        "epochs": 20,
        "learning_rate": 5e-3,
        "weights": "none",
        "seed": SEED,
        "device": "cpu",
    }
    return get_shared_directory("run", lambda directory: train(data, directory, **options))


@pytest.fixture(scope="session")
def crops(run):
    """The preprocessed colour and normals images of the test split of `data`."""
    from edge_rgbd.runs.run import open_run

    opened = open_run(run)
    return opened.load_crops(opened.read_dataset(), "test")


@pytest.fixture(scope="session")
def exported(run):
    """A function that exports `run` for a target and a precision, and returns the path of its model.onnx.

    Each model is exported only once, so tests copy it before they change it.
    """
    from edge_rgbd.export.pipeline import export
    from edge_rgbd.export.recipe import Recipe

    def get_model(target="cpu", precision="fp32"):
        def build(directory):
            report = export(run, directory, Recipe(target=target, precision=precision, backend="onnxruntime"))
            assert report.passed, report.parity.failures

        return get_shared_directory(f"{target}-{precision}", build) / "model.onnx"

    return get_model


@pytest.fixture(scope="session")
def tabletop_model():
    """The path of an fp32 model of the preset `edge`, trained on the real dataset `tabletop`."""
    from edge_rgbd.export.pipeline import export
    from edge_rgbd.export.recipe import Recipe
    from edge_rgbd.training.train import train

    def build(directory):
        train(require_dataset("tabletop"), directory / "run", preset="edge", epochs=6)
        report = export(directory / "run", directory, Recipe(target="cpu", precision="fp32", attack_steps=2))
        assert report.passed, report.parity.failures

    return get_shared_directory("tabletop", build) / "model.onnx"
