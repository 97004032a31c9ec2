"""Write a copy of a model that knows more classes, or more views of its classes."""

import logging
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import msgspec
import numpy as np
import onnx

from edge_rgbd.errors import InputError
from edge_rgbd.files import check_overwrite, compute_sha256, lock_directory, to_json, write_together
from edge_rgbd.model_format import model_file
from edge_rgbd.model_format.contract import (
    Arrays,
    Bounds,
    CalibrationPolicy,
    ClassRanges,
    ModelInfo,
    TaughtInfo,
    Thresholds,
)
from edge_rgbd.model_format.editing import edit, read_heads
from edge_rgbd.model_format.format_2 import read_teaching_info
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.model_format.stored_examples import encode_examples, read_examples
from edge_rgbd.rejection.check import Evidence, Guard
from edge_rgbd.rejection.familiarity import FAMILIARITY
from edge_rgbd.rejection.fitting import Scores, fit_thresholds
from edge_rgbd.rejection.rule import fit_class_ranges, get_checks, get_graph_limits
from edge_rgbd.robot.teaching.examples import (
    concatenate_examples,
    embed_crops,
    read_new_data,
    select_rows,
    subsample_examples,
)
from edge_rgbd.robot.teaching.heads import Heads
from edge_rgbd.robot.teaching.report import TeachReport, build_report
from edge_rgbd.runtime.parity import examples as parity_file
from edge_rgbd.runtime.parity.examples import Examples
from edge_rgbd.runtime.parity.replay import check_parity
from edge_rgbd.runtime.verify import check_contract
from edge_rgbd.runtime.view_dependencies import check_view_dependencies
from edge_rgbd.vision.camera import Camera
from edge_rgbd.vision.crops import has_depth

logger = logging.getLogger(__name__)

REPORT_FILE = "teach.json"


def teach(
    model: str | Path,
    data: str | Path,
    out: str | Path,
    *,
    camera: Camera | None = None,
    depth_unit_mm: float | None = None,
    overwrite: bool = False,
) -> TeachReport:
    """Fit a model's heads, size limits and thresholds to further crops, and write the result as a new model.

    The backbones do not change, so neither PyTorch nor the training images are needed. The original is never changed.

    Args:
        model: The model file, or the directory that holds it. It may itself have been taught.
        data: A dataset with crops of new classes, of known classes, or of both.
        out: The directory for `model.onnx`, `parity.npz` and `teach.json`. Nothing is written if parity fails.
        camera: The intrinsics of the data. The default is the dataset's own, or else the model's.
        depth_unit_mm: The size of one step in the depth files, in millimetres.
        overwrite: Whether to replace a model that is already in `out`.

    Returns:
        The report. A failed parity gate raises no exception, so check `model`.

    Raises:
        InputError: If the model cannot be taught, the data cannot be used, or `out` holds a model or is locked.
        GateError: If the new graph fails one of export's checks on what the guards can read.
    """
    original, path = ModelFile.read(model), Path(out, model_file.FILE_NAME)
    if path.parent.resolve() == original.path.parent.resolve() or path.resolve() == original.path.resolve():
        raise InputError(f"{out} holds the original model, which `teach` never changes; choose another --out")
    check_overwrite(path, overwrite=overwrite)
    policy, head_info = read_teaching_info(original)
    before, stored = Heads(read_heads(original), head_info), read_examples(original)
    if "depth_head_weight" not in before.weights:
        raise InputError(f"{original.path}: a model that ignores depth cannot be taught; train it with the new data")
    stored = select_rows(stored, stored["has_depth"])
    parity_path = original.path.with_name(parity_file.FILE_NAME)
    references = Examples.read(parity_path, original) if parity_path.is_file() else None
    dataset, old = read_new_data(original, data, camera, depth_unit_mm), original.info
    if not dataset.camera.is_same_kind(old.camera):
        logger.warning(f"The data is from {dataset.camera}, but the model was calibrated on {old.camera}.")
    classes = list(dict.fromkeys([*old.classes, *dataset.classes]))
    new = embed_crops(original, dataset, classes)

    fitted = select_rows(new, ~new["is_calibration"])
    after = before.fit_classes(select_rows(stored, ~stored["is_calibration"]), fitted, len(classes), old.thresholds)
    info = msgspec.structs.replace(old, classes=classes, class_ranges=_extend_class_ranges(old.class_ranges, fitted))
    all_examples = concatenate_examples(stored, new)
    calibration = select_rows(all_examples, all_examples["is_calibration"])
    digests = [*(old.taught.crops if old.taught else ()), *(sample.digest for sample in dataset.split("train"))]
    info = msgspec.structs.replace(
        info,
        thresholds=_refit_thresholds(after, calibration, info, policy, len(old.classes)),
        policy=policy,
        heads=head_info,
        synthetic=old.synthetic or dataset.synthetic,
        run_id=compute_sha256(b"".join([old.run_id.encode(), *(x.tobytes() for x in after.weights.values())]))[:16],
        exported_by=f"edge-rgbd {version('edge-rgbd')}",
        taught=TaughtInfo(run_id=old.taught.run_id if old.taught else old.run_id, crops=list(dict.fromkeys(digests))),
    )
    examples = encode_examples(subsample_examples(all_examples, len(classes)))
    taught = replace(
        edit(original, info, limits=get_graph_limits(info.thresholds), heads=after.weights, encoded_examples=examples),
        path=path,
    )
    check_contract(onnx.load_from_string(taught.content))
    check_view_dependencies(taught)

    report = build_report((before, old), (after, info), stored, new, references)
    files = {path: taught.content}
    if references:
        references = _recompute_references(references, after, taught)
        report = replace(report, parity=check_parity(taught, references, "onnxruntime"))
        files = {path.with_name(parity_file.FILE_NAME): references.to_bytes()} | files
    else:
        logger.warning(f"There is no {parity_path}, so the parity gate cannot run on the new model.")
    if report.parity and not report.parity.passed:
        return report
    report = replace(report, model=str(path))
    with lock_directory(path.parent):
        check_overwrite(path, overwrite=overwrite)
        write_together({path.with_name(REPORT_FILE): to_json(report)} | files)
    return report


def _extend_class_ranges(old: ClassRanges, fitted: Arrays) -> ClassRanges:
    """Return each class's usual size. A known class's range is widened to include that of its new crops."""
    taught, labels = np.unique(fitted["labels"], return_inverse=True)
    measured, result = fit_class_ranges(fitted, labels, len(taught)), {}
    for name, ranges in old.items():
        by_label = dict(enumerate(ranges))
        for label, (low, high) in zip(taught.tolist(), measured[name], strict=True):
            known_low, known_high = by_label.get(label, (low, high))
            by_label[label] = min(low, known_low), max(high, known_high)
        result[name] = list(by_label.values())
    return result


def _refit_thresholds(
    heads: Heads, calibration: Arrays, info: ModelInfo, policy: CalibrationPolicy, old_class_count: int
) -> Thresholds:
    """Fit the thresholds on the calibration examples, but keep each at least as loose as the original's.

    The original's may have been loosened to hold in other rooms, which a few stored examples cannot show. A guard's
    threshold falls in proportion to the number of classes, as those share its probability.
    """
    guards = {guard.name for guard in get_checks(info.thresholds, Guard)}
    factor = old_class_count / len(info.classes)
    strictest = {name: x * factor if name in guards else x for name, x in info.thresholds.items() if x is not None}
    if not (calibration["labels"] >= 0).any():
        return Thresholds(info.thresholds | strictest)
    outputs = heads.compute_outputs(calibration, calibration["has_depth"], info.thresholds)
    evidence = Evidence(outputs, calibration, info.class_ranges)
    scores = Scores.from_evidence(evidence, calibration["labels"], calibration["has_depth"])
    bounds = {name: Bounds(strictest=threshold) for name, threshold in strictest.items()}
    if heads.info.feature_norm:
        # In general features, the familiarity threshold is what rejects clutter, so it stays exactly as it is.
        bounds[FAMILIARITY.name] = Bounds(strictest=strictest[FAMILIARITY.name], loosest=strictest[FAMILIARITY.name])
    policy = msgspec.structs.replace(policy, wrong_accepted=None, bounds=bounds)
    # A check that the stored examples have no measurement for keeps its threshold.
    return Thresholds(info.thresholds | fit_thresholds(scores.select_checks(info.thresholds), policy)[0])


def _recompute_references(references: Examples, heads: Heads, model: ModelFile) -> Examples:
    """Return the parity examples of a taught model: the PyTorch network's embeddings, put through the new heads."""
    thresholds = model.info.thresholds
    sets = {
        name: replace(part, original=heads.compute_outputs(part.original, has_depth(part.normals), thresholds))
        for name, part in references.sets.items()
    }
    return Examples(model.info.run_id, model.sha256, thresholds, sets)
