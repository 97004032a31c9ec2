"""What a run (a trained, calibrated network) records about its data, and how a dataset is read to match that record.

Crops are identified by their digests, which are hashes of their content, so they are recognised after they move.
"""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from edge_rgbd.data.dataset import Dataset, Layout, Listing, list_crops
from edge_rgbd.data.prepared import sample_evenly
from edge_rgbd.data.samples import SPLITS, Split
from edge_rgbd.errors import InputError
from edge_rgbd.runs.margin import Boxes, summarise_boxes
from edge_rgbd.vision.camera import Camera
from edge_rgbd.vision.images import read_depth

logger = logging.getLogger(__name__)

# A depth unit is plausible if it puts the median depth reading in this range, in millimetres.
_PLAUSIBLE_MM = (100, 10_000)
# The number of crops whose depth files are read for that test.
_PLAUSIBILITY_CROPS = 5


class DataRecord(msgspec.Struct, frozen=True, kw_only=True):
    """Where a dataset was, how it was read, and which crops it had."""

    path: str
    layout: Layout
    fingerprint: str
    """Identifies the dataset's crops and their splits, so that a later change to the data is noticed."""
    synthetic: bool
    camera: Camera
    camera_given: bool
    """Whether the user gave the camera explicitly. If so, it is used again whenever this data is read."""
    depth_unit_mm: float | None
    trial: int | None
    """The number of the official train/test split, for the Washington RGB-D Object Dataset."""
    splits: dict[Split, list[str]]
    """The digests of the crops in each split."""
    held_out_classes: list[str] = []
    path_from_run: str | None = None
    """The data's path relative to the run directory, which finds the data after both have been moved together."""
    boxes: Boxes | None = None
    """How many of the crops had a bounding box. None if that was not recorded."""

    @classmethod
    def from_dataset(cls, dataset: Dataset, run_directory: Path, hold_out: Sequence[str]) -> "DataRecord":
        """Describe a dataset for the run in `run_directory`."""
        path, run_directory = dataset.path.resolve(), run_directory.resolve()
        return cls(
            path=str(path),
            path_from_run=os.path.relpath(path, run_directory) if path.drive == run_directory.drive else None,
            layout=dataset.layout,
            fingerprint=dataset.fingerprint,
            synthetic=dataset.synthetic,
            camera=dataset.camera,
            camera_given=dataset.camera_given,
            depth_unit_mm=dataset.depth_unit_mm,
            trial=dataset.trial,
            held_out_classes=list(hold_out),
            splits={split: [sample.digest for sample in dataset.split(split)] for split in SPLITS},
            boxes=summarise_boxes(dataset.split("train"), dataset.samples + dataset.unknown),
        )

    def find_paths(self, run_directory: Path) -> list[Path]:
        """Return the recorded paths of the data that still exist: the absolute one and the one relative to the run."""
        paths = (Path(self.path), (run_directory / (self.path_from_run or self.path)).resolve())
        return [path for path in dict.fromkeys(paths) if path.exists()]

    def get_splits_by_digest(self) -> dict[str, Split]:
        """Return each crop's split, by the crop's digest."""
        return {digest: split for split, digests in self.splits.items() for digest in digests}


class CalibrationRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The crops on which a run's rejection thresholds were last fitted."""

    crops: dict[str, list[str]]
    """The digests of the calibration crops, by label. They include crops of unknown objects."""
    data: DataRecord | None = None
    """The dataset that the crops came from. None means the training data, read as it was for training."""

    @classmethod
    def from_dataset(cls, dataset: Dataset, data: DataRecord | None = None) -> "CalibrationRecord":
        """Record a dataset's calibration crops."""
        crops = defaultdict(list)
        for sample in dataset.split("calibration", with_unknown=True):
            crops[sample.label].append(sample.digest)
        return cls(crops=dict(crops), data=data)


def read_for_run(
    path: str | Path,
    run_directory: Path,
    training: DataRecord,
    calibration: CalibrationRecord | None,
    *,
    camera: Camera | None,
    depth_unit_mm: float | None,
    recalibrating: bool,
) -> Dataset:
    """Read a run's training data, its calibration data or new data, each with its own camera and depth unit.

    Crops that the run has recorded keep their splits. When `recalibrating`, a manifest may change the split of a crop
    that was not part of the training dataset. `camera` and `depth_unit_mm` override the recorded values.
    """
    latest = (calibration and calibration.data) or training
    listing = list_crops(path, trial=training.trial)
    known = latest.get_splits_by_digest()
    if recalibrating:
        known = {s.digest: known[s.digest] for s in listing.samples if s.digest in known and s.split is None}
        known = known if "calibration" in known.values() else {}
    elif calibration:
        known |= {digest: "calibration" for digests in calibration.crops.values() for digest in digests}

    matching = _find_matching_record(listing, run_directory, [latest, training])
    if matching and matching.camera_given:
        camera = camera or matching.camera
    if depth_unit_mm is None:
        depth_unit_mm = matching.depth_unit_mm if matching else _choose_depth_unit(listing, latest.depth_unit_mm)
    default_camera = (matching or latest).camera
    dataset = listing.build_dataset(camera=camera, depth_unit_mm=depth_unit_mm, default_camera=default_camera)
    dataset = dataset.assign_splits(known | training.get_splits_by_digest())
    dataset = dataset.hold_out_classes([name for name in training.held_out_classes if name in dataset.classes])
    if dataset.fingerprint not in (training.fingerprint, latest.fingerprint):
        logger.warning("This data differs from the run's. The reported results exclude crops that it was trained on.")
    return dataset


def _find_matching_record(listing: Listing, run_directory: Path, records: list[DataRecord]) -> DataRecord | None:
    """Return the record that describes the listed data, or None if the data is new.

    That is the first record that has most of the listed crops, or else the first that has some and the same path.
    """
    digests = {sample.digest for sample in listing.samples}
    counts = [(record, len(digests & record.get_splits_by_digest().keys())) for record in records]
    by_content = [record for record, count in counts if 2 * count > len(digests)]
    by_path = [
        record for record, count in counts if count and listing.path.resolve() in record.find_paths(run_directory)
    ]
    return next(iter(by_content + by_path), None)


def _choose_depth_unit(listing: Listing, unit_mm: float | None) -> float | None:
    """Return the run's depth unit, or None for the default unit if only the default gives plausible distances."""
    if unit_mm is None or listing.layout == "ocid":
        return None
    files = [sample.depth for sample in sample_evenly(listing.samples, _PLAUSIBILITY_CROPS)]
    if not _is_plausible(files, unit_mm) and _is_plausible(files, None):
        logger.warning(
            f"Reading depth in its default unit, because the run's {unit_mm:g} mm gives implausible distances here."
        )
        return None
    logger.warning(
        f"Reading depth in steps of {unit_mm:g} mm, which is the run's unit. Give --depth-unit-mm for another unit."
    )
    return unit_mm


def _is_plausible(files: list[Path], unit_mm: float | None) -> bool:
    """Return whether these depth files can be read with this unit, and then have a plausible median distance."""
    try:
        depths = [read_depth(file, unit_mm=unit_mm) for file in files]
    except InputError:
        return False
    readings = np.concatenate([depth[depth > 0] for depth in depths])
    return bool(readings.size and _PLAUSIBLE_MM[0] <= np.median(readings) <= _PLAUSIBLE_MM[1])
