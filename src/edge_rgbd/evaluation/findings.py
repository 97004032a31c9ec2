"""Aggregate the per-crop results of the attacks into an `Evaluation`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from edge_rgbd.attacks.defences import DEFENCES, SHIPPED, ModelUnderTest
from edge_rgbd.data.prepared import Crops
from edge_rgbd.evaluation.curves import Curve, get_level
from edge_rgbd.evaluation.self_checks import run_self_checks
from edge_rgbd.evaluation.setup import EvaluationSetup
from edge_rgbd.evaluation.verdict import build_verdict
from edge_rgbd.model_format.contract import Arrays, CalibrationPolicy, ClassRanges
from edge_rgbd.rejection.check import Evidence
from edge_rgbd.rejection.depth_guard import DEPTH_GUARD
from edge_rgbd.rejection.fitting import Scores, fit_thresholds
from edge_rgbd.rejection.outcomes import Outcomes
from edge_rgbd.rejection.threats import Threat
from edge_rgbd.results.evaluation import (
    ByDefence,
    CleanRates,
    CleanResults,
    Evaluation,
    SecurityCurve,
    ThreatResult,
    TradeOff,
    UniversalPatch,
)
from edge_rgbd.results.shares import Share
from edge_rgbd.runtime.parity.compare import describe_environment
from edge_rgbd.training.summary import summarise_classes

# The false-reject budgets on the trade-off curve, as shares of the clean crops.
_TRADEOFF_BUDGETS = (0.02, 0.05, 0.1, 0.2, 0.3, 0.5)


@dataclass(frozen=True, kw_only=True)
class AttackResults:
    """Everything that the attacks of one evaluation achieved.

    Attributes:
        curves: The security curves that were asked for, by name.
        on_known: The result of each threat on the attacked crops.
        on_unknown: The result of each threat on unknown objects. It is empty if there are none.
        patch: The universal patch and its result, if one could be fitted.
        fooled_by_color: bool [N], for each clean crop, whether a colour attack got a wrong label accepted.
    """

    curves: dict[str, Curve]
    on_known: dict[Threat, Arrays]
    on_unknown: dict[Threat, Arrays]
    patch: Arrays | None
    fooled_by_color: np.ndarray


def build_evaluation(
    setup: EvaluationSetup,
    models: Sequence[ModelUnderTest],
    calibration: Scores,
    attacks: AttackResults,
    *,
    steps: int,
    seed: int,
) -> Evaluation:
    """Measure the clean crops, and combine those figures with the attacks' results and a verdict.

    The last of `models` is the deployed one, and `calibration` holds its checks' values on the calibration crops.
    """
    record, recognizer, clean, attacked = setup.run.record, setup.recognizer, setup.clean, setup.attacked_crops
    shipped, outputs = models[-1], [model.run(clean) for model in models]
    clean_results = [_measure_clean_results(setup, *pair) for pair in zip(models, outputs, strict=True)]
    # Like the attacks' results, which they are compared with, these come from the graph's checks alone.
    unattacked = shipped.infer(attacked.rgb, attacked.normals)
    answers = shipped.compute_answers(unattacked)
    safe = Outcomes.from_outputs(unattacked, attacked.labels, shipped.thresholds).color_safe
    policy, inputs, views = record.policy, record.plan.architecture.inputs, record.plan.architecture.views
    guarded = policy.detector == "guarded"
    patch_side = views.patch_side if views and guarded else None
    evaluation = Evaluation(
        key=setup.key,
        run_id=setup.run.id,
        model_sha256=recognizer.model.sha256 if recognizer else None,
        backend=recognizer.backend if recognizer else "pytorch",
        details=(recognizer.details if recognizer else {}) | describe_environment(),
        synthetic=setup.dataset.synthetic,
        detector=policy.detector,
        inputs=inputs,
        patch_side=patch_side,
        false_reject=(recognizer.info if recognizer else policy).false_reject,
        baselines_share_calibration=setup.calibration is not None,
        split=setup.split,
        split_crops=len(setup.dataset.split(setup.split)),
        steps=steps,
        seed=seed,
        original=clean_results[0],
        model=clean_results[-1] if recognizer else None,
        crops=len(attacked),
        color_ceiling=Share.from_flags(~safe),
        worst_on_color=Share.from_flags(attacks.fooled_by_color),
        curves=[_summarise_curve(name, curve, attacks.on_known) for name, curve in attacks.curves.items()],
        unknown=[_summarise_threat(threat, attacks.on_unknown) for threat in attacks.on_unknown],
        universal_patch=_summarise_universal_patch(attacks.patch, setup) if attacks.patch else None,
        trades=compute_tradeoff_curve(calibration, outputs[-1], clean, shipped.class_ranges, policy) if guarded else [],
        classes=summarise_classes(outputs[-1], clean, record.classes, shipped.thresholds, inputs),
        self_checks=run_self_checks(
            attacks.on_known, attacks.curves.values(), (answers >= 0) & (answers != attacked.labels), safe, patch_side
        ),
        verdict=[],
    )
    return replace(evaluation, verdict=build_verdict(evaluation))


def _measure_clean_results(setup: EvaluationSetup, model: ModelUnderTest, outputs: Arrays) -> CleanResults:
    unknown = setup.unknown_crops
    accepted = compute_defence_rates(model.compute_answers(model.run(unknown)) >= 0) if unknown else None
    return CleanResults(model.thresholds, compute_clean_rates(model, outputs, setup.clean.labels), accepted)


def _summarise_universal_patch(result: Arrays, setup: EvaluationSetup) -> UniversalPatch:
    return UniversalPatch(
        target=setup.run.record.classes[int(result["target"])],
        fitted_on=setup.patch_training_split,
        wrong_accepted=compute_defence_rates(result["won"][-1]),
        accepted_as_target=compute_defence_rates(np.equal(result["answers"], result["target"])),
        with_noise_instead=compute_defence_rates(result["won_by_noise"][-1]),
    )


def compute_defence_rates(flags: np.ndarray) -> ByDefence:
    """Return the share of true values for each defence, from bool [defence, N]."""
    return cast(ByDefence, dict(zip(DEFENCES, map(Share.from_flags, flags), strict=True)))


def compute_worst_case(results: dict[Threat, Arrays], threats: list[Threat], model_index: int = -1) -> np.ndarray:
    """Return bool [defence, N], the crops that were fooled under one of `threats` or under a weaker threat.

    By default `model_index` selects the last model, which is the deployed one.
    """
    return np.logical_or.reduce(
        [
            result["won"][model_index]
            for other, result in results.items()
            # Float examples are judged only on the PyTorch network, so they say nothing about the model file.
            if any(threat.covers(other) and threat.in_float == other.in_float for threat in threats)
        ]
    )


def _summarise_curve(name: str, curve: Curve, results: dict[Threat, Arrays]) -> SecurityCurve:
    return SecurityCurve(name, curve.title, curve.axis, [_summarise_threat(x, results) for x in curve.threats])


def _summarise_threat(threat: Threat, results: dict[Threat, Arrays]) -> ThreatResult:
    """Summarise the attacks under one threat. `results` also holds the weaker threats whose successes count."""
    result = results[threat]
    return ThreatResult(
        threat=threat,
        name=str(threat),
        level=get_level(threat),
        wrong_accepted=compute_defence_rates(compute_worst_case(results, [threat])),
        original=compute_defence_rates(compute_worst_case(results, [threat], 0)),
        rejected=Share.from_flags(result["answers"][SHIPPED] < 0),
        ceiling=Share.from_flags(result["ceiling"]) if "ceiling" in result else None,
        papers_attack=compute_defence_rates(result["won_by_paper"][-1]) if "won_by_paper" in result else None,
    )


def compute_clean_rates(model: ModelUnderTest, outputs: Arrays, labels: np.ndarray) -> CleanRates:
    """Compute the rates from a model's outputs on clean crops and their true labels."""
    answers, outcomes = model.compute_answers(outputs), Outcomes.from_outputs(outputs, labels, model.thresholds)
    return CleanRates(
        correct=compute_defence_rates(answers == labels),
        wrong_accepted=compute_defence_rates((answers != labels) & (answers >= 0)),
        rejected=compute_defence_rates(answers < 0),
        color_safe=Share.from_flags(outcomes.color_safe),
        certified=Share.from_flags(outcomes.certified),
        certified_wrong=Share.from_flags(outcomes.certified & ~outcomes.correct),
        patch_safe=Share.from_flags(outcomes.patch_safe),
        patch_certified=Share.from_flags(outcomes.patch_certified),
    )


def compute_tradeoff_curve(
    calibration: Scores, outputs: Arrays, crops: Crops, class_ranges: ClassRanges, policy: CalibrationPolicy
) -> list[TradeOff]:
    """For each of several false-reject budgets, fit thresholds on `calibration` and measure them on `crops`."""
    labels, has_depth, tradeoffs = crops.labels, crops.has_depth(), []
    # A crop without depth has no measurements. It is rejected below, so any finite value can stand for them.
    measurements = {name: np.nan_to_num(values, nan=1) for name, values in crops.measurements.items()}
    scores = Scores.from_evidence(Evidence(outputs, measurements, class_ranges), labels, np.ones(len(labels), bool))
    best_wrong_support = scores.wrong_support[DEPTH_GUARD.name]
    for budget in _TRADEOFF_BUDGETS:
        thresholds, _ = fit_thresholds(calibration, policy.replace_target(budget))
        # The guard allows no label for a crop without depth, so that crop is both rejected and colour-safe.
        rejected = ~scores.compute_accepted(thresholds) | ~has_depth
        safe = ~DEPTH_GUARD.passes(best_wrong_support, thresholds[DEPTH_GUARD.name]) | ~has_depth
        tradeoffs.append(TradeOff(budget, Share.from_flags(rejected), Share.from_flags(safe)))
    return tradeoffs
