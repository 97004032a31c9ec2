"""The built-in presets.

`paper` follows Zheng et al. (docs/paper.md), and `resnet` is a smaller network of the same kind. `accurate` and `edge`
take general features from a pretrained colour backbone, so that they recognise their classes in other rooms.
"""

import msgspec
from msgspec.structs import replace

from edge_rgbd.models.architecture import Architecture, GeneralFeatures, TrunkShape, Views
from edge_rgbd.runs.plan import FewExamples, Schedule


class Preset(msgspec.Struct, frozen=True, kw_only=True):
    """A named network architecture, with the hyperparameters to train it."""

    name: str
    architecture: Architecture
    schedule: Schedule
    min_steps: int = 0
    """If the schedule has fewer optimisation steps than this, it gets more epochs and stronger augmentation."""
    few_examples: FewExamples | None = None
    """What else changes for a dataset that small."""


PAPER = Preset(
    name="paper",
    architecture=Architecture(color=TrunkShape(224), depth=TrunkShape(224), taps="blocks", projection="convolved"),
    schedule=Schedule(
        epochs=50, trunk_epochs=5, batch_size=64, optimizer="rmsprop", learning_rate=1e-4, weight_decay=2e-4
    ),
)

# Of the sizes in benchmarks/frontier.py, the short last stage has the largest colour-safe share.
RESNET = Preset(
    name="resnet",
    architecture=Architecture(
        color=TrunkShape(96, (64, 128, 256, 256), (2, 2, 2, 1)),
        depth=TrunkShape(64, (64, 128, 256, 256), (2, 2, 2, 1)),
        taps="stages",
        projection="pooled",
    ),
    schedule=Schedule(
        epochs=16,
        batch_size=32,
        optimizer="adamw",
        learning_rate=2e-3,
        trunk_rate=0.3,
        weight_decay=0.05,
        label_smoothing=0.1,
        distillation=0.5,
    ),
    min_steps=300,
)

# These two presets were tuned for recall in another room. It falls with a smaller colour input, with fewer DINOv2
# blocks, and with a larger `fused_weight` on a small dataset. A narrower depth trunk lowers the colour-safe share.
ACCURATE = Preset(
    name="accurate",
    architecture=replace(
        RESNET.architecture,
        color=TrunkShape(84),
        general=GeneralFeatures(backbone="dinov2", fused_weight=0.5),
        views=Views(),
    ),
    schedule=replace(RESNET.schedule, freeze_general=True, outlier_share=0.04),
    min_steps=RESNET.min_steps,
    # A score of 9.5 is a cosine of about 0.56 to the centroid.
    few_examples=FewExamples(
        fused_weight=0.15, score_threshold=9.5, guard_share_of_chance=0.3, patch_share_of_chance=0.03
    ),
)

EDGE = Preset(
    name="edge",
    architecture=replace(
        RESNET.architecture,
        depth=TrunkShape(64, (64, 128, 256), (1, 1, 1)),
        color=TrunkShape(128),
        projection_width=128,
        general=GeneralFeatures(backbone="mobilenetv4", fused_weight=0.5),
        views=Views(inputs="normals"),
    ),
    schedule=replace(RESNET.schedule, general_rate=0.5, outlier_share=0.04),
    min_steps=RESNET.min_steps,
    # A score of 11.7 is a cosine of about 0.32 to the centroid.
    few_examples=FewExamples(
        fused_weight=0.15, score_threshold=11.7, guard_share_of_chance=0.6, patch_share_of_chance=0.03
    ),
)

PRESETS = {preset.name: preset for preset in (ACCURATE, EDGE, RESNET, PAPER)}
