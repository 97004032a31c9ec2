"""Train a network on a dataset, calibrate its rejection thresholds, and save both as a run directory."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from edge_rgbd.data.dataset import Dataset, read_dataset
from edge_rgbd.data.outliers import WithOutliers
from edge_rgbd.data.prepared import Crops, prepare_crops
from edge_rgbd.data.samples import SPLITS, Split
from edge_rgbd.errors import InputError
from edge_rgbd.files import compute_sha256, lock_directory, to_json
from edge_rgbd.model_format.contract import CalibrationPolicy, Detector
from edge_rgbd.models.architecture import Fusion
from edge_rgbd.models.rcfusion import RCFusion
from edge_rgbd.rejection.fitting import check_share
from edge_rgbd.rejection.rule import fit_class_ranges
from edge_rgbd.runs.checkpoint import FILE_NAME as CHECKPOINT_FILE
from edge_rgbd.runs.checkpoint import Checkpoint, to_safetensors
from edge_rgbd.runs.data_record import CalibrationRecord, DataRecord
from edge_rgbd.runs.margin import require_boxes
from edge_rgbd.runs.plan import Adversary, Plan
from edge_rgbd.runs.run import FORMAT, RECORD_FILE, Run, RunRecord, open_run
from edge_rgbd.runs.stored_crops import select_training_rows
from edge_rgbd.torch_support.devices import choose_device
from edge_rgbd.torch_support.processes import ProcessGroup
from edge_rgbd.training.calibrate import build_network, calibrate_and_save, choose_detector
from edge_rgbd.training.data_checks import check_depth, check_splits
from edge_rgbd.training.initial_weights import make_initial_network
from edge_rgbd.training.loop import fit
from edge_rgbd.training.planning import choose_preset, make_plan
from edge_rgbd.training.presets import Preset
from edge_rgbd.training.summary import Summary
from edge_rgbd.vision.camera import Camera
from edge_rgbd.vision.inputs import Inputs

logger = logging.getLogger(__name__)


def train(
    data: str | Path,
    out: str | Path,
    *,
    preset: str | Preset = "accurate",
    epochs: int | None = None,
    trunk_epochs: int | None = None,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    weights: str = "imagenet",
    init: str | Path | None = None,
    seed: int = 0,
    flip: bool = True,
    backbone: str | None = None,
    inputs: Inputs | None = None,
    fusion: Fusion | None = None,
    manifold: bool = False,
    adversary: Adversary | None = None,
    hold_out: Sequence[str] = (),
    fit_mode: Literal["stretch", "pad"] = "stretch",
    margin: float = 0.0,
    patch_side: float | None = None,
    false_reject: float | None = None,
    detector: Detector | None = None,
    camera: Camera | None = None,
    depth_unit_mm: float | None = None,
    trial: int | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> Summary:
    """Train and calibrate a network, and save it as a run. Repeating an interrupted call resumes the training.

    The run holds images: it stores some of the dataset's crops, so that `export` does not need the dataset.

    Args:
        data: A dataset directory or a manifest file.
        out: The run directory to write.
        preset: The architecture and hyperparameters to start from: `accurate`, `edge`, `resnet`, `paper` or a
            `Preset`.
        epochs: Epochs of training the fused network. The default is the preset's, which is raised for a small
            dataset, except with `paper`.
        trunk_epochs: Epochs of first fine-tuning each backbone alone. If there are any, the backbones are frozen
            afterwards. The default is the preset's.
        learning_rate: The learning rate for the fused network. The default is the preset's.
        batch_size: Crops per step for the fused network, at least 4. Under `torchrun`, this counts all processes
            together. The default is the preset's.
        weights: The backbones' initial weights: `imagenet` to download them, `none` for random ones, the path of a
            safetensors file, or a directory with one `BACKBONE.safetensors` for each backbone. If a file fits only
            one of two backbones, the other's weights are downloaded.
        init: An earlier run with the same layers, whose weights training starts from in place of `weights`. Its classes
            may differ.
        seed: The seed for initialisation, shuffling and augmentation.
        flip: Whether augmentation mirrors crops. Turn it off if left and right are different classes.
        backbone: `resnet18`, `alexnet`, `dinov2`, `mobilenetv4` or the name of a model in timm. The default is the
            preset's. In `accurate` and `edge`, it replaces only the colour backbone.
        inputs: Which images the network uses: `both`, `color` or `normals`. The default is the preset's.
        fusion: `gru` for RCFusion, or `none` to classify the backbones' last features. The default is the preset's.
        manifold: Whether to add a kernelised manifold mapping after each block of the backbones.
        adversary: The settings for adversarial training. The built-in presets have none.
        hold_out: Classes to leave out of training and calibration, for `evaluate` to use as unknown objects.
        fit_mode: How a crop becomes square: `stretch` resizes it, and `pad` keeps its aspect ratio.
        margin: The context to add on each side of a box, as a share of the box's size, from 0 to 1. Above 0, every crop
            needs a box.
        patch_side: The largest sticker that the patch guard covers, as a share of the crop's width and height, up to
            0.5. With 0 there is no patch guard. The default is 0.25 for `accurate` and `edge`, and 0 otherwise.
        false_reject: The largest share of clean calibration crops to reject, at least 0 and below 1. The default is
            0.1. On a small dataset, `accurate` and `edge` then loosen the thresholds so that they hold in other rooms.
            They limit the familiarity threshold there whatever this is, so that clutter is rejected.
        detector: `centroid` rejects by the distance from the features to the class centroid. `guarded` adds the depth
            guard, which also rejects a class that depth alone does not support. The default is `guarded`, unless the
            network ignores depth.
        camera: The intrinsics of the camera that recorded the data. The default is the dataset's own.
        depth_unit_mm: The size of one stored depth step, in millimetres. By default, integer depth is read as
            millimetres and float depth as metres.
        trial: Which official train/test split of the Washington RGB-D Object Dataset to use, from 1 to 10. The default
            is the first that the data can fill.
        device: Where PyTorch runs: `auto`, `cpu`, `cuda` or `cuda:N`.
        overwrite: Replace a finished run in `out`, or unfinished training with other data or settings.

    Returns:
        The thresholds, with the accuracy and rejection rates on the test crops, or on the calibration crops if there
            are no test crops.

    Raises:
        InputError: If the data or an option cannot be used, if training diverges, if another process has locked `out`,
            or if `out` holds other work and `overwrite` is false.
        UnavailableError: If the device is not available, or the pretrained weights cannot be downloaded.
    """
    out = Path(out)
    _refuse_to_replace(out, overwrite=overwrite)
    if not 0 <= margin <= 1:
        raise InputError(f"--margin {margin}: expected a share of the box's size, from 0 to 1")
    check_share("--false-reject", false_reject or 0)
    preset = choose_preset(preset, adversary, backbone=backbone, inputs=inputs, fusion=fusion, manifold=manifold)
    detector = choose_detector(detector, preset.architecture)
    if init is not None and weights != "imagenet":
        raise InputError("give --init or --weights, but not both: each one sets the initial weights")
    initial_weights = weights if init is None else open_run(init)
    torch_device = choose_device(device)
    processes = ProcessGroup.join(torch_device)

    dataset = read_dataset(data, camera=camera, depth_unit_mm=depth_unit_mm, trial=trial, every_class=True)
    dataset = dataset.hold_out_classes(hold_out)
    check_splits(dataset)
    plan = make_plan(
        preset,
        dataset,
        start=initial_weights,
        seed=seed,
        flip=flip,
        fit_mode=fit_mode,
        margin=margin,
        patch_side=patch_side,
        epochs=epochs,
        trunk_epochs=trunk_epochs,
        learning_rate=learning_rate,
        batch_size=batch_size,
    )
    policy = plan.make_policy(detector, len(dataset.classes))
    if false_reject is not None:
        policy = policy.replace_target(false_reject)
    checkpoint = _open_checkpoint(out, dataset, plan, processes)
    rcfusion = make_initial_network(plan, dataset, initial_weights)

    with ExitStack() as exit_stack:
        processes.run_on_rank_zero(lambda: _lock_run_directory(out, checkpoint, exit_stack, overwrite=overwrite))
        # All splits are loaded now, so that a bad held-out file is reported before training. Only rank 0 needs those.
        crops = {
            split: prepare_crops(dataset, dataset.split(split, with_unknown=True), dataset.classes, plan.preprocessing)
            for split in (SPLITS if processes.is_rank_zero else SPLITS[:1])
        }
        processes.run_on_rank_zero(lambda: check_depth(dataset, crops))
        if processes.is_rank_zero and checkpoint.is_of_another_plan():
            checkpoint.discard()
        process_note = f", in {processes.size} processes" if processes.is_distributed else ""
        logger.info(f"Training the {plan.preset} network on {torch_device}{process_note}.")
        outlier_share = plan.schedule.outlier_share
        fit(
            rcfusion,
            WithOutliers(crops["train"], outlier_share, plan.preprocessing, seed) if outlier_share else crops["train"],
            plan.schedule,
            seed=seed,
            flip=flip,
            device=torch_device,
            checkpoint=checkpoint,
            processes=processes,
        )
        return processes.run_on_rank_zero(lambda: _save_run(out, rcfusion, plan, policy, dataset, crops, hold_out))


def _open_checkpoint(out: Path, dataset: Dataset, plan: Plan, processes: ProcessGroup) -> Checkpoint:
    """Return the checkpoint for this plan and data, after checking that all processes have the same of both."""
    key = compute_sha256(to_json([plan, dataset.fingerprint, dataset.camera_key]))
    checkpoint = Checkpoint(out, key, processes)
    processes.check_agreement(key)
    # Unfinished training is resumed even if some crops have no box. The finished run then records the margin that its
    # crops really had.
    if not processes.run_on_rank_zero(checkpoint.can_resume):
        require_boxes(dataset.samples + dataset.unknown, plan.preprocessing.margin, "leave out --margin")
    return checkpoint


def _lock_run_directory(out: Path, checkpoint: Checkpoint, exit_stack: ExitStack, *, overwrite: bool) -> None:
    """Lock `out` until `exit_stack` closes, and refuse to replace other work there unless `overwrite` is set."""
    exit_stack.enter_context(lock_directory(out))
    # Another process may have finished a run here while this one read its data.
    _refuse_to_replace(out, overwrite=overwrite)
    if checkpoint.is_of_another_plan() and not overwrite:
        raise InputError(
            f"{out} holds unfinished training with other data or settings; repeat that command to resume it, or pass "
            "--overwrite"
        )


def _save_run(
    out: Path,
    rcfusion: RCFusion,
    plan: Plan,
    policy: CalibrationPolicy,
    dataset: Dataset,
    crops: dict[Split, Crops],
    hold_out: Sequence[str],
) -> Summary:
    """Calibrate the network, save the run, and measure it on held-out crops."""
    training = crops["train"]
    network = build_network(rcfusion, plan, dataset.classes, training)
    # Only the presets for other rooms check sizes. The others keep to the paper's detector and the depth guard.
    measurements = training.measurements if plan.architecture.general else {}
    weights = to_safetensors(network.state_dict())
    record = RunRecord(
        format=FORMAT,
        classes=dataset.classes,
        policy=policy,
        thresholds=network.thresholds,
        weights_sha256=compute_sha256(weights),
        plan=plan,
        data=DataRecord.from_dataset(dataset, out, hold_out),
        calibration=CalibrationRecord.from_dataset(dataset),
        class_ranges=fit_class_ranges(measurements, training.labels, len(dataset.classes)),
    )
    run = Run(out, record, network).resolve_margin(dataset)
    rows = select_training_rows(dataset.split("train"), len(dataset.classes))
    sets = {name: training[x] for name, x in (rows | {"ranges": rows["training"]}).items()}
    summary = calibrate_and_save(run, dataset, crops, sets, {"weights": weights})
    (out / CHECKPOINT_FILE).unlink(missing_ok=True)
    return summary


def _refuse_to_replace(out: Path, *, overwrite: bool) -> None:
    if (out / RECORD_FILE).exists() and not overwrite:
        raise InputError(f"{out} already holds a run; choose another --out, or pass --overwrite")
