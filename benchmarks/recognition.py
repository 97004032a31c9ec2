"""Train a preset on each real set with default settings, and measure its int8 file.

    python benchmarks/recognition.py ../shared/data runs/recognition --preset accurate

Every model is measured on its test crops, and on synthetic crops that show no object. A model of `tabletop` is also
scored on whole frames. With --rooms, both presets are trained on `tabletop` alone, exported for TensorRT too, and
scored in other rooms. Runs and models that are already in the output directory are reused.
"""

import argparse
import sys
import time
from pathlib import Path

import cv2
import numpy as np

from edge_rgbd import Recognizer
from edge_rgbd.export.pipeline import export
from edge_rgbd.export.recipe import Recipe
from edge_rgbd.rejection.outcomes import Outcomes
from edge_rgbd.robot.scoring.score import score
from edge_rgbd.runs.run import open_run
from edge_rgbd.training.train import train

# The number of seeds for each set. The small sets get three.
SEEDS = {"tabletop": 3, "kitchen": 3, "hands": 1, "household": 1}
EMPTY_CROPS = 200
OTHER_ROOMS = ("desk", "offices")


def make_empty_crop(rng, kind):
    """Return colour and depth without an object: `noise` in both, or a tilted `plane` with a random texture."""
    side = int(rng.integers(40, 160))
    if kind == "noise":
        return rng.integers(0, 256, (side, side, 3), np.uint8), rng.integers(600, 1500, (side, side), np.uint16)
    cells = int(rng.integers(1, 32))
    texture = cv2.resize(rng.integers(0, 256, (cells, cells, 3), np.uint8), (side, side), interpolation=cv2.INTER_CUBIC)
    depth = rng.uniform(800, 1500) + np.tensordot(rng.uniform(-2, 2, 2), np.indices((side, side)) - side / 2, 1)
    return texture, (depth + rng.normal(0, 1.5, depth.shape)).astype(np.uint16)


def measure_model(data, name, run_directory):
    """Return the figures of one exported run, as shares by name."""
    run, rng = open_run(run_directory), np.random.default_rng(0)
    crops = run.load_crops(run.read_dataset(), "test")
    with Recognizer(run_directory / "int8") as recognizer:
        thresholds = recognizer.info.thresholds
        decisions = crops.compute_decisions(recognizer.run, thresholds, recognizer.info.class_ranges)
        outcomes = Outcomes.from_outputs(decisions, crops.labels, thresholds)
        figures = outcomes.shares() | {"right and accepted": np.mean(outcomes.correct & ~outcomes.rejected)}
        for kind in ("noise", "plane"):
            predictions = [recognizer.classify(*make_empty_crop(rng, kind)) for _ in range(EMPTY_CROPS)]
            figures[f"{kind} accepted"] = np.mean([not prediction.rejected for prediction in predictions])
    for room in ("tabletop", *OTHER_ROOMS) if name == "tabletop" else ():
        result = score(run_directory / "int8", data / room)
        figures |= {f"{room} recall": result.recall, f"{room} precision": result.precision}
    return figures


def train_and_export(data, name, preset, seed, out):
    """Return the directory of a run with an int8 file for the CPU. Exit if that file fails the parity gate."""
    run_directory, started = out / f"{preset}-{name}-{seed}", time.monotonic()
    if not (run_directory / "run.json").exists():
        train(data / name, run_directory, preset=preset, seed=seed)
    export_once(run_directory, Recipe(target="cpu", precision="int8"))
    print(f"{run_directory.name} was ready after {time.monotonic() - started:.0f} s.", file=sys.stderr, flush=True)
    return run_directory


def export_once(run_directory, recipe):
    if not (run_directory / recipe.precision / "model.onnx").exists():
        parity = export(run_directory, run_directory / recipe.precision, recipe).parity
        if not parity.passed:
            sys.exit(f"{run_directory.name}: {parity.failure_message}")


def print_shares(title, figures):
    print(f"{title}: " + ", ".join(f"{name} {share:.1%}" for name, share in figures.items()), flush=True)


def print_other_rooms(data, out):
    """Print each preset's recall and precision in percent, as the mean and the range over the seeds."""
    rows = [
        ["Preset", *(f"`{room}` {figure}" for room in OTHER_ROOMS for figure in ("recall", "precision"))],
        ["---"] * 5,
    ]
    for preset in ("accurate", "edge"):
        run_directories = [train_and_export(data, "tabletop", preset, seed, out) for seed in range(SEEDS["tabletop"])]
        export_once(run_directories[0], Recipe(target="tensorrt", precision="fp16"))
        results = [
            [score(run_directory / "int8", data / room) for room in OTHER_ROOMS] for run_directory in run_directories
        ]
        columns = (
            100 * np.array([[(x.recall, x.precision) for x in row] for row in results]).reshape(len(results), -1).T
        )
        rows.append([f"`{preset}`", *(f"{x.mean():.1f} ({x.min():.1f} to {x.max():.1f})" for x in columns)])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the directory that holds the sets")
    parser.add_argument("out", type=Path, help="the directory for the runs and models")
    parser.add_argument("--preset", default="accurate", help="the preset to train")
    parser.add_argument("--sets", nargs="+", choices=SEEDS, default=list(SEEDS), help="the sets to train on")
    parser.add_argument("--rooms", action="store_true", help="print only the table of both presets in other rooms")
    arguments = parser.parse_args()
    if arguments.rooms:
        print_other_rooms(arguments.data, arguments.out)
        return

    for name in arguments.sets:
        results = []
        for seed in range(SEEDS[name]):
            run_directory = train_and_export(arguments.data, name, arguments.preset, seed, arguments.out)
            results.append(measure_model(arguments.data, name, run_directory))
            print_shares(f"{name}, seed {seed}", results[-1])
        if len(results) > 1:
            means = {key: np.mean([x[key] for x in results]) for key in results[0]}
            print_shares(f"{name}, mean of {len(results)}", means)


if __name__ == "__main__":
    main()
