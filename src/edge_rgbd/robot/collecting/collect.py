"""Track the objects in a video, and save varied crops of each track for the user to name."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from edge_rgbd.console import status_line
from edge_rgbd.data.tracks import is_collected
from edge_rgbd.errors import InputError
from edge_rgbd.finding.search import Search, describe_out_of_range
from edge_rgbd.robot.collecting.collector import MIN_FRAMES, Collected, Collector
from edge_rgbd.robot.tracking import Tracker
from edge_rgbd.runtime.recognizer import Recognizer
from edge_rgbd.sources.events import BadFrame, Stall
from edge_rgbd.sources.feed import Source
from edge_rgbd.vision.frame import Frame

logger = logging.getLogger(__name__)


def collect(
    source: Source | None,
    out: str | Path,
    *,
    recognizer: Recognizer | None = None,
    search: Search | None = None,
    frames: int | None = None,
    should_stop: Callable[[], bool] = lambda: False,
) -> Collected:
    """Add the tracks of a video to a directory, and write `tracks.csv` and `index.html` there. No label changes.

    Args:
        source: The camera or the recording. With None, only the page is written again, from the table.
        out: A new directory, or one that `collect` wrote before.
        recognizer: A model that proposes labels, and tells which tracks look alike.
        search: How and where to look for objects. The default is `Search()`.
        frames: Stop after this many frames. None means no limit.
        should_stop: Called after each frame and each stall. Collecting ends when it returns true.

    Returns:
        The paths of the page and the table, and the numbers of tracks and crops.

    Raises:
        InputError: If no object was tracked, or if `out` holds other data, is locked, or is from another camera.
    """
    if source is None and not is_collected(Path(out)):
        raise InputError(f"{out} has no tracks yet; give --source")
    search, tracker, states = search or Search(), Tracker(), Counter[str]()
    with closing(Collector(Path(out), recognizer.classes if recognizer else ())) as collector, status_line() as show:
        for item in source or ():
            if isinstance(item, Frame):
                states[state := _add_frame(collector, tracker, item, recognizer, search)] += 1
            elif isinstance(item, BadFrame):
                tracker.update([])
                states[state := "bad data"] += 1
                logger.warning(f"Skipped a bad frame: {item.reason}")
            elif isinstance(item, Stall):
                tracker.reset()
                state = f"no camera: {item.reason}"
            saved = f"{collector.track_count} tracks, {collector.crop_count} crops"
            show(f"{states.total()} frames, {saved}. Last frame: {state}")
            if states.total() == frames or should_stop():
                break
    if source and not collector.track_count:
        seen = ", ".join(f"{state} in {count}" for state, count in states.items()) or "there were no frames"
        raise InputError(f"no object was seen in {MIN_FRAMES} frames ({seen})")
    assert collector.collected
    return collector.collected


def _add_frame(
    collector: Collector, tracker: Tracker, frame: Frame, recognizer: Recognizer | None, search: Search
) -> str:
    """Track and save a frame's objects, and return a few words on what the frame showed."""
    proposal = search.propose_regions(frame)
    status = proposal.status
    if recognizer:
        detections, evidence = recognizer.classify_proposal(frame, proposal)
        ids, features = tracker.assign_ids(detections, frame), evidence.outputs.get("features") if evidence else None
        collector.add_frame(frame, detections, ids, [found.label for found in detections], features)
    else:
        collector.add_frame(frame, proposal.regions, ids := tracker.assign_ids(proposal.regions, frame))
    if not ids and status != "no depth" and (cause := describe_out_of_range(frame.depth_mm, search)):
        return cause
    return status if status != "ok" else "objects" if ids else "no object"
