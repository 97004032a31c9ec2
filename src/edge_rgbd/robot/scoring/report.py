"""The result of `score`."""

from dataclasses import dataclass
from typing import Literal

from edge_rgbd.errors import GateError
from edge_rgbd.model_format.contract import Detector
from edge_rgbd.robot.scoring.frames import Selection
from edge_rgbd.robot.scoring.tally import Counts, CurvePoint


@dataclass(frozen=True, kw_only=True)
class Score:
    """The recall and precision of a model on labelled frames, as saved in `score.json`.

    Attributes:
        recall: The share of labelled objects that got an accepted detection with the right label, at an IoU of 0.5.
        precision: The share of accepted detections that lie on a labelled object of their class. It is 0 if nothing
            was accepted.
        overall: The counts behind those two.
        classes: The same for each class that was labelled or reported.
        false_certified: How many of the false detections were certified.
        unknown_objects: The labelled objects of none of the model's classes, which do not count for recall.
        threshold: The model's familiarity threshold.
        curve: What other familiarity thresholds would give on these frames, at up to 200 of them.
        frames: The number of frames with each status.
        data: The dataset's path.
        split: Which of its frames were scored.
        synthetic: Whether the frames were rendered.
        model_sha256: The SHA-256 of the model file.
        detector: The model's detector.
        backend: What ran the model.
    """

    recall: float
    precision: float
    overall: Counts
    classes: dict[str, Counts]
    false_certified: int
    unknown_objects: int
    threshold: float
    curve: list[CurvePoint]
    frames: dict[str, int]
    data: str
    split: Selection
    synthetic: bool
    model_sha256: str
    detector: Detector
    backend: str
    kind: Literal["score"] = "score"

    def check_requirements(self, min_recall: float | None, min_precision: float | None) -> None:
        """Raise `GateError` if recall or precision is below its minimum, which is a share from 0 to 1."""
        figures = ("recall", self.recall, min_recall), ("precision", self.precision, min_precision)
        failures = [
            f"{name} is {share:.2%}, but at least {minimum:.2%} is required"
            for name, share, minimum in figures
            if minimum is not None and not share >= minimum
        ]
        if failures:
            raise GateError("; ".join(failures))
