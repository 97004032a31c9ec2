"""The commands `evaluate` and `cka`, which analyse a trained network and need PyTorch."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from edge_rgbd.cli import options as shared

commands = Typer()


@commands.command()
@shared.expand_option_groups
def evaluate(
    *,
    run: shared.RunDirectory,
    out: Annotated[
        Path, Option(help="Write the report to this folder. Repeating an interrupted command resumes the evaluation.")
    ],
    model: Annotated[
        Path | None,
        Option(
            help="Test the attacks on this model, a model.onnx that `export` made from RUN. By default, only the "
            "PyTorch network is tested."
        ),
    ] = None,
    backend: shared.Backend = "auto",
    threat: Annotated[
        list[str] | None,
        Option(
            help="Measure the robustness curve of only this kind of attack. Repeat the option for several. `color`, "
            "`normals` (the surface normals computed from depth) and `both` limit the change of each pixel in those "
            "inputs. `color-l2`, `normals-l2` and `both-l2` limit its L2 norm. `patch` changes a square freely, "
            "`paper-patch` by 20 grey levels out of 255, and `blanking-patch` also erases its depth. `sticker` "
            "changes both the colour and the depth of a square. `color-targeted` and `both-targeted` aim at one wrong "
            "label. `sub-level` changes colour by under one grey level. By default, all are measured."
        ),
    ] = None,
    crops: Annotated[int, Option(min=1, help="The number of test crops to attack at each attack strength.")] = 48,
    steps: Annotated[
        int,
        Option(
            min=1, help="The number of optimisation steps per attack. More steps give stronger attacks and take longer."
        ),
    ] = 20,
    seed: Annotated[int, Option(min=0, max=2**32, help="The seed for the attacks' random choices.")] = 0,
    unknown: Annotated[
        Path | None,
        Option(
            metavar="DATA",
            help="Also test whether the objects in this dataset are rejected. Classes that the run knows are left "
            "out. The default is the objects from `record --unknown` and `train --hold-out`, if there are any.",
        ),
    ] = None,
    max_wrong_accepted: Annotated[
        float | None,
        Option(
            min=0,
            max=1,
            help="Exit with 1 if attacks on colour get a wrong label accepted on more than this fraction of the test "
            "crops, or if the attacks fail their sanity checks. By default, there is no limit.",
        ),
    ] = None,
    data: shared.MovedData = None,
    run_options: shared.RunOptions,
    overwrite: Annotated[
        bool,
        Option(
            "--overwrite",
            help="Replace a report in the --out folder that was made from another model, dataset or edge-rgbd version.",
        ),
    ] = False,
    json: shared.Json = False,
) -> None:
    """Measure robustness against adversarial attacks.

    This command reads RUN, test crops from its dataset and, with --model, the exported ONNX file. A crop is one
    object's part of a colour image and of its depth image. It attacks the crops at several strengths, and reports how
    often a wrong label is accepted instead of rejected.

    It writes evaluation.html, evaluation.json and a printable adversarial patch, patch.png, to --out. The report and
    the saved progress in OUT/work contain images from the dataset.
    """
    from edge_rgbd.cli import show
    from edge_rgbd.evaluation.evaluate import PAGE_FILE, evaluate

    result = evaluate(
        run,
        out,
        model=model,
        backend=backend,
        threats=threat or (),
        crops=crops,
        steps=steps,
        seed=seed,
        unknown=unknown,
        data=data,
        overwrite=overwrite,
        **run_options.read_arguments(),
    )
    show.print_evaluation(result, out / PAGE_FILE, show.Output(json, result))
    if max_wrong_accepted is not None:
        result.check_release(max_wrong_accepted)


@commands.command()
@shared.expand_option_groups
def cka(
    *,
    run: shared.RunDirectory,
    out: Annotated[Path, Option(help="Write cka.png and cka.json to this folder.")],
    crops: Annotated[
        int, Option(min=4, help="Compare the layers on at most this many crops. The limit is 2048.")
    ] = 256,
    data: shared.MovedData = None,
    run_options: shared.RunOptions,
    overwrite: shared.Overwrite = False,
    json: shared.Json = False,
) -> None:
    """Measure how similar the layers of a trained network are.

    This command reads RUN and test crops from its dataset. A crop is one object's part of a colour image and of its
    depth image. It compares every pair of layers within the colour stream and within the depth stream by centred kernel
    alignment (CKA), which ranges from 0 for unrelated features to 1 for equivalent ones.

    It writes heat maps (cka.png) and their values (cka.json) to --out.
    """
    from edge_rgbd.cli import show
    from edge_rgbd.evaluation.cka import PLOT_FILE, cka

    result = cka(run, out, crops=crops, data=data, overwrite=overwrite, **run_options.read_arguments())
    output = show.Output(json, result)
    output.print_table(
        ["Stream", "Kernel", "Mean similarity"], [[m.stream, m.kernel, f"{m.mean:.2f}"] for m in result.maps]
    )
    output.print(f"Heat maps: {out / PLOT_FILE}")
