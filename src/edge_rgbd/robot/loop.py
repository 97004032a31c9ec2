"""The frame loop: read a source, recognise the objects in each frame, and hand the results to the outputs."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from edge_rgbd.console import format_list
from edge_rgbd.errors import InputError, one_line
from edge_rgbd.finding.search import Search, describe_out_of_range
from edge_rgbd.robot.certificates import check_certificates, reject_uncertified
from edge_rgbd.robot.tracking import Tracker
from edge_rgbd.runtime.recognizer import Detection, Recognizer
from edge_rgbd.sources.events import BadFirstFrameError, BadFrame, Stall
from edge_rgbd.sources.feed import Source
from edge_rgbd.vision.frame import Frame

logger = logging.getLogger(__name__)

Status = Literal["ok", "no depth", "no surface", "bad frame"]


@dataclass(frozen=True, kw_only=True)
class Result:
    """The result of processing one frame.

    Attributes:
        status: `ok` if the frame was searched. With any other status there are no detections.
        reason: Why the status is not `ok`.
        frame: The frame, unless it could not be read.
        stamp_ns: The frame's time, in nanoseconds on the source's clock.
        detections: The objects to report, nearest first.
        rejections: The rejected objects, including those that `only` keeps out of `detections`.
        ambiguous_ids: The tracks whose detection in this frame may show another object, so that its crop is not saved.
        latency_ms: The time spent finding, classifying and tracking the objects, in milliseconds.
        dropped: How many frames the source has dropped so far.
    """

    status: Status
    reason: str | None = None
    frame: Frame | None = None
    stamp_ns: int
    detections: list[Detection] = field(default_factory=list)
    rejections: list[Detection] = field(default_factory=list)
    ambiguous_ids: frozenset[int] = frozenset()
    latency_ms: float = 0.0
    dropped: int

    @property
    def camera_frame_id(self) -> str:
        """The name of the camera's optical coordinate frame, which is a usual one if the source names none."""
        return (self.frame and self.frame.frame_id) or "camera_color_optical_frame"

    @property
    def frame_id(self) -> str:
        """The name of the coordinate frame that the detections' positions are in."""
        return self.frame.target.name if self.frame and self.frame.target else self.camera_frame_id


class Sink:
    """The base class of the frame loop's outputs, such as the terminal, a video or a ROS topic."""

    def result(self, result: Result) -> None:
        """Handle the result of one frame. Every subclass must implement this."""
        raise NotImplementedError

    def stall(self, stall: Stall) -> None:
        """Handle a period in which the camera delivers no frames, so that the last result is out of date."""

    def close(self) -> None:
        """Finish writing, and release any resources."""


class Outputs(Sink):
    """A group of outputs. If one fails, it is reported once and disabled, and the others continue.

    Attributes:
        working: The outputs that have not failed, by the name that messages use.
        failed: The names of the outputs that have failed.
    """

    def __init__(self) -> None:
        self.working: dict[str, Sink] = {}
        self.failed: list[str] = []

    def result(self, result: Result) -> None:
        """Hand a result to each output."""
        for name, sink in list(self.working.items()):
            self._call_or_disable(name, sink.result, result)

    def stall(self, stall: Stall) -> None:
        """Tell each output that the camera has stalled."""
        for name, sink in list(self.working.items()):
            self._call_or_disable(name, sink.stall, stall)

    def close(self) -> None:
        """Finish each output."""
        for name in list(self.working):
            self._call_or_disable(name, self.working.pop(name).close)

    def _call_or_disable(self, name: str, call: Callable[..., None], *arguments: object) -> None:
        """Call a method of the named output. If it raises, log a warning, and close and remove that output."""
        try:
            call(*arguments)
        # A closed pipe means that the program that reads the results has finished, so the loop must stop.
        except BrokenPipeError:
            raise
        # The libraries behind the outputs share no base class for their errors.
        except Exception as error:
            if name not in self.failed:
                self.failed.append(name)
                logger.warning(f"{name} has failed, and gets no more results: {one_line(error)}")
            if sink := self.working.pop(name, None):
                self._call_or_disable(name, sink.close)


def run(
    recognizer: Recognizer,
    source: Source,
    sink: Sink,
    *,
    search: Search | None = None,
    require: Collection[str] = (),
    only: Collection[str] = (),
    frames: int | None = None,
    should_stop: Callable[[], bool] = lambda: False,
) -> Counter[Status]:
    """Recognise and track the objects in each frame of a source, and pass each result to an output.

    Args:
        recognizer: The model that finds and classifies the objects.
        source: The camera or the recording. The loop ends when a recording does.
        sink: The output. The caller closes it.
        search: How and where to look for objects. The default is `Search()`.
        require: The certificates without which a detection is rejected: `certified`, `patch-certified` or both.
        only: The labels to report. By default, every detection is reported, including the rejected ones.
        frames: Stop after this many frames, including bad ones. None means no limit.
        should_stop: Called after each frame and each stall. The loop ends when it returns true.

    Returns:
        The number of frames that had each status.

    Raises:
        InputError: If the first frame is unreadable or implausible. Any later such frame is reported and skipped.
            Also if the model cannot give a required certificate, or lacks a class in `only`.
    """
    check_certificates(require, recognizer.info)
    check_labels(only, recognizer.classes)
    search, tracker, counts, last_status = search or Search(), Tracker(), Counter[Status](), "ok"
    for item in _iterate_source(source):
        if isinstance(item, Stall) and not isinstance(item, BadFrame):
            tracker.reset()
            sink.stall(item)
        else:
            result = _process_frame(recognizer, tracker, item, search, require, source.dropped)
            sink.result(
                replace(result, detections=[x for x in result.detections if x.label in only]) if only else result
            )
            if not counts:
                _check_first_frame(result, recognizer, search)
            # Log every bad frame of a recording. For a live camera, which could send thirty a second, log only changes
            # of status.
            if result.status != last_status or (result.status == "bad frame" and not source.live):
                logger.warning(f"At {result.stamp_ns / 1e9:.2f} s: {describe(result)}.")
            counts[result.status] += 1
            last_status = result.status
        if counts.total() == frames or should_stop():
            break
    return counts


def check_labels(labels: Collection[str], classes: list[str]) -> None:
    """Raise `InputError` if a label is none of a model's classes."""
    if unknown := [label for label in labels if label not in classes]:
        raise InputError(f"--only {unknown[0]}: the model has no such class; it has {format_list(classes, 20)}")


def describe(result: Result) -> str:
    """Return a result's status, with the reason if it is not `ok`."""
    return f"{result.status} ({result.reason})" if result.reason else result.status


def _iterate_source(source: Source) -> Iterator[Frame | Stall]:
    """Iterate over a source, but yield a bad first frame instead of raising, so that the outputs report it."""
    try:
        yield from source
    except BadFirstFrameError as error:
        yield error.frame


def _process_frame(
    recognizer: Recognizer,
    tracker: Tracker,
    frame: Frame | BadFrame,
    search: Search,
    require: Collection[str],
    dropped: int,
) -> Result:
    if isinstance(frame, BadFrame):
        tracker.update([])
        return Result(status="bad frame", reason=frame.reason, stamp_ns=frame.stamp_ns, dropped=dropped)
    started = time.perf_counter()
    try:
        proposal = search.propose_regions(frame)
        detections, _ = recognizer.classify_proposal(frame, proposal)
    except InputError as error:
        tracker.update([])
        return Result(status="bad frame", reason=str(error), frame=frame, stamp_ns=frame.stamp_ns, dropped=dropped)
    detections = tracker.update([reject_uncertified(x, require) for x in detections], frame)
    return Result(
        status=proposal.status,
        reason=proposal.reason,
        frame=frame,
        stamp_ns=frame.stamp_ns,
        detections=detections,
        rejections=[x for x in detections if x.rejected],
        ambiguous_ids=tracker.ambiguous_ids,
        latency_ms=1000 * (time.perf_counter() - started),
        dropped=dropped,
    )


def _check_first_frame(result: Result, recognizer: Recognizer, search: Search) -> None:
    """Raise `InputError` if the first frame is bad, and warn if it suggests a wrong camera or depth unit."""
    if result.frame is None or result.status == "bad frame":
        raise InputError(result.reason)
    is_empty = result.status != "no depth" and not result.detections
    warn_about_first_frame(result.frame, recognizer, search, is_empty=is_empty)


def warn_about_first_frame(frame: Frame, recognizer: Recognizer, search: Search, *, is_empty: bool) -> None:
    """Warn if a frame suggests a wrong camera or depth unit. `is_empty` means that it has depth but no detections."""
    camera, calibrated_on = frame.camera, recognizer.info.camera
    if not camera.is_same_kind(calibrated_on):
        logger.warning(
            f"This is {camera}, but the model was trained or last calibrated on {calibrated_on}. Its accuracy and "
            "thresholds may not hold: record and calibrate with this camera."
        )
    if is_empty and (cause := describe_out_of_range(frame.depth_mm, search)):
        logger.warning(f"No objects were found in the first frame, which has {cause}.")
