"""The `edge-rgbd` command line.

Each command parses its options, calls one library function and prints the result. Commands import the library inside
their bodies, so that `--help` starts quickly and works without PyTorch.
"""

import os
import sys

import typer

from edge_rgbd.cli import camera, deployment, evaluation, export, scoring, teaching, training
from edge_rgbd.cli.source_options import rewrite_ros_arguments
from edge_rgbd.errors import GateError, InputError, UnavailableError, explaining_missing_extras

_HELP = """Train an RGB-D object recogniser that rejects doubtful inputs, and deploy it as one ONNX file.

The usual order is `collect` or `record`, `train`, `export`, `score`, `evaluate` and `check`, and then `run` on the
robot. Try `edge-rgbd demo` first: it needs no camera and no data.

A crop is one object's part of a colour image and of its depth image. A run is the folder that holds a trained and
calibrated PyTorch network. A model is the ONNX file exported from a run, and a backend is the library that executes it.

Commands exit with 0 on success, with 1 if a check fails, and with 2 for bad input or a missing package or device.
"""

app = typer.Typer(
    help=_HELP,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for group in (training, export, evaluation, deployment, camera, scoring, teaching):
    app.add_typer(group.commands)


@app.callback()
def _before_any_command() -> None:
    from edge_rgbd.console import show_messages

    show_messages()


def main(arguments: list[str] | None = None) -> None:
    """Run one command. An expected failure is printed as one line and ends the process with exit code 1 or 2.

    Args:
        arguments: The command line without the program name. By default, it is taken from `sys.argv`.
    """
    # OpenCV would otherwise print several lines of its own beside each of our one-line errors.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    try:
        with explaining_missing_extras():
            app(rewrite_ros_arguments(sys.argv[1:] if arguments is None else arguments), prog_name="edge-rgbd")
    except (GateError, InputError, UnavailableError, OSError) as error:
        names_a_file = isinstance(error, OSError) and error.filename
        print("error:", f"{error.filename}: {error.strerror}" if names_a_file else error, file=sys.stderr)  # type: ignore[union-attr]
        sys.exit(1 if isinstance(error, GateError) else 2)
