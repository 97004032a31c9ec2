"""Combine a preset, the user's options and a dataset into a `Plan`, the complete settings for one training run."""

import math
from pathlib import Path
from typing import Literal

from msgspec import UNSET
from msgspec.structs import replace

from edge_rgbd.data.dataset import Dataset
from edge_rgbd.errors import InputError
from edge_rgbd.limits import check_limit
from edge_rgbd.model_format.views import MAX_PATCH_SIDE
from edge_rgbd.models.architecture import Architecture, Views
from edge_rgbd.runs.plan import Adversary, Plan, Schedule
from edge_rgbd.runs.run import Run
from edge_rgbd.training.presets import PRESETS, Preset
from edge_rgbd.vision.crops import BOTH_BY_TILE, NORMALS_BY_TILE, WHOLE_CROP, Preprocessing

# A small dataset is trained for more epochs and with stronger augmentation than its preset says, up to these limits.
_MAX_EXTENDED_EPOCHS = 60
_MAX_AUGMENTATION_STRENGTH = 2.0
# The patch guard's network is small and starts from random weights, so it gets this many times the epochs.
_VIEW_EPOCHS_FACTOR = 2.5


def choose_preset(preset: str | Preset, adversary: Adversary | None, **architecture: object) -> Preset:
    """Look up a preset, and override its adversarial training and those `architecture` fields that are set.

    In a preset with general features, `backbone` replaces only the colour backbone, which gives those features.
    """
    if isinstance(preset, str):
        if preset not in PRESETS:
            raise InputError(f"unknown preset {preset!r}; the presets are {', '.join(PRESETS)}")
        preset = PRESETS[preset]
    if adversary and not (adversary.budgets and min(adversary.budgets) > 0 and adversary.steps > 0):
        raise InputError("adversarial training needs positive budgets and steps")
    changes = {name: value for name, value in architecture.items() if value}
    general = preset.architecture.general
    if general and (backbone := changes.pop("backbone", general.backbone)) != general.backbone:
        changes["general"] = replace(general, backbone=backbone)
        # The preset's familiarity threshold describes the features of its own backbone.
        preset = replace(
            preset, few_examples=preset.few_examples and replace(preset.few_examples, score_threshold=None)
        )
    if changes.get("inputs") == "normals":
        changes["general"] = UNSET
    return replace(
        preset,
        architecture=replace(preset.architecture, **changes),
        schedule=replace(preset.schedule, adversary=adversary or preset.schedule.adversary),
    )


def make_plan(
    preset: Preset,
    dataset: Dataset,
    *,
    start: str | Run,
    seed: int,
    flip: bool,
    fit_mode: Literal["stretch", "pad"],
    margin: float,
    patch_side: float | None,
    **schedule: float | None,
) -> Plan:
    """Adapt the preset to the dataset's size and layout. `schedule` fields that are not None override the result.

    `start` is the run that training starts from, or else the value of `--weights`.
    """
    overrides = {name: value for name, value in schedule.items() if value is not None}
    architecture = _configure_patch_guard(preset.architecture, patch_side, dataset)
    crop_count = len(dataset.split("train"))
    epochs_needed = math.ceil(preset.min_steps / math.ceil(crop_count / preset.schedule.batch_size))
    schedule_used, few_examples = _adjust_schedule(preset.schedule, epochs_needed, overrides), None
    if architecture.views:
        schedule_used = replace(schedule_used, view_epochs=math.ceil(_VIEW_EPOCHS_FACTOR * schedule_used.epochs))
    if dataset.layout == "ocid" or not architecture.general:
        schedule_used = replace(schedule_used, outlier_share=UNSET)
    if not (architecture.general and _has_general_features(start)):
        schedule_used = replace(schedule_used, freeze_general=UNSET, general_rate=UNSET)
    elif preset.few_examples and epochs_needed > preset.schedule.epochs:
        few_examples = preset.few_examples
        schedule_used = replace(schedule_used, freeze_general=True, general_rate=UNSET, outlier_share=UNSET)
        general = replace(architecture.general, fused_weight=few_examples.fused_weight)
        views = replace(architecture.views, inputs="normals") if architecture.views else UNSET
        architecture = replace(architecture, general=general, views=views)
    return Plan(
        preset=preset.name,
        architecture=architecture,
        schedule=schedule_used,
        preprocessing=Preprocessing(
            color_px=preset.architecture.color.input_px,
            normals_px=preset.architecture.depth.input_px,
            version=_choose_preprocessing_version(architecture),
            fit=fit_mode,
            margin=margin,
            normals="supplied" if dataset.layout == "ocid" else "computed",
        ),
        initial_weights=f"run {start.record.weights_sha256[:16]}" if isinstance(start, Run) else Path(start).name,
        seed=seed,
        flip=flip,
        few_examples=few_examples or UNSET,
    )


def _configure_patch_guard(architecture: Architecture, side: float | None, dataset: Dataset) -> Architecture:
    """Give a network the patch guard for stickers of this side, or none for 0. None keeps the preset's, if it can."""
    if side is not None and not 0 <= side <= MAX_PATCH_SIDE:
        raise InputError(f"--patch-side {side}: expected a share of the crop's side, from 0 to {MAX_PATCH_SIDE}")
    is_possible = architecture.inputs != "color" and dataset.layout != "ocid"
    if side and not is_possible:
        raise InputError("--patch-side needs raw depth and a network that reads it, so not OCID or --inputs color")
    if not is_possible or side == 0 or not (side or architecture.views):
        return replace(architecture, views=UNSET)
    views = architecture.views or Views()
    inputs = views.inputs if architecture.inputs == "both" else architecture.inputs
    return replace(architecture, views=replace(views, patch_side=side or views.patch_side, inputs=inputs))


def _choose_preprocessing_version(architecture: Architecture) -> int:
    """Return the version that tiles only the inputs that the patch guard reads, as the seams cost a little accuracy."""
    if not architecture.views:
        return WHOLE_CROP
    return NORMALS_BY_TILE if architecture.views.inputs == "normals" else BOTH_BY_TILE


def _has_general_features(start: str | Run) -> bool:
    """Tell whether the colour backbone starts from pretrained weights that no run has tuned."""
    return bool(start.record.plan.schedule.freeze_general) if isinstance(start, Run) else start != "none"


def _adjust_schedule(schedule: Schedule, epochs_needed: int, overrides: dict[str, float]) -> Schedule:
    """Lengthen a schedule that has fewer epochs than needed, apply the `overrides`, and validate the result."""
    if epochs_needed > schedule.epochs:
        strength = min(epochs_needed / schedule.epochs, _MAX_AUGMENTATION_STRENGTH)
        epochs = max(schedule.epochs, min(epochs_needed, _MAX_EXTENDED_EPOCHS))
        schedule = replace(schedule, epochs=epochs, augmentation_strength=strength)
    schedule = replace(schedule, **overrides)
    if schedule.epochs < 1 or schedule.trunk_epochs < 0 or not schedule.learning_rate > 0:
        raise InputError("epochs and the learning rate must be positive")
    if schedule.batch_size < 4:
        raise InputError(f"a batch of {schedule.batch_size} is too small for batch norm; use 4 or more")
    check_limit(schedule.batch_size, "crops in one training batch")
    return schedule
