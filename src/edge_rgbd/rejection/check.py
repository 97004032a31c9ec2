"""The base classes of rejection checks.

A check computes one value for each crop, and rejects the crop if that value is beyond a threshold. The thresholds are
fitted to a false-reject budget: the share of clean crops of known classes that all checks together may reject.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from edge_rgbd.model_format.contract import Arrays, ClassRanges, Detector
from edge_rgbd.vision.crops import RawCrop

# A NumPy array or a PyTorch tensor.
_Array = TypeVar("_Array", bound=Any)

# The rejection reason for a crop with too few depth readings.
NO_DEPTH = "no depth"


@dataclass(frozen=True, kw_only=True)
class Change:
    """What an attacker may change in a crop.

    Attributes:
        color: Whether the colour image may change.
        depth: Whether the depth image, or the normals made from it, may change.
        patch_side: The side of the square that holds the change, as a share of the crop's side. None means anywhere.
    """

    color: bool
    depth: bool
    patch_side: float | None = None


COLOR_ONLY = Change(color=True, depth=False)
# A sticker of any colour and depth, which is so small that every patch guard covers it.
SMALL_STICKER = Change(color=True, depth=True, patch_side=0.0)


@dataclass(frozen=True)
class Evidence:
    """What the checks know about a batch of N crops.

    Attributes:
        outputs: The graph's outputs, by name.
        measurements: What each `CropCheck` measured on the raw crops, by the check's name.
        class_ranges: The usual values of those measurements for each class, by the check's name.
    """

    outputs: Arrays
    measurements: Mapping[str, np.ndarray] = field(default_factory=dict)
    class_ranges: ClassRanges = field(default_factory=dict)

    @cached_property
    def label(self) -> np.ndarray:
        """The index of each crop's predicted class, as int [N]."""
        return self.outputs["logits"].argmax(1)


class Check:
    """One test of the reject rule. Derive from `ScoreCheck`, `Guard` or `CropCheck`.

    Attributes:
        name: The key of its threshold in a run and in a model's metadata.
        reason: What a prediction gives as its `reason` when this check rejects it.
        priority: If several checks reject a crop, the one with the lowest number gives the reason.
        budget_shares: The shares of the false-reject budget that calibration tries for this check. It takes the
            first, unless another rejects more unknown objects. Empty means whatever the other checks leave.
            A guard's share includes what earlier guards reject, and the last guard's limits them all.
        outputs: The names of the graph outputs that belong to this check.
        passes_all: A threshold that every finite value passes. The graph holds it while the check is turned off.
    """

    name: str
    reason: str
    priority = 100
    budget_shares: tuple[float, ...] = (0.1,)
    outputs: tuple[str, ...] = ()
    passes_all = math.inf

    def is_on(self, detector: Detector) -> bool:
        """Tell whether calibration fits this check. The `centroid` detector uses only the familiarity check."""
        return detector == "guarded"

    def is_available(self, evidence: Evidence) -> bool:
        """Tell whether the evidence holds what this check reads."""
        return all(name in evidence.outputs for name in self.outputs)

    def values(self, evidence: Evidence) -> np.ndarray:
        """Return the number that is compared with the threshold, for each crop."""
        raise NotImplementedError

    def passes(self, values: np.ndarray, threshold: float | None) -> np.ndarray:
        """Tell which values pass. NaN never does, and a threshold of None passes all others."""
        return values <= self.limit(threshold)

    def limit(self, threshold: float | None) -> float:
        """Return the number that values are compared with."""
        return self.passes_all if threshold is None else threshold

    def fit(self, values: np.ndarray, max_rejected: int) -> float:
        """Return the strictest threshold that rejects at most `max_rejected` of these values."""
        # This is the paper's Algorithm 2 in the limit of a zero step.
        return float(np.sort(values)[max(len(values) - 1 - max_rejected, 0)])

    def covers(self, change: Change) -> bool:
        """Tell whether it is proven that this change cannot influence the check at all."""
        return False


class ScoreCheck(Check):
    """Passes a crop if one graph output, float32 [N], is at most the threshold.

    Attributes:
        output: The name of that output.
    """

    output: str

    @property
    def outputs(self) -> tuple[str, ...]:  # type: ignore[override]
        """The name of the score's output, as a tuple of one."""
        return (self.output,)

    def values(self, evidence: Evidence) -> np.ndarray:
        """Return each crop's score, straight from the graph's output."""
        return evidence.outputs[self.output]


def by_view(values: _Array) -> _Array:
    """Return a guard's output as [N, V, C]. A guard without views has one."""
    return values[:, None] if values.ndim == 2 else values


class Guard(Check):
    """Allows each label whose support is at least the threshold, and passes a crop if its label is allowed.

    A label's support is how strongly the guard's own classifier backs it, such as its probability. A guard may have
    several views of the crop, each with its own support. A label then passes only if every view allows it.

    Attributes:
        output: The name of the graph output, float32 [N, C] or [N, V, C] for V views, that holds each label's support.
        allowed_output: The name of the graph output, bool and of the same shape, that says which labels are allowed.
        certified_output: The name of the graph output, bool [N], that marks accepted crops with one allowed label.
        needs_depth: Whether it allows no label for a crop without depth, as long as it is on.
    """

    output: str
    allowed_output: str
    certified_output: str
    needs_depth = False
    passes_all = 0.0

    @property
    def outputs(self) -> tuple[str, ...]:  # type: ignore[override]
        """The names of the outputs that hold the support and the allowed labels."""
        return self.output, self.allowed_output

    def values(self, evidence: Evidence) -> np.ndarray:
        """Return the support of each crop's predicted label, in the view that supports it least."""
        return by_view(evidence.outputs[self.output])[np.arange(len(evidence.label)), :, evidence.label].min(1)

    def compute_max_wrong_support(self, outputs: Arrays, labels: np.ndarray) -> np.ndarray:
        """Return the highest support [N] that any view gives to a label other than the crop's true one."""
        support = by_view(outputs[self.output]).max(1)
        return np.asarray((support * (np.arange(support.shape[1]) != labels[:, None])).max(1))

    def bounds(self, change: Change, outputs: Arrays) -> bool:
        """Tell whether it is proven that, after this change, only a label that some view allows now can pass."""
        return self.covers(change)

    def passes(self, values: np.ndarray, threshold: float | None) -> np.ndarray:
        """Tell which supports are high enough."""
        return values >= self.limit(threshold)

    def fit(self, values: np.ndarray, max_rejected: int) -> float:
        """Return the highest threshold that rejects at most `max_rejected` of these supports."""
        return -super().fit(-values, max_rejected)


class CropCheck(Check):
    """A check that runs after the graph, on a fact: a measurement of the raw crop, such as its size in metres."""

    def measure(self, crop: RawCrop) -> float | np.ndarray:
        """Return the measurement for one raw crop. `values` may combine it with the predicted label."""
        raise NotImplementedError

    def fit_ranges(
        self, measurements: np.ndarray, labels: np.ndarray, class_count: int
    ) -> list[tuple[float, float]] | None:
        """Return each class's usual range, given the training crops' measurements. None if it needs none."""
        return None

    def is_available(self, evidence: Evidence) -> bool:
        """Tell whether the crops were measured, which they cannot be in a dataset that has no raw depth."""
        return self.name in evidence.measurements

    def values(self, evidence: Evidence) -> np.ndarray:
        """Return the measurements, which by default are compared with the threshold as they are."""
        return evidence.measurements[self.name]
