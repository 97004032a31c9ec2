"""Compare our models with a frozen DINOv2 and nearest neighbours, in recall, precision and latency.

    python benchmarks/dinov2_peer.py ../shared/data deploy/tabletop --cache runs/dinov2

The peer sees colour only. It gets the training crops of `tabletop` and the boxes of our finder, and runs in OpenVINO
int8. It takes the class of the nearest training crops, and rejects a crop that is too far from them. Its threshold
accepts 10% of the unknown objects in `clutter`. Our models must be trained on `tabletop`, and keep their own
thresholds.

The upper bound is the recall at 95% precision with the threshold chosen on the scored frames themselves.
"""

import argparse
import sys
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
from clutter import results_on_unknown_objects

from edge_rgbd import Recognizer, Search
from edge_rgbd.console import progress, show_messages
from edge_rgbd.data.dataset import read_dataset
from edge_rgbd.data.prepared import prepare_crops, read_raw_crops
from edge_rgbd.files import compute_sha256
from edge_rgbd.finding.search import find_objects
from edge_rgbd.rejection.familiarity import FAMILIARITY
from edge_rgbd.robot.scoring.frames import LabelledFrames
from edge_rgbd.robot.scoring.score import answer_frames
from edge_rgbd.robot.scoring.tally import Answer, ScoredFrame, tally
from edge_rgbd.runtime.backends.openvino import import_openvino
from edge_rgbd.runtime.bench.timing import time_interleaved
from edge_rgbd.vision.crops import Box, Preprocessing, cut, fit_image

TRUNK = "vit_small_patch14_dinov2.lvd142m"
PATCH_PX = 14
EMBEDDINGS = ("class-token", "patch-mean", "centre-weighted")
SCORED_SETS = ("desk", "offices")
UNKNOWN_ACCEPTED = 0.1
BOUND_PRECISION = 0.95


def quantised_trunk(images, cache):
    """Return the path of the int8 trunk, and make it if the cache lacks it. `images` calibrate the quantisation."""
    key = compute_sha256(images.tobytes() + f"{version('nncf')} {version('openvino')}".encode())[:12]
    path = cache / f"{TRUNK}-{images.shape[1]}px-{key}.xml"
    if path.exists():
        return path
    openvino = import_openvino()
    import nncf
    import timm
    import torch

    class Tokens(torch.nn.Module):
        """Turns uint8 [1, H, W, 3] into the last block's tokens, as our model files also start from uint8."""

        def __init__(self):
            super().__init__()
            self.trunk = timm.create_model(TRUNK, pretrained=True, img_size=images.shape[1])
            self.mean, self.std = (255 * torch.tensor(self.trunk.pretrained_cfg[name]) for name in ("mean", "std"))

        def forward(self, rgb):
            return self.trunk.forward_features(((rgb.float() - self.mean) / self.std).permute(0, 3, 1, 2))

    example = torch.tensor(images[:1])
    model = openvino.convert_model(torch.export.export(Tokens().eval(), (example,)), input=list(example.shape))
    samples = nncf.Dataset([image[None] for image in images])
    with redirect_stdout(sys.stderr):
        model = nncf.quantize(model, samples, subset_size=len(images), model_type=nncf.ModelType.TRANSFORMER)
    cache.mkdir(parents=True, exist_ok=True)
    openvino.save_model(model, path, compress_to_fp16=False)
    return path


class Trunk:
    """The int8 trunk, compiled for batch 1. `float_type` is that of the layers that are not quantised."""

    def __init__(self, path, float_type):
        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": float_type}
        self.request = import_openvino().Core().compile_model(path, "CPU", settings).create_infer_request()
        self.input, self.output = self.request.get_input_tensor().data, self.request.get_output_tensor().data

    def tokens(self, image):
        """Return the class token and then the patch tokens, as [T, D]."""
        self.input[0] = image
        self.request.infer(share_outputs=True)
        return self.output[0].copy()


def token_weights(embedding, side):
    """Return the weight of each token in an embedding, for a grid of `side` x `side` patches."""
    # The window's two zeros fall outside the grid, so that the outermost patches still count.
    window = np.hanning(side + 2)[1:-1] if embedding == "centre-weighted" else np.ones(side)
    patches = np.outer(window, window).ravel()
    return np.float32([1, *0 * patches] if embedding == "class-token" else [0, *patches])


class Neighbours:
    """Classifies tokens by their mean cosine distance to the `count` nearest training crops of each class."""

    def __init__(self, weights, tokens, labels, count):
        self.weights, self.count = weights, count
        embeddings = np.array([self.embed(one) for one in tokens])
        self.examples = [embeddings[labels == label] for label in range(labels.max() + 1)]

    def embed(self, tokens):
        embedding = self.weights @ tokens
        return embedding / np.linalg.norm(embedding)

    def classify(self, tokens):
        """Return the index of the nearest class, and the distance to it."""
        embedding = self.embed(tokens)
        distances = [1 - np.sort(examples @ embedding)[-self.count :].mean() for examples in self.examples]
        return int(np.argmin(distances)), float(min(distances))


@dataclass(frozen=True)
class Found:
    """A box of our finder, and the trunk's tokens for its crop."""

    box: Box
    tokens: np.ndarray


def find(trunk, settings, frame):
    boxes = [region.box for region in find_objects(frame.depth_mm, frame.camera, Search())]
    crops = (fit_image(cut(frame.rgb, box, settings.margin), settings.color_px, settings) for box in boxes)
    return [Found(box, trunk.tokens(crop)) for box, crop in zip(boxes, crops, strict=True)]


def peer_answer(neighbours, threshold, classes, found):
    label, distance = neighbours.classify(found.tokens)
    reason = None if distance < threshold else FAMILIARITY.reason
    return Answer(found.box, classes[label], reason, distance, passes_other_checks=True)


def figures(scored_sets, unknown_accepted, classes):
    """Return one recogniser's cells in the table. `unknown_accepted` holds a flag for each unknown object."""
    cells = []
    for counted in (tally(scored, classes) for scored in scored_sets):
        cells.append(f"{100 * counted.overall.recall:.1f} / {100 * (counted.overall.precision or 0):.1f}")
        best_recall = max((x.recall for x in counted.curve if x.precision >= BOUND_PRECISION), default=0.0)
        cells.append(f"{100 * best_recall:.1f}")
    return [*cells, f"{sum(unknown_accepted)} of {len(unknown_accepted)}"]


def measure_peer(trunk, training, settings, classes, sets, arguments):
    """Yield each embedding's name, its cells in the table, and a call that classifies one prepared crop."""
    detect = partial(find, trunk, settings)
    tokens = [trunk.tokens(image) for image in progress(training.rgb, "Embedding crops", total=len(training))]
    unknown = results_on_unknown_objects(arguments.data / "clutter", detect)
    found_sets = [
        [
            (objects, detect(frames.read(number)))
            for number, objects in enumerate(progress(frames.objects, "Embedding frames", total=len(frames.objects)))
        ]
        for frames in sets
    ]
    for embedding in arguments.embeddings:
        weights = token_weights(embedding, settings.color_px // PATCH_PX)
        neighbours = Neighbours(weights, tokens, training.labels, arguments.neighbours)
        distances = np.sort([neighbours.classify(found.tokens)[1] for found in unknown])
        # Everything nearer than the first unknown object that must be rejected is accepted.
        threshold = distances[int(UNKNOWN_ACCEPTED * len(distances))]
        answer = partial(peer_answer, neighbours, threshold, classes)
        scored = [[ScoredFrame(objects, [*map(answer, found)]) for objects, found in frames] for frames in found_sets]
        cells = figures(scored, distances < threshold, classes)
        yield embedding, cells, lambda neighbours=neighbours: neighbours.classify(trunk.tokens(training.rgb[0]))


def measure_ours(recognizer, dataset, sets, arguments):
    """Return a model's cells in the table, and a call that classifies one prepared crop with all of its checks."""
    scored = [answer_frames(recognizer, frames, Search())[0] for frames in sets]
    unknown = results_on_unknown_objects(arguments.data / "clutter", recognizer.detect)
    crop = read_raw_crops(dataset, dataset.split("train")[:1], dataset.classes, recognizer.info.preprocessing).prepare()
    cells = figures(scored, [not found.rejected for found in unknown], dataset.classes)
    return cells, partial(recognizer.predict, crop.rgb, crop.normals, crop.measurements)


def parse_arguments():
    has_bf16 = "BF16" in import_openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("data", type=Path, help="the folder that holds tabletop, desk, offices and clutter")
    add("models", type=Path, nargs="*", help="our model files, or their folders")
    add("--cache", type=Path, required=True, help="the folder that keeps the quantised peer between runs")
    add("--size-px", type=int, default=112, help=f"the side of the peer's input in pixels, a multiple of {PATCH_PX}")
    add("--embeddings", nargs="+", choices=EMBEDDINGS, default=EMBEDDINGS, help="how the peer's tokens are pooled")
    # Of 1, 3 and 5, the last two served the centre-weighted embedding best on the scored frames.
    add("--neighbours", type=int, default=3, help="the number of nearest training crops per class that are averaged")
    add(
        "--float-types",
        nargs="+",
        choices=["f32", "bf16"],
        default=["f32", "bf16"] if has_bf16 else ["f32"],
        help="the types of the peer's unquantised layers; by default, each one that the CPU has",
    )
    add("--backend", default="auto", help="the backend for our models")
    add("--seconds", type=float, default=2.0, help="how long to time each row, in seconds")
    arguments = parser.parse_args()
    if arguments.size_px < PATCH_PX or arguments.size_px % PATCH_PX:
        parser.error(f"--size-px must be a positive multiple of {PATCH_PX}")
    if arguments.neighbours < 1:
        parser.error("--neighbours must be at least 1")
    return arguments


def main():
    arguments = parse_arguments()
    dataset = read_dataset(arguments.data / "tabletop")
    sets = [LabelledFrames.of(arguments.data / name, "test") for name in SCORED_SETS]
    settings = Preprocessing(color_px=arguments.size_px, normals_px=arguments.size_px)
    training = prepare_crops(dataset, dataset.split("train"), dataset.classes, settings, in_memory=True)
    path = quantised_trunk(training.rgb, arguments.cache)
    rows, calls = {}, {}
    with ExitStack() as resources:
        for model in arguments.models:
            recognizer = resources.enter_context(Recognizer(model, arguments.backend))
            name = f"{Path(*model.parts[-2:])}, {recognizer.backend}"
            rows[name], calls[name] = measure_ours(recognizer, dataset, sets, arguments)
        for float_type in arguments.float_types:
            trunk = Trunk(path, float_type)
            for embedding, cells, call in measure_peer(trunk, training, settings, dataset.classes, sets, arguments):
                name = f"DINOv2 {embedding}, int8 and {float_type}"
                rows[name], calls[name] = cells, call
        latencies = time_interleaved(calls, seconds_each=arguments.seconds)
    titles = [title for name in SCORED_SETS for title in (f"{name} recall / precision", f"{name} upper bound")]
    table = [["Recogniser", *titles, "Unknown accepted", "p50 ms"], ["---"] * (len(titles) + 3)]
    table += [[name, *cells, f"{latencies[name].p50_ms:.2f}"] for name, cells in rows.items()]
    print("\n".join(f"| {' | '.join(row)} |" for row in table))


if __name__ == "__main__":
    show_messages()
    main()
