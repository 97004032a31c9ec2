"""Accumulate one object's oriented box over the frames of its track."""

import math

import numpy as np

from edge_rgbd.finding.oriented_box import OrientedBox
from edge_rgbd.vision.rotations import make_z_rotation, to_matrix

# Each side is this quantile of its recent measurements. It is above the median, because most views understate a side.
_MAX_SAMPLE_COUNT, _EXTENT_QUANTILE = 120, 0.7
# This many measurements in a row are trusted over the earlier ones, and as many whole views establish the extent.
_CONFIRMATION_COUNT = 3
# Two heights agree within this tolerance. Two whole boxes agree within it plus a fraction of each side.
_TOLERANCE_M, _TOLERANCE_FRACTION = 0.015, 0.15
# A footprint with a smaller ratio of its sides may be round or square, so its measured heading is not reliable.
_MIN_ASPECT_RATIO = 1.25
# Below this ratio, a bad view can still make the other side seem longer, so the heading never jumps.
_CLEAR_ASPECT_RATIO = 1.5
# The most that an unreliable heading changes in one frame, apart from the camera's own rotation.
_MAX_HEADING_STEP_RAD = math.radians(7)
# A measured heading that differs from the track's by more than this needs to be reliable.
_MAX_HEADING_ERROR_RAD = math.radians(20)
_SWAPPED_SIDES = [1, 0, 2]


class TrackBox:
    """A track's box, in the tracker's level frame.

    Attributes:
        center_m: The centre [3].
        direction: The x axis [3], which is zero before the first update.
        extent_m: The size [3] along the box's own axes.
        is_upper_bound_known: Whether enough whole views agree on `extent_m` to show that the object is no larger.
    """

    def __init__(self) -> None:
        self.center_m, self.direction = np.zeros(3), np.zeros(3)
        self.discard_samples()

    def discard_samples(self) -> None:
        """Forget the extent, as when the object has been tipped over."""
        self.extent_m, self.is_upper_bound_known = np.zeros(3), False
        self._samples, self._recent, self._is_partial = np.zeros((0, 3)), np.zeros((0, 3)), np.zeros(0, bool)

    @property
    def is_lower_bound_known(self) -> bool:
        """Whether there are enough measurements to be sure that the object is at least about as large as `extent_m`."""
        return len(self._samples) >= _CONFIRMATION_COUNT

    def update(self, box: OrientedBox, level_axes: np.ndarray, *, is_partial: bool, is_outlier: bool) -> OrientedBox:
        """Add one frame's box, and return the accumulated box in the same coordinate frame.

        Args:
            box: The measured box.
            level_axes: The level frame's axes in that coordinate frame, as the columns of a matrix.
            is_partial: Whether the object is truncated or occluded.
            is_outlier: Whether the measurement contradicts the track, so that it must not change the extent.
        """
        axes, measured_m = to_matrix(box.orientation), np.array(box.extent_m)
        is_reliable = not (is_outlier or (is_partial and self.is_upper_bound_known))
        # Even a partial view shows which side is the longer one, if it is too long to be the other.
        has_heading = is_reliable or (not is_outlier and measured_m[0] > _MIN_ASPECT_RATIO * self.extent_m[1])
        axes, measured_m = self._align_heading(axes, measured_m, level_axes @ self.direction, has_heading)
        if is_reliable:
            self._add_sample(measured_m, is_partial)
        # The x axis moves to the other side only once that proves clearly longer, as when an object enters the image.
        was_partial = self._is_partial[-2:].any()
        min_ratio = _MIN_ASPECT_RATIO if was_partial else _CLEAR_ASPECT_RATIO
        if (was_partial or self.is_lower_bound_known) and self.extent_m[1] > min_ratio * self.extent_m[0]:
            axes, measured_m = axes @ make_z_rotation(math.pi / 2), measured_m[_SWAPPED_SIDES]
            self.extent_m, self._samples, self._recent = (
                x[..., _SWAPPED_SIDES] for x in (self.extent_m, self._samples, self._recent)
            )
        # The previous centre is kept as far as one box still contains the other. Both have the same underside.
        slack_m = (self.extent_m - measured_m) / 2
        offset_m = ((level_axes @ self.center_m - box.center_m) @ axes).clip(-abs(slack_m), abs(slack_m))
        offset_m = np.append(offset_m[:2] * (0.5 if is_reliable else 1), slack_m[2])
        center_m = box.center_m + axes @ offset_m
        self.center_m, self.direction = center_m @ level_axes, axes[:, 0] @ level_axes
        return OrientedBox.from_axes(center_m, axes, self.extent_m)

    def _align_heading(
        self, axes: np.ndarray, measured_m: np.ndarray, direction: np.ndarray, has_heading: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Rotate a measured box's axes about z to continue `direction`, and reorder its extent to match."""
        x, y, _ = direction @ axes
        previous_rad = math.atan2(y, x)
        is_track_elongated, is_elongated = (a > _MIN_ASPECT_RATIO * b for a, b, _ in (self.extent_m, measured_m))
        # A box is symmetric under half turns, and under quarter turns if its length and width are swapped.
        if is_elongated and (is_track_elongated or not len(self._samples)) and has_heading:
            step_rad = round(previous_rad / math.pi) * math.pi - previous_rad
            is_clear = self.extent_m[0] >= _CLEAR_ASPECT_RATIO * self.extent_m[1]
            max_step_rad = math.pi if is_clear or abs(step_rad) < _MAX_HEADING_ERROR_RAD else _MAX_HEADING_STEP_RAD
        else:
            quarter_turns = round(previous_rad / (math.pi / 2))
            step_rad = quarter_turns * math.pi / 2 - previous_rad
            max_step_rad = 0 if is_track_elongated and abs(step_rad) > _MAX_HEADING_ERROR_RAD else _MAX_HEADING_STEP_RAD
            measured_m = measured_m[_SWAPPED_SIDES] if quarter_turns % 2 else measured_m
        return axes @ make_z_rotation(previous_rad + min(max(step_rad, -max_step_rad), max_step_rad)), measured_m

    def _add_sample(self, measured_m: np.ndarray, is_partial: bool) -> None:
        self._recent = np.concatenate([self._recent[1 - _CONFIRMATION_COUNT :], [measured_m]])
        self._is_partial = np.append(self._is_partial[1 - _MAX_SAMPLE_COUNT :], is_partial)
        self._samples = np.concatenate([self._samples[1 - _MAX_SAMPLE_COUNT :], [measured_m]])
        is_changed = all(abs(height_m - self.extent_m[2]) > _TOLERANCE_M for height_m in self._recent[:, 2])
        if is_changed and not self._is_partial[-_CONFIRMATION_COUNT:].any():
            self._samples, self._is_partial = self._recent.copy(), self._is_partial[-_CONFIRMATION_COUNT:]
        # A partial view is only a lower bound, so it is raised to what the other views have shown.
        if is_partial:
            self._samples[-1] = np.maximum(measured_m, self._compute_extent())
        self._samples[self._is_partial] = np.maximum(self._samples[self._is_partial], self._recent.min(0))
        self.extent_m = self._compute_extent()
        errors_m = np.abs(self._samples[~self._is_partial] - self.extent_m)
        inlier_count = np.count_nonzero((errors_m < _TOLERANCE_M + _TOLERANCE_FRACTION * self.extent_m).all(1))
        self.is_upper_bound_known = bool(inlier_count >= _CONFIRMATION_COUNT)
        if not self.is_upper_bound_known:
            self.extent_m = np.maximum(self.extent_m, measured_m)

    def _compute_extent(self) -> np.ndarray:
        return np.sort(self._samples, axis=0)[int(_EXTENT_QUANTILE * (len(self._samples) - 1))]
