"""Refuse a dataset that cannot be trained on, before the training starts."""

import logging
from collections import Counter

import numpy as np

from edge_rgbd.console import format_list
from edge_rgbd.data.dataset import Dataset
from edge_rgbd.data.prepared import Crops
from edge_rgbd.data.samples import SPLITS, Split, check_label_case
from edge_rgbd.errors import InputError
from edge_rgbd.vision.images import read_depth

logger = logging.getLogger(__name__)

_MAX_CLASSES_LISTED = 100


def check_splits(dataset: Dataset) -> None:
    """Log the classes, the splits and the depth unit, or raise `InputError` if they are unfit for training.

    Training needs at least two classes, training crops of each, and some calibration crops. Labels that were typed
    must not differ only in case.
    """
    if len(dataset.classes) < 2:
        raise InputError(f"{dataset.path}: only the class {dataset.classes[0]}; at least two are needed")
    if dataset.layout != "folders":
        check_label_case(dataset.path, dataset.classes)
    if untrained := set(dataset.classes) - {sample.label for sample in dataset.split("train")}:
        raise InputError(f"{dataset.path}: no training crops of {', '.join(sorted(untrained))}")
    if not dataset.split("calibration"):
        raise InputError(f"{dataset.path}: too few crops to hold any out for calibration")
    counts = ", ".join(f"{len(dataset.split(split))} {split}" for split in SPLITS)
    logger.info(f"{len(dataset.classes)} classes; {counts}.")
    sizes = Counter((sample.label, sample.split) for sample in dataset.samples)
    by_class = (f"{name} {' / '.join(str(sizes[name, split]) for split in SPLITS)}" for name in dataset.classes)
    logger.info(f"Crops of each class, for {' / '.join(SPLITS)}: {format_list(by_class, _MAX_CLASSES_LISTED)}.")
    if dataset.layout != "ocid":
        logger.info(_describe_depth(dataset))


def _describe_depth(dataset: Dataset) -> str:
    """Say how depth is read, and what distance that gives, so that the user can notice a wrong unit."""
    sample = dataset.samples[0]
    unit_mm = dataset.get_depth_unit(sample)
    readings = (depth_mm := read_depth(sample.depth, unit_mm=unit_mm))[depth_mm > 0]
    unit = f"steps of {unit_mm:g} mm" if unit_mm else "millimetres, or in metres if a file holds small floats"
    distance = (
        f" The median distance in {sample.depth.name} is {np.median(readings) / 1000:.2f} m." if readings.size else ""
    )
    return f"Depth is read in {unit}.{distance}"


def check_depth(dataset: Dataset, crops: dict[Split, Crops]) -> None:
    """Warn if some training or calibration crops lack depth, and raise `InputError` if all of either split do."""
    for split in SPLITS[:2]:
        usable, samples = crops[split].has_depth(), dataset.split(split, with_unknown=True)
        if not usable.all():
            message = f"{(~usable).sum()} of {len(usable)} {split} crops have too few depth readings"
            if not usable.any():
                raise InputError(f"{dataset.path}: {message}, such as {samples[0].depth}")
            logger.warning(f"{message}, such as {samples[usable.argmin()].depth}.")
