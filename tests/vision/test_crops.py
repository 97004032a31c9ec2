"""Cutting crops and computing their normals, checked against planes whose normals are known."""

import numpy as np
import pytest

from edge_rgbd import Camera, InputError
from edge_rgbd.vision.crops import BOTH_BY_TILE, Box, Preprocessing, cut, prepare

CAMERA = Camera(500, 500, 320, 240)
SETTINGS = Preprocessing(color_px=48, normals_px=32, fit="stretch")


def render_plane(slope_x, slope_y, distance_mm, size=(80, 80)):
    """Render the depth of the plane z = distance + slope_x * x + slope_y * y, centred on the optical axis."""
    v, u = np.indices(size) - (np.array(size)[:, None, None] - 1) / 2
    return (distance_mm / (1 - slope_x * u / CAMERA.fx - slope_y * v / CAMERA.fy)).astype(np.float32)


def compute_normals(depth, settings=SETTINGS):
    return prepare(np.zeros((*depth.shape, 3), np.uint8), depth, CAMERA, settings)[1]


@pytest.mark.parametrize("slopes", [(0, 0), (0.7, 0), (0, -1.2), (-0.4, 0.5)])
@pytest.mark.parametrize("distance_mm", [500, 3000])
@pytest.mark.parametrize("size", [(20, 24), (80, 50), (300, 300)])
@pytest.mark.parametrize("fit", ["stretch", "pad"])
def test_a_plane_gets_its_true_normal_at_any_distance_and_size(slopes, distance_mm, size, fit):
    settings = Preprocessing(color_px=48, normals_px=32, fit=fit)
    centre = compute_normals(render_plane(*slopes, distance_mm, size), settings)[14:18, 14:18].mean((0, 1))
    expected = np.array([*slopes, 1]) / np.linalg.norm([*slopes, 1])
    np.testing.assert_allclose(centre, 127.5 * (expected + 1), atol=2.5)


@pytest.mark.parametrize("size", [(32, 32), (80, 48), (300, 200)])
def test_tiles_leave_no_seam_in_the_normals_of_a_plane(size):
    normals = compute_normals(
        render_plane(0.7, -0.4, 900, size), Preprocessing(color_px=48, normals_px=32, version=BOTH_BY_TILE)
    )
    inner = compute_normals(render_plane(0.7, -0.4, 900, size))[3:-3, 3:-3]
    np.testing.assert_allclose(normals[3:-3, 3:-3], inner, atol=8)
    assert np.abs(normals[3:-3, 3:-3] - inner.astype(int)).mean() < 1


@pytest.mark.parametrize("hole", [0, -1, np.nan, np.inf, 65535])
def test_holes_in_a_flat_wall_leave_it_flat(hole):
    depth = render_plane(0, 0, 900)
    depth[20:45, 30:50] = depth[::7, ::5] = hole
    assert np.abs(compute_normals(depth).astype(int) - [128, 128, 255]).max() <= 1


def test_smoothing_does_not_blur_a_depth_edge():
    depth = render_plane(0, 0, 900, (32, 32))
    depth[:, 16:] = 1500
    assert (compute_normals(depth)[16, :, 2] < 250).sum() == 2


@pytest.mark.parametrize("readings", [0, 5])
def test_too_little_depth_gives_zero_normals(readings):
    depth = np.zeros((60, 60), np.uint16)
    depth[:readings] = 800
    assert not compute_normals(depth).any()


def test_layout_and_dtype_of_depth_do_not_matter():
    depth = render_plane(0.3, 0.2, 1200, (150, 150)).round()
    for variant in (
        depth.astype(np.uint16),
        depth.astype(np.int64),
        depth.astype(">u2"),
        np.asfortranarray(depth),
    ):
        np.testing.assert_array_equal(compute_normals(variant), compute_normals(depth))


@pytest.mark.parametrize(
    ("rgb", "depth", "cause"),
    [
        (np.zeros((9, 9, 3), np.float32), np.ones((9, 9), np.uint16), "expected uint8"),
        (np.zeros((9, 9), np.uint8), np.ones((9, 9), np.uint16), "expected uint8"),
        (np.zeros((9, 9, 3), np.uint8), np.ones((9, 9), np.uint8), "expected uint16 or float"),
        (np.zeros((9, 9, 3), np.uint8), np.ones((9, 8), np.uint16), "registered"),
        (np.zeros((9, 9, 3), np.uint8), np.full((9, 9), 0.8), "not metres"),
    ],
)
def test_arrays_of_the_wrong_type_shape_or_unit_are_refused(rgb, depth, cause):
    with pytest.raises(InputError, match=cause):
        prepare(rgb, depth, CAMERA, SETTINGS)


def test_cut_adds_the_margin_and_stops_at_the_border():
    image = np.arange(100 * 100).reshape(100, 100)
    np.testing.assert_array_equal(cut(image, Box(20, 30, 10, 20), 0.1), image[28:52, 19:31])
    np.testing.assert_array_equal(cut(image, Box(-5, 90, 10, 20), 0), image[90:, :5])
    with pytest.raises(InputError, match="covers nothing"):
        cut(image, Box(100, 0, 10, 10), 0.5)
