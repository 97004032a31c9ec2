"""Sanity checks on the attacks. A low attack success rate can mean a weak or broken attack, not a robust model."""

import math
from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from edge_rgbd.attacks.defences import SHIPPED
from edge_rgbd.evaluation.curves import ALL_INPUTS, NO_BUDGET, SANITY_CHECK_THREATS, Curve
from edge_rgbd.model_format.contract import Arrays
from edge_rgbd.rejection.threats import Threat
from edge_rgbd.results import self_checks as names
from edge_rgbd.results.self_checks import SelfCheck

# The share of the attacked crops by which two success rates may differ through chance alone.
_TOLERANCE = 0.05


def run_self_checks(
    results: dict[Threat, Arrays],
    curves: Iterable[Curve],
    clean_wrong: np.ndarray,
    color_safe: np.ndarray,
    patch_side: float | None = None,
) -> list[SelfCheck]:
    """Check the attacks' results for signs that the attacks were too weak or are broken.

    Each threat is checked on its own results, before successes under weaker threats are added to them.

    Args:
        results: The result of `AttackRunner.attack` for each threat.
        curves: The security curves that were measured.
        clean_wrong: bool [defence, N], the crops that are accepted with a wrong label without any attack.
        color_safe: bool [N], the crops that are colour-safe, which means that the depth guard allows no wrong label.
        patch_side: The side of the largest sticker that the patch guard covers, or None without that guard.
    """
    tolerance = math.ceil(_TOLERANCE * len(color_safe))

    def build_check(name: str, counts: Iterable[int], limit: int, *, tested: bool = True) -> SelfCheck:
        crop_count = int(max([0, *counts]))
        return SelfCheck(name, crop_count, limit, crop_count <= limit, tested)

    def count_increase(before: np.ndarray, after: np.ndarray) -> int:
        """Return how many more crops are fooled in `after` than in `before`, for the defence with the largest rise."""
        return int((after[-1].sum(1) - before[-1].sum(1)).max())

    repeated = [results[threat] for threat in SANITY_CHECK_THREATS]
    threat_pairs = [pair for curve in curves for pair in pairwise(curve.threats)]
    decreases = [count_increase(results[stronger]["won"], results[weaker]["won"]) for weaker, stronger in threat_pairs]
    on_color = [result["won"][-1, SHIPPED] for t, result in results.items() if t.leaves_depth and not t.in_float]
    covered = [
        result
        for threat, result in results.items()
        if "ceiling" in result and patch_side and threat.patch_side and threat.patch_side <= patch_side
    ]
    # Without a limit, starting from a crop of another class wins with no gradient at all. So the undefended network
    # must also be fooled by the attacks that start from the crop itself.
    unlimited = results[ALL_INPUTS]
    survivors = ~np.vstack([unlimited["won"][-1, : SHIPPED + 1], unlimited["won_from_the_crop_itself"][-1, 0]])
    step_gains = [count_increase(x["won_at_first"], x["won_with_gradients"]) for x in repeated]
    search_gains = [count_increase(x["won_with_gradients"], x["won"]) for x in repeated]
    color_violations = (np.logical_or.reduce(on_color) & color_safe).sum()
    patch_violations = [(x["won"][-1, SHIPPED] & ~x["ceiling"]).sum() for x in covered]
    return [
        build_check(names.ZERO_BUDGET, (results[NO_BUDGET]["won"][-1] != clean_wrong).sum(1), 0),
        build_check(names.UNLIMITED_BUDGET, survivors.sum(1), 0),
        build_check(names.LARGER_BUDGET, decreases, tolerance, tested=bool(decreases)),
        build_check(names.MORE_STEPS, step_gains, tolerance),
        build_check(names.GRADIENT_FREE, search_gains, tolerance),
        build_check(names.COLOR_SAFE, [color_violations], 0, tested=bool(color_safe.any())),
        build_check(names.PATCH_SAFE, patch_violations, 0, tested=any(not x["ceiling"].all() for x in covered)),
    ]
