"""The threats that an evaluation tries, grouped into security curves.

A security curve shows the attack success rate as one quantity grows: the perturbation budget or the patch's size.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from edge_rgbd.errors import InputError
from edge_rgbd.rejection.threats import UNBOUNDED, Threat

# The L-infinity budget inside the paper's patch, in grey levels from 0 to 255.
_PAPER_PATCH_BUDGET = 20


@dataclass(frozen=True)
class Curve:
    """The title and the threats of one security curve, from the weakest threat to the strongest."""

    title: str
    threats: tuple[Threat, ...]

    @property
    def axis(self) -> str:
        """The label of the plot's x axis."""
        first = self.threats[0]
        if first.patch_side is not None:
            return "side of the patch, as a share of the crop's"
        return f"{'L2' if first.norm == 'l2' else 'L-infinity'} budget, grey levels"


def _vary_budget(title: str, threat: Threat, *budgets: float) -> Curve:
    return Curve(title, tuple(replace(threat, budget=budget) for budget in budgets))


def _vary_side(title: str, threat: Threat, *sides: float) -> Curve:
    return Curve(title, tuple(replace(threat, patch_side=side) for side in sides))


_COLOR, _NORMALS, _BOTH = (Threat(budget=UNBOUNDED, inputs=inputs) for inputs in ("color", "normals", "both"))
_STICKER = replace(_BOTH, blanks_depth=True, shapes_depth=True)

CURVES = {
    "color": _vary_budget("Colour", _COLOR, 1, 2, 4, 8, UNBOUNDED),
    "normals": _vary_budget("Normals", _NORMALS, 2, 8, 16),
    "both": _vary_budget("Colour and normals", _BOTH, 1, 2, 4, 8, UNBOUNDED),
    "color-l2": _vary_budget("Colour, L2", replace(_COLOR, norm="l2"), 128, 1024),
    "normals-l2": _vary_budget("Normals, L2", replace(_NORMALS, norm="l2"), 128, 1024),
    "both-l2": _vary_budget("Colour and normals, L2", replace(_BOTH, norm="l2"), 128, 1024),
    "paper-patch": _vary_side(
        "The paper's patch (20 grey levels)", Threat(budget=_PAPER_PATCH_BUDGET), 0.125, 0.25, 0.5
    ),
    "patch": _vary_side("Unbounded patch", _COLOR, 0.125, 0.25, 0.5),
    "blanking-patch": _vary_side("Unbounded patch that blanks depth", replace(_COLOR, blanks_depth=True), 0.25, 0.5),
    "sticker": _vary_side("Sticker of any colour and depth", _STICKER, 0.125, 0.25, 0.375, 0.5),
    "color-targeted": _vary_budget("Colour, targeted", replace(_COLOR, targeted=True), 8, UNBOUNDED),
    "both-targeted": _vary_budget("Colour and normals, targeted", replace(_BOTH, targeted=True), 8, UNBOUNDED),
    "sub-level": _vary_budget(
        "Colour, under one grey level: float, original only", replace(_COLOR, in_float=True), 0.25, 0.5
    ),
}

# The paper's own attacks also run under these threats, for comparison.
PAPER_ATTACK_THREATS = (Threat(budget=2), Threat(budget=8), Threat(budget=_PAPER_PATCH_BUDGET, patch_side=0.5))
# Under these threats the attacks are repeated with twice the steps, and then without gradients, to test whether they
# were strong enough.
SANITY_CHECK_THREATS = (Threat(budget=4), Threat(budget=4, inputs="both"))
# Two more self-checks: with no budget an attack must change nothing, and with no limit it must always succeed.
NO_BUDGET, ALL_INPUTS = replace(_BOTH, budget=0), _BOTH
# The threats under which objects of none of the trained classes are attacked.
UNKNOWN_OBJECT_THREATS = (Threat(budget=8), _COLOR, Threat(budget=8, inputs="both"))


def choose_curves(names: Sequence[str]) -> dict[str, Curve]:
    """Return the named curves, or all of them if `names` is empty. Raise `InputError` for an unknown name."""
    if unknown := set(names) - set(CURVES):
        raise InputError(f"unknown threat {', '.join(sorted(unknown))}; the threats are {', '.join(CURVES)}")
    return {name: curve for name, curve in CURVES.items() if not names or name in names}


def get_level(threat: Threat) -> float:
    """Return a threat's x value on its curve: its patch's side if it has a patch, and otherwise its budget."""
    return threat.budget if threat.patch_side is None else threat.patch_side
