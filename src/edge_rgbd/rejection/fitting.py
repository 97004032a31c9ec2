"""Fit the thresholds of all checks together, on crops that training never saw.

The false-reject budget is the share of clean crops of known classes that the checks together may reject.
"""

import math
from collections.abc import Container
from dataclasses import dataclass, field, replace
from itertools import product

import msgspec
import numpy as np

from edge_rgbd.errors import InputError
from edge_rgbd.model_format.contract import Bounds, CalibrationPolicy, Thresholds
from edge_rgbd.rejection.check import Check, Evidence, Guard
from edge_rgbd.rejection.familiarity import FAMILIARITY
from edge_rgbd.rejection.rule import get_all_checks, get_checks

# The false-reject budgets that are tried for a `wrong_accepted` target, in steps of one percentage point.
_BUDGETS = np.arange(100) / 100


@dataclass(frozen=True)
class Scores:
    """The values of the checks on N held-out crops, and what is true of those crops.

    Attributes:
        values: Each check's values [N], by the check's name.
        known: bool [N], whether the crop is of one of the classes.
        correct: bool [N], whether its predicted label is right.
        wrong_support: The highest support [N] that each guard gives to a wrong label, by the guard's name.
        outlier_distances: The familiarity check's values on synthetic outliers, or None if there are none.
    """

    values: dict[str, np.ndarray]
    known: np.ndarray
    correct: np.ndarray
    wrong_support: dict[str, np.ndarray] = field(default_factory=dict)
    outlier_distances: np.ndarray | None = None

    @classmethod
    def from_evidence(cls, evidence: Evidence, labels: np.ndarray, has_depth: np.ndarray) -> "Scores":
        """Score crops whose label is a class index, or -1 for an unknown object.

        Crops without depth are rejected whatever the thresholds, so they are left out.
        """
        checks = [check for check in get_all_checks() if check.is_available(evidence)]
        values = {check.name: check.values(evidence)[has_depth] for check in checks}
        guards = [check for check in checks if isinstance(check, Guard)]
        wrong_support = {
            guard.name: guard.compute_max_wrong_support(evidence.outputs, labels)[has_depth] for guard in guards
        }
        scores = cls(values, (labels >= 0)[has_depth], (evidence.label == labels)[has_depth], wrong_support)
        if not scores.known.any():
            raise InputError("no calibration crop has enough depth readings")
        if not all(np.isfinite(x).all() for x in values.values()):
            raise InputError("the network's outputs are not finite, so it cannot be calibrated; train it again")
        return scores

    def select_checks(self, names: Container[str]) -> "Scores":
        """Return the same scores with the values of these checks alone."""
        return replace(self, values={name: values for name, values in self.values.items() if name in names})

    def compute_accepted(self, thresholds: Thresholds) -> np.ndarray:
        """Tell which crops pass every check at these thresholds."""
        checks = get_checks(thresholds, Check)
        return np.logical_and.reduce([c.passes(self.values[c.name], thresholds[c.name]) for c in checks])


def check_share(option: str, share: float) -> None:
    """Raise `InputError` unless an option's value is at least 0 and below 1."""
    if not 0 <= share < 1:
        raise InputError(f"{option} {share}: expected a share such as 0.1, below 1")


def fit_thresholds(scores: Scores, policy: CalibrationPolicy) -> tuple[Thresholds, CalibrationPolicy]:
    """Return the threshold of each check in `scores`, which is None if the policy's detector does not use the check.

    The policy is returned too, with the `false_reject` that was derived if its target is `wrong_accepted`. That rate
    must hold for the known crops, and separately for the unknown objects.

    Raises:
        InputError: If the target is not a share, or no thresholds meet it.
    """
    if (target := policy.wrong_accepted) is None:
        check_share("--false-reject", policy.false_reject)
        return _fit_to_budget(scores, policy), policy
    check_share("--wrong-accepted", target)
    for budget in _BUDGETS.tolist():
        policy = msgspec.structs.replace(policy, false_reject=budget)
        thresholds = _fit_to_budget(scores, policy)
        is_wrong = scores.compute_accepted(thresholds) & ~scores.correct
        if all(is_wrong[rows].sum() <= target * rows.sum() for rows in (scores.known, ~scores.known)):
            return thresholds, policy
    raise InputError(
        f"no thresholds keep wrong and accepted crops to {target:.1%}; record more takes, or train "
        "the wrongly accepted objects as a class of their own"
    )


def _fit_to_budget(scores: Scores, policy: CalibrationPolicy) -> Thresholds:
    """Divide `policy.false_reject` among the checks, fit each to its part, and clamp the result to `policy.bounds`."""
    available = [check for check in get_all_checks() if check.name in scores.values]
    # Checks with a share of the budget are fitted first, so that the check without one gets the remainder.
    checks = sorted((check for check in available if check.is_on(policy.detector)), key=lambda x: not x.budget_shares)
    bounds = {check.name: policy.bounds.get(check.name, Bounds()) for check in checks}
    known_count, guards = int(scores.known.sum()), [check for check in checks if isinstance(check, Guard)]
    if policy.detector == "centroid":
        budget = _scale_count(known_count, policy.false_reject)
    else:
        # Each threshold that rejects k of n crops is expected to reject (k + 1) / (n + 1) of new ones.
        fitted_count = sum(check.budget_shares != (0,) for check in checks)
        budget = max(_scale_count(known_count + 1, policy.false_reject) - fitted_count, 0)

    # The familiarity check first takes the budget that it needs to reject outliers. The shares are of the remainder.
    is_familiar, distances = scores.known, scores.values[FAMILIARITY.name]
    if policy.outliers_accepted is not None and scores.outlier_distances is not None:
        outlier_distance = float(np.quantile(scores.outlier_distances, policy.outliers_accepted))
        max_distance = max(outlier_distance, FAMILIARITY.fit(distances[scores.known], budget))
        is_familiar = scores.known & FAMILIARITY.passes(distances, max_distance)
    shared_budget = budget - (known_count - int(is_familiar.sum()))

    def fit_shares(shares: tuple[float, ...]) -> Thresholds:
        thresholds, passed = Thresholds(dict.fromkeys(check.name for check in available)), is_familiar.copy()
        quotas = {check: _scale_count(shared_budget, share) for check, share in zip(checks, shares, strict=True)}
        guard_rejections = 0
        for check, quota in quotas.items():
            values, passed_count = scores.values[check.name], int(passed.sum())
            if check in guards:
                quota = min(quota, quotas[guards[-1]]) - guard_rejections
            max_rejected = max(min(quota, budget - (known_count - passed_count)), 0)
            thresholds[check.name] = check.fit(values[passed if passed_count else scores.known], max_rejected)
            # Later checks get only the budget that a pinned threshold leaves.
            pinned = bounds[check.name].pinned
            passed &= check.passes(values, thresholds[check.name] if pinned is None else pinned)
            guard_rejections += (passed_count - int(passed.sum())) * (check in guards)
        return thresholds

    def compute_cost(thresholds: Thresholds) -> tuple[int, int]:
        """Count the unknown objects that are accepted, and then the crops that each of several guards leaves unsafe."""
        competing = guards if len(guards) > 1 else []
        unsafe_count = sum(x.passes(scores.wrong_support[x.name], thresholds[x.name]).sum() for x in competing)
        return scores.compute_accepted(thresholds)[~scores.known].sum(), unsafe_count

    best = min(map(fit_shares, product(*(check.budget_shares or (1.0,) for check in checks))), key=compute_cost)
    return Thresholds(best | {x.name: _clamp_threshold(x, x.limit(best[x.name]), bounds[x.name]) for x in checks})


def _clamp_threshold(check: Check, threshold: float, bounds: Bounds) -> float:
    if bounds.strictest is not None and not check.passes(np.array(bounds.strictest), threshold):
        return bounds.strictest
    if bounds.loosest is not None and not check.passes(np.array(threshold), bounds.loosest):
        return bounds.loosest
    return threshold


def _scale_count(count: int, share: float) -> int:
    """Return `share` of `count`, rounded down. The epsilon keeps 0.29 of 100 from becoming 28."""
    return math.floor(share * count + 1e-9)
