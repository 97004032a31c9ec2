"""Threat models: what an attacker may change, and by how much. Normals are the colourised depth image."""

from dataclasses import dataclass, replace
from typing import Literal

from edge_rgbd.rejection.check import Change
from edge_rgbd.vision.inputs import Inputs, uses

# An L-infinity budget, in grey levels, that lets a pixel take any value.
UNBOUNDED = 255.0

_INPUT_TITLES = {"color": "colour", "normals": "normals", "both": "colour and normals"}


@dataclass(frozen=True, kw_only=True)
class Threat:
    """The limits on one attacker.

    Attributes:
        budget: The largest norm of the perturbation, in grey levels. It applies to each input separately.
        norm: The norm that the budget limits.
        inputs: Which of the network's inputs may change.
        patch_side: If set, the perturbation is confined to a square whose side is this share of the image's side.
        blanks_depth: Whether the camera reads no depth under the patch.
        shapes_depth: Whether the patch is a sticker on the raw crop, which may give the raw depth any values.
        targeted: Whether only one wrong label, drawn at random for each crop, counts as a success.
        in_float: Whether examples are judged without rounding to 8 bits. No camera could deliver those, and no model
            file accepts them.
    """

    budget: float
    norm: Literal["linf", "l2"] = "linf"
    inputs: Inputs = "color"
    patch_side: float | None = None
    blanks_depth: bool = False
    shapes_depth: bool = False
    targeted: bool = False
    in_float: bool = False

    def __str__(self) -> str:
        if self.shapes_depth:
            return f"sticker of any colour and depth, of side {self.patch_side:.0%}"
        size = f"{'L2' if self.norm == 'l2' else 'L-infinity'} {self.budget:g}"
        parts = [
            f"{'unbounded' if self.is_unbounded else size} on {_INPUT_TITLES[self.inputs]}",
            f"patch of side {self.patch_side:.0%}" if self.patch_side is not None else "",
            "no depth under it" if self.blanks_depth else "",
            "targeted" if self.targeted else "",
            "in float" if self.in_float else "",
        ]
        return ", ".join(filter(None, parts))

    def describe(self) -> str:
        """Return a phrase for reports, such as `any change to colour`."""
        inputs, width = _INPUT_TITLES[self.inputs], f"{100 * (self.patch_side or 0):g}% as wide as the crop"
        if self.shapes_depth:
            return f"a sticker of any colour and depth, {width}"
        if self.norm == "l2":
            change = f"a change to {inputs} with an L2 norm of up to {self.budget:g}"
        elif self.is_unbounded:
            change = f"any change to {inputs}"
        else:
            change = f"a change to {inputs} of up to {self.budget:g} grey level{'' if self.budget == 1 else 's'}"
        additions = {
            f" in a square {width}": self.patch_side,
            ", with no depth under it": self.blanks_depth,
            ", aimed at one wrong label": self.targeted,
            ", not rounded (PyTorch only)": self.in_float,
        }
        return change + "".join(words for words, applies in additions.items() if applies)

    @property
    def attacked_inputs(self) -> list[int]:
        """The indices of the attacked inputs, where 0 is colour and 1 is normals."""
        return [index for index, used in enumerate(uses(self.inputs)) if used]

    @property
    def is_unbounded(self) -> bool:
        """Whether the pixels that may change can take any value."""
        return self.norm == "linf" and self.budget >= UNBOUNDED

    @property
    def changes_raw_crop(self) -> bool:
        """Whether a part of this threat acts before preprocessing. `raw_crops.change_raw_crop` applies that part."""
        return self.blanks_depth

    @property
    def input_change(self) -> Change:
        """What an attack under this threat may change in the network's inputs, once the raw crop is prepared."""
        color, depth = uses(self.inputs)
        return Change(color=color, depth=depth, patch_side=self.patch_side)

    @property
    def change(self) -> Change:
        """Everything that this threat may change, including its changes to the raw crop."""
        return replace(self.input_change, depth=self.input_change.depth or self.blanks_depth)

    @property
    def leaves_depth(self) -> bool:
        """Whether this threat changes only colour."""
        return not self.change.depth

    def covers(self, other: "Threat") -> bool:
        """Tell whether every adversarial example that succeeds under `other` is a success under this threat too."""
        sides = [1 if threat.patch_side is None else threat.patch_side for threat in (self, other)]
        return (
            (self.is_unbounded or (self.budget >= other.budget and self.norm in ("linf", other.norm)))
            and self.inputs in ("both", other.inputs)
            and sides[0] >= sides[1]
            and self.blanks_depth >= other.blanks_depth
            and self.shapes_depth >= other.shapes_depth
            and self.targeted <= other.targeted
            and self.in_float >= other.in_float
        )


ANY_COLOR = Threat(budget=UNBOUNDED)
