"""Find the training and calibration data of a run of format 1 or 2 that stores no crops."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from edge_rgbd.data.dataset import Dataset
from edge_rgbd.data.prepared import prepare_crops
from edge_rgbd.data.samples import UNKNOWN, Sample
from edge_rgbd.errors import InputError
from edge_rgbd.rejection.fitting import fit_thresholds
from edge_rgbd.runs.data_record import CalibrationRecord
from edge_rgbd.runs.run import Run

logger = logging.getLogger(__name__)

# The relative tolerance for a refitted threshold to count as the run's own. Another processor or another version of
# OpenCV changes a threshold by far less than this.
_TOLERANCE = 0.005


def find_substitute_path(run: Run) -> Path | None:
    """Return the training data's path if it exists and the calibration data is gone, or else None."""
    calibration, training_paths = run.record.calibration_data, run.record.data.find_paths(run.directory)
    if calibration.find_paths(run.directory) or not training_paths:
        return None
    logger.warning(
        f"The data that the run was last calibrated on is no longer at {calibration.path}. The file gets the "
        "thresholds and the camera of that calibration, and the gate runs on the training data."
    )
    return training_paths[0]


def find_training_data(run: Run, dataset: Dataset) -> Dataset | None:
    """Return the run's training crops, from `dataset` or a recorded path, with the camera and depth unit of training.

    Warn and return None if there are none.
    """
    data, paths = run.record.data, run.record.data.find_paths(run.directory)
    while not (samples := run.select_training_samples(dataset)) and paths:
        try:
            dataset = run.read_dataset(paths.pop(0))
        except InputError as error:
            logger.warning(f"The training data cannot be read: {error}.")
    if not samples:
        logger.warning(f"The training crops are not at {data.path}, so an exported model will store no examples.")
        return None
    return replace(dataset, samples=samples, camera=data.camera, depth_unit_mm=data.depth_unit_mm)


def find_calibration_data(run: Run, dataset: Dataset, *, required: bool) -> Dataset | None:
    """Return a dataset whose calibration crops, camera and depth unit are those that gave the run's thresholds.

    The crops are looked for in `dataset`, and then at the paths that the run recorded. If the run does not list its
    calibration crops, a candidate is accepted when fitting on it reproduces the run's thresholds.

    Raises:
        InputError: If the crops are not found and are `required`. Otherwise this warns and returns None.
    """
    try:
        if run.record.calibration:
            return _find_recorded_crops(run, run.record.calibration, dataset)
        return _find_unrecorded_crops(run, dataset)
    except InputError as error:
        if required:
            raise
        camera = "" if run.record.calibration else " The training camera is assumed, which may be wrong."
        logger.warning(f"Continuing without the calibration crops: {error}.{camera}")
        return None


def _find_unrecorded_crops(run: Run, dataset: Dataset) -> Dataset:
    recorded = set(run.record.data.splits["calibration"])
    for candidate in _read_candidates(run, dataset):
        crops = candidate.split("calibration", with_unknown=True)
        # Crops may have been added since training, so also try only those that the run knew.
        original = [sample for sample in crops if sample.digest in recorded or sample.label == UNKNOWN]
        for selected in [crops] if original == crops else [crops, original]:
            if _reproduces_thresholds(run, found := _replace_calibration_split(candidate, selected)):
                return found
    raise InputError(
        f"{run.directory}: the run does not record what it was calibrated on, and its thresholds do not follow from "
        f"{dataset.path}; run `edge-rgbd calibrate {run.directory} --data DATA` with the data and camera that they "
        "should come from"
    )


def _find_recorded_crops(run: Run, calibration: CalibrationRecord, dataset: Dataset) -> Dataset:
    """Return the first candidate dataset that has every recorded crop, with the recorded camera and depth unit."""
    data = run.record.calibration_data
    expected = [(label, digest) for label, digests in calibration.crops.items() for digest in digests]
    max_found_count = 0
    for candidate in _read_candidates(run, dataset):
        available = {(sample.label, sample.digest): sample for sample in candidate.samples + candidate.unknown}
        found = [available[key] for key in expected if key in available]
        if len(found) == len(expected):
            return replace(
                _replace_calibration_split(candidate, found), camera=data.camera, depth_unit_mm=data.depth_unit_mm
            )
        max_found_count = max(max_found_count, len(found))
    state = "is no longer there"
    if max_found_count or data.find_paths(run.directory):
        missing_count = len(expected) - max_found_count
        state = f"has changed: {missing_count} of its {len(expected)} calibration crops are missing or altered"
    raise InputError(
        f"{data.path}: the data that the run was last calibrated on {state}; say where those crops are with --data, "
        f"or run `edge-rgbd calibrate {run.directory}` on the data that you have now"
    )


def _read_candidates(run: Run, dataset: Dataset) -> Iterator[Dataset]:
    """Yield `dataset`, and then the dataset at each recorded path of the calibration data that still exists."""
    yield dataset
    for path in run.record.calibration_data.find_paths(run.directory):
        if path != dataset.path.resolve() or dataset.camera_given:
            yield run.read_dataset(path)


def _replace_calibration_split(dataset: Dataset, crops: list[Sample]) -> Dataset:
    """Return a copy of the dataset whose calibration split is exactly these crops."""
    selected = {sample.digest for sample in crops}
    samples = [s for s in dataset.samples + dataset.unknown if s.split != "calibration" and s.digest not in selected]
    samples += [replace(sample, split="calibration") for sample in crops]
    return replace(
        dataset,
        samples=[sample for sample in samples if sample.label != UNKNOWN],
        unknown=[sample for sample in samples if sample.label == UNKNOWN],
    )


def _reproduces_thresholds(run: Run, dataset: Dataset) -> bool:
    """Return whether fitting on the dataset's calibration crops gives the run's thresholds, within the tolerance."""
    record = run.record
    # If only a few training crops had a box, the run's margin is 0, but its calibration crops that had a box were still
    # cut with the requested margin.
    settings = record.plan.preprocessing if record.data.boxes == "few" else record.preprocessing
    if not dataset.split("calibration"):
        return False
    crops = prepare_crops(dataset, dataset.split("calibration", with_unknown=True), record.classes, settings)
    if not crops.has_depth()[crops.labels >= 0].any():
        return False
    infer = run.network.copy_for_inference().run
    scores = crops.compute_scores(infer, record.class_ranges).select_checks(record.thresholds)
    found, _ = fit_thresholds(scores, record.policy.replace_target(record.policy.false_reject))
    return all(math.isclose(found.get(name) or 0, x or 0, rel_tol=_TOLERANCE) for name, x in record.thresholds.items())
