"""Follow objects from frame to frame, while the camera and the objects move.

Tracks are kept in a *level frame*, which moves with the camera but whose z axis points up. Between two images the scene
then only rotates about z and translates. That motion is estimated from the objects, so no odometry is needed.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import lap
import numpy as np

from edge_rgbd.finding.oriented_box import OrientedBox
from edge_rgbd.finding.region import Region
from edge_rgbd.robot.motion import estimate_motion
from edge_rgbd.robot.track import Conflict, Track
from edge_rgbd.runtime.recognizer import Detection
from edge_rgbd.vision.frame import Frame
from edge_rgbd.vision.rotations import make_level_axes, to_matrix

# A track ends when its object has not been detected in more than this many frames in a row.
MAX_MISSED_FRAMES = 15
# All tracks end after an interval between frames of this many times the previous one, clipped to a range in seconds.
_MAX_INTERVAL_RATIO, _MAX_INTERVAL_RANGE_S = 5, (1.5, 10)
# Between two frames, the scene may shift by this much. Only the likeliest pairs of a track and a detection vote on how.
_MAX_SHIFT_M, _MAX_PAIR_COUNT = 0.4, 64
# A detection may lie this far from its track, plus a fraction of its size. A moving object gets the second distance.
_GATE_M, _MOVING_GATE_M, _GATE_SIZE_FRACTION = 0.03, 0.15, 0.35
# What a difference in size, and a different accepted label, add to the cost of a match. About 1 rules it out.
_SIZE_COST, _LABEL_COST, _PROHIBITIVE_COST = 0.3, 0.45, 9
# A change of the upward direction by more than about 45 degrees means that the finder took a wall for a table.
_MIN_UP_COSINE = 0.7


class Tracker:
    """Gives each object a number that stays with it. Call `update` once for every frame, in order."""

    def __init__(self) -> None:
        self._tracks: list[Track] = []
        self._axes: np.ndarray | None = None
        self._shift_m = np.zeros(3)
        self._last_id = 0
        self._previous_frame: Frame | None = None
        self._interval_s = 0.5

    def update(self, detections: Sequence[Detection], frame: Frame | None = None) -> list[Detection]:
        """Return one frame's detections with `track_id` and `track_label` set, and with their tracks' oriented boxes.

        `center_m`, `orientation` and `extent_m` are accumulated over the track. Nothing else changes. An object that is
        not detected in this frame is never returned.

        Args:
            detections: The frame's detections. Give an empty list if there are none, so that the tracks age.
            frame: The frame that they are from. If it is given, all tracks end when its time stamp jumps back or far
                forward, or when its camera or its target frame changes.
        """
        return [
            replace(
                detection,
                track_id=track.track_id,
                track_label=track.label if track.is_label_confirmed else None,
                **(vars(box) if box else {}),
            )
            for detection, (track, box) in zip(detections, self._update_tracks(detections, frame), strict=True)
        ]

    def assign_ids(self, regions: Sequence[Region], frame: Frame | None = None) -> list[int]:
        """Track regions or detections as `update` does, and return ids under which their crops can be saved.

        A region that may show another object than its track gets an id of its own.
        """
        tracks = [track for track, _ in self._update_tracks(regions, frame)]
        return [self._allocate_id() if track.conflict_count else track.track_id for track in tracks]

    @property
    def ambiguous_ids(self) -> frozenset[int]:
        """The ids of the tracks whose latest detection may show another object."""
        return frozenset(track.track_id for track in self._tracks if track.conflict_count)

    def reset(self) -> None:
        """End all tracks, as after a gap in the video. Their numbers are never used again."""
        self._tracks, self._axes, self._shift_m = [], None, np.zeros(3)

    def _reset_if_discontinuous(self, frame: Frame) -> None:
        previous, self._previous_frame = self._previous_frame, frame
        if previous is None:
            return
        max_interval_s = np.clip(_MAX_INTERVAL_RATIO * self._interval_s, *_MAX_INTERVAL_RANGE_S)
        self._interval_s = (frame.stamp_ns - previous.stamp_ns) / 1e9
        old, new = ((x.frame_id, x.camera.name, x.rgb.shape, x.target and x.target.name) for x in (previous, frame))
        # The focal length of a camera with autofocus varies slightly.
        is_same_camera = old == new and math.isclose(frame.camera.fx, previous.camera.fx, rel_tol=0.05)
        if not (is_same_camera and 0 <= self._interval_s <= max_interval_s):
            self.reset()

    def _update_tracks(self, regions: Sequence[Region], frame: Frame | None) -> list[tuple[Track, OrientedBox | None]]:
        """Return each region's track, which may be a new one, and its accumulated box."""
        if frame:
            self._reset_if_discontinuous(frame)
        for track in self._tracks:
            track.position_m, track.missed_count = track.position_m + track.velocity, track.missed_count + 1
        located = [region for region in regions if region.center_m]
        matches = iter(self._match_regions(located) if located else ())
        self._tracks = [track for track in self._tracks if track.missed_count <= MAX_MISSED_FRAMES]
        if not self._tracks:
            self.reset()
        return [next(matches) if x.center_m else (self._create_unlocated_track(x), None) for x in regions]

    def _allocate_id(self) -> int:
        self._last_id += 1
        return self._last_id

    def _create_unlocated_track(self, region: Region) -> Track:
        """Return a track of one frame, for an object that has no depth and so cannot be followed."""
        return Track(self._allocate_id(), np.zeros(3), np.zeros(3), label=_get_label(region))

    def _match_regions(self, regions: list[Region]) -> list[tuple[Track, OrientedBox]]:
        level_axes = self._update_level_axes(regions)
        positions_m = np.array([region.center_m for region in regions]) @ level_axes
        extents_m = np.array([region.extent_m for region in regions])
        pixel_counts = np.array([np.count_nonzero(region.mask) for region in regions])
        indices, conflicts = np.full(len(regions), -1), np.zeros((0, len(regions)))
        if self._tracks:
            penalties = self._compute_penalties(regions, extents_m, pixel_counts)
            self._compensate_camera(positions_m, penalties)
            indices, conflicts = self._assign_tracks(regions, positions_m, extents_m, penalties)
        matches = []
        for column, (index, region) in enumerate(zip(indices, regions, strict=True)):
            position_m, extent_m = positions_m[column], extents_m[column]
            if index < 0:
                self._tracks.append(Track(self._allocate_id(), position_m, extent_m))
            track = self._tracks[index]
            conflict = conflicts[index, column] if index >= 0 else Conflict.NONE
            box = track.add_region(region, _get_label(region), conflict, level_axes)
            # The box of an object that enters or leaves the image shifts although the object does not.
            is_steady = not region.truncated and math.dist(extent_m, track.extent_m) < _GATE_M
            correction = (position_m - track.position_m) / max(track.missed_count, 1) / 3
            track.position_m, track.velocity = position_m, (track.velocity + correction) * is_steady
            track.extent_m, track.pixel_count = (track.extent_m + extent_m) / 2, pixel_counts[column]
            track.hit_count, track.missed_count = track.hit_count + 1, 0
            matches.append((track, box))
        return matches

    def _update_level_axes(self, regions: list[Region]) -> np.ndarray:
        """Return the level frame's axes, rotated as little as possible from those of the previous image."""
        largest = max(regions, key=lambda region: region.mask.size)
        assert largest.orientation
        up = to_matrix(largest.orientation)[:, 2]
        if self._axes is None:
            self._axes = make_level_axes(up)
        elif up @ self._axes[:, 2] > _MIN_UP_COSINE:
            self._axes = make_level_axes(up, self._axes[:, 0])
        return self._axes

    def _stack_attribute(self, name: str) -> np.ndarray:
        """Return one attribute of every track, as [tracks, 1, ...]."""
        return np.array([getattr(track, name) for track in self._tracks])[:, None]

    def _compute_penalties(self, regions: list[Region], extents_m: np.ndarray, pixel_counts: np.ndarray) -> np.ndarray:
        """Return how unlike each track is to each region, in size and label, as [tracks, regions]."""
        known_m, known_counts = self._stack_attribute("extent_m"), self._stack_attribute("pixel_count")
        # The sides are sorted, so that an object that has been tipped over keeps its track.
        known_m, extents_m = np.sort(known_m), np.sort(extents_m)
        differences = (np.abs(known_m - extents_m) / (np.maximum(known_m, extents_m) + _GATE_M)).sum(2)
        differences += np.abs(known_counts - pixel_counts) / np.maximum(known_counts, pixel_counts)
        labels = [_get_label(region) for region in regions]
        differs = np.array([[None not in (x.label, y) and x.label != y for y in labels] for x in self._tracks])
        return _SIZE_COST * differences * np.where([x.truncated for x in regions], 0.5, 1) + _LABEL_COST * differs

    def _compensate_camera(self, positions_m: np.ndarray, penalties: np.ndarray) -> None:
        """Estimate how the scene has moved against the camera since the previous frame, and move the tracks with it."""
        known_m, missed_counts = self._stack_attribute("position_m"), self._stack_attribute("missed_count")
        # A pair weighs more if its track was seen recently, if it looks alike, and if it continues the last motion.
        weights = np.where(self._stack_attribute("hit_count") > 1, 0.6, 0.3) ** missed_counts + 0.15
        residuals_m = np.linalg.norm(positions_m - known_m - self._shift_m, axis=2)
        weights = weights * np.maximum(1 - 2 * penalties, 0.05) * np.maximum(1 - residuals_m / _MAX_SHIFT_M, 0)
        rows, columns = np.unravel_index(np.argsort(-weights, axis=None)[:_MAX_PAIR_COUNT], weights.shape)
        motion = estimate_motion(known_m[rows, 0], positions_m[columns], weights[rows, columns])
        # If the camera stood still and only one of several objects supports a motion, then that object has moved.
        was_still = np.linalg.norm(self._shift_m) < _GATE_M
        if not motion or (motion.pair_count == 1 and was_still and np.count_nonzero(missed_counts == 1) != 1):
            return
        self._shift_m = motion.shift_m
        for track in self._tracks:
            track.position_m = motion.transform_point(track.position_m)
            # An object and its moving occluder shift together, which must not move the accumulated box.
            if motion.pair_count > 2:
                track.box.center_m = motion.transform_point(track.box.center_m)
                track.box.direction = motion.rotate_vector(track.box.direction)

    def _assign_tracks(
        self, regions: list[Region], positions_m: np.ndarray, extents_m: np.ndarray, penalties: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the index of each region's track, or -1 if it has none, and the conflicts as [tracks, regions]."""
        missed_counts, lengths_m = self._stack_attribute("missed_count"), self._stack_attribute("extent_m")[..., 0]
        distances_m = np.linalg.norm(positions_m - self._stack_attribute("position_m"), axis=2)
        gates_m = _GATE_M * (1 + missed_counts / 8) + _GATE_SIZE_FRACTION * np.maximum(lengths_m, extents_m[:, 0])
        # Established tracks come first, so that a fragment that was detected once does not take an object over.
        costs = 0.6 * distances_m / gates_m + penalties / 2 + 0.2 / self._stack_attribute("hit_count")
        costs[distances_m >= gates_m] = _PROHIBITIVE_COST
        # What is left unmatched may have moved by itself, or the camera's motion may have been misjudged.
        moving_costs = np.where(missed_counts <= 2, distances_m / _MOVING_GATE_M + 2 * penalties, _PROHIBITIVE_COST)
        conflicts = np.full(costs.shape, Conflict.STRONG)
        for row, column in np.argwhere((costs < 1.1) | (moving_costs < 1)).tolist():
            conflicts[row, column] = self._tracks[row].find_conflict(regions[column], _get_label(regions[column]))
        costs[conflicts == Conflict.STRONG] = moving_costs[conflicts != Conflict.NONE] = _PROHIBITIVE_COST
        indices = lap.lapjv(costs, extend_cost=True, cost_limit=1.1)[2]
        moving_costs[indices[indices >= 0]] = moving_costs[:, indices >= 0] = _PROHIBITIVE_COST
        if moving_costs.min() < 1:
            indices = np.maximum(indices, lap.lapjv(moving_costs, extend_cost=True, cost_limit=1)[2])
        return indices, conflicts


def _get_label(region: Region) -> str | None:
    return region.label if isinstance(region, Detection) else None
