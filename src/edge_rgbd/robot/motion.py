"""Estimate how a scene has moved, from pairs of positions of which many are wrong. The z axis points up."""

from dataclasses import dataclass

import numpy as np

# The rotations about z that are tried, as unit complex numbers, and the weight of a vote for each of them.
_ROTATIONS = np.exp(1j * np.radians([0, 4, -4, 8, -8, 13, -13, 19, -19]))
_ROTATION_WEIGHTS = np.linspace(1, 0.9, len(_ROTATIONS))[:, None]
# Two pairs agree on a motion if their shifts differ by less than this.
_INLIER_TOLERANCE_M = 0.04


@dataclass(frozen=True)
class Motion:
    """A rotation, as a unit complex number, about the vertical axis through `pivot_m` [3], and then `shift_m` [3].

    `pair_count` pairs agree on it.
    """

    pivot_m: np.ndarray
    rotation: complex
    shift_m: np.ndarray
    pair_count: int

    def rotate_vector(self, vector: np.ndarray) -> np.ndarray:
        """Apply the rotation alone to a vector [3]."""
        xy = self.rotation * complex(vector[0], vector[1])
        return np.array([xy.real, xy.imag, vector[2]])

    def transform_point(self, position_m: np.ndarray) -> np.ndarray:
        """Return where a position [3] moves to."""
        return self.rotate_vector(position_m - self.pivot_m) + self.pivot_m + self.shift_m


def estimate_motion(before_m: np.ndarray, after_m: np.ndarray, weights: np.ndarray) -> Motion | None:
    """Find the motion that takes the greatest weight of the positions `before_m` [N, 3] to `after_m` [N, 3].

    Returns None if all weights are zero.
    """
    (start, end), rises = (x[:, 0] + 1j * x[:, 1] for x in (before_m, after_m)), after_m[:, 2] - before_m[:, 2]
    shifts = (end - _ROTATIONS[:, None] * start).astype(np.complex64)
    residuals = np.abs(shifts[:, :, None] - shifts[:, None]) + np.abs(rises[:, None] - rises).astype(np.float32) / 2
    votes = np.maximum(1 - np.square(residuals / _INLIER_TOLERANCE_M), 0) * weights.astype(np.float32)
    best_rotation, best_pair = np.unravel_index((votes.sum(2) * _ROTATION_WEIGHTS).argmax(), shifts.shape)
    if not (inlier_weights := votes[best_rotation, best_pair]).any():
        return None
    weights = inlier_weights / inlier_weights.sum(dtype=np.float64)
    # This is a least-squares fit. Its constant keeps the coarse rotation if the positions are too close for a better.
    rotation = weights @ ((end - weights @ end) * np.conj(start - weights @ start)) + 1e-3 * _ROTATIONS[best_rotation]
    pair_count = int(np.count_nonzero(weights))
    return Motion(weights @ before_m, rotation / abs(rotation), weights @ (after_m - before_m), pair_count)
