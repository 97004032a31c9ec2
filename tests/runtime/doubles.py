"""Test doubles for the CUDA driver and TensorRT. "Device" memory is host memory, and the "engine" runs ONNX Runtime.

Work on the stream runs only when the stream is synchronised, so code that forgets to wait gets wrong results.
"""

import ctypes
import threading
from types import SimpleNamespace
from unittest.mock import create_autospec

import numpy as np
import tensorrt_rtx as trt
from cuda.bindings import driver as real_driver

from edge_rgbd.runtime.backends.onnxruntime import OnnxRuntimeBackend


class Card:
    """The state of a fake GPU. Tests set its attributes to inject faults, and read its counters."""

    def __init__(self):
        self.name = "Test Card"
        self.blocks = {}
        self.held = {"context": 0, "stream": 0, "graph": 0, "executable": 0}
        self.allocations = self.enqueues = self.graph_launches = self.compilations = 0
        self.queue, self.recording = [], None
        self.can_capture = self.enqueue_can_be_captured = True
        # What a graph does with the upload, inference and download that it recorded.
        self.replayed = lambda *recorded: recorded
        # The name of the driver or TensorRT function that should fail.
        self.failing = None
        # Changes the engine's outputs, to simulate a wrong engine.
        self.spoil = lambda outputs: outputs
        # How many more times deserialising an engine should fail.
        self.refusals = 0
        self.local = threading.local()

    def push(self, step=1):
        self.local.depth = getattr(self.local, "depth", 0) + step

    def check_current(self):
        assert getattr(self.local, "depth", 0) > 0, "no context is current on this thread"

    def allocate(self, size):
        self.check_current()
        block = np.full(size + 256, 0xAB, np.uint8)
        address = block.ctypes.data + -block.ctypes.data % 256
        self.blocks[address] = block
        self.allocations += 1
        return address

    def view(self, address, size):
        assert any(start <= address and address + size <= start + len(b) - 256 for start, b in self.blocks.items())
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def submit(self, work):
        self.check_current()
        (self.queue if self.recording is None else self.recording).append(work)

    def copy(self, to, source, size):
        self.submit(lambda: np.copyto(self.view(to, size), self.view(source, size)))

    def synchronize(self):
        assert self.recording is None, "the stream is still being captured"
        while self.queue:
            self.queue.pop(0)()

    def hold(self, kind, step=1, handle=7):
        """Count a resource as acquired, or as released if `step` is -1, and return its handle."""
        self.held[kind] += step
        return handle

    @property
    def is_clean(self):
        """Whether all memory and every other resource have been released."""
        return not self.blocks and not any(self.held.values())


def bindings_driver(card):
    """Return a fake `cuda.bindings.driver` module that acts on `card`."""
    status = real_driver.CUresult

    def end_capture(_stream):
        recorded, card.recording = card.recording, None
        return card.hold("graph", handle=recorded) if card.can_capture else status.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED

    def launch(recorded, _stream):
        card.graph_launches += 1
        for work in card.replayed(*recorded):
            card.submit(work)

    functions = {
        "cuInit": lambda flags: None,
        "cuDeviceGet": lambda index: 0,
        "cuDeviceGetName": lambda length, device: card.name.encode() + b"\0junk",
        "cuDevicePrimaryCtxRetain": lambda device: card.hold("context"),
        "cuDevicePrimaryCtxRelease": lambda device: card.hold("context", -1),
        "cuCtxPushCurrent": lambda context: card.push(),
        "cuCtxPopCurrent": lambda: card.push(-1),
        "cuStreamCreate": lambda flags: card.hold("stream"),
        "cuStreamDestroy": lambda stream: card.hold("stream", -1),
        "cuStreamSynchronize": lambda stream: card.synchronize(),
        "cuMemAlloc": card.allocate,
        "cuMemHostAlloc": lambda size, flags: card.allocate(size),
        "cuMemFree": card.blocks.__delitem__,
        "cuMemFreeHost": card.blocks.__delitem__,
        "cuMemcpyHtoDAsync": lambda to, source, size, stream: card.copy(to, source, size),
        "cuMemcpyDtoHAsync": lambda to, source, size, stream: card.copy(to, source, size),
        "cuStreamBeginCapture": lambda stream, mode: setattr(card, "recording", []),
        "cuStreamEndCapture": end_capture,
        "cuGraphInstantiate": lambda graph, flags: card.hold("executable", handle=graph),
        "cuGraphDestroy": lambda graph: card.hold("graph", -1),
        "cuGraphExecDestroy": lambda executable: card.hold("executable", -1),
        "cuGraphLaunch": launch,
    }

    def with_status(name, function):
        # The real function's docstring opens with its signature.
        parameters = getattr(real_driver, name).__doc__.partition("(")[2].partition(")")[0]

        def call(*arguments):
            assert len(arguments) == len([part for part in parameters.split(",") if part]), name
            result = status.CUDA_ERROR_LAUNCH_FAILED if card.failing == name else function(*arguments)
            return (result, None) if isinstance(result, status) else (status.CUDA_SUCCESS, result)

        return call

    enums = {name: getattr(real_driver, name) for name in ("CUresult", "CUstream_flags", "CUstreamCaptureMode")}
    return SimpleNamespace(**enums, **{name: with_status(name, function) for name, function in functions.items()})


def pycuda_driver(card):
    """Return a fake `pycuda.driver`. It follows the manual, as the real one cannot be built without a CUDA toolkit."""

    class Allocation(int):
        def free(self):
            del card.blocks[self]

    def pagelocked_empty(size, dtype):
        address = Allocation(card.allocate(size))
        owner = SimpleNamespace(free=address.free, __array_interface__=card.view(address, size).__array_interface__)
        return np.asarray(owner)

    def retain():
        return card.hold("context", handle=SimpleNamespace(push=card.push, detach=lambda: card.hold("context", -1)))

    return SimpleNamespace(
        Error=type("Error", (Exception,), {}),
        init=lambda: None,
        Device=lambda index: SimpleNamespace(name=lambda: card.name, retain_primary_context=retain),
        Context=SimpleNamespace(pop=lambda: card.push(-1)),
        Stream=lambda: SimpleNamespace(handle=7, synchronize=card.synchronize),
        mem_alloc=lambda size: Allocation(card.allocate(size)),
        pagelocked_empty=pagelocked_empty,
        memcpy_htod_async=lambda to, host, stream: card.copy(to, host.ctypes.data, host.nbytes),
        memcpy_dtoh_async=lambda host, source, stream: card.copy(host.ctypes.data, source, host.nbytes),
    )


def tensorrt_runtime(card, model):
    """Return a fake `Runtime` class, whose objects have only the attributes of the real `tensorrt_rtx` classes."""
    backend = OnnxRuntimeBackend(model)
    rgb, normals = model.decode_probes()
    examples = {"rgb": rgb, "normals": normals} | backend.run(rgb, normals)
    types = {"uint8": trt.DataType.UINT8, "float32": trt.DataType.FLOAT, "bool": trt.DataType.BOOL}

    def create_config():
        config, cache = (
            create_autospec(x, spec_set=True, instance=True) for x in (trt.IRuntimeConfig, trt.IRuntimeCache)
        )
        config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.LAZY
        config.create_runtime_cache.return_value = cache
        # The cache holds the batch sizes whose kernels are compiled, as one byte each.
        cache.serialize.side_effect = lambda: bytes(sorted(kernels))
        cache.deserialize.side_effect = kernels.update
        kernels.clear()
        return config

    kernels = set()

    def new_context(config):
        strategy = config.set_execution_context_allocation_strategy
        strategy.assert_called_once_with(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        config.set_runtime_cache.assert_called_once_with(config.create_runtime_cache.return_value)
        is_eager = config.dynamic_shapes_kernel_specialization_strategy.name == "EAGER"
        context = create_autospec(trt.IExecutionContext, spec_set=True, instance=True)
        shapes, addresses = {}, {}

        def tensor(name):
            shape = (shapes["rgb"][0], *examples[name].shape[1:])
            size = int(np.prod(shape)) * examples[name].itemsize
            return card.view(addresses[name], size).view(examples[name].dtype).reshape(shape)

        def infer():
            for name, values in card.spoil(backend.run(tensor("rgb"), tensor("normals"))).items():
                tensor(name)[:] = values

        def set_shape(name, shape):
            assert shapes.setdefault(name, shape) == shape, "a captured context must keep its shapes"
            return 1 <= shape[0] <= 32 and shape[1:] == examples[name].shape[1:]

        def execute(stream):
            assert stream == 7
            card.view(*context.set_device_memory.call_args.args)
            if (size := shapes["rgb"][0]) not in kernels:
                assert card.recording is None, "a CUDA graph would capture the fallback kernels"
                card.compilations += 1
                kernels.update([size] * is_eager)
            card.enqueues += 1
            card.submit(infer)
            return card.failing != "execute_async_v3" and (card.recording is None or card.enqueue_can_be_captured)

        context.set_input_shape.side_effect = set_shape
        context.set_tensor_address.side_effect = lambda name, at: addresses.setdefault(name, at) % 256 == 0
        context.execute_async_v3.side_effect = execute
        return context

    def deserialize(_serialized):
        card.check_current()
        if card.refusals:
            card.refusals -= 1
            return None
        return engine

    engine = create_autospec(trt.ICudaEngine, spec_set=True, instance=True)
    engine.device_memory_size_v2 = 4096
    engine.get_tensor_shape.side_effect = lambda name: trt.Dims([-1, *examples[name].shape[1:]])
    engine.get_tensor_dtype.side_effect = lambda name: types[examples[name].dtype.name]
    engine.create_runtime_config.side_effect = create_config
    engine.create_execution_context.side_effect = new_context
    runtime = create_autospec(trt.Runtime, spec_set=True, instance=True)
    runtime.deserialize_cuda_engine.side_effect = deserialize
    return lambda logger: runtime
