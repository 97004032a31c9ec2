"""A command does not write to a directory that another command has locked."""

import shutil

import pytest
from support import make_tiny_preset

from edge_rgbd import InputError
from edge_rgbd.files import lock_directory
from edge_rgbd.training import train as training


@pytest.mark.parametrize("name", ["calibrate", "cka", "demo"])
def test_a_command_writes_nothing_to_a_locked_directory(cli, run, tmp_path, name):
    out = shutil.copytree(run, tmp_path / "out") if name == "calibrate" else tmp_path / "out"
    arguments = {"calibrate": [out, "--false-reject", 0.3], "cka": [run, "--out", out], "demo": ["--out", out]}[name]
    with lock_directory(out):
        before = {path: path.read_bytes() for path in out.iterdir()}
        assert "another process is working here" in cli(name, *arguments).error
        assert {path: path.read_bytes() for path in out.iterdir()} == before


def test_no_directory_or_lock_is_created_for_a_path_that_is_not_a_run(cli, tmp_path):
    for path in (tmp_path, tmp_path / "typo"):
        assert "not a run" in cli("calibrate", path).error
        assert "not a run" in cli("cka", path, "--out", tmp_path / "out").error
    assert not list(tmp_path.iterdir())


def test_a_run_that_appears_while_the_data_is_read_is_not_replaced(run, small, tmp_path, monkeypatch):
    out, read = tmp_path / "out", training.read_dataset
    monkeypatch.setattr(training, "read_dataset", lambda *a, **k: shutil.copytree(run, out) and read(*a, **k))
    with pytest.raises(InputError, match="already holds a run"):
        training.train(small, out, preset=make_tiny_preset(), epochs=1, weights="none")
    assert (out / "run.json").read_bytes() == (run / "run.json").read_bytes()
