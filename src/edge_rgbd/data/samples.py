"""The `Contents` that every dataset reader returns: a `Sample` for each crop, and the files that are missing.

A crop is one object's part of a colour image and of its depth image.
"""

import logging
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from edge_rgbd.console import format_list
from edge_rgbd.errors import InputError
from edge_rgbd.vision.camera import Camera
from edge_rgbd.vision.crops import Box

logger = logging.getLogger(__name__)

Split = Literal["train", "calibration", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
SPLIT_SPELLINGS: dict[str, Split] = {
    **{split: split for split in SPLITS},
    **dict.fromkeys(["val", "valid", "validation"], "calibration"),
    "training": "train",
    "testing": "test",
}

# The label of objects that belong to no class and must be rejected.
UNKNOWN = "_unknown"

# The largest fraction of crops that may lack their colour or depth file.
_MAX_INCOMPLETE_SHARE = 0.2


@dataclass(frozen=True, slots=True)
class Sample:
    """The files and label of one crop. Readers list the samples of a group in the order of recording."""

    color: Path
    depth: Path
    label: str
    split: Split | None = None
    """None means that the dataset gives no split, and none has been assigned yet."""
    group: str | None = None
    """The object or recording that this crop comes from. A group is kept in one split where possible."""
    box: Box | None = None
    """Where the object is in the images, in pixels. None means that they are already cropped."""
    digest: str = ""
    """A hash of the files' content and the box, which identifies the crop even after its files have moved."""
    camera: Camera | None = None
    """This crop's own camera. None means the dataset's."""
    depth_unit_mm: float | None = None
    """The size of one step in this crop's depth file, in millimetres. None means the dataset's."""


def clean_label(text: str) -> str:
    """Return a label with single spaces between its words, and with its accents in one Unicode form."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def check_label_case(path: Path, labels: Iterable[str], known: Collection[str] = ()) -> None:
    """Raise `InputError` if a label that is not `known` differs only in case from another label or a known one."""
    spellings = {name.casefold(): name for name in known}
    for name in labels:
        if name not in known and (other := spellings.setdefault(name.casefold(), name)) != name:
            raise InputError(f"{path}: the labels {other!r} and {name!r} differ only in case; rename one")


@dataclass(frozen=True)
class Contents:
    """What a reader has found in a dataset.

    Attributes:
        samples: The crops that have both of their files.
        missing_files: The missing file of each other crop, as a path or a description.
        expected_labels: Labels that should have a sample. It must include those of the skipped crops.
    """

    samples: list[Sample]
    missing_files: Collection[Path | str] = ()
    expected_labels: Collection[str] = ()

    @classmethod
    def from_candidates(cls, candidates: Collection[Sample]) -> "Contents":
        """Sort out the samples whose files do not exist."""
        missing = [next((path for path in (x.color, x.depth) if not path.is_file()), None) for x in candidates]
        samples = [sample for sample, path in zip(candidates, missing, strict=True) if not path]
        return cls(samples, list(filter(None, missing)), {sample.label for sample in candidates})

    def report_missing(self, source: Path, *, every_class: bool) -> None:
        """Warn about missing files, and about expected labels that have no sample.

        Raises:
            InputError: If many files are missing, which suggests that the layout was misread. One is always tolerated
                if any crop is complete. With `every_class`, also if a label has no sample.
        """
        if missing_count := len(self.missing_files):
            total, examples = missing_count + len(self.samples), format_list(self.missing_files, 3)
            message = f"{missing_count} of {total} crops lack their colour or depth file ({examples})"
            if missing_count > max(_MAX_INCOMPLETE_SHARE * total, min(len(self.samples), 1)):
                raise InputError(f"{source}: {message}")
            logger.warning(f"Skipped: {message}")
        if lost_labels := sorted(set(self.expected_labels) - {sample.label for sample in self.samples}):
            message = f"no crop of {format_list(lost_labels)} has both a colour and a depth file that can be used"
            if every_class:
                raise InputError(f"{source}: {message}; add the files, or take the class out of the dataset")
            logger.warning(f"Skipped: {message}")
