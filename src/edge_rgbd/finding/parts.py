"""Merge the surfaces that belong to one object, by geometric rules.

Segmentation splits an object into several surfaces. A cup, for example, becomes a near wall, a far wall, a bottom and a
handle.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import cv2
import numpy as np

# Heights that differ by less than this count as equal.
_HEIGHT_TOLERANCE_M = 0.015
# Two arcs form one rim if together they fill more than this fraction of their enclosing circle. For comparison, two
# cans side by side fill 57% of theirs, and a square fills 64%.
_MIN_RIM_ROUNDNESS = 0.7
# A handle makes a rim less round. This is enough for two arcs around nearly the same centre.
_MIN_ROUNDNESS_WITH_HANDLE = 0.6
# An attachment, such as a handle, has less than this fraction of the larger part's pixels.
_MAX_ATTACHMENT_FRACTION = 0.2
# Parts that are closer than this count as touching.
_CONTACT_TOLERANCE_M = 0.015
# A smooth surface stays within this depth of a straight line between two of its parts.
_SMOOTHNESS_TOLERANCE_M = 0.02
# Where depth is sampled along the line between two parts, from 0 at the first part to 1 at the second.
_LINE_FRACTIONS = np.linspace(0, 1, 40)


@dataclass(frozen=True)
class Part:
    """One surface, or several merged surfaces, above the supporting plane. `a | b` merges two parts.

    Attributes:
        pixels: The part's flat indices into the grid of points, which is the subsampled depth image.
        grid_width: The number of columns in that grid.
        outline: float32 [N, 1, 2], the part's convex hull as seen from above, in metres.
        bottom_m: The height of the part's bottom above the plane.
        top_m: The height of its top.
    """

    pixels: np.ndarray
    grid_width: int
    outline: np.ndarray
    bottom_m: float
    top_m: float

    def __or__(self, other: "Part") -> "Part":
        return Part(
            np.concatenate([self.pixels, other.pixels]),
            self.grid_width,
            cv2.convexHull(np.concatenate([self.outline, other.outline])),
            min(self.bottom_m, other.bottom_m),
            max(self.top_m, other.top_m),
        )

    @cached_property
    def area(self) -> float:
        """The area inside the outline, in square metres."""
        return cv2.contourArea(self.outline)

    @cached_property
    def enclosing_circle(self) -> tuple[complex, float]:
        """The centre, as x + iy, and the radius of the smallest circle around the outline, in metres."""
        # OpenCV pads the radius by an amount that suits pixels and is too large for metres, so pass millimetres.
        centre, radius = cv2.minEnclosingCircle(1000 * self.outline)
        return complex(*centre) / 1000, radius / 1000

    @property
    def roundness(self) -> float:
        """The fraction of its enclosing circle that the outline fills, which is 1 for a disc."""
        return self.area / max(np.pi * self.enclosing_circle[1] ** 2, 1e-9)

    @cached_property
    def central_pixel(self) -> np.ndarray:
        """The (row, column) of a pixel that belongs to the part and is close to its centroid."""
        rows, columns = np.divmod(self.pixels[:: len(self.pixels) // 100 + 1], self.grid_width)
        index = np.argmin((rows - rows.mean()) ** 2 + (columns - columns.mean()) ** 2)
        return np.array([rows[index], columns[index]])

    def find_base_m(self, others: list["Part"]) -> float:
        """Return the height of the top of the highest other part that this one rests on, or 0 if there is none."""
        highest_m = min(self.bottom_m + _HEIGHT_TOLERANCE_M, self.top_m - _HEIGHT_TOLERANCE_M)
        lower = (other for other in others if other.top_m < highest_m and _may_touch(self, other))
        centre = self.enclosing_circle[0].real, self.enclosing_circle[0].imag
        under = (x for x in lower if cv2.pointPolygonTest(x.outline, centre, True) > -_CONTACT_TOLERANCE_M)
        return max((other.top_m for other in under), default=0.0)

    def measure_gap_m(self, other: "Part") -> float:
        """Return the distance between the two outlines. It is negative if one reaches into the other."""
        pairs = ((self, other), (other, self))
        return min(
            -cv2.pointPolygonTest(a.outline, point, True) for a, b in pairs for point in b.outline[:, 0].tolist()
        )


def merge_parts(parts: list[Part], z: np.ndarray) -> list[Part]:
    """Merge the parts that belong to the same object, and return one part for each object.

    `z` is the depth [h, w], in metres, of the grid that the parts' pixels index.
    """
    for rule in (_are_one_rim, _lies_inside, _is_attached, partial(_is_cut_by_holes, z=z)):
        parts = _merge_matching(parts, lambda large, small: _may_touch(large, small) and rule(large, small))  # noqa: B023
    return _merge_matching(
        parts, lambda a, b: _have_same_top(a, b) and _are_in_line(a, b) and _is_occluded_between(a, b, z)
    )


def _merge_matching(parts: list[Part], should_merge: Callable[[Part, Part], bool]) -> list[Part]:
    """Go through the parts from the largest, and merge each into the first earlier one that it belongs with."""
    merged: list[Part] = []
    for part in sorted(parts, key=lambda part: -len(part.pixels)):
        for index, larger in enumerate(merged):
            if should_merge(larger, part):
                merged[index] = larger | part
                break
        else:
            merged.append(part)
    return merged


def _may_touch(a: Part, b: Part) -> bool:
    """Return whether the parts' enclosing circles touch. This quick test comes before the more costly rules."""
    (first, first_radius), (second, second_radius) = a.enclosing_circle, b.enclosing_circle
    return abs(first - second) < first_radius + second_radius + _CONTACT_TOLERANCE_M


def _are_one_rim(a: Part, b: Part) -> bool:
    """Return whether two parts are equally high and together form a circle, like a cup's near and far walls."""
    if abs(a.top_m - b.top_m) >= _HEIGHT_TOLERANCE_M:
        return False
    (first, first_radius), (second, second_radius) = a.enclosing_circle, b.enclosing_circle
    are_concentric = abs(first - second) < min(first_radius, second_radius)
    return (a | b).roundness > (_MIN_ROUNDNESS_WITH_HANDLE if are_concentric else _MIN_RIM_ROUNDNESS)


def _lies_inside(large: Part, small: Part) -> bool:
    """Return whether the small part lies within the large part's outline and heights, like a cup's bottom."""
    is_within_heights = (
        large.bottom_m - 2 * _HEIGHT_TOLERANCE_M < small.bottom_m
        and small.top_m < large.top_m + _HEIGHT_TOLERANCE_M / 2
    )
    return is_within_heights and (large | small).area < 1.1 * max(large.area, small.area)


def _is_attached(large: Part, small: Part) -> bool:
    """Return whether the small part is attached to the large one, like a handle or a fragment cut off by noise."""
    is_small = len(small.pixels) < _MAX_ATTACHMENT_FRACTION * len(large.pixels) and small.enclosing_circle[1] < 0.03
    return (
        is_small
        and small.top_m < large.top_m + _HEIGHT_TOLERANCE_M
        and large.measure_gap_m(small) < _CONTACT_TOLERANCE_M
    )


def _have_same_top(a: Part, b: Part) -> bool:
    return abs(a.top_m - b.top_m) <= _HEIGHT_TOLERANCE_M / 2


def _are_in_line(a: Part, b: Part) -> bool:
    """Return whether the parts line up like the two ends of one box or tube, so that both their sides match."""
    offset = a.enclosing_circle[0] - b.enclosing_circle[0]
    direction = offset / max(abs(offset), 1e-9)
    first, second = (part.outline[:, 0, 0] * direction.imag - part.outline[:, 0, 1] * direction.real for part in (a, b))
    return max(abs(first.min() - second.min()), abs(first.max() - second.max())) < _CONTACT_TOLERANCE_M


def _is_occluded_between(a: Part, b: Part, z: np.ndarray) -> bool:
    """Return whether something nearer hides the space between the parts, and no background shows through it."""
    residuals_m = _measure_depth_behind_line(a, b, z)
    return bool(not (residuals_m > _CONTACT_TOLERANCE_M).any() and np.mean(residuals_m < -_CONTACT_TOLERANCE_M) > 0.15)


def _is_cut_by_holes(a: Part, b: Part, z: np.ndarray) -> bool:
    """Return whether only missing readings separate the parts.

    Dark and glossy patches give no depth, and can cut one smooth surface in two.
    """
    residuals_m = _measure_depth_behind_line(a, b, z)
    return bool(not (np.abs(residuals_m) > _SMOOTHNESS_TOLERANCE_M).any() and np.isnan(residuals_m).mean() > 0.1)


def _measure_depth_behind_line(a: Part, b: Part, z: np.ndarray) -> np.ndarray:
    """Return how far the measured depth lies behind the straight line between the parts' central pixels.

    The values are in metres. They are negative where something is in front of the line, and NaN where there is no
    reading.
    """
    rows, columns = (
        (a.central_pixel[:, None] + (b.central_pixel - a.central_pixel)[:, None] * _LINE_FRACTIONS).round().astype(int)
    )
    measured_m = z[rows, columns]
    return np.where(
        measured_m > 0, measured_m - measured_m[0] - (measured_m[-1] - measured_m[0]) * _LINE_FRACTIONS, np.nan
    )
