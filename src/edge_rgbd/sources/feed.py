"""Open a camera or a recording as an iterable of frames.

Every frame of a recording is delivered. A live camera delivers only its newest frame, and is reopened if it stalls.
"""

import logging
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from edge_rgbd.errors import InputError, UnavailableError
from edge_rgbd.sources.drivers import Driver
from edge_rgbd.sources.events import BadFirstFrameError, BadFrame, Event, Stall, Unpaired
from edge_rgbd.sources.repair import format_repair_hint
from edge_rgbd.sources.settings import Settings
from edge_rgbd.vision.frame import Frame

logger = logging.getLogger(__name__)

# A live camera has stalled when it has sent no frame for this long.
STALL_S = 1.0
# A newly started driver has this long to send its first frame before it is restarted.
_START_UP_TIMEOUT_S = 10.0
# A driver has this long to release the camera before its process is killed.
_SHUTDOWN_TIMEOUT_S = 1.0
_PIPE_BYTES = 2**20


class Source:
    """The iterable of frames that `open_source` returns. As a context manager, it releases the camera or the file.

    It yields a `Stall` about every second while a live camera sends nothing, and a `BadFrame` for an unusable frame.
    If the very first frame is bad, iterating raises `InputError` instead.

    Attributes:
        live: Whether this is a camera, not a recording.
        unpaired: How many colour or depth images have had no match in the other stream so far.
        skipped: How many frames a live camera has replaced with newer ones before they were read.
    """

    def __init__(self, *, live: bool) -> None:
        self.live, self.unpaired, self.skipped = live, 0, 0
        self._has_good_frame = False

    @property
    def dropped(self) -> int:
        """The number of frames that were never delivered, with each unpaired image counted as one."""
        return self.skipped + self.unpaired

    def __iter__(self) -> Iterator[Frame | Stall]:
        for item in self._read_items():
            if isinstance(item, BadFrame) and not self._has_good_frame:
                raise BadFirstFrameError(item)
            self._has_good_frame |= isinstance(item, Frame)
            yield item

    def _read_items(self) -> Iterator[Frame | Stall]:
        raise NotImplementedError

    def close(self) -> None:
        """Release the camera or the file."""
        raise NotImplementedError

    def __enter__(self) -> "Source":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_source(source: str | Path, **settings: Any) -> Source:
    """Open a camera or a recording.

    Args:
        source: `kinect[:N]`, `azure-kinect[:N]`, `realsense[:SERIAL]` or `ros` for a live camera. For a recording, the
            path of a ROS bag, an Azure Kinect `.mkv` file or a directory of frames, or `realsense:FILE`.
        **settings: The fields of `Settings`: `camera`, `rectified`, `depth_unit_mm`, `color_topic`, `depth_topic`,
            `assume_aligned`, `target_frame`, `ignore_gravity` and `ros_args`.

    Returns:
        An iterable of `Frame`, `Stall` and `BadFrame` objects. Use it as a context manager to release the camera or the
        file.

    Raises:
        InputError: If `source` is neither a camera's name nor a recording. Iterating raises it if the recording cannot
            be read, or if the first frame is bad.
        UnavailableError: While iterating, if the driver is not installed or the camera cannot be opened.
    """
    driver = Driver.from_source(str(source))
    if (target := settings.get("target_frame")) and driver.module not in ("ros", "bag"):
        raise InputError(
            f"--target-frame {target}: there is no transform from the camera's frame to {target!r}, because only "
            "--source ros and ROS bags have TF"
        )
    return (LiveSource if driver.live else Recording)(driver, Settings(**settings))


class Recording(Source):
    """A source that reads a file or a directory, and delivers every frame."""

    def __init__(self, driver: Driver, settings: Settings) -> None:
        super().__init__(live=False)
        # Microsoft's SDK aborts the process on some damaged files.
        is_isolated = driver.module == "azure_kinect"
        self._events = _read_in_child_process(driver, settings) if is_isolated else driver.read_frames(settings)

    def _read_items(self) -> Iterator[Frame | Stall]:
        for event in self._events:
            if isinstance(event, Unpaired):
                self.unpaired += event.images
            else:
                yield event

    def close(self) -> None:
        """Close the file."""
        self._events.close()


def _start_driver(driver: Driver, settings: Settings) -> "subprocess.Popen[bytes]":
    """Start a child process that runs a driver."""
    command = [sys.executable, "-m", "edge_rgbd.sources.capture"]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pipesize=_PIPE_BYTES)
    assert process.stdin
    pickle.dump((driver, settings), process.stdin)
    process.stdin.flush()
    return process


def _receive_items(process: "subprocess.Popen[bytes]") -> Iterator[Any]:
    """Yield what a driver's process sends until it ends, and log its log records."""
    assert process.stdout
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            if isinstance(item := pickle.load(process.stdout), logging.LogRecord):
                logging.getLogger(item.name).log(item.levelno, item.getMessage())
            else:
                yield item


def _read_in_child_process(driver: Driver, settings: Settings) -> Generator[Event, None, None]:
    """Yield every event of a recording, and raise `InputError` if its driver crashes."""
    with _start_driver(driver, settings) as process:
        try:
            for item in _receive_items(process):
                if isinstance(item, Exception):
                    raise item
                yield item
            if exit_code := process.wait():
                hint = format_repair_hint(Path(driver.address))
                raise InputError(f"{driver.address} cannot be read: its reader exited with {exit_code}. {hint}")
        finally:
            process.kill()


class _CaptureProcess:
    """A child process that runs a camera's driver, and a thread that keeps its newest frame and counts dropped ones.

    Attributes:
        changed: The condition that guards the other attributes, and is notified when they change.
        newest: The newest frame, until it is taken.
        failure: The error that ended the driver, if it has ended.
        settings: The settings for a restart. A driver updates them with what it has chosen automatically.
        has_received: Whether any frame has arrived.
        last_frame_at: The `time.monotonic()` of the last frame, or of the start if there has been none.
    """

    def __init__(self, driver: Driver, settings: Settings, source: Source) -> None:
        self.settings, self._source = settings, source
        self.changed = threading.Condition()
        self.newest: Frame | BadFrame | None = None
        self.failure: Exception | None = None
        self.has_received = False
        self.last_frame_at = time.monotonic()
        self._process = _start_driver(driver, settings)
        self._reader = threading.Thread(target=self._store_items, daemon=True)
        self._reader.start()

    def _store_items(self) -> None:
        for item in chain(_receive_items(self._process), [UnavailableError("the camera's driver stopped")]):
            with self.changed:
                if isinstance(item, Unpaired):
                    self._source.unpaired += item.images
                elif isinstance(item, Settings):
                    self.settings = item
                elif isinstance(item, Frame | BadFrame):
                    self._source.skipped += self.newest is not None
                    self.newest, self.has_received, self.last_frame_at = item, True, time.monotonic()
                else:
                    self.failure = self.failure or item
                self.changed.notify()

    def take_frame(self, timeout_s: float) -> Frame | BadFrame | None:
        """Wait for a frame and remove it. Return None on a timeout or a failure, or if it is `STALL_S` old."""
        with self.changed:
            self.changed.wait_for(lambda: self.newest or self.failure, timeout_s)
            frame, self.newest = self.newest, None
            return frame if time.monotonic() - self.last_frame_at < STALL_S else None

    def close(self) -> None:
        """Ask the process to stop, and kill it if it does not stop in time."""
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SHUTDOWN_TIMEOUT_S)
        self._process.kill()
        self._reader.join()
        self._process.communicate()


class LiveSource(Source):
    """A source that delivers a camera's newest frame, and restarts the driver's process when the camera stalls."""

    def __init__(self, driver: Driver, settings: Settings) -> None:
        super().__init__(live=True)
        self._driver = driver
        self._capture: _CaptureProcess | None = _CaptureProcess(driver, settings, self)

    def _read_items(self) -> Iterator[Frame | Stall]:
        has_delivered = stalled = False
        while capture := self._capture:
            previously_unpaired = self.unpaired
            if frame := capture.take_frame(STALL_S):
                if stalled:
                    logger.info("The camera is delivering frames.")
                has_delivered, stalled = True, False
                yield frame
                continue

            # Restarting does not help if the driver failed before its first frame, which means a faulty set-up, or if
            # the settings are wrong.
            if capture.failure and (not has_delivered or isinstance(capture.failure, InputError)):
                raise capture.failure
            silent_s = time.monotonic() - capture.last_frame_at
            reason = str(capture.failure or f"no frame for {silent_s:.0f} s")
            if self.unpaired > previously_unpaired and not capture.failure:
                reason += ", as colour and depth do not arrive with matching time stamps"
            if not stalled:
                state = "The camera has stalled, and will be reopened" if has_delivered else "Waiting for the camera"
                logger.warning(f"{state} ({reason}).")
            stalled = True
            yield Stall(reason)
            if self._capture and (capture.failure or capture.has_received or silent_s > _START_UP_TIMEOUT_S):
                capture.close()
                # Opening an unplugged camera fails immediately, so pause to avoid a busy loop.
                time.sleep(0 if capture.has_received else STALL_S / 2)
                self._capture = _CaptureProcess(self._driver, capture.settings, self)

    def close(self) -> None:
        """Stop the driver's process, which releases the camera and ends the iteration."""
        capture, self._capture = self._capture, None
        if capture:
            capture.close()
