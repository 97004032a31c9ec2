"""A small network with the patch guard, and its exports."""

import pytest
from sharing import get_shared_directory
from support import make_tiny_preset

from edge_rgbd.export.pipeline import export
from edge_rgbd.export.recipe import Recipe
from edge_rgbd.runs.run import open_run
from edge_rgbd.training.train import train


@pytest.fixture(scope="session")
def guarded_run(data, run):
    options = {"init": run, "epochs": 6, "learning_rate": 3e-3, "patch_side": 0.25, "device": "cpu"}
    return open_run(
        get_shared_directory("guarded", lambda directory: train(data, directory, preset=make_tiny_preset(), **options))
    )


@pytest.fixture(scope="session")
def guarded(guarded_run):
    """A function that exports `guarded_run` once for a target and a precision, and returns the model's directory."""

    def get_model(target, precision):
        def build(directory):
            recipe = Recipe(target=target, precision=precision, backend="onnxruntime", attack_steps=3)
            report = export(guarded_run.directory, directory, recipe)
            assert report.passed, report.parity.failures

        return get_shared_directory(f"guarded-{target}-{precision}", build)

    return get_model
