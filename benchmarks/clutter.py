"""Read the `clutter` dataset (Object Segmentation Database, Richtsfeld et al. 2012), whose objects have no classes."""

import cv2
import numpy as np

from edge_rgbd import Camera, Frame
from edge_rgbd.robot.scoring.matching import match_boxes
from edge_rgbd.vision.crops import Box
from edge_rgbd.vision.images import read_pair

# Model-labelled, from the crops: the objects of clutter's test frames that are plainly none of bowl, cap,
# cereal box, coffee mug, flashlight and soda can. They are tins, jars, tubes, books and drink cartons. Every
# cardboard food box is left out, as it might pass for a cereal box. The keys are frame numbers, and the values are
# instance numbers.
UNKNOWN_OBJECTS = {
    24: [1], 28: [2], 30: [2], 32: [1, 2, 3], 34: [1, 2, 3], 36: [1, 2, 3], 38: [1, 2, 3], 40: [1, 2, 3],
    42: [2, 3, 4], 44: [1, 5], 46: [1, 2], 48: [1, 4, 5], 50: [1, 3, 7], 52: [1, 2, 4, 6], 54: [2, 3, 5],
    60: [1, 6, 7, 8, 15], 62: [1, 5, 9, 10, 11, 12, 13], 64: [1, 5, 6, 7, 9, 13, 14],
}  # fmt: skip


def clutter_frames(directory, prefix):
    """Yield each frame's colour file, its depth file, and its true boxes by instance number."""
    for path in sorted(directory.glob(f"{prefix}*_label.png")):
        labels = cv2.imread(str(path), cv2.IMREAD_UNCHANGED)
        boxes = {int(n): Box(*cv2.boundingRect((labels == n).view(np.uint8))) for n in np.unique(labels) if n}
        name = path.name.removesuffix("_label.png")
        yield directory / f"{name}.jpg", directory / f"{name}_depth.png", boxes


def results_on_unknown_objects(directory, detect):
    """Return the results that match one of `UNKNOWN_OBJECTS`. `detect` turns a frame into results with a `box`."""
    camera, matched = Camera.from_file(directory / "camera.yaml"), []
    for color, depth, boxes in clutter_frames(directory, "test"):
        if numbers := UNKNOWN_OBJECTS.get(int(color.stem.removeprefix("test"))):
            results = detect(Frame(*read_pair(color, depth), camera))
            pairs = match_boxes([boxes[number] for number in numbers], [result.box for result in results])
            matched += [results[index] for index in pairs.values()]
    return matched
