"""Compare the latency and accuracy of our model files with the standard ways to deploy the same network.

python benchmarks/routes.py --paper runs/hands-paper --edge runs/hands
"""

import argparse
import functools
import tempfile
from pathlib import Path

import numpy as np
import peers

from edge_rgbd import Recognizer
from edge_rgbd.console import logger, show_messages
from edge_rgbd.errors import UnavailableError
from edge_rgbd.export.model import make_model
from edge_rgbd.export.recipe import Recipe
from edge_rgbd.hardware import describe_machine, has_nvidia_gpu
from edge_rgbd.runs.run import open_run
from edge_rgbd.runtime.bench.timing import time_interleaved

BATCHES = (1, 8)


def our_routes(run, folder):
    for target, backends in {"cpu": ("onnxruntime", "openvino"), "tensorrt": ("cuda", "tensorrt")}.items():
        if target == "tensorrt" and not has_nvidia_gpu():
            continue
        model = make_model(run, Recipe(target=target), folder / "model.onnx")
        for backend in backends:
            try:
                recognizer = Recognizer(model, backend)
            except UnavailableError as error:
                logger.info(f"Skipped {backend}: {error}")
                continue
            yield peers.Route(
                f"ours, {model.info.precision}, {backend}",
                lambda rgb, normals, run=recognizer.run: run(rgb, normals)["logits"],
                feed=np.ascontiguousarray,
                gpu=target == "tensorrt",
                ours=True,
            )


def accuracy(route, crops):
    """Return a route's accuracy. It runs in batches of 8, with the last padded, since some routes have fixed sizes."""
    rows = np.resize(np.arange(len(crops)), (-(-len(crops) // 8), 8))
    logits = np.concatenate([route.infer(route.feed(crops.rgb[r]), route.feed(crops.normals[r])) for r in rows])
    return np.mean(logits[: len(crops)].argmax(1) == crops.labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paper", required=True, help="a run of the paper preset")
    parser.add_argument("--edge", required=True, help="a run of the edge preset, on the same data")
    parser.add_argument("--seconds", type=float, default=2, help="seconds of timing for each figure")
    arguments = parser.parse_args()

    rows, calls = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for network in ("paper", "edge"):
            run = open_run(getattr(arguments, network))
            dataset = run.read_dataset()
            test = run.load_crops(dataset, "test")
            routes = [*our_routes(run, Path(folder))]
            if network == "paper":
                routes[:0] = peers.standard_routes(
                    run.network, run.load_crops(dataset, "train", max_count=256), BATCHES, Path(folder)
                )
            for route in routes:
                logger.info(f"Scoring {network}: {route.name}")
                rows[network, route.name] = route, accuracy(route, test)
                for size in BATCHES:
                    inputs = route.feed(test.rgb[:size]), route.feed(test.normals[:size])
                    calls[network, route.name, size] = functools.partial(route.infer, *inputs)
        times = time_interleaved(calls, seconds_each=arguments.seconds)

    def best_standard(gpu, size):
        peers_ms = [times[(*key, size)].p50_ms for key, (r, _) in rows.items() if not r.ours and r.gpu == gpu]
        return min(peers_ms, default=np.nan)

    print(describe_machine())
    print("| Network | Route | Accuracy |" + "".join(f" Batch {n}, ms | Speed |" for n in BATCHES))
    print("|---" * (3 + 2 * len(BATCHES)) + "|")
    for key, (route, share) in rows.items():
        medians = {size: times[(*key, size)].p50_ms for size in BATCHES}
        cells = "".join(f" {ms:.2f} | {best_standard(route.gpu, size) / ms:.2f}x |" for size, ms in medians.items())
        print(f"| `{key[0]}` | {key[1]} | {share:.1%} |{cells}")
    print("Speed is against the fastest standard route on the same processor, CPU or GPU. Times are medians.")


if __name__ == "__main__":
    show_messages()
    main()
