"""A test double for PyTorch's CUDA graphs that works on a CPU.

As with real CUDA graphs, a capture changes no tensor and leaves its outputs unwritten. A replay repeats the recorded
operations on the recorded tensors, so any Python value that a step uses stays as it was during the capture. An
operation that would synchronise with the GPU fails the capture, and `torch.cuda.graph` then leaves its stream current.
"""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from edge_rgbd.torch_support.cuda_graphs import CudaGraphCache

SYNCHRONISING_OPERATORS = {"_local_scalar_dense", "nonzero", "masked_select", "lift_fresh", "equal", "is_nonzero"}


def get_storages(values):
    """Return the storage of every tensor in a nested structure, by its address."""
    return {x.untyped_storage().data_ptr(): x.untyped_storage() for x in tree_leaves(values) if torch.is_tensor(x)}


class Graph(TorchDispatchMode):
    """Records and replays PyTorch operations. A subclass simulates a fault in `permits`, `compute` or `replay`."""

    def __init__(self):
        super().__init__()
        # `earlier` holds each storage that existed before the capture, with a copy of its content. `made` holds the
        # storages that the capture allocated.
        self.operations, self.earlier, self.made, self.is_valid = [], {}, {}, True

    def permits(self, name, arguments):
        """Return whether an operator can be captured. Indexing with a boolean mask synchronises, so it cannot."""
        masks = name.startswith("index") and any(
            getattr(x, "dtype", 0) == torch.bool for x in tree_leaves(arguments[1])
        )
        return name not in SYNCHRONISING_OPERATORS and not masks

    def compute(self, function, arguments, options):
        """Run one recorded operation during a replay."""
        return function(*arguments, **options)

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if not self.permits(function.overloadpacket.__name__, arguments):
            self.is_valid = False
            raise RuntimeError(f"CUDA error: {function} is not permitted when stream is capturing\nSome advice.")
        for address, storage in get_storages((arguments, options)).items():
            if address not in self.made and address not in self.earlier:
                self.earlier[address] = storage, storage.clone()
        results = function(*arguments, **options or {})
        self.made |= {address: x for address, x in get_storages(results).items() if address not in self.earlier}
        if not function.is_view:
            self.operations.append((function, arguments, options or {}, results))
        return results

    def end_capture(self):
        """Undo the capture's writes and zero its outputs, because a real capture runs no kernel."""
        for storage, content in self.earlier.values():
            storage.copy_(content)
        for storage in self.made.values():
            storage.fill_(0)
        if not self.is_valid:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    @torch.no_grad()
    def replay(self):
        for function, arguments, options, results in self.operations:
            computed = self.compute(function, arguments, options)
            for old, new in zip(tree_leaves(results), tree_leaves(computed), strict=True):
                if torch.is_tensor(old) and old is not new:
                    old.data.copy_(new)


class Stream:
    """A CUDA stream that does nothing."""

    def wait_stream(self, other):
        pass


@contextmanager
def simulate_gpu(kind=Graph):
    """Make `CudaGraphCache` use graphs of this class on the CPU. Yield an object that counts captures and replays."""
    default = Stream()
    gpu = SimpleNamespace(stream=default, captures=0, replays=0)

    class Counted(kind):
        def replay(self):
            gpu.replays += 1
            super().replay()

    @contextmanager
    def on_stream(stream):
        previous, gpu.stream = gpu.stream, stream
        try:
            yield
        finally:
            gpu.stream = previous

    @contextmanager
    def capture(graph, pool, stream, capture_error_mode):
        previous, gpu.stream = gpu.stream, stream
        gpu.captures += 1
        try:
            with graph:
                yield
        finally:
            graph.end_capture()
            gpu.stream = previous

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CudaGraphCache, "supports", staticmethod(lambda _: True))
        patch.setattr(CudaGraphCache, "_failed", False, raising=False)
        patch.setattr(torch.cuda, "Stream", Stream)
        patch.setattr(torch.cuda, "current_stream", lambda: gpu.stream)
        patch.setattr(torch.cuda, "graph_pool_handle", object)
        patch.setattr(torch.cuda, "stream", on_stream)
        patch.setattr(torch.cuda, "CUDAGraph", Counted)
        patch.setattr(torch.cuda, "graph", capture)
        yield gpu
    assert gpu.stream is default
