"""The command that adds classes to a model. It needs no PyTorch."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from edge_rgbd.cli import options as shared

commands = Typer()


@commands.command()
def teach(
    model: shared.Model,
    data: Annotated[
        Path,
        Argument(
            metavar="DATA",
            help="A dataset with crops of new classes, or with more views of known ones, in any layout that `train` "
            "reads. It need not hold the model's other classes.",
        ),
    ],
    out: Annotated[Path, Option(help="Write the new model.onnx, its parity.npz and the report teach.json here.")],
    camera: Annotated[
        Path | None, shared.declare_camera("The default is a camera file beside the data, or else the model's camera.")
    ] = None,
    depth_unit_mm: shared.DepthUnit = None,
    overwrite: shared.Overwrite = False,
    json: shared.Json = False,
) -> None:
    """Add classes, or more views of known classes, to a model without training it again.

    This command reads MODEL and the crops of DATA. It fits the model's last layers, its size limits and its thresholds
    again, which takes seconds, and writes the result as a new model. MODEL itself is never changed.

    It reports what each taught class is confused with, and what the other classes have lost. If the new model fails the
    parity check, it writes nothing and exits with 1.
    """
    from edge_rgbd.cli import show
    from edge_rgbd.robot.teaching.teach import teach

    report = teach(model, data, out, overwrite=overwrite, **shared.read_camera_arguments(camera, depth_unit_mm))
    show.print_teach(report, show.Output(json, report))
