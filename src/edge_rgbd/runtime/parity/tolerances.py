"""The parity gate's tolerances for each precision. `docs/parity.md` explains them."""

from dataclasses import dataclass, replace

from edge_rgbd.model_format.contract import Precision


@dataclass(frozen=True)
class Margin:
    """The tolerance on clean and on attacked examples. None means that the figure is reported, but not limited."""

    clean: float | None
    attacked: float | None


@dataclass(frozen=True, kw_only=True)
class Tolerances:
    """The largest differences that are allowed between a file of one precision and its original.

    Attributes:
        absolute_error: For the largest error of any float output. None means no limit.
        errors: For an output's root mean square (RMS) error, divided by the RMS of the original's values.
        other_error: The same for an output that `errors` does not name.
        differences: For the share of examples on which the label or a boolean output differs.
        other_difference: The same for one that `differences` does not name.
        losses: For the share of examples on which the file is worse, minus the share on which it is better.
        single_crop_kind: Which of the error margins applies to the few crops that are run one at a time.
    """

    absolute_error: float | None = None
    errors: dict[str, Margin]
    other_error: Margin
    differences: dict[str, Margin]
    other_difference: Margin
    losses: dict[str, Margin]
    single_crop_kind: str = "clean"


_INT8 = Tolerances(
    errors={"logits": Margin(0.12, 0.30), "depth_probs": Margin(0.15, 0.30)}
    | dict.fromkeys(("features", "depth_features", "patch_features"), Margin(0.35, 0.70)),
    other_error=Margin(0.15, 0.40),
    differences={"label": Margin(0.08, 0.25), "allowed": Margin(0.25, 0.35)}
    | dict.fromkeys(("reject", "certified"), Margin(0.10, 0.40)),
    other_difference=Margin(0.25, 0.40),
    losses={
        "correct": Margin(0.01, None),
        "rejected": Margin(0.04, None),
        "color_safe": Margin(0.04, None),
        "patch_safe": Margin(0.08, None),
        "wrong_accepted": Margin(0.02, 0.10),
        "wrong_accepted_unguarded": Margin(0.03, 0.15),
    },
    # int8's error differs so much from crop to crop that its mean over a few of them needs the wider margin.
    single_crop_kind="attacked",
)
# The error margins are about three times the largest errors of `benchmarks/fp16_margins.py`, which simulates a GPU that
# accumulates in fp16.
_FP16 = Tolerances(
    errors={"features": Margin(0.04, 0.05)},
    other_error=Margin(0.015, 0.02),
    differences=dict.fromkeys(("label", "reject"), Margin(0.02, 0.06)),
    other_difference=Margin(0.04, 0.08),
    losses={"correct": Margin(0.01, None)}
    | dict.fromkeys(("rejected", "color_safe", "patch_safe"), Margin(0.02, None))
    | dict.fromkeys(("wrong_accepted", "wrong_accepted_unguarded"), Margin(0.01, 0.05)),
)
_FP32 = replace(_FP16, absolute_error=1e-3, errors={}, other_error=Margin(1e-3, 1e-3))

TOLERANCES: dict[Precision, Tolerances] = {"fp32": _FP32, "fp16": _FP16, "int8": _INT8}
