"""Run a TensorRT engine, through CUDA graphs where they are available and give the right outputs."""

import logging
import math
import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from edge_rgbd.console import format_list
from edge_rgbd.errors import UnavailableError
from edge_rgbd.files import compute_sha256, read_bytes, write_atomically
from edge_rgbd.model_format.contract import INPUTS, Arrays
from edge_rgbd.runtime.backends.base import MAX_BATCH, run_in_batches
from edge_rgbd.runtime.backends.tensorrt import gpu as gpus
from edge_rgbd.runtime.backends.tensorrt import library

logger = logging.getLogger(__name__)

# Every tensor starts at a multiple of this many bytes, as TensorRT requires.
_ALIGNMENT = 256
# The tolerance between a CUDA graph's outputs and a plain call's. They launch the same kernels, so only the order of
# summation can differ.
_REPLAY_RTOL, _REPLAY_ATOL = 1e-3, 1e-4


class UnloadableEngineError(UnavailableError):
    """TensorRT cannot deserialise the engine, so it must be built again."""


@dataclass(frozen=True)
class _BatchContext:
    """The execution context, host arrays and launch function for one batch size.

    A CUDA graph is tied to its context's input shapes, so each batch size needs its own context.
    """

    context: Any
    arrays: Arrays
    launch: gpus.Launch


class _RtxKernels:
    """The runtime settings of TensorRT-RTX, which compiles an engine's kernels at run time, and its cache of those.

    By default it runs slow fallback kernels while it compiles in the background, and a CUDA graph would keep them.
    """

    def __init__(self, trt: Any, engine: Any, cache_path: Path) -> None:
        self.config, self._cache_path = engine.create_runtime_config(), cache_path
        self.config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        self.config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        self._cache, self._stored = self.config.create_runtime_cache(), b""
        if cache_path.exists():
            # A damaged cache, or one of another driver, is rejected and leaves this one empty.
            self._stored = read_bytes(cache_path, "a model file")
            self._cache.deserialize(self._stored)
        self.config.set_runtime_cache(self._cache)

    def save_cache(self) -> None:
        """Write the cache if it has changed. A failure only makes the next start slower, so it is ignored."""
        if (content := bytes(self._cache.serialize())) != self._stored:
            with suppress(OSError):
                write_atomically(self._cache_path, content)
            self._stored = content


class _Device:
    """The backend's GPU resources. All batch sizes share one pinned buffer, one device buffer and one workspace."""

    def __init__(self, trt: Any, serialized: bytes, outputs: tuple[str, ...], kernel_cache: Path) -> None:
        self._trt, self._outputs = trt, outputs
        self._batches: dict[int, _BatchContext] = {}
        self._graph_sizes: list[int] = []
        self._graph_failure: str | None = None
        self._kernels: _RtxKernels | None = None
        self.gpu = gpus.open_gpu()
        try:
            with self.gpu.make_current():
                self._runtime = trt.Runtime(library.get_logger(trt))
                self._engine = self._runtime.deserialize_cuda_engine(serialized)
                if self._engine is None:
                    raise UnloadableEngineError(f"TensorRT cannot load the engine: {self._take_errors()}")
                if trt.__name__ == library.RTX:
                    self._kernels = _RtxKernels(trt, self._engine, kernel_cache)
                size = self._compute_layout(MAX_BATCH)[1]
                self._host, self._memory = self.gpu.allocate_pinned_memory(size), self.gpu.allocate_device_memory(size)
                self._scratch_size = max(self._engine.device_memory_size_v2, _ALIGNMENT)
                self._scratch = self.gpu.allocate_device_memory(self._scratch_size)
        except BaseException:
            self.close()
            raise

    def run(self, rgb: np.ndarray, normals: np.ndarray) -> Arrays:
        with self.gpu.make_current():
            if batch := self._batches.get(len(rgb)):
                return self._infer(batch, rgb, normals)
            batch = self._batches[len(rgb)] = self._capture_graph(self._create_batch_context(len(rgb)), rgb, normals)
            outputs = self._infer(batch, rgb, normals)
            if self._kernels:
                self._kernels.save_cache()
            return outputs

    @property
    def graph_use(self) -> str:
        """Which batch sizes have been run as CUDA graphs so far, and why others have not."""
        used = f"for batches of {format_list(sorted(self._graph_sizes), MAX_BATCH)}" if self._graph_sizes else "none"
        return f"{used} ({self._graph_failure})" if self._graph_failure else used

    def _infer(self, batch: _BatchContext, rgb: np.ndarray, normals: np.ndarray) -> Arrays:
        batch.arrays["rgb"][:], batch.arrays["normals"][:] = rgb, normals
        batch.launch()
        self.gpu.synchronize()
        return {name: batch.arrays[name].copy() for name in self._outputs}

    def _compute_layout(self, batch: int) -> tuple[dict[str, tuple[int, tuple[int, ...], np.dtype]], int]:
        """Return each tensor's byte offset, shape and dtype by name, and the total size in bytes.

        The inputs are packed first and the outputs after them, so that one copy in each direction moves them all.
        """
        layout, offset = {}, 0
        for name in INPUTS + self._outputs:
            shape = (batch, *tuple(self._engine.get_tensor_shape(name))[1:])
            dtype = np.dtype(self._trt.nptype(self._engine.get_tensor_dtype(name)))
            layout[name] = offset, shape, dtype
            offset += math.ceil(math.prod(shape) * dtype.itemsize / _ALIGNMENT) * _ALIGNMENT
        return layout, offset

    def _create_batch_context(self, batch: int) -> _BatchContext:
        user_managed = self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        context = self._engine.create_execution_context(self._kernels.config if self._kernels else user_managed)
        self._require(context is not None, "create_execution_context")
        context.set_device_memory(self._scratch, self._scratch_size)
        layout, end = self._compute_layout(batch)
        arrays = {}
        for name, (offset, shape, dtype) in layout.items():
            arrays[name] = np.ndarray(shape, dtype, self._host.data, offset)
            if name in INPUTS:
                self._require(context.set_input_shape(name, shape), "set_input_shape")
            self._require(context.set_tensor_address(name, self._memory + offset), "set_tensor_address")
        split = layout[self._outputs[0]][0]
        inputs, outputs = self._host[:split], self._host[split:end]

        def enqueue() -> None:
            self.gpu.upload(self._memory, inputs)
            self._require(context.execute_async_v3(self.gpu.stream), "execute_async_v3")
            self.gpu.download(outputs, self._memory + split)

        return _BatchContext(context, arrays, enqueue)

    def _capture_graph(self, plain: _BatchContext, rgb: np.ndarray, normals: np.ndarray) -> _BatchContext:
        """Return `plain` with a CUDA graph, if the graph's first replay matches a plain call, or else unchanged."""
        if self._graph_failure:
            return plain
        # The first enqueue after a change of shape also does deferred work, such as compiling kernels, which a graph
        # cannot hold.
        expected = self._infer(plain, rgb, normals)
        # Run different images next, so that a graph that fails to upload its inputs cannot find the right ones still on
        # the device.
        self._infer(plain, rgb ^ 128, normals ^ 128)
        try:
            launch = self.gpu.capture(plain.launch)
        except UnavailableError as error:
            self._stop_capturing(f"capture failed: {error}")
            return plain
        if launch is None:
            self._graph_failure = f"{self.gpu.library} cannot capture graphs"
            return plain

        # Invert every bit of the outputs, on the host and the device, to expose any that the graph does not write.
        for name in self._outputs:
            plain.arrays[name].view(np.uint8)[:] = ~expected[name].view(np.uint8)
        self.gpu.upload(self._memory, self._host[: self._compute_layout(len(rgb))[1]])
        self.gpu.synchronize()
        graph = replace(plain, launch=launch)
        actual = self._infer(graph, rgb, normals)
        if differing := [name for name in self._outputs if not _are_close(actual[name], expected[name])]:
            self._stop_capturing(f"a graph's first replay differs from the plain call in {format_list(differing)}")
            return plain
        self._graph_sizes.append(len(rgb))
        return graph

    def _stop_capturing(self, reason: str) -> None:
        self._graph_failure = reason
        logger.warning(f"TensorRT continues without new CUDA graphs, which is slower: {reason}")

    def _require(self, succeeded: bool, call: str) -> None:
        if not succeeded:
            raise UnavailableError(f"TensorRT's {call} failed: {self._take_errors()}")

    def _take_errors(self) -> str:
        return library.get_logger(self._trt).take_errors()

    def close(self) -> None:
        # Free the contexts before their engine, the engine before its runtime, and all of them before their memory.
        with self.gpu.make_current():
            self._batches.clear()
            self._kernels = self._engine = None
            self._runtime = None
        self.gpu.close()


def _are_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    if expected.dtype.kind == "f":
        return np.allclose(actual, expected, rtol=_REPLAY_RTOL, atol=_REPLAY_ATOL, equal_nan=True)
    # NumPy treats every nonzero byte as True, so boolean outputs are compared as bytes.
    return actual.tobytes() == expected.tobytes()


class TensorRtBackend:
    """Runs a serialised engine on the GPU. Create it with `engines.open_checked_engine`, which checks its parity."""

    name = "tensorrt"

    def __init__(self, trt: Any, serialized: bytes, outputs: tuple[str, ...], kernel_cache: Path) -> None:
        self._device = _Device(trt, serialized, outputs, kernel_cache)
        self._lock = threading.Lock()
        self._free = weakref.finalize(self, self._device.close)
        self.details = {
            "tensorrt": library.format_version(trt),
            "device": self._device.gpu.name,
            "cuda library": self._device.gpu.library,
            "cuda graphs": self._device.graph_use,
            "engine_sha256": compute_sha256(serialized),
        }

    def run(self, rgb: np.ndarray, normals: np.ndarray) -> Arrays:
        """Return the graph's outputs by name, for contiguous uint8 batches [N, H, W, 3]."""
        with self._lock:
            if not self._free.alive:
                raise UnavailableError("the tensorrt backend is closed")
            outputs = run_in_batches(self._device.run, rgb, normals)
            self.details["cuda graphs"] = self._device.graph_use
            return outputs

    def close(self) -> None:
        """Free the engine and its GPU memory. Garbage collection does the same."""
        with self._lock:
            self._free()
