"""The command line's help texts, output formats, error messages and exit codes."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import typer
from support import EDGE_RGBD, write_image

from edge_rgbd.cli import app
from edge_rgbd.data import synthetic
from edge_rgbd.vision.crops import cut


@pytest.fixture
def crop(tmp_path):
    """The paths of the colour image and the depth image of one synthetic cone."""
    scene = synthetic.render_scene(np.random.default_rng(5), ["cone"])
    box = scene.objects[0][1]
    color = write_image(tmp_path / "c.png", cut(scene.rgb, box, 0)[..., ::-1])
    return color, write_image(tmp_path / "d.png", cut(scene.depth_mm, box, 0))


def test_importing_the_cli_imports_no_slow_package():
    script = "import sys, edge_rgbd.cli; print(*{'numpy', 'torch', 'cv2', 'onnx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_every_command_option_and_argument_has_a_help_text():
    commands = typer.main.get_command(app).commands
    texts = {name: command.help for name, command in commands.items()}
    for name, command in commands.items():
        texts |= {f"{name} {parameter.opts[0]}": parameter.help for parameter in command.params}
    assert {"train", "train data", "train --seed"} <= texts.keys()
    assert [name for name, text in texts.items() if not (text or "").strip().endswith(".")] == []


def test_the_help_of_evaluate_names_every_threat():
    from edge_rgbd.evaluation.curves import CURVES

    (option,) = (x for x in typer.main.get_command(app).commands["evaluate"].params if x.name == "threat")
    assert [name for name in CURVES if f"`{name}`" not in option.help] == []


def test_predict_prints_one_json_object(cli, exported, crop):
    result = cli("predict", exported("cpu", "int8"), *crop)
    assert result.code == 0
    assert set(result.json) == {
        "label",
        "candidate",
        "confidence",
        "score",
        "rejected",
        "reason",
        "certified",
        "patch_certified",
    }
    assert result.json["candidate"] == "cone"
    assert "Backend: openvino" in cli("predict", exported(), *crop, "--backend", "auto").err


def test_bad_input_gives_a_one_line_error_and_exit_code_2(cli, exported, crop, tmp_path):
    color, depth = crop
    for arguments, cause in [
        (("predict", exported(), color, color), "c.png: 8-bit"),
        (("predict", exported(), tmp_path / "none.png", depth), "none.png: No such file"),
        (("train", tmp_path / "nowhere", "--out", tmp_path / "r"), "nowhere: no such directory"),
        (("train", tmp_path, "--out", tmp_path / "r", "--adversarial-inputs", "normals"), "without --adversarial;"),
        (("export", tmp_path, "--out", tmp_path / "o"), "not a run"),
        (("demo", "--out", tmp_path), "not the demo's"),
    ]:
        result = cli(*arguments)
        assert (result.code, result.out) == (2, "")
        assert cause in result.error


def test_a_truncated_image_prints_only_one_error_line_in_a_real_process(exported, crop, tmp_path):
    cut = tmp_path / "cut.png"
    cut.write_bytes(crop[1].read_bytes()[:200])
    done = subprocess.run(
        [*EDGE_RGBD, "predict", exported(), crop[0], cut], capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stderr) == (
        2,
        f"error: {cut}: not a readable image (truncated, or of an unknown kind)\n",
    )


def test_calibrate_prints_json_on_stdout_and_the_summary_on_stderr(cli, run, tmp_path):
    result = cli("calibrate", shutil.copytree(run, tmp_path / "run"), "--false-reject", "0.2", "--json")
    assert result.json["false_reject"] == 0.2
    assert "Depth cannot tell red_can from blue_can" in result.err


def test_bench_measures_latency_saves_a_plot_and_enforces_a_latency_limit(cli, exported, tmp_path):
    result = cli(
        "bench",
        exported("cpu", "int8"),
        "--seconds",
        0.05,
        "--batch",
        3,
        "--plot",
        tmp_path / "p.png",
        "--json",
    )
    assert result.code == 0
    assert [row["backend"] for row in result.json["backends"]] == ["openvino", "onnxruntime"]
    for row in result.json["backends"]:
        latency = row["batches"][0]["latency"]
        assert 0 < latency["p50_ms"] <= latency["p95_ms"] <= latency["p99_ms"]
        assert list(row["stages"]) == ["prepare", "run", "predict", "classify"]
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    assert cli("bench", exported(), "--backend", "onnxruntime", "--seconds", 0.05, "--max-p99-ms", 0).code == 1


def test_doctor_describes_a_model(cli, exported):
    report = cli("doctor", exported("cpu", "int8"), "--json").json
    assert report["model"]["info"]["precision"] == "int8"
    assert {row["name"]: row["works"] for row in report["backends"]}["onnxruntime"]


def test_doctor_gives_the_command_that_fixes_each_problem(cli, monkeypatch):
    both = [SimpleNamespace(name=name) for name in ("onnxruntime", "onnxruntime_gpu")]
    monkeypatch.setattr("edge_rgbd.doctor.distributions", lambda: both)
    monkeypatch.setattr("edge_rgbd.runtime.backends.tensorrt.library.find_spec", lambda name: None)
    monkeypatch.setattr("edge_rgbd.runtime.backends.tensorrt.library.is_jetson", lambda: True)
    details = {row["name"]: row["detail"] for row in cli("doctor", "--json").json["backends"]}
    assert "pip uninstall -y onnxruntime onnxruntime-gpu" in details["onnxruntime"]
    assert "--system-site-packages" in details["tensorrt"]
