"""Speed up repeated training and attack steps by capturing them as CUDA graphs and replaying those.

These networks are so small that launching their kernels one by one takes longer than running them. A "plain call" below
is an ordinary eager call of the step, without a graph.
"""

import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor, nn

from edge_rgbd.torch_support.step_results import StepResults, get_gradients

logger = logging.getLogger(__name__)

Step = Callable[..., tuple[Tensor, ...]]


@dataclass
class _CapturedGraph:
    """A captured CUDA graph, and the fixed tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: tuple[Tensor, ...]
    gradients: dict[str, Tensor]
    """The `.grad` tensors that the graph writes to."""
    checked: bool = False
    """Whether a replay has matched the plain call."""

    def replay(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Run the graph on new inputs, and return copies of its outputs."""
        for recorded, new in zip(self.inputs, inputs, strict=True):
            recorded.copy_(new)
        self.graph.replay()
        # All graphs share one memory pool, so the next replay of any of them may overwrite these outputs.
        return tuple(x.clone() for x in self.outputs)


class CudaGraphCache:
    """A cache of CUDA graphs, each of which is used only after its first replay has matched the plain call.

    `trained` is the module whose gradients the steps overwrite and whose buffers they update, if there is one.
    """

    # A failed capture can leave PyTorch's allocator unable to capture again, so one failure turns CUDA graphs off for
    # the whole process.
    _failed: ClassVar[bool] = False

    def __init__(self, trained: nn.Module | None = None) -> None:
        self._trained = nn.Module() if trained is None else trained
        self._captured: dict[Hashable, _CapturedGraph] = {}

    @staticmethod
    def supports(device: torch.device) -> bool:
        """Return whether steps on this device can be captured as graphs."""
        return device.type == "cuda"

    def call(self, key: Hashable, step: Step, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Return `step(*inputs)`, a tuple of floating-point tensors, and apply the step's side effects exactly once.

        On a GPU, the first call captures a graph, the second compares a replay with the plain call, and later calls are
        replays. If any of that fails, a warning is logged and all calls from then on are plain.

        Args:
            key: Identifies everything that the step depends on, apart from its inputs and tensors with a fixed address,
                such as weights. Each key gets its own graph for each set of input shapes and dtypes.
            step: The function to run. It may run more than once, so its only side effects must be on the `trained`
                module's gradients and buffers.
            *inputs: The step's arguments.
        """
        if CudaGraphCache._failed or not self.supports(inputs[0].device):
            self._captured.clear()
            return step(*inputs)
        key = (key, *((x.shape, x.dtype) for x in inputs))
        if key in self._captured and self._captured[key].checked:
            return self._captured[key].replay(inputs)

        before = {name: x.clone() for name, x in self._trained.named_buffers()}
        try:
            if key in self._captured:
                return self._check(self._captured[key], step, inputs, before)
            outputs = self._warm_up(step, inputs)
            # The graph is captured now but checked in the next call, which catches a graph that has stored this call's
            # values as constants.
            self._captured[key] = self._capture(step, inputs)
            return outputs
        # CUDA errors are RuntimeErrors. So is running out of memory, which the graphs' own memory use can cause.
        except RuntimeError as error:
            reason = _format_first_cause(error)
        # Outside the `except` block, the failed attempt's activations and autograd nodes have been freed.
        self._captured.clear()
        self._restore(before)
        # If this raises too, the fault is the step's own, and the caller gets that error.
        outputs = step(*inputs)
        CudaGraphCache._failed = True
        logger.warning(f"Continuing without CUDA graphs, which is slower: {reason}")
        return outputs

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    @cached_property
    def _pool(self) -> "torch.cuda._POOL_HANDLE":
        return torch.cuda.graph_pool_handle()

    def _warm_up(self, step: Step, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Make a plain call on the capture stream. cuDNN and cuBLAS set up on first use, which cannot be captured."""
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                return step(*inputs)
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def _capture(self, step: Step, inputs: tuple[Tensor, ...]) -> _CapturedGraph:
        # Capturing runs no kernel, so the inputs can be zeros. A graph that ignores new inputs then fails the check,
        # even if the first two calls have the same inputs.
        graph, recorded = torch.cuda.CUDAGraph(), [torch.zeros_like(x) for x in inputs]
        gradients = get_gradients(self._trained)
        # When capture fails, `torch.cuda.graph` leaves its stream current. The outer context puts ours back.
        with (
            torch.cuda.stream(self._stream),
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            outputs = step(*recorded)
        self._require_same_gradients(gradients)
        return _CapturedGraph(graph, recorded, outputs, gradients)

    def _check(
        self, captured: _CapturedGraph, step: Step, inputs: tuple[Tensor, ...], before: dict[str, Tensor]
    ) -> tuple[Tensor, ...]:
        """Replay the graph, undo its side effects, make the plain call, and raise `RuntimeError` if the two differ.

        The plain call's results and side effects are the ones that are kept.
        """
        # Fill the results with NaN first, so that any that the replay fails to write cannot keep an earlier value.
        for x in (*captured.outputs, *captured.gradients.values()):
            x.detach().fill_(torch.nan)
        replayed = StepResults.from_step(captured.replay(inputs), self._trained)
        self._restore(before)
        outputs = step(*inputs)
        self._require_same_gradients(captured.gradients)
        plain = StepResults.from_step(outputs, self._trained)
        if name := plain.find_first_difference(replayed, before):
            raise RuntimeError(f"a graph's first replay differs from the plain call in {name}")
        # A NaN in the plain call's results could hide a result that was not written, so then check the next call too.
        captured.checked = not plain.has_nan()
        return outputs

    def _require_same_gradients(self, gradients: dict[str, Tensor]) -> None:
        """Raise `RuntimeError` unless the trained module's `.grad` tensors are still these same objects."""
        if {name: id(x) for name, x in get_gradients(self._trained).items()} != {
            n: id(x) for n, x in gradients.items()
        }:
            raise RuntimeError("the step replaces its .grad tensors, so a graph would write to the old ones")

    def _restore(self, buffers: dict[str, Tensor]) -> None:
        for name, x in self._trained.named_buffers():
            x.copy_(buffers[name])


def _format_first_cause(error: BaseException) -> str:
    """Return the first line of the original error's message.

    Ending a failed capture raises a second, less informative error, and CUDA's messages have several lines.
    """
    if isinstance(error.__context__, RuntimeError):
        error = error.__context__
    return str(error).strip().partition("\n")[0] or type(error).__name__
