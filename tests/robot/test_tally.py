"""The rules that match detections with labelled objects, on boxes whose answers are known."""

from dataclasses import astuple
from pathlib import Path

import pytest

from edge_rgbd.data.samples import UNKNOWN, Sample
from edge_rgbd.robot.scoring.matching import compute_iou, match_boxes, overlaps_half
from edge_rgbd.robot.scoring.tally import Answer, Counts, ScoredFrame, tally
from edge_rgbd.vision.crops import Box

CLASSES = ["mug", "can", "cap"]


def make_box(x, width=10):
    return Box(x, 0, width, 10)


def make_answer(box, candidate, reason=None, score=1.0):
    return Answer(box, candidate, reason, score, passes_other_checks=reason in (None, "unfamiliar"))


def count_results(objects, answers):
    samples = [Sample(Path("c.png"), Path("d.png"), label, box=box) for label, box in objects]
    return tally([ScoredFrame(samples, answers)], CLASSES)


@pytest.mark.parametrize(
    ("other", "expected_iou", "matches", "is_on"),
    [
        (make_box(0), 1, True, True),
        (make_box(0, 20), 1 / 2, True, True),
        (make_box(0, 21), 10 / 21, False, True),
        (make_box(5), 1 / 3, False, True),
        (make_box(6), 1 / 4, False, False),
        (Box(2, 2, 2, 2), 4 / 100, False, True),
        (Box(20, 20, 10, 10), 0, False, False),
    ],
)
def test_the_two_overlap_rules_and_their_limits(other, expected_iou, matches, is_on):
    assert compute_iou(make_box(0), other) == pytest.approx(expected_iou)
    assert bool(match_boxes([make_box(0)], [other])) == matches
    assert overlaps_half(make_box(0), other) == overlaps_half(other, make_box(0)) == is_on


def test_each_box_is_matched_once_and_the_best_overlap_goes_first():
    assert match_boxes([make_box(0), make_box(2)], [make_box(2)]) == {1: 0}
    assert match_boxes([make_box(0)], [make_box(2), make_box(1), make_box(3)]) == {0: 1}


def test_each_lost_object_gets_its_cause_and_each_false_detection_its_class():
    result = count_results(
        [
            ("mug", make_box(0)),
            ("mug", make_box(20)),
            ("mug", make_box(40)),
            ("can", make_box(60)),
            ("can", make_box(80)),
        ],
        [
            make_answer(make_box(0), "mug"),
            make_answer(make_box(20), "cap"),
            make_answer(make_box(40), "mug", "unfamiliar"),
            make_answer(make_box(60), "mug", "too large"),
            make_answer(make_box(200), "mug"),
            make_answer(make_box(220), "can", "unfamiliar"),
        ],
    )
    lost = {"wrong label": 1, "unfamiliar": 1, "too large": 1, "not found": 1}
    assert result.overall == Counts(5, 1, lost, 3, 2, 1 / 5, 1 / 3)
    assert result.classes == {
        "mug": Counts(3, 1, {"wrong label": 1, "unfamiliar": 1}, 2, 1, 1 / 3, 1 / 2),
        "can": Counts(2, 0, {"too large": 1, "not found": 1}, 0, 0, 0, None),
        "cap": Counts(0, 0, {}, 1, 1, None, 0),
    }
    assert [(x.candidate, x.label) for x in result.false_detections] == [("cap", "mug"), ("mug", None)]


def test_a_part_of_an_object_is_not_false_but_does_not_recognise_it():
    overall = count_results(
        [("mug", make_box(0))], [make_answer(make_box(0, 4), "mug"), make_answer(make_box(6, 4), "mug")]
    ).overall
    assert (overall.recall, overall.precision, overall.lost) == (0, 1, {"not found": 1})


@pytest.mark.parametrize("closer", [make_answer(make_box(0), "can"), make_answer(make_box(0), "mug", "unfamiliar")])
def test_a_right_accepted_detection_is_preferred_to_a_closer_one(closer):
    assert count_results([("mug", make_box(0))], [closer, make_answer(make_box(2), "mug")]).overall.recall == 1


@pytest.mark.parametrize("label", [UNKNOWN, "teapot"])
def test_an_object_of_no_class_counts_only_if_it_is_accepted(label):
    result = count_results(
        [("mug", make_box(0)), (label, make_box(20)), (label, make_box(40))],
        [make_answer(make_box(0), "mug"), make_answer(make_box(20), "mug")],
    )
    assert result.overall == Counts(1, 1, {}, 2, 1, 1, 1 / 2)


def test_the_curve_joins_equal_scores_and_leaves_out_what_other_checks_reject():
    result = count_results(
        [("mug", make_box(x)) for x in (0, 20, 40, 60)],
        [
            make_answer(make_box(40), "mug", "unfamiliar", score=3),
            make_answer(make_box(0), "mug", score=1),
            make_answer(make_box(20), "mug", score=2),
            make_answer(make_box(100), "mug", score=2),
            make_answer(make_box(60), "mug", "shape disagrees", score=0.5),
        ],
    )
    assert [astuple(point) for point in result.curve] == [(1, 1 / 4, 1), (2, 2 / 4, 2 / 3), (3, 3 / 4, 3 / 4)]
