"""Test that a new rejection check needs only one file in `rejection/`, and its tensor if it runs in the graph."""

import shutil
import sys
from contextlib import contextmanager

import numpy as np
import onnx
import pytest
import torch
from support import make_scene, save_sealed

from edge_rgbd import Frame, InputError, Recognizer, rejection
from edge_rgbd.attacks import losses
from edge_rgbd.attacks.defences import SHIPPED, ModelUnderTest
from edge_rgbd.attacks.judge import Judge
from edge_rgbd.data.synthetic import CAMERA
from edge_rgbd.export.pipeline import export
from edge_rgbd.export.recipe import Recipe
from edge_rgbd.model_format.contract import Thresholds
from edge_rgbd.model_format.graph import set_constant
from edge_rgbd.models.network import Network, to_float_nchw
from edge_rgbd.rejection.rule import get_all_checks
from edge_rgbd.rejection.threats import Threat
from edge_rgbd.runs.run import open_run
from edge_rgbd.runtime.parity.replay import replay
from edge_rgbd.training.calibrate import calibrate
from edge_rgbd.vision.crops import cut

FILES = {
    "toy_energy": """
from edge_rgbd.rejection.check import ScoreCheck

class Energy(ScoreCheck):
    name, reason, output, budget_shares = "energy", "too much energy", "color_energy", (0.15,)

ENERGY = Energy()
""",
    "toy_width": """
import numpy as np
from edge_rgbd.rejection.check import CropCheck

class Width(CropCheck):
    name, reason, priority = "width", "too wide", -1

    def measure(self, crop):
        return crop.depth_mm.shape[1] * np.median(crop.depth_mm[crop.depth_mm > 0]) / crop.camera.fx / 1000

WIDTH = Width()
""",
}


@contextmanager
def toy_checks(directory):
    """Add the checks in `directory` to the `rejection` package, and the energy check's tensor to the network."""
    measure = Network.measure

    def with_energy(network, color, depth):
        return measure(network, color, depth) | {"color_energy": torch.linalg.vector_norm(color["logits"], dim=1)}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rejection, "__path__", [*rejection.__path__, str(directory)])
        patch.setattr(Network, "measure", with_energy)
        get_all_checks.cache_clear()
        try:
            yield
        finally:
            get_all_checks.cache_clear()
            for name in FILES:
                sys.modules.pop(f"edge_rgbd.rejection.{name}", None)


@pytest.fixture(scope="module")
def toy_export(run, tmp_path_factory):
    """A directory with the two files, a run that was calibrated with their checks, and its export."""
    directory = tmp_path_factory.mktemp("toy")
    for name, text in FILES.items():
        (directory / f"{name}.py").write_text(text)
    with toy_checks(directory):
        calibrate(shutil.copytree(run, directory / "run"), false_reject=0.4)
        recipe = Recipe(precision="fp32", backend="onnxruntime", attack_steps=2)
        assert export(directory / "run", directory / "out", recipe).passed
    return directory


@pytest.fixture
def toy(toy_export):
    with toy_checks(toy_export):
        yield toy_export


def test_calibration_gives_each_check_its_share_of_the_false_reject_budget(toy):
    run = open_run(toy / "run")
    crops, thresholds = run.load_crops(run.read_dataset(), "calibration"), run.record.thresholds
    assert list(thresholds) == ["width", "score", "guard", "energy"]
    budget = int(0.4 * (len(crops) + 1)) - 4
    assert (crops.measurements["width"] > thresholds["width"]).sum() == int(0.1 * budget) > 0
    assert crops.compute_decisions(run.network.copy_for_inference().run, thresholds, {})["reject"].sum() == budget


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_the_model_file_lists_the_output_and_every_backend_carries_it(toy, crops, backend):
    recognizer, run = Recognizer(toy / "out", backend), open_run(toy / "run")
    assert recognizer.model.outputs[-3:] == ("color_energy", "features", "depth_features")
    assert recognizer.info.thresholds == run.record.thresholds
    expected = run.network.run(crops.rgb, crops.normals)["color_energy"]
    np.testing.assert_allclose(recognizer.run(crops.rgb, crops.normals)["color_energy"], expected, atol=1e-3)
    assert "Energy threshold" in (toy / "out" / "report.html").read_text()


def test_the_recogniser_reports_the_new_checks_rejection_reasons(toy, crops):
    recognizer = Recognizer(toy / "out", "onnxruntime")
    limits, outputs = recognizer.info.thresholds, recognizer.run(crops.rgb, crops.normals)
    predictions = recognizer.predict(crops.rgb, crops.normals, {"width": np.zeros(len(crops))})
    passes_the_others = (outputs["score"] <= limits["score"]) & outputs["allowed"][
        range(len(crops)), outputs["logits"].argmax(1)
    ]
    expected = passes_the_others & (outputs["color_energy"] > limits["energy"])
    assert [p.reason == "too much energy" for p in predictions] == expected.tolist()
    assert expected.any()

    # Three times as far away, the same pixels are the same shape, but three times as wide.
    shown = make_scene(100)
    found = next(x for x in recognizer.detect(Frame(shown.rgb, shown.depth_mm, CAMERA)) if x.certified)
    far = recognizer.classify(cut(shown.rgb, found.box, 0), 3 * cut(shown.depth_mm, found.box, 0), CAMERA)
    assert (far.candidate, far.reason, far.certified) == (found.label, "too wide", False)


def test_parity_compares_the_output_and_recomputes_the_rule(toy, tmp_path):
    path = shutil.copytree(toy / "out", tmp_path / "out") / "model.onnx"
    assert "pgd_color_energy" in np.load(path.with_name("parity.npz"))
    assert "color_energy: largest error" in [x.figure for x in replay(path).sets["clean"].checks]
    proto = onnx.load(path)
    set_constant(proto.graph, "energy_threshold", np.array(np.float32(1e6)))
    save_sealed(proto, path)
    assert any("reject rule" in failure for failure in replay(path).failures)


def test_the_attacks_judge_and_losses_take_the_new_checks_into_account(toy):
    run = open_run(toy / "run")
    crops, network, thresholds = run.load_crops(run.read_dataset(), "test"), run.network, run.record.thresholds
    # With every label set to unknown, each accepted crop counts as a success for the attacker.
    crops.labels[:] = -1

    def successes(**off):
        network.thresholds = Thresholds(thresholds | off)
        tested = ModelUnderTest(network.run, network.thresholds, thresholds["score"], 1.0)
        return Judge([tested], crops, Threat(budget=0), class_count=6).succeeded[0, SHIPPED]

    energy = network.run(crops.rgb, crops.normals)["color_energy"]
    passes = energy <= thresholds["energy"]
    np.testing.assert_array_equal(successes(), successes(energy=None) & passes)
    assert successes().sum() < successes(energy=None).sum()
    # The attacks cannot aim to pass a check that runs after the graph, so its rejections must not count.
    np.testing.assert_array_equal(successes(width=0.0), successes(width=None))

    outputs = network(*(to_float_nchw(torch.tensor(x)) for x in (crops.rgb, crops.normals)))
    goals = [losses.Goal(torch.ones(len(crops), 6, dtype=bool), Thresholds(score=1.0, energy=x)) for x in (None, 0.1)]
    assert (losses.penalised(network, outputs, goals[1]) > losses.penalised(network, outputs, goals[0])).all()


def test_a_release_without_the_check_refuses_the_model(toy_export):
    with pytest.raises(InputError, match="no check named energy, width; upgrade"):
        Recognizer(toy_export / "out")
