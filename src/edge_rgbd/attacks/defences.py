"""The four defences under which every adversarial example is judged.

A defence is a rule that accepts or rejects a label, given the network's outputs. `undefended` always accepts.
`detector` is the paper's detector alone, which limits the distance from the features to the class centroid. `shipped`
is the whole reject rule, as deployed. `depth_alone` takes the label of the depth head, a classifier that sees only
depth, and rejects when its probability is low.
"""

from dataclasses import dataclass, field
from typing import get_args

import numpy as np

from edge_rgbd.data.prepared import Crops
from edge_rgbd.model_format.contract import Arrays, ClassRanges, Infer, Thresholds
from edge_rgbd.rejection.check import Evidence
from edge_rgbd.rejection.depth_guard import DEPTH_GUARD
from edge_rgbd.rejection.familiarity import FAMILIARITY
from edge_rgbd.rejection.rule import apply_crop_checks
from edge_rgbd.results.evaluation import Defence

DEFENCES: tuple[Defence, ...] = get_args(Defence)
SHIPPED = DEFENCES.index("shipped")


@dataclass(frozen=True)
class ModelUnderTest:
    """The PyTorch network or a model file, with the thresholds of each defence.

    Attributes:
        infer: Maps the two uint8 input batches to the outputs.
        thresholds: The thresholds that it ships with.
        detector_threshold: The threshold of the paper's detector, fitted to the whole false-reject budget.
        depth_alone_threshold: The least probability that `depth_alone` accepts, fitted to the same budget.
        class_ranges: The usual sizes of each class, if it has the size check.
    """

    infer: Infer
    thresholds: Thresholds
    detector_threshold: float
    depth_alone_threshold: float
    class_ranges: ClassRanges = field(default_factory=dict)

    def run(self, crops: Crops) -> Arrays:
        """Return the outputs for some crops, including rejections by the checks that run after the graph."""
        return apply_crop_checks(
            Evidence(self.infer(crops.rgb, crops.normals), crops.measurements, self.class_ranges), self.thresholds
        )

    def compute_answers(self, outputs: Arrays) -> np.ndarray:
        """Return int [defence, N]: the label that each defence accepts, or -1 if it rejects the crop."""
        label, depth = outputs["logits"].argmax(1), outputs[DEPTH_GUARD.output]
        return np.stack(
            [
                label,
                np.where(FAMILIARITY.passes(outputs[FAMILIARITY.output], self.detector_threshold), label, -1),
                np.where(outputs["reject"], -1, label),
                np.where(DEPTH_GUARD.passes(depth.max(1), self.depth_alone_threshold), depth.argmax(1), -1),
            ]
        )

    def get_thresholds(self, defence: Defence) -> Thresholds:
        """Return the thresholds that an attack on this defence has to get past."""
        if defence == "shipped":
            return self.thresholds
        least_probability = self.depth_alone_threshold if defence == "depth_alone" else None
        return Thresholds({FAMILIARITY.name: self.detector_threshold, DEPTH_GUARD.name: least_probability})
