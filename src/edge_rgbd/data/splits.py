"""Assign each sample to the training, calibration or test split.

A group is the samples of one object or one recording (a take). They look alike, so a group stays in one split where
possible. Calibration and test are the held-out splits, which training never sees.
"""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace

from edge_rgbd.console import format_list
from edge_rgbd.data.samples import SPLITS, Sample, Split

logger = logging.getLogger(__name__)

# The fraction of a class's groups, or of its crops, that goes to each held-out split.
_HELD_OUT_SHARE = 0.2


def assign_splits(samples: list[Sample], known: Mapping[str, Split]) -> list[Sample]:
    """Give a split to every sample that has none, and drop held-out copies of crops in an earlier split.

    Splits that the dataset gives are kept. If no sample is for calibration, some training samples are moved there,
    unless `known` shows that a network was trained on this data.

    Args:
        samples: The dataset's samples.
        known: The split that an earlier training gave to each sample, by the hash of the sample's contents. It takes
            precedence over the dataset.
    """
    samples = [replace(s, split=known[s.digest]) if s.digest in known else s for s in samples]
    given: dict[str, set[Split]] = defaultdict(set)
    for sample in samples:
        if sample.group and sample.split:
            given[sample.group].add(sample.split)
    if in_several_splits := [group for group, splits in given.items() if len(splits) > 1]:
        logger.warning(
            "These groups are in several splits, so test accuracy may be too optimistic: "
            f"{format_list(in_several_splits)}"
        )

    samples = _divide_samples(
        samples,
        among=None,
        held_out=("calibration", "test"),
        group_splits={group: min(splits, key=SPLITS.index) for group, splits in given.items()},
    )
    if samples and not any(s.split == "calibration" or known.get(s.digest) == "train" for s in samples):
        logger.info("The dataset has no calibration split, so some training crops are used for calibration instead.")
        samples = _divide_samples(samples, among="train", held_out=("calibration",), group_splits={})
    return _drop_leaked_copies(samples)


def split_unknown(samples: list[Sample], known: Mapping[str, Split]) -> list[Sample]:
    """Divide objects that belong to no class between calibration and test.

    They are never trained on, so the part that would go to training is used for calibration.
    """
    group_splits = {s.group: s.split for s in samples if s.group and s.split}
    divided = _divide_samples(samples, among=None, held_out=("test",), group_splits=group_splits)
    return [replace(s, split="test" if known.get(s.digest, s.split) == "test" else "calibration") for s in divided]


def _divide_samples(
    samples: list[Sample], *, among: Split | None, held_out: tuple[Split, ...], group_splits: dict[str, Split]
) -> list[Sample]:
    """Divide the samples whose split is `among` between training and the `held_out` splits, class by class.

    A class with enough groups is divided by whole groups, and any other by time. `group_splits` holds the groups that
    already have a split, and gains those that get one here.
    """
    classes: dict[str, dict[str | None, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, sample in enumerate(samples):
        if sample.split == among:
            classes[sample.label][sample.group].append(index)

    explicit = set(group_splits)
    chosen: dict[int, Split] = {}
    by_time = []
    # A group may contain several classes. The class with the fewest groups has the least choice, so it goes first.
    for label, groups in sorted(classes.items(), key=lambda item: (len(item[1]), item[0])):
        named = [group for group in groups if group is not None]
        whole = len(named) > len(held_out)
        if whole:
            _assign_groups(named, held_out, group_splits)
        for group, indices in groups.items():
            if group is not None and (whole or group in explicit):
                chosen.update(dict.fromkeys(indices, group_splits[group]))
            else:
                chosen.update(zip(indices, _split_by_time(len(indices), held_out), strict=True))
                if len(indices) > len(held_out):
                    by_time.append(label)
    if by_time:
        logger.warning(
            "These classes have too few separate objects or recordings, so their crops were split in order of time: "
            f"{format_list(by_time)}. "
            "The same object may then be in several splits, so test accuracy may be too optimistic."
        )
    return [replace(s, split=chosen[index]) if index in chosen else s for index, s in enumerate(samples)]


def _assign_groups(groups: list[str], held_out: tuple[Split, ...], group_splits: dict[str, Split]) -> None:
    """Add a split to `group_splits` for each new group: one for training, then the held-out shares, then training."""
    each = max(1, round(_HELD_OUT_SHARE * len(groups)))
    counts = Counter(group_splits[group] for group in groups if group in group_splits)
    target_counts: dict[Split, int] = {"train": 1, **dict.fromkeys(held_out, each)}
    # Hashing shuffles the groups in a way that no seed or library version changes.
    for group in sorted(set(groups) - set(group_splits), key=lambda name: hashlib.sha256(name.encode()).digest()):
        group_splits[group] = next((split for split in target_counts if counts[split] < target_counts[split]), "train")
        counts[group_splits[group]] += 1


def _split_by_time(count: int, held_out: tuple[Split, ...]) -> list[Split]:
    """Return the splits of `count` consecutive crops: training first, and then a block for each held-out split."""
    each = max(1, round(_HELD_OUT_SHARE * count)) if count > len(held_out) else 0
    train: list[Split] = ["train"]
    return train * (count - each * len(held_out)) + [split for split in held_out for _ in range(each)]


def _drop_leaked_copies(samples: list[Sample]) -> list[Sample]:
    """Drop each crop that has an identical copy in an earlier split, in the order training, calibration, test."""
    first = {s.digest: s.split for split in reversed(SPLITS) for s in samples if s.split == split}
    copies = [str(s.color) for s in samples if s.split != first[s.digest]]
    if copies:
        logger.warning(
            f"Skipped: {len(copies)} held-out crops are copies of crops in another split ({format_list(copies)})"
        )
    return [s for s in samples if s.split == first[s.digest]]
