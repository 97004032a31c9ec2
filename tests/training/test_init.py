"""`train --init` starts from an earlier run."""

import pytest
import torch
from support import make_tiny_preset

from edge_rgbd import InputError, load_run
from edge_rgbd.training.train import train

# With this learning rate, one epoch leaves the weights almost as they were.
BARELY = {"preset": make_tiny_preset(), "epochs": 1, "learning_rate": 1e-9}


@pytest.mark.parametrize("hold_out", [[], ["cone"]])
def test_it_takes_the_weights_and_the_classifiers_only_for_the_same_classes(hold_out, run, data, tmp_path):
    train(data, tmp_path, init=run, hold_out=hold_out, **BARELY)
    old, new = (dict(load_run(directory).rcfusion.named_parameters()) for directory in (run, tmp_path))
    changed = {
        name
        for name in old
        if old[name].shape != new[name].shape or not torch.allclose(old[name], new[name], atol=1e-6)
    }
    heads = {f"{head}.{part}" for head in ("classifier", "color.head", "depth.head") for part in ("weight", "bias")}
    assert changed == (heads if hold_out else set())


def test_other_layers_and_a_second_source_of_weights_are_refused(run, small, tmp_path, cli):
    out = tmp_path / "run"
    assert (
        "that network has other layers" in cli("train", small, "--out", out, "--init", run, "--preset", "resnet").error
    )
    assert "not a run" in cli("train", small, "--out", out, "--init", small).error
    with pytest.raises(InputError, match="not both"):
        train(small, out, init=run, weights="none", **BARELY)
    assert not out.exists()


def test_held_out_crops_that_the_earlier_run_was_trained_on_are_reported(run, data, small, tmp_path, capsys):
    train(data, tmp_path / "same", init=run, **BARELY)
    assert "was trained on" not in capsys.readouterr().err
    rows = (small / "manifest.csv").read_text().splitlines()
    splits = ["split", *["train"] * 12, *["calibration"] * 48]
    (small / "manifest.csv").write_text("\n".join(f"{row},{split}" for row, split in zip(rows, splits, strict=True)))
    train(small, tmp_path / "other", init=run, **BARELY)
    assert "of this dataset's calibration and test crops" in capsys.readouterr().err
