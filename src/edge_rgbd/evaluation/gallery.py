"""Choose attacked crops to show in the report."""

from dataclasses import dataclass

import numpy as np

from edge_rgbd.attacks.defences import SHIPPED
from edge_rgbd.data.prepared import Crops
from edge_rgbd.evaluation.plots import encode_png_uri
from edge_rgbd.model_format.contract import Arrays
from edge_rgbd.rejection.threats import Threat

# The threats whose examples are shown, if the evaluation ran them.
_SHOWN_THREATS = (
    Threat(budget=8),
    Threat(budget=255),
    Threat(budget=255, patch_side=0.25),
    Threat(budget=255, patch_side=0.5, blanks_depth=True),
    Threat(budget=255, inputs="both", patch_side=0.25, blanks_depth=True, shapes_depth=True),
    Threat(budget=8, inputs="both"),
)


@dataclass(frozen=True)
class Example:
    """One adversarial example in the report.

    Attributes:
        threat: The threat in words.
        label: The true class.
        candidate: The wrong class that the model predicted.
        accepted: Whether the shipped defence accepted that prediction.
        images: PNG data URIs of colour and normals before the attack, then after it. The universal patch has only the
            last two.
    """

    threat: str
    label: str
    candidate: str
    accepted: bool
    images: list[str]


def select_examples(
    clean: Crops, results: dict[Threat, Arrays], patched: Arrays | None, classes: list[str]
) -> list[Example]:
    """For each of a few threats, choose one misclassified example that was accepted and one that was rejected."""
    shown = [(threat.describe(), results[threat], clean.labels) for threat in _SHOWN_THREATS if threat in results]
    shown += [("the printable patch", patched, patched["labels"])] if patched else []
    examples = []
    for index, (name, result, labels) in enumerate(shown):
        candidates, accepted = result["answers"][0], result["answers"][SHIPPED] >= 0
        for is_accepted in (True, False):
            if len(rows := np.flatnonzero((candidates != labels) & (accepted == is_accepted))):
                row = rows[index * len(rows) // len(shown)]
                before = [] if result is patched else [clean.rgb[row], clean.normals[row]]
                images = [encode_png_uri(x) for x in (*before, result["rgb"][row], result["normals"][row])]
                examples.append(Example(name, classes[labels[row]], classes[candidates[row]], is_accepted, images))
    return examples
