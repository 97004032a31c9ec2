"""Fit the thresholds at which a trained network rejects its predictions."""

import logging
from pathlib import Path

import torch
from msgspec.structs import replace

from edge_rgbd.data.dataset import Dataset
from edge_rgbd.data.outliers import add_outlier_scores
from edge_rgbd.data.prepared import Crops
from edge_rgbd.data.samples import Split
from edge_rgbd.errors import InputError
from edge_rgbd.files import compute_sha256, lock_directory
from edge_rgbd.model_format.contract import CalibrationPolicy, Detector, Thresholds
from edge_rgbd.models.architecture import Architecture
from edge_rgbd.models.classifier import Classifier
from edge_rgbd.models.network import Network
from edge_rgbd.rejection.familiarity import fit_centroids, make_nearest_centroid_head
from edge_rgbd.rejection.fitting import fit_thresholds
from edge_rgbd.rejection.patch_guard import PATCH_GUARD
from edge_rgbd.rejection.rule import UNCALIBRATED
from edge_rgbd.runs.data_record import CalibrationRecord, DataRecord
from edge_rgbd.runs.plan import Plan
from edge_rgbd.runs.run import Run, RunRecord, TensorFile, check_is_run, open_run, select_held_out_split
from edge_rgbd.runs.stored_crops import check_default_data, load_renewed_sets, serialise_crops
from edge_rgbd.torch_support.devices import choose_device
from edge_rgbd.training.summary import Summary, summarise_run
from edge_rgbd.vision.camera import Camera

logger = logging.getLogger(__name__)


def calibrate(
    folder: str | Path,
    *,
    false_reject: float | None = None,
    wrong_accepted: float | None = None,
    detector: Detector | None = None,
    data: str | Path | None = None,
    camera: Camera | None = None,
    depth_unit_mm: float | None = None,
    device: str = "auto",
) -> Summary:
    """Fit a run's rejection thresholds again, and save them in the run. The weights and centroids do not change.

    The run stores the calibration crops, with their camera and their depth unit, and later commands use them. A setting
    that is not given keeps the run's value. On a small dataset, a target replaces the preset's loosened thresholds, but
    not its limit on familiarity, which rejects clutter. Data from another site replaces both.

    Args:
        folder: A run, which is a directory that `train` wrote.
        false_reject: The largest share of clean calibration crops to reject, at least 0 and below 1.
        wrong_accepted: The largest share of calibration crops that may be misclassified and still accepted. The
            smallest `false_reject` that achieves it is used, so give only one of the two.
        detector: `centroid` rejects by the distance from the features to the class centroid. `guarded` adds the depth
            guard, which also rejects a class that depth alone does not support.
        data: The dataset directory or manifest to calibrate on. The default is the one that was last calibrated on.
        camera: The intrinsics of the camera that recorded the data.
        depth_unit_mm: The size of one stored depth step, in millimetres.
        device: Where PyTorch runs: `auto`, `cpu`, `cuda` or `cuda:N`.

    Returns:
        The new thresholds, with the accuracy and rejection rates on the test crops, or on the calibration crops if
            there are no test crops.

    Raises:
        InputError: If the run, the data or an option cannot be used, if no thresholds achieve `wrong_accepted`, or if
            another process has locked the directory.
        UnavailableError: If the device is not available.
    """
    if false_reject is not None and wrong_accepted is not None:
        raise InputError("give --false-reject or --wrong-accepted, but not both: each one determines the other")
    run_directory, torch_device = Path(folder), choose_device(device)
    check_is_run(run_directory)
    # Read the run only after locking it, so that no other process can replace its weights before the record is saved.
    with lock_directory(run_directory):
        run = open_run(run_directory, device=torch_device)
        detector = choose_detector(detector or run.record.policy.detector, run.record.plan.architecture)
        dataset = run.read_dataset(data, camera=camera, depth_unit_mm=depth_unit_mm, recalibrating=True)
        run = run.resolve_margin(dataset)
        if data is None:
            check_default_data(run, dataset)
        policy = _inherit_policy(run.record, detector, is_training_data=bool(run.select_training_samples(dataset)))
        if false_reject is not None or wrong_accepted is not None:
            policy = policy.replace_target(false_reject or 0.0, wrong_accepted)
        data_record = DataRecord.from_dataset(dataset, run_directory, run.record.data.held_out_classes)
        record = replace(run.record, policy=policy, calibration=CalibrationRecord.from_dataset(dataset, data_record))
        splits: list[Split] = ["calibration", "test"] if dataset.split("test") else ["calibration"]
        crops = {split: run.load_crops(dataset, split, with_unknown=True) for split in splits}
        return calibrate_and_save(
            Run(run_directory, record, run.network), dataset, crops, load_renewed_sets(run, dataset), {}
        )


def calibrate_and_save(
    run: Run, dataset: Dataset, crops: dict[Split, Crops], sets: dict[str, Crops] | None, files: dict[TensorFile, bytes]
) -> Summary:
    """Fit a run's thresholds to its policy, save the run with `files`, and measure it on held-out crops.

    `crops` has the dataset's calibration crops and any test crops. The run stores them with `sets`, which
    `serialise_crops` describes, unless that is None.
    """
    record, infer, split = run.record, run.network.copy_for_inference().run, select_held_out_split(dataset)
    scores = crops["calibration"].compute_scores(infer, record.class_ranges)
    scores = add_outlier_scores(scores, infer, record.plan.preprocessing, record.policy)
    run.network.thresholds, policy = fit_thresholds(scores, record.policy)
    if sets:
        files = files | {"crops": serialise_crops(run, sets, crops["calibration"], crops[split])}
        logger.info(f"The run holds images from the dataset for `export`: {len(files['crops']) / 1e6:.1f} MB of crops.")
    crops_sha256 = compute_sha256(files["crops"]) if sets else None
    record = replace(record, policy=policy, thresholds=run.network.thresholds, crops_sha256=crops_sha256)
    run = Run(run.directory, record, run.network)
    run.save(files)
    return summarise_run(run, dataset, split, crops[split], crops["calibration"])


def _inherit_policy(record: RunRecord, detector: Detector, *, is_training_data: bool) -> CalibrationPolicy:
    """Return the run's policy with this detector, and with the bounds that apply to the calibration data.

    The bounds compensate for calibrating where the network was trained, so data from another site needs none. On the
    training data, the preset's `loosest` bounds always apply, even if an earlier calibration dropped them.
    """
    preset_bounds = record.plan.make_policy(detector, len(record.classes)).replace_target(0).bounds
    bounds = preset_bounds | record.policy.bounds if is_training_data else {}
    return replace(record.policy, detector=detector, bounds=bounds)


def build_network(classifier: Classifier, plan: Plan, classes: list[str], crops: Crops) -> Network:
    """Return a `Network` that has the centroids of these training crops, and no thresholds yet.

    With `plan.few_examples`, the trained last layer is replaced by one that takes the class of the nearest centroid.
    """
    thresholds = Thresholds(UNCALIBRATED | ({PATCH_GUARD.name: None} if plan.architecture.views else {}))
    network = Network(classifier, classes, torch.zeros(len(classes), classifier.feature_count), thresholds)
    features = crops.compute_outputs(network.copy_for_inference().run, ["features"])["features"]
    network.replace_heads({"centroids": fit_centroids(features, crops.labels, len(classes))})
    if plan.few_examples:
        network.replace_heads(make_nearest_centroid_head(network.scale_centroids(network.centroids).cpu().numpy()))
    return network


def choose_detector(requested: Detector | None, architecture: Architecture) -> Detector:
    """Return the requested detector. The default is `guarded`, or `centroid` for a network that ignores depth.

    Raises:
        InputError: If `guarded` is requested for a network that ignores depth.
    """
    if architecture.inputs != "color":
        return requested or "guarded"
    if requested == "guarded":
        raise InputError("a network that ignores depth can have no depth guard; use --detector centroid")
    return "centroid"
