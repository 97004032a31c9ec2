"""The model file's contract: the input, output and constant names and the metadata that its readers rely on."""

from collections.abc import Callable
from typing import Literal

import msgspec
import numpy as np

from edge_rgbd.model_format.views import PatchInfo
from edge_rgbd.vision.camera import Camera
from edge_rgbd.vision.crops import Preprocessing

# The version of the model format that this release writes, and the newest that it reads.
FORMAT = 2
# The ONNX operator set and the ONNX intermediate representation (IR) version of every exported graph.
OPSET = 18
IR_VERSION = 10
# Keys in the ONNX metadata. They hold `ModelInfo` as JSON, a few synthetic test crops (probes), the embeddings of some
# training and calibration crops, and the checksum.
METADATA_KEY = "edge_rgbd"
PROBES_KEY = "edge_rgbd_probes"
EXAMPLES_KEY = "edge_rgbd_examples"
CHECKSUM_KEY = "edge_rgbd_sha256"

INPUTS = ("rgb", "normals")
# Every model has these outputs. It may have more, and `ModelFile.outputs` lists them all.
REQUIRED_OUTPUTS = ("logits", "reject", "certified", "score", "depth_probs", "allowed")
# From format 2, a model also outputs what the classifier, the depth head and any patch head read. These are called
# embeddings.
EMBEDDING_OUTPUTS = ("features", "depth_features", "patch_features")
# The heads are the weights that can be replaced without retraining a backbone. This maps each one's name to its key in
# the network's state dict. In the graph, each is a constant named `network.` followed by that key.
HEADS = {
    "classifier_weight": "rcfusion.classifier.weight",
    "classifier_bias": "rcfusion.classifier.bias",
    "centroids": "centroids",
    "depth_head_weight": "rcfusion.depth.head.weight",
    "depth_head_bias": "rcfusion.depth.head.bias",
    "patch_head_weight": "rcfusion.views.head.weight",
    "patch_head_bias": "rcfusion.views.head.bias",
}

Target = Literal["tensorrt", "cpu"]
Precision = Literal["fp32", "fp16", "int8"]
# Which checks can reject a prediction. `centroid` uses only the distance from the features to the class centroid.
# `guarded` adds the depth guard, which requires that depth alone also supports the predicted class, and the patch guard
# of a network that has one.
Detector = Literal["guarded", "centroid"]
Arrays = dict[str, np.ndarray]
# For a check that compares a measurement with the predicted class, the lowest and the highest usual value of each
# class, in the order of the logits. The key is the check's name.
ClassRanges = dict[str, list[tuple[float, float]]]
# A function that takes uint8 [N, H, W, 3] batches of colour and of normals, and returns the graph's outputs by name.
Infer = Callable[[np.ndarray, np.ndarray], Arrays]


class Thresholds(dict[str, float | None]):
    """The threshold of each rejection check that a run or a model has, by the check's name. None turns a check off.

    Treat the mapping as read-only.
    """

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    @classmethod
    def from_json(cls, value: object) -> "Thresholds":
        """Validate and convert a decoded JSON object. Every version of the format has the keys `score` and `guard`."""
        thresholds = cls(msgspec.convert(value, dict[str, float | None]))
        if thresholds.get("score") is None or "guard" not in thresholds:
            raise ValueError("expected the thresholds `score` and `guard`")
        return thresholds


def get_threshold_constant(check: str) -> str:
    """Return the name of the graph's constant that holds a check's threshold."""
    return f"{check}_threshold"


class Bounds(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The range to which a check's fitted threshold is clamped. None means that this side has no bound.

    Attributes:
        strictest: The threshold never rejects more than this one does.
        loosest: The threshold never accepts more than this one does, even if it then exceeds the false-reject budget.
    """

    strictest: float | None = None
    loosest: float | None = None

    @property
    def pinned(self) -> float | None:
        """The only permitted threshold if both bounds are equal, or else None."""
        return self.loosest if self.loosest == self.strictest else None


class CalibrationPolicy(msgspec.Struct, frozen=True, kw_only=True):
    """The requirements on the thresholds, from the user's options and the preset. `fit_thresholds` applies them.

    Attributes:
        detector: Which checks are on.
        false_reject: The budget: the largest share of the known calibration crops that the checks together reject.
        wrong_accepted: If it is set, `false_reject` is derived from it, as the smallest budget at which at most this
            share of the calibration crops is accepted with a wrong label.
        outliers_accepted: If it is set, the familiarity check passes at most this share of synthetic outliers, as far
            as the budget permits.
        bounds: The bounds of each check that has some, by the check's name.
    """

    detector: Detector
    false_reject: float
    wrong_accepted: float | None = None
    outliers_accepted: float | None = None
    bounds: dict[str, Bounds] = {}

    def replace_target(self, false_reject: float, wrong_accepted: float | None = None) -> "CalibrationPolicy":
        """Return the policy for a target that the user gives, which overrides the `strictest` bounds.

        The `loosest` bounds stay, because they reject clutter, which the calibration crops do not show.
        """
        bounds = {name: Bounds(loosest=x.loosest) for name, x in self.bounds.items() if x.loosest is not None}
        return msgspec.structs.replace(self, false_reject=false_reject, wrong_accepted=wrong_accepted, bounds=bounds)


class HeadInfo(msgspec.Struct, frozen=True, kw_only=True):
    """How a model's classifier and centroids were made, so that `teach` can extend them in the same way.

    Attributes:
        classifier: `linear` if the classifier was trained, or `nearest_centroid` if it was computed from the centroids.
        feature_norm: The Euclidean norm of every feature vector, to which the centroids are scaled. None if it varies.
    """

    classifier: Literal["linear", "nearest_centroid"]
    feature_norm: float | None


class TaughtInfo(msgspec.Struct, frozen=True, kw_only=True):
    """Where a model that `teach` wrote comes from.

    Attributes:
        run_id: The `run_id` of the exported model that teaching started from, whose backbones this one has.
        crops: The digests of all crops that it was taught, so that no evaluation counts them as held out.
    """

    run_id: str
    crops: list[str]


class ModelInfo(msgspec.Struct, frozen=True, kw_only=True):
    """The metadata that a model file stores as JSON.

    Attributes:
        format: The version of the model format.
        classes: The class names, in the order of the logits.
        target: What the file is optimised for: `tensorrt` or `cpu`.
        precision: The number format of the backbones and projections. Everything else is fp32.
        detector: `centroid` rejects by the distance to the class centroid, and `guarded` adds the depth guard.
        false_reject: The largest share of the calibration crops that the thresholds were allowed to reject.
        thresholds: The threshold of each rejection check.
        preprocessing: How a crop is turned into the graph's inputs.
        camera: The camera of the crops on which the thresholds were fitted.
        synthetic: Whether the training data was rendered.
        run_id: Identifies the weights and thresholds of the PyTorch network that was exported, and so the parity
            examples that belong to this file.
        exported_by: The name and version of the program that wrote the file.
        class_ranges: Each class's usual sizes in metres, under `size`. Empty for a model without the size check.
        patch: The stickers that the patch guard covers, and its masks. None for a model without that guard.
        taught: What `teach` started from. None for a model that `export` wrote.
        policy: The run's calibration policy, whose `detector` and `false_reject` are those above. None if the file
            does not record it.
        heads: The kind of classifier. None if the file does not record it.
    """

    format: int
    classes: list[str]
    target: Target
    precision: Precision
    detector: Detector
    false_reject: float
    thresholds: Thresholds
    preprocessing: Preprocessing
    camera: Camera
    synthetic: bool
    run_id: str
    exported_by: str
    class_ranges: ClassRanges = {}
    patch: PatchInfo | None = None
    taught: TaughtInfo | None = None
    policy: CalibrationPolicy | None = None
    heads: HeadInfo | None = None
