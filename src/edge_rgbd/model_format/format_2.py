"""Derive the metadata that a model of format 1 or 2 may lack: its calibration policy and its kind of classifier."""

import numpy as np

from edge_rgbd.errors import InputError
from edge_rgbd.model_format.contract import CalibrationPolicy, HeadInfo
from edge_rgbd.model_format.editing import read_heads
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.model_format.stored_examples import read_examples


def read_teaching_info(model: ModelFile) -> tuple[CalibrationPolicy, HeadInfo]:
    """Return a model's `policy` and `heads`, as recorded or else as derived. Raise `InputError` for format 1."""
    info = model.info
    if info.format < 2:
        raise InputError(
            f"{model.path}: a model of format 1 stores no examples of its classes, so it cannot be taught. Export its "
            "run again with this release and the training data in place, or train a new run"
        )
    policy = info.policy or CalibrationPolicy(detector=info.detector, false_reject=info.false_reject)
    return policy, info.heads or _infer_head_info(model)


def _infer_head_info(model: ModelFile) -> HeadInfo:
    # The stored features are float16, so norms that are constant in the graph differ slightly here.
    norms = np.linalg.norm(read_examples(model)["features"], axis=1)
    feature_norm = float(norms.mean()) if np.ptp(norms) < 0.002 * norms.mean() else None
    heads = read_heads(model)
    centroids, weight = heads["centroids"], heads["classifier_weight"]
    if feature_norm:
        centroids = feature_norm * centroids / np.linalg.norm(centroids, axis=1, keepdims=True)
    # These formats compute a nearest-centroid classifier's weights with this formula.
    expected = 20 / np.square(centroids).sum(1).mean() * (centroids - centroids.mean(0))
    is_nearest_centroid = np.allclose(weight, expected, atol=0.01 * np.abs(expected).max())
    return HeadInfo(classifier="nearest_centroid" if is_nearest_centroid else "linear", feature_norm=feature_norm)
