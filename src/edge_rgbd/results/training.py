"""The result of `train` and `calibrate`."""

from dataclasses import dataclass
from typing import Literal

from edge_rgbd.data.samples import Split
from edge_rgbd.model_format.contract import Detector, Thresholds
from edge_rgbd.vision.inputs import Inputs


@dataclass(frozen=True)
class ClassSummary:
    """The results for one class.

    Attributes:
        name: The class name.
        crops: The number of held-out crops of this class.
        shares: The share of those crops with each outcome, as in `Summary.shares`. None if there are no crops.
        depth_confuses_with: The other classes that depth alone often finds plausible for them, most frequent first.
        told_by_depth: The share of the crops for which depth alone finds only this class plausible. None if there are
            no crops or the network ignores depth.
    """

    name: str
    crops: int
    shares: dict[str, float] | None
    depth_confuses_with: list[str]
    told_by_depth: float | None


@dataclass(frozen=True)
class Summary:
    """The results that `train` and `calibrate` return. All shares are from 0 to 1.

    Attributes:
        run: The run's directory.
        synthetic: Whether the data was rendered.
        detector: `centroid` rejects by the distance to the class centroid, and `guarded` adds the depth guard.
        false_reject: The largest share of the calibration crops that the thresholds were allowed to reject.
        thresholds: The threshold of each rejection check.
        split: The split that was measured: `test`, or `calibration` if there are no test crops.
        crops: The number of measured crops that belong to the run's classes.
        shares: The share of those crops with each outcome, such as `correct`, `rejected` and `wrong_accepted`. The keys
            are the fields of `rejection.outcomes.Outcomes`.
        classes: The results for each class.
        without_calibration: The classes that have no calibration crops.
        unknown_crops: The number of measured crops of unknown objects, which should all be rejected.
        unknown_accepted: How many of those were accepted.
        inputs: Which images the network uses: `both`, `color` or `normals`.
        calibration_crops: The number of calibration crops of the run's classes, with or without depth.
        calibration_rejected: How many of those were rejected.
        loosened: The names of the checks whose thresholds were loosened, so that they hold in other rooms.
    """

    run: str
    synthetic: bool
    detector: Detector
    false_reject: float
    thresholds: Thresholds
    split: Split
    crops: int
    shares: dict[str, float]
    classes: list[ClassSummary]
    without_calibration: list[str]
    unknown_crops: int
    unknown_accepted: int
    inputs: Inputs
    calibration_crops: int
    calibration_rejected: int
    loosened: list[str]
    kind: Literal["summary"] = "summary"
