"""Test the fitting of class centroids and rejection thresholds."""

from dataclasses import replace

import numpy as np
import pytest

from edge_rgbd import InputError
from edge_rgbd.model_format.contract import Bounds, CalibrationPolicy, Thresholds
from edge_rgbd.rejection.check import Evidence
from edge_rgbd.rejection.familiarity import fit_centroids
from edge_rgbd.rejection.fitting import Scores, fit_thresholds


def fit(scores, false_reject=0.1, detector="guarded", **policy):
    return fit_thresholds(scores, CalibrationPolicy(detector=detector, false_reject=false_reject, **policy))[0]


def make_scores(count, seed=0):
    """Return random check values for `count` crops of known classes."""
    rng = np.random.default_rng(seed)
    support = rng.random(count)
    return Scores(
        {"score": rng.gamma(2, 0.5, count), "guard": support}, np.ones(count, bool), support > 0.3 * rng.random(count)
    )


def add_unknown(scores, distance, support):
    """Append unknown objects with these centroid distances and depth guard supports."""
    values = {name: np.append(scores.values[name], x) for name, x in (("score", distance), ("guard", support))}
    return Scores(values, *(np.append(x, np.zeros(len(distance), bool)) for x in (scores.known, scores.correct)))


def test_centroids_are_class_means():
    features = np.array([[0, 0], [5, 5], [2, 4]], np.float32)
    np.testing.assert_array_equal(fit_centroids(features, np.array([0, 1, 0]), 2), [[1, 2], [5, 5]])


@pytest.mark.parametrize("count", [1, 7, 100, 333])
@pytest.mark.parametrize("rate", [0, 0.1, 0.29, 0.9])
def test_the_threshold_matches_the_papers_algorithm_2(count, rate):
    scores, step = make_scores(count), 1e-3
    scores.values["score"].round(2, out=scores.values["score"])
    beta = next(step * i for i in range(1, 10**6) if np.mean(scores.values["score"] > step * i) <= rate)
    thresholds = fit(scores, false_reject=rate, detector="centroid")
    assert thresholds["guard"] is None
    assert -1e-9 <= beta - thresholds["score"] <= step + 1e-9


@pytest.mark.parametrize("seed", range(3))
def test_both_checks_share_one_false_reject_budget(seed):
    scores = make_scores(1000, seed)
    thresholds = fit(scores, false_reject=0.1)
    by_guard = scores.values["guard"] < thresholds["guard"]
    assert by_guard.sum() == 78
    assert (by_guard | (scores.values["score"] > thresholds["score"])).sum() == 98


def test_new_crops_are_rejected_at_no_more_than_the_rate_asked():
    new = make_scores(20_000, seed=10**6)
    fitted = (fit(make_scores(60, seed), false_reject=0.1) for seed in range(500))
    assert 0.085 < np.mean([~new.compute_accepted(thresholds) for thresholds in fitted]) <= 0.1


def test_scores_take_the_predicted_label_and_skip_crops_without_depth():
    outputs = {
        "logits": np.array([[0, 1], [1, 0], [1, 0]]),
        "depth_probs": np.array([[0.9, 0.1], [0.7, 0.3], [0.5, 0.5]]),
        "allowed": np.ones((3, 2), bool),
        "score": np.array([1.0, 2.0, 3.0]),
    }
    scores = Scores.from_evidence(Evidence(outputs), np.array([0, -1, 0]), np.array([True, True, False]))
    assert [x.tolist() for x in (*scores.values.values(), scores.known, scores.correct)] == [
        [1, 2],
        [0.1, 0.7],
        [True, False],
        [False, False],
    ]


def test_unknown_objects_shift_the_budget_to_the_check_that_rejects_them():
    plain = make_scores(1000)
    scores = add_unknown(plain, np.full(50, np.quantile(plain.values["score"], 0.965)), np.ones(50))
    assert scores.compute_accepted(fit(plain))[1000:].all()
    accepted = scores.compute_accepted(fit(scores))
    assert (accepted[:1000].sum(), accepted[1000:].sum()) == (902, 0)


def test_a_wrong_accepted_rate_gets_the_least_budget_that_meets_it():
    scores = make_scores(1000)

    def compute_wrong_accepted(budget):
        return np.mean(scores.compute_accepted(fit(scores, false_reject=budget)) & ~scores.correct)

    thresholds, policy = fit_thresholds(
        scores, CalibrationPolicy(detector="guarded", false_reject=0, wrong_accepted=0.02)
    )
    budget = policy.false_reject
    assert thresholds == fit(scores, budget)
    assert compute_wrong_accepted(budget) <= 0.02 < compute_wrong_accepted(budget - 0.01)
    with pytest.raises(InputError, match="no thresholds"):
        fit(add_unknown(scores, np.zeros(3), np.ones(3)), wrong_accepted=0.02)


@pytest.mark.parametrize("rate", [-0.1, 1, 10, float("nan")])
def test_a_budget_outside_zero_to_one_is_refused(rate):
    with pytest.raises(InputError, match="expected a share"):
        fit(make_scores(10), false_reject=rate)


@pytest.mark.parametrize(("beyond", "expected"), [(0, 19), (60, 68), (500, 98)])
def test_familiarity_takes_the_budget_that_it_needs_to_reject_outliers_and_never_more_than_all(beyond, expected):
    scores = make_scores(1000)
    loosest = np.sort(scores.values["score"])[-1 - beyond]
    thresholds = fit(replace(scores, outlier_distances=np.full(200, loosest)), outliers_accepted=0.05)
    assert (scores.values["score"] > thresholds["score"]).sum() == pytest.approx(expected, abs=4)
    assert (~scores.compute_accepted(thresholds)).sum() == 98


def test_the_size_check_keeps_its_share_of_the_budget_that_familiarity_leaves():
    rng, every = np.random.default_rng(0), np.ones(999, bool)
    values = {name: rng.random(999) for name in ("score", "guard", "patch")} | {"size": 2 + rng.random(999)}
    scores = Scores(
        values, every, every, {"guard": rng.random(999), "patch": rng.random(999)}, outlier_distances=np.full(200, 0.95)
    )
    thresholds = fit(scores, outliers_accepted=0.05)
    only_by_size = scores.compute_accepted(Thresholds(thresholds | {"size": None})) & ~scores.compute_accepted(
        thresholds
    )
    assert only_by_size.sum() == (96 - (values["score"] > 0.95).sum()) // 10 > 0


@pytest.mark.parametrize("unusual", [0.5, 20.0])
def test_a_presets_familiarity_threshold_holds_whatever_the_calibration_crops_are(unusual):
    scores = Scores({"score": np.array([1, 1, unusual]), "guard": np.full(3, 0.01)}, np.ones(3, bool), np.ones(3, bool))
    bounds = {"score": Bounds(strictest=9.5, loosest=9.5), "guard": Bounds(strictest=0.05)}
    assert fit(scores, bounds=bounds) == {"score": 9.5, "guard": 0.01}


@pytest.mark.parametrize(
    ("fitted", "detector", "expected"),
    [
        ({"score": 3.0, "guard": 0.9}, "guarded", {"score": 9.0, "guard": 0.1}),
        ({"score": 12.0, "guard": 0.01}, "guarded", {"score": 12.0, "guard": 0.01}),
        ({"score": 3.0, "guard": 0.9}, "centroid", {"score": 9.0, "guard": None}),
    ],
)
def test_strictest_bounds_only_loosen_thresholds_and_turn_no_check_on(fitted, detector, expected):
    scores = Scores({name: np.array([x]) for name, x in fitted.items()}, np.ones(1, bool), np.ones(1, bool))
    bounds = {"score": Bounds(strictest=9.0), "guard": Bounds(strictest=0.1)}
    assert fit(scores, detector=detector, bounds=bounds) == expected


@pytest.mark.parametrize("cap", [2.0, 100.0])
def test_a_target_drops_the_strictest_bounds_and_keeps_the_familiarity_cap(cap):
    scores = make_scores(1000)
    bounds = {"score": Bounds(strictest=cap, loosest=cap), "guard": Bounds(strictest=1e-9)}
    policy, unbounded = CalibrationPolicy(detector="guarded", false_reject=0.5, bounds=bounds), fit(scores)
    assert 2 < unbounded["score"] < 100
    assert fit_thresholds(scores, policy.replace_target(0.1))[0] == unbounded | {"score": min(cap, unbounded["score"])}
    assert fit_thresholds(scores, policy.replace_target(0, wrong_accepted=0.5))[0]["score"] <= cap


def test_thresholds_are_fitted_even_if_a_pinned_guard_rejects_every_crop():
    assert fit(make_scores(10), bounds={"guard": Bounds(strictest=2.0, loosest=2.0)})["guard"] == 2
