"""Run the README's commands, from `record` to `run`, as they are written.

Directories of synthetic frames replace the Kinect, a very small network replaces the default one, and random weights
replace the pretrained download. `evaluate` gets fewer attack steps.
"""

import re
import shlex

import safetensors.torch
import torchvision
from support import ROOT, make_scene, make_tiny_preset, write_frames

from edge_rgbd.training.presets import PRESETS


def test_the_readme_commands_work_from_record_to_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(PRESETS, "accurate", make_tiny_preset())
    safetensors.torch.save_file(torchvision.models.resnet18().state_dict(), weights := tmp_path / "w.safetensors")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: weights)
    lines = re.findall(r"^edge-rgbd (.*)", (ROOT / "README.md").read_text(), re.MULTILINE)
    record, *rest = (shlex.split(line, comments=True) for line in lines)
    assert [command[0] for command in (record, *rest)] == ["record", "train", "export", "evaluate", "run"]
    rest[2] += ["--steps", "1"]

    def call(command, scenes=(), **swaps):
        swaps["kinect"] = write_frames(tmp_path / "frames", scenes)
        result = cli(*(swaps.get(word, word) for word in command))
        assert result.code == 0, result.err
        return result

    for take in range(6):
        shape = ("ball", "cone")[take % 2]
        call(record, [make_scene(10 * take + n, [shape]) for n in range(5)], mug=shape)
    *_, shown = (call(command, [make_scene(99, ["ball", "cone"])] * 5) for command in rest)
    assert "5 frames processed" in shown.err
    assert (tmp_path / "deploy" / "model.onnx").exists()
    assert (tmp_path / "results" / "evaluation.html").exists()
