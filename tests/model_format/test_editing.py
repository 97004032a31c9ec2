"""A model file's thresholds and heads (classifier weights and centroids) can be replaced without PyTorch."""

import numpy as np
import pytest
from support import ROOT

from edge_rgbd import InputError, Recognizer, load_run
from edge_rgbd.model_format.contract import HEADS, CalibrationPolicy
from edge_rgbd.model_format.editing import edit, read_heads
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.robot.refit import refit_thresholds

STORED = ROOT / "tests" / "stored" / "format-1"


@pytest.mark.parametrize("kind", [("cpu", "fp32"), ("cpu", "int8"), ("tensorrt", "fp16")])
def test_the_heads_in_the_file_equal_those_of_the_network(exported, run, kind):
    heads = read_heads(ModelFile.read(exported(*kind)))
    assert list(heads) == [name for name in HEADS if not name.startswith("patch")]
    np.testing.assert_equal(heads, load_run(run).get_heads())


def test_heads_can_be_read_from_a_stored_format_1_file():
    np.testing.assert_equal(read_heads(ModelFile.read(STORED / "cpu")), load_run(STORED / "run").get_heads())


def test_replacing_the_heads_changes_file_and_network_alike(exported, run, crops):
    model, network = ModelFile.read(exported()), load_run(run)
    before = network.run(crops.rgb, crops.normals)
    reversed_classes = {name: weights[::-1].copy() for name, weights in network.get_heads().items()}
    network.replace_heads(reversed_classes)
    edited = Recognizer(edit(model, model.info, heads=reversed_classes), "onnxruntime")
    for outputs in (network.run(crops.rgb, crops.normals), edited.run(crops.rgb, crops.normals)):
        for name in ("logits", "depth_probs", "score"):
            np.testing.assert_allclose(
                outputs[name], before[name] if name == "score" else before[name][:, ::-1], atol=1e-3
            )


@pytest.mark.parametrize("heads", [{"centroids": np.zeros((6, 3))}, {"centroid": np.zeros((6, 64))}])
def test_a_head_with_a_wrong_shape_or_name_is_refused(exported, run, heads):
    model = ModelFile.read(exported())
    for replace in (load_run(run).replace_heads, lambda heads: edit(model, model.info, heads=heads)):
        with pytest.raises(InputError, match="centroid"):
            replace(heads)


def test_thresholds_are_refitted_on_the_files_own_outputs(exported, crops):
    model = refit_thresholds(ModelFile.read(exported()), crops, CalibrationPolicy(detector="guarded", false_reject=0.5))
    assert model.info.false_reject == 0.5
    assert Recognizer(model, "onnxruntime").run(crops.rgb, crops.normals)["reject"].sum() == (len(crops) + 1) // 2 - 2
