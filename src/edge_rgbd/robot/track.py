"""The state of one track, and the rules that decide whether a region shows the same object."""

from collections import Counter, deque
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from edge_rgbd.finding.appearance import Appearance
from edge_rgbd.finding.oriented_box import OrientedBox
from edge_rgbd.finding.region import Region
from edge_rgbd.robot.track_box import TrackBox

# A track's label is the one that two thirds of its accepted recent frames have, if a quarter of its frames have it.
_RECENT_FRAME_COUNT, _MIN_AGREEMENT, _MIN_SUPPORT = 10, 2 / 3, 0.25
# After this many missed frames, the object may have been replaced unseen, so weaker evidence ends its track.
_MIN_GAP_FRAMES = 3
# A weak conflict is tolerated in this many frames in a row, as a flicker of the label or of the segmentation.
_MAX_CONFLICT_FRAMES = 3
# Two lengths differ if the larger exceeds the smaller times a ratio, plus a margin in metres. The rows are length,
# width and height. Height is the least dependent on the viewpoint.
_SIZE_TOLERANCES = (1.5, 0.02), (1.5, 0.03), (1.2, 0.012)
# The largest `Appearance.measure_distance` of one object between frames. It is doubled if either view is partial.
_MAX_COLOR_DISTANCE = 0.5


class Conflict(IntEnum):
    """How strongly a region contradicts a track. A strong conflict means that it shows another object."""

    NONE, WEAK, STRONG = range(3)


@dataclass(eq=False)
class Track:
    """One object. Its measured position, and its velocity per frame, are in the level frame of the latest image."""

    track_id: int
    position_m: np.ndarray
    extent_m: np.ndarray
    velocity: np.ndarray = field(default_factory=lambda: np.zeros(3))
    pixel_count: int = 1
    hit_count: int = 0
    missed_count: int = 0
    conflict_count: int = 0
    box: TrackBox = field(default_factory=TrackBox)
    appearance: Appearance | None = None
    was_partial: bool = False
    labels: deque[str | None] = field(default_factory=lambda: deque(maxlen=_RECENT_FRAME_COUNT))
    label: str | None = None
    is_label_confirmed: bool = True

    @property
    def has_gap(self) -> bool:
        """Whether the object went undetected for long enough before the current frame to have been replaced."""
        return self.missed_count > _MIN_GAP_FRAMES

    def add_region(self, region: Region, label: str | None, conflict: Conflict, level_axes: np.ndarray) -> OrientedBox:
        """Update the label, the appearance and the box with a matched region, and return the accumulated box."""
        self.conflict_count = self.conflict_count + 1 if conflict else 0
        if self.conflict_count > _MAX_CONFLICT_FRAMES or self._is_tipped(region):
            self.box.discard_samples()
            self.conflict_count %= _MAX_CONFLICT_FRAMES + 1
        if not self.conflict_count:
            self.appearance, self.was_partial = region.appearance, _is_partial(region)
        self._add_label(label)
        box = region.oriented_box
        assert box
        return self.box.update(box, level_axes, is_partial=_is_partial(region), is_outlier=self.conflict_count > 0)

    def _add_label(self, label: str | None) -> None:
        """Add one frame's label, which is None for a rejection, and update the label that recent frames agree on."""
        if self.has_gap or self.conflict_count > 1:
            self.is_label_confirmed = False
        # A conflicting label must not outvote the track's own, or the new object would take the track over.
        self.labels.append(None if self.conflict_count and self.label not in (None, label) else label)
        votes = Counter(filter(None, self.labels))
        best, count = max(votes.items(), key=lambda vote: vote[1], default=(None, 0))
        self.label = best if count >= max(_MIN_AGREEMENT * votes.total(), _MIN_SUPPORT * len(self.labels)) else None
        self.is_label_confirmed |= label is not None and label == self.label

    def find_conflict(self, region: Region, label: str | None) -> Conflict:
        """Compare a region and its accepted label with this track's colours, size and label."""
        if self.appearance and region.appearance:
            limit = _MAX_COLOR_DISTANCE * (2 if self.was_partial or _is_partial(region) else 1)
            if self.appearance.measure_distance(region.appearance) > limit:
                return Conflict.STRONG
        length_differs, width_differs, height_differs = self._compare_size(region)
        size_differs = (length_differs or width_differs or height_differs) and not self._is_tipped(region)
        has_other_label = None not in (self.label, label) and label != self.label and not region.truncated
        is_persistent = self.conflict_count >= _MAX_CONFLICT_FRAMES
        if not (size_differs or has_other_label):
            # An object that was accepted before a gap, and is rejected in every whole view after it, is another one.
            is_unconfirmed = self.label and not label and (self.has_gap or not self.is_label_confirmed)
            if not is_unconfirmed or _is_partial(region):
                return Conflict.NONE
            is_strong = is_persistent
        elif label and label == self.label:
            # With the same label, colours and height, another footprint means that the earlier views were misleading.
            is_strong = self.has_gap or (is_persistent and height_differs)
        else:
            is_strong = self.has_gap or is_persistent or (size_differs and (height_differs or has_other_label))
        return Conflict.STRONG if is_strong else Conflict.WEAK

    def _compare_size(self, region: Region) -> list[bool]:
        """Return whether a region's length, width and height each contradict the track's."""
        assert region.extent_m
        *footprint_m, height_m = self.box.extent_m.tolist()
        may_grow = not self.box.is_upper_bound_known
        may_shrink = _is_partial(region) or not self.box.is_lower_bound_known
        sides_m = zip((max(footprint_m), min(footprint_m), height_m), region.extent_m, _SIZE_TOLERANCES, strict=True)
        return [
            _lengths_differ(known_m, measured_m, *tolerance) and not (may_grow if measured_m > known_m else may_shrink)
            for known_m, measured_m, tolerance in sides_m
        ]

    def _is_tipped(self, region: Region) -> bool:
        """Return whether a region has this track's three sides, with another one of them as its height."""
        assert region.extent_m
        known_m, tolerance = self.box.extent_m.tolist(), _SIZE_TOLERANCES[2]
        if _is_partial(region) or not _lengths_differ(known_m[2], region.extent_m[2], *tolerance):
            return False
        return not any(
            _lengths_differ(a, b, *tolerance) for a, b in zip(sorted(known_m), sorted(region.extent_m), strict=True)
        )


def _lengths_differ(first_m: float, second_m: float, ratio: float, margin_m: float) -> bool:
    return max(first_m, second_m) > min(first_m, second_m) * ratio + margin_m


def _is_partial(region: Region) -> bool:
    """Return whether part of a region's object may be outside the image, or hidden by something nearer."""
    return region.truncated or bool(region.appearance and region.appearance.is_occluded)
