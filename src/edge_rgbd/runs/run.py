"""Load and save a run, which is a directory with a trained and calibrated network.

It holds `run.json` and two safetensors files, of weights and of crops, which `run.json` identifies by their checksums.
"""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
import safetensors.torch
import torch
from msgspec.structs import replace

from edge_rgbd.data.dataset import Dataset
from edge_rgbd.data.prepared import Crops, prepare_crops, sample_evenly
from edge_rgbd.data.samples import Sample, Split
from edge_rgbd.errors import InputError
from edge_rgbd.files import compute_sha256, from_versioned_json, read_bytes, read_text, to_json, write_together
from edge_rgbd.model_format.contract import CalibrationPolicy, ClassRanges, Thresholds
from edge_rgbd.models.network import Network
from edge_rgbd.models.rcfusion import RCFusion
from edge_rgbd.runs import checkpoint, format_1, format_2_record
from edge_rgbd.runs.data_record import CalibrationRecord, DataRecord, read_for_run
from edge_rgbd.runs.margin import require_boxes
from edge_rgbd.runs.plan import Plan
from edge_rgbd.vision.camera import Camera
from edge_rgbd.vision.crops import Preprocessing

logger = logging.getLogger(__name__)

# The version of `run.json` that this release writes, and the newest that it reads.
FORMAT = 2
RECORD_FILE = "run.json"

TensorFile = Literal["weights", "crops"]


class RunRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of `run.json`.

    Attributes:
        format: The version of this file's format.
        classes: The class names, in the order of the logits.
        policy: The requirements to which the thresholds were last fitted.
        thresholds: The threshold of each rejection check.
        weights_sha256: The checksum of the weights file.
        plan: The settings that the network was trained with.
        data: The training data.
        calibration: The crops on which the thresholds were last fitted, or None if they were not recorded.
        class_ranges: Each class's usual sizes in metres, under `size`. Empty for a run without the size check.
        crops_sha256: The checksum of the file of stored crops, or None if the run has none.
    """

    format: int
    classes: list[str]
    policy: CalibrationPolicy
    thresholds: Thresholds
    weights_sha256: str
    plan: Plan
    data: DataRecord
    calibration: CalibrationRecord | None = None
    class_ranges: ClassRanges = {}
    crops_sha256: str | None = None

    @property
    def calibration_data(self) -> DataRecord:
        """The data that the thresholds were last fitted on, or the training data if there is no record of another."""
        return (self.calibration and self.calibration.data) or self.data

    @property
    def preprocessing(self) -> Preprocessing:
        """The plan's preprocessing, with the margin that training really used: 0 if most crops had no box."""
        settings = self.plan.preprocessing
        return replace(settings, margin=0.0) if self.data.boxes in ("few", "none") else settings

    def get_file_name(self, kind: TensorFile) -> str:
        """Return the name of the file of weights or of crops, which has the first eight digits of its checksum."""
        return f"{kind}-{getattr(self, f'{kind}_sha256')[:8]}.safetensors"


@dataclass(frozen=True)
class Run:
    """A run that has been loaded: its directory, the contents of its `run.json`, and its network."""

    directory: Path
    record: RunRecord
    network: Network
    taught_id: str | None = None
    """The `run_id` of the taught model whose heads the network has, if it has those of one."""

    @property
    def id(self) -> str:
        """A hash of the weights and thresholds, as 16 hexadecimal digits. Exported files store it as `run_id`."""
        return self.taught_id or compute_sha256(to_json([self.record.weights_sha256, self.record.thresholds]))[:16]

    def read_dataset(
        self,
        path: str | Path | None = None,
        *,
        camera: Camera | None = None,
        depth_unit_mm: float | None = None,
        recalibrating: bool = False,
    ) -> Dataset:
        """Read the dataset at `path`, or by default the one that the run was last calibrated on.

        `read_for_run` explains the other arguments.

        Raises:
            InputError: If the data is missing, has a class that the run lacks, or has another kind of depth image.
        """
        record, latest = self.record, self.record.calibration_data
        if (path := path or next(iter(latest.find_paths(self.directory)), None)) is None:
            what = "the run's data" if latest is record.data else "the data that the run was last calibrated on"
            raise InputError(f"{latest.path}: {what} is no longer there; say where it is with --data")
        dataset = read_for_run(
            path,
            self.directory,
            record.data,
            record.calibration,
            camera=camera,
            depth_unit_mm=depth_unit_mm,
            recalibrating=recalibrating,
        )
        if extra_classes := set(dataset.classes) - set(record.classes):
            raise InputError(f"{dataset.path}: the run has no class {', '.join(sorted(extra_classes))}")
        if (dataset.layout == "ocid") != (record.data.layout == "ocid"):
            raise InputError(f"{dataset.path}: OCID's colourised depth and raw depth cannot replace each other")
        return dataset

    def select_training_samples(self, dataset: Dataset) -> list[Sample]:
        """Return the samples of `dataset` that the network was trained on."""
        trained = set(self.record.data.splits["train"])
        return [sample for sample in dataset.samples if sample.digest in trained]

    def resolve_margin(self, dataset: Dataset) -> "Run":
        """Return this run with the margin around boxes that training really used.

        A requested margin applied only to crops that had a box.

        Raises:
            InputError: If the run has a margin, and `dataset` has crops without a box, to which it cannot be added.
        """
        record, margin = self.record, self.record.plan.preprocessing.margin
        if not margin:
            return self
        boxes = record.data.boxes or format_1.infer_boxes(record.data, self.directory, dataset, margin)
        record = replace(record, data=replace(record.data, boxes=boxes))
        if boxes not in (None, "all"):
            extent = "none of the training crops" if boxes == "none" else "only the crops that have a box"
            logger.warning(
                f"--margin {margin:g} applied to {extent}, so the run's margin is {record.preprocessing.margin:g}."
            )
        # If only some training crops had a box, the training data itself is still accepted. Other data needs boxes.
        if boxes == "all" or (boxes == "most" and not self.select_training_samples(dataset)):
            require_boxes(dataset.samples + dataset.unknown, margin, "train again without --margin")
        return Run(self.directory, record, self.network, self.taught_id)

    def load_crops(
        self, dataset: Dataset, split: Split, *, max_count: int | None = None, with_unknown: bool = False
    ) -> Crops:
        """Load a split's crops, preprocessed as they were for training. Raise `InputError` if the split is empty.

        `max_count` limits their number by sampling evenly. `with_unknown` includes crops of unknown objects.
        """
        samples = dataset.split(split, with_unknown=with_unknown)
        if not dataset.split(split):
            raise InputError(f"{dataset.path}: there are no {split} crops")
        selected = sample_evenly(samples, max_count) if max_count else samples
        return prepare_crops(
            dataset, selected, self.record.classes, self.record.preprocessing, in_memory=bool(max_count)
        )

    def save(self, contents: dict[TensorFile, bytes]) -> None:
        """Write these serialised tensor files and then `run.json`, and delete the files that they replace.

        A tensor file is named after its checksum, so an earlier run stays whole until `run.json` is replaced.
        """
        files = {self.directory / self.record.get_file_name(kind): content for kind, content in contents.items()}
        fields = msgspec.structs.asdict(self.record) | format_2_record.flatten_policy(self.record.policy)
        write_together(files | {self.directory / RECORD_FILE: to_json(fields)})
        for kind in contents:
            for path in set(self.directory.glob(f"{kind}-{'[0-9a-f]' * 8}.safetensors")) - files.keys():
                path.unlink()


def read_tensor_file(directory: Path, record: RunRecord, kind: TensorFile) -> bytes:
    """Return the content of a run's file of weights or of crops. Raise `InputError` if it is missing or damaged."""
    path = directory / record.get_file_name(kind)
    content = read_bytes(path, "a file of tensors")
    if compute_sha256(content) != getattr(record, f"{kind}_sha256"):
        raise InputError(f"{path}: damaged (its checksum is not the one in {RECORD_FILE})")
    return content


def check_is_run(directory: Path) -> None:
    """Raise `InputError` unless the directory holds a finished run."""
    if (directory / RECORD_FILE).exists():
        return
    if (directory / checkpoint.FILE_NAME).exists():
        raise InputError(f"{directory}: training is unfinished; repeat the train command to resume it")
    raise InputError(f"{directory}: not a run, as it has no {RECORD_FILE}")


def build_untrained_network(record: RunRecord) -> Network:
    """Return a network with the record's architecture, classes and thresholds, whose weights must then be loaded."""
    # Drawing the random initial weights must not change the caller's random state.
    with torch.random.fork_rng(devices=[]):
        classifier = RCFusion(record.plan.architecture, len(record.classes))
    centroids = torch.zeros(len(record.classes), classifier.feature_count)
    return Network(classifier, record.classes, centroids, record.thresholds)


def open_run(directory: str | Path, *, device: torch.device | None = None) -> Run:
    """Load a run's record and its network, which is put on `device` or by default on the CPU.

    Raises:
        InputError: If the directory holds no finished run, or the run is damaged or has a newer format.
    """
    directory = Path(directory)
    check_is_run(directory)
    path = directory / RECORD_FILE
    text = format_2_record.add_policy(read_text(path, "a list or record"), newest=FORMAT, path=path)
    record = from_versioned_json(text, RunRecord, newest=FORMAT, path=path)
    weights = read_tensor_file(directory, record, "weights")
    network = build_untrained_network(record)
    try:
        network.load_state_dict(safetensors.torch.load(weights))
    except (RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(f"{path}: its classes or architecture do not fit {record.get_file_name('weights')}") from error
    return Run(directory, record, network.to(device))


def load_run(folder: str | Path) -> Network:
    """Load the trained and calibrated network of a run.

    Args:
        folder: A directory that `train` wrote.

    Returns:
        A `torch.nn.Module` on the CPU and in eval mode, with the attributes `classes`, `centroids` and `thresholds`.
        Call it with float NCHW colour and normals in 0..1. `Network.forward` describes the shapes and the outputs.

    Raises:
        InputError: If the directory holds no finished run, or the run is damaged or has a newer format.
    """
    return open_run(folder).network


def select_held_out_split(dataset: Dataset) -> Split:
    """Return the split to report results on: `test`, or `calibration` with a warning if there are no test crops."""
    if dataset.split("test"):
        return "test"
    logger.warning("There are no test crops. Figures come from the calibration crops, and so may be too optimistic.")
    return "calibration"
