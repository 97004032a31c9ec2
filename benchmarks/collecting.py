"""Go from the training frames of `tabletop` to a scored model with `collect`, and time each step.

    python benchmarks/collecting.py ../shared/data runs/collecting

A script stands in for the user. It gives a track the label that the manifest has for most of its crops, and leaves the
other tracks without one.
"""

import argparse
import shutil
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from edge_rgbd import Search, open_source
from edge_rgbd.data import tracks
from edge_rgbd.data.saving import get_crop_paths
from edge_rgbd.export.pipeline import export
from edge_rgbd.export.recipe import Recipe
from edge_rgbd.finding.search import find_objects
from edge_rgbd.robot.collecting.collect import collect
from edge_rgbd.robot.scoring.frames import LabelledFrames
from edge_rgbd.robot.scoring.matching import match_boxes
from edge_rgbd.robot.scoring.score import score
from edge_rgbd.training.train import train
from edge_rgbd.vision.images import read_color


def read_true_labels(frames):
    """Return the manifest's label for each crop that the finder gives, by the crop's pixels."""
    labels = {}
    for number, objects in enumerate(frames.objects):
        frame = frames.read(number)
        regions = find_objects(frame.depth_mm, frame.camera, Search())
        for truth, found in match_boxes([x.box for x in objects], [x.box for x in regions]).items():
            labels[regions[found].crop(frame).rgb.tobytes()] = objects[truth].label
    return labels


def label_tracks(root, labels):
    """Fill in the table, and return how many labels that took."""
    table = tracks.read_track_table(root)
    for row in table.tracks:
        files = (get_crop_paths(tracks.get_track_directory(root, row.number), crop)[0] for crop in row.crops)
        row.cells["label"] = Counter(labels.get(read_color(file).tobytes(), "") for file in files).most_common(1)[0][0]
    table.path.write_bytes(table.encode_csv())
    return sum(bool(row.label) for row in table.tracks)


@contextmanager
def print_duration(step):
    started = time.monotonic()
    yield
    print(f"{step} took {time.monotonic() - started:.0f} s.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the directory that holds tabletop and desk")
    parser.add_argument("out", type=Path, help="a new directory for the frames, the tracks, the run and the model")
    parser.add_argument("--preset", default="accurate")
    arguments = parser.parse_args()

    frames, out = LabelledFrames.of(arguments.data / "tabletop", "train"), arguments.out
    (out / "video").mkdir(parents=True)
    for path in (
        arguments.data / "tabletop/camera.yaml",
        *(p for x in frames.objects for p in (x[0].color, x[0].depth)),
    ):
        shutil.copyfile(path, out / "video" / path.name)
    with print_duration("Collecting"), open_source(out / "video") as source:
        collected = collect(source, out / "data")
    label_count = label_tracks(out / "data", read_true_labels(frames))
    print(
        f"{len(frames.objects)} frames gave {collected.tracks} tracks, of which {label_count} needed a label.",
        flush=True,
    )
    with print_duration("Training and export"):
        train(out / "data", out / "run", preset=arguments.preset)
        gate = export(out / "run", out / "int8", Recipe(target="cpu")).parity
    if not gate.passed:
        raise SystemExit(gate.failure_message)
    for room in ("tabletop", "desk"):
        result = score(out / "int8", arguments.data / room)
        print(f"{room}: recall {result.recall:.1%}, precision {result.precision:.1%}")


if __name__ == "__main__":
    main()
