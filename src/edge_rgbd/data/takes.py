"""Add recorded crops to a dataset, in the layout that `train` reads. No existing crop is overwritten.

A crop is one object's part of a colour image and of its depth image. A take is one recording of one object.
"""

import itertools
import re
import unicodedata
from pathlib import Path

import cv2
import numpy as np

from edge_rgbd.data.dataset import MANIFEST, find_manifest
from edge_rgbd.data.saving import DiskQuota, SeenCrops, claim_camera, save_crop
from edge_rgbd.data.tracks import is_collected
from edge_rgbd.errors import InputError
from edge_rgbd.files import write_atomically
from edge_rgbd.finding.region import Region
from edge_rgbd.vision.frame import Frame
from edge_rgbd.vision.pairs import KIND_DIRECTORIES

# The dataset reader could mistake directories with these names for image types or splits.
_RESERVED_LABELS = (*KIND_DIRECTORIES, "train", "test")
# The contact sheet is one image with a numbered tile for each crop, for checking a take by eye.
_TILE_PX, _COLUMN_COUNT, _MAX_TILES = 96, 12, 600


def check_label(label: str) -> str:
    """Return a label trimmed and in Unicode NFC form. Raise `InputError` if it cannot name a class directory."""
    label = unicodedata.normalize("NFC", label.strip())
    if (
        not label
        or label.startswith(".")
        or re.search(r'[/\\:*?"<>|\x00-\x1f]', label)
        or label.lower() in _RESERVED_LABELS
    ):
        raise InputError(f"{label!r} cannot name a class's directory; choose another --label")
    return label


class Take:
    """Saves one recording of one object to `DATA/LABEL/take-N/`, which `train` treats as one group when splitting.

    Attributes:
        directory: The directory of the take, or None until the first crop is saved.
        count: The number of crops saved so far.
    """

    def __init__(self, root: Path, label: str, quota: DiskQuota | None = None) -> None:
        if find_manifest(root):
            raise InputError(
                f"{root} has a {MANIFEST}, which would not list the new crops; record into another directory"
            )
        if is_collected(root):
            raise InputError(
                f"{root} was written by `collect`, and only its tracks are read; record into another directory"
            )
        self.root, self.label = root, check_label(label)
        self.directory: Path | None = None
        self.count = 0
        self._seen, self._quota = SeenCrops(), quota
        self._tiles: list[np.ndarray] = []

    def add(self, frame: Frame, region: Region) -> bool:
        """Save a region's upright crop, unless it is a near-duplicate or over the quota. Return True if saved."""
        if self._quota and self._quota.is_exhausted:
            return False
        crop = region.crop(frame)
        if not self._seen.add(crop.rgb):
            return False
        self.directory = self.directory or self._create_directory(frame)
        if not save_crop(self.directory, self.count, crop, self._quota):
            return False
        if len(self._tiles) < _MAX_TILES:
            self._tiles.append(_draw_tile(crop.rgb, self.count))
        self.count += 1
        return True

    def finish(self) -> Path | None:
        """Write the contact sheet and return its path, or None if no crop was saved.

        The sheet goes in the dataset's root directory, where no reader mistakes it for a crop.
        """
        if self.directory is None or not self._tiles:
            return None
        column_count = min(len(self._tiles), _COLUMN_COUNT)
        tiles = self._tiles + [np.zeros_like(self._tiles[0])] * (-len(self._tiles) % column_count)
        sheet = np.vstack(
            [np.hstack(tiles[start : start + column_count]) for start in range(0, len(tiles), column_count)]
        )
        path = self.root / f"{self.label} {self.directory.name}.jpg"
        write_atomically(path, cv2.imencode(".jpg", sheet)[1].tobytes())
        return path

    def _create_directory(self, frame: Frame) -> Path:
        """Create the next free take directory."""
        claim_camera(self.root, frame)
        for number in itertools.count(1):
            directory = self.root / self.label / f"take-{number}"
            try:
                directory.mkdir(parents=True)
                break
            except FileExistsError:
                continue
        return directory


def _draw_tile(rgb: np.ndarray, number: int) -> np.ndarray:
    """Return a crop's BGR tile for the contact sheet, with its number in the corner."""
    tile = cv2.resize(cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), (_TILE_PX,) * 2, interpolation=cv2.INTER_AREA)
    tile[:14, :30] = 0
    cv2.putText(tile, str(number), (2, 11), cv2.FONT_HERSHEY_SIMPLEX, 0.4, (255, 255, 255))
    return tile
