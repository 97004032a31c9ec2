"""Raw disparity and byte-swapped depth are refused with the same message by every function that accepts depth."""

import numpy as np
import pytest
from bags import COLOR_TOPIC, DEPTH_TOPIC, Bag
from support import make_scene, require_dataset, write_image

from edge_rgbd import Camera, Frame, InputError, open_source
from edge_rgbd.data.synthetic import CAMERA
from edge_rgbd.vision.crops import Preprocessing, prepare
from edge_rgbd.vision.images import read_depth

SCENE = make_scene(0)
# The scene as a Kinect v1's raw 11-bit disparity, in which 2047 means no reading.
RAW_DISPARITY = np.where(SCENE.depth_mm > 0, 1092.5 - 351300 / np.maximum(SCENE.depth_mm, 400), 2047).astype(np.uint16)


def list_depth_entry_points(directory, depth):
    """Return one function for each way in which this depth can be passed to the library."""
    write_image(directory / "0.png", SCENE.rgb)
    path = write_image(directory / "0_depth.pgm", depth)
    np.save(directory / "floats.npy", depth.astype(np.float32))
    bag = Bag(directory, with_infos=False).image(COLOR_TOPIC, SCENE.rgb, "rgb8").image(DEPTH_TOPIC, depth, "16UC1")
    return [
        lambda: read_depth(path),
        lambda: read_depth(path, unit_mm=0.1),
        lambda: read_depth(directory / "floats.npy"),
        lambda: list(open_source(directory, depth_unit_mm=0.1)),
        lambda: bag.read(camera=CAMERA, depth_unit_mm=2),
        lambda: Frame(SCENE.rgb, depth, CAMERA),
        lambda: prepare(SCENE.rgb, depth, CAMERA, Preprocessing(color_px=48, normals_px=32)),
    ]


@pytest.mark.parametrize(
    ("depth", "cause"),
    [
        (RAW_DISPARITY, "raw 11-bit disparity"),
        (RAW_DISPARITY.byteswap(), "raw 11-bit disparity"),
        (np.where(RAW_DISPARITY == 2047, np.uint16(750), RAW_DISPARITY).byteswap(), "wrong order"),
        (SCENE.depth_mm.byteswap(), "wrong order"),
    ],
)
def test_every_entry_point_refuses_disparity_and_swapped_bytes(tmp_path, depth, cause):
    for entry_point in list_depth_entry_points(tmp_path, depth):
        with pytest.raises(InputError, match=cause) as refusal:
            entry_point()
        assert "--depth-unit-mm" not in str(refusal.value)


def test_predict_and_train_refuse_raw_disparity(cli, exported, small):
    write_image(small / "scene_0000_depth.png", RAW_DISPARITY)
    assert "disparity" in cli("predict", exported(), small / "scene_0000.jpg", small / "scene_0000_depth.png").error
    assert "disparity" in cli("train", small, "--out", small / "run", "--weights", "none").error


@pytest.mark.parametrize(
    "depth",
    [
        np.full((48, 64), 2047),
        np.linspace(900, 2047, 48 * 64).reshape(48, 64),
        np.where(np.arange(64) < 20, 1000, np.full((48, 64), 9192)),
        SCENE.depth_mm * 10,
    ],
)
def test_valid_depth_that_resembles_disparity_or_swapped_bytes_is_accepted(tmp_path, depth):
    np.testing.assert_array_equal(read_depth(write_image(tmp_path / "d.png", np.uint16(depth))), np.uint16(depth))


@pytest.mark.parametrize("name", ["household", "ycb", "desk", "washington"])
def test_no_real_depth_image_is_refused(name):
    assert [read_depth(path).any() for path in sorted(require_dataset(name).rglob("*depth*.png"))[::3]]


@pytest.mark.parametrize("stray_reading", [5, 12_000])
def test_one_stray_reading_does_not_trigger_the_unit_checks(tmp_path, stray_reading):
    depth = np.zeros((480, 640), np.uint16)
    depth[0, 0] = stray_reading
    assert Frame(SCENE.rgb, read_depth(write_image(tmp_path / "d.png", depth)), Camera(525, 525, 320, 240)).stamp == 0
