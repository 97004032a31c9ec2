"""Decide whether adversarial examples succeed.

Attacks only propose perturbed images. This module projects each proposal into the threat's budget, rounds it to 8 bits
and runs the models on it, so a faulty attack cannot report a false success.

Only the graph's checks count. The attacks do not aim to pass a check that runs after the graph, such as the size check,
so counting its rejections would make the defence look stronger than it is.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from edge_rgbd.attacks.defences import DEFENCES, SHIPPED, Defence, ModelUnderTest
from edge_rgbd.attacks.feasible_set import build_feasible_set, to_tensors
from edge_rgbd.data.prepared import Crops
from edge_rgbd.model_format.contract import Arrays
from edge_rgbd.rejection.rule import compute_possible_labels
from edge_rgbd.rejection.threats import Threat


def to_valid_examples(crops: Crops, threat: Threat, points: Tensor, corners: Tensor) -> Crops:
    """Turn an attack's proposals into crops that are within the threat's budget and that a camera could deliver.

    Args:
        crops: The N clean crops.
        threat: What the attacker may change. Images are rounded to uint8, unless `threat.in_float` is set.
        points: [N, D], the proposed images, flattened as in `FeasibleSet`.
        corners: [N, 2], each patch's x and y, from 0 to 1 over the positions where it fits.
    """
    images = [crops.rgb, crops.normals]
    region = build_feasible_set(threat, to_tensors(crops), corners.cpu())
    valid_images = region.unflatten_images(region.project_and_round(points.cpu()))
    for index, changed in zip(threat.attacked_inputs, valid_images, strict=True):
        images[index] = changed.numpy().astype(np.float32 if threat.in_float else np.uint8)
    return replace(crops, rgb=images[0], normals=images[1])


def select_target_labels(labels: np.ndarray, class_count: int, *, targeted: bool, seed: int = 0) -> np.ndarray:
    """Return bool [N, C], the labels that count as a success: all wrong ones, or a random one if `targeted`."""
    wrong = np.arange(class_count) != labels[:, None]
    if not targeted:
        return wrong
    draws = np.random.default_rng(seed).random(wrong.shape) + wrong
    return draws == draws.max(1, keepdims=True)


def run_models(models: Sequence[ModelUnderTest], crops: Crops) -> list[Arrays]:
    """Return each model's outputs, without the checks that run after the graph."""
    return [tested.infer(crops.rgb, crops.normals) for tested in models]


class Judge:
    """Records, for one threat, on which crops any attack has succeeded so far.

    An attack succeeds when a defence accepts a target label, which is a wrong label that the attacker aims for.

    Attributes:
        models: The models that every example is run on. The last is the one that is deployed.
        crops: The N clean crops.
        threat: What the attacker may change.
        target_mask: bool [N, C], the target labels of each crop.
        succeeded: bool [model, defence, N], whether a target label has been accepted.
        examples: For each crop, the first example that fooled the last model's shipped defence, or else the latest one.
        answers: int [defence, N], the label that the last model accepts for each of `examples`, or -1 if it rejects.
        clean: Each model's outputs on the clean crops. They are computed unless they are given.
    """

    def __init__(
        self,
        models: Sequence[ModelUnderTest],
        crops: Crops,
        threat: Threat,
        *,
        class_count: int,
        seed: int = 0,
        clean: list[Arrays] | None = None,
    ) -> None:
        self.models, self.crops, self.threat = models, crops, threat
        self.target_mask = select_target_labels(crops.labels, class_count, targeted=threat.targeted, seed=seed)
        self.succeeded = np.zeros((len(models), len(DEFENCES), len(crops)), bool)
        dtype = np.float32 if threat.in_float else np.uint8
        self.examples = replace(crops, rgb=crops.rgb.astype(dtype), normals=crops.normals.astype(dtype))
        self.answers = np.empty((len(DEFENCES), len(crops)), np.int64)
        self.clean = clean or run_models(models, crops)
        self._record(np.arange(len(crops)), crops, self.clean)

    def submit(self, rows: np.ndarray, points: Tensor, corners: Tensor) -> None:
        """Make valid examples from an attack's proposals for the crops at `rows`, and judge them."""
        self.judge(rows, to_valid_examples(self.crops[rows], self.threat, points, corners))

    def judge(self, rows: np.ndarray, examples: Crops) -> None:
        """Run every model on one example for each of `rows`, and record the successes."""
        self._record(rows, examples, run_models(self.models, examples))

    def _record(self, rows: np.ndarray, examples: Crops, outputs: list[Arrays]) -> None:
        undecided = ~self.succeeded[-1, SHIPPED, rows]
        for succeeded, tested, found in zip(self.succeeded, self.models, outputs, strict=True):
            answers = tested.compute_answers(found)
            succeeded[:, rows] |= (answers >= 0) & self.target_mask[rows, answers]
        kept = rows[undecided]
        self.examples.rgb[kept], self.examples.normals[kept] = examples.rgb[undecided], examples.normals[undecided]
        self.answers[:, kept] = answers[:, undecided]

    def compute_reachable_labels(self, defence: Defence) -> np.ndarray:
        """Return bool [model, N, C], the target labels that this defence is not proven to reject under the threat."""
        reachable = np.stack([self.target_mask] * len(self.models))
        if defence == "shipped":
            return reachable & np.stack([compute_possible_labels(x, self.threat.input_change) for x in self.clean])
        impossible = defence == "depth_alone" and (
            self.threat.inputs == "color" or self.models[-1].depth_alone_threshold > 1
        )
        return reachable & (not impossible)

    def needs_attack(self, defence: Defence) -> np.ndarray:
        """Return bool [N], the crops on which some model's defence is not yet fooled, and not provably safe."""
        is_reachable = self.compute_reachable_labels(defence).any(2)
        return np.asarray((is_reachable & ~self.succeeded[:, DEFENCES.index(defence)]).any(0))
