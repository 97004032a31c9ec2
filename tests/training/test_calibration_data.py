"""A run stores the crops that it was last calibrated on, and later commands use those.

A "site" here is a second dataset, from another place and camera than the training data.
"""

import json
import shutil

import cv2
import numpy as np
import pytest
from support import make_tiny_preset, write_image

from edge_rgbd import Camera, InputError, Recognizer
from edge_rgbd.data import synthetic
from edge_rgbd.data.dataset import read_dataset
from edge_rgbd.data.prepared import prepare_crops
from edge_rgbd.evaluation import evaluate as evaluating
from edge_rgbd.export import model as export_model
from edge_rgbd.export import pipeline
from edge_rgbd.export.recipe import Recipe
from edge_rgbd.model_format.stored_examples import read_examples
from edge_rgbd.runs import stored_crops
from edge_rgbd.runs.run import open_run
from edge_rgbd.runs.stored_crops import load_export_crops, read_stored_crops
from edge_rgbd.training.calibrate import calibrate
from edge_rgbd.training.train import train

SITE_FX = 700


@pytest.fixture(scope="module")
def site_template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    synthetic.write_dataset(directory, scenes=10, seed=7)
    (directory / "camera.yaml").write_text(f"camera_matrix: {{data: [{SITE_FX}, 0, 320, 0, {SITE_FX}, 240, 0, 0, 1]}}")
    return directory


@pytest.fixture
def site(site_template, tmp_path):
    return shutil.copytree(site_template, tmp_path / "site")


@pytest.fixture
def directory(run, tmp_path):
    return shutil.copytree(run, tmp_path / "run")


@pytest.fixture
def export(exported, tmp_path, monkeypatch):
    """Return a function that makes a run's model file, without tracing, quantising or running the parity gate.

    The graph is always an fp32 one, so fitting on the right crops reproduces the run's own thresholds.
    """
    import onnx

    graph = exported()
    monkeypatch.setattr(export_model, "make_graph", lambda *_: onnx.load(graph))

    class StopBeforeGate(Exception):
        pass

    def stop(run, model, *_):
        raise StopBeforeGate(model)

    monkeypatch.setattr(pipeline, "_run_gate", stop)

    def call(directory, precision="int8", **options):
        with pytest.raises(StopBeforeGate) as made:
            pipeline.export(directory, tmp_path / "out", Recipe(target="cpu", precision=precision), **options)
        return made.value.args[0]

    return call


def edit_record(directory, change):
    record = json.loads((directory / "run.json").read_text())
    change(record)
    (directory / "run.json").write_text(json.dumps(record))


def remove_keys(directory, *keys):
    """Make `run.json` that of an older run, which has no `crops_sha256` and in release 0.2.0 no `calibration`."""
    edit_record(directory, lambda record: [record.pop(key, None) for key in ("crops_sha256", "policy", *keys)])


def lose_training_data(directory):
    edit_record(directory, lambda record: record["data"].update(path=str(directory / "gone"), path_from_run=None))


def assert_has_the_runs_calibration(model, directory, fx=SITE_FX):
    """Assert that the model file has the run's thresholds, and a camera with the focal length `fx`."""
    found, expected = model.info.thresholds, open_run(directory).record.thresholds
    assert found == pytest.approx(expected, rel=1e-3)
    assert model.info.camera.fx == fx


def test_a_real_int8_file_is_fitted_on_the_new_site(directory, site, tmp_path):
    calibrate(directory, data=site, false_reject=0.5)
    run = open_run(directory)
    model = export_model.make_model(run, Recipe(target="cpu"), tmp_path)
    dataset = read_dataset(site)
    crops = prepare_crops(dataset, dataset.split("calibration"), run.record.classes, model.info.preprocessing)
    outputs = Recognizer(model, "onnxruntime").run(crops.rgb, crops.normals)
    # A threshold is one of the values that it was fitted on.
    assert np.isclose(outputs["score"], model.info.thresholds["score"], rtol=1e-6).any()
    assert model.info.camera.fx == SITE_FX


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_export_uses_the_new_sites_thresholds_and_camera(directory, site, export, precision):
    calibrate(directory, data=site)
    assert_has_the_runs_calibration(export(directory, precision), directory)


def test_a_camera_given_without_new_data_is_recorded(directory, export):
    calibrate(directory, camera=Camera(300, 300, 320, 240))
    calibrate(directory)
    assert_has_the_runs_calibration(export(directory), directory, 300)
    assert_has_the_runs_calibration(export(directory, camera=Camera(900, 900, 320, 240)), directory, 300)


def test_calibrate_keeps_using_the_site_until_other_data_is_given(directory, site, data):
    before = open_run(directory).record.thresholds
    at_site = calibrate(directory, data=site).thresholds
    assert calibrate(directory).thresholds == at_site != before
    assert calibrate(directory, data=data).thresholds["score"] == pytest.approx(before["score"], rel=1e-4)


def test_a_run_exports_the_same_int8_file_after_its_dataset_has_changed_or_is_gone(small, tmp_path):
    train(small, tmp_path / "run", preset=make_tiny_preset(), epochs=1, weights="none")
    recipe = Recipe(target="cpu", backend="onnxruntime", attack_steps=1, attacked_crops=4)

    def compute_export(name):
        report = pipeline.export(tmp_path / "run", tmp_path / name, recipe)
        return report.parity.model_sha256, report.parity.sets

    expected = compute_export("with data")
    for path in small.glob("*.jpg"):
        write_image(path, 255 - cv2.imread(str(path)))
    assert compute_export("changed") == expected
    shutil.rmtree(small)
    assert compute_export("gone") == expected


def test_calibrating_on_a_site_renews_the_stored_crops_and_keeps_the_training_ones(directory, site, export):
    before = read_stored_crops(open_run(directory))
    lose_training_data(directory)
    calibrate(directory, data=site)
    counts = [len(read_dataset(site).split(split)) for split in ("calibration", "test")]
    shutil.rmtree(site)
    after = read_stored_crops(open_run(directory))
    assert [len(after.calibration), len(after.held_out), len(after.ranges)] == [*counts, 256]
    np.testing.assert_array_equal(after.examples.rgb, before.examples.rgb)
    assert len(list(directory.glob("crops-*"))) == 1
    model = export(directory)
    assert_has_the_runs_calibration(model, directory)
    assert np.bincount(read_examples(model)["is_calibration"]).tolist() == [6 * 16, counts[0]]


def test_the_stored_calibration_crops_are_limited_in_size_and_keep_every_class(directory, monkeypatch):
    monkeypatch.setattr(stored_crops, "MAX_CALIBRATION_BYTES", limit := 200_000)
    summary = calibrate(directory)
    crops = read_stored_crops(open_run(directory)).calibration
    assert 0.95 * limit < crops.rgb.nbytes + crops.normals.nbytes <= limit
    assert len(crops) < summary.calibration_crops and set(crops.labels) == set(range(6))


def test_only_a_recipe_that_needs_more_crops_than_the_run_stores_reads_the_dataset(directory):
    assert len(load_export_crops(open_run(directory), range_count=280).ranges) == 280
    lose_training_data(directory)
    crops = load_export_crops(open_run(directory), range_count=10, held_out_count=5)
    assert (len(crops.ranges), len(crops.held_out)) == (10, 5)
    with pytest.raises(InputError, match="no longer there; say where it is with --data"):
        load_export_crops(open_run(directory), held_out_count=1001)


def test_a_damaged_or_deleted_crops_file_stops_export_until_calibrate_writes_it_again(directory, export):
    (path,) = directory.glob("crops-*")
    content = path.read_bytes()
    path.write_bytes(content[:-1])
    with pytest.raises(InputError, match=r"damaged .* run `edge-rgbd calibrate`"):
        export(directory)
    path.unlink()
    with pytest.raises(InputError, match=r"No such file.* run `edge-rgbd calibrate`"):
        export(directory)
    calibrate(directory)
    assert path.read_bytes() == content


def test_calibrate_stores_the_crops_of_an_older_run_if_its_training_data_is_found(directory, site, capsys):
    (path,) = directory.glob("crops-*")
    content = path.read_bytes()
    path.unlink()
    remove_keys(directory)
    calibrate(directory)
    assert path.read_bytes() == content
    remove_keys(directory)
    lose_training_data(directory)
    calibrate(directory, data=site)
    assert open_run(directory).record.crops_sha256 is None
    assert "The training crops are not at" in capsys.readouterr().err


def test_an_older_run_takes_the_moved_training_data_or_the_moved_site(directory, site, small, export, capsys):
    calibrate(directory, data=site)
    remove_keys(directory)
    assert_has_the_runs_calibration(export(directory, data=small), directory)
    moved = site.rename(site.with_name("moved"))
    for options in ({}, {"data": small}):
        with pytest.raises(InputError, match=r"site: the data that the run was last calibrated on is no longer there"):
            export(directory, **options)
    assert_has_the_runs_calibration(export(directory, data=moved), directory)
    capsys.readouterr()
    assert_has_the_runs_calibration(export(directory, "fp16"), directory)
    assert "the gate runs on the training data" in capsys.readouterr().err


def test_an_older_run_ignores_added_crops_and_refuses_altered_ones(directory, site, export):
    calibrate(directory, data=site)
    remove_keys(directory)
    crop = read_dataset(site).split("calibration")[0]
    manifest = site / "manifest.csv"
    rows = [f"{crop.color.name},{crop.depth.name},cone,{crop.group},{x},0,50,50\n" for x in range(20)]
    manifest.write_text(manifest.read_text() + "".join(rows))
    (site / "camera.yaml").write_text("camera_matrix: {data: [300, 0, 320, 0, 300, 240, 0, 0, 1]}")
    assert_has_the_runs_calibration(export(directory), directory)
    write_image(crop.color, 255 - cv2.imread(str(crop.color)))
    with pytest.raises(InputError, match="has changed: 6 of its 12 calibration crops"):
        export(directory)


def test_a_site_has_its_own_camera_and_depth_unit(directory, site, export, cli):
    edit_record(directory, lambda record: record["data"].update(camera_given=True, depth_unit_mm=0.01))
    calibrate(directory, data=site)
    assert_has_the_runs_calibration(export(directory), directory)
    for path in site.glob("*_depth.png"):
        write_image(path, cv2.imread(str(path), cv2.IMREAD_UNCHANGED) // 100)
    assert "--depth-unit-mm" in cli("calibrate", directory, "--data", site).error
    assert cli("calibrate", directory, "--data", site, "--depth-unit-mm", 100).code == 0
    assert_has_the_runs_calibration(export(directory), directory)


def test_activations_are_measured_on_the_classes_that_the_site_lacks(directory, site, export):
    header, *rows = (site / "manifest.csv").read_text().splitlines()
    (site / "manifest.csv").write_text("\n".join([header, *(row for row in rows if ",cone," in row)]))
    calibrate(directory, data=site)
    assert_has_the_runs_calibration(export(directory), directory)
    assert set(load_export_crops(open_run(directory)).ranges.labels) == set(range(6))


def test_unrecorded_calibration_data_is_recognised_by_reproducing_the_thresholds(directory, site, export, capsys):
    remove_keys(directory, "calibration")
    assert_has_the_runs_calibration(export(directory, data=site), directory, synthetic.CAMERA.fx)
    calibrate(directory, camera=Camera(300, 300, 320, 240))
    calibrate(directory, data=site)
    remove_keys(directory, "calibration")
    with pytest.raises(InputError, match=r"thresholds do not follow from .*edge-rgbd calibrate"):
        export(directory)
    with pytest.raises(InputError, match="thresholds do not follow from"):
        calibrate(directory)
    assert_has_the_runs_calibration(export(directory, "fp32"), directory, synthetic.CAMERA.fx)
    assert "The training camera is assumed, which may be wrong" in capsys.readouterr().err
    for precision in ("int8", "fp32"):
        assert_has_the_runs_calibration(export(directory, precision, data=site), directory)


def test_evaluate_fits_its_baselines_on_the_site(directory, site, small, tmp_path, monkeypatch):
    calibrate(directory, data=site, detector="centroid")

    def compare(network, models, *_):
        # With the centroid detector, the baseline from the paper is the same rule as the run's own.
        assert models[0].detector_threshold == pytest.approx(network.thresholds["score"])
        raise KeyboardInterrupt

    monkeypatch.setattr(evaluating, "AttackRunner", compare)
    for options in ({}, {"data": small}):
        with pytest.raises(KeyboardInterrupt):
            evaluating.evaluate(directory, tmp_path / "out", **options)
