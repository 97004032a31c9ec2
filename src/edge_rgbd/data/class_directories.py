"""Read a dataset that has one directory per class, holding `NAME.png` and `NAME_depth.png` pairs.

Each pair is a crop: the colour and depth images of one object. A subdirectory of a class holds one object or one
recording, and its crops form a group that is kept in one split where possible. The classes may be inside directories
for the splits, as in `train/CLASS`, or contain them, as in `CLASS/train`.
"""

import logging
import re
import unicodedata
from functools import partial
from pathlib import Path

from edge_rgbd.console import format_list
from edge_rgbd.data.samples import Contents, Sample, Split
from edge_rgbd.data.split_names import has_contrast, infer_sibling_splits, parse_split
from edge_rgbd.errors import InputError
from edge_rgbd.listing import list_subdirectories
from edge_rgbd.vision.loose_pairs import Name, is_named_depth
from edge_rgbd.vision.pairs import Matches, describe_missing_depth, match_files

logger = logging.getLogger(__name__)

# macOS stores an accent separately from its letter. Unicode NFC gives a name the same form on every system.
_to_nfc = partial(unicodedata.normalize, "NFC")


def read_class_directories(root: Path) -> Contents:
    """List the crops, and warn about skipped files and directories."""
    matches = match_files(root, unique_at_top=False)
    names = [name for name in matches.pairs if len(name) > 1]
    if splits := _find_outer_splits(root, names):
        class_index, split_index = 1, 0
    else:
        splits = {name[1]: split for name in names if name[2:] and (split := parse_split(name[1]))}
        class_index, split_index, splits = 0, 1, splits if has_contrast(splits.values()) else {}
    samples = []
    for name in names:
        label, group = _to_nfc(name[class_index]), _to_nfc("/".join(name[:-1]))
        samples.append(Sample(*matches.pairs[name], label, splits.get(name[split_index]) if name[2:] else None, group))
    for group in {sample.group or "" for sample in samples}:
        # Python decodes the bytes of a name that is not UTF-8 as surrogates, whose category is Cs.
        if any(unicodedata.category(letter) == "Cs" for letter in group):
            raise InputError(f"{root}: the name of the directory {group!a} is not UTF-8; rename it")
    return _collect_skipped(root, matches, samples, class_index) if samples else Contents([])


def _find_outer_splits(root: Path, names: list[Name]) -> dict[str, Split]:
    """Return the split of each top directory, as in `train/CLASS` and `val/CLASS`, or nothing if they are classes."""
    tops = {name[0] for name in names}
    splits = infer_sibling_splits(tops)
    second_levels = [{name[1] for name in names if name[0] == top and name[2:]} for top in splits]
    # `cups_train` and `cups_test` could be classes, unless they contain the same classes themselves.
    if not (splits.keys() == tops and second_levels and all(second_levels) and _has_class_level(second_levels)):
        splits = {top: split for top in tops if (split := parse_split(top))}
    # A single split beside the classes is recognised by containing them.
    if len(splits) < 2 and not any(name[0] in splits and name[2:] and name[1] in tops - {name[0]} for name in names):
        return {}
    if others := tops - splits.keys():
        raise InputError(
            f"{root}: {format_list(sorted(splits))} look like splits, but {format_list(sorted(others), 3)} beside them "
            "like classes; move each class into a split, or list the crops in a manifest.csv"
        )
    if classless := next((name for name in names if len(name) < 3), None):
        raise InputError(
            f"{root}: {classless[0]}/ looks like a split, but holds crops that are in no class's directory; move them "
            f"to {classless[0]}/CLASS/, or list them in a manifest.csv"
        )
    return splits


def _has_class_level(subdirectories: list[set[str]]) -> bool:
    """Return whether all of these directories share a subdirectory whose name, unlike that of a take, has no digit."""
    return any(not re.search(r"\d", name) for name in set.intersection(*subdirectories))


def _collect_skipped(root: Path, matches: Matches, samples: list[Sample], class_index: int) -> Contents:
    """Add the unpaired files and their classes to the samples. Warn about all else that gave no sample."""
    # Unpaired images in the root directory are not reported, because `record` keeps its contact sheets there.
    lone = {name: path for name, path in matches.lone.items() if path.parent != root}
    unreadable = {name: path for name, path in matches.unreadable.items() if path.parent != root or not path.exists()}
    if unreadable:
        logger.warning(
            f"Skipped: {len(unreadable)} files are broken links, or images in a format that cannot be read "
            f"({format_list(unreadable.values(), 3)})"
        )
    if classless := [color for name, (color, _) in matches.pairs.items() if len(name) == 1]:
        logger.warning(f"Skipped: {len(classless)} crops are in no class's directory ({format_list(classless, 3)})")

    unused = lone | unreadable
    named = {_to_nfc(name[0] if len(name) > 1 else path.relative_to(root).parts[0]) for name, path in unused.items()}
    used = {path.relative_to(root).parts[0] for pair in matches.pairs.values() for path in pair}
    labels = named - set(map(_to_nfc, used)) | {_to_nfc(name[1]) for name in unused if class_index and name[2:]}
    used |= {path.relative_to(root).parts[0] for path in unused.values()}
    if empty := [path.name for path in list_subdirectories(root) if path.name not in used]:
        logger.warning(f"Skipped: these directories hold no crops, and so are not classes: {format_list(empty)}")
    missing_files = [
        f"the colour image for {path}" if is_named_depth(root, path) else describe_missing_depth(path)
        for path in lone.values()
    ]
    return Contents(samples, missing_files, labels)
