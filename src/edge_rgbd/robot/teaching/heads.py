"""Compute a model's heads in NumPy, and fit them to further examples.

A head is a linear classifier, or the centroids. What it reads is called an embedding. Each head is fitted only on its
own embedding, because colour reaches `features`, and so a guard that was fitted on those would prove nothing.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from edge_rgbd.model_format.contract import Arrays, HeadInfo, Thresholds
from edge_rgbd.rejection.depth_guard import DEPTH_GUARD
from edge_rgbd.rejection.familiarity import FAMILIARITY, make_nearest_centroid_head
from edge_rgbd.rejection.patch_guard import PATCH_GUARD
from edge_rgbd.rejection.rule import compute_allowed_labels, compute_decisions

# The embedding that each linear head reads.
EMBEDDING_OF_HEAD = {"classifier": "features", "depth_head": "depth_features", "patch_head": "patch_features"}

# How strongly each linear head's new weights are kept near their first values.
_RIDGE = {"classifier": 0.01, "depth_head": 0.03, "patch_head": 0.03}
# A new class has some support from a guard on most crops. Below this threshold, the guard would allow it on those and
# prove nothing. So its logit is lowered, by up to 1.
_LOOSE_THRESHOLD = 0.14
_STEPS = 200
_MOMENTUM = 0.9


@dataclass(frozen=True)
class Heads:
    """The weights of a model's heads.

    Attributes:
        weights: The arrays, by the names in `contract.HEADS`.
        info: The kind of classifier, and the norm of the features.
    """

    weights: Arrays
    info: HeadInfo

    def scale_centroids(self, centroids: np.ndarray) -> np.ndarray:
        """Return the points that `score` is measured from, as `Network.scale_centroids` does."""
        norm = self.info.feature_norm
        return norm * centroids / np.linalg.norm(centroids, axis=1, keepdims=True) if norm else centroids

    def compute_logits(self, head: str, embeddings: Arrays) -> np.ndarray:
        """Return the logits of one of the linear heads."""
        weight, bias = self.weights[f"{head}_weight"], self.weights[f"{head}_bias"]
        return np.asarray(embeddings[EMBEDDING_OF_HEAD[head]] @ weight.T + bias)

    def compute_outputs(self, embeddings: Arrays, has_depth: np.ndarray, thresholds: Thresholds) -> Arrays:
        """Return what a graph with these heads and thresholds outputs, given its embeddings."""
        logits = self.compute_logits("classifier", embeddings)
        depth = _compute_relative_probabilities(self.compute_logits("depth_head", embeddings))
        centroids = self.scale_centroids(self.weights["centroids"])[logits.argmax(1)]
        outputs = {name: embeddings[name] for name in EMBEDDING_OF_HEAD.values() if name in embeddings} | {
            "logits": logits,
            FAMILIARITY.output: np.linalg.norm(embeddings["features"] - centroids, axis=1),
            DEPTH_GUARD.output: depth / depth.sum(1, keepdims=True),
        }
        if PATCH_GUARD.name in thresholds:
            outputs[PATCH_GUARD.output] = _compute_relative_probabilities(self.compute_logits("patch_head", embeddings))
        outputs |= compute_allowed_labels(outputs, has_depth, thresholds)
        return outputs | compute_decisions(outputs, thresholds)

    def fit_classes(self, old: Arrays, new: Arrays, class_count: int, thresholds: Thresholds) -> "Heads":
        """Return heads that also know the classes of the `new` examples. The other classes keep their weights.

        Args:
            old: The embeddings and `labels` of the model's stored training examples.
            new: The same for the crops to learn. A label may be a known class, or one of the classes after those.
            class_count: The number of classes afterwards.
            thresholds: The model's thresholds.
        """
        known, taught = self.weights["centroids"], np.unique(new["labels"]).tolist()
        centroids = _pad_rows(known, class_count)
        for label in taught:
            # New views count at most as much as the stored ones, which stand for all that the class was trained on.
            features, stored = new["features"][new["labels"] == label], np.count_nonzero(old["labels"] == label)
            share = min(len(features) / (len(features) + stored), 0.5) if label < len(known) else 1
            centroids[label] += share * (features.mean(0) - centroids[label])
        weights, labels = {"centroids": centroids}, np.concatenate([old["labels"], new["labels"]])
        if self.info.classifier == "nearest_centroid":
            weights |= make_nearest_centroid_head(self.scale_centroids(centroids))
        for head, name in EMBEDDING_OF_HEAD.items():
            weight, bias = f"{head}_weight", f"{head}_bias"
            if weight in self.weights and weight not in weights:
                embeddings = np.concatenate([old[name], new[name]])
                weights[weight], weights[bias] = _fit_rows(
                    self.weights[weight], self.weights[bias], embeddings, labels, taught, _RIDGE[head]
                )
        for head, guard in (("depth_head", DEPTH_GUARD), ("patch_head", PATCH_GUARD)):
            if threshold := thresholds.get(guard.name):
                weights[f"{head}_bias"][len(known) :] -= np.clip(np.log(_LOOSE_THRESHOLD / threshold), 0, 1)
        return Heads({name: x.astype(np.float32) for name, x in weights.items()}, self.info)


def _compute_relative_probabilities(logits: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(logits - logits.max(-1, keepdims=True)))


def _pad_rows(array: np.ndarray, count: int) -> np.ndarray:
    """Return a copy of an array that has `count` rows. Each added row is the mean of the others."""
    return np.concatenate([array, np.repeat(array.mean(0, keepdims=True), count - len(array), 0)])


def _fit_rows(
    weight: np.ndarray,
    bias: np.ndarray,
    embeddings: np.ndarray,
    labels: np.ndarray,
    taught: Collection[int],
    ridge: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Fit the `taught` classes' rows of a linear head by logistic regression, and return all weights and biases.

    The embeddings are [N, E], or [N, V, E] for a head that classifies several views. Every class counts equally.
    """
    rows, count = sorted(taught), max(len(weight), max(taught) + 1)
    weight, bias = _pad_rows(weight, count), _pad_rows(bias, count)
    inputs = embeddings.reshape(-1, embeddings.shape[-1])
    labels = labels.repeat(len(inputs) // len(labels))
    sizes = np.bincount(labels)
    sample_weights = (1 / sizes[labels] / np.count_nonzero(sizes)).astype(np.float32)
    # The changes are fitted on embeddings of mean 0 and length 1, so that one ridge and one step suit every model.
    mean = sample_weights @ inputs
    spread = max(float(np.sqrt(sample_weights @ np.square(inputs - mean).sum(1))), 1e-6)
    unit = np.column_stack([(inputs - mean) / spread, np.ones(len(inputs), np.float32)])
    logits = inputs @ weight.T + bias
    others = np.logaddexp.reduce(np.delete(logits, rows, axis=1), axis=1, keepdims=True, initial=-np.inf)
    first, targets = logits[:, rows], labels[:, None] == rows
    change, velocity = np.zeros((2, unit.shape[1], len(rows)), np.float32)
    penalty = np.float32(ridge / count) * (np.arange(unit.shape[1]) < unit.shape[1] - 1)[:, None].astype(np.float32)
    for _ in range(_STEPS):
        scores = _compute_relative_probabilities(np.column_stack([first + unit @ change, others]))
        errors = (scores[:, :-1] / scores.sum(1, keepdims=True) - targets) * sample_weights[:, None]
        velocity = _MOMENTUM * velocity - count * (unit.T @ errors + penalty * change)
        change = change + velocity
    weight[rows] += change[:-1].T / spread
    bias[rows] += change[-1] - mean @ change[:-1] / spread
    return weight, bias
