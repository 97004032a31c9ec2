"""Judge each requirement against each result that bears on it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from edge_rgbd.console import format_list
from edge_rgbd.rejection.threats import ANY_COLOR
from edge_rgbd.results.evaluation import Evaluation
from edge_rgbd.results.shares import Share
from edge_rgbd.robot.checking.report import Row
from edge_rgbd.robot.checking.requirements import CLEAN, Requirements, ThreatLimit
from edge_rgbd.robot.checking.result_files import ResultFiles
from edge_rgbd.robot.scoring.report import Score
from edge_rgbd.runtime.bench.measure import BenchReport
from edge_rgbd.runtime.parity.compare import ParityReport

R = TypeVar("R")
L = TypeVar("L")

# With fewer timed calls, there is over a 5% chance that none of them was among the slowest 1%.
_MIN_CALLS = 300
_THREAT_TITLE = "At most {} of crops get a wrong label accepted under {}"
_ADVICE_BY_CAUSE = {
    "not found": "Most were not found: see score.html. Check `--max-distance-m`, `--max-size-m` and the depth unit.",
    "wrong label": "Most got a wrong label: collect more views of those classes, and train or teach again.",
}
_REJECTED_ADVICE = "Most were rejected: teach views from this room, or run `calibrate --data` with crops from it."
_PRECISION_ADVICE = (
    "See the false detections in score.html. Collect those objects as unknown, and run `calibrate --wrong-accepted`."
)
_DEPTH_ADVICE = (
    "Certified results do not resist changes to depth. If the model has the patch guard, `run --require "
    "patch-certified` keeps one small sticker from changing a label. "
    "Otherwise, keep attackers away from the objects and the camera's data."
)
_UNGUARDED_ADVICE = "The model has no depth guard. Run `calibrate --detector guarded`, and export again."
_COLOR_ADVICE = "Run `calibrate` with a larger `--false-reject`, or act only on certified results (`run --require`)."


def judge_requirements(requirements: Requirements, results: ResultFiles) -> list[Row]:
    """Return at least one row for each requirement."""
    rows, threats = [], requirements.threats
    clean_limit = threats.pop(CLEAN).share if CLEAN in threats else None
    for limit, title, judge in (
        (requirements.min_recall, "Recall is at least {}", _judge_recall),
        (requirements.min_precision, "Precision is at least {}", _judge_precision),
    ):
        if limit is not None:
            rows += _judge_results(title.format(_format_limit(limit)), judge, limit, results.score, "score --out")
    for limit, outcome, judge_clean, options in (
        (requirements.max_clean_rejected, "clean crops are rejected", _judge_clean_rejected, "--model"),
        (requirements.max_unknown_accepted, "unknown objects are accepted", _judge_unknown, "--model --unknown"),
        (clean_limit, "clean crops get a wrong label accepted", _judge_clean_wrong, "--model"),
    ):
        if limit is not None:
            title = f"At most {_format_limit(limit)} of {outcome}"
            rows += _judge_results(title, judge_clean, limit, results.evaluate, f"evaluate {options}")
    for name, threat_limit in threats.items():
        rows += _judge_threat(name, threat_limit, results.evaluate)
    if requirements.parity:
        title = "The model file agrees with its original (parity)"
        rows += _judge_results(title, _judge_parity, None, results.parity, "parity")
    if max_ms := requirements.max_p99_ms:
        title = f"99% of crops are classified within {max_ms:g} ms"
        rows += _judge_results(title, _judge_latency, max_ms, results.bench, "bench --out")
    return rows


def _judge_results(
    title: str, judge: Callable[[R, L], Row | None], limit: L, results: dict[Path, R], command: str
) -> list[Row]:
    """Return a row for each result that `judge` can compare with `limit`, or else one that asks to run `command`."""
    rows = [
        replace(row, requirement=row.requirement or title, source=str(path))
        for path, result in results.items()
        if (row := judge(result, limit))
    ]
    advice = f"Run `{command}`, and pass its result to `check`."
    return rows or [Row(requirement=title, verdict="too little data", advice=advice)]


def _format_limit(share: float) -> str:
    return f"{100 * share:.4g}%"


def _judge_share(share: Share, limit: float, advice: str, unit: str = "crops", *, is_minimum: bool = False) -> Row:
    """Compare a share with its limit. `advice` is for a value that misses it."""
    if not share.total:
        return Row(verdict="too little data", advice=f"There were no {unit} to measure this on.")
    sample = f"{share.count} of {share.total} {unit}"
    row = Row(verdict="pass", value=f"{share.value:.1%}", share=share, sample=sample)
    if share.low >= limit if is_minimum else share.high <= limit:
        return row
    if share.value < limit if is_minimum else share.value > limit:
        return replace(row, verdict="fail", advice=advice)
    if required_total := share.compute_required_total(limit):
        advice = f"Measure about {required_total} {unit}. The value meets the limit, but its interval does not."
    else:
        advice = "No sample size can show that exactly this limit is met. Relax it a little."
    return replace(row, verdict="too little data", advice=advice)


def _judge_recall(result: Score, limit: float) -> Row:
    counts = result.overall
    remedy = _ADVICE_BY_CAUSE.get(max(counts.lost, key=counts.lost.__getitem__, default=""), _REJECTED_ADVICE)
    advice = f"{counts.objects - counts.recognised} objects were lost. {remedy}"
    return _judge_share(Share.from_counts(counts.recognised, counts.objects), limit, advice, "objects", is_minimum=True)


def _judge_precision(result: Score, limit: float) -> Row:
    share = Share.from_counts(result.overall.false, result.overall.accepted).invert()
    return _judge_share(share, limit, _PRECISION_ADVICE, "detections", is_minimum=True)


def _judge_clean_rejected(result: Evaluation, limit: float) -> Row:
    advice = "Run `calibrate` with a smaller `--false-reject`, or with `--data` from the robot's room."
    return _judge_share(result.shipped.clean.rejected["shipped"], limit, advice)


def _judge_unknown(result: Evaluation, limit: float) -> Row | None:
    advice = "Collect such objects as unknown, and run `calibrate --wrong-accepted`. Or train them as a class."
    accepted = result.shipped.unknown_accepted
    return _judge_share(accepted["shipped"], limit, advice) if accepted else None


def _judge_clean_wrong(result: Evaluation, limit: float) -> Row:
    advice = "Run `calibrate --wrong-accepted`, or collect more views of the classes that are confused."
    return _judge_share(result.shipped.clean.wrong_accepted["shipped"], limit, advice)


def _judge_threat(name: str, limit: ThreatLimit, results: dict[Path, Evaluation]) -> list[Row]:
    strength = "" if limit.up_to is None else f" up to {limit.up_to:g}"
    title = _THREAT_TITLE.format(_format_limit(limit.share), f"the threat {name}{strength}")
    rows = _judge_results(title, partial(_judge_curve, name), limit, results, f"evaluate --model --threat {name}")
    if rows[0].source or not results:
        return rows
    curves = [curve for result in results.values() for curve in result.curves]
    measured = format_list(f"{curve.name} up to {curve.points[-1].level:g}" for curve in curves)
    remedy = "Lower `up_to`." if any(x.name == name for x in curves) else f"Run `evaluate --threat {name}`."
    return [replace(rows[0], advice=f"The results have only the threats {measured}. {remedy}")]


def _judge_curve(name: str, result: Evaluation, limit: ThreatLimit) -> Row | None:
    """Judge a threat by the weakest measured strength that is at least `limit.up_to`. A proof takes precedence."""
    points = [point for curve in result.curves if curve.name == name for point in curve.points]
    if not (point := next((x for x in points if x.level >= (limit.up_to or points[-1].level)), None)):
        return None
    success_rate, ceiling = point.wrong_accepted["shipped"], point.ceiling
    # This one threat is also run on all evaluated crops, and not only on the few that the curves use.
    if point.threat == ANY_COLOR:
        success_rate, ceiling = result.worst_on_color, ceiling and result.shipped.clean.color_safe.invert()
    advice = _DEPTH_ADVICE if not point.threat.leaves_depth else _COLOR_ADVICE if ceiling else _UNGUARDED_ADVICE
    row = _judge_share(success_rate, limit.share, advice)
    if ceiling and result.proofs_hold and success_rate.count <= ceiling.count and ceiling.high <= limit.share:
        row = replace(_judge_share(ceiling, limit.share, ""), is_proven=True)
    elif (failed := result.failed_check_names) and row.verdict == "pass":
        advice = f"A self-check failed, so the true value may be higher: '{failed[0]}'. See evaluation.html."
        row = replace(row, verdict="too little data", advice=advice)
    return replace(row, requirement=_THREAT_TITLE.format(_format_limit(limit.share), point.threat.describe()))


def _judge_parity(result: ParityReport, _: None) -> Row:
    sample = f"{sum(part.examples for part in result.sets.values())} examples"
    if result.passed:
        return Row(verdict="pass", value=f"agrees on {result.backend}", sample=sample)
    advice = f"Export with a higher `--precision`: {result.failure_message}."
    return Row(verdict="fail", value=f"differs on {result.backend}", sample=sample, advice=advice)


def _judge_latency(result: BenchReport, max_p99_ms: float) -> Row:
    # The first backend is the one that `run` chooses.
    backend, latency = result.backends[0].backend, result.backends[0].stages["classify"]
    row = Row(verdict="pass", value=f"{latency.p99_ms:.2f} ms on {backend}", sample=f"{latency.calls} calls")
    if not latency.p99_ms <= max_p99_ms:
        advice = "Train with `--preset edge`, export in int8, or use a faster backend or power mode."
        return replace(row, verdict="fail", advice=advice)
    if latency.calls < _MIN_CALLS:
        advice = f"Run `bench` with more `--seconds`, so that it times at least {_MIN_CALLS} calls."
        return replace(row, verdict="too little data", advice=advice)
    return row
