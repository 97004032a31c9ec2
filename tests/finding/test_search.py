"""Finding objects in depth, registering depth to colour, and validating frames."""

import numpy as np
import pytest
from support import compute_iou, make_scene

from edge_rgbd import Camera, Frame, InputError, Search
from edge_rgbd.data.synthetic import CAMERA
from edge_rgbd.finding.search import find_objects
from edge_rgbd.vision.crops import Box
from edge_rgbd.vision.registration import register


def find_boxes(depth_mm, camera=CAMERA, **search):
    return [region.box for region in find_objects(depth_mm, camera, Search(**search))]


def render_from_above(*blocks, table_mm=1000):
    """Render the depth of blocks on a table, seen from straight above. Each block is (box, height in mm)."""
    depth = np.full((480, 640), table_mm, np.uint16)
    for (x, y, width, height), height_mm in blocks:
        depth[y : y + height, x : x + width] = table_mm - height_mm
    return depth


@pytest.mark.parametrize("seed", range(4))
def test_every_object_on_a_table_is_found_once(seed):
    rendered = make_scene(seed)
    found = find_boxes(rendered.depth_mm)
    assert len(found) == len(rendered.objects)
    assert all(max(compute_iou(truth, box) for box in found) > 0.6 for _, truth in rendered.objects)


def test_position_size_and_mask_match_a_known_block():
    (region,) = find_objects(render_from_above(((400, 100, 100, 60), 200)), CAMERA, Search())
    metres_per_px = 0.8 / 525
    assert region.box == (400, 100, 100, 60)
    assert region.mask.shape == (60, 100)
    assert region.mask.all()
    np.testing.assert_allclose(region.position_m, [130 * metres_per_px, -110 * metres_per_px, 0.8], atol=0.002)
    np.testing.assert_allclose(region.size_m, [100 * metres_per_px, 60 * metres_per_px, 0], atol=0.004)


def test_touching_and_stacked_objects_are_split():
    truths = [(200, 100, 80, 80), (280, 100, 80, 80), (200, 260, 160, 160), (240, 300, 60, 60)]
    found = find_boxes(render_from_above(*zip(truths, (60, 120, 50, 130), strict=True)))
    assert len(found) == 4
    assert all(max(compute_iou(truth, box) for box in found) > 0.85 for truth in truths)


def test_a_small_table_is_preferred_to_the_floor_around_it():
    depth = render_from_above(((120, 80, 380, 300), 750), ((300, 200, 60, 60), 850), table_mm=1800)
    assert find_boxes(depth) == [(300, 200, 60, 60)]


def test_twice_the_resolution_gives_the_same_objects():
    depth = make_scene(0).depth_mm
    doubled = find_boxes(depth.repeat(2, 0).repeat(2, 1), Camera(1050, 1050, 639, 479))
    assert doubled == [tuple(2 * n for n in box) for box in find_boxes(depth)]


@pytest.mark.parametrize("mode", ["table", "nearest"])
def test_nothing_is_found_in_empty_depth_or_in_noise(mode):
    assert find_boxes(np.zeros((480, 640), np.uint16), mode=mode) == []
    assert find_boxes(np.random.default_rng(0).integers(500, 2400, (480, 640)), mode=mode) == []


def test_the_region_of_interest_and_the_mode_select_the_expected_objects():
    low, high = (100, 100, 80, 80), (400, 300, 60, 60)
    depth = render_from_above((low, 200), (high, 500))
    left = Box(0, 0, 320, 480)
    assert find_boxes(depth) == [high, low]
    assert find_boxes(depth, roi=left) == [low]
    assert find_boxes(depth, mode="nearest") == [high]
    assert find_boxes(depth, mode="nearest", roi=left) == [low]
    assert find_boxes(depth, mode="roi", roi=left) == [left]


def test_registration_moves_depth_by_its_parallax():
    motion = np.eye(4)
    motion[0, 3] = 0.05
    moved = register(
        render_from_above(((300, 200, 40, 40), 500)), CAMERA, Camera(1050, 1050, 639.5, 479.5), (960, 1280), motion
    )
    rows, columns = np.nonzero(moved == 500)
    assert (rows.min(), rows.max(), len(rows)) == (400, 479, 80 * 80)
    assert columns.min() == 600 + 1050 * 0.05 / 0.5


@pytest.mark.parametrize(
    ("depth", "camera", "cause"),
    [
        (np.where(np.arange(640) < 100, 2047, np.full((480, 640), 750)), CAMERA, "11-bit disparity"),
        (np.full((480, 640), 0.9), CAMERA, "--depth-unit-mm"),
        (np.full((480, 640), 15000), CAMERA, "--depth-unit-mm"),
        (np.full((424, 512), 900), CAMERA, "registered"),
        (np.full((480, 640), 900), Camera(1050, 1050, 959.5, 539.5), "--camera"),
    ],
)
def test_a_frame_refuses_what_would_give_wrong_positions(depth, camera, cause):
    with pytest.raises(InputError, match=cause):
        Frame(np.zeros((480, 640, 3), np.uint8), depth, camera)
