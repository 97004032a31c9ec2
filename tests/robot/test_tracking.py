"""A track follows one object and no other, and its label and box are accumulated over its frames."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from scenes import CAMERA, Solid, make_camera_pose, make_slab, make_z_rotation, render, simulate_depth

from edge_rgbd import Detection, Frame, Search, Tracker
from edge_rgbd.vision.crops import Box
from edge_rgbd.vision.frame import TargetFrame
from edge_rgbd.vision.rotations import to_matrix, to_quaternion

POSITIONS = [(-0.2, 0.0), (-0.08, 0.02), (0.1, -0.1), (0.15, 0.2)]
TABLE = make_slab(0, 0, 0, 2, 2, 0.03)
RED, BLUE, GREY = (200, 40, 40), (40, 60, 200), (120, 120, 120)
CUBE, TALL, BAR = (0.07, 0.07, 0.07), (0.06, 0.06, 0.13), (0.16, 0.05, 0.05)


def make_prediction(label):
    return label, label or "mug", 0.9, 1.0, label is None, None if label else "unfamiliar", False


def make_detection(x=0, y=0, label="mug", extent_m=CUBE, heading_rad=0):
    """Return a detection whose coordinates are those of a level frame."""
    center_m, orientation = (x, y, extent_m[2] / 2 - 0.5), to_quaternion(make_z_rotation(heading_rad))
    region = Box(0, 0, 9, 9), center_m, extent_m, np.ones((9, 9), bool)
    return Detection(*make_prediction(label), *region, center_m=center_m, orientation=orientation, extent_m=extent_m)


def render_detections(solids, pose=None, color=RED, gain=1.0):
    """Return the view of synthetic solids on a table, and their rejected detections. Only the first has `color`."""
    view = render(solids, [TABLE], make_camera_pose() if pose is None else pose)
    rgb = (gain * np.where(view.owner[..., None] == 0, color, GREY)).astype(np.uint8)
    regions = Search().propose_regions(Frame(rgb, simulate_depth(view), CAMERA)).regions
    return view, [Detection(*make_prediction(None), **vars(region)) for region in regions]


def track_positions(tracker, positions):
    return [x.track_id for x in tracker.update([make_detection(*position) for position in positions])]


def track_sequence(detections):
    """Track one detection in each frame, where None is a frame without any, and return the results."""
    tracker = Tracker()
    return [result for x in detections for result in tracker.update([x] if x else [])]


def measure_rotation_steps(detections):
    """Return the angles between the x axes of consecutive detections, in degrees."""
    axes = [to_matrix(x.orientation)[:, 0] for x in detections]
    return np.degrees(np.arccos([min(a @ b, 1) for a, b in pairwise(axes)]))


def test_equal_objects_keep_their_ids_while_the_camera_circles_and_rolls():
    solids = [Solid((*position, 0), (0.06, 0.06, 0.08), is_round=True) for position in POSITIONS]
    tracker, pairs = Tracker(), set()
    for step in range(16):
        pose = make_camera_pose(55 + 2 * step, roll=12 * step, yaw=7 * step, target=(0.1 * np.sin(step / 2), 0, 0))
        view, detections = render_detections(solids, pose)
        for detection, track_id in zip(detections, tracker.assign_ids(detections), strict=True):
            pairs.add(
                (np.argmin([np.linalg.norm(detection.center_m - view.compute_centre(n)) for n in range(4)]), track_id)
            )
    assert len(pairs) == len({track_id for _, track_id in pairs}) == 4


@pytest.mark.parametrize("other_count", [0, 1, 4])
def test_an_object_that_moves_keeps_its_id_and_so_do_those_that_it_passes(other_count):
    tracker, others = Tracker(), POSITIONS[:other_count]
    assert len({tuple(track_positions(tracker, [(0.05 * step - 0.4, -0.2), *others])) for step in range(16)}) == 1


@pytest.mark.parametrize(("hidden_frames", "keeps_id"), [(15, True), (16, False)])
def test_an_id_outlasts_15_hidden_frames_while_the_camera_moves(hidden_frames, keeps_id):
    tracker = Tracker()
    before = track_positions(tracker, POSITIONS)
    for step in range(1, hidden_frames + 1):
        assert track_positions(tracker, np.add(POSITIONS[1:], (0.03 * step, 0))) == before[1:]
    after = track_positions(tracker, np.add(POSITIONS, (0.03 * (hidden_frames + 1), 0)))
    assert (after[0] in before, after[1:]) == (keeps_id, before[1:])


def test_an_object_that_moves_behind_something_keeps_its_id():
    tracker = Tracker()
    ids = [track_positions(tracker, [*POSITIONS, *[(0.02 * n - 0.3, -0.3)] * (not 10 <= n < 22)]) for n in range(26)]
    assert len({track_id for frame_ids in ids for track_id in frame_ids[4:]}) == 1


def test_a_new_object_elsewhere_never_takes_over_the_id_of_one_that_left():
    tracker = Tracker()
    before = track_positions(tracker, POSITIONS)
    assert track_positions(tracker, [(-0.3, 0.3), *POSITIONS[1:]]) == [5, *before[1:]]
    tracker.reset()
    assert min(track_positions(tracker, POSITIONS)) == 6


@pytest.mark.parametrize("gap", [0, 8])
@pytest.mark.parametrize(("label", "extent_m"), [("can", TALL), (None, TALL), (None, (0.07, 0.07, 0.03)), ("can", BAR)])
def test_a_replacement_of_another_size_inherits_nothing(gap, label, extent_m):
    results = track_sequence([make_detection()] * 5 + [None] * gap + [make_detection(0, 0, label, extent_m)] * 5)
    assert {(x.track_id, x.track_label, x.extent_m) for x in results[5:]} == {(2, label, extent_m)}


@pytest.mark.parametrize(("color", "gain", "expected_id"), [(BLUE, 1, 2), (GREY, 1, 2), (RED, 0.5, 1)])
def test_a_replacement_of_another_colour_starts_a_track_but_dimmer_light_does_not(color, gain, expected_id):
    first, second = (render_detections([Solid((0, 0, 0), CUBE)], None, *x)[1][0] for x in ((RED, 1), (color, gain)))
    result = track_sequence([replace(first, label="mug")] * 5 + [second])[-1]
    assert (result.track_id, result.track_label) == (expected_id, "mug" if expected_id == 1 else None)


def test_another_label_starts_a_track_after_a_gap_or_if_it_persists():
    mugs, cans = [make_detection()] * 10, [make_detection(label="can")] * 6
    assert {(x.track_id, x.track_label) for x in track_sequence(mugs + [None] * 4 + cans)[10:]} == {(2, "can")}
    results = [(x.track_id, x.track_label) for x in track_sequence(mugs + cans)[10:]]
    assert results == [(1, "mug"), (1, None), (1, None), (2, "can"), (2, "can"), (2, "can")]


def test_a_flickering_label_keeps_the_track_but_not_its_crops():
    detections = [make_detection(label=label) for label in ["mug"] * 4 + ["can"] * 3 + ["mug", None, "can", "mug"]]
    assert {x.track_id for x in track_sequence(detections)} == {1}
    tracker = Tracker()
    assert [tracker.assign_ids([x])[0] == 1 for x in detections] == [x.label != "can" for x in detections]


def test_after_a_gap_the_track_label_returns_only_once_a_frame_confirms_it():
    results = track_sequence([make_detection()] * 8 + [None] * 8 + [make_detection(label=None), make_detection()])
    assert [(x.track_id, x.track_label) for x in results[8:]] == [(1, None), (1, "mug")]
    results = track_sequence([make_detection()] * 8 + [None] * 8 + [make_detection(label=None)] * 5)
    assert [(x.track_id, x.track_label) for x in results[8:]] == [(1, None)] * 3 + [(2, None)] * 2


def test_the_track_label_needs_agreement_and_leaves_the_frames_own_result_alone():
    labels = ["mug", "mug", None, "can", "can", *[None] * 10]
    results = track_sequence(make_detection(label=label) for label in labels)
    assert [x.label for x in results] == labels
    assert [x.track_label for x in results] == ["mug"] * 4 + [None] * 11


@pytest.mark.parametrize(
    ("changes", "keeps_id"),
    [
        ({"stamp_ns": 11 * 10**9}, True),
        ({"stamp_ns": 9 * 10**9}, False),
        ({"stamp_ns": 15 * 10**9}, False),
        ({"frame_id": "other_camera"}, False),
        ({"target": TargetFrame("map", np.eye(4))}, False),
        ({"camera": replace(CAMERA, fx=600, fy=600)}, False),
    ],
)
def test_a_discontinuity_between_frames_ends_the_tracks(changes, keeps_id):
    frame = Frame(np.zeros((480, 640, 3), np.uint8), np.full((480, 640), 800, np.uint16), CAMERA, 10 * 10**9)
    tracker = Tracker()
    ids = [tracker.update([make_detection()], x)[0].track_id for x in (frame, frame, replace(frame, **changes))]
    assert ids == [1, 1, 1 if keeps_id else 2]


@pytest.mark.parametrize("has_target", [False, True])
@pytest.mark.parametrize(("extent_m", "is_round"), [(BAR, False), ((0.071, 0.07, 0.05), False), (CUBE, True)])
def test_the_heading_is_continuous_while_the_camera_rolls(extent_m, is_round, has_target):
    detections = []
    for roll in range(36, 110, 6):
        view, (detection,) = render_detections([Solid((0, 0, 0), extent_m, 0, is_round)], make_camera_pose(75, roll))
        detections.append(detection.apply_transform(view.pose) if has_target else detection)
    results = track_sequence(detections)
    assert measure_rotation_steps(results).max() < 10
    assert is_round or has_target or measure_rotation_steps(detections).max() > 80
    true_axis = (1, 0, 0) if has_target else view.pose[0, :3]
    assert is_round or np.abs(true_axis @ to_matrix(results[-1].orientation)).max() > np.cos(np.radians(4))


def test_an_occluded_object_keeps_its_id_and_its_whole_box():
    bar, tracker = Solid((0, 0, 0), BAR), Tracker()
    for occluder_x in [0.3] * 4 + [0.2, 0.12] + [0.07] * 6:
        view, detections = render_detections([bar, Solid((occluder_x, -0.12, 0), (0.12, 0.03, 0.2))])
        index = np.argmin([x.extent_m[2] for x in detections])
        result = tracker.update(detections)[index]
        np.testing.assert_allclose(result.extent_m, BAR, atol=0.01)
        np.testing.assert_allclose(result.center_m, view.compute_centre(0), atol=0.015)
    assert detections[index].extent_m[0] < 0.11
    assert result.track_id <= 2


@pytest.mark.parametrize(("x", "extent_m"), [(0.06, (0.28, 0.1, 0.05)), (-0.05, (0.06, 0.05, 0.05))])
def test_one_merged_or_fragmented_frame_does_not_change_the_box(x, extent_m):
    whole = make_detection(extent_m=BAR)
    results = track_sequence([whole] * 4 + [make_detection(x, extent_m=extent_m), whole])
    assert {(x.track_id, x.center_m, x.extent_m) for x in results} == {(1, whole.center_m, BAR)}


def test_the_box_follows_an_object_that_is_moved_rotated_and_tipped_over():
    moves = [make_detection(0.03 * step, 0, "can", BAR, 0.4 * step) for step in range(10)]
    detections = [moves[0]] * 5 + moves + [make_detection(0.3, 0, "can", (0.05, 0.05, 0.16))]
    for result, detection in zip(track_sequence(detections), detections, strict=True):
        assert (result.track_id, result.extent_m) == (1, detection.extent_m)
        np.testing.assert_allclose(result.center_m, detection.center_m, atol=1e-4)
    np.testing.assert_allclose(measure_rotation_steps(track_sequence(moves)), np.degrees(0.4), atol=0.1)


def test_the_number_of_stored_tracks_stays_bounded():
    tracker, rng = Tracker(), np.random.default_rng(0)
    for _ in range(300):
        assert len(set(ids := track_positions(tracker, rng.uniform(-3, 3, (5, 2))))) == 5
    assert len(tracker._tracks) <= 5 * 16 < max(ids)
