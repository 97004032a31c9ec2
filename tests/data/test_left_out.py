"""The dataset readers report every class and crop that they skip."""

from collections import Counter

import pytest
from support import write_crop

from edge_rgbd import InputError
from edge_rgbd.data.dataset import read_dataset
from edge_rgbd.training.train import train
from edge_rgbd.vision.pairs import match_files

SAME_DIRECTORY = ("{label}/{n}.png", "{label}/{n}_depth.png")


def write_classes(root, labels, forms=SAME_DIRECTORY, count=6):
    """Write `count` crops of each label. `forms` are the path templates of the colour and the depth file."""
    for label in labels:
        for n in range(count):
            write_crop(*(root / form.format(label=label, n=n) for form in forms), (*label.encode(), n))
    return root


@pytest.mark.parametrize("names", [["Color"], ["rgb"], ["Depth"], ["colour", "depth"]])
@pytest.mark.parametrize(
    "forms",
    [
        SAME_DIRECTORY,
        ("{label}/take-1/{n}.jpg", "{label}/take-1/{n}_depth.png"),
        ("{label}/rgb/{n}.png", "{label}/depth/{n}.png"),
        ("RGB/{label}/{n}.png", "Depth/{label}/{n}.png"),
    ],
)
def test_a_class_may_be_named_color_rgb_or_depth(tmp_path, names, forms):
    labels = ["mug", *names]
    samples = read_dataset(write_classes(tmp_path, labels, forms)).samples
    assert Counter(sample.label for sample in samples) == dict.fromkeys(labels, 6)
    for sample in samples:
        assert sample.color == tmp_path / forms[0].format(label=sample.label, n=sample.color.stem)


def test_colour_and_depth_pairs_may_be_in_a_directory_named_depth(tmp_path):
    write_classes(tmp_path, ["mug", "cup"], ("{label}/depth/{n}.jpg", "{label}/depth/{n}_depth.png"))
    assert len(read_dataset(tmp_path).samples) == 12
    matches = match_files(tmp_path / "mug")
    assert (len(matches.pairs), matches.lone) == (6, {})


def test_a_class_with_only_unpaired_files_is_reported_and_stops_training(tmp_path, capsys):
    root = write_classes(tmp_path / "data", ["mug", "cup"])
    write_classes(root, ["rare"], count=1).joinpath("rare", "0_depth.png").unlink()
    assert read_dataset(root).classes == ["cup", "mug"]
    assert "no crop of rare" in capsys.readouterr().err
    with pytest.raises(InputError, match="no crop of rare"):
        train(root, tmp_path / "run", weights="none", epochs=1)


def test_a_label_whose_files_are_all_missing_stops_training(small, tmp_path):
    manifest = small / "manifest.csv"
    manifest.write_text(manifest.read_text() + "\nnone.png,none_depth.png,rare,g,0,0,9,9")
    with pytest.raises(InputError, match="no crop of rare"):
        train(small, tmp_path / "run", weights="none", epochs=1)


def test_a_washington_class_without_a_sampled_frame_is_reported(tmp_path, capsys):
    for label, frame in (("apple", 1), ("ball", 2)):
        stem = tmp_path / label / f"{label}_1" / f"{label}_1_1_{frame}"
        write_crop(*(stem.with_name(f"{stem.name}_{end}.png") for end in ("crop", "depthcrop")), frame)
    read_dataset(tmp_path)
    assert "no crop of ball" in capsys.readouterr().err


def write_unsupported_images(directory):
    directory.mkdir(exist_ok=True)
    for name in ("9.webp", "9_depth.pfm"):
        (directory / name).touch()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda root: write_unsupported_images(root / "mug"), "9.webp"),
        (lambda root: write_unsupported_images(root / "plate"), "no crop of plate"),
        (lambda root: (root / "plate").mkdir(), "not classes: plate"),
        (lambda root: (root / "plate").symlink_to(root / "unplugged"), "no crop of plate"),
        (lambda root: (root / "mug" / "take-2").symlink_to(root / "unplugged"), "take-2"),
        (lambda root: write_crop(root / "x.png", root / "x_depth.png", 0), "1 crops are in no class's directory"),
        (lambda root: write_crop(root / "rgb/x.png", root / "depth/x.png", 0), "1 crops are in no class's directory"),
    ],
)
def test_skipped_files_and_directories_are_reported(tmp_path, capsys, change, message):
    write_classes(tmp_path, ["mug", "cup"])
    for harmless in ("mug take-1.jpg", "mug take-1.png", "mug/0_depth.jpg", "mug/notes.txt"):
        (tmp_path / harmless).touch()
    read_dataset(tmp_path)
    assert "Skipped" not in capsys.readouterr().err
    change(tmp_path)
    assert len(read_dataset(tmp_path).samples) == 12
    assert message in capsys.readouterr().err
