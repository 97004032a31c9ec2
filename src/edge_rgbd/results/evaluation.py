"""The result of `evaluate`, as saved in `evaluation.json`.

The depth guard accepts only labels that a depth-only classifier allows. A crop is colour-safe if the guard allows no
wrong label. It is certified if it is accepted and the guard allows no other label.
"""

from dataclasses import dataclass
from typing import Literal, TypedDict

from edge_rgbd.errors import GateError
from edge_rgbd.model_format.contract import Detector, Thresholds
from edge_rgbd.rejection.threats import Threat
from edge_rgbd.results.self_checks import PROOF_CHECKS, SelfCheck
from edge_rgbd.results.shares import Share
from edge_rgbd.results.training import ClassSummary
from edge_rgbd.vision.inputs import Inputs

Defence = Literal["undefended", "detector", "shipped", "depth_alone"]
DEFENCE_TITLES: dict[Defence, str] = {
    "undefended": "Undefended",
    "detector": "Paper's detector",
    "shipped": "As shipped",
    "depth_alone": "Depth alone",
}


class ByDefence(TypedDict):
    """One share for each `Defence`."""

    undefended: Share
    detector: Share
    shipped: Share
    depth_alone: Share


@dataclass(frozen=True)
class ThreatResult:
    """The results under one threat, which is one point of a security curve.

    Attributes:
        threat: What the attacker may change.
        name: The threat in words.
        level: The point's x value: the budget in grey levels, or the patch's side as a share of the crop's.
        wrong_accepted: The attack success rate on the deployed model. A success under a weaker threat counts too.
        original: The same for the PyTorch network.
        rejected: The share of the attacks' final examples that are rejected. An attack that aimed for rejections would
            cause more.
        ceiling: A proven upper bound on the success rate against the shipped defence, or None if no proof applies.
        papers_attack: The success rate of the paper's own attacks, or None if they did not run under this threat.
    """

    threat: Threat
    name: str
    level: float
    wrong_accepted: ByDefence
    original: ByDefence
    rejected: Share
    ceiling: Share | None
    papers_attack: ByDefence | None


@dataclass(frozen=True)
class SecurityCurve:
    """The measured points of one security curve, with its `--threat` name, title and x-axis label."""

    name: str
    title: str
    axis: str
    points: list[ThreatResult]


@dataclass(frozen=True)
class CleanRates:
    """The rates on crops that were not attacked.

    Attributes:
        correct: The right label is accepted.
        wrong_accepted: A wrong label is accepted.
        rejected: No label is accepted.
        color_safe: The depth guard allows no wrong label.
        certified: The label is accepted, and is the only one that the depth guard allows.
        certified_wrong: The label is certified, but wrong.
        patch_safe: No view of the patch guard allows a wrong label. Without that guard, no crop is patch-safe.
        patch_certified: The label is accepted, and no view allows another.
    """

    correct: ByDefence
    wrong_accepted: ByDefence
    rejected: ByDefence
    color_safe: Share
    certified: Share
    certified_wrong: Share
    patch_safe: Share
    patch_certified: Share


@dataclass(frozen=True)
class TradeOff:
    """The shares of rejected and of colour-safe crops that calibrating to one false-reject budget would give."""

    false_reject: float
    rejected: Share
    color_safe: Share


@dataclass(frozen=True)
class CleanResults:
    """The results without an attack, for the PyTorch network or for the model file.

    Attributes:
        thresholds: The thresholds of its reject rule.
        clean: Its rates on crops of the trained classes.
        unknown_accepted: The share of unknown objects that it accepts, or None if there were none.
    """

    thresholds: Thresholds
    clean: CleanRates
    unknown_accepted: ByDefence | None


@dataclass(frozen=True)
class UniversalPatch:
    """The results of one adversarial patch that was pasted on every clean crop of the other classes.

    Attributes:
        target: The class that the patch was optimised to produce.
        fitted_on: The split whose crops the patch was fitted on.
        wrong_accepted: The share of patched crops that are accepted with any wrong label.
        accepted_as_target: The share that are accepted as `target`.
        with_noise_instead: `wrong_accepted` for a patch of random noise, as a baseline.
    """

    target: str
    fitted_on: str
    wrong_accepted: ByDefence
    accepted_as_target: ByDefence
    with_noise_instead: ByDefence


@dataclass(frozen=True)
class Evaluation:
    """Everything that `evaluate` measured.

    Attributes:
        key: A hash that identifies the run, the model file and the data.
        run_id: Identifies the trained network and its thresholds.
        model_sha256: The hash of the model file, or None if only the PyTorch network was evaluated.
        backend: What executed the model file, or `pytorch`.
        details: The software versions and the device.
        synthetic: Whether the data was rendered.
        detector: `guarded` if the reject rule has the depth guard, and `centroid` if it is the paper's detector alone.
        inputs: Which images the network uses.
        patch_side: The largest sticker that the patch guard covers, as a share of the crop's side. None without it.
        false_reject: The share of clean crops that the thresholds were fitted to reject.
        baselines_share_calibration: Whether the baselines and the trade-off curve were fitted on the same crops as the
            run's thresholds.
        split: The split that was evaluated.
        split_crops: The number of crops in that split. The clean rates may be measured on fewer.
        steps: Optimisation steps per attack.
        seed: The attacks' random seed.
        original: The clean results of the PyTorch network.
        model: The clean results of the model file, if there is one.
        worst_on_color: The share of all evaluated crops on which any colour-only attack succeeded. `check_release`
            limits this rate.
        crops: The number of crops that were attacked for the curves.
        color_ceiling: The share of those crops that are not colour-safe.
        curves: The attack success rates, as one security curve for each kind of threat.
        unknown: The attack success rates on unknown objects.
        universal_patch: The results of the universal patch, if one was fitted.
        trades: The results that other false-reject budgets would give.
        classes: The clean results of each class.
        self_checks: The tests of whether the attacks worked properly.
        verdict: The conclusions in sentences, with the most important first.
    """

    key: str
    run_id: str
    model_sha256: str | None
    backend: str
    details: dict[str, str]
    synthetic: bool
    detector: Detector
    inputs: Inputs
    patch_side: float | None
    false_reject: float
    baselines_share_calibration: bool
    split: str
    split_crops: int
    steps: int
    seed: int
    original: CleanResults
    model: CleanResults | None
    worst_on_color: Share
    crops: int
    color_ceiling: Share
    curves: list[SecurityCurve]
    unknown: list[ThreatResult]
    universal_patch: UniversalPatch | None
    trades: list[TradeOff]
    classes: list[ClassSummary]
    self_checks: list[SelfCheck]
    verdict: list[str]
    kind: Literal["evaluate"] = "evaluate"

    @property
    def shipped(self) -> CleanResults:
        """The clean results of what would be deployed: the model file, or else the PyTorch network."""
        return self.model or self.original

    @property
    def points(self) -> list[ThreatResult]:
        """The points of all security curves."""
        return [point for curve in self.curves for point in curve.points]

    @property
    def failed_check_names(self) -> list[str]:
        """The names of the self-checks that failed."""
        return [check.name for check in self.self_checks if not check.passed]

    @property
    def failed_self_checks(self) -> list[str]:
        """One message for each failed self-check, with the measurement, its limit and the remedy."""
        return [check.format_failure(self.steps) for check in self.self_checks if not check.passed]

    @property
    def proofs_hold(self) -> bool:
        """Whether no attack got a wrong label accepted on a crop that a guard should provably protect."""
        return set(PROOF_CHECKS).isdisjoint(self.failed_check_names)

    def check_release(self, max_wrong_accepted: float) -> None:
        """Raise `GateError` if a self-check failed, or if colour attacks succeed on more than this share of crops."""
        if self.failed_self_checks:
            raise GateError(f"the attacks failed their self-checks. {' '.join(self.failed_self_checks)}")
        if self.worst_on_color.value > max_wrong_accepted:
            raise GateError(
                f"colour attacks get a wrong label accepted on {self.worst_on_color.value:.1%} of crops, "
                f"over {max_wrong_accepted:.1%}"
            )
