"""Select, store and load the preprocessed crops that make a run self-contained, so that `export` needs no dataset."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import safetensors.numpy

from edge_rgbd.console import format_list
from edge_rgbd.data.dataset import Dataset
from edge_rgbd.data.prepared import Crops, prepare_crops, select_example_rows, select_rows_by_label
from edge_rgbd.data.samples import Sample, Split
from edge_rgbd.errors import InputError
from edge_rgbd.runs import format_2_search
from edge_rgbd.runs.run import Run, read_tensor_file, select_held_out_split
from edge_rgbd.vision.camera import Camera
from edge_rgbd.vision.crops import Preprocessing

logger = logging.getLogger(__name__)

# The limits on what a run stores. The two counts are also the defaults of an export recipe.
RANGE_COUNT, HELD_OUT_COUNT = 256, 1000
MAX_CALIBRATION_BYTES = 2**28

_SET_NAMES = ("training", "examples", "ranges", "calibration", "held_out")


@dataclass(frozen=True)
class StoredCrops:
    """The sets of crops that a run stores. In a run that stores none, a set whose data was not found is empty.

    Attributes:
        training: An even sample of the training crops, which completes `ranges` for a site that has few crops.
        examples: The training crops of each class whose embeddings a model file stores.
        ranges: The crops on which activations are measured, for int8 scales and the fp16 overflow check.
        calibration: The crops on which the thresholds were last fitted, with any unknown objects.
        held_out: The clean crops of the parity gate.
        split: The split of `held_out`.
        camera: The camera of `calibration`.
        preprocessing: The settings with which all sets were prepared.
    """

    training: Crops
    examples: Crops
    ranges: Crops
    calibration: Crops
    held_out: Crops
    split: Split
    camera: Camera
    preprocessing: Preprocessing


def serialise_crops(run: Run, sets: dict[str, Crops], calibration: Crops, held_out: Crops) -> bytes:
    """Return a run's file of crops: `training`, `examples` and `ranges` from `sets`, and samples of the other two."""
    settings, known = run.record.preprocessing, np.flatnonzero(held_out.labels >= 0)
    names = [run.record.classes[label] for label in held_out.labels[known]]
    sets = sets | {
        "calibration": calibration.subsample(
            MAX_CALIBRATION_BYTES // (3 * (settings.color_px**2 + settings.normals_px**2))
        ),
        "held_out": held_out[known[select_rows_by_label(names, HELD_OUT_COUNT)]],
    }
    arrays: dict[str, np.ndarray] = {}
    for name, crops in sets.items():
        fields = {"rgb": crops.rgb, "normals": crops.normals, "labels": crops.labels} | crops.measurements
        arrays |= {f"{name}/{field}": np.ascontiguousarray(values) for field, values in fields.items()}
    return safetensors.numpy.save(arrays)


def read_stored_crops(run: Run) -> StoredCrops:
    """Read the crops that a run stores. Raise `InputError` if their file is missing or damaged."""
    record = run.record
    try:
        arrays = safetensors.numpy.load(read_tensor_file(run.directory, record, "crops"))
    except InputError as error:
        raise InputError(
            f"{error}; copy the whole run again, or delete that file and run `edge-rgbd calibrate` to write a new one"
        ) from error
    sets = {}
    for name in _SET_NAMES:
        # safetensors returns the keys in no fixed order, but an export must be reproducible.
        fields = {key.removeprefix(f"{name}/"): arrays[key] for key in sorted(arrays) if key.startswith(f"{name}/")}
        sets[name] = Crops(fields.pop("rgb"), fields.pop("normals"), fields.pop("labels"), fields)
    split: Split = "test" if record.calibration_data.splits["test"] else "calibration"
    return StoredCrops(**sets, split=split, camera=record.calibration_data.camera, preprocessing=record.preprocessing)


def select_training_rows(samples: Sequence[Sample], class_count: int) -> dict[str, np.ndarray]:
    """Return the rows of the training samples that make up `StoredCrops.training` and `StoredCrops.examples`."""
    labels = [sample.label for sample in samples]
    return {"training": select_rows_by_label(labels, RANGE_COUNT), "examples": select_example_rows(labels, class_count)}


def load_renewed_sets(run: Run, dataset: Dataset) -> dict[str, Crops] | None:
    """Return the `sets` of `serialise_crops` for a calibration on `dataset`, or None if the training crops are lost."""
    if run.record.crops_sha256 and (run.directory / run.record.get_file_name("crops")).exists():
        stored = read_stored_crops(run)
        sets = {"training": stored.training, "examples": stored.examples}
    elif not (sets := _find_training_sets(run, dataset)):
        return None
    return sets | {"ranges": _select_ranges(run, dataset, sets["training"], RANGE_COUNT)}


def check_default_data(run: Run, dataset: Dataset) -> None:
    """Raise `InputError` if `calibrate` would silently replace thresholds that came from other, unrecorded data."""
    if run.record.calibration is None:
        format_2_search.find_calibration_data(run, dataset, required=True)


def load_calibration_crops(run: Run, dataset: Dataset) -> Crops | None:
    """Return the crops that gave the run's thresholds. A run that stores none looks for them, first in `dataset`."""
    if run.record.crops_sha256:
        return read_stored_crops(run).calibration
    calibration_data = format_2_search.find_calibration_data(run, dataset, required=not dataset.split("calibration"))
    return run.load_crops(calibration_data, "calibration", with_unknown=True) if calibration_data else None


def load_export_crops(
    run: Run,
    *,
    range_count: int = RANGE_COUNT,
    held_out_count: int = HELD_OUT_COUNT,
    needs_calibration: bool = True,
    data: str | Path | None = None,
    camera: Camera | None = None,
    depth_unit_mm: float | None = None,
) -> StoredCrops:
    """Return the crops for one export, with up to `range_count` of `ranges` and `held_out_count` of `held_out`.

    They are the run's stored crops. A dataset is read only for a count above the stored one, or to take `held_out`
    from the given `data`, `camera` or `depth_unit_mm`. If `needs_calibration` is false, `calibration` may be empty.

    Raises:
        InputError: If crops that are needed cannot be read.
    """
    crops = read_stored_crops(run) if run.record.crops_sha256 else None
    if crops and range_count < RANGE_COUNT:
        crops = replace(crops, ranges=crops.ranges.subsample(range_count))
    exceeds_stored = range_count > RANGE_COUNT or held_out_count > HELD_OUT_COUNT
    if crops and not exceeds_stored and data is None and camera is None and depth_unit_mm is None:
        if crops.split != "test":
            logger.warning("The run has no test crops, so the parity gate runs on its calibration crops.")
        return replace(crops, held_out=crops.held_out.subsample(held_out_count))

    if not (crops or data or needs_calibration):
        data = format_2_search.find_substitute_path(run)
    dataset = run.read_dataset(data, camera=camera, depth_unit_mm=depth_unit_mm)
    run, split = run.resolve_margin(dataset), select_held_out_split(dataset)
    held_out = run.load_crops(dataset, split, max_count=held_out_count)
    range_data = dataset
    if not crops:
        found = format_2_search.find_calibration_data(run, dataset, required=needs_calibration)
        empty, range_data = held_out[:0], found or dataset
        sets = dict.fromkeys(_SET_NAMES, empty) | _find_training_sets(run, dataset)
        sets["calibration"] = run.load_crops(found, "calibration", with_unknown=True) if found else empty
        camera = (found or run.record.calibration_data).camera
        crops = StoredCrops(**sets, split=split, camera=camera, preprocessing=run.record.preprocessing)
    if range_count > RANGE_COUNT or not len(crops.ranges):
        crops = replace(crops, ranges=_select_ranges(run, range_data, crops.training, range_count))
    if (dataset.camera.fx, dataset.camera.fy) != (crops.camera.fx, crops.camera.fy):
        logger.warning(
            f"{dataset.path} is read with the camera {dataset.camera}. The model file keeps the thresholds and the "
            f"camera of the last calibration, which is {crops.camera}. To change them, run `edge-rgbd calibrate`."
        )
    return replace(crops, held_out=held_out, split=split)


def _find_training_sets(run: Run, dataset: Dataset) -> dict[str, Crops]:
    """Prepare `training` and `examples` for a run that stores none. The result is empty if its data is lost."""
    if not (data := format_2_search.find_training_data(run, dataset)):
        return {}
    classes, settings = run.record.classes, run.record.preprocessing
    return {
        name: prepare_crops(data, [data.samples[row] for row in rows], classes, settings, in_memory=True)
        for name, rows in select_training_rows(data.samples, len(classes)).items()
    }


def _select_ranges(run: Run, dataset: Dataset, training: Crops, max_count: int) -> Crops:
    """Return up to `max_count` crops of the calibration dataset, and `training` crops of the classes that it lacks.

    If `dataset` is from another site and has fewer than `max_count` crops, `training` also makes up the difference.
    """
    split: Split = "train" if dataset.split("train") else "calibration"
    crops, classes = run.load_crops(dataset, split, max_count=max_count), run.record.classes
    missing = set(classes) - {sample.label for sample in dataset.split(split)}
    if missing and not len(training):
        logger.warning(f"Activations are measured without crops of {format_list(sorted(missing))}.")
    shortfall = 0 if run.select_training_samples(dataset) else max_count - len(crops)
    if not shortfall:
        training = training[np.isin(training.labels, [classes.index(name) for name in missing])]
    added_count = max(shortfall, math.ceil(max_count * len(missing) / len(classes)))
    return Crops.concatenate([crops, training.subsample(added_count)])
