"""COCO, YOLO and BOP annotations, and directories for the splits."""

import json
import re
import shutil

import numpy as np
import pytest
from annotations import WRITERS, write_file
from support import require_dataset, write_crop

from edge_rgbd import Camera, InputError
from edge_rgbd.data.dataset import read_dataset
from edge_rgbd.data.prepared import prepare_crops
from edge_rgbd.robot.scoring.score import score
from edge_rgbd.training.data_checks import check_splits
from edge_rgbd.vision.crops import Preprocessing


@pytest.fixture
def converted(small, tmp_path):
    return lambda layout: WRITERS[layout](read_dataset(small), tmp_path / layout)


def list_boxes(path):
    return [(x.label, x.split, x.box, x.color.name) for x in read_dataset(path).samples]


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    write_file(path, content)


@pytest.mark.parametrize("layout", WRITERS)
@pytest.mark.parametrize("source", ["synthetic", "tabletop"])
def test_a_converted_dataset_gives_the_crops_and_labels_of_its_manifest(small, tmp_path, layout, source):
    original = read_dataset(small if source == "synthetic" else require_dataset(source))
    other, settings = (
        read_dataset(WRITERS[layout](original, tmp_path / "other")),
        Preprocessing(color_px=16, normals_px=16),
    )
    assert (other.layout, other.camera.fx) == (layout, original.camera.fx)
    assert other.classes == ([f"obj_00000{n}" for n in range(1, 7)] if layout == "bop" else original.classes)
    for split in ("train", "calibration", "test"):
        expected, found = (prepare_crops(x, x.split(split), x.classes, settings) for x in (original, other))
        np.testing.assert_equal(vars(found), vars(expected))


@pytest.mark.parametrize("layout", ["coco", "yolo"])
def test_score_gives_the_same_figures_for_converted_frames(exported, small, converted, layout):
    assert score(exported(), converted(layout), split="all").overall == score(exported(), small).overall


@pytest.mark.parametrize("layout", WRITERS)
def test_text_files_give_the_same_result_when_windows_has_saved_them(converted, layout):
    root = converted(layout)
    clean = list_boxes(root)
    for path in (x for x in root.rglob("*.*") if x.suffix in (".json", ".txt", ".yaml")):
        text = path.read_text().replace(': "0.jpg"', r': ".\\0.JPG"')
        path.write_bytes(("\ufeff" + text + "\n").replace("\n", "\r\n").encode())
    assert list_boxes(root) == clean


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace(" ", "\t").replace(".", ","),
        lambda text: text.replace(" ", ";").replace(".", ","),
        lambda text: text.replace(" ", ","),
    ],
)
def test_yolo_labels_give_the_same_boxes_when_a_spreadsheet_has_saved_them(converted, resave):
    root = converted("yolo")
    clean = list_boxes(root)
    for path in root.rglob("*.txt"):
        path.write_text(resave(path.read_text()))
    assert list_boxes(root) == clean


def test_yolo_labels_may_lie_beside_the_images_and_hold_polygons(tmp_path):
    write_crop(tmp_path / "a.png", tmp_path / "a_depth.png", 0)
    write_file(tmp_path / "a.txt", "1 0.5 0.5 0.4 0.5\n0 0.1 0.25 0.9 0.25 0.5 0.75\n")
    write_file(tmp_path / "classes.txt", "no\nred can\n")
    assert list_boxes(tmp_path) == [("red can", "train", (3, 3, 4, 6), "a.png"), ("no", "train", (1, 3, 8, 6), "a.png")]


def test_one_file_or_directory_of_a_split_is_read_as_a_whole_dataset(converted):
    for path in (converted("coco") / "annotations/instances_train2017.json", converted("bop") / "train"):
        assert {split for _, split, *_ in list_boxes(path)} == {"train", "calibration", "test"}


def test_bop_gives_each_frame_its_camera_and_depth_scale_and_leaves_hidden_objects_out(converted):
    root = converted("bop")
    count, scene = len(list_boxes(root)), root / "train" / "000001"
    first = next(iter(json.loads((scene / "scene_gt.json").read_text())))
    edit_json(
        scene / "scene_camera.json",
        lambda x: x[first].update(depth_scale=0.1, cam_K=[900, 0, 320, 0, 900, 240, 0, 0, 1]),
    )
    edit_json(scene / "scene_gt_info.json", lambda x: x[first][0].update(visib_fract=0.05))
    edit_json(scene / "scene_gt_info.json", lambda x: x[first][1].update(bbox_visib=[-1] * 4))
    dataset = read_dataset(root)
    assert len(dataset.samples) == count - 2
    assert {(dataset.get_camera(x).fx, dataset.get_depth_unit(x)) for x in dataset.samples} == {(900, 0.1), (525, 1)}
    given = read_dataset(root, camera=Camera(700, 700, 320, 240), depth_unit_mm=2)
    assert {(given.get_camera(x).fx, given.get_depth_unit(x)) for x in given.samples} == {(700, 2)}


TRAIN_JSON = "annotations/instances_train2017.json"


@pytest.mark.parametrize(
    ("layout", "damage", "cause"),
    [
        ("coco", lambda x: edit_json(x / TRAIN_JSON, lambda y: y["categories"].pop()), "one is not listed"),
        ("coco", lambda x: edit_json(x / TRAIN_JSON, lambda y: y["images"][0].update(width=320)), "are for 320x480"),
        ("coco", lambda x: edit_json(x / TRAIN_JSON, lambda y: y["annotations"][0].update(bbox=[0.1] * 4)), "fract"),
        ("coco", lambda x: edit_json(x / TRAIN_JSON, lambda y: y["annotations"][1].pop("bbox")), "$.annotations[1]"),
        ("coco", lambda x: [path.unlink() for path in x.rglob("*_depth.png")], "lack their colour or depth"),
        ("yolo", lambda x: shutil.rmtree(x / "depth"), "lack their colour or depth"),
        ("yolo", lambda x: (x / "data.yaml").unlink(), "no data.yaml or classes.txt"),
        ("yolo", lambda x: write_file(next(x.glob("labels/val/*")), "\n0 320 240 50 50"), "line 2: expected a class's"),
        ("yolo", lambda x: write_file(next(x.glob("labels/val/*")), "9 .5 .5 .1 .1"), "no name for the class 9"),
        ("bop", lambda x: (x / "val/000001/scene_gt_info.json").unlink(), "scene_gt_info.json, which holds the boxes"),
        ("bop", lambda x: write_file(x / "val/000001/scene_camera.json", {}), "do not agree about frame"),
    ],
)
def test_faulty_annotations_get_a_message_that_names_the_cause(converted, layout, damage, cause):
    damage(root := converted(layout))
    with pytest.raises(InputError, match=re.escape(cause)):
        read_dataset(root)


def write_directories(root, directories):
    for seed, directory in enumerate(directories):
        write_crop(root / directory / "0.png", root / directory / "0_depth.png", seed)
    return root


def test_directories_for_the_splits_give_splits_and_not_classes(tmp_path, capsys):
    dataset = read_dataset(write_directories(tmp_path, ["Train/mug", "Train/cup/take-1", "valid/mug", "test/cup"]))
    expected = {("mug", "train"), ("cup", "train"), ("mug", "calibration"), ("cup", "test")}
    assert {(x.label, x.split) for x in dataset.samples} == expected
    check_splits(dataset)
    said = capsys.readouterr().err
    assert all(x in said for x in ("folders layout", "cup 1 / 0 / 1, mug 1 / 1 / 0", "525 px", "read in millimetres"))


def test_a_class_may_be_called_train(tmp_path):
    assert read_dataset(write_directories(tmp_path, ["train/take-1", "bus/take-1"])).classes == ["bus", "train"]


@pytest.mark.parametrize(
    ("directories", "cause"),
    [(["train", "val"], "in no class's directory"), (["train/mug", "val/mug", "cup"], "cup beside them like classes")],
)
def test_directories_that_could_be_splits_or_classes_are_refused(tmp_path, directories, cause):
    with pytest.raises(InputError, match=cause):
        read_dataset(write_directories(tmp_path, directories))
