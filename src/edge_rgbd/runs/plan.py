"""The settings that determine what training produces. A run stores all of them, so presets can change later."""

from typing import Literal

import msgspec
from msgspec import UNSET

from edge_rgbd.model_format.contract import Bounds, CalibrationPolicy, Detector
from edge_rgbd.models.architecture import Architecture
from edge_rgbd.rejection.depth_guard import DEPTH_GUARD
from edge_rgbd.rejection.familiarity import FAMILIARITY
from edge_rgbd.rejection.patch_guard import PATCH_GUARD
from edge_rgbd.vision.crops import Preprocessing
from edge_rgbd.vision.inputs import Inputs

_DEFAULT_FALSE_REJECT = 0.1
# A network that was trained on synthetic outliers may pass this share of new ones.
_OUTLIERS_ACCEPTED = 0.05


class Adversary(msgspec.Struct, frozen=True, kw_only=True):
    """Settings for adversarial training, in which half of each batch is attacked using the current weights.

    Attributes:
        budgets: The largest changes to a pixel (L-infinity), in grey levels of 0..255. Each batch picks one at random.
        inputs: Which images the attack changes: `color`, `normals` or `both`.
        steps: Optimisation steps per attack.
    """

    budgets: tuple[float, ...]
    inputs: Inputs = "normals"
    steps: int = 3


class Schedule(msgspec.Struct, frozen=True, kw_only=True):
    """The hyperparameters of training. A trunk is the backbone of the colour stream or of the depth stream.

    Attributes:
        epochs: Epochs of training the fused network. They follow the `trunk_epochs`.
        batch_size: Crops per optimisation step, over all processes together.
        optimizer: `adamw` has a linear warm-up and a cosine decay. `rmsprop` has a constant learning rate, and the
            momentum of 0.9 that Zheng et al. use (docs/paper.md).
        learning_rate: The learning rate, before any warm-up or decay is applied.
        weight_decay: The optimiser's weight decay.
        trunk_epochs: Epochs of first fine-tuning each trunk on its own input. If there are any, the trunks are frozen
            afterwards.
        label_smoothing: The label smoothing of the cross-entropy losses, from 0 to 1.
        distillation: The share of the depth-only classifier's target that is the fused network's prediction. The rest
            is the true label.
        trunk_rate: The trunks' learning rate, as a multiple of `learning_rate`.
        augmentation_strength: A multiplier for the random rotation, zoom and shift. Files store it under the key
            `variety`.
        adversary: The settings for adversarial training, or None to train on clean crops only.
        freeze_general: Whether the backbone that gives general features keeps its pretrained weights.
        general_rate: If that backbone is tuned, its learning rate as a multiple of the other trunk's. Unset means 1.
        outlier_share: If it is set, this many synthetic crops without an object are added for each training crop.
        view_epochs: Epochs of training the patch guard's network, after everything else. Unset if there is none.
    """

    epochs: int
    batch_size: int
    optimizer: Literal["adamw", "rmsprop"]
    learning_rate: float
    weight_decay: float
    trunk_epochs: int = 0
    label_smoothing: float = 0.0
    distillation: float = 0.0
    trunk_rate: float = 1.0
    augmentation_strength: float = msgspec.field(default=1.0, name="variety")
    adversary: Adversary | None = None
    freeze_general: bool | msgspec.UnsetType = UNSET
    general_rate: float | msgspec.UnsetType = UNSET
    outlier_share: float | msgspec.UnsetType = UNSET
    view_epochs: int | msgspec.UnsetType = UNSET


class FewExamples(msgspec.Struct, frozen=True, kw_only=True):
    """How a network with general features is fitted to a small dataset, which shows few objects in few places.

    Whatever is learned from such data describes those objects and places only. So the colour backbone is frozen,
    the label is that of the nearest centroid, the trained features count for little, the patch guard reads only depth,
    and the thresholds leave room for other objects of the classes.

    Attributes:
        fused_weight: The value for `GeneralFeatures.fused_weight`.
        score_threshold: The familiarity threshold by default, and its loosest value if the user gives a target. None
            leaves it to calibration. Files store it under the key `score`.
        guard_share_of_chance: The depth guard allows at least every label that has this share of a blind guess's
            probability. From a new viewpoint, the depth head often prefers another class of a similar shape.
        patch_share_of_chance: The same for each view of the patch guard, relative to the view's best label.
    """

    fused_weight: float
    score_threshold: float | None = msgspec.field(name="score")
    guard_share_of_chance: float
    patch_share_of_chance: float | msgspec.UnsetType = UNSET

    def compute_bounds(self, class_count: int) -> dict[str, Bounds]:
        """Return the bounds on the thresholds, by the check's name."""
        shares = {DEPTH_GUARD.name: self.guard_share_of_chance, PATCH_GUARD.name: self.patch_share_of_chance}
        bounds = {name: Bounds(strictest=share / class_count) for name, share in shares.items() if share is not UNSET}
        if self.score_threshold is None:
            return bounds
        return {FAMILIARITY.name: Bounds(strictest=self.score_threshold, loosest=self.score_threshold)} | bounds


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    """Everything that determines what training produces, apart from the data.

    Attributes:
        preset: The name of the preset that the plan started from.
        architecture: The network's layers.
        schedule: The hyperparameters of training.
        preprocessing: How a crop is turned into the network's inputs.
        initial_weights: `imagenet`, `none`, the name of the file or directory that the backbones were initialised from,
            or `run` and the start of an earlier run's checksum.
        seed: The seed for initialisation, shuffling and augmentation.
        flip: Whether augmentation mirrors crops left to right.
        few_examples: How the heads and thresholds are fitted if the dataset is small. Unset for any other.
    """

    preset: str
    architecture: Architecture
    schedule: Schedule
    preprocessing: Preprocessing
    initial_weights: str
    seed: int
    flip: bool
    few_examples: FewExamples | msgspec.UnsetType = UNSET

    def make_policy(self, detector: Detector, class_count: int) -> CalibrationPolicy:
        """Return the default calibration policy of a network that was trained by this plan."""
        return CalibrationPolicy(
            detector=detector,
            false_reject=_DEFAULT_FALSE_REJECT,
            outliers_accepted=_OUTLIERS_ACCEPTED if self.schedule.outlier_share else None,
            bounds=self.few_examples.compute_bounds(class_count) if self.few_examples else {},
        )
