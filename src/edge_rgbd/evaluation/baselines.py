"""Fit the two baseline defences that the shipped reject rule is compared with.

They are the paper's detector alone, and the depth head alone. The PyTorch network and the model file each get
thresholds that are fitted on their own outputs.
"""

import math

import numpy as np

from edge_rgbd.attacks.defences import ModelUnderTest
from edge_rgbd.data.prepared import Crops
from edge_rgbd.model_format.contract import CalibrationPolicy, Infer, ModelInfo
from edge_rgbd.rejection.check import Evidence
from edge_rgbd.rejection.depth_guard import DEPTH_GUARD
from edge_rgbd.rejection.familiarity import FAMILIARITY
from edge_rgbd.rejection.fitting import Scores, fit_thresholds
from edge_rgbd.runs.run import RunRecord


def fit_baselines(
    infer: Infer, settings: RunRecord | ModelInfo, calibration: Crops, *, sees_depth: bool
) -> tuple[ModelUnderTest, Scores]:
    """Fit both baselines to reject the share `false_reject`, as in `settings`, of the known calibration crops.

    If the network does not use depth (`sees_depth` is false), the depth-only baseline rejects everything.

    Returns:
        The model with the thresholds of every defence, and its checks' values on the calibration crops.
    """
    thresholds, class_ranges = settings.thresholds, settings.class_ranges
    false_reject = (settings.policy if isinstance(settings, RunRecord) else settings).false_reject
    outputs, usable = calibration.compute_outputs(infer), calibration.has_depth()
    evidence = Evidence(outputs, calibration.measurements, class_ranges)
    scores = Scores.from_evidence(evidence, calibration.labels, usable).select_checks(thresholds)
    centroid_thresholds, _ = fit_thresholds(scores, CalibrationPolicy(detector="centroid", false_reject=false_reject))
    detector = FAMILIARITY.limit(centroid_thresholds[FAMILIARITY.name])
    top_probability = outputs[DEPTH_GUARD.output].max(1)[usable & (calibration.labels >= 0)]
    depth_alone = float(np.quantile(top_probability, false_reject, method="lower")) if sees_depth else math.inf
    return ModelUnderTest(infer, thresholds, detector, depth_alone, class_ranges), scores
