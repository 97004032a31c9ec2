"""Record training crops of one object from a camera. The crops of one such recording are called a take."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from edge_rgbd.console import status_line
from edge_rgbd.data.takes import Take
from edge_rgbd.errors import InputError
from edge_rgbd.finding.search import Search, describe_out_of_range
from edge_rgbd.sources.events import BadFrame, Stall
from edge_rgbd.sources.feed import Source
from edge_rgbd.vision.frame import Frame

# Training, calibration and testing each need a take of their own.
_RECOMMENDED_TAKES = 3


@dataclass(frozen=True)
class Recorded:
    """A summary of one recorded take.

    Attributes:
        folder: The folder that holds the take's crops.
        contact_sheet: The path of an image with thumbnails of the crops.
        crops: How many crops were saved.
        skipped: How many frames gave no crop, for each reason.
        takes_missing: How many more takes of this class are needed to have the recommended three.
    """

    folder: str
    contact_sheet: str
    crops: int
    skipped: dict[str, int]
    takes_missing: int
    kind: Literal["record"] = "record"


def record(
    source: Source,
    label: str,
    out: str | Path,
    *,
    search: Search | None = None,
    count: int = 100,
    should_stop: Callable[[], bool] = lambda: False,
) -> Recorded:
    """Add one take to a dataset.

    Only frames that show exactly one object are used, so that no other object can get the label. Crops that are
    near-duplicates of earlier ones are skipped.

    Args:
        source: The camera or the recording.
        label: The object's class.
        out: The dataset's folder.
        search: How and where to look for the object. The default is `Search()`.
        count: Stop after saving this many crops.
        should_stop: Called after each frame and each stall. Recording ends when it returns true.

    Raises:
        InputError: If no crop was saved, the label cannot name a folder, or the dataset has a manifest or was recorded
            with another camera.
    """
    take, skipped, search = Take(Path(out), label), Counter[str](), search or Search()
    try:
        with status_line() as show:
            for frame in source:
                if isinstance(frame, Stall) and not isinstance(frame, BadFrame):
                    state = f"no camera: {frame.reason}"
                elif (state := _add_crop(take, frame, search)) != "saved":
                    skipped[state] += 1
                show(f"{take.label}: {take.count} of {count} crops. Turn and move the object. Last frame: {state}")
                if take.count >= count or should_stop():
                    break
    finally:
        sheet = take.finish()
    if take.directory is None:
        seen = ", ".join(f"{state} in {frames}" for state, frames in skipped.items()) or "there were no frames"
        raise InputError(
            f"no frame showed exactly one object ({seen}); remove other objects, or limit the search with --roi"
        )
    takes = len({path.parent for path in take.directory.parent.glob("*/*_depth.png")})
    return Recorded(str(take.directory), str(sheet), take.count, dict(skipped), max(_RECOMMENDED_TAKES - takes, 0))


def _add_crop(take: Take, frame: Frame | BadFrame, search: Search) -> str:
    """Add the frame's only object to the take. Return `saved`, or the reason why the frame was skipped."""
    if isinstance(frame, BadFrame):
        return "bad data"
    proposal = search.propose_regions(frame)
    status, regions = proposal.status, proposal.regions
    if len(regions) > 1:
        return "several objects"
    if regions:
        return "saved" if take.add(frame, regions[0]) else "a near-duplicate"
    if status != "no depth" and (cause := describe_out_of_range(frame.depth_mm, search)):
        return cause
    return "no object" if status == "ok" else status
