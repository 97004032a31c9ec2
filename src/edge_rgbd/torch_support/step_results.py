"""Compare the results of running the same step twice on a GPU, allowing for rounding that differs each time."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

# The allowed difference, as a share of a tensor's root mean square. Some cuDNN kernels sum in a different order each
# time. In bf16 that changes a value by 0.4%, and the errors of the layers add up.
_TOLERANCE = 0.05
# A gradient that is zero in exact arithmetic, such as that of a bias before batch norm, consists only of rounding
# error. So each gradient may also differ by this share of the largest gradient's root mean square.
_GRADIENT_FLOOR = 1e-3
# Running statistics are fp32, so their change is known only to this share of their value.
_BUFFER_FLOOR = 1e-6


def get_gradients(module: nn.Module) -> dict[str, Tensor]:
    """Return the module's `.grad` tensors themselves, by the name of their parameter."""
    return {name: x.grad for name, x in module.named_parameters() if x.grad is not None}


@dataclass(frozen=True)
class StepResults:
    """Everything that a step produces: its return values, and the gradients and buffers that it leaves in a module."""

    outputs: list[Tensor]
    gradients: dict[str, Tensor]
    buffers: dict[str, Tensor]

    @classmethod
    def from_step(cls, outputs: tuple[Tensor, ...], module: nn.Module) -> "StepResults":
        """Copy the results of the step that has just run."""
        return cls(
            [x.detach().clone() for x in outputs],
            {name: x.clone() for name, x in get_gradients(module).items()},
            {name: x.clone() for name, x in module.named_buffers()},
        )

    def has_nan(self) -> bool:
        """Return whether any output, gradient or buffer contains NaN."""
        return any(x.isnan().any() for x in (*self.outputs, *self.gradients.values(), *self.buffers.values()))

    def find_first_difference(self, other: "StepResults", buffers_before: dict[str, Tensor]) -> str | None:
        """Name the first result that differs in `other` by more than rounding explains, or return None if none does.

        `buffers_before` holds the module's buffers from before the step.
        """
        for number, (ours, theirs) in enumerate(zip(self.outputs, other.outputs, strict=True)):
            if not _is_within(ours, theirs, _TOLERANCE * _compute_rms(ours)):
                return f"output {number}"
        sizes = {name: _compute_rms(x) for name, x in self.gradients.items()}
        floor = _GRADIENT_FLOOR * max(sizes.values(), default=0)
        for name, ours in self.gradients.items():
            if not _is_within(ours, other.gradients[name], _TOLERANCE * sizes[name] + floor):
                return f"the gradient of {name}"
        for name, ours in self.buffers.items():
            # One step changes a running statistic so little that the limit must be a share of the change.
            exact = not ours.is_floating_point()
            limit = (
                0
                if exact
                else _TOLERANCE * _compute_rms(ours - buffers_before[name]) + _BUFFER_FLOOR * _compute_rms(ours)
            )
            if not _is_within(ours, other.buffers[name], limit):
                return f"the buffer {name}"
        return None


def _compute_rms(values: Tensor) -> float:
    """Return the root mean square, counting infinity and NaN as zero."""
    return values.double().nan_to_num(0, 0, 0).square().mean().sqrt().item()


def _is_within(ours: Tensor, theirs: Tensor, limit: float) -> bool:
    """Return whether infinities and NaNs match, and the other differences have a root mean square within `limit`."""
    comparable = (ours.isfinite() & theirs.isfinite()) | (ours == theirs) | (ours.isnan() & theirs.isnan())
    return bool(torch.all(comparable)) and _compute_rms(ours.double() - theirs.double()) <= limit
