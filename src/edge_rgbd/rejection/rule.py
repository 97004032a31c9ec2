"""Find all rejection checks, and derive from them a model's outputs, rejections and rejection reasons."""

import pkgutil
from collections.abc import Iterable, Sequence
from functools import cache
from importlib import import_module
from typing import TypeVar

import numpy as np

from edge_rgbd import rejection
from edge_rgbd.errors import InputError
from edge_rgbd.model_format.contract import REQUIRED_OUTPUTS, Arrays, ClassRanges, Thresholds
from edge_rgbd.rejection.check import Change, Check, CropCheck, Evidence, Guard, by_view
from edge_rgbd.vision.crops import RawCrop

C = TypeVar("C", bound=Check)

# The thresholds of a network before calibration: the two checks that every model has, both turned off.
UNCALIBRATED = Thresholds(score=None, guard=None)


@cache
def get_all_checks() -> tuple[Check, ...]:
    """Return every check that a module of this package defines, in order of priority."""
    modules = [import_module(module.name) for module in pkgutil.iter_modules(rejection.__path__, f"{__package__}.")]
    checks = {value.name: value for module in modules for value in vars(module).values() if isinstance(value, Check)}
    return tuple(sorted(checks.values(), key=lambda check: (check.priority, check.name)))


def get_checks(thresholds: Thresholds, kind: type[C]) -> list[C]:
    """Return the checks of this kind that a run or a model has, which are those that its thresholds name.

    Raises:
        InputError: If a threshold belongs to a check that this release does not have, and so cannot enforce.
    """
    if unknown := thresholds.keys() - {check.name for check in get_all_checks()}:
        raise InputError(f"this release has no check named {', '.join(sorted(unknown))}; upgrade edge-rgbd")
    return [check for check in get_all_checks() if check.name in thresholds and isinstance(check, kind)]


def get_graph_checks(thresholds: Thresholds) -> list[Check]:
    """Return those of a run's or a model's checks that run inside the graph."""
    return [check for check in get_checks(thresholds, Check) if not isinstance(check, CropCheck)]


def get_graph_limits(thresholds: Thresholds) -> dict[str, float]:
    """Return the number that the graph compares with for each of its checks, by the check's name."""
    return {check.name: check.limit(thresholds[check.name]) for check in get_graph_checks(thresholds)}


def output_names(thresholds: Thresholds) -> tuple[str, ...]:
    """Return the names of the outputs that a graph with these checks needs, in the model file's order."""
    names = list(REQUIRED_OUTPUTS)
    for check in get_checks(thresholds, Check):
        names += [*check.outputs, check.certified_output] if isinstance(check, Guard) else check.outputs
    return tuple(dict.fromkeys(names))


def measure_crops(crops: Sequence[RawCrop], checks: Iterable[Check]) -> Arrays:
    """Let each `CropCheck` among `checks` measure the raw crops. The result has one row for each crop."""
    crop_checks = [check for check in checks if isinstance(check, CropCheck)]
    return {check.name: np.array([check.measure(crop) for crop in crops]) for check in crop_checks}


def fit_class_ranges(measurements: Arrays, labels: np.ndarray, class_count: int) -> ClassRanges:
    """Return the ranges of every check that has them, given the measurements and the labels of the training crops."""
    checks = [check for check in get_all_checks() if isinstance(check, CropCheck) and check.name in measurements]
    fitted = {check.name: check.fit_ranges(measurements[check.name], labels, class_count) for check in checks}
    return {name: ranges for name, ranges in fitted.items() if ranges}


def compute_allowed_labels(outputs: Arrays, has_depth: np.ndarray, thresholds: Thresholds) -> Arrays:
    """Return each guard's `allowed_output`, given the graph's float outputs and bool [N] `has_depth`.

    This and `compute_decisions` are the graph's reject rule in NumPy. `Network.decide` is the same rule in PyTorch.
    """
    allowed = {}
    for guard in get_checks(thresholds, Guard):
        allowed[guard.allowed_output] = guard.passes(outputs[guard.output], thresholds[guard.name])
        if guard.needs_depth and thresholds[guard.name] is not None:
            allowed[guard.allowed_output][~has_depth] = False
    return allowed


def compute_decisions(outputs: Arrays, thresholds: Thresholds) -> Arrays:
    """Return `reject` and each guard's `certified_output`, given the graph's float outputs and the allowed labels."""
    evidence, guards = Evidence(outputs), get_checks(thresholds, Guard)
    accepted = _apply_checks(
        [check for check in get_graph_checks(thresholds) if check not in guards], evidence, thresholds
    )
    allowed = {guard.certified_output: by_view(outputs[guard.allowed_output]) for guard in guards}
    for labels in allowed.values():
        accepted &= labels[np.arange(len(labels)), :, evidence.label].all(1)
    return {name: accepted & (labels.any(1).sum(1) == 1) for name, labels in allowed.items()} | {"reject": ~accepted}


def apply_crop_checks(evidence: Evidence, thresholds: Thresholds) -> Arrays:
    """Return the graph's outputs, with the rejections of the checks that run after it added to the flags."""
    outputs, passed = evidence.outputs, _apply_checks(get_checks(thresholds, CropCheck), evidence, thresholds)
    certified = {guard.certified_output for guard in get_checks(thresholds, Guard)}
    return outputs | {name: outputs[name] & passed for name in certified} | {"reject": outputs["reject"] | ~passed}


def get_rejection_reasons(evidence: Evidence, rejected: np.ndarray, thresholds: Thresholds) -> list[str | None]:
    """For each crop that `rejected` marks, return the reason of the first check that it fails. Others get None."""
    reasons: list[str | None] = [None] * len(rejected)
    if rejected.any():
        checks = get_checks(thresholds, Check)
        # A crop whose outputs are not finite is rejected even if no check fails, and gets the first check's reason.
        first_failed = np.argmin([_apply_check(check, evidence, thresholds) for check in checks], axis=0)
        for row in np.flatnonzero(rejected):
            reasons[row] = checks[first_failed[row]].reason
    return reasons


def passes_all_except(evidence: Evidence, thresholds: Thresholds, ignored: Check) -> np.ndarray:
    """Tell, as bool [N], which crops pass every check of a run or a model other than `ignored`."""
    return _apply_checks([x for x in get_checks(thresholds, Check) if x.name != ignored.name], evidence, thresholds)


def get_bounding_guards(outputs: Arrays, change: Change) -> list[Guard]:
    """Return the guards, of the model that gave these outputs, whose proof applies to this change to a crop."""
    guards = (check for check in get_all_checks() if isinstance(check, Guard) and check.allowed_output in outputs)
    return [guard for guard in guards if guard.bounds(change, outputs)]


def compute_possible_labels(outputs: Arrays, change: Change) -> np.ndarray:
    """Return, as bool [N, C], the labels that no proof rules out from being accepted after this change."""
    possible = np.ones(outputs["logits"].shape, bool)
    for guard in get_bounding_guards(outputs, change):
        possible &= by_view(outputs[guard.allowed_output]).any(1)
    return possible


def _apply_checks(checks: Sequence[Check], evidence: Evidence, thresholds: Thresholds) -> np.ndarray:
    passed = np.ones(len(evidence.label), bool)
    for check in checks:
        passed &= _apply_check(check, evidence, thresholds)
    return passed


def _apply_check(check: Check, evidence: Evidence, thresholds: Thresholds) -> np.ndarray:
    """Tell which crops pass a check. If the check is on but its input is missing, none does."""
    if not check.is_available(evidence):
        return np.full(len(evidence.label), thresholds[check.name] is None)
    return check.passes(check.values(evidence), thresholds[check.name])
