"""COCO, YOLO and BOP datasets as annotation tools export them: splits, file names and box geometry."""

import json
import re
import shutil

import numpy as np
import pytest
from annotations import write_file
from PIL import Image, ImageOps
from support import write_crop, write_image

from edge_rgbd import InputError
from edge_rgbd.data.dataset import list_crops
from edge_rgbd.data.split_names import infer_sibling_splits
from edge_rgbd.vision.crops import cut
from edge_rgbd.vision.images import read_pair

HASH = "0123456789abcdef" * 2
LABEL_LINE = "0 0.5 0.5 0.4 0.5\n"


def write_frames(root, stems, color="{}.png", depth="{}_depth.png", label=None):
    for stem in stems:
        write_crop(root / color.format(stem), root / depth.format(stem), tuple(stem.encode()))
        if label:
            write_file(root / label.format(stem), LABEL_LINE)


def write_yolo_frames(root, stems):
    write_frames(root, stems, "images/{}.png", "depth/{}.png", "labels/{}.txt")


def write_coco_file(path, file_names, label="mug", image_fields=None, info=None, **annotation_fields):
    images = [{"id": index, "file_name": name, **(image_fields or {})} for index, name in enumerate(file_names)]
    annotations = [{"image_id": x["id"], "category_id": 1, "bbox": [1, 2, 4, 6], **annotation_fields} for x in images]
    write_file(
        path, {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": label}], "info": info}
    )


def read_splits(path):
    return {x.color.stem: x.split for x in list_crops(path).samples}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("instances_train2017 person_keypoints_val2017 instances_Test", "train calibration test"),
        ("obj_Train_data obj_Validation_data", "train calibration"),
        ("train_pbr test_primesense models", "train test -"),
        ("test_tubes_train test_tubes_val test_tubes_test", "train calibration test"),
        ("toy-train_train toy-train_val", "train calibration"),
        ("cupsTrain cupsTest", "train test"),
        ("train test_hard", "train test"),
        ("cups cups_test", "- test"),
        ("test_tubes test_tubes_train test_tubes_val", "- train calibration"),
        ("toy-train", "-"),
        ("toy-train toy-car", "- -"),
        ("toy-train test_tubes", "- -"),
        ("test_tubes_1 test_tubes_2 latest", "- - -"),
    ],
)
def test_split_word_counts_only_alone_or_by_contrast(names, expected):
    splits = infer_sibling_splits(names.split())
    assert [splits.get(name, "-") for name in names.split()] == expected.split()


LISTS = "train: one.txt\ntest: lists/two.txt"


@pytest.mark.parametrize(
    ("config_name", "settings", "line"),
    [
        ("set/data.yaml", "train: {root}/images/x\ntest: {root}/images/y/", ""),
        ("set/data.yaml", "train: /home/other/test/images/x\ntest: /home/other/test/images/y", ""),
        ("set/data.yaml", "Train: D:\\set\\Images\\X\nTest: D:\\set\\Images\\Y\nval:", ""),
        ("set/data.yaml", "path: ../datasets/absent\ntrain: [images/x/scene]\ntest: [./images/y]", ""),
        ("set/data.yaml", "train: ../images/x\nval: ../valid/absent\ntest: ../images/y", ""),
        ("set/data.yaml", "train: images\ntest: images/y", ""),
        ("set/data.yaml", "train: images/x\nval: images/y\ntest: images/y", ""),
        ("set/data.yaml", "train: images/x\nval: images/x\ntest: images/y", ""),
        ("set/data.yaml", "train: images/x\ntest: images", ""),
        ("data.yaml", "path: set\ntrain: images/x\ntest: images/y", ""),
        ("configs/cups.yaml", "path: {root}\ntrain: images/x\ntest: images/y", ""),
        ("configs/cups.yaml", "train: ../set/images/x\ntest: ../set/images/y", ""),
        ("set/data.yaml", LISTS, "{root}/images/{stem}.png"),
        ("set/data.yaml", LISTS, "./images/{stem}.png"),
        ("set/data.yaml", LISTS, "data/images/{stem}.jpg"),
        ("set/data.yaml", LISTS, "C:\\Users\\me\\set\\images\\{stem}.PNG\r"),
    ],
)
def test_yolo_splits_are_applied(tmp_path, config_name, settings, line):
    write_yolo_frames(root := tmp_path / "set", ["x/scene/a", "y/scene/b"])
    write_file(root / "one.txt", line.format(root=root, stem="x/scene/a"))
    write_file(root / "lists/two.txt", line.format(root=root, stem="y/scene/b"))
    write_file(config := tmp_path / config_name, f"names: [mug]\n{settings.format(root=root)}")
    assert read_splits(config) == read_splits(config.parent) == {"a": "train", "b": "test"}


def test_darknet_lists_are_applied_and_unlisted_images_are_skipped(tmp_path, capsys):
    write_frames(tmp_path, "abcd", "obj_train_data/{}.png", "depth/{}.png", "obj_train_data/{}.txt")
    write_file(tmp_path / "obj.names", "mug")
    write_file(tmp_path / "obj.data", "classes = 1\ntrain = data/train.txt\nvalid = data/second.txt\neval = coco\n")
    for list_name, stem in (("train", "a"), ("second", "b"), ("test", "c")):
        write_file(tmp_path / f"{list_name}.txt", f"data/obj_train_data/{stem}.png\n")
    assert read_splits(tmp_path) == {"a": "train", "b": "calibration", "c": "test"}
    assert "1 labelled images are in no split" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("train: images/x\ntest: images/typo", "no image is found at images/typo"),
        ("train: images\ntest: images/typo", "no image is found at images/typo"),
        ("train: images\ntest: absent.txt", "absent.txt, which lists"),
        ("train: images\ntest: typo.txt", "no image is found at images/z/b.png"),
        ("train: /old/one/images\ntest: /old/two/images", "both resolve to"),
        ("val: [[images]]", "expected `val:` with a directory"),
        ("path: [a]", "expected `path:`"),
        ("a: " + "[" * 5000, "nested too deeply"),
        ("a0: &0 [x]\n" + "".join(f"a{n + 1}: &{n + 1} [{f'*{n},' * 50}]\n" for n in range(9)), "values in a YAML"),
    ],
    ids=lambda value: value[:30],
)
def test_unusable_yolo_settings_are_refused(tmp_path, settings, cause):
    write_yolo_frames(tmp_path, ["x/a", "y/b"])
    write_file(tmp_path / "typo.txt", "images/z/b.png")
    write_file(tmp_path / "data.yaml", f"names: [mug]\n{settings}")
    with pytest.raises(InputError, match=re.escape(cause)):
        list_crops(tmp_path / "data.yaml")


@pytest.mark.parametrize(
    ("directories", "expected"),
    [(("train", "test"), ("train", "test")), (("toy-train", "test_tubes"), (None, None))],
)
def test_directory_names_give_splits_where_nothing_else_does(tmp_path, directories, expected):
    stems = [f"{directories[0]}/a", f"{directories[1]}/b"]
    write_yolo_frames(yolo := tmp_path / "test/yolo", stems)
    write_file(yolo / "classes.txt", "mug")
    write_frames(coco := tmp_path / "test/coco", stems)
    write_coco_file(coco / "toy-train.json", [f"{stem}.png" for stem in stems])
    assert read_splits(yolo) == read_splits(coco) == dict(zip("ab", expected, strict=True))


def test_enclosing_directory_is_no_split(tmp_path):
    write_frames(tmp_path / "test/images", "ab")
    write_coco_file(tmp_path / "test/train.json", ["a.png"])
    write_coco_file(tmp_path / "test/val.json", ["b.png"])
    assert read_splits(tmp_path) == {"a": "train", "b": "calibration"}


def test_names_that_may_or_may_not_be_splits_are_refused(tmp_path):
    write_frames(tmp_path, "ab")
    write_coco_file(tmp_path / "train_station.json", ["a.png"])
    write_coco_file(tmp_path / "test_tubes.json", ["b.png"])
    with pytest.raises(InputError, match="may or may not be splits"):
        list_crops(tmp_path)


@pytest.mark.parametrize("form", ["{split}/mug/{stem}", "mug/{split}/{stem}", "cups_{split}/mug/{stem}"])
def test_split_directories_may_be_above_or_below_the_classes(tmp_path, form):
    stems = [form.format(split="train", stem="a"), form.format(split="test", stem="b")]
    write_frames(tmp_path, [*stems, stems[0].replace("mug", "can")])
    assert read_splits(tmp_path) == {"a": "train", "b": "test"}
    assert {x.label for x in list_crops(tmp_path).samples} == {"can", "mug"}


def test_copy_of_a_paired_image_shares_its_depth_but_a_namesake_does_not(tmp_path):
    write_frames(tmp_path, "a", "rgb/{}.png", "depth/{}.png", "labels/{}.txt")
    write_file(tmp_path / "images/a.png", tmp_path / "rgb/a.png")
    write_file(tmp_path / "data.yaml", "names: [mug]\ntrain: images")
    write_coco_file(tmp_path / "boxes.json", ["a.png"])
    for name in ("data.yaml", "boxes.json"):
        assert [x.depth for x in list_crops(tmp_path / name).samples] == [tmp_path / "depth/a.png"]
    write_image(tmp_path / "images/a.png", np.zeros((12, 10, 3), np.uint8))
    for name, cause in (("data.yaml", "lack their colour or depth"), ("boxes.json", "could be")):
        with pytest.raises(InputError, match=cause):
            list_crops(tmp_path / name)


def test_yolo_label_file_is_never_applied_to_a_namesake(tmp_path):
    write_yolo_frames(tmp_path, ["a"])
    write_frames(tmp_path, ["a"], "labels/rgb/{}.png", "labels/depth/{}.png")
    write_file(tmp_path / "classes.txt", "mug")
    assert [x.color for x in list_crops(tmp_path).samples] == [tmp_path / "images/a.png"]
    write_file(tmp_path / "images/a.txt", "0 0.3 0.3 0.2 0.2")
    with pytest.raises(InputError, match="give different boxes"):
        list_crops(tmp_path)


@pytest.mark.parametrize("file_name", ["{set}/{index}.png", "{index}.png", "C:\\old\\{set}\\{index}.png"])
@pytest.mark.parametrize("json_name", ["{set}.json", "annotations/instances_{set}.json", "{set}/_annotations.json"])
@pytest.mark.parametrize("sets", [("train", "test"), ("monday", "tuesday")])
def test_coco_boxes_of_a_missing_image_are_not_applied_to_a_namesake(tmp_path, capsys, file_name, json_name, sets):
    for name in sets:
        write_frames(tmp_path / name, "012")
        write_coco_file(
            tmp_path / json_name.format(set=name), [file_name.format(set=name, index=x) for x in "012"], name
        )
    (tmp_path / sets[1] / "2.png").unlink()
    for path, count in ((tmp_path, 5), (tmp_path / json_name.format(set=sets[1]), 2)):
        samples = list_crops(path).samples
        assert len(samples) == count
        assert all(x.color.parent.name == x.label for x in samples)
        assert "2.png of " in capsys.readouterr().err
    for path in (tmp_path / sets[1]).glob("*.png"):
        path.unlink()
    for path in (tmp_path, tmp_path / json_name.format(set=sets[1])):
        with pytest.raises(InputError, match="lack their colour or depth"):
            list_crops(path)


def test_coco_files_may_divide_one_directory_and_overlap(tmp_path, capsys):
    write_frames(tmp_path / "train", "abc")
    write_coco_file(tmp_path / "all.json", ["a.png", "b.png", "c.png"])
    write_coco_file(tmp_path / "train.json", ["train/a.png", "train/b.png"])
    write_coco_file(tmp_path / "test.json", ["train/b.png", "c.png"])
    assert [(x.color.stem, x.split) for x in list_crops(tmp_path).samples] == [
        ("a", "train"),
        ("b", "test"),
        ("c", "test"),
    ]
    assert "1 images are in several splits" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"attributes": {"rotation": 90.0}, "segmentation": []}, (0, 3, 6, 4)),
        ({"attributes": {"rotation": 30}, "bbox": [10, 20, 40, 10]}, (10, 11, 40, 29)),
        ({"attributes": {"rotation": "upright"}}, (1, 2, 4, 6)),
        ({"attributes": {"rotation": 90}, "segmentation": [[1, 2, 5, 4, 3, 8]]}, (1, 2, 4, 6)),
        ({"attributes": {"rotation": 90}, "segmentation": {"counts": "0", "size": [12, 10]}}, (1, 2, 4, 6)),
        ({"bbox": [3, 5, 4, 6, 90], "bbox_mode": 4}, (0, 3, 6, 4)),
        ({"bbox": [3, 5, 4, 6, 0.7], "segmentation": [[1, 2, 5, 4, 3, 8]]}, (1, 2, 4, 6)),
        ({"bbox": [1, 2, 5, 8], "bbox_mode": 0}, (1, 2, 4, 6)),
        ({"bbox": [3, 5, 4, 6, 0.7]}, None),
        ({"rotation": 45}, None),
    ],
)
def test_rotated_coco_box_gives_its_enclosing_box_or_is_refused(tmp_path, fields, expected):
    write_frames(tmp_path, "a")
    write_coco_file(tmp_path / "boxes.json", ["a.png"], **fields)
    if expected:
        assert [x.box for x in list_crops(tmp_path).samples] == [expected]
    else:
        with pytest.raises(InputError, match="rotation in an unknown convention"):
            list_crops(tmp_path)


@pytest.mark.parametrize("bbox", [[0, 0, 0, 0], [3, 4, 5, 0], [3, 4, 0.3, 5]])
def test_coco_box_of_zero_area_is_skipped_and_counted(tmp_path, capsys, bbox):
    write_frames(tmp_path, "ab")
    write_coco_file(tmp_path / "one.json", ["a.png"])
    write_coco_file(tmp_path / "two.json", ["b.png"], bbox=bbox)
    assert list(read_splits(tmp_path)) == ["a"]
    assert "1 boxes have zero area" in capsys.readouterr().err


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("depth_form", ["stored", "displayed", "tagged"])
@pytest.mark.parametrize("tool", ["yolo", "coco", "label studio"])
def test_box_on_an_image_with_exif_orientation_covers_its_object(tmp_path, orientation, depth_form, tool):
    stored = np.zeros((16, 24), np.uint8)
    stored[2:7, 3:11] = 255
    (image := Image.fromarray(stored)).getexif()[0x112] = orientation
    image.save(tmp_path / "a.jpg", exif=image.getexif(), quality=100)
    displayed = np.array(ImageOps.exif_transpose(image))
    depth = np.where(displayed if depth_form == "displayed" else stored, 500, 900).astype(np.uint16)
    Image.fromarray(depth).save(tmp_path / "a_depth.png", exif=image.getexif() if depth_form == "tagged" else b"")
    (left, top, right, bottom), (height, width) = Image.fromarray(displayed).getbbox(), displayed.shape
    if tool == "yolo":
        write_file(
            tmp_path / "a.txt",
            f"0 {left / width} {top / height} {right / width} {top / height} {right / width} {bottom / height}",
        )
        write_file(tmp_path / "classes.txt", "mug")
    else:
        size = {"width": width, "height": height} if tool == "coco" else {"width": 24, "height": 16}
        bbox, info = [left, top, right - left, bottom - top], {"contributor": tool.title()}
        write_coco_file(tmp_path / "result.json", ["a.jpg"], image_fields=size, info=info, bbox=bbox)
    if orientation in (2, 3, 4) and depth_form != "tagged":
        with pytest.raises(InputError, match=f"EXIF orientation {orientation}"):
            list_crops(tmp_path)
        return
    (sample,) = list_crops(tmp_path).samples
    rgb, depth_mm = (cut(x, sample.box, 0) for x in read_pair(sample.color, sample.depth))
    assert (depth_mm.size, depth_mm.max()) == (40, 500)
    assert rgb.min() > 200


def write_roboflow_export(root):
    for split, stem in (("train", "a"), ("test", "b")):
        name = f"{{}}_color_png.rf.{HASH}"
        write_frames(root, stem, f"{split}/images/{name}.jpg", "depth/{}_depth.png", f"{split}/labels/{name}.txt")
    write_file(root / "data.yaml", "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: [mug]")
    write_file(root / "README.roboflow.txt", "* Auto-orientation of pixel data (with EXIF-orientation stripping)\n")
    return root / f"train/images/a_color_png.rf.{HASH}.jpg"


def test_roboflow_export_is_paired_with_its_original_depth(tmp_path):
    write_roboflow_export(tmp_path)
    assert {x.depth.name: x.split for x in list_crops(tmp_path).samples} == {
        "a_depth.png": "train",
        "b_depth.png": "test",
    }


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda root, image: shutil.copy(image, str(image).replace(HASH, HASH[::-1])), "augmented copies"),
        (lambda root, image: write_image(image, np.zeros((8, 8, 3), np.uint8)), "was resized"),
        (
            lambda root, image: write_file(root / "README.roboflow.txt", "* 50% probability of vertical flip"),
            "vertical flip",
        ),
        (lambda root, image: shutil.rmtree(root / "depth"), "a_depth.png or depth/a.png for "),
    ],
)
def test_roboflow_export_that_does_not_match_its_depth_is_refused(tmp_path, change, cause):
    change(tmp_path, write_roboflow_export(tmp_path))
    with pytest.raises(InputError, match=cause):
        list_crops(tmp_path)


def test_label_studio_export_without_images_uses_the_original_files(tmp_path):
    write_frames(tmp_path / "yolo", "a", "images/{}.png", "depth/{}.png", "labels/0f3c9a1e-{}.txt")
    write_file(tmp_path / "yolo/classes.txt", "mug")
    write_frames(tmp_path / "coco/images", "a")
    write_coco_file(tmp_path / "coco/result.json", ["../../label-studio/media/upload/1/0f3c9a1e-a.png"])
    assert list(read_splits(tmp_path / "yolo")) == list(read_splits(tmp_path / "coco")) == ["a"]


def test_bop_scene_with_several_cameras_gives_each_its_own_files(tmp_path):
    for split in ("train_pbr", "test"):
        scene = tmp_path / split / "000001"
        for camera, kind, focal_px in (("cam1", "rgb", 600), ("xyz", "gray", 700)):
            write_frames(scene, ["000000"], f"{kind}_{camera}/{{}}.png", f"depth_{camera}/{{}}.png")
            write_file(scene / f"scene_gt_{camera}.json", {"0": [{"obj_id": 1}]})
            write_file(scene / f"scene_gt_info_{camera}.json", {"0": [{"bbox_visib": [1, 2, 4, 6]}]})
            write_file(
                scene / f"scene_camera_{camera}.json", {"0": {"cam_K": [focal_px, 0, 5, 0, focal_px, 6, 0, 0, 1]}}
            )
        write_file(scene / "scene_gt_coco_cam1.json", json.dumps([]))
    assert [(x.split, x.color.parent.name, x.depth.parent.name, x.camera.fx) for x in list_crops(tmp_path).samples] == [
        (split, *files)
        for split in ("test", "train")
        for files in (("rgb_cam1", "depth_cam1", 600), ("gray_xyz", "depth_xyz", 700))
    ]


@pytest.mark.parametrize("directory", ["{label}", "{split}/{label}"])
def test_turntable_crop_names_need_no_instance_directories(tmp_path, directory):
    for label, split in (("ball", "train"), ("book", "test")):
        stem = f"{directory}/{label}_1_1_2".format(label=label, split=split)
        write_frames(tmp_path, [stem], "{}_crop.png", "{}_depthcrop.png")
        shutil.copy(tmp_path / f"{stem}_crop.png", tmp_path / f"{stem}_maskcrop.png")
    assert sorted((x.label, x.depth.name) for x in list_crops(tmp_path).samples) == [
        (label, f"{label}_1_1_2_depthcrop.png") for label in ("ball", "book")
    ]


def test_bop_scene_with_one_camera_may_have_directories_without_its_suffix(tmp_path):
    write_frames(tmp_path, ["000000"], "rgb/{}.png", "depth/{}.png")
    write_file(tmp_path / "scene_gt_rgb.json", {"0": [{"obj_id": 1}]})
    write_file(tmp_path / "scene_gt_info_rgb.json", {"0": [{"bbox_visib": [1, 2, 4, 6]}]})
    write_file(tmp_path / "scene_camera_rgb.json", {"0": {"cam_K": [600, 0, 5, 0, 600, 6, 0, 0, 1]}})
    assert [x.depth for x in list_crops(tmp_path).samples] == [tmp_path / "depth/000000.png"]


@pytest.mark.parametrize(
    ("split_entry", "text", "box_count"),
    [
        ("Train.txt", "0 0.5 0.5 0.4 0.5 12\n0 0.5 0.5 0.4 0.5\n", 2),
        ("Train.txt", "0 0.3 0.25 0.7 0.25 0.7 0.75 0.3 0.75 0\n", 1),
        ("Train.txt", "0 0.5 0.5 0.4 0.5 0.78\n", 0),
        ("Train.txt", "0 0.5 0.5 0.4 0.5 90\n" * 2, 0),
        ("images", "0 0.5 0.5 0.4 0.5 90\n", 0),
    ],
)
def test_last_yolo_value_is_read_only_as_a_cvat_track_id(tmp_path, split_entry, text, box_count):
    write_yolo_frames(tmp_path, ["Train/a"])
    write_file(tmp_path / "labels/Train/a.txt", text)
    write_file(tmp_path / "Train.txt", "data/images/Train/a.png")
    write_file(tmp_path / "data.yaml", f"Train: {split_entry}\nnames:\n  0: mug\npath: .\n")
    if box_count:
        assert [x.box for x in list_crops(tmp_path).samples] == [(3, 3, 4, 6)] * box_count
    else:
        with pytest.raises(InputError, match="may be an angle, a confidence or a track id"):
            list_crops(tmp_path)


def test_cvat_mask_is_an_object_although_it_is_marked_as_a_crowd(tmp_path):
    write_frames(tmp_path, "ab")
    mask = {"iscrowd": 1, "segmentation": {"counts": [14, 6], "size": [12, 10]}}
    write_coco_file(tmp_path / "cvat.json", ["a.png"], attributes={"occluded": False}, **mask)
    write_coco_file(tmp_path / "crowd.json", ["b.png"], **mask)
    assert list(read_splits(tmp_path)) == ["a"]


@pytest.mark.parametrize(
    ("list_form", "line"), [("{}.txt", "{}\r\n"), ("splits/{}.txt", "images/{}.png"), ("splits/{}.txt", "{}")]
)
def test_lists_that_nothing_refers_to_are_applied(tmp_path, list_form, line):
    write_yolo_frames(tmp_path, "ab")
    write_file(tmp_path / "classes.txt", "mug")
    for split, stem in (("train", "a"), ("test", "b")):
        write_file(tmp_path / list_form.format(split), line.format(stem))
    assert read_splits(tmp_path) == {"a": "train", "b": "test"}


def test_directory_names_hold_images_out_if_the_settings_hold_none_out(tmp_path):
    write_yolo_frames(tmp_path, ["train/a", "test/b"])
    write_file(tmp_path / "data.yaml", "names: [mug]\ntrain: images\nval: images")
    assert read_splits(tmp_path) == {"a": "train", "b": "test"}


def test_roboflow_export_for_darknet_is_read(tmp_path):
    for split, stem in (("train", "a"), ("test", "b")):
        name = f"{split}/{{}}_png.rf.{HASH}"
        write_frames(tmp_path, stem, f"{name}.jpg", "depth/{}.png", f"{name}.txt")
        write_file(tmp_path / split / "_darknet.labels", "mug")
    assert {x.depth.stem: x.split for x in list_crops(tmp_path).samples} == {"a": "train", "b": "test"}


def test_panoptic_file_beside_coco_instances_is_ignored(tmp_path):
    write_frames(tmp_path, "a")
    write_coco_file(tmp_path / "instances.json", ["a.png"])
    annotations = [{"image_id": 0, "segments_info": [{"bbox": [1, 1, 2, 2]}]}]
    write_file(tmp_path / "panoptic.json", {"images": [], "annotations": annotations, "categories": []})
    assert list(read_splits(tmp_path)) == ["a"]


def test_oversized_label_file_is_refused(tmp_path):
    write_yolo_frames(tmp_path, "a")
    write_file(tmp_path / "data.yaml", "names: [mug]")
    for name in ("config.yaml", "labels/0-log.txt"):
        with (tmp_path / name).open("wb") as file:
            file.truncate(2**40)
    with pytest.raises(InputError, match=r"0-log\.txt: .* bytes in a label file"):
        list_crops(tmp_path)
