"""Compute the loss and gradients of one training batch: eagerly, as a CUDA graph, or across several processes."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize
from torch.nn.parallel import DistributedDataParallel

from edge_rgbd.data.outliers import WithOutliers
from edge_rgbd.data.prepared import Crops
from edge_rgbd.models.network import to_float_nchw
from edge_rgbd.models.rcfusion import RCFusion
from edge_rgbd.runs.plan import Schedule
from edge_rgbd.torch_support.cuda_graphs import CudaGraphCache
from edge_rgbd.torch_support.devices import has_bf16, mixed_precision
from edge_rgbd.torch_support.processes import ProcessGroup
from edge_rgbd.training.adversarial import attack_half_of_batch
from edge_rgbd.training.augment import augment, draw

# A crop with the label -1 is an outlier, which belongs to no class.
TrainingCrops = Crops | WithOutliers
# A loss function takes the network, the colour images, the normals, the labels and the schedule.
Loss = Callable[[RCFusion, Tensor, Tensor, Tensor, Schedule], Tensor]
# The weight of an outlier's cosine, relative to a real crop's cross-entropy.
_OUTLIER_WEIGHT = 10


class _WithLoss(nn.Module):
    """Wraps the network and its loss in one `forward`, which `DistributedDataParallel` needs."""

    def __init__(self, rcfusion: RCFusion, loss: Loss, schedule: Schedule) -> None:
        super().__init__()
        self.rcfusion, self.loss, self.schedule = rcfusion, loss, schedule

    def forward(self, rgb: Tensor, normals: Tensor, labels: Tensor) -> Tensor:
        return self.loss(self.rcfusion, rgb, normals, labels, self.schedule)


class Step:
    """A callable that augments a batch and runs the forward and backward passes. The caller steps the optimiser.

    In distributed training, each process takes a part of the same batch, so the gradients are those of a single
    process.
    """

    def __init__(
        self, rcfusion: RCFusion, loss: Loss, schedule: Schedule, *, flip: bool, processes: ProcessGroup
    ) -> None:
        self._rcfusion, self._schedule, self._flip, self._processes = rcfusion, schedule, flip, processes
        self._device = rcfusion.classifier.weight.device
        self._layout = choose_memory_format(rcfusion, self._device)
        self._loss: nn.Module = _WithLoss(rcfusion, loss, schedule)
        if processes.is_distributed:
            # `static_graph` allows parameters that get no gradient, as happens while only the backbones are fine-tuned.
            self._loss = DistributedDataParallel(self._loss, static_graph=True)
        # Attacks and communication between processes both synchronise with the GPU, which a CUDA graph cannot capture.
        can_replay = CudaGraphCache.supports(self._device) and not (processes.is_distributed or schedule.adversary)
        self._graphs = CudaGraphCache(rcfusion) if can_replay else None

    def __call__(self, crops: TrainingCrops, rows: np.ndarray, generator: torch.Generator) -> Tensor:
        """Write the gradients for `crops[rows]` to each `.grad`, and return this process's share of the loss."""
        own = slice(self._processes.rank, None, self._processes.size)
        batch, draws = crops[rows[own]], draw(len(rows), generator)[own]
        inputs = [torch.as_tensor(x).to(self._device) for x in (batch.rgb, batch.normals, batch.labels, draws)]
        share = len(batch) / len(rows)

        def backward(rgb: Tensor, normals: Tensor, labels: Tensor, draws: Tensor) -> tuple[Tensor]:
            schedule = self._schedule
            rgb, normals = to_float_nchw(rgb), to_float_nchw(normals)
            rgb, normals = augment(rgb, normals, draws, flip=self._flip, strength=schedule.augmentation_strength)
            with mixed_precision(self._device):
                if schedule.adversary:
                    rgb, normals = attack_half_of_batch(
                        self._rcfusion, [rgb, normals], labels, schedule.adversary, generator
                    )
                loss = share * self._loss(*(x.contiguous(memory_format=self._layout) for x in (rgb, normals)), labels)
            # A CUDA graph writes its gradients to fixed addresses, so then the `.grad` tensors must be kept.
            self._rcfusion.zero_grad(set_to_none=not self._graphs)
            # DistributedDataParallel averages the processes' gradients. Scaling by their number makes that a sum.
            (self._processes.size * loss).backward()
            return (loss.detach(),)

        return (self._graphs.call(None, backward, *inputs) if self._graphs else backward(*inputs))[0]


def choose_memory_format(rcfusion: RCFusion, device: torch.device) -> torch.memory_format:
    """Return the memory format to train in, which is channels-last wherever that is safe.

    On a CPU in fp32, oneDNN corrupts memory in the channels-last gradient of a strided 1x1 convolution that has few
    input channels.
    """
    strided = [m for m in rcfusion.modules() if isinstance(m, nn.Conv2d) and m.kernel_size == (1, 1) != m.stride]
    unsafe = device.type == "cpu" and not has_bf16(device) and any(m.in_channels < 16 for m in strided)
    return torch.contiguous_format if unsafe else torch.channels_last


def trunk_loss(rcfusion: RCFusion, rgb: Tensor, normals: Tensor, labels: Tensor, _: Schedule) -> Tensor:
    """Return the sum of each stream's own cross-entropy, for fine-tuning the backbones without fusion."""
    color, depth = rcfusion.color.compute_logits(rgb), rcfusion.depth.compute_logits(normals)
    return (_compute_cross_entropies(color, labels) + _compute_cross_entropies(depth, labels)).mean()


def fused_loss(rcfusion: RCFusion, rgb: Tensor, normals: Tensor, labels: Tensor, schedule: Schedule) -> Tensor:
    """Return the sum of the cross-entropies of the fused, the colour-only and the depth-only classifiers.

    A share `schedule.distillation` of the depth classifier's target is the fused prediction, in place of the label.
    """
    color, depth = rcfusion.color(rgb), rcfusion.depth(normals)
    features, logits = rcfusion.fuse(color, depth)
    fused, color_alone, depth_alone = (
        _compute_cross_entropies(x, labels, schedule.label_smoothing).mean()
        for x in (logits, color.logits, depth.logits)
    )
    # The depth guard rejects predictions that the depth classifier finds unlikely. The more often that classifier
    # agrees with the fused one, the stricter the guard's threshold can be.
    distillation_loss = cross_entropy(depth.logits, logits.detach().float().softmax(1))
    loss = fused + color_alone + torch.lerp(depth_alone, distillation_loss, schedule.distillation)
    if not schedule.outlier_share or color.general is None:
        return loss
    # Only the fused features learn from outliers. Training the general ones on them makes int8 less accurate.
    general, learned = features.tensor_split([color.general.shape[1]], dim=1)
    return loss + _compute_outlier_loss(torch.cat([general.detach(), learned], dim=1), labels)


def view_loss(rcfusion: RCFusion, rgb: Tensor, normals: Tensor, labels: Tensor, schedule: Schedule) -> Tensor:
    """Return the average of the views' mean cross-entropy and of their worst, as the guard needs all to be right."""
    views = rcfusion.views
    assert views is not None
    _, logits = views([trunk(x) for trunk, x in ((views.color, rgb), (views.depth, normals)) if trunk])
    losses = _compute_cross_entropies(logits.mT, labels[:, None].expand(logits.shape[:2]), schedule.label_smoothing)
    return (losses.mean() + losses.amax(1).mean()) / 2


def _compute_cross_entropies(logits: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """Return the cross-entropy for each label. That of an outlier is zero."""
    return cross_entropy(logits, labels, ignore_index=-1, reduction="none", label_smoothing=label_smoothing)


def _compute_outlier_loss(features: Tensor, labels: Tensor) -> Tensor:
    """Return a penalty for the cosine between each outlier's features and those of the batch's nearest real crop."""
    unit, is_outlier = normalize(features.float()), labels < 0
    cosines = unit @ unit.detach().T * ~is_outlier
    return _OUTLIER_WEIGHT * (cosines.amax(1).relu() * is_outlier).mean()
