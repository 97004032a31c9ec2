"""The parity check: compare a model file's outputs with those of its original, the PyTorch network.

The comparison is crop by crop, on clean and on adversarial examples. `docs/parity.md` explains the tolerances.
"""

import math
import platform
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from importlib.metadata import version
from typing import Literal

import numpy as np

from edge_rgbd.console import progress
from edge_rgbd.model_format.contract import Arrays, Precision, Target, Thresholds
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.rejection.check import Guard, by_view
from edge_rgbd.rejection.outcomes import TITLES, Outcomes
from edge_rgbd.rejection.rule import compute_allowed_labels, compute_decisions, get_graph_checks
from edge_rgbd.runtime.backends.base import Backend
from edge_rgbd.runtime.parity.examples import Examples, ExampleSet
from edge_rgbd.runtime.parity.masking import count_changed_views
from edge_rgbd.runtime.parity.tolerances import TOLERANCES, Margin
from edge_rgbd.vision.crops import has_depth

# With fewer clean crops than this, the report notes that it cannot check accuracy closely.
MIN_CROP_COUNT = 300

# A crop whose value is at a threshold may be accepted or rejected, so no limit on a count of crops is below this.
_MIN_COUNT_LIMIT = 2
# A backend may round a threshold or an output. Within this relative distance of a threshold, either decision is right.
_THRESHOLD_RTOL = 1e-5
_HIGHER_IS_BETTER = ("correct", "color_safe", "patch_safe")
_UNDONE = "label: crops that only the file gets right"


@dataclass(frozen=True)
class Criterion:
    """One measured figure with its upper limit. A limit of None means that the figure is only reported."""

    figure: str
    value: float
    limit: float | None
    passed: bool

    @classmethod
    def from_value(cls, figure: str, value: float, limit: float | None) -> "Criterion":
        """Compare `value` with `limit`. NaN fails any limit."""
        return cls(figure, value, limit, limit is None or bool(value <= limit))


@dataclass(frozen=True)
class Comparison:
    """The results on one set of examples.

    Attributes:
        examples: The number of crops in the set.
        original: The PyTorch network's rates, such as accuracy, by their names in `Outcomes`.
        model: The same rates for the model file.
        checks: Every figure that was measured, with its limit.
    """

    examples: int
    original: dict[str, float]
    model: dict[str, float]
    checks: list[Criterion]


@dataclass(frozen=True)
class ParityReport:
    """The result of one parity check.

    Attributes:
        passed: Whether every figure is within its limit.
        failures: A message for each figure that is not.
        notes: Caveats about what the check shows.
        model_sha256: The model file's hash.
        target: The hardware that the model was exported for.
        precision: The model's number format.
        synthetic: Whether the training data was rendered.
        backend: What executed the model.
        details: The software versions and the device.
        checked_at: The time of the check, in UTC and ISO 8601.
        sets: The results on each set of examples: `clean`, `pgd` and `patch`.
    """

    passed: bool
    failures: list[str]
    notes: list[str]
    model_sha256: str
    target: Target
    precision: Precision
    synthetic: bool
    backend: str
    details: dict[str, str]
    checked_at: str
    sets: dict[str, Comparison]
    kind: Literal["parity"] = "parity"

    @property
    def failure_message(self) -> str:
        """A one-line error message that lists the first three failures."""
        more = f" (and {len(self.failures) - 3} more)" if len(self.failures) > 3 else ""
        return f"parity failed on {self.backend}: {'; '.join(self.failures[:3])}{more}"


def compare(model: ModelFile, backend: Backend, examples: Examples) -> ParityReport:
    """Run every example through the backend, and compare the outputs with the original's saved ones."""
    sets = {}
    for name, part in progress(examples.sets.items(), "Checking parity", total=len(examples.sets)):
        sets[name] = _compare_set(model, backend.run(part.rgb, part.normals), name, examples)
    # Backends use different code for a batch of one, which is what a robot mostly sends, so check that too.
    clean = examples.sets["clean"]
    rows = np.linspace(0, len(clean.labels) - 1, 16).astype(int)
    singles = [backend.run(clean.rgb[row : row + 1], clean.normals[row : row + 1]) for row in rows]
    outputs = {name: np.concatenate([single[name] for single in singles]) for name in model.outputs}
    expected = {name: clean.original[name][rows] for name in model.outputs}
    precision = model.info.precision
    kind = TOLERANCES[precision].single_crop_kind
    checks = check_errors(outputs, expected, scale=clean.original, precision=precision, kind=kind)
    checks.append(check_reject_rule(outputs, clean.normals[rows], model.info.thresholds))
    sets["clean"].checks.extend(replace(check, figure=f"one at a time, {check.figure}") for check in checks)
    if model.info.patch:
        figure = "patch guard: views that change with what they hide"
        sets["clean"].checks.append(Criterion.from_value(figure, count_changed_views(model, backend), 0))
    failures = [f"{name}: {line}" for name, result in sets.items() for line in describe_failures(result.checks)]
    return ParityReport(
        passed=not failures,
        failures=failures,
        notes=_build_notes(model, backend, examples, sets),
        model_sha256=model.sha256,
        target=model.info.target,
        precision=model.info.precision,
        synthetic=model.info.synthetic,
        backend=backend.name,
        details=backend.details | describe_environment(),
        checked_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        sets=sets,
    )


def describe_failures(checks: list[Criterion]) -> list[str]:
    """Return a message for each criterion that is over its limit."""
    return [f"{c.figure} is {c.value:.3g}, above {c.limit:.3g}" for c in checks if not c.passed]


def describe_environment() -> dict[str, str]:
    """Return the versions of this package, Python, NumPy and the operating system, for reports."""
    return {
        "edge-rgbd": version("edge-rgbd"),
        "python": platform.python_version(),
        "numpy": np.__version__,
        "platform": platform.platform(),
    }


def check_errors(
    outputs: Arrays, original: Arrays, *, scale: Arrays, precision: Precision, kind: str
) -> list[Criterion]:
    """Check the largest absolute error and the relative RMS error of each float output.

    Args:
        outputs: The outputs under test.
        original: The reference outputs for the same crops.
        scale: The outputs by whose RMS the errors are divided.
        precision: The model's number format. The absolute error is limited only for fp32.
        kind: Which tolerance applies: `clean` or `attacked`.
    """
    checks, tolerances = [], TOLERANCES[precision]
    for name in (name for name, values in original.items() if values.dtype.kind == "f"):
        margin = tolerances.errors.get(name, tolerances.other_error)
        error = outputs[name].astype(np.float64) - original[name]
        relative = math.sqrt(np.mean(error**2) / max(float(np.mean(scale[name] ** 2)), 1e-12))
        largest = float(np.abs(error).max())
        checks.append(Criterion.from_value(f"{name}: largest error", largest, tolerances.absolute_error))
        checks.append(Criterion.from_value(f"{name}: relative error", relative, getattr(margin, kind)))
    return checks


def check_reject_rule(outputs: Arrays, normals: np.ndarray, thresholds: Thresholds) -> Criterion:
    """Recompute the reject rule in NumPy, and count the crops on which the file's boolean outputs differ from it.

    The rule is computed from the file's own float outputs and the thresholds in its metadata.
    """
    # The decisions are derived from the file's own allowed labels, so that a label on a threshold is excused only once.
    expected = compute_allowed_labels(outputs, has_depth(normals), thresholds) | compute_decisions(outputs, thresholds)
    differs = {name: outputs[name] != flags for name, flags in expected.items()}
    for check in get_graph_checks(thresholds):
        is_clear = ~np.isclose(outputs[check.outputs[0]], check.limit(thresholds[check.name]), _THRESHOLD_RTOL, 0)
        if not isinstance(check, Guard):
            differs |= {name: flags & is_clear for name, flags in differs.items() if flags.ndim == 1}
        elif thresholds[check.name] is not None:
            differs[check.allowed_output] &= is_clear
    count = np.count_nonzero(np.any([flags.reshape(len(normals), -1).any(1) for flags in differs.values()], axis=0))
    return Criterion.from_value("reject rule: crops that contradict the stated thresholds", int(count), 0)


def is_attack_clipped(set_name: str, precision: Precision) -> bool:
    """Tell whether a file of this precision may undo the attacks in a set of examples, by clipping activations.

    An unbounded patch drives the colour stream's activations beyond any int8 range.
    """
    return set_name == "patch" and precision == "int8"


def _compare_set(model: ModelFile, outputs: Arrays, name: str, examples: Examples) -> Comparison:
    part: ExampleSet = examples.sets[name]
    count, kind = len(part.labels), "clean" if name == "clean" else "attacked"
    tolerances = TOLERANCES[model.info.precision]
    before = Outcomes.from_outputs(part.original, part.labels, examples.thresholds)
    after = Outcomes.from_outputs(outputs, part.labels, model.info.thresholds)

    def check_count(figure: str, value: int, margin: Margin) -> Criterion:
        share = getattr(margin, kind)
        limit = None if share is None else max(math.ceil(share * count), _MIN_COUNT_LIMIT)
        return Criterion.from_value(figure, value, limit)

    checks = [check_reject_rule(outputs, part.normals, model.info.thresholds)]
    for figure, margin in tolerances.losses.items():
        added = int(getattr(after, figure).sum()) - int(getattr(before, figure).sum())
        change, value = ("lost", -added) if figure in _HIGHER_IS_BETTER else ("added", added)
        checks.append(check_count(f"{TITLES[figure].lower()}: net crops {change}", value, margin))
    # Far fewer rejections than the original's may look good, but mean that a threshold is too loose.
    dropped = int(before.rejected.sum()) - int(after.rejected.sum())
    checks.append(check_count("rejected: net crops dropped", dropped, tolerances.losses["rejected"]))
    # With clipping, a crop that only the file gets right is not a fault. Nor is an error in an output that colour
    # reaches.
    is_clipped = is_attack_clipped(name, model.info.precision)
    undone = after.correct & ~before.correct & is_clipped
    if is_clipped:
        checks.append(Criterion.from_value(_UNDONE, int(undone.sum()), None))
    flags = [name for name, values in outputs.items() if values.dtype == bool]
    for figure in ("label", *flags):
        margin = tolerances.differences.get(figure, tolerances.other_difference)
        new, old = (x["logits"].argmax(1) if figure == "label" else x[figure] for x in (outputs, part.original))
        # If a crop has several views, it counts with the share of them that differ.
        shares = by_view((new != old).reshape(count, -1) if new.ndim < 3 else new != old).any(2).mean(1)
        checks.append(check_count(f"{figure}: crops that differ", round(shares[~undone].sum()), margin))
    errors = check_errors(outputs, part.original, scale=part.original, precision=model.info.precision, kind=kind)
    clipped = ("logits", "score", "features", "patch_scores", "patch_features") if is_clipped else ()
    checks += [Criterion.from_value(c.figure, c.value, None) if c.figure.startswith(clipped) else c for c in errors]
    return Comparison(count, before.shares(), after.shares(), checks)


def _build_notes(model: ModelFile, backend: Backend, examples: Examples, sets: dict[str, Comparison]) -> list[str]:
    notes = []
    count = len(examples.sets["clean"].labels)
    if model.info.synthetic:
        notes.append("The training data is synthetic. Figures from synthetic crops say nothing about a real camera.")
    if count < MIN_CROP_COUNT and model.info.precision != "fp32":
        notes.append(
            f"Too few crops for a close check of accuracy: with {count}, each is {100 / count:.1f} points. "
            f"Use {MIN_CROP_COUNT} or more."
        )
    if undone := sum(check.value for part in sets.values() for check in part.checks if check.figure == _UNDONE):
        notes.append(
            f"A patch fooled the original but not the file on {undone:g} of {sets['patch'].examples} crops, which do "
            "not count as differences. int8 clips the large activations that a patch causes, but that is no defence."
        )
    if model.info.target == "tensorrt" and backend.name != "tensorrt":
        notes.append(
            f"The file ran on {backend.name}, whose arithmetic is not TensorRT's. Run `edge-rgbd parity` on the robot."
        )
    if examples.model_sha256 != model.sha256:
        notes.append("This is not, byte for byte, the file that was exported with these examples.")
    return notes
