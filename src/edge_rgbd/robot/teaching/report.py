"""Measure what teaching gained for the taught classes, and what it cost the others."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np

from edge_rgbd.model_format.contract import Arrays, ModelInfo, Thresholds
from edge_rgbd.rejection.check import CropCheck, Evidence
from edge_rgbd.rejection.depth_guard import DEPTH_GUARD
from edge_rgbd.rejection.outcomes import Outcomes
from edge_rgbd.rejection.rule import apply_crop_checks, get_checks
from edge_rgbd.robot.teaching.examples import select_rows
from edge_rgbd.robot.teaching.heads import Heads
from edge_rgbd.runtime.parity.compare import ParityReport
from edge_rgbd.runtime.parity.examples import Examples
from edge_rgbd.vision.crops import has_depth

FIGURES = {
    "correct": "Accuracy",
    "right_accepted": "Right and accepted",
    "color_safe": "Colour-safe",
    "patch_safe": "Patch-safe",
}


@dataclass(frozen=True)
class TaughtClass:
    """The result for one class of the new data. The counts of confusions are by the other class's name.

    Attributes:
        name: The class's name.
        is_new: Whether the original model lacked it.
        fitted_crops: How many of its crops the heads were fitted on.
        checked_crops: How many the figures below come from.
        is_held_out: Whether those are other crops than the fitted ones.
        shares: The shares of those crops, by the names in `FIGURES`.
        mistaken_for: How many of them get another class as their best guess.
        takes_from: How many checked crops of other classes get this one as their best guess.
        same_shape_as: For how many of them the depth guard also allows another class.
    """

    name: str
    is_new: bool
    fitted_crops: int
    checked_crops: int
    is_held_out: bool
    shares: dict[str, float]
    mistaken_for: dict[str, int]
    takes_from: dict[str, int]
    same_shape_as: dict[str, int]


@dataclass(frozen=True)
class Change:
    """The shares of some crops before and after teaching, by the names in `FIGURES`."""

    crops: int
    before: dict[str, float]
    after: dict[str, float]


@dataclass(frozen=True)
class TeachReport:
    """The result of `teach`, which is also saved as `teach.json`.

    Attributes:
        model: The path of the new model file, or None if it failed the parity gate.
        classes: All of its classes, in the order of its logits.
        taught: The result for each class of the new data.
        old_crops: Where the crops of the original's classes come from, as a phrase.
        old_overall: What changed for all of those crops together.
        old_classes: The same for each of their classes.
        thresholds: The new model's thresholds.
        original_thresholds: Those of the original.
        parity: The parity gate's result, or None if the original has no `parity.npz` beside it.
    """

    model: str | None
    classes: list[str]
    taught: list[TaughtClass]
    old_crops: str
    old_overall: Change
    old_classes: dict[str, Change]
    thresholds: Thresholds
    original_thresholds: Thresholds
    parity: ParityReport | None
    kind: Literal["teach"] = "teach"


def build_report(
    before: tuple[Heads, ModelInfo],
    after: tuple[Heads, ModelInfo],
    stored: Arrays,
    new: Arrays,
    parity: Examples | None,
) -> TeachReport:
    """Compare two models on the `stored` examples or the `parity` crops, and measure `after` on the `new` examples."""
    if parity:
        clean, origin = parity.sets["clean"], "the clean crops of parity.npz, without the size check"
        old = clean.original | {"labels": clean.labels, "has_depth": has_depth(clean.normals)}
    elif stored["is_calibration"].any():
        old, origin = select_rows(stored, stored["is_calibration"]), "the model's stored calibration examples"
    else:
        old, origin = stored, "the model's stored training examples"
    labels, is_held_out, classes = new["labels"], new["is_calibration"], after[1].classes
    checked = select_rows(new, (labels >= 0) & (is_held_out | ~np.isin(labels, labels[is_held_out])))
    old_before, old_after, results = _classify(*before, old), _classify(*after, old), _classify(*after, checked)

    def compare_shares(rows: np.ndarray) -> Change:
        return Change(int(rows.sum()), _compute_shares(old_before, rows), _compute_shares(old_after, rows))

    def describe_class(label: int) -> TaughtClass:
        def count_classes(others: np.ndarray) -> dict[str, int]:
            return dict(Counter(classes[other] for other in others if other != label).most_common())

        rows = results["labels"] == label
        return TaughtClass(
            name=classes[label],
            is_new=label >= len(before[1].classes),
            fitted_crops=int(np.count_nonzero((labels == label) & ~is_held_out)),
            checked_crops=int(rows.sum()),
            is_held_out=bool(is_held_out[labels == label].any()),
            shares=_compute_shares(results, rows),
            mistaken_for=count_classes(results["predicted"][rows]),
            takes_from=count_classes(
                np.concatenate([x["labels"][x["predicted"] == label] for x in (old_after, results)])
            ),
            same_shape_as=count_classes(np.nonzero(results["allowed"][rows])[1]),
        )

    return TeachReport(
        model=None,
        classes=classes,
        taught=[describe_class(label) for label in np.unique(results["labels"]).tolist()],
        old_crops=origin,
        old_overall=compare_shares(old["labels"] >= 0),
        old_classes={classes[x]: compare_shares(old["labels"] == x) for x in np.unique(old["labels"]).tolist()},
        thresholds=after[1].thresholds,
        original_thresholds=before[1].thresholds,
        parity=None,
    )


def _classify(heads: Heads, info: ModelInfo, examples: Arrays) -> Arrays:
    """Return each example's outcomes by the names in `FIGURES`, and its true, predicted and allowed labels."""
    outputs, labels = heads.compute_outputs(examples, examples["has_depth"], info.thresholds), examples["labels"]
    # The parity examples are prepared crops, whose size in metres is not known.
    unmeasured = {x.name: None for x in get_checks(info.thresholds, CropCheck) if x.name not in examples}
    outputs = apply_crop_checks(
        Evidence(outputs, examples, info.class_ranges), Thresholds(info.thresholds | unmeasured)
    )
    outcomes = Outcomes.from_outputs(outputs, labels, info.thresholds)
    return vars(outcomes) | {
        "right_accepted": outcomes.correct & ~outcomes.rejected,
        "labels": labels,
        "predicted": outputs["logits"].argmax(1),
        "allowed": outputs[DEPTH_GUARD.allowed_output],
    }


def _compute_shares(results: Arrays, rows: np.ndarray) -> dict[str, float]:
    return {name: float(results[name][rows].mean()) for name in FIGURES}
