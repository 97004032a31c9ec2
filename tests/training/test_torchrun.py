"""Two `torchrun` processes on the loopback interface give the same results as a single process."""

import json
import os
import subprocess
import sys

import pytest
import torch
from support import ROOT, make_tiny_preset

from edge_rgbd import load_run
from edge_rgbd.training.presets import PRESETS

pytestmark = pytest.mark.slow

# Each process gets a directory of its own, as on machines that share no disk. The script forces fp32, so that the
# results agree closely. If STOP is set, it exits after the first checkpoint.
SCRIPT = """
import gc; gc.disable()
import os, sys, torch
os.chdir(sys.argv[1] + os.environ["RANK"])
torch.cpu._is_avx512_bf16_supported = torch.cuda.is_bf16_supported = lambda **_: False
torch.backends.cudnn.allow_tf32 = False
from support import make_tiny_preset
from edge_rgbd.cli import main
from edge_rgbd.runs import checkpoint
from edge_rgbd.training import presets
presets.PRESETS["tiny"] = make_tiny_preset()
if "STOP" in os.environ:
    save = checkpoint.Checkpoint.save
    checkpoint.Checkpoint.save = lambda *a, **k: (save(*a, **k), torch.distributed.barrier(), sys.exit(9))
main(sys.argv[2:])
"""
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def launch(directory, processes, *arguments, **variables):
    """Run a command under `torchrun` with this many processes."""
    (directory / "script.py").write_text(SCRIPT)
    for rank in range(processes):
        (directory / f"{processes}-{rank}").mkdir(exist_ok=True)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node", processes]
    command = [sys.executable, *torchrun, directory / "script.py", directory / f"{processes}-"]
    paths = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    variables |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "PYTHONPATH": paths}
    command = list(map(str, [*command, *arguments, "--json"]))
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, timeout=300, check=False)


@pytest.fixture
def run_alone(cli, tmp_path, monkeypatch):
    """A function that runs a command in this process, with the settings of `SCRIPT`, and returns its JSON."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setitem(PRESETS, "tiny", make_tiny_preset())
    return lambda *arguments: cli(*arguments, "--json").json


def parse_output(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("device", DEVICES)
def test_two_processes_train_and_resume_to_the_same_weights_as_one(small, run_alone, tmp_path, device):
    # 36 crops in batches of 9 give the processes unequal shares. Both stages run, and the second is resumed too.
    arguments = ["train", small, "--out", "run", "--preset", "tiny", "--weights", "none", "--device", device]
    arguments += ["--batch-size", 9, "--trunk-epochs", 2, "--epochs", 1, "--learning-rate", 1e-3]
    alone = run_alone(*arguments)
    assert launch(tmp_path, 2, *arguments, STOP="1").returncode
    done = launch(tmp_path, 2, *arguments)
    assert parse_output(done)["shares"] == pytest.approx(alone["shares"], abs=0.1)
    assert done.stderr.count("Resuming after epoch 1") == 1
    assert "Warning" not in done.stderr
    assert not list((tmp_path / "2-1").iterdir())
    rank_zero_directories = ["2-0"]
    if device == "cuda":
        parse_output(launch(tmp_path, 1, *arguments))  # One process has a GPU to itself, so this uses NCCL.
        rank_zero_directories.append("1-0")
    expected = load_run(tmp_path / "run").state_dict()
    for directory in rank_zero_directories:
        torch.testing.assert_close(load_run(tmp_path / directory / "run").state_dict(), expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_two_processes_give_the_same_evaluation_as_one(run, exported, run_alone, tmp_path, device):
    arguments = ["evaluate", run, "--model", exported(), "--out", "out", "--threat", "patch", "--device", device]
    arguments += ["--crops", 6, "--steps", 2, "--backend", "onnxruntime"]
    alone, shared = run_alone(*arguments), parse_output(launch(tmp_path, 2, *arguments))
    # A GPU sums in no fixed order, so on a GPU only the results that involve no attack must be equal.
    for key in alone if device == "cpu" else ("key", "original", "model"):
        assert shared[key] == alone[key]
    assert (tmp_path / "2-0" / "out" / "evaluation.html").exists()
    assert not list((tmp_path / "2-1").iterdir())
