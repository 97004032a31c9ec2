"""The commands `demo`, `train` and `calibrate`, which need PyTorch."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from edge_rgbd.cli import options as shared
from edge_rgbd.errors import InputError

commands = Typer()

_DETECTOR_HELP = (
    "The rule that rejects crops. `centroid` rejects a crop whose features are far from the mean of its predicted "
    "class. `guarded` adds the depth guard, which also rejects a label that depth alone finds unlikely, and the patch "
    "guard if the network has one."
)
_FALSE_REJECT_HELP = "The fraction of ordinary crops of known classes that may be rejected, from 0 to below 1."


@commands.command()
def demo(
    out: Annotated[
        Path, Option(help="Write the dataset, the trained network and the ONNX file to this folder.")
    ] = Path("demo"),
    overwrite: shared.Overwrite = False,
    json: shared.Json = False,
) -> None:
    """Train, export and check a model on synthetic data.

    This command needs no camera, dataset or download. It renders table-top scenes into OUT/data, trains a network into
    OUT/run, and exports that network as OUT/model.onnx. It then checks parity, which means that the ONNX file gives the
    same answers as the PyTorch network, and writes the comparison to OUT/report.html.
    """
    from edge_rgbd.cli import show
    from edge_rgbd.demo import demo

    summary, report = demo(out, overwrite=overwrite)
    show.print_summary(summary, show.Output(json))
    show.print_export(report, out, show.Output(json, report))


@commands.command()
def train(
    data: Annotated[
        Path,
        Argument(
            metavar="DATA",
            help="The dataset: a folder that `collect` or `record` wrote, a folder per class of NAME.png and "
            "NAME_depth.png files, a CSV manifest, COCO, YOLO or BOP annotations, or the Washington RGB-D or OCID "
            "dataset.",
        ),
    ],
    out: Annotated[
        Path, Option(help="Write the run to this directory. Repeating an interrupted command resumes the training.")
    ],
    preset: Annotated[
        str,
        Option(
            help="The network and its training schedule. `accurate` reads colour with DINOv2, and recognises the most "
            "in a room that it was not trained in. `edge` uses MobileNetV4, and is several times as fast. `resnet` "
            "uses ResNet-18 for both inputs, and suits only the room that it was trained in. `paper` is the full-size "
            "network of the RCFusion paper, with 224-pixel inputs."
        ),
    ] = "accurate",
    epochs: Annotated[
        int | None,
        Option(
            min=1,
            help="Train for this many passes over the training crops. The default is 16 (up to 60 on a small "
            "dataset), or 50 for `paper`. With the patch guard, its own layers then train for more epochs, which the "
            "progress lines count too.",
        ),
    ] = None,
    trunk_epochs: Annotated[
        int | None,
        Option(
            min=0,
            help="First train each trunk alone for this many extra epochs, and then freeze the trunks. With 0, the "
            "whole network trains together. The default is 0, or 5 for `paper`.",
        ),
    ] = None,
    learning_rate: Annotated[
        float | None, Option(help="The optimiser's learning rate. The default is 0.002, or 0.0001 for `paper`.")
    ] = None,
    batch_size: Annotated[
        int | None,
        Option(
            help="The number of crops in each training step, at least 4. Under torchrun, this is the total over all "
            "processes. The default is 32, or 64 for `paper`."
        ),
    ] = None,
    weights: Annotated[
        str,
        Option(
            help="The initial weights of the trunks, which are the two networks that read colour and depth. "
            "`imagenet` downloads pretrained weights, `none` starts from random ones, and any other value is the path "
            "of a safetensors file for a backbone. The other backbone of `accurate` or `edge` is then downloaded. To "
            "download nothing, give a folder with resnet18.safetensors, and dinov2.safetensors or "
            "mobilenetv4.safetensors."
        ),
    ] = "imagenet",
    init: Annotated[
        Path | None,
        Option(
            metavar="RUN",
            help="Start from the weights of this earlier run, in place of --weights. It must have the same preset and "
            "network options, and may have other classes. By default, no run is read.",
        ),
    ] = None,
    seed: Annotated[
        int,
        Option(
            min=0,
            max=2**32,
            help="The random seed for the initial weights, the order of the crops and the augmentation.",
        ),
    ] = 0,
    flip: Annotated[
        bool,
        Option(
            help="Mirror training crops at random. Use --no-flip if a mirror image belongs to another class, as with "
            "left and right hands."
        ),
    ] = True,
    backbone: Annotated[
        str | None,
        Option(
            help="The architecture of each trunk: `resnet18`, `alexnet`, `dinov2`, `mobilenetv4`, or the name of a "
            "model in the timm library. With the presets `accurate` and `edge`, this sets only the colour trunk. The "
            "default is the preset's."
        ),
    ] = None,
    inputs: Annotated[
        Literal["both", "color", "normals"],
        Option(
            help="The images that the network reads: colour, surface normals, or both. With `color` there is no depth "
            "guard (see --detector)."
        ),
    ] = "both",
    fusion: Annotated[
        Literal["gru", "none"],
        Option(
            help="How features are combined. `gru` fuses several layers, as RCFusion does. `none` classifies the "
            "final features of the plain backbone."
        ),
    ] = "gru",
    manifold: Annotated[
        bool,
        Option(
            "--manifold",
            help="Add kernelised manifold mapping, an experimental defence against adversarial examples, after each "
            "block of the trunks. It is not recommended.",
        ),
    ] = False,
    adversarial: Annotated[
        list[float] | None,
        Option(
            metavar="BUDGET",
            help="Train adversarially: attack half of each batch, changing each pixel by at most this many grey "
            "levels out of 255. Repeat the option to mix several budgets. By default, training uses no attacks.",
        ),
    ] = None,
    adversarial_inputs: Annotated[
        Literal["both", "color", "normals"] | None,
        Option(help="The images that the attacks of --adversarial may change. The default is `normals`."),
    ] = None,
    hold_out: Annotated[
        list[str] | None,
        Option(
            metavar="CLASS",
            help="Leave this class out of training, so that `evaluate` can test whether it is rejected as an unknown "
            "object. Repeat the option for several classes. By default, all classes are trained.",
        ),
    ] = None,
    fit: Annotated[
        Literal["stretch", "pad"],
        Option(
            help="How a crop is resized to the network's square input. `stretch` changes its aspect ratio, and `pad` "
            "keeps it."
        ),
    ] = "stretch",
    margin: Annotated[
        float,
        Option(
            min=0,
            max=1,
            help="Include this much background around each object's box, as a fraction of the box's size. A value "
            "above 0 needs whole frames with a box for every crop.",
        ),
    ] = 0.0,
    patch_side: Annotated[
        float | None,
        Option(
            help="The patch guard rejects a label that a small sticker on the object could have caused. This is the "
            "largest sticker that it covers, as a fraction of the crop's width and height, up to 0.5. Use 0 for no "
            "patch guard. The default is 0.25 for `accurate` and `edge`, and 0 for the other presets."
        ),
    ] = None,
    false_reject: Annotated[
        float | None,
        Option(
            help=f"{_FALSE_REJECT_HELP} The default is 0.1. Without this option, `accurate` and `edge` also loosen "
            "the thresholds of a small dataset, so that they hold in other rooms. With it, they still limit the "
            "familiarity threshold there, so that clutter is rejected."
        ),
    ] = None,
    detector: Annotated[
        Literal["guarded", "centroid"] | None,
        Option(help=f"{_DETECTOR_HELP} The default is `guarded`, or `centroid` with `--inputs color`."),
    ] = None,
    camera: Annotated[
        Path | None,
        shared.declare_camera(
            "By default, they come from a camera.yaml beside the data. Without one, they are the Washington dataset's "
            "own, or else a Kinect v1's."
        ),
    ] = None,
    depth_unit_mm: shared.DepthUnit = None,
    trial: Annotated[
        int | None,
        Option(
            help="Use this official train/test split of the Washington RGB-D Object Dataset, from 1 to 10. The "
            "default is the first one for which the data has enough objects."
        ),
    ] = None,
    device: shared.Device = "auto",
    overwrite: shared.Overwrite = False,
    json: shared.Json = False,
) -> None:
    """Train a network on a dataset and fit its reject thresholds.

    This command reads the labelled crops in DATA, and divides them into training, calibration and test splits unless
    DATA gives its own. A crop is one object's part of a colour image and of its depth image. The network is RCFusion:
    one trunk reads colour, another reads surface normals computed from depth, and a GRU fuses their features.

    It writes a run to --out, which is a directory with the weights, the thresholds and the crops that `export` needs.
    A run thus holds images from DATA. The command then prints the accuracy and rejection rate of each class. Use
    `export` next.
    """
    if adversarial_inputs and not adversarial:
        raise InputError(
            "--adversarial-inputs has no effect without --adversarial; add a budget, such as --adversarial 4"
        )

    from edge_rgbd.cli import show
    from edge_rgbd.runs.plan import Adversary
    from edge_rgbd.training.train import train

    adversary = Adversary(budgets=tuple(adversarial), inputs=adversarial_inputs or "normals") if adversarial else None
    summary = train(
        data,
        out,
        preset=preset,
        epochs=epochs,
        trunk_epochs=trunk_epochs,
        learning_rate=learning_rate,
        batch_size=batch_size,
        weights=weights,
        init=init,
        seed=seed,
        flip=flip,
        backbone=backbone,
        inputs=inputs,
        fusion=fusion,
        manifold=manifold,
        adversary=adversary,
        hold_out=hold_out or (),
        fit_mode=fit,
        margin=margin,
        patch_side=patch_side,
        false_reject=false_reject,
        detector=detector,
        trial=trial,
        device=device,
        overwrite=overwrite,
        **shared.read_camera_arguments(camera, depth_unit_mm),
    )
    show.print_summary(summary, show.Output(json, summary))


@commands.command()
@shared.expand_option_groups
def calibrate(
    *,
    run: shared.RunDirectory,
    false_reject: Annotated[
        float | None, Option(help=f"{_FALSE_REJECT_HELP} By default, the run keeps its target.")
    ] = None,
    wrong_accepted: Annotated[
        float | None,
        Option(
            help="Reject as few crops as possible while at most this fraction, from 0 to below 1, is accepted with a "
            "wrong label. Give this or --false-reject, not both. By default, the run keeps its target."
        ),
    ] = None,
    detector: Annotated[
        Literal["guarded", "centroid"] | None, Option(help=f"{_DETECTOR_HELP} By default, the run keeps its rule.")
    ] = None,
    data: shared.MovedData = None,
    run_options: shared.RunOptions,
    json: shared.Json = False,
) -> None:
    """Fit the reject thresholds of a trained network again.

    Use this command to change how much is rejected, or to adapt to another site or camera. It reads RUN and the
    calibration crops of a dataset. A crop is one object's part of a colour image and of its depth image.

    It writes the new thresholds and some of the dataset's crops to RUN, whose weights do not change, and prints the
    accuracy and rejection rate of each class. Later commands use this data by default. Run `export` again to put the
    thresholds in the ONNX file.
    """
    from edge_rgbd.cli import show
    from edge_rgbd.training.calibrate import calibrate

    summary = calibrate(
        run,
        false_reject=false_reject,
        wrong_accepted=wrong_accepted,
        detector=detector,
        data=data,
        **run_options.read_arguments(),
    )
    show.print_summary(summary, show.Output(json, summary))
