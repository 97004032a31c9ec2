"""Finding objects on synthetic tables, on shelves and in totes, from any angle and with any kind of depth."""

from functools import cache

import numpy as np
import pytest
import scenes
from scenes import CAMERA, Solid, make_camera_pose, make_slab, render, simulate_depth

from edge_rgbd import Search
from edge_rgbd.finding.search import find_objects, search_depth
from edge_rgbd.vision.crops import BOTH_BY_TILE, Preprocessing, prepare
from edge_rgbd.vision.rotations import to_matrix, to_quaternion

# The finder's rules were chosen on the seeds below 60.
SEEDS = range(100, 125)
TABLE = make_slab(0, 0, 0, 2, 1.6, 0.03)
render_random_view = cache(scenes.render_random_view)


@pytest.mark.parametrize("sensor", scenes.SENSORS)
def test_clearly_visible_objects_are_located_within_2_cm_and_little_structure_is_detected(sensor):
    counts = {kind: np.zeros(4, int) for kind in scenes.KINDS}
    for kind, count in counts.items():
        for seed in SEEDS:
            view = render_random_view(kind, seed)
            regions = find_objects(simulate_depth(view, sensor, seed), CAMERA, Search())
            count += *map(len, scenes.match_regions(view, regions)), len(regions)
    located, missed, structure, found = sum(counts.values())
    print(f"{sensor}: {located} of {located + missed} located, and {structure} of {found} detections are structure.")
    assert located >= 0.95 * (located + missed) > 300, counts
    assert structure <= 0.05 * found, counts
    assert all(located >= 0.9 * (located + missed) for located, missed, *_ in counts.values()), counts


@pytest.mark.parametrize("pitch", [12, 45, 90, 105])
@pytest.mark.parametrize("is_round", [False, True])
def test_the_oriented_box_covers_the_whole_object_and_not_only_its_visible_side(pitch, is_round):
    size = (0.09, 0.09, 0.2) if is_round else (0.14, 0.06, 0.2)
    view = render([Solid((0.05, 0, 0), size, 0.6, is_round)], [TABLE], make_camera_pose(pitch, roll=70))
    (region,) = find_objects(simulate_depth(view), CAMERA, Search())
    np.testing.assert_allclose(region.center_m, view.compute_centre(0), atol=0.01)
    np.testing.assert_allclose(region.extent_m, size, atol=0.015)
    axes = view.pose[:3, :3] @ to_matrix(region.orientation)
    assert axes[2, 2] > 0.999
    assert is_round or abs(axes[:, 0] @ scenes.make_z_rotation(0.6)[:, 0]) > np.cos(np.radians(4))
    assert not region.truncated


@pytest.mark.parametrize("pitch", [8, 15, 25])
def test_a_bottle_that_nearly_reaches_the_next_shelf_is_not_taken_for_a_leg(pitch):
    shelves = [make_slab(0, 0, level, 0.9, 0.35, 0.02) for level in (0, 0.32)] + [make_slab(0, 0.2, 1, 0.9, 0.02, 2)]
    bottle = Solid((0, -0.08, 0), (0.07, 0.07, 0.28), is_round=True)
    view = render([bottle], shelves, make_camera_pose(pitch, distance=1.1, target=(0, 0, 0.2)))
    assert scenes.match_regions(view, find_objects(simulate_depth(view), CAMERA, Search())) == ([0], [], [])


def test_a_stacked_object_starts_at_the_top_of_the_one_under_it():
    solids = [Solid((0, 0, 0), (0.2, 0.15, 0.08)), Solid((0, 0, 0.08), (0.06, 0.05, 0.07))]
    regions = find_objects(simulate_depth(render(solids, [TABLE], make_camera_pose())), CAMERA, Search())
    np.testing.assert_allclose(sorted(region.extent_m[2] for region in regions), [0.07, 0.08], atol=0.005)


@pytest.mark.parametrize("border_px", [0, 40])
def test_an_object_at_the_edge_of_the_depth_sensors_view_is_truncated(border_px):
    solids = [Solid((x, 0, 0), (0.16, 0.08, 0.05)) for x in (0, 0.43)]
    depth_mm = simulate_depth(render(solids, [TABLE], make_camera_pose(90)))
    depth_mm[:, 640 - border_px :] = 0
    regions = sorted(find_objects(depth_mm, CAMERA, Search()), key=lambda region: region.box.x)
    assert [region.truncated for region in regions] == [False, True]


def test_gravity_tells_a_wall_with_boxes_on_it_from_a_table():
    boxes = [Solid((x, -0.03, 0.15), (0.1, 0.06, 0.1)) for x in (-0.3, 0, 0.3)]
    wall, pose = make_slab(0, 0.05, 2, 9, 0.1, 4), make_camera_pose(20, roll=90, yaw=30, target=(0, 0, 0.1))
    on_wall = simulate_depth(render(boxes, [wall], pose))
    assert len(find_objects(on_wall, CAMERA, Search())) == 3
    assert search_depth(on_wall, CAMERA, Search(), pose[2, :3]).status == "no surface"
    view = render([Solid((0, -0.2, 0), (0.06, 0.05, 0.07)), *boxes], [wall, TABLE], pose)
    regions = find_objects(simulate_depth(view), CAMERA, Search(), pose[2, :3])
    assert 0 in scenes.match_regions(view, regions)[0]
    assert all(to_matrix(region.orientation)[:, 2] @ pose[2, :3] > 0.99 for region in regions)


@pytest.mark.parametrize("up", [(0, -1, 0), (0, 0, 1)])
def test_a_placeholder_transform_does_not_hide_the_table(up):
    view = render([Solid((0, 0, 0), (0.06, 0.05, 0.07))], [TABLE], make_camera_pose(60))
    assert len(find_objects(simulate_depth(view), CAMERA, Search(), np.array(up, float))) == 1


def test_a_sparse_crop_gets_the_normals_of_a_dense_one_and_its_tiles_stay_independent():
    rows, columns = np.indices((96, 96))
    dense = (800 + 0.8 * columns + 0.01 * (rows - 48) ** 2).astype(np.float32)
    sparse, settings = (
        dense * (rows % 2 == 0) * (columns % 2 == 0),
        Preprocessing(color_px=64, normals_px=64, version=BOTH_BY_TILE),
    )

    def normals(depth_mm):
        return prepare(np.zeros((96, 96, 3), np.uint8), depth_mm, CAMERA, settings)[1].astype(int)

    assert np.median(np.abs(normals(sparse) - normals(dense))) <= 2
    for value in (0, 300):
        changed = sparse.copy()
        changed[24:48, 24:48] = value
        differs = (normals(changed) != normals(sparse)).any(2)
        assert differs.sum() == differs[16:32, 16:32].sum() > 0


def test_quaternions_follow_the_order_and_the_sense_of_ros():
    np.testing.assert_allclose(to_matrix((0, 0, np.sin(0.3), np.cos(0.3))), scenes.make_z_rotation(0.6), atol=1e-12)
    for quaternion in [(1, 0, 0, 0), (0, 0, 0, 1), *np.random.default_rng(0).normal(size=(20, 4))]:
        np.testing.assert_allclose(to_matrix(to_quaternion(to_matrix(quaternion))), to_matrix(quaternion), atol=1e-6)
