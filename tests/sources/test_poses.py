"""The target frame and the direction of gravity, from the transforms and the IMU of synthetic bags."""

import json

import numpy as np
import pytest
from bags import COLOR_TOPIC, DEPTH, DEPTH_TOPIC, RGB, Bag
from scenes import Solid, make_camera_pose, make_slab, make_z_rotation, render, simulate_depth

from edge_rgbd import InputError, open_source
from edge_rgbd.sources.events import BadFrame
from edge_rgbd.vision.rotations import to_matrix, to_quaternion


def add_frame(bag, ms, rgb=RGB, depth=DEPTH):
    return bag.image(COLOR_TOPIC, rgb, "rgb8", ms).image(DEPTH_TOPIC, depth, "16UC1", ms)


@pytest.mark.parametrize("version", [1, 2])
def test_the_pose_is_interpolated_at_the_images_time_even_if_tf_arrives_later(tmp_path, version):
    bag = Bag(tmp_path, version).link("wrist", "optical", 0.1).link("/arm", "wrist", 1, ms=0)
    add_frame(add_frame(bag, 25), 75).link("arm", "wrist", 2, to_quaternion(make_z_rotation(0.8)), ms=100)
    for frame, share in zip(bag.read(target_frame="arm"), (0.25, 0.75), strict=True):
        rotation = make_z_rotation(0.8 * share)
        assert frame.target.name == "arm"
        np.testing.assert_allclose(frame.target.from_camera[:3, :3], rotation, atol=1e-9)
        np.testing.assert_allclose(frame.target.from_camera[:3, 3], rotation[:, 0] / 10 + (1 + share, 0, 0))


def test_the_target_may_be_on_another_branch_and_links_above_both_do_not_matter(tmp_path):
    bag = Bag(tmp_path).link("base", "optical", 1).link("base", "gripper", 0.25).link("odom", "base", 5, ms=900)
    assert add_frame(bag, 0).read(target_frame="gripper")[0].target.from_camera[0, 3] == 0.75


def test_a_missing_transform_is_an_error_that_names_both_frames(cli, exported, tmp_path):
    bag = add_frame(Bag(tmp_path).link("wrist", "optical", 0), 0).write()
    result = cli("run", exported(), "--source", bag, "--target-frame", "base_link")
    assert result.code == 2
    assert (
        "from the camera's frame 'optical' to 'base_link'; /tf and /tf_static link the camera to wrist" in result.error
    )
    assert "only --source ros" in cli("run", exported(), "--source", tmp_path, "--target-frame", "base_link").error


def test_a_pose_is_never_extrapolated(tmp_path):
    bag = add_frame(Bag(tmp_path), 0).link("arm", "optical", 1, ms=30)
    add_frame(add_frame(bag, 33).link("arm", "optical", 1, ms=40), 66)
    with open_source(bag.write(), target_frame="arm") as source:
        good, late = source
    assert (good.stamp_ns, source.dropped) == (7_033_000_000, 2)
    assert isinstance(late, BadFrame)
    assert (
        "'optical' to 'arm' at 7.066 s: the link from 'arm' to 'optical' is known only from 7.030 to 7.040"
        in late.reason
    )


def test_images_that_all_precede_the_transforms_are_an_error(tmp_path):
    with pytest.raises(InputError, match="known only from 9"):
        add_frame(Bag(tmp_path).link("arm", "optical", 1, ms=2000), 0).read(target_frame="arm")


def test_gravity_comes_from_a_level_frame_unless_it_is_ignored(tmp_path):
    rotation = make_camera_pose(30, roll=90)[:3, :3]
    bag = add_frame(Bag(tmp_path).link("base_link", "optical", 0, to_quaternion(rotation), ms=0), 50)
    np.testing.assert_allclose(bag.read()[0].up, rotation[2], atol=1e-9)
    assert bag.read(ignore_gravity=True)[0].gravity is None


@pytest.mark.parametrize(
    ("frame_id", "acceleration", "ms", "up"),
    [
        ("imu", (9.8, 0, 0), 0, (0, 1, 0)),
        ("imu", (20, 0, 0), 0, None),
        ("imu", (9.8, 0, 0), -900, None),
        ("unlinked", (9.8, 0, 0), 0, None),
    ],
)
def test_gravity_comes_from_an_imu_that_is_linked_recent_and_at_rest(tmp_path, frame_id, acceleration, ms, up):
    bag = (
        Bag(tmp_path)
        .link("optical", "imu", 0, to_quaternion(make_z_rotation(np.pi / 2)))
        .imu(frame_id, acceleration, ms)
    )
    (frame,) = add_frame(bag, 0).read()
    assert frame.up is None if up is None else frame.up == pytest.approx(up)


def test_run_gives_an_objects_pose_in_the_base_frame_while_the_camera_moves(cli, exported, tmp_path):
    solid, bag = Solid((0.1, 0.05, 0), (0.14, 0.06, 0.1), 0.5), Bag(tmp_path, with_infos=False)
    bag.info(COLOR_TOPIC, (525, 525, 319.5, 239.5), (640, 480))
    for step in range(3):
        pose = make_camera_pose(50, roll=180, yaw=10 * step)
        depth = simulate_depth(render([solid], [make_slab(0, 0, 0, 2, 2, 0.03)], pose))
        add_frame(bag, 33 * step, np.zeros((480, 640, 3), np.uint8), depth)
        bag.link("base_link", "optical", 0, to_quaternion(pose[:3, :3]), ms=33 * step)
        translation = bag.messages[-1][1].transforms[0].transform.translation
        translation.x, translation.y, translation.z = pose[:3, 3]
    result = cli("run", exported(), "--source", bag.write(), "--target-frame", "base_link", "--json")
    lines = list(map(json.loads, result.out.splitlines()))
    assert [line["frame_id"] for line in lines] == ["base_link"] * 3
    for (found,) in (line["detections"] for line in lines):
        assert (found["track_id"], found["quarter_turns"]) == (1, 2)
        np.testing.assert_allclose(found["center_m"], solid.centre, atol=0.006)
        np.testing.assert_allclose(found["position_m"], solid.centre, atol=0.04)
        np.testing.assert_allclose(np.abs(to_matrix(found["orientation"])), np.abs(make_z_rotation(0.5)), atol=0.05)
