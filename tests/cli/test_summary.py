"""The summary of `train` and `calibrate` states only what was measured."""

import shutil

import numpy as np
import pytest
from support import make_tiny_preset, write_image

from edge_rgbd.cli import show
from edge_rgbd.data.dataset import read_dataset
from edge_rgbd.training.train import train


def filter_manifest(directory, keep):
    """Remove the rows of the directory's manifest for which `keep` is false, and return the directory."""
    header, *rows = (directory / "manifest.csv").read_text().splitlines()
    (directory / "manifest.csv").write_text("\n".join([header, *filter(keep, rows)]))
    return directory


def test_summary_does_not_claim_that_depth_separates_untested_classes(run, small, tmp_path, cli):
    directory = shutil.copytree(run, tmp_path / "run")
    out = cli("calibrate", directory, "--data", filter_manifest(small, lambda row: ",cone," in row)).out
    assert "Depth tells every class" not in out
    assert "No test crops of ball" in out


def test_summary_says_how_well_depth_separates_classes_if_all_were_tested(small, tmp_path, capsys):
    filter_manifest(small, lambda row: ",cone," in row or ",box," in row)
    summary = train(small, tmp_path / "run", preset=make_tiny_preset(), epochs=60, weights="none", detector="centroid")
    show.print_summary(summary, show.Output(False))
    assert "Depth tells every class from the others, on all of its test crops" in capsys.readouterr().out


def test_calibration_crops_without_depth_count_as_rejected(run, small, tmp_path, cli):
    header, *rows = (small / "manifest.csv").read_text().splitlines()
    write_image(small / "empty_depth.png", np.zeros((480, 640), np.uint16))
    rows = [row.replace("scene_0000_depth", "empty_depth") for row in rows[:6]]
    rows += ["scene_0001.jpg,scene_0001_depth.png,cone,other,100,100,300,300"]
    (small / "manifest.csv").write_text("\n".join([f"{header},split", *(f"{row},calibration" for row in rows)]))
    assert len(read_dataset(small).split("calibration")) == 7
    out = cli("calibrate", shutil.copytree(run, tmp_path / "run"), "--data", small, "--false-reject", 0.025).out
    assert "reject 6 of the 7 calibration crops. Their budget is 2.5%" in out


@pytest.mark.parametrize(("inputs", "absent_text"), [("color", "Depth "), ("normals", "colour decides")])
def test_summary_does_not_mention_an_input_that_the_network_ignores(small, tmp_path, capsys, inputs, absent_text):
    summary = train(small, tmp_path / "run", preset=make_tiny_preset(), epochs=1, weights="none", inputs=inputs)
    show.print_summary(summary, show.Output(False))
    assert absent_text not in capsys.readouterr().out
