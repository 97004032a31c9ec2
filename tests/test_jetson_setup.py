"""The Jetson set-up script and the systemd unit."""

import os
import shlex
from configparser import ConfigParser

import pytest
import typer
from support import ROOT, run_isolated

from edge_rgbd.cli import app


def test_the_systemd_unit_is_a_valid_command_with_a_named_backend():
    unit = ConfigParser(interpolation=None)
    unit.read(ROOT / "export" / "edge-rgbd.service")
    _, name, *arguments = shlex.split(unit["Service"]["ExecStart"])
    assert typer.main.get_command(app).commands[name].make_context(name, arguments).params["backend"] == "tensorrt"


@pytest.mark.parametrize(
    ("release", "constrained"),
    [
        ("R36 (release), REVISION: 4.3", True),
        ("R38 (release), REVISION: 2.1", False),
        ("R36 (release), REVISION: 3.0", None),
    ],
)
def test_the_jetson_script_picks_its_steps_by_release(tmp_path, release, constrained):
    (tmp_path / "release").write_text(f"# {release}, GCID: 1\n")
    command = "env", f"TEGRA_RELEASE={tmp_path / 'release'}", "bash", ROOT / "export" / "jetson-setup.sh", "--dry-run"
    done = run_isolated(*command, code=2 if constrained is None else 0)
    if constrained is None:
        assert "JetPack 6.1" in done.stderr
    else:
        assert "--system-site-packages" in done.stdout
        assert ("jetpack6-constraints.txt" in done.stdout) == constrained


@pytest.mark.parametrize(
    ("release", "library", "installs_dla"),
    [("R36", "libcuda.so", True), ("R36", "libnvdla_compiler.so", False), ("R38", "libcuda.so", False)],
)
def test_the_jetson_script_upgrades_pip_and_adds_a_missing_dla_library(tmp_path, release, library, installs_dla):
    (tmp_path / "release").write_text(f"# {release} (release), REVISION: 4.3, GCID: 1\n")
    (tmp_path / "ldconfig").write_text(f"#!/bin/sh\necho '{library} (libc6,AArch64) => /usr/lib/{library}'\n")
    (tmp_path / "ldconfig").chmod(0o755)
    settings = f"TEGRA_RELEASE={tmp_path / 'release'}", f"PATH={tmp_path}:{os.environ['PATH']}"
    steps = run_isolated("env", *settings, "bash", ROOT / "export" / "jetson-setup.sh", "--dry-run").stdout
    assert ("nvidia-l4t-dla-compiler" in steps) == installs_dla
    assert -1 < steps.find("install --upgrade pip") < steps.find("[tensorrt,kinect]")
