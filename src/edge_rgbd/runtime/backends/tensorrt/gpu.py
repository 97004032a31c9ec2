"""One interface to GPU memory, a CUDA stream and CUDA graphs, implemented on `cuda-bindings` and on `pycuda`.

Both use the device's primary CUDA context, which TensorRT shares and which any thread can make current.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from importlib import import_module
from typing import Any, Protocol

import numpy as np

from edge_rgbd.errors import UnavailableError, install_command, one_line

Launch = Callable[[], None]


class Gpu(Protocol):
    """One GPU with one CUDA stream. Call every method except `close` inside `with gpu.make_current()`.

    Attributes:
        name: The GPU's product name.
        library: The Python package that calls the CUDA driver.
        stream: The stream's handle.
    """

    name: str
    library: str
    stream: int

    def make_current(self) -> AbstractContextManager[None]:
        """Return a context manager that makes the GPU's CUDA context current on this thread."""

    def allocate_device_memory(self, size: int) -> int:
        """Allocate `size` bytes on the GPU until `close`, and return their address."""

    def allocate_pinned_memory(self, size: int) -> np.ndarray:
        """Allocate `size` bytes of page-locked host memory until `close`, and return them as a uint8 array."""

    def upload(self, device: int, host: np.ndarray) -> None:
        """Enqueue a copy from `host` to the GPU address `device`."""

    def download(self, host: np.ndarray, device: int) -> None:
        """Enqueue a copy from the GPU address `device` to `host`."""

    def synchronize(self) -> None:
        """Wait until all work on the stream has finished."""

    def capture(self, enqueue: Launch) -> Launch | None:
        """Record what `enqueue` puts on the stream as a graph, or return None if the library has no graphs.

        A failed capture raises `UnavailableError`, and leaves the stream usable.
        """

    def close(self) -> None:
        """Free all memory, graphs and the stream, and release the CUDA context."""


def open_gpu() -> Gpu:
    """Open the first visible GPU, or raise `UnavailableError`. Set `CUDA_VISIBLE_DEVICES` to choose another."""
    reasons = []
    for module, kind in (("cuda.bindings.driver", _BindingsGpu), ("pycuda.driver", _PycudaGpu)):
        try:
            return kind(import_module(module))
        except ModuleNotFoundError:
            continue
        # Where there is no driver, cuda-bindings raises RuntimeError and pycuda ImportError.
        except (RuntimeError, ImportError) as error:
            reasons.append(f"{module}: {one_line(error)}")
    if reasons:
        raise UnavailableError(f"no usable NVIDIA GPU ({'; '.join(reasons)})")
    raise UnavailableError(
        f"neither cuda-bindings nor pycuda is installed: {install_command('tensorrt')}; "
        'for pycuda, which needs a CUDA toolkit to build, install ".[pycuda]" instead'
    )


class _BindingsGpu:
    """Implements `Gpu` with NVIDIA's `cuda-bindings`."""

    library = "cuda-bindings"

    def __init__(self, driver: Any) -> None:
        self._driver = driver
        self._cleanup = ExitStack()
        self._call("cuInit", 0)
        self._device = self._call("cuDeviceGet", 0)
        self.name = self._call("cuDeviceGetName", 256, self._device).partition(b"\0")[0].decode()
        self._context = self._call("cuDevicePrimaryCtxRetain", self._device)
        with self.make_current():
            self._stream = self._call("cuStreamCreate", int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._cleanup.callback(self._call, "cuStreamDestroy", self._stream)
        self.stream = int(self._stream)

    def _call(self, function: str, *arguments: object) -> Any:
        """Call a driver function and return its first result. Raise `UnavailableError` if its status is an error."""
        status, *results = getattr(self._driver, function)(*arguments)
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise UnavailableError(f"{function} failed with {status.name}")
        return results[0] if results else None

    @contextmanager
    def make_current(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent")

    def allocate_device_memory(self, size: int) -> int:
        address = self._call("cuMemAlloc", size)
        self._cleanup.callback(self._call, "cuMemFree", address)
        return int(address)

    def allocate_pinned_memory(self, size: int) -> np.ndarray:
        address = self._call("cuMemHostAlloc", size, 0)
        self._cleanup.callback(self._call, "cuMemFreeHost", address)
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(int(address)))

    def upload(self, device: int, host: np.ndarray) -> None:
        self._call("cuMemcpyHtoDAsync", device, host.ctypes.data, host.nbytes, self._stream)

    def download(self, host: np.ndarray, device: int) -> None:
        self._call("cuMemcpyDtoHAsync", host.ctypes.data, device, host.nbytes, self._stream)

    def synchronize(self) -> None:
        self._call("cuStreamSynchronize", self._stream)

    def capture(self, enqueue: Launch) -> Launch | None:
        # Thread-local mode leaves the program's other threads free to call CUDA meanwhile.
        mode = self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self._call("cuStreamBeginCapture", self._stream, mode)
        try:
            enqueue()
        except BaseException:
            # The stream is usable only once its capture has ended. That often fails too, with a less useful error.
            with suppress(UnavailableError):
                self._call("cuGraphDestroy", self._call("cuStreamEndCapture", self._stream))
            raise
        graph = self._call("cuStreamEndCapture", self._stream)
        try:
            executable = self._call("cuGraphInstantiate", graph, 0)
        finally:
            self._call("cuGraphDestroy", graph)
        self._cleanup.callback(self._call, "cuGraphExecDestroy", executable)
        return lambda: self._call("cuGraphLaunch", executable, self._stream)

    def close(self) -> None:
        try:
            with self.make_current():
                self._cleanup.close()
        finally:
            self._call("cuDevicePrimaryCtxRelease", self._device)


class _PycudaGpu:
    """Implements `Gpu` with `pycuda`, which checks every driver status itself and cannot capture CUDA graphs."""

    library = "pycuda"

    def __init__(self, driver: Any) -> None:
        self._driver = driver
        self._cleanup = ExitStack()
        try:
            driver.init()
            device = driver.Device(0)
            self.name = device.name()
            self._context = device.retain_primary_context()
        except driver.Error as error:
            raise UnavailableError(one_line(error)) from error
        with self.make_current():
            self._stream = driver.Stream()
        self.stream = self._stream.handle

    @contextmanager
    def make_current(self) -> Iterator[None]:
        """Make the CUDA context current in the `with` block, and turn pycuda's errors into `UnavailableError`."""
        try:
            self._context.push()
            try:
                yield
            finally:
                self._driver.Context.pop()
        except self._driver.Error as error:
            raise UnavailableError(one_line(error)) from error

    def allocate_device_memory(self, size: int) -> int:
        allocation = self._driver.mem_alloc(size)
        self._cleanup.callback(allocation.free)
        return int(allocation)

    def allocate_pinned_memory(self, size: int) -> np.ndarray:
        array = self._driver.pagelocked_empty(size, np.uint8)
        self._cleanup.callback(array.base.free)
        return array

    def upload(self, device: int, host: np.ndarray) -> None:
        self._driver.memcpy_htod_async(device, host, self._stream)

    def download(self, host: np.ndarray, device: int) -> None:
        self._driver.memcpy_dtoh_async(host, device, self._stream)

    def synchronize(self) -> None:
        self._stream.synchronize()

    def capture(self, enqueue: Launch) -> Launch | None:
        return None

    def close(self) -> None:
        with self.make_current():
            self._cleanup.close()
            del self._stream
        self._context.detach()
