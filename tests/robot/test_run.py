"""Detection in whole frames, the `run` and `record` commands, and `doctor`'s camera check."""

import json
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from support import compute_iou, make_scene, make_tiny_preset, write_frames

from edge_rgbd import Camera, Frame, InputError, Recognizer, Search
from edge_rgbd.data.dataset import read_dataset
from edge_rgbd.data.synthetic import CAMERA
from edge_rgbd.finding.search import find_objects
from edge_rgbd.training.train import train
from edge_rgbd.vision.crops import cut
from edge_rgbd.vision.images import read_pair


@pytest.fixture(scope="module")
def recognizer(exported):
    return Recognizer(exported(), "onnxruntime")


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    return write_frames(tmp_path_factory.mktemp("frames"), [make_scene(seed) for seed in range(100, 112)])


def test_all_objects_in_a_frame_are_classified_in_one_batch(recognizer, monkeypatch):
    sizes, run = [], recognizer.run
    monkeypatch.setattr(recognizer, "run", lambda rgb, normals: sizes.append(len(rgb)) or run(rgb, normals))
    correct = 0
    for rendered in map(make_scene, range(100, 105)):
        detections = recognizer.detect(Frame(rendered.rgb, rendered.depth_mm, CAMERA))
        correct += sum(
            d.candidate == label for d in detections for label, box in rendered.objects if compute_iou(d.box, box) > 0.5
        )
    assert sizes == [6] * 5
    assert correct >= 24


def test_changing_colour_moves_no_box_and_gives_no_certified_object_another_label(recognizer):
    rendered, noise = make_scene(100), np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8)
    before = recognizer.detect(Frame(rendered.rgb, rendered.depth_mm, CAMERA))
    assert any(detection.certified for detection in before)
    for rgb in (noise, 255 - rendered.rgb, make_scene(101).rgb):
        for old, new in zip(before, recognizer.detect(Frame(rgb, rendered.depth_mm, CAMERA)), strict=True):
            assert new.box == old.box
            assert not old.certified or new.label in (None, old.label)


def test_supplied_boxes_are_certified_only_if_declared_independent_of_colour(recognizer):
    rendered = make_scene(100)
    rendered.depth_mm[:40, :40] = 0
    frame, boxes = (
        Frame(rendered.rgb, rendered.depth_mm, CAMERA),
        np.array([*(box for _, box in rendered.objects), (-5, 0, 30, 30)]),
    )
    plain, declared = (
        recognizer.detect(frame, boxes=boxes),
        recognizer.detect(frame, boxes=boxes, boxes_ignore_color=True),
    )
    assert [d.label for d in plain] == [d.label for d in declared]
    assert not any(d.certified for d in plain)
    assert any(d.certified for d in declared)
    assert (plain[-1].reason, plain[-1].position_m, plain[-1].box) == ("no depth", None, (0, 0, 25, 30))
    assert recognizer.detect(frame, boxes=[]) == []
    with pytest.raises(InputError, match="covers nothing"):
        recognizer.detect(frame, boxes=[(700, 0, 10, 10)])


def test_run_writes_json_lines_a_video_and_rejected_crops(cli, exported, frames, tmp_path):
    video, rejected = tmp_path / "out.mp4", tmp_path / "rejected"
    result = cli("run", exported(), "--source", frames, "--json", "--save", video, "--save-rejected", rejected)
    lines = [json.loads(line) for line in result.out.splitlines()]
    assert (result.code, len(lines), lines[-1]["dropped"]) == (0, 12, 0)
    assert set(lines[0]["detections"][0]) == {
        *("label", "candidate", "confidence", "score", "rejected", "reason", "certified", "patch_certified"),
        *("box", "position_m", "size_m", "center_m", "orientation", "extent_m", "truncated", "quarter_turns"),
        *("track_id", "track_label"),
    }
    assert cv2.VideoCapture(str(video)).get(cv2.CAP_PROP_FRAME_COUNT) == 12
    count = sum(found["rejected"] for line in lines for found in line["detections"])
    assert len(read_dataset(rejected).samples) == count > 0
    assert "--overwrite" in cli("run", exported(), "--source", frames, "--save", video).error


def test_only_reports_the_accepted_objects_of_its_labels_under_the_same_ids(cli, exported, tmp_path):
    arguments = "run", exported(), "--source", write_frames(tmp_path / "frames", [make_scene(100)]), "--json"
    everything = cli(*arguments).json["detections"]
    label = next(found["label"] for found in everything if found["label"])
    assert cli(*arguments, "--only", label).json["detections"] == [x for x in everything if x["label"] == label]
    assert "no such class; it has ball" in cli(*arguments, "--only", "bal").error


def test_only_does_not_filter_the_rejected_crops_that_are_saved(cli, exported, frames, tmp_path):
    arguments = "run", exported(), "--source", frames, "--json", "--save-rejected"
    assert cli(*arguments, tmp_path / "all").code == cli(*arguments, tmp_path / "only", "--only", "ball").code == 0
    assert len(read_dataset(tmp_path / "only").samples) == len(read_dataset(tmp_path / "all").samples) > 0


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_rolled_camera_gives_the_labels_of_an_upright_one(recognizer, turns):
    rendered = make_scene(100)
    rgb, depth_mm = (np.rot90(image, turns) for image in (rendered.rgb, rendered.depth_mm))
    rolled = Frame(rgb, depth_mm, Camera(525, 525, *(np.array(depth_mm.shape[::-1]) - 1) / 2))
    expected, found = recognizer.detect(Frame(rendered.rgb, rendered.depth_mm, CAMERA)), recognizer.detect(rolled)
    assert [x.candidate for x in found] == [x.candidate for x in expected]
    assert {x.quarter_turns for x in found} == {4 - turns}
    assert {x.quarter_turns for x in recognizer.detect(rolled, Search(upright=False))} == {0}


def test_run_warns_about_a_different_kind_of_camera(cli, exported, frames, tmp_path):
    arguments = "run", exported(), "--source", frames, "--frames", 1
    assert "the model was trained" not in cli(*arguments).err
    (tmp_path / "c.yaml").write_text(
        "camera_name: realsense\ncamera_matrix: {data: [525, 0, 320, 0, 525, 240, 0, 0, 1]}"
    )
    assert "This is realsense with" in cli(*arguments, "--camera", tmp_path / "c.yaml").err


def test_a_wrong_depth_unit_gives_a_hint_and_the_right_unit_gives_the_same_detections(cli, exported, tmp_path):
    rendered = make_scene(100)
    clean, fine = (write_frames(tmp_path / str(n), [replace(rendered, depth_mm=rendered.depth_mm * n)]) for n in (1, 5))
    assert "--depth-unit-mm" in cli("run", exported(), "--source", fine).err
    assert "--depth-unit-mm" in cli("record", "--source", fine, "--label", "a", "--out", tmp_path / "data").error
    expected = cli("run", exported(), "--source", clean, "--json").json["detections"]
    found = cli("run", exported(), "--source", fine, "--json", "--depth-unit-mm", 0.2).json["detections"]
    assert [(x["label"], x["box"]) for x in found] == [(x["label"], x["box"]) for x in expected]


def test_view_sends_detections_to_a_rerun_viewer(cli, exported, frames, tmp_path):
    pytest.importorskip("rerun")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = "run", exported(), "--source", frames, "--frames", 2, "--view", "--viewer", f"127.0.0.1:{port}"
    assert "no Rerun viewer" in cli(*arguments).error

    import rerun_cli

    viewer, saved = Path(rerun_cli.__file__).with_name("rerun"), tmp_path / "seen.rrd"
    shown = b"camera/detections", b"scene/boxes", b"scene/tracks"
    quiet = {"HOME": str(tmp_path), "CI": "true"}
    subprocess.run([viewer, "analytics", "disable"], env=quiet, check=True, capture_output=True)
    with subprocess.Popen([viewer, "--bind", "127.0.0.1", "--port", str(port), "--save", saved], env=quiet) as server:
        try:
            assert any(time.sleep(0.2) or cli(*arguments).code == 0 for _ in range(50))
            assert any(time.sleep(0.2) or all(path in saved.read_bytes() for path in shown) for _ in range(50))
        finally:
            server.terminate()


def record(cli, directory, scenes, *options):
    """Write the scenes as a directory of frames, and run `edge-rgbd record` on it with `directory` as the dataset."""
    source = write_frames(directory.parent / f"frames-{time.monotonic_ns()}", scenes)
    return cli("record", "--source", source, "--out", directory, "--json", *options)


def test_record_skips_near_duplicates_and_frames_with_several_objects(cli, tmp_path):
    single_object = make_scene(0, ["cone"])
    result = record(
        cli,
        tmp_path / "data",
        [single_object, single_object, make_scene(1), make_scene(2, ["cone"])],
        "--label",
        "cône",
    )
    assert (result.json["crops"], result.json["skipped"]) == (2, {"a near-duplicate": 1, "several objects": 1})
    assert "Record 2 more" in result.err
    assert cv2.imread(result.json["contact_sheet"]).shape == (96, 192, 3)

    dataset = read_dataset(tmp_path / "data")
    assert (dataset.classes, dataset.camera) == (["cône"], CAMERA)
    (region,) = find_objects(single_object.depth_mm, CAMERA, Search())
    rgb, depth_mm = read_pair(dataset.samples[0].color, dataset.samples[0].depth)
    np.testing.assert_array_equal(rgb, cut(single_object.rgb, region.box, 0))
    np.testing.assert_array_equal(depth_mm, cut(single_object.depth_mm, region.box, 0))


@pytest.mark.parametrize(
    ("options", "cause"),
    [(("--label", "../up"), "cannot name"), ((), "either --label"), (("--label", "a"), "several objects in 1")],
)
def test_record_writes_nothing_when_it_refuses_its_input(cli, tmp_path, options, cause):
    assert cause in record(cli, tmp_path / "data", [make_scene(0)], *options).error
    assert not (tmp_path / "data").exists()


def test_recorded_classes_can_be_trained_on_and_recorded_unknown_objects_calibrated_on(cli, tmp_path):
    data, seeds = tmp_path / "data", iter(range(1000))
    for shape, options in (("ball", ["--label", "ball"]), ("box", ["--label", "box"]), ("cone", ["--unknown"])):
        for _ in range(3):
            before = {path: path.read_bytes() for path in data.rglob("*.*")}
            assert record(cli, data, [make_scene(next(seeds), [shape]) for _ in range(8)], *options).code == 0
            assert all(path.read_bytes() == content for path, content in before.items())
    dataset = read_dataset(data)
    assert dataset.classes == ["ball", "box"]
    assert len({(sample.group, sample.split) for sample in dataset.samples + dataset.unknown}) == 9

    summary = train(data, tmp_path / "run", preset=make_tiny_preset(), epochs=40, weights="none")
    assert summary.unknown_crops == 8
    strict = cli("calibrate", tmp_path / "run", "--wrong-accepted", 0.2, "--json")
    assert strict.code == 0, strict.err
    from edge_rgbd.runs.run import open_run

    run = open_run(tmp_path / "run")
    crops = run.load_crops(dataset, "calibration", with_unknown=True)
    assert np.mean(~run.network.run(crops.rgb, crops.normals)["reject"][crops.labels < 0]) <= 0.2


def test_doctor_gives_the_udev_rule(cli, tmp_path, monkeypatch):
    (device := tmp_path / "1-2").mkdir()
    for name, value in {"idVendor": "045e", "idProduct": "02ae", "busnum": "1", "devnum": "5"}.items():
        (device / name).write_text(value + "\n")
    monkeypatch.setattr("edge_rgbd.doctor._USB_DEVICES", tmp_path)
    monkeypatch.setattr("edge_rgbd.doctor._USB_NODES", tmp_path)
    monkeypatch.setitem(sys.modules, "freenect", sys)
    assert "/etc/udev/rules.d" in cli("doctor", "--json").json["cameras"][0]["detail"]
    (tmp_path / "001").mkdir()
    (tmp_path / "001" / "005").touch()
    assert cli("doctor", "--json").json["cameras"][0]["works"]
