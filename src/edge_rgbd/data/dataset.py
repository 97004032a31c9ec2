"""Recognise a dataset's layout, list its crops, and give each one a split.

A crop is one object's part of a colour image and of its depth image. A run is a trained and calibrated network. It
identifies crops by their digests, which are hashes of their content.
"""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Literal

from edge_rgbd.console import map_in_threads
from edge_rgbd.data import bop, coco, ocid, tracks, washington, yolo
from edge_rgbd.data.class_directories import read_class_directories
from edge_rgbd.data.manifest import read_manifest
from edge_rgbd.data.samples import UNKNOWN, Contents, Sample, Split
from edge_rgbd.data.splits import assign_splits, split_unknown
from edge_rgbd.data.yolo_config import read_config
from edge_rgbd.errors import InputError
from edge_rgbd.files import compute_sha256, read_bytes
from edge_rgbd.limits import check_limit
from edge_rgbd.listing import find_entry, get_natural_key, list_entries, list_subdirectories
from edge_rgbd.vision.camera import CAMERA_FILE, KINECT_V1, Camera, find_camera_file, read_camera_info
from edge_rgbd.vision.frame import SYNTHETIC_MARK

logger = logging.getLogger(__name__)

Layout = Literal["manifest", "washington", "ocid", "folders", "tracks", "coco", "yolo", "bop"]

MANIFEST = "manifest.csv"

_CROPS_PER_HASH_TASK = 512


@dataclass(frozen=True)
class Dataset:
    """The crops of a dataset, with their camera. It holds their paths, not their images.

    Attributes:
        path: The directory or manifest that the user named.
        layout: How the files are arranged.
        samples: The crops of known classes.
        camera: The intrinsics for samples that have none of their own.
        depth_unit_mm: The millimetres per stored depth value, for samples that have no unit of their own. None means
            that the unit is inferred from each file.
        trial: The official split of the Washington dataset that was asked for, if any.
        synthetic: Whether edge-rgbd rendered the data.
        unknown: Crops of objects that belong to no class. They are used only for calibration and testing.
        camera_given: Whether the user gave `camera`, which then overrides a camera file beside the data.
    """

    path: Path
    layout: Layout
    samples: list[Sample]
    camera: Camera
    depth_unit_mm: float | None
    trial: int | None
    synthetic: bool
    unknown: list[Sample]
    camera_given: bool = False

    @cached_property
    def classes(self) -> list[str]:
        """The class names in natural order, so that `2` comes before `10`."""
        return sorted({sample.label for sample in self.samples}, key=get_natural_key)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the digest, split and label of every known crop. It does not depend on paths or order."""
        return compute_sha256("\n".join(sorted(f"{s.digest} {s.split} {s.label}" for s in self.samples)).encode())

    @property
    def camera_key(self) -> dict[str, object]:
        """The camera's fields that go into stored hashes. They must not change when `Camera` gains a field."""
        return {name: getattr(self.camera, name) for name in ("fx", "fy", "cx", "cy", "name")}

    def get_camera(self, sample: Sample) -> Camera:
        """Return a sample's own camera, or else the dataset's."""
        return sample.camera or self.camera

    def get_depth_unit(self, sample: Sample) -> float | None:
        """Return the size of one step in a sample's depth file, in millimetres, or None for the default."""
        return sample.depth_unit_mm or self.depth_unit_mm

    def assign_splits(self, known_splits: Mapping[str, Split] | None = None) -> "Dataset":
        """Return a copy in which every crop has a split.

        `known_splits` maps digests to splits and overrides all other splits, so that a crop that a run was trained on
        stays a training crop.
        """
        unknown = split_unknown(self.unknown, known_splits or {})
        return replace(self, samples=assign_splits(self.samples, known_splits or {}), unknown=unknown)

    def hold_out_classes(self, classes: Sequence[str]) -> "Dataset":
        """Return a copy in which the crops of these classes are unknown objects in the test split."""
        if missing := set(classes) - set(self.classes):
            raise InputError(f"{self.path}: no class {', '.join(sorted(missing))} to hold out")
        held_out = [replace(s, label=UNKNOWN, split="test") for s in self.samples if s.label in classes]
        known = [s for s in self.samples if s.label not in classes]
        return replace(self, samples=known, unknown=self.unknown + held_out)

    def split(self, name: Split, *, with_unknown: bool = False) -> list[Sample]:
        """Return the samples of one split. `with_unknown` adds its objects that belong to no class."""
        samples = self.samples + self.unknown if with_unknown else self.samples
        return [sample for sample in samples if sample.split == name]


@dataclass(frozen=True)
class Listing:
    """A dataset's crops with their digests, before they are given a camera and splits."""

    path: Path
    layout: Layout
    root: Path
    samples: list[Sample]
    trial: int | None

    def build_dataset(
        self, *, camera: Camera | None = None, depth_unit_mm: float | None = None, default_camera: Camera | None = None
    ) -> Dataset:
        """Choose the camera. Each crop keeps the split that the data names, if any.

        The camera is the first that exists of `camera`, a camera file beside the data, `default_camera`, and the
        layout's usual camera.
        """
        origin, given = "from --camera", camera is not None
        # What the user gives overrides the camera and the depth unit that BOP states for each frame.
        listed = [replace(x, camera=None) if camera and x.camera else x for x in self.samples]
        listed = [replace(x, depth_unit_mm=None) if depth_unit_mm and x.depth_unit_mm else x for x in listed]
        if camera is None:
            if listed[0].camera:
                camera, origin = listed[0].camera, "as the dataset states"
            elif file := find_camera_file(self.root) or find_camera_file(_get_directory(self.path)):
                info, origin = read_camera_info(file), f"from {file}"
                camera = Camera.from_info(info, rectified=False)
                depth_unit_mm = info.depth_unit_mm if depth_unit_mm is None else depth_unit_mm
            elif default_camera:
                camera, origin = default_camera, "as recorded in the run or the model"
            elif self.layout == "washington":
                camera, origin = washington.CAMERA, "that of the Washington dataset"
            else:
                camera, origin = KINECT_V1, f"that of a Kinect v1, as there is no --camera or {CAMERA_FILE}"
        logger.info(
            f"Found {len(self.samples)} crops in the {self.layout} layout. The focal length is {camera.fx:g} px, "
            f"{origin}."
        )
        unknown = [s for s in listed if s.label == UNKNOWN]
        samples = [s for s in listed if s.label != UNKNOWN]
        synthetic = (self.root / SYNTHETIC_MARK).is_file()
        return Dataset(self.path, self.layout, samples, camera, depth_unit_mm, self.trial, synthetic, unknown, given)


def read_dataset(
    path: str | Path,
    *,
    camera: Camera | None = None,
    depth_unit_mm: float | None = None,
    trial: int | None = None,
    default_camera: Camera | None = None,
    every_class: bool = False,
) -> Dataset:
    """List the crops of a directory or manifest, each with its split. No image is decoded yet.

    Args:
        path: A dataset directory, a CSV manifest, a COCO file or YOLO's `data.yaml`.
        camera: Intrinsics that override a camera file beside the data.
        depth_unit_mm: The millimetres per stored depth value. By default, it is inferred from each file.
        trial: Which official split of the Washington dataset to use.
        default_camera: The intrinsics to use if there is neither `camera` nor a camera file.
        every_class: Whether a class without a usable crop is an error. Otherwise it is skipped with a warning.

    Raises:
        InputError: The path holds no usable dataset, or `trial` was given for another layout.
    """
    listing = list_crops(path, trial=trial, every_class=every_class)
    if trial is not None and listing.layout != "washington":
        raise InputError(
            f"{listing.path}: --trial is for the Washington layout, and this is the {listing.layout} layout"
        )
    return listing.build_dataset(
        camera=camera, depth_unit_mm=depth_unit_mm, default_camera=default_camera
    ).assign_splits()


def list_crops(path: str | Path, *, trial: int | None = None, every_class: bool = False) -> Listing:
    """Recognise the layout, list the crops and compute their digests. Only the Washington layout uses `trial`."""
    path = Path(path).absolute()
    if not path.exists():
        raise InputError(f"{path}: no such directory or manifest")
    layout, found = _detect_layout(path)
    root = _get_directory(found)
    match layout:
        case "manifest":
            contents = read_manifest(found)
        case "washington":
            contents = washington.read_washington(root)
        case "ocid":
            contents = ocid.read_ocid(root)
        case "tracks":
            contents = Contents(tracks.read_tracks(root))
        case "coco":
            root, contents = coco.find_root(found), coco.read_coco(found)
        case "yolo":
            config = read_config(found)
            root, contents = config.roots[0], yolo.read_yolo(config)
        case "bop":
            contents = bop.read_bop(root)
        case "folders":
            contents = read_class_directories(root)
    contents.report_missing(found, every_class=every_class)
    samples = washington.apply_trial(root, contents.samples, trial) if layout == "washington" else contents.samples
    # A user who names only the `test` directory of a public dataset wants to train on it or to score all of it.
    if layout in ("coco", "yolo", "bop") and len({sample.split for sample in samples}) == 1:
        samples = [replace(sample, split=None) for sample in samples]
    if not samples:
        raise InputError(
            f"{path}: no crops found; expected a {MANIFEST}, a directory per class of NAME.png and "
            "NAME_depth.png, a directory from `collect`, or the COCO, YOLO, BOP, Washington or OCID layout"
        )
    check_limit(len({sample.label for sample in samples} - {UNKNOWN}), "classes", path)
    parts = [samples[start : start + _CROPS_PER_HASH_TASK] for start in range(0, len(samples), _CROPS_PER_HASH_TASK)]
    samples = [sample for part in map_in_threads(_add_digests, parts, "Listing crops") for sample in part]
    return Listing(path, layout, root, samples, trial if layout == "washington" else None)


def find_manifest(directory: Path) -> Path | None:
    """Return the directory's manifest, or None.

    `manifest.csv.csv` counts too, because Windows hides extensions and people then type them twice.
    """
    return find_entry(directory, MANIFEST, f"{MANIFEST}.csv")


def _get_directory(path: Path) -> Path:
    return path.parent if path.is_file() else path


def _detect_layout(path: Path) -> tuple[Layout, Path]:
    """Return the layout and the path to read it from, which is a file or the root directory of the dataset."""
    if path.is_file():
        if tracks.is_collected(path.parent) and path.name.lower() == tracks.TABLE_FILE:
            return "tracks", path
        by_suffix: dict[str, Layout] = {".json": "coco", ".yaml": "yolo", ".yml": "yolo"}
        return by_suffix.get(path.suffix.lower(), "manifest"), path
    if manifest := find_manifest(path):
        return "manifest", manifest
    if tracks.is_collected(path):
        return "tracks", path
    if bop.find_scenes(path):
        return "bop", path
    # A directory with a single entry encloses the dataset, even if that entry is named like a split.
    if coco.find_coco_files(path, max_depth=2 if list_entries(path)[1:] else 0):
        return "coco", path
    if names := yolo.find_config_file(path):
        return "yolo", names
    if (path / ocid.LISTS).is_dir():
        return "ocid", path
    if washington.is_washington(path):
        return "washington", path
    if len(subdirectories := list_subdirectories(path)) != 1:
        return "folders", path
    # A single subdirectory contains the dataset, unless it is the only class that `record` has written so far.
    # `record` leaves a camera file beside its classes, which tells the two cases apart.
    layout, found = _detect_layout(subdirectories[0])
    return ("folders", path) if layout == "folders" and find_camera_file(path) else (layout, found)


def _add_digests(samples: list[Sample]) -> list[Sample]:
    """Return the samples with their digests. Consecutive samples from one frame share one read of its files."""
    digested = []
    for (color, depth), frame_samples in groupby(samples, lambda sample: (sample.color, sample.depth)):
        files_hash = hashlib.sha256(read_bytes(color, "an image file") + read_bytes(depth, "an image file"))
        for sample in frame_samples:
            digest, camera = files_hash.copy(), sample.camera
            digest.update(str(tuple(sample.box or ())).encode())
            # The same pixels count as a different crop if the sample has another focal length or depth unit.
            if camera or sample.depth_unit_mm:
                digest.update(str((camera and (camera.fx, camera.fy), sample.depth_unit_mm)).encode())
            digested.append(replace(sample, digest=digest.hexdigest()[:16]))
    return digested
