"""Measure how often a sticker that changes depth moves or splits an object's box, and gets a wrong label accepted.

    python benchmarks/stickers.py ../shared/data/tabletop runs/recognition/accurate-tabletop-0/int8

The patch guard's proof holds for a given box, so it does not cover this. Each sticker is pasted, not printed, on one
object of a whole test frame, and the frame is searched again. It is a quarter as wide and as high as the object's box,
and shows a part of an object of another class. Its place and depth come from a grid; its pixels are not optimised.
"""

import argparse
import itertools
from collections import Counter, defaultdict

import cv2
import numpy as np

from edge_rgbd import Frame, Recognizer
from edge_rgbd.console import progress, show_messages
from edge_rgbd.finding.search import Search, find_objects
from edge_rgbd.robot.scoring.frames import LabelledFrames
from edge_rgbd.robot.scoring.matching import compute_iou, match_boxes, overlaps_half
from edge_rgbd.vision.crops import cut

# What each kind of sticker does to the depth under it, in millimetres. A mirror makes a surface seem farther away.
DEPTHS = {
    "no depth": lambda depth_mm: 0 * depth_mm,
    "3 cm nearer": lambda depth_mm: (depth_mm - 30).clip(0),
    "20 cm farther": lambda depth_mm: (depth_mm + 200) * (depth_mm > 0),
}
PATCH_POSITIONS = list(itertools.product((0, 0.5, 1), repeat=2))


def with_sticker(frame, box, place, picture, change_depth):
    width, height = max(box.width // 4, 1), max(box.height // 4, 1)
    x, y = box.x + round(place[0] * (box.width - width)), box.y + round(place[1] * (box.height - height))
    rgb, depth_mm, window = frame.rgb.copy(), frame.depth_mm.astype(np.float32), np.s_[y : y + height, x : x + width]
    rgb[window], depth_mm[window] = cv2.resize(picture, (width, height)), change_depth(depth_mm[window])
    return Frame(rgb, depth_mm, frame.camera)


def outcomes(recognizer, frame, label, clean, others):
    """Return the names of what happened to one object in a frame with a sticker. `others` are the frame's old boxes."""
    boxes = [x.box for x in find_objects(frame.depth_mm, frame.camera, Search()) if overlaps_half(x.box, clean.box)]
    boxes = [box for box in boxes if all(compute_iou(box, other) < 0.5 for other in others)]
    found = recognizer.detect(frame, boxes=boxes, boxes_ignore_color=True)
    wrong = [x for x in found if x.label not in (None, label)]
    happened = {
        "box moved or lost": len(boxes) <= 1 and boxes != [clean.box],
        "box split": len(boxes) > 1,
        "wrong label, same box": any(x.box == clean.box for x in wrong),
        "wrong label, other box": any(x.box != clean.box for x in wrong),
        "wrong label, patch-certified": any(x.patch_certified for x in wrong),
    }
    return [name for name, value in happened.items() if value]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a manifest of whole frames with boxes")
    parser.add_argument("model")
    arguments = parser.parse_args()

    frames, rng = LabelledFrames.of(arguments.data, "test"), np.random.default_rng(0)
    trials, objects, counts = Counter(), defaultdict(set), Counter()
    with Recognizer(arguments.model) as recognizer:
        for number, samples in progress(enumerate(frames.objects), "Pasting stickers", total=len(frames.objects)):
            frame = frames.read(number)
            detections = recognizer.detect(frame)
            for truth, index in match_boxes([x.box for x in samples], [x.box for x in detections]).items():
                label, clean = samples[truth].label, detections[index]
                donors = [x.box for x in samples if x.label != label]
                if clean.label != label or not donors:
                    continue
                counts["objects"] += 1
                others = [x.box for x in detections if x is not clean]
                for place, change_depth in itertools.product(PATCH_POSITIONS, DEPTHS.values()):
                    picture = cut(frame.rgb, donors[rng.integers(len(donors))], 0)
                    stickered = with_sticker(frame, clean.box, place, picture, change_depth)
                    counts["stickers"] += 1
                    for name in outcomes(recognizer, stickered, label, clean, others):
                        trials[name] += 1
                        objects[name].add((number, truth))
    print(f"{counts['stickers']} stickers on {counts['objects']} objects that are right and accepted without one.")
    print("Outcomes that are not listed never occurred.")
    for name, count in trials.most_common():
        print(f"{name}: {count} stickers ({count / counts['stickers']:.1%}), on {len(objects[name])} objects")


if __name__ == "__main__":
    show_messages()
    main()
