"""Poses and gravity in synthetic bags whose clock jumps, or whose messages are out of order."""

import numpy as np
import pytest
from bags import COLOR_TOPIC, DEPTH, DEPTH_TOPIC, RGB, Bag

from edge_rgbd import Frame, open_source
from edge_rgbd.sources.ros_frames import FrameAssembler
from edge_rgbd.sources.settings import Settings

PERIOD_MS = 100


def list_stamps(*episodes_ms):
    """Return (episode index, stamp in ms) of each time step. An episode is (start, duration)."""
    return [
        (index, ms)
        for index, (start_ms, duration_ms) in enumerate(episodes_ms)
        for ms in range(start_ms, start_ms + duration_ms, PERIOD_MS)
    ]


def get_true_x(episode, ms):
    return 10 * episode + np.sin(ms / 1000)


def build_bag(directory, steps, delays, skip=lambda stream, episode, ms: False):
    """Add each stream's message of each step, delayed by `delays[stream]` steps, which may depend on its index."""
    bag = Bag(directory).link("optical", "imu", 0)
    arrivals = [
        (index + (delay(index) if callable(delay) else delay), order, stream, *step)
        for index, step in enumerate(steps)
        for order, (stream, delay) in enumerate(({"tf": 0, "imu": 0, "color": 0, "depth": 0} | delays).items())
        if not skip(stream, *step)
    ]
    for *_, stream, episode, ms in sorted(arrivals):
        if stream == "tf":
            bag.link("arm", "optical", get_true_x(episode, ms), ms=ms)
        elif stream == "imu":
            bag.imu("imu", 9.81 * np.eye(3)[episode % 3], ms)
        elif stream == "color":
            bag.image(COLOR_TOPIC, np.full_like(RGB, episode), "rgb8", ms)
        else:
            bag.image(DEPTH_TOPIC, DEPTH + episode, "16UC1", ms)
    return bag


def assemble_frames(bag):
    """Feed a bag's messages to an assembler, 10 ms apart, which is much faster than writing and reading the bag."""
    assembler, events = FrameAssembler({"color": COLOR_TOPIC, "depth": DEPTH_TOPIC}, Settings(target_frame="arm")), []
    assembler.add_info("color", bag.messages[0][1])
    transforms = assembler.transforms
    handlers = {
        "/tf": transforms.add_moving,
        "/tf_static": transforms.add_static,
        "/camera/imu": assembler.gravity.add_imu,
    }
    for index, (topic, message) in enumerate(bag.messages[2:]):
        if topic in handlers:
            handlers[topic](message)
        else:
            assembler.add_image(topic.split("/")[2], message, index / 100)
        events += assembler.take_events(index / 100, reorder_count=4)
    return events + list(assembler.take_events(np.inf))


def read_correct_steps(bag):
    """Assert that no frame holds data of another episode, and return the step of each frame."""
    steps = []
    for frame in assemble_frames(bag):
        if isinstance(frame, Frame):
            episode, ms = int(frame.rgb[0, 0, 0]), frame.stamp_ns // 10**6 - 7000
            assert frame.depth_mm[9, 9] == 1000 + episode
            assert frame.target.from_camera[0, 3] == pytest.approx(get_true_x(episode, ms), abs=0.03), (episode, ms)
            assert frame.up is None or frame.up == pytest.approx(np.eye(3)[episode % 3]), (episode, ms)
            steps.append((episode, ms))
    return steps


@pytest.mark.parametrize(
    "episodes_ms",
    [
        [(0, 2000), (0, 2000), (0, 1000)],
        [(0, 600), (0, 600), (0, 600)],
        [(0, 1500), (1150, 1500)],
        [(0, 1500), (1300, 1500)],
        [(60_000, 1000), (0, 1000)],
        [(0, 1000), (60_000, 1000), (0, 1000)],
        [(0, 1000), (0, 100)],
    ],
)
@pytest.mark.parametrize(
    "delays", [{}, {"tf": 1, "imu": 1}, {"color": 3, "depth": 3}, {"depth": 1}, {"color": 1, "imu": 1}]
)
def test_every_frame_has_the_pose_of_its_own_episode(tmp_path, episodes_ms, delays):
    steps = list_stamps(*episodes_ms)
    assert read_correct_steps(build_bag(tmp_path, steps, delays)) == steps


@pytest.mark.parametrize("stream", ["tf", "depth", "color"])
def test_a_stream_may_lag_by_most_of_a_second(tmp_path, stream):
    steps = list_stamps((0, 2000), (0, 2000))
    assert read_correct_steps(build_bag(tmp_path, steps, {stream: 8})) == steps


@pytest.mark.parametrize("streams", [["tf", "imu"], ["color", "depth"]])
@pytest.mark.parametrize(
    "delay",
    [lambda i: 1.5 * (i % 2 == 0), lambda i: 2.5 * (i in (7, 8)), lambda i: 2 * (8 - i) * (6 <= i <= 8) + 0.5],
    ids=["swapped", "two late", "reversed"],
)
def test_out_of_order_messages_are_not_a_reset(tmp_path, streams, delay):
    steps = list_stamps((0, 2000))
    assert read_correct_steps(build_bag(tmp_path, steps, dict.fromkeys(streams, delay))) == steps


@pytest.mark.parametrize("stream", ["tf", "color"])
@pytest.mark.parametrize("stale_ms", [-7000, 200, 1200])
def test_one_stale_message_is_not_a_reset(tmp_path, stream, stale_ms):
    steps = list_stamps((0, 1500), (stale_ms, 100), (1500, 500))
    steps = [(0, ms) for _, ms in steps]
    bag = build_bag(tmp_path, steps, {})
    # Keep only this stream's message of the stale step, which is the 16th.
    start = len(bag.messages) - 4 * 6
    bag.messages[start : start + 4] = [bag.messages[start + {"tf": 0, "color": 2}[stream]]]
    assert read_correct_steps(bag) == steps[:15] + steps[16:]


def test_a_link_that_stops_at_a_reset_gives_no_pose(tmp_path):
    steps = list_stamps((0, 1000), (0, 1000))
    bag = build_bag(tmp_path, steps, {}, lambda stream, episode, _: stream == "tf" and episode)
    assert read_correct_steps(bag) == steps[:10]
    assert "has not been published since the clock was reset" in bag.read(target_frame="arm")[-1].reason


def test_gravity_follows_the_imu_across_resets_and_ends_with_it(tmp_path):
    steps = list_stamps((0, 500), (0, 500), (0, 500))
    frames = build_bag(tmp_path, steps, {}, lambda stream, episode, _: stream == "imu" and episode == 2).read()
    assert [frame.up is None or tuple(frame.up) for frame in frames] == [(1, 0, 0)] * 5 + [(0, 1, 0)] * 5 + [True] * 5


def test_a_reset_that_the_images_miss_still_replaces_the_transforms(tmp_path):
    def skip(stream, episode, ms):
        return stream in ("color", "depth") and (ms < 1500 if episode else ms >= 1000)

    steps = list_stamps((0, 3000), (0, 3000))
    assert read_correct_steps(build_bag(tmp_path, steps, {}, skip)) == steps[:10] + steps[45:]


def test_a_slow_link_that_never_steps_back_is_not_interpolated_across_a_reset(tmp_path):
    def skip(stream, episode, ms):
        return stream == "tf" and (ms < 1400 if episode else ms > 1100)

    steps = list_stamps((0, 1400), (1000, 1000))
    assert read_correct_steps(build_bag(tmp_path, steps, {}, skip)) == steps[:12] + steps[19:]


@pytest.mark.parametrize("version", [1, 2])
def test_a_bag_gives_the_pose_of_each_episode(tmp_path, version):
    bag = Bag(tmp_path, version)
    for episode, ms in list_stamps((0, 400), (0, 400)):
        bag.image(COLOR_TOPIC, RGB, "rgb8", ms).image(DEPTH_TOPIC, DEPTH, "16UC1", ms)
        bag.link("arm", "optical", episode, ms=ms)
    assert [frame.target.from_camera[0, 3] for frame in bag.read(target_frame="arm")] == [0] * 4 + [1] * 4


@pytest.mark.parametrize("second_start_ms", [0, 30])
@pytest.mark.parametrize("form", ["ROS 1", "SQLITE3", "MCAP", "MCAP in chunks", "MCAP without metadata"])
def test_a_bag_that_is_recorded_in_simulation_time_is_read_episode_by_episode(tmp_path, form, second_start_ms):
    bag, steps = Bag(tmp_path, 1 if form == "ROS 1" else 2), list_stamps((0, 800), (second_start_ms, 600))
    for episode, ms in steps:
        bag.link("arm", "optical", episode, ms=ms).image(COLOR_TOPIC, RGB, "rgb8", ms)
        bag.image(DEPTH_TOPIC, DEPTH + episode, "16UC1", ms, padding=8192 * form.endswith("chunks"))
    path = bag.write(storage="MCAP" if form.startswith("MCAP") else "SQLITE3", use_sim_time=True)
    if form.endswith("metadata"):
        (path / "metadata.yaml").unlink()
    with open_source(path, target_frame="arm") as source:
        actual = [(x.target.from_camera[0, 3], x.depth_mm[9, 9] - 1000, x.stamp_ns // 10**6 - 7000) for x in source]
    assert actual == [(episode, episode, ms) for episode, ms in steps]


@pytest.mark.parametrize("storage", ["SQLITE3", "MCAP"])
@pytest.mark.parametrize("order", [range(8), [0, 2, 1, 3, 4, 5, 6, 7], [5, 0, 7, 2, 1, 6, 4, 3]])
def test_a_bag_that_is_written_topic_by_topic_or_shuffled_is_sorted(tmp_path, storage, order):
    bag = Bag(tmp_path)
    for topic, array, encoding in ((COLOR_TOPIC, RGB, "rgb8"), (DEPTH_TOPIC, DEPTH, "16UC1")):
        for index in order:
            bag.image(topic, array, encoding, 100 * index)
    bag.write(storage=storage, use_sim_time=True)
    assert [frame.stamp_ns // 10**6 for frame in bag.read()] == list(range(7000, 7800, 100))


def test_a_static_link_applies_from_when_it_is_published_again(tmp_path):
    bag = Bag(tmp_path)
    for x_m in (1, 2):
        bag.link("arm", "optical", x_m)
        for ms in (0, 100, 200):
            bag.image(COLOR_TOPIC, RGB, "rgb8", ms).image(DEPTH_TOPIC, DEPTH, "16UC1", ms)
    assert [frame.target.from_camera[0, 3] for frame in bag.read(target_frame="arm")] == [1, 1, 1, 2, 2, 2]
