"""Measure a model's latency, load time and memory on each backend, for `edge-rgbd bench`."""

import itertools
import logging
import multiprocessing
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import cv2
import numpy as np

from edge_rgbd.console import show_messages, shows_messages
from edge_rgbd.errors import GateError, InputError, UnavailableError
from edge_rgbd.hardware import describe_machine, peak_memory_mb
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.runtime.backends import check_backend_name, get_suitable_backends
from edge_rgbd.runtime.bench.timing import Latency, time_interleaved
from edge_rgbd.runtime.parity.compare import describe_environment
from edge_rgbd.runtime.parity.examples import FILE_NAME, Examples
from edge_rgbd.runtime.recognizer import Recognizer

logger = logging.getLogger(__name__)

# The side, in pixels, of the synthetic raw crop on which preprocessing is timed.
_STAGE_CROP_PX = 100
# Timed calls cycle through this many different input batches.
_DISTINCT_BATCHES = 8


@dataclass(frozen=True)
class BatchResult:
    """The inference latency and throughput at one batch size."""

    batch: int
    latency: Latency
    crops_per_s: float


@dataclass(frozen=True)
class BackendResult:
    """The measurements of one backend.

    Attributes:
        backend: The backend's name.
        details: Its versions and device.
        load_ms: The time to load the model. It excludes building a TensorRT engine.
        peak_memory_mb: The peak host memory of the whole process, or None if the system does not report it.
        batches: The results at each batch size.
        stages: The latency for one crop of the `Recognizer` methods `prepare` (preprocessing), `run` (inference),
            `predict` (inference and reading its outputs) and `classify` (all of those).
    """

    backend: str
    details: dict[str, str]
    load_ms: float
    peak_memory_mb: float | None
    batches: list[BatchResult]
    stages: dict[str, Latency]


@dataclass(frozen=True)
class BenchReport:
    """The result of `bench`.

    Attributes:
        model_sha256: The model file's hash.
        inputs: Where the timed inputs came from.
        stage_crop: The size and the origin of the raw crop on which the stages were timed.
        machine: The hardware and the software versions.
        backends: The results of each backend that ran, in the order in which `auto` tries them.
        skipped: The reason why each other backend could not run.
    """

    model_sha256: str
    inputs: str
    stage_crop: str
    machine: dict[str, str]
    backends: list[BackendResult]
    skipped: dict[str, str]
    kind: Literal["bench"] = "bench"

    def check_budget(self, max_p99_ms: float) -> None:
        """Raise `GateError` if the 99th percentile latency of `classify` is over the limit.

        Only the first backend is checked, since that is the one that `auto` chooses.
        """
        first = self.backends[0]
        if not (p99_ms := first.stages["classify"].p99_ms) <= max_p99_ms:
            raise GateError(f"p99 from crop to result on {first.backend} is {p99_ms:.2f} ms, over {max_p99_ms:g} ms")


def bench(
    path: str | Path,
    *,
    backend: str = "all",
    batches: Sequence[int] = (1, 8),
    seconds: float = 2.0,
    crop: tuple[np.ndarray, np.ndarray] | None = None,
) -> BenchReport:
    """Time a model. Each backend runs in a new process, so that its load time and memory are measured alone.

    Args:
        path: The model file, or its directory.
        backend: The name of one backend, or `all` for every one that suits the model.
        batches: The batch sizes to time.
        seconds: How long to time each batch size and each stage.
        crop: A raw colour crop and its depth in millimetres, to time the stages on. The default is synthetic.
    """
    if backend != "all":
        check_backend_name(backend)
    if not batches or min(batches) < 1 or not seconds > 0:
        raise InputError("batch sizes and seconds must be positive")
    model = ModelFile.read(path)
    if (examples_path := model.path.with_name(FILE_NAME)).exists():
        clean = Examples.read(examples_path, model).sets["clean"]
        max_count = _DISTINCT_BATCHES * max(batches)
        inputs, origin = (clean.rgb[:max_count], clean.normals[:max_count]), f"clean crops of {FILE_NAME}"
    else:
        inputs, origin = model.decode_probes(), "the model's synthetic probes"
    raw = crop or _make_synthetic_crop(inputs[0][0])
    stage_crop = f"{raw[0].shape[1]}x{raw[0].shape[0]}, {'as given' if crop else 'with synthetic depth'}"

    results, skipped = [], {}
    for name in get_suitable_backends(model.info.target) if backend == "all" else (backend,):
        try:
            measure = partial(_measure, model.path, name, inputs, raw, batches, seconds)
            results.append(_run_in_new_process(measure, name))
        except (UnavailableError, GateError) as error:
            if backend != "all":
                raise
            skipped[name] = str(error)
    if not results:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in skipped.items())
        raise UnavailableError(f"no backend can run {model.path} here ({reasons})")
    return BenchReport(model.sha256, origin, stage_crop, describe_machine() | describe_environment(), results, skipped)


def _run_in_new_process(measure: Callable[[], BackendResult], backend: str) -> BackendResult:
    initializer = show_messages if shows_messages() else None
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer) as pool:
        try:
            return pool.submit(measure).result()
        except BrokenProcessPool as error:
            raise UnavailableError(f"the process that measured {backend} crashed or was killed") from error


def _measure(
    path: Path,
    backend: str,
    inputs: tuple[np.ndarray, np.ndarray],
    raw: tuple[np.ndarray, np.ndarray],
    batches: Sequence[int],
    seconds: float,
) -> BackendResult:
    if backend == "tensorrt":
        # Build and check the engine first. That happens only once, so it should not count as load time.
        Recognizer(path, backend).close()
    started = time.perf_counter()
    with Recognizer(path, backend) as recognizer:
        load_ms = 1000 * (time.perf_counter() - started)
        logger.info(f"Timing {recognizer.backend}.")

        def cycle_inputs(method: Callable[[np.ndarray, np.ndarray], object], size: int) -> Callable[[], object]:
            rows = np.arange(_DISTINCT_BATCHES * size).reshape(-1, size) % len(inputs[0])
            source = itertools.cycle([(inputs[0][batch], inputs[1][batch]) for batch in rows])
            return lambda: method(*next(source))

        stages = {"run": cycle_inputs(recognizer.run, 1), "predict": cycle_inputs(recognizer.predict, 1)}
        if recognizer.info.preprocessing.normals == "computed":
            stages = {"prepare": partial(recognizer.prepare, *raw), **stages}
            stages["classify"] = partial(recognizer.classify, *raw)
        else:
            stages["classify"] = stages["predict"]
        calls: dict[Hashable, Callable[[], object]] = {size: cycle_inputs(recognizer.run, size) for size in batches}
        times = time_interleaved(calls | stages, seconds_each=seconds)
        return BackendResult(
            backend=recognizer.backend,
            details=recognizer.details,
            load_ms=load_ms,
            peak_memory_mb=peak_memory_mb(),
            batches=[BatchResult(size, times[size], 1000 * size / times[size].mean_ms) for size in batches],
            stages={name: times[name] for name in stages},
        )


def _make_synthetic_crop(rgb: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Make a raw crop, as exported examples have no raw depth. Its depth is a noisy dome with Kinect-like holes."""
    rng = np.random.default_rng(0)
    side = _STAGE_CROP_PX
    radius_px = np.hypot(*(np.indices((side, side)) - side / 2))
    depth_mm = (800 + radius_px**2 / 40 + rng.normal(0, 2, (side, side))) * (rng.random((side, side)) > 0.15)
    return cv2.resize(rgb, (side, side)), depth_mm.astype(np.uint16)
