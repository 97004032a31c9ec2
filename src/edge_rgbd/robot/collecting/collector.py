"""Save varied crops of each track to a dataset's directory, and keep its table and its page up to date."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from edge_rgbd.data import tracks
from edge_rgbd.data.saving import DiskQuota, SeenCrops, claim_camera, save_crop
from edge_rgbd.errors import InputError
from edge_rgbd.files import lock_directory, write_atomically
from edge_rgbd.finding.region import Region
from edge_rgbd.listing import list_entries
from edge_rgbd.robot.collecting.history import History, TrackRecord
from edge_rgbd.robot.collecting.page import write_table_and_page
from edge_rgbd.robot.collecting.similarity import group_similar_tracks
from edge_rgbd.robot.loop import Result, Sink
from edge_rgbd.robot.tracking import MAX_MISSED_FRAMES
from edge_rgbd.vision.camera import find_camera_file
from edge_rgbd.vision.crops import RawCrop
from edge_rgbd.vision.frame import SYNTHETIC_MARK, Frame

# A track that is seen in fewer frames is usually a fragment of another object, and is not saved.
MIN_FRAMES = 3
# Each saved crop raises the difference that the next one needs by this many grey levels, so that a long video still
# has room for its last views.
_MAX_CROPS, _THRESHOLD_STEP = 100, 0.2


@dataclass
class _ActiveTrack:
    """What is known about a track that is still in view. `number` is None until its first crops are saved."""

    number: int | None = None
    frame_count: int = 0
    last_frame: int = 0
    crop_count: int = 0
    pending_crops: list[RawCrop] = field(default_factory=list)
    seen: SeenCrops = field(default_factory=lambda: SeenCrops(_THRESHOLD_STEP))
    votes: Counter[str] = field(default_factory=Counter)
    features: np.ndarray | None = None


@dataclass(frozen=True)
class Collected:
    """What is in a directory after collecting.

    Attributes:
        page: The path of the page on which to label the tracks.
        table: The path of the CSV file that holds the labels.
        new_tracks: How many tracks were added.
        new_crops: How many crops those have.
        tracks: How many tracks the directory has now.
        unlabelled: How many of those have no label.
    """

    page: str
    table: str
    new_tracks: int
    new_crops: int
    tracks: int
    unlabelled: int
    kind: Literal["collect"] = "collect"


class Collector(Sink):
    """An output that adds tracks to a directory, which it locks until it is closed. It never changes a label.

    It stops saving crops when the directory would exceed `max_mb` megabytes. None means no limit.

    Attributes:
        track_count: How many tracks it has saved.
        crop_count: How many crops it has saved.
        collected: What the directory holds, once this is closed.

    Raises:
        InputError: If the directory holds other data, its table cannot be read, or another process has locked it.
    """

    def __init__(self, root: Path, classes: Sequence[str] = (), max_mb: float | None = None) -> None:
        _check_directory(root)
        self._root, self._quota = root, None if max_mb is None else DiskQuota(root, max_mb)
        self._active_tracks, self._frame_count = dict[int, _ActiveTrack](), 0
        self._proposals, self._features = dict[int, str](), dict[int, np.ndarray]()
        self.track_count = self.crop_count = 0
        self.collected: Collected | None = None
        with ExitStack() as lock:
            lock.enter_context(lock_directory(root))
            self._history = History.read_file(root)
            self._history.classes = list(classes) or self._history.classes
            # A deleted track's number is never reused, because an earlier download may still have a label for it.
            numbers = [track.number for track in tracks.read_track_table(root).tracks]
            self._first_number = max([0, *numbers, *self._history.tracks]) + 1
            self._lock = lock.pop_all()

    def result(self, result: Result) -> None:
        """Save the detections of one of `run`'s frames. Their accepted labels become proposals."""
        if result.frame and not (self._quota and self._quota.is_exhausted):
            detections = [x for x in result.detections if x.track_id not in result.ambiguous_ids]
            self.add_frame(
                result.frame, detections, [x.track_id or 0 for x in detections], [x.label for x in detections]
            )

    def add_frame(
        self,
        frame: Frame,
        regions: Sequence[Region],
        ids: Sequence[int],
        labels: Sequence[str | None] | None = None,
        features: np.ndarray | None = None,
    ) -> None:
        """Add one frame's objects with their tracks' ids, and with any labels and features [N, D] from a model."""
        self._frame_count += 1
        for row, (region, track_id) in enumerate(zip(regions, ids, strict=True)):
            track = self._active_tracks.setdefault(track_id, _ActiveTrack())
            track.frame_count, track.last_frame = track.frame_count + 1, self._frame_count
            if labels and (label := labels[row]):
                track.votes[label] += 1
            if features is not None:
                track.features = features[row].copy() if track.features is None else track.features + features[row]
            if track.crop_count < _MAX_CROPS and track.seen.add((crop := region.crop(frame)).rgb):
                track.pending_crops.append(crop)
            if track.frame_count >= MIN_FRAMES:
                self._save_pending_crops(track, frame)
        for track_id, track in list(self._active_tracks.items()):
            if self._frame_count - track.last_frame > MAX_MISSED_FRAMES:
                self._end_track(track_id)

    def _save_pending_crops(self, track: _ActiveTrack, frame: Frame) -> None:
        for crop in track.pending_crops:
            if not self.crop_count:
                claim_camera(self._root, frame)
                write_atomically(self._root / tracks.TRACKS_DIRECTORY / tracks.MARKER_FILE, b"")
            number = track.number or self._first_number + self.track_count
            if save_crop(tracks.get_track_directory(self._root, number), track.crop_count, crop, self._quota):
                self.track_count += track.number is None
                track.number, track.crop_count, self.crop_count = number, track.crop_count + 1, self.crop_count + 1
        track.pending_crops.clear()

    def _end_track(self, track_id: int) -> None:
        track = self._active_tracks.pop(track_id)
        if track.number is not None:
            # A label is proposed if most of the accepted frames have it, and at least a fifth of all frames.
            for label, count in track.votes.most_common(1):
                if 2 * count > track.votes.total() and 5 * count >= track.frame_count:
                    self._proposals[track.number] = label
            if track.features is not None:
                self._features[track.number] = track.features / track.frame_count

    def close(self) -> None:
        """Add the new tracks to the table as it is now, since the user may have edited it, and write the page."""
        with self._lock:
            for track_id in list(self._active_tracks):
                self._end_track(track_id)
            groups, now_ms = group_similar_tracks(self._features, self._proposals), time.time_ns() // 10**6
            for number in range(self._first_number, self._first_number + self.track_count):
                record = TrackRecord(now_ms, self._proposals.get(number, ""), str(groups.get(number, "")))
                self._history.tracks[number] = record
            if self.track_count:
                # The proposals must survive even if the user has made the table unreadable in the meantime.
                self._history.write_file(self._root)
            table = tracks.read_track_table(self._root)
            if table.tracks:
                self._history.merge_table(table, now_ms)
                self._history.write_file(self._root)
                write_table_and_page(self._root, table, self._history)
            self.collected = Collected(
                page=str(self._root / tracks.PAGE_FILE),
                table=str(table.path),
                new_tracks=self.track_count,
                new_crops=self.crop_count,
                tracks=len(table.tracks),
                unlabelled=sum(not track.label for track in table.tracks),
            )


def _check_directory(root: Path) -> None:
    """Refuse a directory with other data, because a directory that has tracks is read as nothing else."""
    if root.is_dir() and not tracks.is_collected(root):
        own_paths = {root / tracks.TRACKS_DIRECTORY, root / SYNTHETIC_MARK, find_camera_file(root)}
        if name := next((x.name for x in list_entries(root) if x not in own_paths), None):
            raise InputError(f"{root} holds {name}, which `collect` did not write; choose a new directory")
