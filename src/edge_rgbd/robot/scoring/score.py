"""Run a model on labelled frames as the robot would, and report its recall and precision."""

import logging
import math
from collections import Counter
from pathlib import Path

from edge_rgbd.console import format_list, progress
from edge_rgbd.data.prepared import select_evenly_spaced_rows
from edge_rgbd.data.samples import UNKNOWN
from edge_rgbd.errors import InputError
from edge_rgbd.files import check_overwrite, lock_directory, to_json, write_together
from edge_rgbd.finding.search import Search
from edge_rgbd.model_format.contract import Thresholds
from edge_rgbd.rejection.check import NO_DEPTH, Evidence
from edge_rgbd.rejection.familiarity import FAMILIARITY
from edge_rgbd.rejection.rule import passes_all_except
from edge_rgbd.robot.loop import warn_about_first_frame
from edge_rgbd.robot.scoring.frames import LabelledFrames, Selection
from edge_rgbd.robot.scoring.page import render_score_page
from edge_rgbd.robot.scoring.report import Score
from edge_rgbd.robot.scoring.tally import Answer, ScoredFrame, tally
from edge_rgbd.runtime.recognizer import Detection, Recognizer
from edge_rgbd.vision.camera import Camera

logger = logging.getLogger(__name__)

PAGE_FILE, RESULT_FILE = "score.html", "score.json"

_MAX_CURVE_POINTS = 200


def score(
    model: str | Path,
    data: str | Path,
    out: str | Path | None = None,
    *,
    split: Selection | None = None,
    search: Search | None = None,
    backend: str = "auto",
    camera: Camera | None = None,
    depth_unit_mm: float | None = None,
    overwrite: bool = False,
) -> Score:
    """Find and classify the objects in labelled frames, and compare the results with the labels.

    Args:
        model: The model file, or the folder that holds it.
        data: Whole frames with boxes, as a manifest or as COCO, YOLO or BOP annotations. Every visible object of the
            model's classes needs a box.
        out: A folder for `score.html` and `score.json`. Without it, nothing is written.
        split: Which frames to score. By default, the test frames if the manifest names any, and otherwise all.
        search: How to find objects, as for `Recognizer.detect`.
        backend: What executes the model: `auto`, `tensorrt`, `cuda`, `openvino` or `onnxruntime`.
        camera: Replaces the dataset's own camera.
        depth_unit_mm: The size of one step in the depth files, in millimetres.
        overwrite: Whether to replace an earlier result in `out`.

    Returns:
        The `recall` and the `precision`, with the counts behind them for each class.

    Raises:
        InputError: If the data has no boxes, none of the model's classes, a box that covers nothing of its frame, or
            a bad first frame.
    """
    if out is not None:
        check_overwrite(Path(out, RESULT_FILE), overwrite=overwrite)
    frames = LabelledFrames.of(data, split, camera=camera, depth_unit_mm=depth_unit_mm)
    with Recognizer(model, backend) as recognizer:
        unknown_objects = _count_unknown(frames, recognizer.classes)
        scored, statuses = answer_frames(recognizer, frames, search or Search())
    totals = tally(scored, recognizer.classes)
    result = Score(
        recall=totals.overall.recall or 0.0,
        precision=totals.overall.precision or 0.0,
        overall=totals.overall,
        classes=totals.classes,
        false_certified=sum(mistake.certified for mistake in totals.false_detections),
        unknown_objects=unknown_objects,
        threshold=FAMILIARITY.limit(recognizer.info.thresholds[FAMILIARITY.name]),
        curve=[totals.curve[row] for row in select_evenly_spaced_rows(len(totals.curve), _MAX_CURVE_POINTS)],
        frames=dict(statuses),
        data=str(frames.dataset.path),
        split=frames.split,
        synthetic=frames.dataset.synthetic,
        model_sha256=recognizer.model.sha256,
        detector=recognizer.info.detector,
        backend=recognizer.backend,
    )
    if out is not None:
        with lock_directory(Path(out)):
            check_overwrite(Path(out, RESULT_FILE), overwrite=overwrite)
            page = render_score_page(result, totals, frames)
            write_together({Path(out, PAGE_FILE): page, Path(out, RESULT_FILE): to_json(result)})
    return result


def _count_unknown(frames: LabelledFrames, classes: list[str]) -> int:
    labels = [sample.label for objects in frames.objects for sample in objects]
    unknown = [label for label in labels if label not in classes]
    if len(unknown) == len(labels):
        raise InputError(
            f"{frames.dataset.path}: its labels ({format_list(labels, 8)}) are none of the model's classes "
            f"({format_list(classes, 8)})"
        )
    if extra_labels := [label for label in unknown if label != UNKNOWN]:
        logger.warning(
            f"The model has no class {format_list(extra_labels, 8)}. Such objects do not count for recall, and an "
            "accepted detection on one is false."
        )
    return len(unknown)


def answer_frames(
    recognizer: Recognizer, frames: LabelledFrames, search: Search
) -> tuple[list[ScoredFrame], Counter[str]]:
    """Run a model on the frames. Return its answers for each, and the number of frames with each status.

    As in `run`, a bad first frame is an error. The objects of a later bad frame count as not found.
    """
    scored, statuses = [], Counter[str]()
    for index, objects in enumerate(progress(frames.objects, "Scoring frames", total=len(frames.objects))):
        try:
            frame = frames.read(index)
            status, detections, evidence = recognizer.search_with_evidence(frame, search)
        except InputError as error:
            if not index:
                raise
            logger.warning(f"The objects of a bad frame count as not found: {error}")
            statuses["bad frame"] += 1
            scored.append(ScoredFrame(objects, []))
            continue
        if not index:
            warn_about_first_frame(frame, recognizer, search, is_empty=status != "no depth" and not detections)
        statuses[status] += 1
        answers = _build_answers(detections, evidence, recognizer.info.thresholds) if evidence else []
        scored.append(ScoredFrame(frames.objects_within(index, frame), answers))
    return scored, statuses


def _build_answers(detections: list[Detection], evidence: Evidence, thresholds: Thresholds) -> list[Answer]:
    answers = []
    for x, passes in zip(detections, passes_all_except(evidence, thresholds, FAMILIARITY), strict=True):
        # The recogniser rejects a crop without depth, or with outputs that are not finite, whatever the thresholds.
        is_usable = x.reason != NO_DEPTH and math.isfinite(x.confidence + x.score)
        acceptable = not x.rejected or (is_usable and bool(passes))
        answers.append(Answer(x.box, x.candidate, x.reason, x.score, acceptable, x.certified))
    return answers
