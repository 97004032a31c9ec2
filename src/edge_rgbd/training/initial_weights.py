"""Make the network that training starts from: with pretrained backbones, or with the weights of an earlier run."""

import logging
from pathlib import Path

import torch

from edge_rgbd.data.dataset import Dataset
from edge_rgbd.errors import InputError
from edge_rgbd.models.rcfusion import RCFusion, Stream
from edge_rgbd.runs.plan import Plan
from edge_rgbd.runs.run import Run

logger = logging.getLogger(__name__)

# The layers that have one row for each class.
_CLASSIFIERS = ("classifier.", "color.head.", "depth.head.", "views.head.")


def make_initial_network(plan: Plan, dataset: Dataset, start: str | Run) -> RCFusion:
    """Make the plan's network from its seed, and load its initial weights.

    Args:
        plan: The settings of the training.
        dataset: The data that it will be trained on.
        start: An earlier run, or the backbones' weights: `none`, `imagenet`, or a safetensors file or directory.
    """
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(plan.seed)
        rcfusion = RCFusion(plan.architecture, len(dataset.classes))
        if isinstance(start, Run):
            _load_run(rcfusion, start, dataset)
        elif start != "none":
            _load_backbones(rcfusion.streams, start)
    return rcfusion


def _load_backbones(streams: list[Stream], weights: str) -> None:
    """Load `imagenet`, a directory's file for each backbone, or one file for the backbones that it fits."""
    is_directory, errors = weights != "imagenet" and Path(weights).is_dir(), {}
    for stream in streams:
        source = str(Path(weights, f"{stream.backbone}.safetensors")) if is_directory else weights
        try:
            stream.trunk.load_pretrained(source)
        except InputError as error:
            if is_directory or weights == "imagenet":
                raise
            errors[stream] = error
    if len(errors) == len(streams):
        raise errors[streams[-1]]
    for stream in errors:
        logger.warning(f"{weights} does not fit the backbone {stream.backbone}, so that gets its published weights.")
        stream.trunk.load_pretrained("imagenet")


def _load_run(rcfusion: RCFusion, earlier: Run, dataset: Dataset) -> None:
    """Copy an earlier run's weights. Classifiers need the same classes, and the patch guard the same settings."""
    ours, theirs = (
        {name: x for name, x in network.state_dict().items() if not name.startswith(_CLASSIFIERS)}
        for network in (rcfusion, earlier.network.rcfusion)
    )
    shapes = [{name: x.shape for name, x in state.items() if not name.startswith("views.")} for state in (ours, theirs)]
    if shapes[0] != shapes[1]:
        raise InputError(
            f"--init {earlier.directory}: that network has other layers. Give the options that it was trained with: "
            f"--preset {earlier.record.plan.preset}, and any --backbone, --inputs, --fusion or --manifold"
        )
    copied = earlier.network.rcfusion.state_dict() if earlier.record.classes == dataset.classes else theirs
    if earlier.record.plan.architecture.views != rcfusion.architecture.views:
        copied = {name: x for name, x in copied.items() if not name.startswith("views.")}
    rcfusion.load_state_dict(copied, strict=False)
    if seen := sum(sample.split != "train" for sample in earlier.select_training_samples(dataset)):
        logger.warning(
            f"{earlier.directory} was trained on {seen} of this dataset's calibration and test crops, so the "
            "thresholds may be too strict and the accuracy too optimistic."
        )
