"""A table that the depth sensor cannot see never gives the status `ok`, and an empty one that it sees does."""

from itertools import product

import numpy as np
import pytest
from scenes import CAMERA, Solid, make_camera_pose, make_slab, render, simulate_depth

from edge_rgbd import Search
from edge_rgbd.finding.search import search_depth

TOP, LARGE_TOP, FLOOR = (
    make_slab(0, 0, 0, 0.7, 0.6, 0.03),
    make_slab(0, 0, 0, 2, 1.6, 0.03),
    make_slab(0, 0, -0.75, 9, 9, 0.1),
)
LEGS = [make_slab(0.31 * x, 0.26 * y, -0.03, 0.04, 0.04, 0.72) for x, y in product((-1, 1), repeat=2)]
WALL = make_slab(0, 1, 2, 9, 0.1, 3)
OBJECTS = [Solid((x, y, 0), (0.07, 0.06, 0.07)) for x, y in [(-0.16, -0.06), (0, 0.09), (0.16, -0.05), (0, -0.13)]]


def get_status(depth_mm, **options):
    return search_depth(depth_mm, CAMERA, Search(**options)).status


@pytest.mark.parametrize("pitch", [25, 45, 90])
@pytest.mark.parametrize("is_glass", [False, True])
@pytest.mark.parametrize(("object_count", "room"), [(1, [FLOOR]), (4, [FLOOR, *LEGS]), (4, [FLOOR, WALL]), (4, [])])
def test_objects_on_a_table_without_depth_are_not_an_empty_table(pitch, is_glass, object_count, room):
    objects, pose = OBJECTS[:object_count], make_camera_pose(pitch, distance=0.9)
    view = render(objects, room if is_glass else [*room, TOP], pose)
    depth_mm = simulate_depth(view)
    depth_mm[np.isfinite(TOP.depth(pose)) & (view.owner < 0) & (not is_glass)] = 0
    assert get_status(depth_mm) != "ok"


@pytest.mark.parametrize(
    ("structure", "pitch", "distance"),
    [
        ([LARGE_TOP], 45, 0.4),
        ([LARGE_TOP], 70, 0.45),
        ([TOP, FLOOR], 50, 0.35),
        ([make_slab(0, 0, 0, 0.3, 0.2, 0.03), FLOOR], 90, 0.5),
    ],
)
def test_a_table_nearer_than_the_sensors_range_is_not_an_empty_table(structure, pitch, distance):
    depth_mm = simulate_depth(
        render([Solid((0, 0, 0), (0.07, 0.06, 0.05))], structure, make_camera_pose(pitch, 0, 0, distance))
    )
    assert get_status(depth_mm) == "ok"
    assert get_status(depth_mm * (depth_mm > 550)) != "ok"


def test_a_lone_object_without_depth_is_not_an_empty_table():
    view = render(OBJECTS[:1], [LARGE_TOP], make_camera_pose())
    assert get_status(simulate_depth(view) * (view.owner < 0)) == "no depth"


@pytest.mark.parametrize("mode", ["table", "nearest", "roi"])
def test_a_region_of_interest_without_depth_or_out_of_range_is_not_empty(mode):
    depth_mm, roi = simulate_depth(render(OBJECTS, [LARGE_TOP], make_camera_pose())), (200, 40, 200, 80)
    assert get_status(depth_mm, mode=mode, roi=roi) == "ok"
    assert get_status(depth_mm, mode=mode, roi=roi, max_distance_m=0.9) == ("ok" if mode == "roi" else "no surface")
    depth_mm[40:120, 200:400] = 0
    assert get_status(depth_mm, mode=mode, roi=roi) == "no depth"


@pytest.mark.parametrize("pitch", [25, 45, 90])
@pytest.mark.parametrize("structure", [[LARGE_TOP], [TOP], [TOP, FLOOR, WALL, *LEGS]])
def test_an_empty_table_is_ok(pitch, structure):
    proposal = search_depth(simulate_depth(render([], structure, make_camera_pose(pitch))), CAMERA, Search())
    assert (proposal.status, proposal.regions) == ("ok", [])
