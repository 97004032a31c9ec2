"""Depth in OpenEXR files."""

import struct
import sys

import numpy as np
import OpenEXR
import pytest

from edge_rgbd.errors import InputError, UnavailableError
from edge_rgbd.vision.images import read_depth, read_size

# Most of the image is background. Every depth is exact as a 16-bit float, in metres and in millimetres.
DEPTH_MM = np.pad(np.float32([[500, 750, 1250]]), 2)
NOISE = np.random.default_rng(0).random(DEPTH_MM.shape, np.float32)


def write_exr(directory, channels, **header):
    OpenEXR.File(header, dict(channels)).write(str(directory / "depth.exr"))
    return directory / "depth.exr"


@pytest.mark.parametrize(
    ("depth_channels", "other_channels"),
    [("V", ""), ("Y", "A"), ("distance", ""), ("Z", "R G B A"), ("R G B", "A"), ("Layer.Depth.Z", "Layer.Normal.Z")],
)
def test_depth_channel_is_selected_by_name(tmp_path, depth_channels, other_channels):
    channels = dict.fromkeys(depth_channels.split(), DEPTH_MM / 1000) | dict.fromkeys(other_channels.split(), NOISE)
    path = write_exr(tmp_path, channels)
    np.testing.assert_array_equal(read_depth(path), DEPTH_MM)
    assert read_size(path) == (7, 5)


@pytest.mark.parametrize(
    ("dtype", "unit_mm", "background"),
    [("f4", 1000, x) for x in (np.inf, np.nan, 1e10, 100, 1000)]
    + [("f2", 1000, 65504), ("f2", 1, 65504), ("f4", 1, 1e10)],
)
def test_background_is_no_reading_and_does_not_change_the_unit(tmp_path, dtype, unit_mm, background):
    path = write_exr(tmp_path, {"Z": np.where(DEPTH_MM, DEPTH_MM / unit_mm, background).astype(dtype)})
    np.testing.assert_array_equal(read_depth(path), DEPTH_MM)
    np.testing.assert_array_equal(read_depth(path, unit_mm=unit_mm), DEPTH_MM)


def test_depth_is_found_in_any_part(tmp_path):
    parts = [OpenEXR.Part({}, {"R": NOISE}, "color"), OpenEXR.Part({}, {"Depth.V": DEPTH_MM}, "depth")]
    OpenEXR.File(parts).write(str(tmp_path / "depth.exr"))
    np.testing.assert_array_equal(read_depth(tmp_path / "depth.exr"), DEPTH_MM)


@pytest.mark.parametrize("channels", [{"R": NOISE, "G": DEPTH_MM, "B": NOISE}, {"a.Z": NOISE, "b.Z": NOISE}])
def test_file_without_one_depth_channel_is_refused(tmp_path, channels):
    with pytest.raises(InputError, match="expected one depth channel"):
        read_depth(write_exr(tmp_path, channels))


def test_truncated_file_is_refused(tmp_path):
    content = (path := write_exr(tmp_path, {"Z": DEPTH_MM})).read_bytes()
    for size in range(0, len(content), 7):
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match=r"depth\.exr: not a readable EXR"):
            read_depth(path)


def test_pixel_limit_is_checked_from_the_header(tmp_path):
    content = (path := write_exr(tmp_path, {"Z": DEPTH_MM})).read_bytes()
    path.write_bytes(content.replace(struct.pack("<4i", 0, 0, 6, 4), struct.pack("<4i", 0, 0, 7_999_999, 4)))
    with pytest.raises(InputError, match="40,000,000 pixels; the limit"):
        read_depth(path)


def test_missing_extra_is_named(tmp_path, monkeypatch):
    path = write_exr(tmp_path, {"Z": DEPTH_MM})
    monkeypatch.setitem(sys.modules, "OpenEXR", None)
    with pytest.raises(UnavailableError, match=r"\[exr\]"):
        read_depth(path)
