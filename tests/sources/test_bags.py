"""Reading ROS bags: pairing by time stamp, image encodings, registration and errors."""

import struct

import cv2
import numpy as np
import pytest
from bags import COLOR_TOPIC, DEPTH, DEPTH_TOPIC, RGB, Bag
from support import require_dataset

from edge_rgbd import InputError, open_source


@pytest.mark.parametrize("version", [1, 2])
def test_images_are_paired_by_their_stamps(tmp_path, version):
    bag = Bag(tmp_path, version)
    for ms in (0, 100, 200):
        bag.image(COLOR_TOPIC, RGB, "rgb8", ms)
    for ms in (5, 150, 190):
        bag.image(DEPTH_TOPIC, DEPTH + ms, "16UC1", ms)
    frames = bag.read()
    assert [(frame.stamp, frame.depth_mm[9, 9]) for frame in frames] == [(7.0, 1005), (7.2, 1190)]
    assert (frames[0].camera.fx, frames[0].frame_id) == (50, "optical")


def build_bayer_mosaic(pattern):
    return np.tile(np.array([RGB[0, 0, "rgb".index(letter)] for letter in pattern]).reshape(2, 2), (24, 32))


@pytest.mark.parametrize(
    "add",
    [
        lambda bag: bag.image(COLOR_TOPIC, RGB[..., ::-1].copy(), "bgr8", padding=4),
        lambda bag: bag.image(COLOR_TOPIC, cv2.cvtColor(RGB, cv2.COLOR_RGB2BGRA), "bgra8"),
        lambda bag: bag.compressed(f"{COLOR_TOPIC}/compressed", RGB[..., ::-1], "rgb8; png compressed bgr8"),
        *(
            lambda bag, p=p: bag.image(COLOR_TOPIC, build_bayer_mosaic(p), f"bayer_{p}8")
            for p in ("rggb", "bggr", "gbrg", "grbg")
        ),
    ],
)
def test_every_colour_encoding_is_decoded_to_rgb(tmp_path, add):
    (frame,) = add(Bag(tmp_path)).image(DEPTH_TOPIC, DEPTH, "16UC1").read()
    np.testing.assert_array_equal(frame.rgb, RGB)


# `DEPTH` as `compressedDepth` stores floats: quantised inverse depth, with a scale of 10000 and an offset of -999.
INVERSE_DEPTH = np.where(DEPTH, 10000 / np.maximum(DEPTH / 1000, 0.1) - 999, 0).astype(np.uint16)


@pytest.mark.parametrize(
    "add",
    [
        lambda bag: bag.image(DEPTH_TOPIC, DEPTH.astype(">u2"), "mono16", padding=2),
        lambda bag: bag.image(DEPTH_TOPIC, np.where(DEPTH, DEPTH / 1000, np.nan).astype("f4"), "32FC1"),
        lambda bag: bag.image(DEPTH_TOPIC, DEPTH.astype("f4"), "32FC1"),
        lambda bag: bag.compressed(f"{DEPTH_TOPIC}/compressedDepth", DEPTH, "16UC1; compressedDepth png", bytes(12)),
        lambda bag: bag.compressed(
            f"{DEPTH_TOPIC}/compressedDepth",
            INVERSE_DEPTH,
            "32FC1; compressedDepth",
            struct.pack("<iff", 0, 10000, -999),
        ),
    ],
)
def test_every_depth_encoding_is_decoded_to_millimetres(tmp_path, add):
    (frame,) = add(Bag(tmp_path)).image(COLOR_TOPIC, RGB, "rgb8").read()
    np.testing.assert_allclose(frame.depth_mm, DEPTH, atol=0.01)


def build_unaligned_bag(directory, version=2):
    """Build a bag whose depth image has a different `frame_id` from its colour image."""
    return (
        Bag(directory, version).image(COLOR_TOPIC, RGB, "rgb8").image(DEPTH_TOPIC, DEPTH, "16UC1", frame_id="infrared")
    )


def test_unaligned_depth_without_extrinsics_is_refused(tmp_path):
    bag = build_unaligned_bag(tmp_path)
    with pytest.raises(InputError, match=r"'infrared'.*--assume-aligned"):
        bag.read()
    np.testing.assert_array_equal(bag.read(assume_aligned=True)[0].depth_mm, DEPTH)


@pytest.mark.parametrize("version", [1, 2])
def test_unaligned_depth_is_registered_through_the_transform_tree(tmp_path, version):
    # Both sensors are rolled a quarter turn from the base, so its x axis is their -y.
    roll = (0, 0, 0.5**0.5, 0.5**0.5)
    (frame,) = (
        build_unaligned_bag(tmp_path, version)
        .link("base", "optical", 0.01, roll)
        .link("base", "infrared", 0.06, roll)
        .read()
    )
    rows, columns = np.nonzero(np.abs(frame.depth_mm - 500) < 1)
    assert (rows.min(), columns.min(), len(rows)) == (15, 20, 100)


def test_depth_of_another_size_is_refused_instead_of_resized(tmp_path):
    with pytest.raises(InputError, match="64x48 but depth is 32x24"):
        Bag(tmp_path).image(COLOR_TOPIC, RGB, "rgb8").image(DEPTH_TOPIC, DEPTH[::2, ::2].copy(), "16UC1").read()


def test_two_colour_topics_require_the_user_to_choose_one(tmp_path):
    bag = (
        Bag(tmp_path)
        .image(COLOR_TOPIC, RGB, "rgb8")
        .image("/other/rgb/image", 0 * RGB, "rgb8")
        .image(DEPTH_TOPIC, DEPTH, "16UC1")
    )
    with pytest.raises(InputError, match="choose a --color-topic"):
        bag.read()
    assert bag.read(color_topic=COLOR_TOPIC)[0].rgb.any()


def test_the_error_for_a_damaged_bag_names_the_file(tmp_path):
    (tmp_path / "x.bag").write_bytes(b"junk")
    with pytest.raises(InputError, match=r"x\.bag"):
        list(open_source(tmp_path / "x.bag"))


def test_a_real_realsense_bag_is_read():
    (frame,) = open_source(require_dataset("recordings") / "realsense-ros1.bag")
    assert (frame.rgb.shape, round(frame.camera.fx), frame.camera.name) == ((480, 640, 3), 613, "realsense")
    assert np.mean(frame.depth_mm > 0) > 0.5
