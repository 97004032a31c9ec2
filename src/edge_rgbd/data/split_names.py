"""Infer splits from the names of files and directories, without mistaking a word of a dataset's name for one."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from edge_rgbd.console import format_list
from edge_rgbd.data.samples import SPLIT_SPELLINGS, Split
from edge_rgbd.errors import InputError

_SPLIT_WORDS: dict[str, Split] = {
    **SPLIT_SPELLINGS,
    **dict.fromkeys(["trainval", "trainset"], "train"),
    **dict.fromkeys(["minival", "valset"], "calibration"),
    **dict.fromkeys(["testset", "eval", "holdout"], "test"),
}
# Words that COCO, CVAT, Darknet, BOP and their users put beside a split's name, and that name no dataset.
_FORMAT_WORDS = re.compile(
    "annotations?|annos?|instances?|person|keypoints|coco|gt|labels?|images?|imgs?|obj|data|dataset|set|split|autosplit"
    "|list|dev|v|pbr|real|synt|render|primesense|kinect|canon|bop|all"
)


def parse_split(name: str) -> Split | None:
    """Return the split of a name that denotes nothing else, such as `instances_val2017`, but not `test_tubes`."""
    words = _get_words(name)
    return _SPLIT_WORDS.get(words[0]) if len(words) == 1 else None


def infer_sibling_splits(names: Collection[str]) -> dict[str, Split]:
    """Return the splits of those names in one directory that denote one.

    A split word beside other words counts only by contrast, where a sibling has another split in the same position:
    `cups_train` with `cups_test`, or `train` with `test_hard`, but not `toy-train` with `toy-car` or `test_tubes`.
    """
    splits = {name: split for name in names if (split := parse_split(name))}
    words = {name: x for name in names if name not in splits and (x := _get_words(name))}
    readings: list[dict[str, Split]] = [
        {name: _SPLIT_WORDS[x[index]] for name, x in words.items() if x[index:] and x[index] in _SPLIT_WORDS}
        for index in (-1, *range(max(map(len, words.values()), default=0)))
    ]
    contrasts = (x for x in readings if has_contrast([*x.values(), *splits.values()]))
    # `cups_test` beside `cups` is a contrast too.
    held_out = {name: x for name, x in readings[0].items() if x != "train" and words[name][:-1] in words.values()}
    return max(contrasts, key=len, default=held_out) | splits


def infer_path_splits(paths: Iterable[Path], *roots: Path, strict: bool = False) -> dict[Path, Split | None]:
    """Return the split of each path, from its components below the one of `roots` that contains it.

    The outermost component whose siblings include another split decides, or else the innermost that denotes a split.

    Raises:
        InputError: If `strict` is true and siblings share nothing but the position of their split words.
    """
    components = {path: path.relative_to(root).parts for path in paths for root in roots if path.is_relative_to(root)}
    children = defaultdict(set)
    for parts in components.values():
        for length, name in enumerate(parts):
            children[parts[:length]].add(name)
    child_splits = {parent: infer_sibling_splits(names) for parent, names in children.items()}
    contrasting = {parent for parent, x in child_splits.items() if has_contrast(x.values())}
    for names in (list(child_splits[parent]) for parent in sorted(contrasting) if strict):
        # `train_kitchen` with `test_office` cannot be told from `train_station` with `test_tubes`.
        remainders = [tuple(word for word in _get_words(name) if word not in _SPLIT_WORDS) for name in names]
        if all(remainders) and len(set(remainders)) == len(names):
            raise InputError(
                f"{format_list(sorted(names))} may or may not be splits; rename them to train, val or test if they "
                "are, or else to names without those words"
            )
    splits = dict[Path, Split | None].fromkeys(components)
    for path, parts in components.items():
        for length, name in enumerate(parts):
            if split := child_splits[parts[:length]].get(name):
                splits[path] = split
                if parts[:length] in contrasting:
                    break
    return splits


def has_contrast(splits: Iterable[Split | None]) -> bool:
    """Return whether there are at least two different splits."""
    return len(set(splits) - {None}) > 1


def _get_words(name: str) -> list[str]:
    words = map(str.lower, re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+", name))
    return [word for word in words if not _FORMAT_WORDS.fullmatch(word)]
