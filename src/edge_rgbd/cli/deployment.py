"""The commands that check and use an exported model. They need no PyTorch, so they also work on the robot."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from edge_rgbd.cli import options as shared

commands = Typer()


@commands.command()
def build(
    model: shared.Model,
    force: Annotated[
        bool, Option("--force", help="Compile again even if the cache already holds an engine for this model.")
    ] = False,
    json: shared.Json = False,
) -> None:
    """Compile a model into a TensorRT engine and check it.

    An engine is TensorRT's build of an ONNX file for one GPU. This command reads MODEL, compiles it, and checks the
    engine's outputs against the examples in parity.npz beside the model. Without that file, it uses test inputs stored
    in the model. Without a GPU, it only compiles.

    It writes the engine to the cache, ~/.cache/edge-rgbd/engines or $EDGE_RGBD_CACHE/engines, and prints its path.
    Other commands load the engine from there.
    """
    from edge_rgbd.cli import show
    from edge_rgbd.runtime.backends.tensorrt.engines import build

    result = build(model, force=force)
    show.Output(json, result).print(result.engine)


@commands.command()
def parity(
    model: shared.Model,
    backend: shared.Backend = "auto",
    examples: Annotated[
        Path | None,
        Option(
            help="Read the example inputs and PyTorch outputs from this file. The default is parity.npz beside the "
            "model."
        ),
    ] = None,
    out: Annotated[
        Path | None,
        Option(help="Write the JSON report to this file. The default is parity-BACKEND.json beside the model."),
    ] = None,
    json: shared.Json = False,
) -> None:
    """Check on this machine that a model matches its network.

    Parity means that the exported ONNX file gives the same answers as the network that it came from. Run this command
    on the robot, because the answers depend on the hardware and its libraries. It reads MODEL and the example inputs
    and PyTorch outputs that `export` saved, so it needs no PyTorch.

    It prints the comparison and writes it to a JSON report. It exits with 1 if the differences are too large.
    """
    from edge_rgbd.cli import show
    from edge_rgbd.runtime.parity.replay import replay, save_report

    report = replay(model, backend=backend, examples=examples)
    save_report(report, model, out)
    show.print_parity(report, show.Output(json, report))


@commands.command()
def predict(
    model: shared.Model,
    color: Annotated[Path, Argument(metavar="COLOR", help="The colour image, cropped to one object.")],
    depth: Annotated[
        Path,
        Argument(
            metavar="DEPTH",
            help="The depth image, registered to the colour image and cropped to the same pixels. It is a 16-bit PNG, "
            "PGM or TIFF file, or a .npy array.",
        ),
    ],
    backend: Annotated[
        str,
        Option(
            help="The backend, which is the library that executes the model: `tensorrt`, `cuda`, `openvino` or "
            "`onnxruntime`. `auto` takes the first of these that suits the model and works here. The default loads "
            "fastest."
        ),
    ] = "onnxruntime",
    camera: Annotated[
        Path | None, shared.declare_camera("The default is the camera that the model was calibrated for.")
    ] = None,
    depth_unit_mm: shared.DepthUnit = None,
    json: Annotated[
        bool, Option("--json", help="This option has no effect, because the output is always JSON.")
    ] = False,
) -> None:
    """Classify one object from a colour and a depth image.

    This command reads MODEL and one crop. A crop is one object's part of a colour image and of its depth image. To find
    the objects in whole camera frames, use `run` instead.

    It writes no file, and prints one JSON object. In it, `label` is the class, or null if the crop is rejected, and
    `reason` says why it was rejected. `candidate` is the most likely class either way, and `confidence` is its
    probability. `score` is the distance of the crop's features from that class's mean. `certified` means that no change
    to the colour image could get another label accepted, and `patch_certified` that no small sticker could.
    """
    from edge_rgbd.cli import show
    from edge_rgbd.runtime.recognizer import Recognizer
    from edge_rgbd.vision.images import read_pair

    arguments = shared.read_camera_arguments(camera, depth_unit_mm)
    rgb, depth_mm = read_pair(color, depth, unit_mm=arguments["depth_unit_mm"])
    with Recognizer(model, backend) as recognizer:
        show.Output(True, recognizer.classify(rgb, depth_mm, arguments["camera"]))


@commands.command()
def bench(
    model: shared.Model,
    backend: Annotated[
        str,
        Option(
            help="The backend to time: `tensorrt`, `cuda`, `openvino` or `onnxruntime`. `all` times each one that "
            "suits the model and works here, and `auto` only the first of those."
        ),
    ] = "all",
    batch: Annotated[
        list[int] | None,
        Option(
            min=1,
            max=1024,
            help="Time batches of this many crops. Repeat the option for several sizes. The default is 1 and 8.",
        ),
    ] = None,
    seconds: Annotated[float, Option(help="Time each batch size and each stage for this many seconds.")] = 2.0,
    crop: Annotated[
        tuple[Path, Path] | None,
        Option(
            metavar="COLOR DEPTH",
            help="Time the stages, including preprocessing, on this colour image and depth image of one object. The "
            "default is a crop of 100x100 pixels with synthetic depth.",
        ),
    ] = None,
    max_p99_ms: Annotated[
        float | None,
        Option(
            help="Exit with 1 if the 99th percentile of the time to classify one crop, including preprocessing, "
            "exceeds this many milliseconds on the first backend timed. By default, there is no limit."
        ),
    ] = None,
    plot: Annotated[
        Path | None,
        Option(
            help="Write a plot of the latencies to this PNG file. It needs matplotlib, from the `plot` extra. By "
            "default, no plot is written."
        ),
    ] = None,
    out: Annotated[
        Path | None, Option(help="Write the result to this JSON file, for `check`. By default, it is not saved.")
    ] = None,
    json: shared.Json = False,
) -> None:
    """Measure a model's latency, load time and memory use.

    This command reads MODEL and times it on each backend, which is a library that executes the model. Its inputs are
    the crops in parity.npz beside the model, or synthetic ones without that file. A crop is one object's part of a
    colour image and of its depth image.

    It prints the median, 95th and 99th percentile latency of each batch size, and of each stage of classifying one
    crop. It writes a file only with --plot or --out.
    """
    from edge_rgbd.cli import show
    from edge_rgbd.files import to_json, write_atomically
    from edge_rgbd.runtime.bench.measure import bench
    from edge_rgbd.vision.images import read_pair

    if plot:
        from edge_rgbd.runtime.bench.plot import save_plot

    report = bench(
        model,
        backend=backend,
        batches=batch or (1, 8),
        seconds=seconds,
        crop=read_pair(*crop) if crop else None,
    )
    show.print_bench(report, show.Output(json, report))
    if out:
        write_atomically(out, to_json(report))
    if plot:
        save_plot(report, plot)
    if max_p99_ms is not None:
        report.check_budget(max_p99_ms)


@commands.command()
def doctor(
    model: Annotated[
        Path | None,
        Argument(
            metavar="MODEL",
            help="Also print the classes, inputs and precision of this model, a model.onnx that `export` wrote. By "
            "default, no model is read.",
        ),
    ] = None,
    json: shared.Json = False,
) -> None:
    """Report which backends and cameras work on this machine.

    A backend is a library that executes an exported model, such as TensorRT or ONNX Runtime. This command tries each
    backend, and looks for each camera's driver and USB device. For each one that does not work, it prints the cause and
    how to fix it. It writes no file.
    """
    from edge_rgbd.cli import show
    from edge_rgbd.doctor import examine

    report = examine(model)
    show.print_doctor(report, show.Output(json, report))
