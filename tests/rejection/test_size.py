"""The size check, on crops whose size in metres is known in closed form."""

import numpy as np
import pytest

from edge_rgbd import Camera
from edge_rgbd.rejection.check import Evidence
from edge_rgbd.rejection.rule import fit_class_ranges
from edge_rgbd.rejection.size import SIZE
from edge_rgbd.vision.crops import RawCrop


def measure(depth_mm):
    return SIZE.measure(RawCrop(np.zeros((*depth_mm.shape, 3), np.uint8), depth_mm, Camera(500, 250, 320, 240)))


@pytest.mark.parametrize(("shape", "metres"), [((20, 100), 0.2), ((100, 20), 0.4), ((3, 3), 0.012), ((400, 900), 1.8)])
def test_the_size_is_the_longer_side_at_the_distance_of_the_middle(shape, metres):
    depth_mm = np.full(shape, 3000, np.uint16)
    depth_mm[shape[0] // 5 : shape[0] - shape[0] // 5, shape[1] // 5 : shape[1] - shape[1] // 5] = 1000
    assert measure(depth_mm) == pytest.approx(metres)


@pytest.mark.parametrize("hole", [0, np.nan, np.inf, -1, 65535])
def test_holes_are_ignored(hole):
    depth_mm = np.full((40, 100), 1000, np.float32)
    depth_mm[5:-5, 5:-5] = hole
    assert measure(depth_mm) == pytest.approx(0.2)
    assert np.isnan(measure(np.full((40, 100), hole, np.float32)))


def test_a_crop_is_compared_with_the_range_of_its_predicted_class():
    logits, sizes = np.eye(2)[[0, 0, 0, 1, 1]], np.array([0.05, 0.14, 0.6, 0.6, np.nan])
    values = SIZE.values(Evidence({"logits": logits}, {"size": sizes}, {"size": [(0.1, 0.2), (0.6, 1.0)]}))
    np.testing.assert_allclose(values, [2, 0.1 / 0.14, 3, 1, np.nan])
    assert SIZE.passes(values, 1.5).tolist() == [False, True, False, True, False]


def test_one_bad_crop_does_not_widen_a_range_and_a_class_without_depth_turns_the_check_off():
    sizes, labels = np.array([0.1] * 99 + [5.0, 0.3, np.nan]), np.array([0] * 100 + [1, 1])
    assert fit_class_ranges({"size": sizes}, labels, 2) == {"size": [(0.1, 0.1), (0.3, 0.3)]}
    assert fit_class_ranges({"size": sizes}, np.array([0] * 101 + [1]), 2) == {}


def test_the_threshold_leaves_room_for_other_objects_of_a_class():
    assert SIZE.fit(np.array([0.9, 1.0, 1.1]), 0) == 1.5
    assert SIZE.fit(np.array([0.9, 2.0, 3.0]), 1) == 2.0
