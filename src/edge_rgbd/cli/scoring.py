"""The commands that measure a model on labelled frames, and check it against requirements. They need no PyTorch."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from edge_rgbd.cli import options as shared

commands = Typer()


@commands.command()
@shared.expand_option_groups
def score(
    *,
    model: shared.Model,
    data: Annotated[
        Path,
        Argument(
            metavar="DATA",
            help="Whole frames with boxes: a CSV manifest, COCO, YOLO or BOP annotations, or the folder that holds "
            "them. Every visible object of the model's classes needs a box.",
        ),
    ],
    out: Annotated[
        Path | None,
        Option(
            help="Write score.json to this folder, and score.html, which shows the mistakes as pictures. By default, "
            "nothing is written."
        ),
    ] = None,
    min_recall: Annotated[
        float | None, Option(min=0, max=1, help="Exit with 1 if recall, as a share from 0 to 1, is below this.")
    ] = None,
    min_precision: Annotated[
        float | None, Option(min=0, max=1, help="Exit with 1 if precision, as a share from 0 to 1, is below this.")
    ] = None,
    split: Annotated[
        Literal["train", "calibration", "test", "all"] | None,
        Option(help="Which frames to score. By default, the test frames if the manifest names any, and otherwise all."),
    ] = None,
    backend: shared.Backend = "auto",
    search_options: shared.SearchOptions,
    camera: Annotated[
        Path | None, shared.declare_camera("The default is a camera.yaml beside the data, or else a Kinect v1.")
    ] = None,
    depth_unit_mm: shared.DepthUnit = None,
    overwrite: shared.Overwrite = False,
    json: shared.Json = False,
) -> None:
    """Measure a model's recall and precision on labelled frames.

    This command reads MODEL and the frames of DATA. It finds and classifies the objects exactly as `run` does, and
    says why each lost object was lost.

    Recall is the share of the labelled objects that get an accepted detection with the right label. Precision is the
    share of the accepted detections that lie on a labelled object of their class.
    """
    from edge_rgbd.cli import show
    from edge_rgbd.robot.scoring.score import PAGE_FILE, score

    result = score(
        model,
        data,
        out,
        split=split,
        search=search_options.build_search(),
        backend=backend,
        overwrite=overwrite,
        **shared.read_camera_arguments(camera, depth_unit_mm),
    )
    output = show.Output(json, result)
    show.print_score(result, output)
    if out:
        output.print(f"Report: {out / PAGE_FILE}")
    result.check_requirements(min_recall, min_precision)


@commands.command()
def check(
    model: shared.Model,
    requirements: Annotated[
        Path,
        Argument(metavar="REQUIREMENTS", help="A TOML file such as docs/requirements.toml in the repository."),
    ],
    results: Annotated[
        list[Path],
        Argument(
            metavar="RESULTS...",
            help="The folders or JSON files that `score`, `evaluate`, `parity` and `bench` wrote for this model.",
        ),
    ],
    out: Annotated[Path, Option(help="Write check.html and check.json to this folder.")],
    overwrite: shared.Overwrite = False,
    json: shared.Json = False,
) -> None:
    """Check a model against your requirements, and write a report to sign.

    This command measures nothing itself. It compares REQUIREMENTS with the RESULTS of other commands, and refuses any
    result that belongs to another model file.

    It exits with 1 if a requirement is missed, or if there is too little data to show that it is met.
    """
    from edge_rgbd.cli import show
    from edge_rgbd.robot.checking.check import PAGE_FILE, check

    report = check(model, requirements, results, out, overwrite=overwrite)
    output = show.Output(json, report)
    show.print_check(report, output)
    output.print(f"Report: {out / PAGE_FILE}")
    report.raise_unless_passed()
