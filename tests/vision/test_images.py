"""Reading colour images, depth images and camera files."""

from contextlib import nullcontext

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import ROOT, write_image

from edge_rgbd import Camera, InputError
from edge_rgbd.vision.images import read_color, read_depth, read_orientation, read_pair

DEPTH = np.array([[800, 0, 1250], [900, 1000, 4000]], np.uint16)


def test_colour_is_read_in_rgb_order(tmp_path):
    blue_as_opencv_stores_it = np.full((2, 2, 3), (255, 0, 0), np.uint8)
    assert read_color(write_image(tmp_path / "c.png", blue_as_opencv_stores_it))[0, 0].tolist() == [0, 0, 255]


@pytest.mark.parametrize(
    ("name", "stored", "unit_mm"),
    [
        ("d.png", DEPTH, None),
        ("d.PGM", DEPTH, None),
        ("d.tiff", DEPTH.astype(np.float32) / 1000, None),
        ("d.png", DEPTH * 5, 0.2),
        ("d.png", np.where(DEPTH, DEPTH, 65535).astype(np.uint16), None),
        ("d.npy", np.where(DEPTH, DEPTH / 1000, np.nan), None),
        ("d.tiff", np.where(DEPTH, DEPTH / 1000, np.inf).astype(np.float32), None),
        ("d.npy", np.where(DEPTH, DEPTH, 65535) / 1000, None),
        ("d.npy", DEPTH[..., None].astype(">i4"), None),
        ("d.tif", DEPTH * 10, 0.1),
        ("d.png", np.dstack([DEPTH] * 3), None),
    ],
)
def test_every_form_of_depth_reads_as_millimetres(tmp_path, name, stored, unit_mm):
    path = tmp_path / name
    np.save(path, stored) if name.endswith("npy") else write_image(path, stored)
    np.testing.assert_allclose(read_depth(path, unit_mm=unit_mm), DEPTH, atol=1e-3)


@pytest.mark.parametrize("preview", [np.ones((4, 4), np.uint8), np.ones((4, 4, 3), np.uint8)])
def test_an_8_bit_image_is_refused_as_depth(tmp_path, preview):
    with pytest.raises(InputError, match=r"d\.png: 8-bit"):
        read_depth(write_image(tmp_path / "d.png", preview))


@pytest.mark.parametrize("name", ["c.png", "c.jpg"])
@pytest.mark.parametrize("kept", [0, 0.6])
def test_a_truncated_image_is_refused(tmp_path, name, kept):
    path = write_image(tmp_path / name, np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8))
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=f"{name}: not a readable image"):
        read_color(path)


def test_a_pickled_array_is_never_loaded(tmp_path):
    np.save(tmp_path / "d.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(InputError, match="not a readable array"):
        read_depth(tmp_path / "d.npy")


def test_the_shipped_camera_files_load():
    found = {path.stem: Camera.from_file(path).fx for path in (ROOT / "calibration").glob("*.yaml")}
    assert found == {"kinect_v1": 525, "kinect_v2_depth": 365, "kinect_v2_hd": 1050, "azure_kinect_720p": 610}


def test_opencv_yaml_with_a_byte_order_mark_is_read(tmp_path):
    text = "\ufeff%YAML:1.0\r\n---\r\ncamera_matrix: !!opencv-matrix\r\n  data: [5.3e2, 0., 320, 0, 531, 240, 0, 0, 1]"
    (tmp_path / "c.yml").write_bytes(text.encode())
    assert Camera.from_file(tmp_path / "c.yml") == Camera(530, 531, 320, 240)


@pytest.mark.parametrize("text", ["", "camera_matrx: {}", "camera_matrix: {data: [1, 2]}", "a: [", "- 1"])
def test_the_error_for_a_bad_camera_file_names_the_file(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(InputError, match=r"c\.yaml"):
        Camera.from_file(tmp_path / "c.yaml")


RGB = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)


@pytest.mark.parametrize("name", ["c.PNG", "c.bmp", "c.tiff", "c.TIF", "c.ppm"])
def test_every_lossless_colour_format_is_read_exactly(tmp_path, name):
    np.testing.assert_array_equal(read_color(write_image(tmp_path / name, RGB[..., ::-1])), RGB)


@pytest.mark.parametrize("name", ["c.png", "c.tiff"])
def test_alpha_grey_and_16_bit_images_are_read_as_rgb_except_transparent_tiffs(tmp_path, name):
    path = tmp_path / name
    for alpha in (255, 100, 0):
        Image.fromarray(np.dstack([RGB, np.full((6, 9), alpha, np.uint8)])).save(path)
        with pytest.raises(InputError, match="transparent") if name == "c.tiff" and alpha < 255 else nullcontext():
            np.testing.assert_array_equal(read_color(path), RGB)
    np.testing.assert_array_equal(read_color(write_image(path, RGB[..., 0])), RGB[..., [0, 0, 0]])
    np.testing.assert_array_equal(read_color(write_image(path, RGB[..., ::-1] * np.uint16(257))), RGB)


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("suffix", [".jpeg", ".png", ".tiff"])
def test_exif_orientation_is_applied_only_to_match_transposed_depth(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    Image.fromarray(RGB).save(plain := tmp_path / f"plain{suffix}")
    Image.fromarray(RGB).save(tagged := tmp_path / f"tagged{suffix}", exif=exif)
    assert (read_orientation(tagged), read_orientation(plain)) == (orientation, 1)
    stored = read_color(plain)
    np.testing.assert_array_equal(read_color(tagged), stored)
    (image := Image.fromarray(stored)).getexif()[0x112] = orientation
    displayed = np.array(ImageOps.exif_transpose(image))
    for expected in (stored, displayed) if orientation > 4 else (stored,):
        depth = write_image(tmp_path / "d.png", np.full(expected.shape[:2], 800, np.uint16))
        np.testing.assert_array_equal(read_pair(tagged, depth)[0], expected)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".bmp", ".tiff", ".ppm", ".pgm", ".npy"])
def test_a_file_truncated_at_any_byte_is_refused_or_read_correctly(tmp_path, suffix):
    path, is_depth = tmp_path / f"cut{suffix}", suffix in (".pgm", ".npy")
    np.save(path, DEPTH) if suffix == ".npy" else write_image(path, DEPTH if is_depth else RGB)
    read, content = read_depth if is_depth else read_color, path.read_bytes()
    whole = read(path)
    for size in range(len(content)):
        path.write_bytes(content[:size])
        try:
            np.testing.assert_array_equal(read(path), whole)
        except InputError as error:
            assert f"cut{suffix}" in str(error)


def test_the_error_for_different_image_sizes_names_both_files(tmp_path):
    with pytest.raises(InputError, match=r"c\.png and .*d\.png: colour is 9x6 but depth is 3x2"):
        read_pair(write_image(tmp_path / "c.png", RGB), write_image(tmp_path / "d.png", DEPTH))


def test_a_huge_image_is_refused_before_it_is_decoded(tmp_path, monkeypatch):
    path = write_image(tmp_path / "c.png", np.zeros((6000, 6000), np.uint8))
    monkeypatch.setattr("cv2.imdecode", None)
    with pytest.raises(InputError, match=r"c\.png: 36,000,000 pixels; the limit"):
        read_color(path)
    np.lib.format.open_memmap(tmp_path / "d.npy", "w+", np.uint16, (6000, 6000))
    with pytest.raises(InputError, match=r"d\.npy: 36,000,000 pixels; the limit"):
        read_depth(tmp_path / "d.npy")


@pytest.mark.parametrize(
    "text",
    [
        "cameraMatrix: !!opencv-matrix\n  data: [530, 0, 320, 0, 531, 240, 0, 0, 1]",
        "Camera_Matrix:\n\n  Data: [530, 0, 320, 0, 531, 240, 0, 0, 1]",
        "k:\n- 530.0\n- 0.0\n- 320.0\n- 0.0\n- 531.0\n- 240.0\n- 0.0\n- 0.0\n- 1.0\n---\n",
    ],
)
def test_camera_files_from_other_tools_are_read(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    assert Camera.from_file(tmp_path / "c.yaml") == Camera(530, 531, 320, 240)
