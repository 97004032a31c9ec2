"""Storage for preprocessed images: in memory, or in a temporary file if they would take too much memory."""

import math
import tempfile
import threading
import weakref
from typing import cast

import numpy as np

from edge_rgbd.files import get_cache_directory

# A larger array (over 256 MiB) goes to a temporary file.
_IN_MEMORY_BYTES = 2**28


def allocate_images(count: int, side: int, *, in_memory: bool) -> np.ndarray:
    """Return uninitialised storage for uint8 [count, side, side, 3], to be filled by assigning to slices.

    Unless `in_memory` is true, large storage is a file-backed object that supports only `shape`, `len` and indexing.
    """
    shape = (count, side, side, 3)
    if in_memory or math.prod(shape) <= _IN_MEMORY_BYTES:
        return np.empty(shape, np.uint8)
    return cast(np.ndarray, _OnDisk(shape))


class _OnDisk:
    """An array of images in a temporary file, accessed with ordinary reads and writes.

    A memory map would count towards the process's memory, and a full disk would kill the process with SIGBUS.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape, self._row_bytes = shape, math.prod(shape[1:])
        self._directory = get_cache_directory()
        self._directory.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.raw.close)

    def __len__(self) -> int:
        return self.shape[0]

    def __setitem__(self, rows: slice, images: np.ndarray) -> None:
        try:
            with self._lock:
                self._file.seek(rows.start * self._row_bytes)
                self._file.write(images.data)
                self._file.flush()
        except OSError as error:
            advice = f"{error.strerror}; set EDGE_RGBD_CACHE to a directory with room for the prepared crops"
            raise OSError(error.errno, advice, str(self._directory)) from error

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        """Read the images selected by a slice, or by an array of row numbers, into memory."""
        selected = range(len(self))[rows] if isinstance(rows, slice) else rows
        images = np.empty((len(selected), *self.shape[1:]), np.uint8)
        with self._lock:
            for image, row in zip(images, selected, strict=True):
                self._file.seek(int(row) * self._row_bytes)
                self._file.readinto(image.data)
        return images
