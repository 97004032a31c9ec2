"""`teach`, on small networks with the patch guard. `cone` and `bowl` are the classes that one of them never saw."""

import json
import shutil

import numpy as np
import pytest
from msgspec.structs import replace
from support import ROOT, make_tiny_preset

from edge_rgbd import InputError, Recognizer
from edge_rgbd.data.dataset import read_dataset
from edge_rgbd.data.prepared import prepare_crops
from edge_rgbd.evaluation.evaluate import evaluate
from edge_rgbd.export.pipeline import export
from edge_rgbd.export.recipe import Recipe
from edge_rgbd.model_format.contract import HeadInfo
from edge_rgbd.model_format.editing import edit, read_heads
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.model_format.stored_examples import read_examples
from edge_rgbd.rejection.familiarity import make_nearest_centroid_head
from edge_rgbd.robot.scoring.score import score
from edge_rgbd.robot.teaching.heads import Heads
from edge_rgbd.robot.teaching.teach import teach
from edge_rgbd.runs.run import open_run
from edge_rgbd.runs.taught import apply_taught_heads
from edge_rgbd.runtime.backends.tensorrt import library
from edge_rgbd.runtime.backends.tensorrt.compile import compile_engine
from edge_rgbd.training.train import train

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def original(data, tmp_path_factory):
    """The directory of a run of four classes, with its model in `model`."""
    directory = tmp_path_factory.mktemp("four")
    train(
        data,
        directory,
        preset=make_tiny_preset(),
        weights="none",
        epochs=20,
        patch_side=0.25,
        hold_out=["cone", "bowl"],
    )
    assert export(
        directory, directory / "model", Recipe(target="cpu", precision="fp32", backend="onnxruntime", attack_steps=2)
    ).passed
    return directory


@pytest.fixture(scope="module")
def views(data, tmp_path_factory):
    """A function that writes a manifest of the training crops of some classes."""

    def write(*labels, name=None, max_count=None):
        samples = [x for x in read_dataset(data).split("train") if x.label in labels][:max_count]
        rows = (",".join(map(str, (x.color, x.depth, name or x.label, *x.box))) for x in samples)
        path = tmp_path_factory.mktemp("views") / "manifest.csv"
        path.write_text("\n".join(["color,depth,label,x,y,width,height", *rows]))
        return path

    return write


@pytest.fixture(scope="module")
def taught(original, views, tmp_path_factory):
    return teach(original / "model", views("cone"), tmp_path_factory.mktemp("taught"))


def measure_right_and_accepted(model, data, labels):
    dataset = read_dataset(data)
    samples = [sample for sample in dataset.split("test") if sample.label in labels]
    with Recognizer(model, "onnxruntime") as recognizer:
        crops = prepare_crops(dataset, samples, dataset.classes, recognizer.info.preprocessing)
        found = recognizer.predict(crops.rgb, crops.normals, crops.measurements)
    return np.mean([x.label == sample.label for x, sample in zip(found, samples, strict=True)])


def test_a_taught_class_is_recognised_and_the_others_keep_their_weights(original, taught, data):
    old = ["ball", "blue_can", "box", "red_can"]
    assert taught.classes == [*old, "cone"]
    assert measure_right_and_accepted(taught.model, data, ["cone"]) >= 0.7
    assert (
        measure_right_and_accepted(taught.model, data, old)
        >= measure_right_and_accepted(original / "model", data, old) - 0.1
    )
    before, after = (read_heads(ModelFile.read(path)) for path in (original / "model", taught.model))
    assert len(before) == 7
    np.testing.assert_equal({name: weights[:4] for name, weights in after.items()}, before)
    assert (taught.taught[0].is_new, taught.taught[0].is_held_out, list(taught.old_classes)) == (True, True, old)


def test_the_kind_of_classifier_comes_from_the_metadata(original, taught, views, tmp_path):
    model = ModelFile.read(original / "model")
    assert model.info.heads == ModelFile.read(taught.model).info.heads
    assert model.info.heads == HeadInfo(classifier="linear", feature_norm=None)
    info = replace(model.info, heads=HeadInfo(classifier="nearest_centroid", feature_norm=None))
    (tmp_path / "model.onnx").write_bytes(edit(model, info).content)
    heads = read_heads(ModelFile.read(teach(tmp_path, views("cone"), tmp_path / "out").model))
    for name, expected in make_nearest_centroid_head(heads["centroids"]).items():
        np.testing.assert_allclose(heads[name], expected, atol=1e-5)


def test_a_taught_model_passes_parity_is_scored_and_can_be_taught_again(cli, taught, views, small, tmp_path):
    assert cli("parity", taught.model, "--out", tmp_path / "parity.json").code == 0
    assert score(taught.model, small).classes["cone"].recognised > 0
    content = ModelFile.read(taught.model).content
    again = cli("teach", taught.model, views("bowl", "cone"), "--out", tmp_path / "again")
    assert (again.code, "passed the parity check" in again.out) == (0, True)
    model = ModelFile.read(tmp_path / "again")
    assert model.info.classes[4:] == ["cone", "bowl"]
    assert model.info.taught.run_id == ModelFile.read(taught.model).info.taught.run_id
    assert np.bincount(read_examples(model)["labels"]).max() <= 32
    assert ModelFile.read(taught.model).content == content


def test_the_guards_heads_do_not_depend_on_the_features_that_colour_reaches(original):
    model = ModelFile.read(original / "model")
    stored = read_examples(model)
    heads, new = Heads(read_heads(model), model.info.heads), {k: x[:8] for k, x in stored.items()}
    new["labels"] = np.full(8, 4)
    first, second = (
        heads.fit_classes(stored, new | {"features": new["features"] * sign}, 5, model.info.thresholds).weights
        for sign in (1, -1)
    )
    assert {name for name in first if not np.array_equal(first[name], second[name])} == {
        "centroids",
        "classifier_weight",
        "classifier_bias",
    }


def test_pytorch_with_the_taught_heads_gives_the_files_outputs_and_attacks_break_no_proof(
    original, taught, views, tmp_path
):
    model = ModelFile.read(taught.model)
    run = apply_taught_heads(open_run(original), model)
    assert set(model.info.taught.crops) <= {sample.digest for sample in run.read_dataset().split("train")}
    crops = run.load_crops(run.read_dataset(), "test")
    with Recognizer(model, "onnxruntime") as recognizer:
        expected = run.network.run(crops.rgb, crops.normals)
        for name, values in recognizer.run(crops.rgb, crops.normals).items():
            np.testing.assert_allclose(values, expected[name], atol=1e-3)
    found = evaluate(
        original, tmp_path, model=taught.model, threats=["color-l2"], crops=10, steps=3, backend="onnxruntime"
    )
    assert "cone" in (tmp_path / "evaluation.json").read_text()
    assert [check.passed for check in found.self_checks if "-safe crop" in check.name] == [True, True]


@pytest.mark.parametrize("kind", [("tensorrt", "fp16"), ("tensorrt", "int8"), ("cpu", "int8")])
def test_every_precision_can_be_taught_and_tensorrt_compiles_the_result(guarded, views, tmp_path, kind):
    report = teach(guarded(*kind), views("cone", name="hat", max_count=5), tmp_path)
    assert report.parity.passed, report.parity.failures
    assert report.taught[0].fitted_crops == 5
    assert "cone" in report.taught[0].takes_from | report.taught[0].mistaken_for
    if kind[0] == "tensorrt":
        pytest.importorskip("tensorrt_rtx")
        assert compile_engine(ModelFile.read(tmp_path), library.import_tensorrt(rtx=True))


def test_a_model_without_its_parity_file_is_taught_with_a_warning(cli, original, views, tmp_path):
    result = cli(
        "teach",
        shutil.copy(original / "model/model.onnx", tmp_path),
        views("cone"),
        "--out",
        tmp_path / "new",
        "--json",
    )
    assert "parity gate cannot run" in result.err
    assert result.json == json.loads((tmp_path / "new/teach.json").read_text())
    assert result.json["parity"] is None


def test_teach_refuses_what_would_lose_or_confuse_something(original, taught, views, run, tmp_path):
    model, cones = original / "model", views("cone")
    for arguments, cause in (
        ((model, cones, model), "never changes"),
        ((model, views("ball", name="Ball"), tmp_path), "differ only in case"),
        ((ROOT / "tests/stored/format-1/cpu", cones, tmp_path), "format 1 .* Export its run again"),
    ):
        with pytest.raises(InputError, match=cause):
            teach(*arguments, overwrite=True)
    with pytest.raises(InputError, match="taught from a model that is not of"):
        evaluate(run, tmp_path, model=taught.model)
    assert not list(tmp_path.iterdir())
