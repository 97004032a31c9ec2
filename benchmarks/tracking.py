"""Measure tracking on the `tabletop` and `desk` videos: id switches, shared ids, `track_label`, and box stability.

    python benchmarks/tracking.py ../shared/data runs/recognition/accurate-tabletop-0/int8

The videos' boxes name only classes. A box is taken to show the same object as the nearest box of its class in the
previous frame. That is enough here, because the two caps and the two mugs of `tabletop` stand far apart.

Box stability is measured over the frames in which an object is not truncated. The error of the boxes is measured on
synthetic videos, in which the camera circles a table.
"""

import argparse
import math
import sys
from collections import defaultdict
from itertools import count, pairwise
from pathlib import Path

import numpy as np

from edge_rgbd import Detection, Frame, Recognizer, Search, Tracker
from edge_rgbd.console import show_messages
from edge_rgbd.robot.scoring.frames import LabelledFrames
from edge_rgbd.robot.scoring.matching import match_boxes
from edge_rgbd.robot.scoring.tally import Answer, ScoredFrame, tally
from edge_rgbd.vision.rotations import to_matrix

MAX_STEP_PX = 130


def read_video(directory):
    """Return the labelled objects and the frames of a dataset, in the order of the numbers in their file names."""
    frames = LabelledFrames.of(directory, "all")
    order = sorted(range(len(frames.objects)), key=lambda n: int(frames.objects[n][0].color.stem.rpartition("_")[2]))
    return [frames.objects[n] for n in order], [frames.read(n) for n in order]


def number_objects(labelled):
    """Number the labelled objects of each frame, such that a number lasts while its object stays in view."""

    def measure_step(*samples):
        return math.dist(*((x.box.x + x.box.width / 2, x.box.y + x.box.height / 2) for x in samples))

    numbers, previous, result = count(), {}, []
    for objects in labelled:
        current = {}
        for sample in objects:
            steps = [(measure_step(sample, x), n) for n, x in previous.items() if x.label == sample.label]
            step, number = min(steps, default=(math.inf, None))
            current[number if step < MAX_STEP_PX and number not in current else next(numbers)] = sample
        result.append(previous := current)
    return result


def group_detections(labelled, tracked):
    """Return, for each appearance of an object, its label and its detections by frame index."""
    labels, groups = {}, defaultdict(dict)
    for index, (objects, detections) in enumerate(zip(number_objects(labelled), tracked, strict=True)):
        for truth, found in match_boxes([x.box for x in objects.values()], [x.box for x in detections]).items():
            number = list(objects)[truth]
            labels[number], groups[number][index] = objects[number].label, detections[found]
    return [(labels[number], groups[number]) for number in groups]


def count_id_errors(groups):
    """Return the number of id switches, and of pairs of certainly different objects that share an id."""
    objects = [(label, {index: x.track_id for index, x in group.items()}) for label, group in groups]
    shared_count = sum(
        bool({*ids.values()} & {*other_ids.values()}) and (label != other or bool(ids.keys() & other_ids.keys()))
        for index, (label, ids) in enumerate(objects)
        for other, other_ids in objects[:index]
    )
    return sum(a != b for _, ids in objects for a, b in pairwise(ids.values())), shared_count


def format_stability(groups):
    """Describe how much each object's sides vary, and how often its heading changes by over 60 degrees in a frame."""
    sequences = [[x for x in group.values() if not x.truncated] for _, group in groups]
    extents_cm = [100 * np.array([x.extent_m for x in sequence]) for sequence in sequences if len(sequence) > 1]
    ranges = np.array([np.ptp(x, axis=0).max() for x in extents_cm])
    steps = np.concatenate([np.abs(np.diff(x, axis=0)).max(1) for x in extents_cm])
    flip_count = sum(
        to_matrix(a.orientation)[:, 0] @ to_matrix(b.orientation)[:, 0] < 0.5
        for _, group in groups
        for a, b in pairwise(group.values())
    )
    return (
        f"range of extent_m per object: median {np.median(ranges):.1f} cm, largest {ranges.max():.1f} cm; "
        f"change between frames: mean {steps.mean():.2f} cm, largest {steps.max():.1f} cm; {flip_count} heading flips"
    )


def convert_to_answer(detection, label):
    return Answer(detection.box, label or detection.candidate, None if label else "rejected", detection.score, False)


def report_video(name, labelled, untracked, classes):
    tracker = Tracker()
    tracked = [tracker.update(detections) for detections in untracked]
    groups = group_detections(labelled, tracked)
    print("{}: {} appearances, {} id switches, {} shared ids".format(name, len(groups), *count_id_errors(groups)))
    print(f"  each frame alone: {format_stability(group_detections(labelled, untracked))}")
    print(f"  tracked: {format_stability(groups)}")
    for field in ("label", "track_label"):
        scored = [
            ScoredFrame(objects, [convert_to_answer(x, getattr(x, field)) for x in detections])
            for objects, detections in zip(labelled, tracked, strict=True)
        ]
        counts = tally(scored, classes).overall
        print(f"  {field}: recall {counts.recall:.1%}, precision {counts.precision:.1%}")


def report_synthetic_errors():
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import scenes

    errors_cm, prediction = defaultdict(list), (None, "", 0, 0, True, "unfamiliar", False)
    for seed in range(6):
        solids, tracker = scenes.scatter_solids(np.random.default_rng(seed), 0.5, 0.4, 0, 6), Tracker()
        for step in range(36):
            pose = scenes.make_camera_pose(20 + 5 * seed, yaw=5 * step, distance=0.9)
            view = scenes.render(solids, [scenes.make_slab(0, 0, 0, 2, 2, 0.03)], pose)
            rgb = np.zeros((*scenes.SHAPE, 3), np.uint8)
            regions = (
                Search().propose_regions(Frame(rgb, scenes.simulate_depth(view, seed=step), scenes.CAMERA)).regions
            )
            detections = [Detection(*prediction, **vars(region)) for region in regions]
            for name, results in (("each frame alone", detections), ("tracked", tracker.update(detections))):
                for found in results:
                    index = np.argmin([math.dist(found.center_m, view.compute_centre(n)) for n in range(len(solids))])
                    sides_m = [[*sorted(x[:2]), x[2]] for x in (found.extent_m, solids[index].size)]
                    errors_m = math.dist(found.center_m, view.compute_centre(index)), np.ptp(sides_m, axis=0).max()
                    errors_cm[name].append(100 * np.array(errors_m))
    for name, errors in errors_cm.items():
        means, tails = np.mean(errors, axis=0), np.percentile(errors, 95, axis=0)
        print(
            f"synthetic, {name}, {len(errors)} boxes: error of the centre: mean {means[0]:.2f} cm, 95th percentile "
            f"{tails[0]:.2f} cm; of the worst side: {means[1]:.2f} and {tails[1]:.2f} cm"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the directory that holds tabletop and desk")
    parser.add_argument("model", type=Path, help="a model of tabletop")
    arguments = parser.parse_args()
    with Recognizer(arguments.model) as recognizer:
        for name in ("tabletop", "desk"):
            labelled, frames = read_video(arguments.data / name)
            report_video(name, labelled, [recognizer.detect(frame) for frame in frames], recognizer.classes)
    report_synthetic_errors()


if __name__ == "__main__":
    show_messages()
    main()
