"""Summarise a trained network's accuracy and rejections on clean held-out crops, overall and for each class."""

import numpy as np

from edge_rgbd.data.dataset import Dataset
from edge_rgbd.data.prepared import Crops
from edge_rgbd.data.samples import Split
from edge_rgbd.model_format.contract import Arrays, Thresholds
from edge_rgbd.rejection.depth_guard import DEPTH_GUARD
from edge_rgbd.rejection.outcomes import Outcomes
from edge_rgbd.results.training import ClassSummary, Summary
from edge_rgbd.runs.run import Run
from edge_rgbd.vision.inputs import Inputs

# Depth confuses class A with class B if it finds B plausible for at least this share of A's crops.
_CONFUSED_SHARE = 0.25


def summarise_run(run: Run, dataset: Dataset, split: Split, crops: Crops, calibration: Crops) -> Summary:
    """Measure the run on `crops`, which come from `split`, and count the calibration crops that it rejects."""
    record, infer = run.record, run.network.copy_for_inference().run
    rule = record.thresholds, record.class_ranges
    outputs, inputs = crops.compute_decisions(infer, *rule), record.plan.architecture.inputs
    rejected = (outputs if calibration is crops else calibration.compute_decisions(infer, *rule))["reject"]
    known = crops.labels >= 0
    calibrated = {sample.label for sample in dataset.split("calibration")}
    strictest = {name: x.strictest for name, x in record.policy.bounds.items() if x.strictest is not None}
    return Summary(
        run=str(run.directory),
        synthetic=dataset.synthetic,
        detector=record.policy.detector,
        false_reject=record.policy.false_reject,
        thresholds=record.thresholds,
        split=split,
        crops=int(known.sum()),
        shares=Outcomes.from_outputs(outputs, crops.labels, record.thresholds).shares(known),
        classes=summarise_classes(outputs, crops, record.classes, record.thresholds, inputs),
        without_calibration=[name for name in record.classes if name not in calibrated],
        unknown_crops=int((~known).sum()),
        unknown_accepted=int((~known & ~outputs["reject"]).sum()),
        inputs=inputs,
        calibration_crops=int((calibration.labels >= 0).sum()),
        calibration_rejected=int(rejected[calibration.labels >= 0].sum()),
        loosened=[name for name, threshold in strictest.items() if record.thresholds.get(name) == threshold],
    )


def summarise_classes(
    outputs: Arrays, crops: Crops, classes: list[str], thresholds: Thresholds, inputs: Inputs
) -> list[ClassSummary]:
    """Return each class's results, given the network's `outputs` for `crops`.

    Depth finds a class plausible if the depth-only classifier ranks it first, or if the depth guard allows it.
    """
    labels, sees_depth = crops.labels, inputs != "color"
    outcomes = Outcomes.from_outputs(outputs, labels, thresholds)
    probabilities = outputs[DEPTH_GUARD.output]
    plausible = probabilities == probabilities.max(1, keepdims=True)
    if thresholds[DEPTH_GUARD.name] is not None:
        plausible |= outputs[DEPTH_GUARD.allowed_output]
    plausible &= (crops.has_depth() & sees_depth)[:, None]
    summaries = []
    for label, name in enumerate(classes):
        rows = labels == label
        count = int(rows.sum())
        votes = plausible[rows].sum(0)
        others = [classes[c] for c in np.argsort(-votes) if c != label and votes[c] >= max(_CONFUSED_SHARE * count, 1)]
        alone = plausible[rows, label] & (plausible[rows].sum(1) == 1)
        told_by_depth = float(alone.mean()) if count and sees_depth else None
        summaries.append(ClassSummary(name, count, outcomes.shares(rows) if count else None, others, told_by_depth))
    return summaries
