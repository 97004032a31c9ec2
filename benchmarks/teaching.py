"""Leave each class of `kitchen` out of training in turn, teach it, and measure the result on the test crops.

    python benchmarks/teaching.py ../shared/data runs/teaching --cache runs/dinov2

Runs and models that are already in the output folder are reused. Each class is taught from all of its training views,
and from five. The time is that of the whole command. The peer is that of `dinov2_peer.py`, with our Hann window and the
same crops. Its threshold accepts 10% of the unknown objects in `clutter`.
"""

import argparse
import csv
import subprocess
import sys
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import dinov2_peer as peer
import numpy as np
from clutter import results_on_unknown_objects

from edge_rgbd import Recognizer
from edge_rgbd.data.dataset import list_crops
from edge_rgbd.data.prepared import prepare_crops, sample_evenly
from edge_rgbd.export.pipeline import export
from edge_rgbd.export.recipe import Recipe
from edge_rgbd.training.train import train
from edge_rgbd.vision.crops import Preprocessing

VIEWS = {"all views": 1000, "five views": 5}


def model_without(label, arguments):
    folder = arguments.out / f"{arguments.preset}-without-{label}"
    if not (folder / "run.json").exists():
        train(arguments.data / "kitchen", folder, preset=arguments.preset, hold_out=[label])
    if not (folder / "int8" / "model.onnx").exists():
        gate = export(folder, folder / "int8", Recipe(target="cpu")).parity
        if not gate.passed:
            raise SystemExit(gate.failure_message)
    return folder / "int8"


def teach(model, samples, dataset, out, python):
    """Teach these crops with the command line, and return the seconds that it took."""
    out.mkdir(exist_ok=True)
    with (out / "views.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("color", "depth", "label"), *((x.color, x.depth, x.label) for x in samples)])
    (out / "camera.yaml").write_bytes(dataset.camera.to_yaml(640, 480))
    command, started = (
        [python, "-m", "edge_rgbd", "teach", model, out / "views.csv", "--out", out, "--overwrite"],
        time.monotonic(),
    )
    if (done := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
        raise SystemExit(done.stderr)
    return time.monotonic() - started


def our_answers(model, dataset, samples):
    """Return the label that a model accepts for each crop, or an empty string."""
    with Recognizer(model, "onnxruntime") as recognizer:
        crops = prepare_crops(dataset, samples, dataset.classes, recognizer.info.preprocessing)
        return np.array([x.label or "" for x in recognizer.predict(crops.rgb, crops.normals, crops.measurements)])


def make_peer(dataset, arguments):
    """Return a function that does for the peer, with some training crops, what `our_answers` does."""
    settings = Preprocessing(color_px=112, normals_px=112)
    crops = prepare_crops(dataset, dataset.samples, dataset.classes, settings, in_memory=True)
    is_training = np.array([sample.split == "train" for sample in dataset.samples])
    trunk = peer.Trunk(peer.quantised_trunk(crops.rgb[is_training], arguments.cache), "f32")
    tokens = dict(zip(dataset.samples, map(trunk.tokens, crops.rgb), strict=True))
    unknown = results_on_unknown_objects(arguments.data / "clutter", partial(peer.find, trunk, settings))

    def answers(training, samples):
        classes, labels = np.unique([sample.label for sample in training], return_inverse=True)
        neighbours = peer.Neighbours(peer.token_weights("centre-weighted", 8), map(tokens.get, training), labels, 3)
        threshold = sorted(neighbours.classify(x.tokens)[1] for x in unknown)[int(peer.UNKNOWN_ACCEPTED * len(unknown))]
        found = (neighbours.classify(tokens[sample]) for sample in samples)
        return np.array([classes[label] if distance < threshold else "" for label, distance in found])

    return answers


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds kitchen and clutter")
    parser.add_argument("out", type=Path, help="the folder for the runs and models")
    parser.add_argument("--cache", type=Path, required=True, help="the folder that keeps the quantised peer")
    parser.add_argument("--preset", default="accurate")
    parser.add_argument("--python", default=sys.executable, help="the Python that teaches, such as a bare install's")
    arguments = parser.parse_args()

    dataset = list_crops(arguments.data / "kitchen").build_dataset()
    test, peer_answers = dataset.split("test"), make_peer(dataset, arguments)
    truth, counts, seconds = np.array([x.label for x in test]), defaultdict(lambda: np.zeros(6)), []
    for label in dataset.classes:
        model, is_taught = model_without(label, arguments), truth == label
        others, own = ([x for x in dataset.split("train") if (x.label == label) == keep] for keep in (False, True))
        before = {"ours": our_answers(model, dataset, test), "peer": peer_answers(others, test)}
        for name, most in VIEWS.items():
            views, out = sample_evenly(own, most), model.with_name(f"taught-{most}")
            seconds.append(teach(model, views, dataset, out, arguments.python))
            for who, after in {
                "ours": our_answers(out, dataset, test),
                "peer": peer_answers(others + views, test),
            }.items():
                right, was_right = after == truth, before[who] == truth
                found = right & is_taught, ~right & (after != "") & is_taught, is_taught
                counts[who, name] += [x.sum() for x in (*found, was_right & ~is_taught, right & ~is_taught, ~is_taught)]
    for (who, name), (right, wrong, taught, before, after, others) in sorted(counts.items()):
        print(
            f"{who}, {name}: {right:.0f} of {taught:.0f} taught crops right and accepted ({right / taught:.1%}), "
            f"{wrong:.0f} wrong and accepted; the other classes went from {before / others:.1%} to {after / others:.1%}"
        )
    print(f"Teaching took {min(seconds):.1f} to {max(seconds):.1f} s.")


if __name__ == "__main__":
    main()
