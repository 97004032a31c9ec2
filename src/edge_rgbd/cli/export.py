"""The command `export`, which converts a trained network to an ONNX file and needs PyTorch."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option, Typer

from edge_rgbd.cli import options as shared

commands = Typer()


@commands.command()
@shared.expand_option_groups
def export(
    *,
    run: shared.RunDirectory,
    out: Annotated[
        Path, Option(help="Write the model and its reports to this folder, which you then copy to the robot.")
    ],
    target: Annotated[
        Literal["tensorrt", "cpu"] | None,
        Option(
            help="The hardware to optimise the model for. `tensorrt` is for NVIDIA GPUs, and such a model also runs "
            "on a CPU. The default is `tensorrt`."
        ),
    ] = None,
    precision: Annotated[
        Literal["fp32", "fp16", "int8"] | None,
        Option(
            help="The number format in which the model computes. The default is fp16 for `--target tensorrt` and int8 "
            "for `--target cpu`."
        ),
    ] = None,
    backend: Annotated[
        str | None,
        Option(
            help="The library that executes the model in the parity check: `tensorrt`, `cuda`, `openvino` or "
            "`onnxruntime`. The default is `auto`, which takes the first of these that suits the target and works "
            "here."
        ),
    ] = None,
    config: Annotated[
        Path | None,
        Option(
            help="Read the export settings from this TOML file, such as export/tensorrt-fp16.toml in the repository. "
            "--target, --precision and --backend override it. By default, no file is read."
        ),
    ] = None,
    data: Annotated[
        Path | None,
        Option(help="Check parity on this dataset. The default is the held-out crops that the run stores."),
    ] = None,
    run_options: shared.RunOptions,
    overwrite: shared.Overwrite = False,
    json: shared.Json = False,
) -> None:
    """Convert a trained network to one checked ONNX file.

    This command reads RUN and the crops that it stores. A crop is one object's part of a colour image and of its depth
    image. It builds the model, which is an ONNX graph of the network and its reject rule. It then checks parity: the
    model must agree with the PyTorch network on clean and on attacked crops.

    It writes report.html and report.json to --out. If the check passes, it also writes model.onnx, and parity.npz with
    dataset images for repeating the check on the robot. If the check fails, it exits with 1.
    """
    from msgspec.structs import replace

    from edge_rgbd.cli import show
    from edge_rgbd.export.pipeline import export
    from edge_rgbd.export.recipe import Recipe

    given = {"target": target, "precision": precision, "backend": backend}
    recipe = replace(Recipe.from_file(config) if config else Recipe(), **{k: v for k, v in given.items() if v})
    report = export(run, out, recipe, data=data, overwrite=overwrite, **run_options.read_arguments())
    show.print_export(report, out, show.Output(json, report))
