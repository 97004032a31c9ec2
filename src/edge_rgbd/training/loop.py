"""The training loop.

It has up to three stages: fine-tuning each backbone (trunk) alone, training the fused network, and training the patch
guard's network.
"""

import logging
import math
import time
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from msgspec.structs import replace
from torch import nn

from edge_rgbd.console import progress
from edge_rgbd.errors import InputError
from edge_rgbd.models.rcfusion import RCFusion
from edge_rgbd.runs.checkpoint import Checkpoint
from edge_rgbd.runs.plan import Schedule
from edge_rgbd.torch_support.processes import SINGLE_PROCESS, ProcessGroup
from edge_rgbd.torch_support.sync_batch_norm import synchronise_batch_norm
from edge_rgbd.torch_support.threads import use_free_cores
from edge_rgbd.training.step import Loss, Step, TrainingCrops, choose_memory_format, fused_loss, trunk_loss, view_loss

logger = logging.getLogger(__name__)

# AdamW's learning rate rises linearly over about this share of a stage, and then follows a cosine decay.
_WARM_UP_SHARE = 0.1
# The hyperparameters of the first stage. Its length comes from the run's `trunk_epochs`, and not from `epochs` here.
# A smaller batch size of the run applies here too, as it is usually chosen to save memory.
_TRUNK_TUNING = Schedule(epochs=0, batch_size=32, optimizer="adamw", learning_rate=3e-4, weight_decay=0.05)
# The hyperparameters for the patch guard's network. The batch size and the augmentation are the run's.
_VIEW_TRAINING = replace(_TRUNK_TUNING, learning_rate=2e-3, label_smoothing=0.1)
# Training has diverged if an epoch's mean loss reaches this multiple of log(class count). Random guessing gives a
# multiple of 3, because the loss is a sum over three classifiers.
_DIVERGED_LOSS = 15


@dataclass(frozen=True)
class _Stage:
    """A range of epochs with its own optimiser and loss, during which the `frozen` modules are not trained."""

    name: str
    epochs: range
    schedule: Schedule
    frozen: list[nn.Module]
    loss: Loss


def fit(
    rcfusion: RCFusion,
    crops: TrainingCrops,
    schedule: Schedule,
    *,
    seed: int,
    flip: bool,
    device: torch.device,
    checkpoint: Checkpoint | None = None,
    processes: ProcessGroup = SINGLE_PROCESS,
) -> None:
    """Train `rcfusion` in place on `crops`, resuming from a saved `checkpoint`, and leave it in eval mode.

    An epoch's randomness depends only on the seed and the epoch's number, so resumed training gives the same weights as
    uninterrupted training.

    Raises:
        InputError: If training diverges, or if a batch has fewer crops than there are processes.
    """
    rcfusion.to(device, memory_format=choose_memory_format(rcfusion, device))  # type: ignore[call-overload]
    trunk_epochs, fused_end = schedule.trunk_epochs, schedule.trunk_epochs + schedule.epochs
    total = fused_end + (schedule.view_epochs or 0)
    done = checkpoint.restore_weights(rcfusion) if checkpoint else 0
    if done:
        logger.info(f"Resuming after epoch {done} of {total}.")

    pretrained: list[nn.Module] = [s.trunk for s in rcfusion.general_streams if schedule.freeze_general]
    tuning = replace(
        _TRUNK_TUNING,
        batch_size=min(_TRUNK_TUNING.batch_size, schedule.batch_size),
        adversary=schedule.adversary,
        general_rate=schedule.general_rate,
    )
    view_schedule = replace(
        _VIEW_TRAINING, batch_size=schedule.batch_size, augmentation_strength=schedule.augmentation_strength
    )
    frozen_in_fusion: list[nn.Module] = [s.trunk for s in rcfusion.streams] if trunk_epochs else pretrained
    for stage in (
        _Stage("trunks", range(trunk_epochs), tuning, pretrained, trunk_loss),
        _Stage("fusion", range(trunk_epochs, fused_end), schedule, frozen_in_fusion, fused_loss),
        _Stage("patch guard", range(fused_end, total), view_schedule, [], view_loss),
    ):
        if not (epochs := range(max(done, stage.epochs.start), stage.epochs.stop)):
            continue
        rcfusion.train().zero_grad()
        for module in stage.frozen:
            module.eval().requires_grad_(False)
        optimizer = _make_optimizer(rcfusion, stage.schedule)
        if checkpoint and done in stage.epochs[1:]:
            checkpoint.restore_optimizer(optimizer)
        step = Step(rcfusion, stage.loss, stage.schedule, flip=flip, processes=processes)
        for epoch in epochs:
            started = time.monotonic()
            title = f"Epoch {epoch + 1} of {total}" + (f" ({stage.name})" if total > schedule.epochs else "")
            # The multiplier exceeds any realistic epoch count, so no two pairs of seed and epoch share a generator.
            generator = torch.Generator().manual_seed(seed * 100_003 + epoch)
            with synchronise_batch_norm(rcfusion) if processes.size > 1 else nullcontext():
                own_loss = _train_epoch(step, crops, stage, epoch, optimizer, generator, processes, title)
            loss = sum(processes.all_gather(own_loss))
            if not loss < _DIVERGED_LOSS * math.log(rcfusion.classifier.out_features):
                if checkpoint:
                    checkpoint.discard()
                raise InputError(f"training diverged in epoch {epoch + 1} (loss {loss:.3g}); lower --learning-rate")
            if checkpoint:
                checkpoint.save(rcfusion, optimizer, epochs_done=epoch + 1)
            logger.info(f"{title}: loss {loss:.3f}, {len(crops) / (time.monotonic() - started):.0f} crops/s")
    rcfusion.eval().requires_grad_(True).zero_grad()


def _train_epoch(
    step: Step,
    crops: TrainingCrops,
    stage: _Stage,
    epoch: int,
    optimizer: torch.optim.Optimizer,
    generator: torch.Generator,
    processes: ProcessGroup,
    title: str,
) -> float:
    """Train for one epoch, and return this process's share of the mean loss per batch."""
    # The batches have nearly equal sizes, because batch norm cannot train on a last batch of one crop.
    batches = torch.randperm(len(crops), generator=generator).tensor_split(
        math.ceil(len(crops) / stage.schedule.batch_size)
    )
    if len(batches[-1]) < processes.size:
        raise InputError(f"{processes.size} processes cannot share a batch of {len(batches[-1])}; raise --batch-size")
    total = torch.zeros(())
    for number, rows in enumerate(progress(batches, title, total=len(batches))):
        use_free_cores()
        if stage.schedule.optimizer == "adamw":
            elapsed = (epoch - stage.epochs.start + (number + 0.5) / len(batches)) / len(stage.epochs)
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * min(elapsed / _WARM_UP_SHARE, (1 + math.cos(math.pi * elapsed)) / 2)
        total = step(crops, rows.numpy(), generator) + total
        optimizer.step()
    return total.item() / len(batches)


def _make_optimizer(rcfusion: RCFusion, schedule: Schedule) -> torch.optim.Optimizer:
    """Make the schedule's optimiser, with parameter groups for the trunks and for all other layers."""
    slowed = rcfusion.general_streams if schedule.general_rate else []
    trunks = [p for stream in rcfusion.streams if stream not in slowed for p in stream.trunk.parameters()]
    general = [p for stream in slowed for p in stream.trunk.parameters()]
    others = [p for name, p in rcfusion.named_parameters() if ".trunk." not in name]
    shares = schedule.trunk_rate, 1.0, schedule.trunk_rate * (schedule.general_rate or 1.0)
    groups = [
        {"params": parameters, "lr": schedule.learning_rate * share, "peak_lr": schedule.learning_rate * share}
        for parameters, share in zip((trunks, others, general), shares, strict=True)
        if parameters
    ]
    if schedule.optimizer == "rmsprop":
        return torch.optim.RMSprop(groups, momentum=0.9, weight_decay=schedule.weight_decay)
    return torch.optim.AdamW(groups, weight_decay=schedule.weight_decay, fused=True)
