"""Measure the time and peak memory of every command and of the Python API, on small and large synthetic inputs.

    python benchmarks/scale.py deploy/hands/model.onnx --work /tmp/scale

The part `robot` times the robot's commands with the given model, on small and large frames. The part `growth` gives
`score`, `collect`, `teach` and each annotation format a usual job and one of ten times that size. The part
`workstation` uses a narrow network, trained for one epoch, so that the cost of handling the data dominates. Its
largest set takes about 12 GB of disk with its prepared crops.
"""

import argparse
import shutil
from functools import partial
from pathlib import Path

import numpy as np
from commands import command, print_table
from synthetic_inputs import table_of_balls, write_annotations, write_crops, write_video

from edge_rgbd import Frame, Recognizer
from edge_rgbd.console import show_messages
from edge_rgbd.data.synthetic_recording import CLASSES
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.runtime.bench.timing import time_interleaved
from edge_rgbd.vision.images import encode_pair

FRAMES = 60
REQUIREMENTS = Path(__file__).parents[1] / "docs" / "requirements.toml"
NARROW = "--preset", "narrow", "--epochs", 1, "--weights", "none"
READ_DATASET = "from edge_rgbd.data.dataset import read_dataset; read_dataset(sys.argv[1])"


def robot(arguments):
    model, work, backend = arguments.model, arguments.work, arguments.backend
    columns, rng, recognizer = {}, np.random.default_rng(0), Recognizer(model, backend)
    for (width, height), count in ((size, count) for size in ((640, 480), (1920, 1080)) for count in (1, 30)):
        frame, folder = table_of_balls(width, height, count, rng), work / "frames"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        (folder / "camera.yaml").write_bytes(frame.camera.to_yaml(width, height))
        for suffix, content in zip(("", "_depth"), encode_pair(frame.rgb, frame.depth_mm), strict=True):
            for number in range(FRAMES):
                (folder / f"{number}{suffix}.png").write_bytes(content)
        boxes = [detection.box for detection in recognizer.detect(frame)]
        calls = {
            "`Frame`, `detect`": lambda f=frame: recognizer.detect(Frame(f.rgb, f.depth_mm, f.camera)),
            "`detect` in given boxes": partial(recognizer.detect, frame, boxes=boxes),
            "`classify`, all of the frame": partial(recognizer.classify, frame.rgb, frame.depth_mm),
        }
        cells = {name: f"{x.p50_ms:.1f} ms" for name, x in time_interleaved(calls, seconds_each=1).items()}
        on_backend, source = ("--backend", backend), ("--source", folder)
        cells["`predict`, all of the frame"] = command(
            "predict", model, folder / "0.png", folder / "0_depth.png", repeats=3
        )
        cells[f"`run`, {FRAMES} PNG frames"] = command("run", model, *source, *on_backend, "--json")
        cells["`run --save`"] = command("run", model, *source, *on_backend, "--save", folder / "video.mp4")
        if count == 1:
            cells["`record`"] = command("record", *source, "--label", "ball", "--out", folder / "taken")
        columns[f"{width}×{height}, {len(boxes)} of {count} found"] = cells  # noqa: RUF001
    print_table(columns)

    evidence = "--out", work / "evidence.json"
    cells = {
        "`--help`": command("--help", repeats=5),
        "`doctor`": command("doctor", model, repeats=2),
        "`parity`": command("parity", model, "--backend", backend, *evidence),
        "`bench`": command("bench", model, "--backend", backend),
        "`check`": command("check", model, REQUIREMENTS, work / "evidence.json", "--out", work, "--overwrite"),
        "`simulate`": command("simulate", "--out", work / "frames" / "simulated"),
    }
    print_table({"": cells})


def emptied(folder):
    shutil.rmtree(folder, ignore_errors=True)
    return folder


def growth(arguments):
    jobs = {"score": scoring, "collect": collecting, "teach": teaching, "formats": formats}
    usual, large = {}, {}
    for name in arguments.jobs:
        usual |= jobs[name](arguments, 1)
        large |= jobs[name](arguments, 10)
    ratios = {
        name: f"{x.seconds / usual[name].seconds:.1f}x, {x.peak_mb / usual[name].peak_mb:.1f}x"
        for name, x in large.items()
    }
    print_table({"The usual job": usual, "Ten times the job": large, "Growth": ratios})


def scoring(arguments, factor):
    # The objects are given the names of the model's classes, so most are misses, which the page must show.
    model = ModelFile.read(arguments.model)
    folder = arguments.work / f"scored-{model.sha256[:8]}-{factor}"
    frames, out = write_annotations(folder, "coco", 200 * factor, model.info.classes), emptied(arguments.work / "out")
    options = "--split", "all", "--backend", arguments.backend, "--out", out
    return {"`score`, 200 frames": command("score", arguments.model, frames, *options)}


def collecting(arguments, factor):
    video = write_video(arguments.work / f"video-{factor}", 60 * 30 * factor)
    options = "--source", video, "--out", emptied(arguments.work / "out")
    return {"`collect`, a video of one minute": command("collect", *options)}


def teaching(arguments, factor):
    """Teach the preset `edge`, trained for one epoch without pretrained weights. Its heads have their real size."""
    work, classes = arguments.work, 30 * factor
    data, run = write_crops(work / f"classes-{classes}", classes, 10 * classes), work / f"run-{classes}"
    if not (run / "model.onnx").exists():
        command("train", data, "--out", run, "--preset", "edge", "--epochs", 1, "--overwrite")
        command("export", run, "--out", run, "--target", "cpu", "--precision", "fp32")
    one = write_crops(work / "one-class", 1, 40, "new")
    return {
        "`teach` one class to a model of 30": command("teach", run, one, "--out", emptied(work / "out")),
        "`teach` 30 classes at once": command("teach", arguments.model, data, "--out", emptied(work / "out")),
    }


def formats(arguments, factor):
    frames = 10_000 * factor // len(CLASSES)
    folders = {x: write_annotations(arguments.work / f"{x}-{factor}", x, frames) for x in ("coco", "yolo", "bop")}
    cells = {f"List 10,000 boxes, {x.upper()}": command(path, program=READ_DATASET) for x, path in folders.items()}
    trained = command("train", folders["coco"], "--out", emptied(arguments.work / "out"), *NARROW)
    return cells | {"`train` on 10,000 boxes, COCO": trained}


def workstation(arguments):
    sets = [tuple(map(int, text.split(":"))) for text in arguments.sets]
    print_table({f"{c} classes, {n:,} crops": workstation_commands(arguments.work, c, n) for c, n in sets})


def workstation_commands(work, classes, count):
    data, out = write_crops(work / f"data-{classes}-{count}", classes, count), emptied(work / "out")
    run = out / "run"
    commands = {
        "`train`": ("train", data, "--out", run, *NARROW),
        "`calibrate`": ("calibrate", run),
        "`export`, int8": ("export", run, "--out", out / "int8", "--target", "cpu"),
        "`export`, fp32": ("export", run, "--out", out, "--precision", "fp32"),
        "`build`, compiling only": ("build", out / "model.onnx", "--force"),
        "`evaluate --threat patch`": ("evaluate", run, "--model", out, "--out", out / "report", "--threat", "patch"),
        "`cka`": ("cka", run, "--out", out / "cka"),
    }
    return {name: command(*arguments) for name, arguments in commands.items()}


def main():
    parts, jobs = {x.__name__: x for x in (robot, growth, workstation)}, ["score", "collect", "teach", "formats"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=lambda text: Path(text).absolute())
    parser.add_argument("--work", type=Path, required=True, help="a scratch folder; datasets there are used again")
    parser.add_argument("--backend", default="onnxruntime", help="the default needs no optional package")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=jobs, help="the jobs of the part `growth`")
    parser.add_argument("--sets", nargs="+", default=["2:2000", "300:2000", "300:200000"], metavar="CLASSES:CROPS")
    arguments = parser.parse_args()
    arguments.work = arguments.work.absolute() / "edge-rgbd-scale"
    for name in arguments.parts:
        parts[name](arguments)


if __name__ == "__main__":
    show_messages()
    main()
