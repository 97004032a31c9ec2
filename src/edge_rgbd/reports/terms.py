"""The terms that the reports use. A page defines each one once, in the section where it first appears."""

import html
import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Term:
    """A term, the regular expression that finds its uses as whole words, and its definition."""

    name: str
    pattern: str
    definition: str


# A section lists its terms in this order, so those that other definitions rely on come first.
TERMS = (
    Term("Frame", "frames?", "One colour image from the camera, with its depth image."),
    Term("Crop", "crops?", "One object's part of the colour and depth images, which is what the model labels."),
    Term("Detection", "detections?", "A box that was found in a frame, with the model's label for it."),
    Term("Accepted, rejected", "accept(s|ed)?|reject(s|ed|ions?)?", "The model either gives a label or refuses to."),
    Term("Clean", "clean", "Not attacked."),
    Term("Unknown object", "unknown objects?", "An object of none of the model's classes. It should be rejected."),
    Term("Recall", "recall", "The share of the labelled objects that are found, labelled correctly and accepted."),
    Term("Precision", "(?<!-)precision", "The share of the accepted detections that are right."),
    Term(
        "False detection",
        "false detections?",
        "An accepted detection that does not lie on a labelled object of its class.",
    ),
    Term("Normals", "normals", "The depth image as the network sees it, with each surface's direction as a colour."),
    Term("Grey level", "grey levels?", "One step of a pixel's value, which ranges from 0 to 255."),
    Term("Sticker", "stickers?", "A square on the crop whose colour and depth the attacker chooses."),
    Term("Original", "originals?", "The trained PyTorch network, from which the model file is exported."),
    Term(
        "Number format", "int8|fp16|fp32", "The file computes with 8-bit integers (int8), or 16-bit or 32-bit floats."
    ),
    Term("Parity", "parity", "Agreement between the model file and its original on the same crops."),
    Term("Self-check", "self-checks?", "A test of whether the attacks were strong enough and the proofs held."),
    Term("Measured", "measured", "Observed on the sample. Under attack, a stronger attacker may reach more."),
    Term("Proven", "proven", "No attack of that kind, however strong, can exceed this ceiling on the sampled crops."),
    Term(
        "95% interval",
        "95% intervals?",
        "The likely range of the value on more data of the same kind. It assumes independent samples, so it is too "
        "narrow for images from one video.",
    ),
    Term("Threat", "threats?", "A kind of attack: what the attacker may change, and by how much."),
    Term("Patch", "patch(es)?(?![-_]| guard)", "A square of the colour image that the attacker may change."),
    Term("L-infinity budget", "l-infinity", "The largest change that the attacker may make to any one pixel value."),
    Term("L2 norm", "l2", "The square root of the sum of the squared changes to all pixel values."),
    Term("Targeted", "targeted", "Only one wrong label, drawn at random for each crop, counts as a success."),
    Term("PGD", "pgd", "Projected gradient descent, an attack that changes every pixel a little."),
    Term(
        "Backend",
        "backends?|openvino|onnxruntime|tensorrt",
        "The library that executes the model file, such as openvino or tensorrt.",
    ),
    Term("Threshold", "thresholds?", "The value at which one of the model's checks starts to reject."),
    Term("Calibration", "calibration", "Fitting the thresholds on crops that were set aside from training."),
    Term("False-reject budget", "false-reject budgets?", "The share of clean crops that calibration may reject."),
    Term(
        "Familiarity score",
        "familiarity|unfamiliar|score threshold",
        "How far a crop's features lie from the mean of its class. Above the threshold, it is rejected as unfamiliar.",
    ),
    Term(
        "Depth guard",
        "depth guard|guard (off|threshold)|shape disagrees",
        "A classifier that sees only depth. A label that it does not allow is rejected as 'shape disagrees'.",
    ),
    Term(
        "Patch guard",
        "patch (guard|threshold)|views disagree",
        "A check that classifies several views of the crop, each with one part hidden. A label that some view does "
        "not allow is rejected as 'views disagree'.",
    ),
    Term(
        "Size check",
        "size (check|threshold)|wrong size",
        "It rejects an object as 'wrong size' if it is much larger or smaller than the training objects of its label.",
    ),
    Term(
        "Holes check",
        "holes threshold|lost: no depth",
        "It rejects a crop as 'no depth' if too large a share of its pixels has no depth reading.",
    ),
    Term(
        "Colour-safe",
        "colour-safe(ty)?",
        "The depth guard allows no wrong label for the crop, so no change to colour can get one accepted. A rejected "
        "crop can be colour-safe.",
    ),
    Term(
        "Patch-safe",
        "patch-safe",
        "No sticker of the size that the patch guard covers can get a wrong label accepted for the crop.",
    ),
    Term(
        "Patch-certified",
        "patch-certified",
        "The label is accepted, and no sticker of the size that the patch guard covers can get another one accepted. "
        "The label may still be wrong.",
    ),
    Term("As shipped", "as shipped", "The model with all of its checks, as it runs on the robot."),
    Term("Undefended", "undefended", "For comparison: the same network, accepting every label."),
    Term(
        "Paper's detector",
        "paper's( \\w+)?",
        "For comparison: the same network with only the familiarity score, as in 'Hardening RGB-D Object Recognition "
        "Systems against Adversarial Patch Attacks'. The paper's attack and patch are from there too.",
    ),
    Term("Depth alone", "depth alone", "For comparison: a classifier that sees only depth, and rejects when unsure."),
    Term(
        "Relative error", "relative error", "The root mean square of an output's error, divided by that of its values."
    ),
    Term("Net crops", "net crops", "The crops that changed in the direction named, minus those that changed back."),
)


class Glossary:
    """Keeps track of the terms that one page has defined so far."""

    def __init__(self) -> None:
        self._undefined = list(TERMS)

    def pop_new_terms(self, markup: str) -> list[Term]:
        """Return the terms that some HTML, or their own definitions, use for the first time on the page."""
        text = html.unescape(re.sub(r"<code>.*?</code>|<[^>]*>", " ", markup))
        found: list[Term] = []
        while used := [x for x in self._undefined if re.search(rf"\b({x.pattern})\b", text, re.IGNORECASE)]:
            found += used
            self._undefined = [term for term in self._undefined if term not in used]
            text = " ".join(term.definition for term in used)
        return sorted(found, key=TERMS.index)
