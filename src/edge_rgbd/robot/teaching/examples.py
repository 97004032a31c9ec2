"""Turn a dataset into examples like those that a model stores: embeddings, with what is known about each crop."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from edge_rgbd.console import format_list
from edge_rgbd.data.dataset import Dataset, list_crops
from edge_rgbd.data.prepared import prepare_crops, sample_evenly, select_example_rows
from edge_rgbd.data.samples import Sample, check_label_case
from edge_rgbd.errors import InputError
from edge_rgbd.limits import check_limit
from edge_rgbd.model_format.contract import Arrays
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.runtime.backends import open_backend
from edge_rgbd.vision.camera import Camera

# A class with fewer crops than this needs all of them for fitting.
_MIN_CROPS_TO_HOLD_OUT = 8
# More crops of a class than this, in one split, would add time but hardly change a linear head.
_MAX_CROPS_PER_CLASS = 200


def read_new_data(model: ModelFile, data: str | Path, camera: Camera | None, depth_unit_mm: float | None) -> Dataset:
    """List the crops to teach. Only crops that the data itself names as test crops are left out of them.

    Raises:
        InputError: If the data cannot be used with this model.
    """
    listing = list_crops(data, every_class=True)
    dataset = listing.build_dataset(camera=camera, depth_unit_mm=depth_unit_mm, default_camera=model.info.camera)
    dataset = dataset.assign_splits()
    if dataset.layout == "ocid":
        raise InputError(f"{dataset.path}: `teach` needs raw depth, which OCID does not have")
    if model.info.preprocessing.margin and not all(sample.box for sample in listing.samples):
        raise InputError(f"{dataset.path}: the model adds a margin to boxes, so it needs whole frames with boxes")
    test_digests = {x.digest for x in listing.samples if x.split == "test" and dataset.layout != "tracks"}
    by_class: dict[str, list[Sample]] = {}
    for sample in (x for x in dataset.samples if x.digest not in test_digests):
        by_class.setdefault(sample.label, []).append(sample)
    if not by_class:
        raise InputError(f"{dataset.path}: it has no training crops of any class")
    check_label_case(dataset.path, by_class, known=model.info.classes)
    check_limit(len({*model.info.classes, *by_class}), "classes", dataset.path)
    samples = []
    for group in by_class.values():
        held_out = [x for x in group if x.split == "calibration"] if len(group) >= _MIN_CROPS_TO_HOLD_OUT else []
        fitted = [replace(x, split="train") for x in group if not held_out or x.split != "calibration"]
        samples += sample_evenly(fitted, _MAX_CROPS_PER_CLASS) + sample_evenly(held_out, _MAX_CROPS_PER_CLASS)
    unknown = sample_evenly([x for x in dataset.unknown if x.split == "calibration"], _MAX_CROPS_PER_CLASS)
    return replace(dataset, samples=samples, unknown=unknown)


def embed_crops(model: ModelFile, dataset: Dataset, classes: list[str]) -> Arrays:
    """Return the examples of a dataset's crops, in the form of `read_examples`, without those that lack depth.

    Raises:
        InputError: If that leaves a class without crops to fit.
    """
    samples = dataset.samples + dataset.unknown
    crops = prepare_crops(dataset, samples, classes, model.info.preprocessing, in_memory=True)
    with closing(open_backend(model, "onnxruntime")) as backend:
        examples = crops.compute_examples(backend.run, model, np.array([x.split == "calibration" for x in samples]))
    usable = examples["has_depth"] & np.isfinite(examples["features"]).all(1)
    fitted = {classes[label] for label in examples["labels"][usable & ~examples["is_calibration"]]}
    if missing := [name for name in dataset.classes if name not in fitted]:
        raise InputError(f"{dataset.path}: no training crop of {format_list(missing)} has enough depth readings")
    return select_rows(examples, usable)


def select_rows(examples: Arrays, rows: np.ndarray) -> Arrays:
    """Return some rows of each array."""
    return {name: values[rows] for name, values in examples.items()}


def concatenate_examples(first: Arrays, second: Arrays) -> Arrays:
    """Return the rows of both sets of examples."""
    return {name: np.concatenate([values, second[name]]) for name, values in first.items()}


def subsample_examples(examples: Arrays, class_count: int) -> Arrays:
    """Return as many of each class's training and calibration examples as a model stores, evenly spaced."""
    groups = 2 * examples["labels"] + examples["is_calibration"]
    rows = select_example_rows(groups.tolist(), class_count)
    return select_rows(examples, rows[groups[rows] >= 0])
