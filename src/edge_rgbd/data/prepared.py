"""Decode and preprocess a dataset's crops once, into the arrays that the network reads.

A crop is one object's part of a colour image and of its depth image. The network reads depth as normals: an RGB image
that encodes the surface normal at each pixel. A check is one test of the reject rule. Most checks are part of the
network's graph, but some run after it, on measurements of the raw crop.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby

import numpy as np

from edge_rgbd.console import map_in_threads, progress
from edge_rgbd.data.dataset import Dataset
from edge_rgbd.data.samples import UNKNOWN, Sample
from edge_rgbd.data.store import allocate_images
from edge_rgbd.errors import InputError, prefix_errors
from edge_rgbd.model_format.contract import EMBEDDING_OUTPUTS, Arrays, ClassRanges, Infer, Thresholds
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.model_format.stored_examples import get_max_examples_per_class
from edge_rgbd.rejection.check import Evidence
from edge_rgbd.rejection.fitting import Scores
from edge_rgbd.rejection.rule import apply_crop_checks, get_all_checks, measure_crops
from edge_rgbd.vision.camera import KINECT_V1, Camera
from edge_rgbd.vision.crops import Preprocessing, RawCrop, cut, fit_image, has_depth, prepare
from edge_rgbd.vision.images import read_color, read_pair

# The number of crops that one thread preprocesses at a time.
_CROPS_PER_TASK = 64
# The number of preprocessed crops that are read at a time when going through a whole set.
_CROPS_PER_BATCH = 256


@dataclass(frozen=True)
class Crops:
    """N preprocessed crops with their labels.

    In a large set, `rgb` and `normals` are backed by a file and support only indexing. Indexing the set with a slice or
    with row numbers returns those crops in memory.
    """

    rgb: np.ndarray
    """The colour images, uint8 [N, H, W, 3]."""
    normals: np.ndarray
    """The images of surface normals, uint8 [N, h, w, 3]."""
    labels: np.ndarray
    """The class indices, int64 [N]. An object that belongs to no class has -1."""
    measurements: Arrays = field(default_factory=dict)
    """What each check that runs after the graph measured on the raw crops, by the check's name."""

    @classmethod
    def concatenate(cls, parts: Sequence["Crops"]) -> "Crops":
        """Join several sets of crops that are in memory, with the measurements that all of them have."""
        arrays = _concatenate_arrays(
            [{"rgb": part.rgb, "normals": part.normals, "labels": part.labels} for part in parts]
        )
        return cls(**arrays, measurements=_concatenate_arrays([part.measurements for part in parts]))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: np.ndarray | slice) -> "Crops":
        return Crops(
            self.rgb[rows], self.normals[rows], self.labels[rows], {k: v[rows] for k, v in self.measurements.items()}
        )

    def subsample(self, max_count: int) -> "Crops":
        """Return at most `max_count` evenly spaced crops, in memory."""
        return self[select_evenly_spaced_rows(len(self), max_count)]

    def compute_outputs(self, infer: Infer, names: Sequence[str] | None = None) -> Arrays:
        """Run a network or a model on all crops, and return the outputs in `names`, or all but the embeddings."""
        outputs = (infer(self.rgb[rows], self.normals[rows]) for rows in self._iterate_batches("Classifying crops"))
        batches = [
            {name: part[name] for name in names or [x for x in part if x not in EMBEDDING_OUTPUTS]} for part in outputs
        ]
        return {name: np.concatenate([part.pop(name) for part in batches]) for name in list(batches[0])}

    def compute_decisions(self, infer: Infer, thresholds: Thresholds, class_ranges: ClassRanges) -> Arrays:
        """Return the outputs that the robot would act on, including the checks that run after the graph."""
        return apply_crop_checks(Evidence(self.compute_outputs(infer), self.measurements, class_ranges), thresholds)

    def compute_scores(self, infer: Infer, class_ranges: ClassRanges) -> Scores:
        """Run a network or a model on all crops, and return each check's values, for fitting thresholds."""
        evidence = Evidence(self.compute_outputs(infer), self.measurements, class_ranges)
        return Scores.from_evidence(evidence, self.labels, self.has_depth())

    def compute_examples(self, infer: Infer, model: ModelFile, is_calibration: np.ndarray) -> Arrays:
        """Run a model on all crops, and return them in the form of its stored examples, which `read_examples` gives."""
        embeddings = self.compute_outputs(infer, [name for name in EMBEDDING_OUTPUTS if name in model.outputs])
        measurements = {name: values for name, values in self.measurements.items() if name in model.info.thresholds}
        return (
            embeddings
            | measurements
            | {"labels": self.labels, "is_calibration": is_calibration, "has_depth": self.has_depth()}
        )

    def has_depth(self) -> np.ndarray:
        """Return bool [N]: whether each crop had enough depth readings to compute its normals."""
        return np.concatenate(
            [has_depth(self.normals[rows]) for rows in self._iterate_batches("Checking which crops have depth")]
        )

    def _iterate_batches(self, title: str) -> Iterator[slice]:
        starts = range(0, len(self), _CROPS_PER_BATCH)
        return (slice(start, start + _CROPS_PER_BATCH) for start in progress(starts, title, total=len(starts)))


@dataclass(frozen=True)
class RawCrops:
    """Labelled crops as the camera delivered them, and the settings that turn them into the network's inputs."""

    crops: list[RawCrop]
    labels: np.ndarray
    settings: Preprocessing

    def prepare(self) -> Crops:
        """Preprocess the crops, and let the checks that run after the graph measure them."""
        pairs = [prepare(crop.rgb, crop.depth_mm, crop.camera, self.settings) for crop in self.crops]
        rgb, normals = map(np.stack, zip(*pairs, strict=True))
        return Crops(rgb, normals, self.labels, measure_crops(self.crops, get_all_checks()))


def read_raw_crops(
    dataset: Dataset, samples: Sequence[Sample], classes: Sequence[str], settings: Preprocessing
) -> RawCrops:
    """Decode samples, and cut out each box with its margin. The dataset must have raw depth, so not OCID."""
    # A manifest usually lists one frame's boxes in consecutive rows, so caching the last frame is enough.
    read_frame, crops = lru_cache(maxsize=1)(read_pair), []
    for sample in samples:
        camera = dataset.get_camera(sample)
        images = read_frame(sample.color, sample.depth, unit_mm=dataset.get_depth_unit(sample))
        if sample.box:
            with prefix_errors(sample.color):
                check_frame_size(camera, images[0].shape)
                # A view would keep the whole frame in memory, so the crops are copied.
                images = (
                    cut(images[0], sample.box, settings.margin).copy(),
                    cut(images[1], sample.box, settings.margin).copy(),
                )
        crops.append(RawCrop(*images, camera))
    return RawCrops(crops, _encode_labels(samples, classes), settings)


def prepare_crops(
    dataset: Dataset,
    samples: Sequence[Sample],
    classes: Sequence[str],
    settings: Preprocessing,
    *,
    in_memory: bool = False,
) -> Crops:
    """Decode and preprocess samples, and label each with its index in `classes`.

    The images of a large set are kept in a temporary file, unless `in_memory` is true.
    """
    rgb, normals = (
        allocate_images(len(samples), side, in_memory=in_memory) for side in (settings.color_px, settings.normals_px)
    )

    def prepare_frame(frame: list[Sample]) -> Crops:
        raw = read_raw_crops(dataset, frame, classes, settings)
        with prefix_errors(frame[0].color):
            return raw.prepare()

    def fill_rows(start: int) -> Arrays:
        rows = slice(start, start + _CROPS_PER_TASK)
        if dataset.layout == "ocid":
            rgb[rows] = np.stack([fit_image(read_color(s.color), settings.color_px, settings) for s in samples[rows]])
            normals[rows] = np.stack(
                [fit_image(read_color(s.depth), settings.normals_px, settings) for s in samples[rows]]
            )
            return {}
        # Frames are processed one at a time, so that a thread never holds several large images.
        frames = (list(group) for _, group in groupby(samples[rows], lambda sample: sample.color))
        part = Crops.concatenate([prepare_frame(frame) for frame in frames])
        rgb[rows], normals[rows] = part.rgb, part.normals
        return part.measurements

    measurements = map_in_threads(fill_rows, range(0, len(samples), _CROPS_PER_TASK), "Preparing crops")
    return Crops(rgb, normals, _encode_labels(samples, classes), _concatenate_arrays(measurements))


def _encode_labels(samples: Sequence[Sample], classes: Sequence[str]) -> np.ndarray:
    return np.array([-1 if sample.label == UNKNOWN else classes.index(sample.label) for sample in samples], np.int64)


def _concatenate_arrays(parts: Sequence[Arrays]) -> Arrays:
    names = [name for name in (parts[0] if parts else ()) if all(name in part for part in parts)]
    return {name: np.concatenate([part[name] for part in parts]) for name in names}


def check_frame_size(camera: Camera, shape: tuple[int, ...]) -> None:
    """Raise `InputError` if the camera's intrinsics cannot belong to a frame of this shape.

    Without a camera file, a Kinect v1 is assumed. A smaller image may be part of its 640x480 frame, but a larger one
    shows that the assumption is wrong.
    """
    if camera is KINECT_V1 and (shape[0] > 480 or shape[1] > 640):
        raise InputError(f"a frame of {shape[1]}x{shape[0]} is not a Kinect v1's; give the intrinsics with --camera")
    camera.check_frame_size(shape)


def sample_evenly(samples: Sequence[Sample], max_count: int) -> list[Sample]:
    """Return at most `max_count` evenly spaced samples, so that each class keeps about its share of the total."""
    return [samples[row] for row in select_rows_by_label([sample.label for sample in samples], max_count)]


def select_rows_by_label(labels: Sequence[str], max_count: int) -> np.ndarray:
    """Return at most `max_count` rows, sorted by label and evenly spaced in that order."""
    return np.argsort(labels, kind="stable")[select_evenly_spaced_rows(len(labels), max_count)]


def select_example_rows(groups: Sequence[Hashable], class_count: int) -> np.ndarray:
    """Return the evenly spaced rows of each group, such as a class's training crops, that a model file stores."""
    rows_by_group: dict[Hashable, list[int]] = {}
    for row, group in enumerate(groups):
        rows_by_group.setdefault(group, []).append(row)
    max_count = get_max_examples_per_class(class_count)
    return np.array(
        [x[index] for x in rows_by_group.values() for index in select_evenly_spaced_rows(len(x), max_count)], int
    )


def select_evenly_spaced_rows(count: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced indices from 0 to `count - 1`."""
    return np.linspace(0, count - 1, min(count, max_count)).round().astype(np.int64)
