"""Decode one COCO file into its images, each with labelled boxes that are parallel to the image's axes."""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from edge_rgbd.data.annotated_frames import LabelledBox
from edge_rgbd.data.samples import clean_label
from edge_rgbd.errors import InputError
from edge_rgbd.files import read_bytes, read_json, wrap_parse_errors
from edge_rgbd.vision.crops import Box

# Detectron2's values of `bbox_mode`: two corners, a corner and a size, or a centre, a size and an angle in degrees.
_XYXY, _XYWH, _XYWHA = 0, 1, 4


@dataclass(frozen=True, eq=False)
class Entry:
    """An image as one COCO file lists it, with its boxes. A `width` or `height` of None or 0 is unknown."""

    file: Path
    file_name: str
    width: int | None
    height: int | None
    boxes: list[LabelledBox]
    is_label_studio: bool


class _Image(msgspec.Struct):
    id: int | str
    file_name: str
    width: int | None = None
    height: int | None = None


class _Annotation(msgspec.Struct):
    image_id: int | str
    category_id: int | str
    bbox: list[float]
    iscrowd: bool = False
    bbox_mode: int | str = _XYWH
    attributes: Any = None
    rotation: Any = None
    angle: Any = None
    segmentation: msgspec.Raw = msgspec.Raw(b"[]")

    @property
    def is_crowd(self) -> bool:
        # CVAT sets `iscrowd` on every object that is drawn as a mask, and always adds the attribute `occluded`.
        return self.iscrowd and not (isinstance(self.attributes, dict) and "occluded" in self.attributes)


class _Category(msgspec.Struct):
    id: int | str
    name: str


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]
    info: Any = None


def is_coco_file(path: Path) -> bool:
    """Return whether a JSON file has COCO's keys, and is not in its panoptic format."""
    # Without the zero bytes, this also recognises a file in UTF-16, so that the user is told to save it as UTF-8.
    content = read_bytes(path, "a list or record").replace(b"\0", b"")
    keys = b'"images"', b'"annotations"', b'"categories"', b'"bbox"'
    return all(key in content for key in keys) and b'"segments_info"' not in content


def read_coco_file(path: Path) -> list[Entry]:
    """Return each image with its boxes. Crowds are skipped."""
    content = read_json(path, _File)
    labels = {str(category.id): clean_label(category.name) for category in content.categories}
    boxes: dict[str, list[LabelledBox]] = {str(image.id): [] for image in content.images}
    with wrap_parse_errors(path):
        if len(boxes) < len(content.images) or len(labels) < len(content.categories):
            raise InputError("two images or two categories have the same id")
        for annotation in (x for x in content.annotations if not x.is_crowd):
            image_id, category_id = str(annotation.image_id), str(annotation.category_id)
            if image_id not in boxes or not labels.get(category_id):
                raise InputError(
                    f"an annotation has the image_id {image_id} and category_id {category_id}, but one is not listed"
                )
            boxes[image_id].append((labels[category_id], _compute_box(annotation)))
    is_label_studio = isinstance(content.info, dict) and content.info.get("contributor") == "Label Studio"
    return [Entry(path, x.file_name, x.width, x.height, boxes[str(x.id)], is_label_studio) for x in content.images]


def _compute_box(annotation: _Annotation) -> Box:
    """Return the smallest axis-aligned box that encloses the annotated one."""
    bbox, mode = annotation.bbox, annotation.bbox_mode
    if len(bbox) == 5 and mode == _XYWHA:
        return _enclose_rotated_box(*bbox)
    if len(bbox) == 5 or _parse_angle(annotation.rotation) or _parse_angle(annotation.angle):
        # Tools disagree on the origin and the unit of these angles, but not on a polygon.
        if points := _read_polygon_points(annotation):
            (left, top), (right, bottom) = np.min(points, 0), np.max(points, 0)
            return Box.of([left, top, right - left, bottom - top])
        raise InputError(
            f"the bbox {bbox} has a rotation in an unknown convention; give its polygon as `segmentation`, CVAT's "
            "`attributes.rotation`, or Detectron2's `bbox_mode` 4"
        )
    if len(bbox) != 4 or mode not in (_XYXY, _XYWH):
        raise InputError(f"the bbox {bbox} has the bbox_mode {mode}; expected x, y, width and height")
    x, y, width, height = bbox if mode == _XYWH else (*bbox[:2], bbox[2] - bbox[0], bbox[3] - bbox[1])
    if min(width, height) <= 0:
        return Box(0, 0, 0, 0)
    if max(bbox) <= 1:
        raise InputError(f"the bbox {bbox} seems to be in fractions of the image; expected pixels")
    # CVAT stores the box before its rotation about the centre. The box of a polygon or a mask is already final.
    if isinstance(annotation.attributes, dict) and (angle_deg := _parse_angle(annotation.attributes.get("rotation"))):
        is_mask, points = b"counts" in bytes(annotation.segmentation), _read_polygon_points(annotation)
        if not is_mask and len({x for x, _ in points}) <= 2 and len({y for _, y in points}) <= 2:
            return _enclose_rotated_box(x + width / 2, y + height / 2, width, height, angle_deg)
    return Box.of([x, y, width, height])


def _parse_angle(value: Any) -> float:
    """Return 0 for a value that is not a number, as users may define an attribute of the same name."""
    with suppress(msgspec.ValidationError):
        return msgspec.convert(value, float, strict=False) if value else 0
    return 0


def _read_polygon_points(annotation: _Annotation) -> list[tuple[float, float]]:
    with suppress(msgspec.ValidationError):
        polygons = msgspec.json.decode(annotation.segmentation, type=list[list[float]])
        return [point for polygon in polygons for point in zip(polygon[::2], polygon[1::2], strict=False)]
    return []


def _enclose_rotated_box(centre_x: float, centre_y: float, width: float, height: float, angle_deg: float) -> Box:
    cosine, sine = abs(math.cos(math.radians(angle_deg))), abs(math.sin(math.radians(angle_deg)))
    width, height = width * cosine + height * sine, width * sine + height * cosine
    return Box.of([centre_x - width / 2, centre_y - height / 2, width, height])
