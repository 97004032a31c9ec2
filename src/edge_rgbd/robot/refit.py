"""Refit an ONNX model's rejection thresholds on its own outputs, without PyTorch or the training run."""

from contextlib import closing

from msgspec.structs import replace

from edge_rgbd.data.outliers import add_outlier_scores
from edge_rgbd.data.prepared import Crops
from edge_rgbd.model_format.contract import Bounds, CalibrationPolicy
from edge_rgbd.model_format.editing import edit
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.rejection.check import CropCheck, Guard
from edge_rgbd.rejection.fitting import fit_thresholds
from edge_rgbd.rejection.rule import get_checks, get_graph_limits
from edge_rgbd.runtime.backends import open_backend


def refit_thresholds(model: ModelFile, crops: Crops, policy: CalibrationPolicy) -> ModelFile:
    """Return a copy of a model that has this policy, and thresholds fitted to it with ONNX Runtime on the CPU.

    `crops` are held-out crops, prepared as the model's metadata says. They may include unknown objects.
    """
    with closing(open_backend(model, "onnxruntime")) as backend:
        scores = crops.compute_scores(backend.run, model.info.class_ranges).select_checks(model.info.thresholds)
        scores = add_outlier_scores(scores, backend.run, model.info.preprocessing, policy)
    thresholds, fitted = fit_thresholds(scores, replace(policy, bounds=policy.bounds | _pin_guards(model, policy)))
    policy = replace(fitted, bounds=policy.bounds)
    info = replace(
        model.info, thresholds=thresholds, policy=policy, detector=policy.detector, false_reject=policy.false_reject
    )
    return edit(model, info, limits=get_graph_limits(thresholds))


def _pin_guards(model: ModelFile, policy: CalibrationPolicy) -> dict[str, Bounds]:
    """Return bounds that keep the thresholds of several guards, and of the crop checks, if the budget is unchanged.

    For the sake of one changed crop, fitting two guards again could divide the budget differently between them, or
    lower a threshold so far that most views allow more labels than before. A check outside the graph could lose its
    share to them, which the parity gate would not notice.
    """
    thresholds = model.info.thresholds
    guards = [guard for guard in get_checks(thresholds, Guard) if thresholds[guard.name]]
    if len(guards) < 2 or policy.wrong_accepted is not None or policy.false_reject != model.info.false_reject:
        return {}
    names = [check.name for check in (*guards, *get_checks(thresholds, CropCheck))]
    return {name: Bounds(strictest=thresholds[name], loosest=thresholds[name]) for name in names}
