"""Find out which training crops had a bounding box, which a run of format 1 may not record."""

import logging
from pathlib import Path

from edge_rgbd.data.dataset import Dataset, list_crops
from edge_rgbd.errors import InputError
from edge_rgbd.runs.data_record import DataRecord
from edge_rgbd.runs.margin import Boxes, summarise_boxes

logger = logging.getLogger(__name__)


def infer_boxes(data: DataRecord, run_directory: Path, dataset: Dataset, margin: float) -> Boxes | None:
    """Return `data.boxes` as `dataset` or the training data shows it. Warn and return None if neither does."""
    if data.layout != "manifest":
        return "none"
    digests, splits = set(data.splits["train"]), data.get_splits_by_digest()
    if training := [sample for sample in dataset.samples if sample.digest in digests]:
        return summarise_boxes(
            training, [sample for sample in dataset.samples if sample.digest in splits] + dataset.unknown
        )
    for path in data.find_paths(run_directory):
        try:
            samples = list_crops(path).samples
        except InputError as error:
            logger.warning(f"The training data cannot be read: {error}.")
            continue
        if training := [sample for sample in samples if sample.digest in digests]:
            return summarise_boxes(training, samples)
    logger.warning(
        f"The run was trained with --margin {margin:g}, which applied only if its crops had boxes. Its training data "
        f"is gone, so {margin:g} is assumed; give that data with --data to check."
    )
    return None
