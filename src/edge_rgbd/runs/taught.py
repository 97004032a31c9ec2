"""Combine a run's backbones with the heads of a model that `teach` wrote, so that PyTorch can attack that model."""

import torch
from msgspec.structs import replace

from edge_rgbd.errors import InputError
from edge_rgbd.model_format.contract import HEADS
from edge_rgbd.model_format.editing import read_heads
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.runs.run import Run, build_untrained_network

# The colour stream's own classifier is used only in training, so a model file does not have it.
_COLOR_HEAD = "rcfusion.color.head."


def apply_taught_heads(run: Run, model: ModelFile) -> Run:
    """Return the run with a taught model's classes, heads and thresholds, or as it is for any other model.

    The result exists only in memory. The crops that the model was taught count as its training crops.

    Raises:
        InputError: If the model was taught from another run.
    """
    info, record = model.info, run.record
    if info.taught is None:
        return run
    if info.taught.run_id != run.id:
        raise InputError(
            f"{model.path}: it was taught from a model that is not of {run.directory} in its current state"
        )
    taught = set(info.taught.crops)
    splits = {split: [x for x in digests if x not in taught] for split, digests in record.data.splits.items()}
    splits["train"] += info.taught.crops
    held_out = [name for name in record.data.held_out_classes if name not in info.classes]
    record = replace(
        record,
        classes=info.classes,
        thresholds=info.thresholds,
        class_ranges=info.class_ranges,
        data=replace(record.data, splits=splits, held_out_classes=held_out),
    )
    network = build_untrained_network(record)
    unused = {key: torch.zeros_like(x) for key, x in network.state_dict().items() if key.startswith(_COLOR_HEAD)}
    heads = {HEADS[name]: torch.tensor(weights) for name, weights in read_heads(model).items()}
    network.load_state_dict(run.network.state_dict() | unused | heads)
    return Run(run.directory, record, network.to(run.network.centroids.device), taught_id=info.run_id)
