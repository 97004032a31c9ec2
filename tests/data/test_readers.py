"""Reading each dataset layout, and dividing its crops into splits.

A crop is the colour and depth images of one object, and a take is one recording of one object.
"""

import os
import shutil
import unicodedata
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest
from support import require_dataset, write_crop, write_image

from edge_rgbd import Camera, InputError
from edge_rgbd.data.dataset import read_dataset
from edge_rgbd.data.manifest import read_manifest
from edge_rgbd.data.prepared import prepare_crops
from edge_rgbd.vision.crops import Preprocessing

ALL_SPLITS = {"train", "calibration", "test"}


def write_class_directories(root, takes, count=10, labels=("mug", "tasse à café")):
    """Write a directory per label with `count` crops in each take. A take named "" is the class directory itself."""
    for c, label in enumerate(labels):
        for t, take in enumerate(takes):
            for n in range(count):
                directory = root / label / take
                write_crop(directory / f"{n}.png", directory / f"{n}_depth.png", (c, t, n))
    return root


def write_manifest(root, rows, header="color,depth,label,split"):
    """Write a crop for each row and a manifest, and return its path. A row holds the cells after the two paths."""
    for n in range(len(rows)):
        write_crop(root / "i" / f"{n}.png", root / "i" / f"{n}_depth.png", n)
    lines = [header, *(f"i/{n}.png,i/{n}_depth.png,{row}" for n, row in enumerate(rows))]
    (root / "manifest.csv").write_text("\n".join(lines) + "\n")
    return root / "manifest.csv"


def group_splits(dataset, key):
    """Return the set of splits that occur for each value of the sample attribute `key`."""
    found = defaultdict(set)
    for sample in dataset.samples:
        found[getattr(sample, key)].add(sample.split)
    return found


def test_each_take_is_in_only_one_split(tmp_path, capsys):
    dataset = read_dataset(write_class_directories(tmp_path, "abcd"))
    assert all(len(splits) == 1 for splits in group_splits(dataset, "group").values())
    assert group_splits(dataset, "label") == {"mug": ALL_SPLITS, "tasse à café": ALL_SPLITS}
    assert "too optimistic" not in capsys.readouterr().err


def test_a_class_with_too_few_takes_is_split_by_time_with_a_warning(tmp_path, capsys):
    dataset = read_dataset(write_class_directories(tmp_path, [""], count=15))
    order = {int(s.color.stem): s.split for s in dataset.samples if s.label == "mug"}
    assert [order[n] for n in range(15)] == ["train"] * 9 + ["calibration"] * 3 + ["test"] * 3
    assert "too optimistic" in capsys.readouterr().err


def test_system_files_and_an_enclosing_directory_do_not_change_the_dataset(tmp_path):
    root = write_class_directories(tmp_path / "outer" / "inner", "abc")
    before = read_dataset(root).fingerprint
    for junk in ("mug/a/._0.png", "mug/.DS_Store", "mug/a/Thumbs.db", "../__MACOSX/x"):
        (root / junk).parent.mkdir(exist_ok=True)
        (root / junk).write_text("junk")
    assert read_dataset(tmp_path / "outer").fingerprint == before


def test_a_few_unpaired_files_are_skipped_but_many_are_an_error(tmp_path, capsys):
    write_class_directories(tmp_path, [""])
    (tmp_path / "mug" / "3_depth.png").unlink()
    assert len(read_dataset(tmp_path).samples) == 19
    assert "3.png" in capsys.readouterr().err
    for depth in (tmp_path / "mug").glob("*_depth.png"):
        depth.unlink()
    with pytest.raises(InputError, match="10 of 20"):
        read_dataset(tmp_path)


def test_splits_given_in_a_manifest_are_kept(tmp_path):
    rows = ["a,test", "a,train", "a,val", "b,Train", "b,test"]
    dataset = read_dataset(write_manifest(tmp_path, rows))
    assert [s.split for s in dataset.samples] == ["test", "train", "calibration", "train", "test"]


def test_calibration_crops_are_taken_from_training_if_the_manifest_has_none(tmp_path):
    dataset = read_dataset(write_manifest(tmp_path, ["a,test"] * 2 + ["a,train"] * 10))
    assert [s.split for s in dataset.samples] == ["test"] * 2 + ["train"] * 8 + ["calibration"] * 2


def test_a_take_that_shows_several_classes_stays_in_one_split(tmp_path):
    rows = [f"{label},take{take}" for take in range(5) for label in ("a", "b", "c")[: 2 + (take < 3)]]
    dataset = read_dataset(write_manifest(tmp_path, rows, "color,depth,label,group"))
    assert all(len(splits) == 1 for splits in group_splits(dataset, "group").values())
    assert group_splits(dataset, "label") == dict.fromkeys("abc", ALL_SPLITS)


def test_a_copy_of_a_training_crop_is_never_held_out(tmp_path):
    path = write_manifest(tmp_path, ["a,train", "a,calibration", "a,calibration"])
    write_crop(tmp_path / "i/2.png", tmp_path / "i/2_depth.png", 0)
    assert [s.color.name for s in read_dataset(path).samples] == ["0.png", "1.png"]


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";").replace("/", "\\"),
        lambda text: text.replace(",", "\t"),
        lambda text: "My crops,,,\n\n" + text.replace("color,depth", " Colour , DEPTH") + ",,,\n",
    ],
)
def test_a_manifest_is_read_in_the_forms_that_spreadsheets_save(tmp_path, resave):
    path = write_manifest(tmp_path, ["a,train", "a,calibration", "b,train"])
    clean = read_dataset(path).samples
    path.write_bytes(resave(path.read_text()).encode())
    assert read_dataset(path).samples == clean


@pytest.mark.parametrize(
    ("header", "row", "cause"),
    [
        ("color,depth,label,splt", "a,train", "unknown column 'splt'"),
        ("color,depth,label,split", "a,trian", "line 2: unknown split 'trian'"),
        ("color,depth,label,split", ",train", "line 2: no label"),
        ("color,depth,label,x,y,width,height", "a,1,2,,4", "line 2: x, y, width and height"),
        ("color,depth,label", "a,b", "line 2: more cells"),
    ],
)
def test_the_error_for_a_faulty_manifest_gives_the_cause(tmp_path, header, row, cause):
    with pytest.raises(InputError, match=cause):
        read_dataset(write_manifest(tmp_path, [row], header))


def test_a_given_camera_overrides_the_camera_file_which_overrides_the_kinect_default(tmp_path):
    write_class_directories(tmp_path, [""])
    assert read_dataset(tmp_path).camera.fx == 525
    (tmp_path / "camera.yaml").write_text("camera_matrix: {data: [600, 0, 1, 0, 600, 1, 0, 0, 1]}")
    assert read_dataset(tmp_path).camera.fx == 600
    assert read_dataset(tmp_path, camera=Camera(700, 700, 1, 1)).camera.fx == 700


def test_washington_uses_every_fifth_frame_and_the_first_usable_trial(tmp_path, capsys):
    for c, label in enumerate(("food_bag", "apple")):
        for instance in (1, 2, 3):
            for frame in range(1, 13):
                stem = tmp_path / label / f"{label}_{instance}" / f"{label}_{instance}_1_{frame}"
                write_crop(
                    stem.with_name(f"{stem.name}_crop.png"),
                    stem.with_name(f"{stem.name}_depthcrop.png"),
                    (c, instance, frame),
                )
    trials = "****** trial 1 ******\napple_9\nfood_bag_1\n\n****** trial 2 ******\napple_2\nfood_bag_3\n"
    (tmp_path / "testinstance_ids.txt").write_text(trials)

    dataset = read_dataset(tmp_path)
    assert "cannot fill trial 1" in capsys.readouterr().err
    assert dataset.classes == ["apple", "food_bag"]
    assert dataset.camera.fx == 570.3
    assert {s.color.stem.split("_")[-2] for s in dataset.samples} == {"1", "6", "11"}
    assert {s.group for s in dataset.split("test")} == {"apple_2", "food_bag_3"}
    assert all(len(splits) == 1 for splits in group_splits(dataset, "group").values())
    with pytest.raises(InputError, match="cannot fill trial 1: too few instances of apple"):
        read_dataset(tmp_path, trial=1)


def test_ocid_keeps_its_test_split_and_its_precomputed_normals(tmp_path):
    (tmp_path / "split_files_and_labels").mkdir()
    for subset in (20, 10):
        lines = [f"seq{n % 4}/{n}.png {(2, 10)[n // 4]}" for n in range(8)]
        (tmp_path / f"split_files_and_labels/arid{subset}_clean_sync_instances.txt").write_text("\n".join(lines))
        for n, line in enumerate(lines):
            for kind, pixel in (("squared_rgb", (n, subset, 0)), ("surfnorm++", (30, 20, 10))):
                write_image(
                    tmp_path / f"ARID{subset}_crops" / kind / line.split()[0],
                    np.full((9, 9, 3), pixel, np.uint8),
                )
    dataset = read_dataset(tmp_path)
    assert dataset.classes == ["2", "10"]
    assert Counter(s.split for s in dataset.samples) == {"train": 6, "calibration": 2, "test": 8}
    crops = prepare_crops(dataset, dataset.samples, dataset.classes, Preprocessing(color_px=8, normals_px=8))
    assert (crops.normals == (10, 20, 30)).all()


@pytest.mark.parametrize(("name", "counts"), [("hands", [1264, 460, 566]), ("tabletop", [157, 68, 58])])
def test_real_manifests_give_the_expected_split_sizes(name, counts):
    dataset = read_dataset(require_dataset(name))
    assert [len(dataset.split(split)) for split in ("train", "calibration", "test")] == counts


def test_real_washington_data_gives_the_test_instances_of_trial_1():
    dataset = read_dataset(require_dataset("washington"), trial=1)
    assert len(dataset.samples) == 446
    assert {s.group for s in dataset.split("test")} == {"apple_3", "ball_1"}


def test_a_no_break_space_in_a_label_counts_as_an_ordinary_space(tmp_path):
    write_crop(tmp_path / "c.png", tmp_path / "d.png", 0)
    (tmp_path / "m.csv").write_text("color,depth,label\nc.png,d.png,red\u00a0can\nc.png,d.png,red can\n", "utf-8")
    assert {sample.label for sample in read_manifest(tmp_path / "m.csv").samples} == {"red can"}


def list_contents(dataset):
    """Return each sample's label, split and content hash, which do not depend on its path."""
    return [(s.label, s.split, s.digest) for s in dataset.samples]


@pytest.mark.parametrize(
    ("color", "depth"),
    [
        ("{label}/{take}/{n}.PNG", "{label}/{take}/{n}_Depth.PNG"),
        ("{label}/{take}/{n}_rgb.png", "{label}/{take}/{n}_depth.png"),
        ("{label}/{take}/{n}-color.png", "{label}/{take}/{n}-depth.png"),
        ("{label}/{take}/rgb/{n}.png", "{label}/{take}/depth/{n}.png"),
        ("RGB/{label}/{take}/{n}.png", "Depth/{label}/{take}/{n}.png"),
        ("my data/données/{label}/{take}/{n}.png", "my data/données/{label}/{take}/{n}_depth.png"),
    ],
)
def test_common_directory_arrangements_give_the_same_dataset(tmp_path, color, depth):
    labels = ("mug", "tasse à café", "кружка 杯")
    clean = read_dataset(write_class_directories(tmp_path / "clean", "abc", count=3, labels=labels))
    for sample in clean.samples:
        # macOS stores accents as separate characters (Unicode NFD).
        names = {"label": unicodedata.normalize("NFD", sample.label), "take": sample.color.parent.name}
        for source, form in ((sample.color, color), (sample.depth, depth)):
            target = tmp_path / "theirs" / form.format(n=sample.color.stem, **names)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target)
    theirs = read_dataset(tmp_path / "theirs")
    assert theirs.classes == list(labels)
    assert list_contents(theirs) == list_contents(clean)


def test_symbolic_links_are_followed_except_in_a_loop(tmp_path):
    root = write_class_directories(tmp_path / "data", "abc")
    before = list_contents(read_dataset(root))
    (root / "mug" / "b").symlink_to((root / "mug" / "b").rename(tmp_path / "elsewhere"))
    (root / "mug" / "a" / "up").symlink_to(root)
    assert list_contents(read_dataset(root)) == before


def test_reading_writes_nothing(tmp_path):
    def list_tree():
        return {path: path.stat().st_mtime_ns for path in class_root.rglob("*")}

    class_root = write_class_directories(tmp_path / "data", "abc")
    before, dataset = list_tree(), read_dataset(class_root)
    assert len(prepare_crops(dataset, dataset.samples, dataset.classes, Preprocessing(color_px=8, normals_px=8))) == 60
    assert list_tree() == before


@pytest.mark.parametrize(
    ("listing", "camera"), [("Manifest.CSV", "Camera.yml"), ("manifest.csv.csv", "camera.yaml.txt")]
)
def test_manifest_and_camera_files_are_found_with_other_case_or_a_doubled_extension(tmp_path, listing, camera):
    write_manifest(tmp_path, ["a,train", "b,val"]).rename(tmp_path / listing)
    (tmp_path / camera).write_text("camera_matrix: {data: [600, 0, 1, 0, 600, 1, 0, 0, 1]}")
    dataset = read_dataset(tmp_path)
    assert (dataset.classes, dataset.camera.fx) == (["a", "b"], 600)


def test_comment_columns_in_a_manifest_are_ignored(tmp_path):
    rows = ["a,training,7,blurred,Tuesday", "b,val,8,,"]
    dataset = read_dataset(write_manifest(tmp_path, rows, "color,depth,label,split,Unnamed: 0,Notes,# day"))
    assert [(s.label, s.split) for s in dataset.samples] == [("a", "train"), ("b", "calibration")]


def test_manifest_paths_match_accented_file_names_in_either_unicode_form(tmp_path):
    write_crop(tmp_path / "cafe\u0301.png", tmp_path / "d.png", 0)
    (tmp_path / "m.csv").write_text("color,depth,label\ncaf\u00e9.png,d.png,a\n", "utf-8")
    assert len(read_manifest(tmp_path / "m.csv").samples) == 1


def test_a_directory_name_that_is_not_utf8_is_an_error(tmp_path):
    write_class_directories(tmp_path, [""], labels=["mug", os.fsdecode(b"caf\xe9")])
    with pytest.raises(InputError, match=r"'caf.*is not UTF-8"):
        read_dataset(tmp_path)


def test_a_box_is_clipped_to_its_image_and_one_outside_it_is_an_error(tmp_path):
    path = write_manifest(tmp_path, ["a,-5,-5,99,99", "a,40,0,5,5"], "color,depth,label,x,y,width,height")
    dataset, settings = read_dataset(path), Preprocessing(color_px=8, normals_px=8)
    crops = prepare_crops(dataset, [dataset.samples[0], replace(dataset.samples[0], box=None)], ["a"], settings)
    np.testing.assert_array_equal(*crops.rgb)
    with pytest.raises(InputError, match=r"1\.png: .*covers nothing of the 10x12 image"):
        prepare_crops(dataset, dataset.samples, ["a"], settings)


def test_too_many_classes_are_refused_before_any_image_is_read(tmp_path):
    (tmp_path / "x.png").touch()
    (tmp_path / "m.csv").write_text("color,depth,label\n" + "".join(f"x.png,x.png,{n}\n" for n in range(2001)))
    with pytest.raises(InputError, match="2,001 classes; the limit is 2,000"):
        read_dataset(tmp_path / "m.csv")


def test_crops_stored_on_disk_equal_those_stored_in_memory(tmp_path, monkeypatch):
    dataset = read_dataset(write_class_directories(tmp_path / "data", "abc", count=50))
    arguments = dataset, dataset.samples, dataset.classes, Preprocessing(color_px=8, normals_px=6)
    expected = prepare_crops(*arguments)
    monkeypatch.setattr("edge_rgbd.data.store._IN_MEMORY_BYTES", 0)
    stored = prepare_crops(*arguments)
    assert not isinstance(stored.rgb, np.ndarray)
    for rows in (np.array([299, 0, 64, 0]), slice(250, 400)):
        np.testing.assert_equal(vars(stored[rows]), vars(expected[rows]))
    np.testing.assert_equal(stored.compute_outputs(lambda rgb, _: {"rgb": rgb}, ["rgb"])["rgb"], expected.rgb)
