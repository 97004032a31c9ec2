"""Synchronised batch norm, for a batch that is divided among several processes.

On GPUs this uses PyTorch's `SyncBatchNorm`. That class refuses CPU tensors, so `torchrun` on CPUs, which is also how CI
tests distributed training, needs the autograd function below.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.functional import batch_norm


class _CpuSyncBatchNorm(torch.autograd.Function):
    """Synchronised batch norm for CPU tensors.

    Every pass over the feature map uses one of PyTorch's fused kernels, and the processes exchange only per-channel
    sums.
    """

    @staticmethod
    def forward(context: Any, norm: Any, weight: Tensor, bias: Tensor, x: Tensor) -> Tensor:
        _, own_mean, own_inverse_std = torch.native_batch_norm(x, weight, bias, None, None, True, 0.0, norm.eps)
        own_mean, own_variance = own_mean.double(), own_inverse_std.double() ** -2 - norm.eps
        sums = torch.stack([torch.ones_like(own_mean), own_mean, own_variance + own_mean**2]) * x[:, 0].numel()
        distributed.all_reduce(sums)
        count, mean = sums[0], sums[1] / sums[0]
        count, mean, variance = count.float(), mean.float(), (sums[2] / count - mean**2).clamp_min(0).float()
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * count / (count - 1), norm.momentum)
        norm.num_batches_tracked += 1
        context.save_for_backward(x, weight, mean, variance, count)
        context.eps = norm.eps
        return batch_norm(x, mean, variance, weight, bias, eps=norm.eps)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor, Tensor]:  # type: ignore[override]
        x, weight, mean, variance, count = context.saved_tensors
        inverse_std = (variance + context.eps).rsqrt()
        direct, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
            gradient, x, weight, mean, variance, mean, inverse_std, False, context.eps, [True] * 3
        )
        sums = torch.stack([grad_weight, grad_bias])
        distributed.all_reduce(sums)
        # The part of the gradient that reaches x through the mean and variance is linear in the normalised x, so
        # `batch_norm` can compute it.
        slope, offset = sums * weight * inverse_std / count
        return None, grad_weight, grad_bias, direct.sub_(batch_norm(x, mean, variance, slope, offset, eps=context.eps))


def _forward(norm: nn.BatchNorm2d, synchronised: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Replace a batch norm's `forward`: use `synchronised` in training mode, and the original in eval mode."""
    if not norm.training:
        return type(norm).forward(norm, x)
    x = synchronised(x)
    # timm's batch norm holds its dropout and its activation as children.
    for layer in norm.children():
        x = layer(x)
    return x


def _as_sync_batch_norm(norm: nn.BatchNorm2d) -> nn.SyncBatchNorm:
    """Return a `SyncBatchNorm` that shares this layer's weights and running statistics."""
    synchronised_norm = nn.SyncBatchNorm(norm.num_features, norm.eps, norm.momentum)
    for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
        setattr(synchronised_norm, name, getattr(norm, name))
    return synchronised_norm


@contextmanager
def synchronise_batch_norm(module: nn.Module) -> Iterator[None]:
    """Within this context, each batch norm in training mode computes its statistics over all processes' crops.

    Only the layers' `forward` methods are replaced, so the module's structure and state dict do not change.
    """
    norms = [norm for norm in module.modules() if isinstance(norm, nn.BatchNorm2d)]
    for norm in norms:
        on_cpu = partial(_CpuSyncBatchNorm.apply, norm, norm.weight, norm.bias)
        synchronised = _as_sync_batch_norm(norm) if norm.weight.is_cuda else on_cpu
        norm.forward = partial(_forward, norm, synchronised)  # type: ignore[method-assign]
    try:
        yield
    finally:
        for norm in norms:
            del norm.forward
