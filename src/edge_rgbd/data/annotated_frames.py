"""What the COCO and YOLO readers share: converting the boxes of whole frames to samples."""

import filecmp
import logging
import re
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from edge_rgbd.console import format_list, progress
from edge_rgbd.data.samples import SPLITS, Contents, Sample, Split
from edge_rgbd.errors import InputError
from edge_rgbd.listing import walk_files
from edge_rgbd.vision.crops import Box
from edge_rgbd.vision.images import read_orientation, read_size, to_stored_box
from edge_rgbd.vision.loose_pairs import is_named_depth
from edge_rgbd.vision.pairs import COLOR_SUFFIXES, describe_missing_depth, match_files
from edge_rgbd.vision.renamed import ROBOFLOW_HINT, is_roboflow_export

logger = logging.getLogger(__name__)

IMAGE_DIRECTORY = re.compile("(jpeg)?images?|imgs?|rgb|colou?r", re.IGNORECASE)
LABEL_DIRECTORY = re.compile("labels?", re.IGNORECASE)

LabelledBox = tuple[str, Box]


@dataclass(frozen=True)
class AnnotatedFrame:
    """A colour image with its boxes.

    Attributes:
        color: The colour file.
        depth: Its depth file, or None if that is missing.
        splits: Every split that the dataset gives the image.
        boxes: The labels and the boxes, in pixels of the image as `orientation` displays it.
        orientation: The EXIF orientation under which the boxes were drawn. 1 means the stored pixels.
    """

    color: Path
    depth: Path | None
    splits: Collection[Split]
    boxes: list[LabelledBox]
    orientation: int = 1


def list_color_files(root: Path) -> dict[Path, Path | None]:
    """Return each colour file below `root` with its depth file, or with None if it has none."""
    matches = match_files(root)
    depth_by_color = dict[Path, Path | None](matches.pairs.values())
    # `matches.lone` omits an image whose namesake in another image directory is paired.
    namesakes = (
        path
        for directories, path in walk_files(root)
        if path not in depth_by_color and any(map(IMAGE_DIRECTORY.fullmatch, directories))
        if path.suffix[1:].lower() in COLOR_SUFFIXES
    )
    unpaired = [x for x in (*matches.lone.values(), *namesakes) if x.is_file() and not is_named_depth(root, x)]
    # `images/` often holds copies of the files in `rgb/`, which have taken the depth files.
    originals = {get_image_key(color): color for color in filter(Path.is_file, depth_by_color)}
    for color in unpaired:
        original = originals.get(get_image_key(color))
        depth_by_color[color] = depth_by_color[original] if original and filecmp.cmp(color, original, False) else None
    return depth_by_color


def get_image_key(path: Path) -> tuple[str, ...]:
    """Return what the paths of an image, of its copies in other image directories and of its label file share."""
    *directories, name = fold_path(path)
    stem, _, suffix = name.rpartition(".")
    kept = (x for x in directories if not (LABEL_DIRECTORY.fullmatch(x) or IMAGE_DIRECTORY.fullmatch(x)))
    return (*kept, stem if suffix in (*COLOR_SUFFIXES, "txt") else name)


def read_displayed_size(color: Path) -> tuple[tuple[int, int], int]:
    """Return an image's width and height as annotation tools display it, and its EXIF orientation."""
    (width, height), orientation = read_size(color), read_orientation(color)
    return (height, width) if orientation > 4 else (width, height), orientation


def fold_path(path: str | Path) -> tuple[str, ...]:
    """Return the components of a path from any operating system, in lower case and in one Unicode form."""
    return PurePosixPath(unicodedata.normalize("NFC", str(path)).lower().replace("\\", "/")).parts


def build_contents(frames: list[AnnotatedFrame], missing: Iterable[tuple[str, str]]) -> Contents:
    """Create a sample for each box. `missing` has the label and a description of each box without a colour file."""
    samples, incomplete, empty_box_files = list[Sample](), list(missing), list[Path]()
    for frame in progress(frames, "Reading annotations", total=len(frames)):
        boxes = [(label, box) for label, box in frame.boxes if min(box.width, box.height) > 0]
        empty_box_files += [frame.color] * (len(frame.boxes) - len(boxes))
        if frame.depth is None:
            incomplete += [(label, describe_missing_depth(frame.color)) for label, _ in boxes]
        elif boxes:
            split = max(frame.splits, key=SPLITS.index, default=None)
            boxes = _align_with_depth(frame, frame.depth, boxes)
            samples += [Sample(frame.color, frame.depth, label, split, box=box) for label, box in boxes]
    if empty_box_files:
        logger.warning(f"Skipped: {len(empty_box_files)} boxes have zero area ({format_list(empty_box_files, 3)})")
    if overlapping := [frame.color for frame in frames if len(frame.splits) > 1]:
        logger.warning(
            f"{len(overlapping)} images are in several splits ({format_list(overlapping, 3)}). Each is used for "
            "testing if that is one of them, or else for calibration."
        )
    return Contents(samples, [description for _, description in incomplete], {label for label, _ in incomplete})


def _align_with_depth(frame: AnnotatedFrame, depth: Path, boxes: list[LabelledBox]) -> list[LabelledBox]:
    """Return the boxes in pixels of the depth image, which may match the stored or the displayed colour image."""
    if frame.orientation == 1 and not is_roboflow_export(frame.color):
        return boxes
    stored_size, depth_size = read_size(frame.color), read_size(depth)
    if frame.orientation == 1 and stored_size != depth_size:
        raise InputError(
            f"{frame.color} is {stored_size[0]}x{stored_size[1]} but {depth} is {depth_size[0]}x{depth_size[1]}, so "
            f"the image was resized or rotated. {ROBOFLOW_HINT}"
        )
    displayed_size = stored_size[::-1] if frame.orientation > 4 else stored_size
    if displayed_size == stored_size and read_orientation(depth) != frame.orientation > 1:
        raise InputError(
            f"{frame.color} has the EXIF orientation {frame.orientation}, and {depth} could match either its stored "
            "or its displayed pixels; save both images as the annotation tool displayed them, without the EXIF tag"
        )
    if depth_size != stored_size:
        return boxes
    return [(label, Box(*to_stored_box(box, frame.orientation, displayed_size))) for label, box in boxes]
