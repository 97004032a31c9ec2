"""Choose the models and the crops of one evaluation."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

from edge_rgbd.data.dataset import Dataset, read_dataset
from edge_rgbd.data.prepared import (
    Crops,
    RawCrops,
    prepare_crops,
    read_raw_crops,
    sample_evenly,
    select_evenly_spaced_rows,
)
from edge_rgbd.data.samples import UNKNOWN, Split
from edge_rgbd.errors import InputError
from edge_rgbd.files import compute_sha256, to_json
from edge_rgbd.runs.margin import require_boxes
from edge_rgbd.runs.run import Run, select_held_out_split
from edge_rgbd.runs.stored_crops import load_calibration_crops
from edge_rgbd.runtime.recognizer import Recognizer

logger = logging.getLogger(__name__)

# The maximum number of held-out crops that are evaluated clean and under the unbounded colour attack.
_MAX_CLEAN_CROPS = 2000
_MAX_PATCH_TRAINING_CROPS = 512


@dataclass(frozen=True)
class EvaluationSetup:
    """The inputs of one evaluation. Each set of crops is loaded when it is first used.

    Attributes:
        run: The trained and calibrated network.
        recognizer: The model file that was exported from the run, if one is evaluated.
        dataset: The data to evaluate on.
        attacked: The number of crops to attack under each threat.
        unknown: The path of a dataset of unknown objects, or None to use those in `dataset`.

    Raises:
        InputError: If the model file does not match the run.
    """

    run: Run
    recognizer: Recognizer | None
    dataset: Dataset
    attacked: int
    unknown: str | Path | None

    def __post_init__(self) -> None:
        if self.recognizer and self.recognizer.info.run_id != self.run.id:
            model = self.recognizer.model.path
            raise InputError(f"{model}: not exported from {self.run.directory} in its current state; export it again")
        margin = self.run.record.preprocessing.margin
        if self.recognizer and (stated := self.recognizer.info.preprocessing.margin) != margin:
            raise InputError(
                f"{self.recognizer.model.path}: it adds a margin of {stated:g} to boxes, but training used "
                f"{margin:g}; export it again"
            )

    @cached_property
    def calibration(self) -> Crops | None:
        """The crops that gave the run's thresholds, or None if they cannot be found."""
        crops = load_calibration_crops(self.run, self.dataset)
        if crops is None:
            logger.warning("The baselines are fitted on other crops than the run's thresholds were.")
        return crops

    def load_baseline_crops(self) -> Crops:
        """Return the crops on which the baselines and the trade curve are fitted."""
        return self.calibration or self.run.load_crops(self.dataset, "calibration", with_unknown=True)

    @cached_property
    def key(self) -> str:
        """A hash of the network, the model file, the data and this release. It decides whether results are reused."""
        file = self.recognizer and [self.recognizer.model.sha256, self.recognizer.backend]
        unknown_crops = self.unknown_crops and compute_sha256(self.unknown_crops.normals.tobytes())
        calibration = self.calibration and self.run.record.calibration_data.fingerprint
        data = [self.dataset.fingerprint, self.dataset.camera_key, self.dataset.depth_unit_mm, calibration]
        margin = self.run.record.preprocessing.margin
        return compute_sha256(to_json([self.run.id, file, data, margin, version("edge-rgbd"), unknown_crops]))

    @cached_property
    def split(self) -> Split:
        """The split to evaluate on: `test`, or `calibration` if there are no test crops."""
        return select_held_out_split(self.dataset)

    @cached_property
    def clean(self) -> Crops:
        """The split's crops without any attack, sampled evenly if there are too many."""
        return self.run.load_crops(self.dataset, self.split, max_count=_MAX_CLEAN_CROPS)

    @cached_property
    def attacked_crops(self) -> Crops:
        """The evenly spaced subset of the clean crops that is attacked under every threat."""
        return self.clean[select_evenly_spaced_rows(len(self.clean), self.attacked)]

    @cached_property
    def raw_attacked_crops(self) -> RawCrops | None:
        """The attacked crops before preprocessing, or None if the dataset has no raw depth."""
        if self.dataset.layout == "ocid":
            return None
        samples = sample_evenly(sample_evenly(self.dataset.split(self.split), _MAX_CLEAN_CROPS), self.attacked)
        return read_raw_crops(self.dataset, samples, self.run.record.classes, self.run.record.preprocessing)

    @cached_property
    def unknown_crops(self) -> Crops | None:
        """Up to `attacked` crops of objects of none of the run's classes, or None if there are none."""
        dataset, classes, preprocessing = self.dataset, self.run.record.classes, self.run.record.preprocessing
        samples = [sample for sample in dataset.unknown if sample.split == "test"]
        if self.unknown is not None:
            dataset = read_dataset(self.unknown, default_camera=self.run.record.calibration_data.camera)
            samples = [sample for sample in dataset.samples + dataset.unknown if sample.label not in classes]
            if not samples:
                raise InputError(f"{self.unknown}: the run knows all of its classes, so it holds nothing unknown")
            require_boxes(samples, preprocessing.margin, "leave out --unknown")
        samples = [replace(sample, label=UNKNOWN) for sample in sample_evenly(samples, self.attacked)]
        return prepare_crops(dataset, samples, classes, preprocessing, in_memory=True) if samples else None

    @property
    def patch_training_split(self) -> Split:
        """The split on which the universal patch is fitted."""
        return "train" if self.dataset.split("train") else "calibration"

    def load_patch_training_crops(self) -> Crops:
        """Load the crops on which the universal patch is fitted."""
        return self.run.load_crops(self.dataset, self.patch_training_split, max_count=_MAX_PATCH_TRAINING_CROPS)
