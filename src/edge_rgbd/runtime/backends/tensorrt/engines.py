"""Build TensorRT engines and cache them on disk.

An engine is used only after it has passed a parity check on this device, which compares its outputs with reference
outputs. The reference is the PyTorch network's outputs in `parity.npz`. Without that file, it is ONNX Runtime's outputs
on the probes, a few synthetic inputs that are stored in the model file.
"""

import logging
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
from filelock import FileLock, Timeout

from edge_rgbd import files
from edge_rgbd.errors import GateError, InputError, UnavailableError
from edge_rgbd.files import compute_sha256, read_bytes, to_json, write_atomically, write_together
from edge_rgbd.hardware import has_nvidia_gpu
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.runtime.backends.onnxruntime import OnnxRuntimeBackend
from edge_rgbd.runtime.backends.tensorrt import gpu, library
from edge_rgbd.runtime.backends.tensorrt.compile import check_target, compile_engine
from edge_rgbd.runtime.backends.tensorrt.runner import TensorRtBackend, UnloadableEngineError
from edge_rgbd.runtime.parity import compare as parity
from edge_rgbd.runtime.parity.examples import FILE_NAME, Examples

logger = logging.getLogger(__name__)

# What an engine's outputs were compared with.
ParityReference = Literal["parity.npz", "probes"]
NO_GPU = "no GPU"
# Increase this when the builder's settings or the parity limits change, so that cached engines are built again.
_CACHE_VERSION = 2


class _EngineRecord(msgspec.Struct, frozen=True):
    """An engine's metadata. It is a separate JSON file, because bytes added to the engine would break `trtexec`."""

    model_path: str
    model_sha256: str
    tensorrt: str
    gpu: str
    engine_sha256: str = ""
    passed: ParityReference | None = None
    failed: bool = False
    cache_version: int = 1


@dataclass(frozen=True)
class BuildResult:
    """The engine that `build` made or found in the cache.

    Attributes:
        engine: The engine file's path.
        engine_sha256: That file's hash.
        model_sha256: The hash of the model file that it was built from.
        tensorrt: The name and version of the TensorRT package.
        gpu: The GPU's name, or `no GPU`.
        checked_against: The reference of its parity check. None means that it was compiled without a GPU, and never
            run.
    """

    engine: str
    engine_sha256: str
    model_sha256: str
    tensorrt: str
    gpu: str
    checked_against: ParityReference | None
    kind: Literal["build"] = "build"


def get_cache_directory() -> Path:
    """Return the directory that holds the engines, their metadata and TensorRT's timing and kernel caches."""
    return files.get_cache_directory() / "engines"


class _CacheEntry:
    """The cache entry for one model, one TensorRT version and one GPU."""

    def __init__(self, model: ModelFile, trt: Any, gpu_name: str) -> None:
        self.model, self.trt = model, trt
        self.record = _EngineRecord(
            str(model.path.resolve()), model.sha256, library.format_version(trt), gpu_name, cache_version=_CACHE_VERSION
        )
        device = re.sub(r"[^\w.]+", "-", f"{self.record.tensorrt} {gpu_name}")
        self.path = get_cache_directory() / f"{model.sha256[:16]}-{device}.engine"
        self._timings = get_cache_directory() / f"{device}.timings"
        self._kernels = self.path.with_suffix(".kernels")

    def load_or_build(self, *, rebuild: str | None = None) -> bytes:
        """Return the cached engine, or build one. `rebuild` forces a build, and is logged as the reason."""
        stored = _read_record(self.path.with_suffix(".json"))
        if rebuild is None and stored and self.path.exists():
            content = read_bytes(self.path, "a model file")
            if compute_sha256(content) == stored.engine_sha256 and stored.cache_version == _CACHE_VERSION:
                self.record = stored
                return content
        logger.info(f"Building an engine, which can take minutes: {rebuild or self._explain_cache_miss()}.")
        self._kernels.unlink(missing_ok=True)
        content = compile_engine(self.model, self.trt, self._timings)
        self.record = msgspec.structs.replace(
            self.record, engine_sha256=compute_sha256(content), passed=None, failed=False
        )
        write_together({self.path: content, self.path.with_suffix(".json"): to_json(self.record)})
        return content

    def open(self, *, rebuild: str | None = None) -> TensorRtBackend:
        def open_engine(reason: str | None) -> TensorRtBackend:
            return TensorRtBackend(self.trt, self.load_or_build(rebuild=reason), self.model.outputs, self._kernels)

        try:
            return open_engine(rebuild)
        except UnloadableEngineError:
            return open_engine("TensorRT cannot load the cached one")

    def save_parity_result(self, reference: ParityReference, *, passed: bool) -> None:
        self.record = msgspec.structs.replace(self.record, passed=reference if passed else None, failed=not passed)
        write_atomically(self.path.with_suffix(".json"), to_json(self.record))

    def to_result(self) -> BuildResult:
        r = self.record
        return BuildResult(str(self.path), r.engine_sha256, r.model_sha256, r.tensorrt, r.gpu, r.passed)

    def _explain_cache_miss(self) -> str:
        if self.path.exists():
            return "the cached one is damaged, or from an earlier release"
        others = [record for path in sorted(get_cache_directory().glob("*.json")) if (record := _read_record(path))]
        for other in others:
            if other.model_sha256 == self.record.model_sha256 and other.engine_sha256:
                return f"the cached one is for {other.tensorrt} on {other.gpu}"
        changed = any(other.model_path == self.record.model_path for other in others)
        return "the model has changed" if changed else "there is none yet for this model"


def _read_record(path: Path) -> _EngineRecord | None:
    try:
        return msgspec.json.decode(read_bytes(path, "a settings file"), type=_EngineRecord)
    except (InputError, msgspec.DecodeError):
        return None


@contextmanager
def _lock_entry(model: ModelFile, *, with_gpu: bool = True) -> Iterator[_CacheEntry]:
    """Yield the model's cache entry, while holding the lock on the whole cache."""
    check_target(model)
    trt, gpu_name = library.import_tensorrt(rtx=not with_gpu), NO_GPU
    if with_gpu:
        with closing(gpu.open_gpu()) as device:
            gpu_name = device.name
            # Loading a cached engine needs no builder, so a failure to start CUDA has to be found here too.
            library.create_object(trt, "Runtime")
    get_cache_directory().mkdir(parents=True, exist_ok=True)
    # All entries share one lock, because two builds at once would also distort each other's kernel timings.
    lock = FileLock(get_cache_directory() / ".lock")
    try:
        held = lock.acquire(timeout=1)
    except Timeout:
        logger.warning("Waiting for another process, which is building or checking an engine.")
        held = lock.acquire()
    with held:
        files.remove_partial_files(get_cache_directory())
        yield _CacheEntry(model, trt, gpu_name)


def open_checked_engine(model: ModelFile) -> TensorRtBackend:
    """Load the model's engine, building it if necessary. Raise `GateError` if it fails its parity check."""
    with _lock_entry(model) as entry:
        return _require_parity(entry, entry.open())


def build(path: str | Path, *, force: bool = False) -> BuildResult:
    """Compile an engine, unless it is cached and `force` is false, and check its parity. With no GPU, only compile."""
    model = ModelFile.read(path)
    rebuild = "a new one was asked for" if force else None
    check_target(model)
    library.check_driver()
    try:
        gpu.open_gpu().close()
    except UnavailableError as error:
        if has_nvidia_gpu() and not library.can_compile_without_gpu():
            raise
        with _lock_entry(model, with_gpu=False) as entry:
            entry.load_or_build(rebuild=rebuild)
        logger.warning(f"The engine is compiled but unchecked, and will not be used: {error}")
    else:
        with _lock_entry(model) as entry:
            _require_parity(entry, entry.open(rebuild=rebuild)).close()
    return entry.to_result()


def check_parity(model: ModelFile, examples: Examples) -> parity.ParityReport:
    """Compare the engine with the PyTorch network's saved outputs, even if it was checked before. Save the result."""
    with _lock_entry(model) as entry, closing(entry.open()) as backend:
        report = parity.compare(model, backend, examples)
        entry.save_parity_result("parity.npz", passed=report.passed)
    return report


def _require_parity(entry: _CacheEntry, backend: TensorRtBackend) -> TensorRtBackend:
    """Return the backend if its engine passes parity, or already has. Otherwise close it and raise `GateError`."""
    model = entry.model
    examples = model.path.with_name(FILE_NAME)
    reference: ParityReference = "parity.npz" if examples.exists() else "probes"
    if entry.record.passed in (reference, "parity.npz"):
        return backend
    try:
        if reference == "parity.npz":
            failures = parity.compare(model, backend, Examples.read(examples, model)).failures
        elif entry.record.failed:
            # The probes are a weaker test than `parity.npz`, so they must not overrule an earlier failure.
            failures = ["it failed an earlier check; `edge-rgbd build --force` makes a new one"]
        else:
            failures = _check_probes(model, backend)
        entry.save_parity_result(reference, passed=not failures)
        if failures:
            raise GateError(f"the engine fails parity on this device, and will not be used: {'; '.join(failures[:3])}")
    except BaseException:
        backend.close()
        raise
    logger.info(f"The engine passed parity against {FILE_NAME if reference == 'parity.npz' else 'ONNX Runtime'}.")
    return backend


def _check_probes(model: ModelFile, backend: TensorRtBackend) -> list[str]:
    """Compare the engine with ONNX Runtime on the probes, as a batch and singly, and describe each failure."""
    rgb, normals = model.decode_probes()
    try:
        reference = OnnxRuntimeBackend(model).run(rgb, normals)
    except UnavailableError as error:
        raise UnavailableError(
            f"the engine cannot be checked: copy {FILE_NAME} beside the model, or repair ONNX Runtime ({error})"
        ) from error
    checks = []
    for rows in (slice(None), slice(1)):
        actual, expected = backend.run(rgb[rows], normals[rows]), {k: v[rows] for k, v in reference.items()}
        checks += parity.check_errors(
            actual, expected, scale=reference, precision=model.info.precision, kind="attacked"
        )
        checks.append(parity.check_reject_rule(actual, normals[rows], model.info.thresholds))
    return parity.describe_failures(checks)
