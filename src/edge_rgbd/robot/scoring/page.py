"""The page of `edge-rgbd score`, which shows its mistakes as pictures."""

import base64
from collections import defaultdict
from contextlib import suppress

import cv2
import numpy as np

from edge_rgbd.console import format_list, progress
from edge_rgbd.data.prepared import select_evenly_spaced_rows
from edge_rgbd.errors import InputError
from edge_rgbd.reports.overview import NO_LIMITS, OTHER_CONDITIONS, SYNTHETIC, Line, Overview, select_sentences
from edge_rgbd.reports.pages import render_page
from edge_rgbd.results.shares import Share
from edge_rgbd.robot.scoring.frames import LabelledFrames
from edge_rgbd.robot.scoring.report import Score
from edge_rgbd.robot.scoring.tally import NOT_FOUND, WRONG_LABEL, Mistake, Tally
from edge_rgbd.vision.crops import Box

_MAX_THUMBNAILS = 96
_THUMBNAIL_PX = 160
# A thumbnail's side, as a multiple of its box's longer side.
_CONTEXT_SCALE = 1.6
_BOX_BGR = (255, 0, 255)


def render_score_page(score: Score, totals: Tally, frames: LabelledFrames) -> bytes:
    """Return a self-contained HTML page. It needs only the robot's install."""
    groups = {"false_detections": totals.false_detections, "misses": totals.misses}
    shown = {name: [x[row] for row in select_evenly_spaced_rows(len(x), _MAX_THUMBNAILS)] for name, x in groups.items()}
    by_frame = defaultdict(list)
    for mistake in (mistake for mistakes in shown.values() for mistake in mistakes):
        by_frame[mistake.frame].append(mistake)
    thumbnails: dict[Mistake, tuple[str, str]] = {}
    for index, mistakes in progress(by_frame.items(), "Drawing mistakes", total=len(by_frame)):
        # The page lists bad frames by their count, and their objects as not found.
        with suppress(InputError):
            rgb, file_name = frames.read(index).rgb, frames.objects[index][0].color.name
            thumbnails |= {x: (file_name, _encode_thumbnail(rgb, x.box)) for x in mistakes}
    galleries = {name: [(x, *thumbnails[x]) for x in mistakes if x in thumbnails] for name, mistakes in shown.items()}
    values = {"score": score, "overview": build_overview(score), "detector": score.detector}
    return render_page("robot/scoring/page.html", **values, **galleries).encode(errors="replace")


def build_overview(score: Score) -> Overview:
    """Return the page's first screen. Its tone is never `good`, because the page has no requirement to meet."""
    counts = score.overall
    recognised = f"The model recognised {counts.recognised} of the {counts.objects} labelled objects"
    verb = "was" if counts.false == 1 else "were"
    false = f"{counts.false} of its {counts.accepted} accepted detections {verb} false"
    labelled_classes = [name for name, x in score.classes.items() if x.objects]
    bad_frame_count, is_test_split = score.frames.get("bad frame"), score.split == "test"
    remarks = {
        SYNTHETIC: score.synthetic,
        f"Frames that could not be read: {bad_frame_count}. Their objects count as not found.": bad_frame_count,
        NO_LIMITS: True,
    }
    not_tested = {
        "Attacks and speed were not tested. Run `evaluate` and `bench`.": True,
        f"Recall covers only the classes with a labelled object: {format_list(labelled_classes, 12)}.": True,
        "No unknown object is labelled in these frames.": not score.unknown_objects,
        "If the model was trained or calibrated on these frames, the figures are too optimistic.": not is_test_split,
        OTHER_CONDITIONS: True,
    }
    return Overview(
        verdict=f"{recognised}, and {false if counts.accepted else 'no detection was accepted'}.",
        tone="neutral" if counts.recognised else "bad",
        remarks=select_sentences(remarks),
        lines=_build_lines(score),
        not_tested=select_sentences(not_tested),
    )


def _build_lines(score: Score) -> list[Line]:
    counts = score.overall
    not_found, wrong = (counts.lost.get(cause, 0) for cause in (NOT_FOUND, WRONG_LABEL))
    objects = {
        "Recall: found, labelled correctly and accepted": counts.recognised,
        "Not found": not_found,
        "Found, but rejected": counts.objects - counts.recognised - not_found - wrong,
        "Found, but accepted with a wrong label": wrong,
    }
    detections = {
        "Precision: on a labelled object of their class": counts.accepted - counts.false,
        "False detections": counts.false,
    }
    if score.detector == "guarded":
        detections["False, although certified"] = score.false_certified
    return [
        Line.from_share(group, title, Share.from_counts(count, total), unit)
        for group, figures, total, unit in (
            ("Of the labelled objects", objects, counts.objects, "objects"),
            ("Of the accepted detections", detections, counts.accepted, "detections"),
        )
        for title, count in figures.items()
    ]


def _encode_thumbnail(rgb: np.ndarray, box: Box) -> str:
    """Return a square around the box, with the box drawn in it, as a data URI."""
    scale = _THUMBNAIL_PX / (_CONTEXT_SCALE * max(box.width, box.height, 1))
    shift = _THUMBNAIL_PX / 2 - scale * (np.array(box[:2]) + np.array(box[2:]) / 2)
    image = cv2.warpAffine(rgb, np.c_[scale * np.eye(2), shift], (_THUMBNAIL_PX, _THUMBNAIL_PX))[..., ::-1].copy()
    corner, size = np.round(scale * np.array(box[:2]) + shift), np.round(scale * np.array(box[2:]))
    cv2.rectangle(image, [int(x) for x in (*corner, *size)], _BOX_BGR, 1)
    return f"data:image/jpeg;base64,{base64.b64encode(cv2.imencode('.jpg', image)[1].tobytes()).decode()}"
