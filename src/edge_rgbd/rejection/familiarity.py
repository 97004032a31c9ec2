"""The paper's detector, which rejects a crop whose features lie far from the centroid of its predicted class."""

import numpy as np

from edge_rgbd.model_format.contract import Arrays, Detector
from edge_rgbd.rejection.check import ScoreCheck

# A nearest-centroid classifier's logits are about this multiple of the cosines between features and centroids.
_LOGIT_SCALE = 20


class Familiarity(ScoreCheck):
    """Limits the distance to the class's mean features (the paper's Eq. 7). An adaptive attack can evade it."""

    name = "score"
    reason = "unfamiliar"
    output = "score"
    priority = 0
    budget_shares = ()

    def is_on(self, detector: Detector) -> bool:
        """Return True, as every detector has this check."""
        return True


FAMILIARITY = Familiarity()


def fit_centroids(features: np.ndarray, labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return the mean, float32 [C, D], of each class's features [N, D]. This is the paper's Eq. 6."""
    means = [features[labels == label].mean(0, dtype=np.float64) for label in range(class_count)]
    return np.stack(means).astype(np.float32)


def make_nearest_centroid_head(centroids: np.ndarray) -> Arrays:
    """Return the weights of a linear classifier whose largest logit is that of the nearest centroid."""
    scale = _LOGIT_SCALE / np.square(centroids).sum(1).mean()
    bias = -np.square(centroids).sum(1) / 2
    # Subtracting the mean over the classes changes no label or probability, and keeps the logits near zero.
    return {
        "classifier_weight": scale * (centroids - centroids.mean(0)),
        "classifier_bias": scale * (bias - bias.mean()),
    }
