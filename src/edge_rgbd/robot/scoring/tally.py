"""Count right and false detections, and lost objects, from what any recogniser made of some frames."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edge_rgbd.data.samples import Sample
from edge_rgbd.robot.scoring.matching import match_boxes, overlaps_half
from edge_rgbd.vision.crops import Box

NOT_FOUND, WRONG_LABEL = "not found", "wrong label"


@dataclass(frozen=True)
class Answer:
    """What scoring needs to know about one detection.

    Attributes:
        box: Its box, in pixels.
        candidate: Its best guess, accepted or not.
        reason: Why it was rejected, or None if it was accepted.
        score: The value that the familiarity threshold is compared with. Lower is more familiar.
        passes_other_checks: Whether it would be accepted if the familiarity threshold were high enough.
        certified: Whether it was accepted and certified.
    """

    box: Box
    candidate: str
    reason: str | None
    score: float
    passes_other_checks: bool
    certified: bool = False


@dataclass(frozen=True)
class ScoredFrame:
    """A frame's labelled objects, each of which has a box, and the answers for it."""

    objects: list[Sample]
    answers: list[Answer]


@dataclass(frozen=True)
class Counts:
    """Recall and precision for one class or for all, with the counts behind them.

    Attributes:
        objects: The labelled objects.
        recognised: Those that got an accepted detection with the right label, at an IoU of at least 0.5.
        lost: The other objects, counted by cause: `not found`, `wrong label`, or the reason for their rejection.
        accepted: The accepted detections.
        false: Those that do not lie on a labelled object of their class.
        recall: `recognised` as a share of `objects`, or None if there are none.
        precision: The share of `accepted` that is not false, or None if nothing was accepted.
    """

    objects: int
    recognised: int
    lost: dict[str, int]
    accepted: int
    false: int
    recall: float | None
    precision: float | None


@dataclass(frozen=True)
class CurvePoint:
    """The recall and precision that one familiarity threshold would give, with the other checks as they are."""

    threshold: float
    recall: float
    precision: float


@dataclass(frozen=True)
class Mistake:
    """A lost object or a false detection.

    Attributes:
        frame: The frame's index among the scored frames.
        box: The object's or the detection's box.
        label: The object's class. For a false detection it is that of the object under it, if there is one.
        candidate: The recogniser's best guess, unless the object was not found.
        cause: Why the object was lost, or `false`.
        certified: Whether the wrong answer was certified.
    """

    frame: int
    box: Box
    label: str | None
    candidate: str | None
    cause: str
    certified: bool


@dataclass(frozen=True)
class Tally:
    """The result of `tally`.

    Attributes:
        overall: The counts over all classes.
        classes: The counts for each class that was labelled or accepted.
        curve: One point for each familiarity threshold at which the result changes, strictest first.
        misses: Every lost object.
        false_detections: Every accepted detection that does not lie on a labelled object of its class.
    """

    overall: Counts
    classes: dict[str, Counts]
    curve: list[CurvePoint]
    misses: list[Mistake]
    false_detections: list[Mistake]


def tally(frames: Sequence[ScoredFrame], classes: Sequence[str]) -> Tally:
    """Judge each frame's answers. Objects of other classes than these do not count for recall, and must be rejected."""
    objects, accepted = Counter[str](), Counter[str]()
    misses, false_detections, ranked = list[Mistake](), [], []
    for frame_index, frame in enumerate(frames):
        known = [sample for sample in frame.objects if sample.label in classes]
        objects.update(sample.label for sample in known)
        matches = _match_answers(known, frame.answers)
        matched_answers = {truth: frame.answers[detection] for truth, detection in matches.items()}
        misses += filter(None, (_find_miss(frame_index, x, matched_answers.get(i)) for i, x in enumerate(known)))
        labels = {detection: known[truth].label for truth, detection in matches.items()}
        for index, answer in enumerate(frame.answers):
            overlapped = [x.label for x in frame.objects if x.box and overlaps_half(x.box, answer.box)]
            is_true = answer.candidate in overlapped
            if answer.passes_other_checks:
                ranked.append((answer.score, labels.get(index) == answer.candidate, is_true))
            if answer.reason is None:
                accepted[answer.candidate] += 1
            if answer.reason is None and not is_true:
                label = next(iter(overlapped), None)
                mistake = Mistake(frame_index, answer.box, label, answer.candidate, "false", answer.certified)
                false_detections.append(mistake)

    def count_classes(names: set[str]) -> Counts:
        total, accepted_count = (sum(counter[name] for name in names) for counter in (objects, accepted))
        lost = Counter(miss.cause for miss in misses if miss.label in names)
        false = sum(mistake.candidate in names for mistake in false_detections)
        recognised = total - lost.total()
        recall = recognised / total if total else None
        precision = (accepted_count - false) / accepted_count if accepted_count else None
        return Counts(total, recognised, dict(lost.most_common()), accepted_count, false, recall, precision)

    by_class = {name: count_classes({name}) for name in classes if objects[name] or accepted[name]}
    curve = _compute_curve(ranked, objects.total())
    return Tally(count_classes(set(classes)), by_class, curve, misses, false_detections)


def _match_answers(objects: Sequence[Sample], answers: Sequence[Answer]) -> dict[int, int]:
    """Where two detections fit one object, prefer the one with the right guess, and then an accepted one."""

    def score_match(truth: int, detection: int) -> int:
        return 2 * (answers[detection].candidate == objects[truth].label) + (answers[detection].reason is None)

    return match_boxes([x.box for x in objects if x.box], [x.box for x in answers], score_match)


def _find_miss(frame_index: int, sample: Sample, answer: Answer | None) -> Mistake | None:
    assert sample.box
    if answer is None:
        return Mistake(frame_index, sample.box, sample.label, None, NOT_FOUND, certified=False)
    if answer.reason is None and answer.candidate == sample.label:
        return None
    cause = answer.reason or WRONG_LABEL
    return Mistake(frame_index, sample.box, sample.label, answer.candidate, cause, answer.certified)


def _compute_curve(ranked: list[tuple[float, bool, bool]], object_count: int) -> list[CurvePoint]:
    """`ranked` holds each acceptable detection's score, whether it recognises an object, and whether it is true."""
    if not (ranked and object_count):
        return []
    scores, recognises, is_true = np.array(sorted(ranked)).T
    recall, precision = recognises.cumsum() / object_count, is_true.cumsum() / np.arange(1, len(scores) + 1)
    # A threshold accepts all detections with an equal score or none of them.
    rows = np.flatnonzero(np.diff(scores, append=np.inf))
    return [CurvePoint(float(scores[row]), float(recall[row]), float(precision[row])) for row in rows]
