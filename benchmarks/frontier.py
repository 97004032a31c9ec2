"""Compare accuracy and latency for several sizes of the edge network. Accuracy is on calibration crops only.

    python benchmarks/frontier.py ../shared/data/hands ../shared/data/household --out runs/frontier

Finished runs in --out are kept, so the command can be interrupted and repeated.
"""

import argparse
import functools
from pathlib import Path

from msgspec.structs import replace

from edge_rgbd import Recognizer
from edge_rgbd.console import show_messages
from edge_rgbd.export.model import make_model
from edge_rgbd.export.recipe import Recipe
from edge_rgbd.models.architecture import TrunkShape
from edge_rgbd.rejection.outcomes import Outcomes
from edge_rgbd.runs.run import RECORD_FILE, open_run
from edge_rgbd.runtime.bench.timing import time_interleaved
from edge_rgbd.training.presets import RESNET
from edge_rgbd.training.train import train

# The channels and the number of residual blocks in each stage of a ResNet trunk.
WHOLE = (64, 128, 256, 512), (2, 2, 2, 2)
SHORT = (64, 128, 256, 256), (2, 2, 2, 1)
THREE = (64, 128, 256), (2, 2, 2)
# The colour trunk and the depth trunk. The numbers in a name are their input sizes in pixels.
CANDIDATES = {
    "short-96-64": (TrunkShape(96, *SHORT), TrunkShape(64, *SHORT)),
    "whole-96-64": (TrunkShape(96, *WHOLE), TrunkShape(64, *WHOLE)),
    "short-64-64": (TrunkShape(64, *SHORT), TrunkShape(64, *SHORT)),
    "three-96-64": (TrunkShape(96, *THREE), TrunkShape(64, *THREE)),
}
BACKENDS = ("openvino", "onnxruntime")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()

    for name, (color, depth) in CANDIDATES.items():
        for data in arguments.data:
            if not ((folder := arguments.out / f"{data.name}-{name}") / RECORD_FILE).exists():
                train(
                    data,
                    folder,
                    preset=replace(RESNET, architecture=replace(RESNET.architecture, color=color, depth=depth)),
                )

    cells, calls = {name: [] for name in CANDIDATES}, {}
    for name in CANDIDATES:
        for data in arguments.data:
            run = open_run(arguments.out / f"{data.name}-{name}")
            dataset = run.read_dataset()
            model = make_model(run, Recipe(target="cpu"), run.directory / "model.onnx")
            crops = run.load_crops(dataset, "calibration")
            outputs = Recognizer(model, "onnxruntime").run(crops.rgb, crops.normals)
            outcomes = Outcomes.from_outputs(outputs, crops.labels, model.info.thresholds)
            cells[name] += [f"{outcomes.correct.mean():.1%}", f"{outcomes.color_safe.mean():.1%}"]
        cells[name].append(f"{len(model.content) / 1e6:.1f}")
        for backend in BACKENDS:
            calls[name, backend] = functools.partial(Recognizer(model, backend).run, crops.rgb[:1], crops.normals[:1])
    times = time_interleaved(calls, seconds_each=2)

    header = [f"{data.name}, {figure}" for data in arguments.data for figure in ("accuracy", "colour-safe")]
    print("| Network |", " | ".join([*header, "MB", *(f"{backend}, ms" for backend in BACKENDS)]), "|")
    for name, row in cells.items():
        print(
            f"| {name} |",
            " | ".join(row + [f"{times[name, backend].p50_ms:.2f}" for backend in BACKENDS]),
            "|",
        )


if __name__ == "__main__":
    show_messages()
    main()
