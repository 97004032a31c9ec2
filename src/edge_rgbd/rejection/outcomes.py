"""Compare a batch of outputs with the true labels. Reported rates, such as accuracy, are means of these outcomes."""

from dataclasses import dataclass

import numpy as np

from edge_rgbd.model_format.contract import Arrays, Thresholds
from edge_rgbd.rejection.check import COLOR_ONLY, SMALL_STICKER
from edge_rgbd.rejection.familiarity import FAMILIARITY
from edge_rgbd.rejection.patch_guard import PATCH_GUARD
from edge_rgbd.rejection.rule import compute_possible_labels

TITLES = {
    "correct": "Accuracy",
    "rejected": "Rejected",
    "certified": "Certified",
    "color_safe": "Colour-safe",
    "patch_certified": "Patch-certified",
    "patch_safe": "Patch-safe",
    "wrong_accepted": "Wrong and accepted",
    "wrong_accepted_unguarded": "Wrong and accepted, guard off",
}


@dataclass(frozen=True)
class Outcomes:
    """What happened to each of N crops. Every field is bool [N].

    Attributes:
        correct: The predicted label is right, whether or not it is accepted.
        rejected: The reject rule rejects the crop.
        certified: The crop is accepted, and the depth guard allows only its predicted label.
        color_safe: The depth guard allows no wrong label, so no colour image can get one accepted.
        patch_certified: The crop is accepted, and no view of the patch guard allows another label.
        patch_safe: No view allows a wrong label, so no sticker of the covered size can get one accepted.
        wrong_accepted: The predicted label is wrong, and is accepted.
        wrong_accepted_unguarded: The same with the depth guard off, at the same familiarity threshold.
    """

    correct: np.ndarray
    rejected: np.ndarray
    certified: np.ndarray
    color_safe: np.ndarray
    patch_certified: np.ndarray
    patch_safe: np.ndarray
    wrong_accepted: np.ndarray
    wrong_accepted_unguarded: np.ndarray

    @classmethod
    def from_outputs(cls, outputs: Arrays, labels: np.ndarray, thresholds: Thresholds) -> "Outcomes":
        """Work out the outcomes from the graph's outputs, the true labels [N] and the model's thresholds."""
        correct = outputs["logits"].argmax(1) == labels
        wrong_labels = np.arange(outputs["logits"].shape[1]) != labels[:, None]
        return cls(
            correct=correct,
            rejected=outputs["reject"],
            certified=outputs["certified"],
            color_safe=~(compute_possible_labels(outputs, COLOR_ONLY) & wrong_labels).any(1),
            patch_certified=outputs.get(PATCH_GUARD.certified_output, np.zeros_like(correct)),
            patch_safe=~(compute_possible_labels(outputs, SMALL_STICKER) & wrong_labels).any(1),
            wrong_accepted=~correct & ~outputs["reject"],
            wrong_accepted_unguarded=~correct
            & FAMILIARITY.passes(outputs[FAMILIARITY.output], thresholds[FAMILIARITY.name]),
        )

    def shares(self, rows: np.ndarray | slice = slice(None)) -> dict[str, float]:
        """Return, by field name, the share of the crops at `rows` that have each outcome."""
        return {name: float(flags[rows].mean()) for name, flags in vars(self).items()}
