"""Synthetic crops that show no object, which teach a network to keep such things far from its classes.

This is known as outlier exposure. A network that has only seen its classes maps anything else to one of them.
"""

import math
from dataclasses import replace

import numpy as np

from edge_rgbd.data.prepared import Crops, RawCrops
from edge_rgbd.model_format.contract import CalibrationPolicy, Infer
from edge_rgbd.rejection.familiarity import FAMILIARITY
from edge_rgbd.rejection.fitting import Scores
from edge_rgbd.vision.camera import KINECT_V1
from edge_rgbd.vision.crops import Preprocessing, RawCrop

# At most this many different outliers are made. A larger set repeats them.
_MAX_TRAINING_COUNT = 256
_SIDE_PX = 96
# The number of further outliers that calibration scores.
_CALIBRATION_COUNT = 200
# Training seeds its outliers with one number, so this pair gives other ones.
_CALIBRATION_SEED = (0, 1)


class WithOutliers:
    """Training crops followed by outliers, which have the label -1. `share` is their number divided by the crops'."""

    def __init__(self, crops: Crops, share: float, settings: Preprocessing, seed: int) -> None:
        self._crops, self._count, rng = crops, math.ceil(share * len(crops)), np.random.default_rng(seed)
        self._outliers = _make_outliers(min(self._count, _MAX_TRAINING_COUNT), settings, rng)

    def __len__(self) -> int:
        return len(self._crops) + self._count

    def __getitem__(self, rows: np.ndarray) -> Crops:
        """Return these rows in their order, without what was measured on the raw crops."""
        is_outlier = rows >= len(self._crops)
        batch = self._crops[np.where(is_outlier, 0, rows)]
        outliers = self._outliers[rows[is_outlier] % len(self._outliers)]
        batch.rgb[is_outlier], batch.normals[is_outlier], batch.labels[is_outlier] = outliers.rgb, outliers.normals, -1
        return Crops(batch.rgb, batch.normals, batch.labels)


def add_outlier_scores(scores: Scores, infer: Infer, settings: Preprocessing, policy: CalibrationPolicy) -> Scores:
    """Return a network's calibration scores with its distances on new outliers, if `policy` limits those.

    The calibration crops of varied classes can otherwise loosen the familiarity threshold until walls and noise pass.
    """
    if policy.outliers_accepted is None:
        return scores
    outliers = _make_outliers(_CALIBRATION_COUNT, settings, np.random.default_rng(_CALIBRATION_SEED))
    return replace(scores, outlier_distances=outliers.compute_outputs(infer, [FAMILIARITY.output])[FAMILIARITY.output])


def _make_outliers(count: int, settings: Preprocessing, rng: np.random.Generator) -> Crops:
    return RawCrops([_make_outlier(rng) for _ in range(count)], np.full(count, -1), settings).prepare()


def _make_outlier(rng: np.random.Generator) -> RawCrop:
    """Return a tilted surface, from flat to very rough, with a random texture."""
    colors = _draw_random_fields(rng, 3) @ (rng.normal(size=(3, 1)) + rng.random() * rng.normal(size=(3, 3)))
    rgb = (rng.uniform(60, 195, 3) + rng.uniform(10, 60) * colors).clip(0, 255).astype(np.uint8)
    tilt = np.tensordot(rng.normal(0, 1.5, 2), np.indices((_SIDE_PX, _SIDE_PX)) - _SIDE_PX / 2, 1)
    depth_mm = 1500 + tilt + 10 ** rng.uniform(-1, 2.3) * _draw_random_fields(rng, 1)[..., 0]
    return RawCrop(rgb, depth_mm.clip(300).astype(np.uint16), KINECT_V1)


def _draw_random_fields(rng: np.random.Generator, count: int) -> np.ndarray:
    """Return [side, side, count] with a variance of 1, which is anything from white noise to smooth blobs."""
    frequencies = np.hypot(*np.meshgrid(np.fft.fftfreq(_SIDE_PX), np.fft.rfftfreq(_SIDE_PX), indexing="ij"))
    cutoff = 0.5 * 10 ** rng.uniform(-1.8, 0.3)
    spectrum = np.fft.rfft2(rng.normal(size=(count, _SIDE_PX, _SIDE_PX)))
    fields = np.fft.irfft2(spectrum / (1 + (frequencies / cutoff) ** 2) ** rng.uniform(0.5, 4))
    return np.asarray(np.moveaxis(fields, 0, 2) / fields.std())
