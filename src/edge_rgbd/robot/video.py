"""Save the results as an annotated video."""

import errno
import os
import shutil
import tempfile
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np

from edge_rgbd.errors import InputError
from edge_rgbd.listing import to_utf8_path
from edge_rgbd.robot.loop import Result, Sink
from edge_rgbd.robot.pictures import picture_of, with_banner
from edge_rgbd.sources.events import Stall

_CODECS = {".mp4": "mp4v", ".mkv": "mp4v", ".avi": "MJPG"}
_FRAMES_PER_S = 30
# A video plays only if the encoder's buffer and the index of its frames are written when it is closed. These two sizes
# say how much disk space to reserve for that.
_CLOSING_BYTES = 2**19
_INDEX_BYTES_PER_FRAME = 32


class Video(Sink):
    """An output that writes each frame, with its detections, to a video that plays at 30 frames a second.

    OpenCV does not report a failed write. So disk space is reserved for closing the file, the video is ended before
    the disk is full, and the finished file is checked.

    Raises:
        InputError: If the file type is not supported, or the file exists and `overwrite` is false.
    """

    def __init__(self, path: Path, *, overwrite: bool = False) -> None:
        if path.suffix.lower() not in _CODECS:
            raise InputError(f"{path}: the video's file name must end in one of {', '.join(_CODECS)}")
        self._path, self._name = path, to_utf8_path(path)
        if path.exists() and not overwrite:
            raise InputError(f"{path} exists; choose another name, or pass --overwrite")
        self._writer: cv2.VideoWriter | None = None
        self._reserved_space: BinaryIO | None = None
        self._size, self._frame_count = (0, 0), 0

    def result(self, result: Result) -> None:
        """Add the frame with its detections, or with its status if that is not `ok`."""
        if result.frame is None:
            self._write_blank(result.status)
        else:
            self._write(picture_of(result))

    def stall(self, stall: Stall) -> None:
        """Add a black frame with the banner `no camera`."""
        self._write_blank("no camera")

    def close(self) -> None:
        """Finish the file, and raise `OSError` if it is incomplete."""
        if self._reserved_space:
            self._reserved_space.close()
        if self._writer:
            self._writer.release()
            if not self._is_complete():
                raise OSError(errno.EIO, "the video was not written in full; check the disk", str(self._path))

    def _write_blank(self, text: str) -> None:
        """Add a black frame with a banner, unless no frame has set the video's size yet."""
        if self._writer:
            self._write(with_banner(np.zeros((*self._size[::-1], 3), np.uint8), text))

    def _write(self, rgb: np.ndarray) -> None:
        """Add one frame. Raise `OSError` instead if the disk is nearly full."""
        if self._reserved_space is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._reserved_space = tempfile.TemporaryFile(buffering=0, dir=self._path.parent)  # noqa: SIM115
            self._reserved_space.write(bytes(_CLOSING_BYTES))
        if shutil.disk_usage(self._path.parent).free < _CLOSING_BYTES + rgb.size // 2:
            message = f"{os.strerror(errno.ENOSPC)}, so the video ends after {self._frame_count} frames"
            raise OSError(errno.ENOSPC, message, str(self._path))
        self._reserved_space.write(bytes(_INDEX_BYTES_PER_FRAME))
        self._writer = self._writer or self._open(rgb.shape[1], rgb.shape[0])
        # Resize to the first frame's size, because the writer silently skips a frame of any other size.
        self._writer.write(cv2.resize(cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), self._size))
        self._frame_count += 1

    def _open(self, width: int, height: int) -> cv2.VideoWriter:
        self._size = width, height
        codec = cv2.VideoWriter.fourcc(*_CODECS[self._path.suffix.lower()])
        writer = cv2.VideoWriter(self._name, codec, _FRAMES_PER_S, self._size)
        if not writer.isOpened():
            raise InputError(f"{self._path}: OpenCV cannot write a video there")
        return writer

    def _is_complete(self) -> bool:
        """Tell whether the file states the right frame count. That is written last, so a truncated file does not."""
        if not self._path.is_file():
            return False
        video = cv2.VideoCapture(self._name)
        count = video.get(cv2.CAP_PROP_FRAME_COUNT)
        video.release()
        return count == self._frame_count
