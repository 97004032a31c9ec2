"""What `record` and `collect` share: telling new crops from near-duplicates, and writing crops and their camera."""

import logging
import math
from collections import deque
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np

from edge_rgbd.errors import InputError
from edge_rgbd.files import write_atomically, write_together
from edge_rgbd.vision.camera import CAMERA_FILE, Camera, find_camera_file
from edge_rgbd.vision.crops import RawCrop
from edge_rgbd.vision.frame import SYNTHETIC_MARK, Frame
from edge_rgbd.vision.images import encode_pair

logger = logging.getLogger(__name__)

# A crop is a near-duplicate if its thumbnail differs from a recent one by less than `_MIN_MEAN_DIFFERENCE` grey levels
# on average. The last `_MAX_THUMBNAILS` saved crops count as recent.
_THUMBNAIL_PX = 16
_MIN_MEAN_DIFFERENCE = 4.0
_MAX_THUMBNAILS = 2000
# A file system allocates whole blocks. A quota keeps `_INDEX_BYTES` free for the labelling page and the camera file.
_BLOCK_BYTES, _INDEX_BYTES = 4096, 65536


class SeenCrops:
    """The thumbnails of one object's crops. Each one raises the difference that a new crop needs by `rise` levels."""

    def __init__(self, rise: float = 0.0) -> None:
        self._rise, self._thumbnails = rise, deque[np.ndarray](maxlen=_MAX_THUMBNAILS)

    def add(self, rgb: np.ndarray) -> bool:
        """Remember a crop and return True, unless it is a near-duplicate."""
        thumbnail = cv2.resize(rgb, (_THUMBNAIL_PX,) * 2, interpolation=cv2.INTER_AREA)
        min_difference = (_MIN_MEAN_DIFFERENCE + self._rise * len(self._thumbnails)) * thumbnail.size
        if any(cv2.norm(thumbnail, earlier, cv2.NORM_L1) < min_difference for earlier in reversed(self._thumbnails)):
            return False
        self._thumbnails.append(thumbnail)
        return True


class DiskQuota:
    """A limit of `max_mb` megabytes on a directory, including its present contents. It never deletes a file.

    Attributes:
        is_exhausted: Whether a request has been refused. Every later request is then refused too.
    """

    def __init__(self, directory: Path, max_mb: float) -> None:
        self._directory, self._max_mb, self.is_exhausted = directory, max_mb, False
        used_bytes = sum(_round_up_to_blocks(path.lstat().st_size) for path in directory.rglob("*"))
        self._free_bytes = max_mb * 1e6 - used_bytes - _INDEX_BYTES
        self.reserve_space([])

    def reserve_space(self, file_sizes: Iterable[int]) -> bool:
        """Count new files against the limit, and return whether they fit. Log a warning at the first refusal."""
        self._free_bytes -= sum(map(_round_up_to_blocks, file_sizes))
        if self._free_bytes < 0 and not self.is_exhausted:
            self.is_exhausted = True
            logger.warning(
                f"{self._directory} has reached the limit of {self._max_mb:g} MB, so no more crops are saved there. "
                "Detection continues. To save more, raise --max-save-mb or choose another directory."
            )
        return not self.is_exhausted


def _round_up_to_blocks(size_bytes: int) -> int:
    return math.ceil(size_bytes / _BLOCK_BYTES) * _BLOCK_BYTES


def get_crop_paths(directory: Path, number: int) -> tuple[Path, Path]:
    """Return the paths of the colour and the depth file of a numbered crop."""
    return directory / f"{number:05}.png", directory / f"{number:05}_depth.png"


def save_crop(directory: Path, number: int, crop: RawCrop, quota: DiskQuota | None = None) -> bool:
    """Write both files of a numbered crop losslessly, if they fit in `quota`. Return whether they were written."""
    contents = encode_pair(crop.rgb, crop.depth_mm)
    # The extra block is for the crop's share of its directory, and of the table, the page or the contact sheet.
    if quota and not quota.reserve_space([*map(len, contents), _BLOCK_BYTES]):
        return False
    write_together(dict(zip(get_crop_paths(directory, number), contents, strict=True)))
    return True


def claim_camera(root: Path, frame: Frame) -> None:
    """Write a frame's camera as the dataset's, if it has none. Mark the dataset as synthetic if the frame is.

    Raises:
        InputError: The focal length differs by more than 3% from that in the existing camera file.
    """
    if not (camera_file := find_camera_file(root)):
        write_atomically(root / CAMERA_FILE, frame.camera.to_yaml(*frame.depth_mm.shape[::-1]))
    elif abs((recorded := Camera.from_file(camera_file)).fx / frame.camera.fx - 1) > 0.03:
        raise InputError(
            f"{root} was recorded with {recorded}, but this camera is {frame.camera}; record into another directory"
        )
    if frame.synthetic:
        write_atomically(root / SYNTHETIC_MARK, b"Some or all of these crops were cut from rendered frames.\n")
