"""Attack crops under one threat after another, and cache each result on disk so that an evaluation can resume."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
import torch

from edge_rgbd.attacks import universal
from edge_rgbd.attacks.defences import SHIPPED, ModelUnderTest
from edge_rgbd.attacks.judge import Judge, run_models, select_target_labels
from edge_rgbd.attacks.raw_crops import apply_threat
from edge_rgbd.attacks.sticker import StickerAttacker
from edge_rgbd.attacks.suite import (
    CLEAN_START_ATTACKS,
    PAPER_STEPS,
    PATCH_POSITIONS,
    STRONGEST,
    Attacker,
    make_paper_attack,
)
from edge_rgbd.attacks.surrogate import make_gradient_copy
from edge_rgbd.console import progress
from edge_rgbd.data.prepared import Crops, RawCrops
from edge_rgbd.evaluation.curves import PAPER_ATTACK_THREATS, SANITY_CHECK_THREATS
from edge_rgbd.files import compute_sha256, read_bytes, to_json, write_atomically
from edge_rgbd.model_format.contract import Arrays
from edge_rgbd.models.network import Network
from edge_rgbd.rejection.rule import compute_possible_labels, get_bounding_guards
from edge_rgbd.rejection.threats import ANY_COLOR, Threat
from edge_rgbd.torch_support.processes import SINGLE_PROCESS, ProcessGroup

# Crops per job of the unbounded colour attack, and per batch when pasting the universal patch.
_BATCH_SIZE = 128
# The Square attack's queries and the universal patch's training steps, as multiples of `AttackRunner.steps`.
_QUERIES_PER_STEP = 5
_UNIVERSAL_STEPS_PER_STEP = 15
# Raise this when the attacks change, so that no cached result of weaker ones is reused.
_ATTACKS_VERSION = 3


@dataclass(frozen=True)
class AttackRunner:
    """Runs the attacks of one evaluation.

    Each result is a dict of arrays. Its `won` is bool [model, defence, N], and marks the crops on which an attack
    succeeded. Keys that start with `won_` hold the same for a subset of the attacks, or for a baseline.
    If a proof applies to the threat, `ceiling` is bool [N] and marks the crops that the proof does not protect.

    Attributes:
        network: The PyTorch network that gives the gradients.
        models: The models that examples are judged on: the PyTorch network, then the model file if there is one.
        steps: Optimisation steps per attack.
        seed: Seeds every random choice.
        cache_directory: Where results are cached.
        key: Identifies the models and the data. A cached result is reused only with the same key, steps and seed.
        processes: The `torchrun` processes that share the work.
    """

    network: Network
    models: Sequence[ModelUnderTest]
    steps: int
    seed: int
    cache_directory: Path
    key: str
    processes: ProcessGroup = SINGLE_PROCESS

    def attack(self, threats: Iterable[Threat], crops: Crops, raw: RawCrops | None = None) -> Iterator[Arrays]:
        """Yield the result of each threat. `raw` holds the same crops unprepared, for threats that act on those."""
        clean = cache(partial(run_models, self.models, crops))
        return self._run_cached(
            [([t, crops.labels.tolist()], partial(self._attack, t, crops, clean, raw)) for t in threats]
        )

    def attack_unbounded_color(self, crops: Crops) -> np.ndarray:
        """Return bool [N], the crops on which an unbounded change to colour fools the shipped defence.

        This threat includes every other threat that changes only colour.
        """
        parts = [slice(start, start + _BATCH_SIZE) for start in range(0, len(crops), _BATCH_SIZE)]
        results = self._run_cached(
            [(["exhaust", x.start, len(crops)], partial(self._run_unbounded_color_attack, crops[x])) for x in parts]
        )
        results = progress(results, "Attacking every crop that is not colour-safe", total=len(parts))
        return np.concatenate([result["won"][-1, SHIPPED] for result in results])

    def attack_with_universal_patch(self, known_to_attacker: Crops, crops: Crops) -> Arrays | None:
        """Fit one patch on `known_to_attacker`, and return it with its results on `crops`.

        Return None if there is no target label for which both sets have a crop of another class.
        """
        if not self._find_patch_targets(known_to_attacker, crops).any():
            return None
        name = ["universal", crops.labels.tolist()]
        return next(self._run_cached([(name, partial(self._run_universal_attack, known_to_attacker, crops))]))

    def _run_cached(self, jobs: Sequence[tuple[object, Callable[[], Arrays]]]) -> Iterator[Arrays]:
        """Yield the result of each job, from the cache if it is there. A job is a name and the function to run.

        With several processes, each computes one missing result at a time, and rank zero saves them all.
        """
        processes = self.processes
        settings = self.key, self.steps, self.seed, _ATTACKS_VERSION
        paths = [self.cache_directory / f"{compute_sha256(to_json([*settings, name]))[:20]}.npz" for name, _ in jobs]
        missing = processes.run_on_rank_zero(lambda: [index for index, path in enumerate(paths) if not path.exists()])
        for index, path in enumerate(paths):
            if index in missing:
                assigned, missing = missing[: processes.size], missing[processes.size :]
                results = processes.all_gather(
                    jobs[assigned[processes.rank]][1]() if processes.rank < len(assigned) else {}
                )
                for done, result in zip(assigned if processes.is_rank_zero else [], results, strict=False):
                    buffer = io.BytesIO()
                    np.savez(buffer, **result)  # type: ignore[arg-type]
                    write_atomically(paths[done], buffer.getvalue())
            content = processes.run_on_rank_zero(partial(read_bytes, path, "a file of tensors"))
            with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
                yield dict(arrays)

    @cached_property
    def _gradient_network(self) -> Network:
        return make_gradient_copy(self.network)

    def _create_judge(self, threat: Threat, crops: Crops, clean: list[Arrays] | None = None) -> Judge:
        count = 1 if threat.in_float else len(self.models)
        models, clean = self.models[:count], clean and clean[:count]
        return Judge(models, crops, threat, class_count=len(self.network.classes), seed=self.seed, clean=clean)

    def _attack(self, threat: Threat, crops: Crops, clean: Callable[[], list[Arrays]], raw: RawCrops | None) -> Arrays:
        """Run every attack under one threat, plus the paper's attacks and the self-checks' where they apply."""
        judge, corners = self._create_judge(threat, crops, clean()), None
        result = _compute_ceiling(judge)
        if threat.shapes_depth:
            assert raw
            StickerAttacker(self._gradient_network, judge, raw).run(steps=self.steps)
            return result | _collect_results(judge)
        if threat.changes_raw_crop:
            assert raw
            crops, corners = self._apply_worst_raw_change(threat, raw)
            judge = self._create_judge(threat, crops)
        network = make_gradient_copy(self.network, exact=True) if threat.in_float else self._gradient_network
        if threat in PAPER_ATTACK_THREATS:
            papers = self._create_judge(threat, crops, judge.clean)
            attacks = [make_paper_attack(threat, adaptive=adaptive) for adaptive in (False, True)]
            Attacker(network, papers, seed=self.seed).run(attacks, steps=PAPER_STEPS)
            result["won_by_paper"] = papers.succeeded

        attacker = Attacker(network, judge, corners=corners, seed=self.seed)
        steps = self.steps if threat.budget else 1
        attacker.run(CLEAN_START_ATTACKS, steps=steps)
        result["won_from_the_crop_itself"] = judge.succeeded.copy()
        attacker.run(STRONGEST[len(CLEAN_START_ATTACKS) :], steps=steps)
        if threat in SANITY_CHECK_THREATS:
            result["won_at_first"] = judge.succeeded.copy()
            attacker.run(STRONGEST, steps=2 * self.steps)
            result["won_with_gradients"] = judge.succeeded.copy()
            attacker.search_without_gradients(_QUERIES_PER_STEP * self.steps)
        return result | _collect_results(judge) | {"won": judge.succeeded | result.get("won_by_paper", False)}

    def _run_unbounded_color_attack(self, crops: Crops) -> Arrays:
        judge = Judge(self.models[-1:], crops, ANY_COLOR, class_count=len(self.network.classes))
        attacks = [
            replace(attack, defences=("shipped",), only_misclassified=False)
            for attack in STRONGEST
            if "shipped" in attack.defences
        ]
        Attacker(self._gradient_network, judge, seed=self.seed).run(attacks, steps=self.steps)
        return {"won": judge.succeeded}

    def _compute_wrong_support(self, crops: Crops) -> np.ndarray:
        """Return [N, C]: the deployed depth head's probability of each wrong label, plus 1 if the guard allows it."""
        outputs = self.models[-1].infer(crops.rgb, crops.normals)
        wrong = select_target_labels(crops.labels, len(self.network.classes), targeted=False)
        return np.asarray((outputs["depth_probs"] + outputs["allowed"]) * wrong)

    def _apply_worst_raw_change(self, threat: Threat, raw: RawCrops) -> tuple[Crops, torch.Tensor]:
        """Apply the threat to each raw crop at the position, on a 3x3 grid, that most supports a wrong label."""
        candidates = (apply_threat(threat, raw, np.tile(corner, (len(raw.crops), 1))) for corner in PATCH_POSITIONS)
        best = np.argmax([self._compute_wrong_support(crops).max(1) for crops in candidates], axis=0)
        return apply_threat(threat, raw, np.array(PATCH_POSITIONS)[best]), torch.tensor(PATCH_POSITIONS)[best]

    def _find_patch_targets(self, known: Crops, crops: Crops) -> np.ndarray:
        """Return bool [C], the labels for which both sets have a crop of another class."""
        labels = np.arange(len(self.network.classes))[:, None]
        return np.asarray((known.labels != labels).any(1) & (crops.labels != labels).any(1))

    def _run_universal_attack(self, known: Crops, crops: Crops) -> Arrays:
        """Fit a patch for the wrong label that depth supports most. Judge it, and random noise as a baseline."""
        target = int(
            np.where(self._find_patch_targets(known, crops), self._compute_wrong_support(known).sum(0), -1).argmax()
        )
        others = known[known.labels != target]
        patch = universal.fit_patch(
            self._gradient_network, others, target, steps=_UNIVERSAL_STEPS_PER_STEP * self.steps, seed=self.seed
        )
        crops = crops[crops.labels != target]
        result = {"patch": patch, "target": np.array(target)}
        noise = np.random.default_rng(self.seed).integers(0, 256, patch.shape, np.uint8)
        for suffix, sticker in (("_by_noise", noise), ("", patch)):
            generator = torch.Generator().manual_seed(self.seed + 1)
            parts = torch.tensor(crops.rgb).split(_BATCH_SIZE)
            patched = (universal.paste(torch.tensor(sticker).float(), part.float(), generator) for part in parts)
            rgb = torch.cat([part.round().clamp(0, 255).byte() for part in patched])
            pasted = replace(crops, rgb=rgb.numpy())
            judge = self._create_judge(ANY_COLOR, pasted)
            result |= {f"won{suffix}": judge.succeeded, f"answers{suffix}": judge.answers}
        return result | {"rgb": pasted.rgb, "normals": pasted.normals, "labels": pasted.labels}


def _compute_ceiling(judge: Judge) -> Arrays:
    """Return a result's `ceiling`, given a judge of the unchanged crops. If no proof applies, return {}."""
    outputs, change = judge.clean[-1], judge.threat.change
    if not get_bounding_guards(outputs, change):
        return {}
    return {"ceiling": np.asarray((judge.target_mask & compute_possible_labels(outputs, change)).any(1))}


def _collect_results(judge: Judge) -> Arrays:
    return {
        "won": judge.succeeded,
        "answers": judge.answers,
        "rgb": judge.examples.rgb.round().astype(np.uint8),
        "normals": judge.examples.normals.round().astype(np.uint8),
    }
