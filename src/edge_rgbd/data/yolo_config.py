"""Read a YOLO dataset's classes, directories and splits, from Ultralytics' `data.yaml` or from Darknet's files."""

# Before Python 3.14, `Path.is_dir` raises for a path from another machine that may not be accessed here.
# ruff: noqa: PTH110, PTH112, PTH113

import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from edge_rgbd.console import format_list
from edge_rgbd.data.annotated_frames import IMAGE_DIRECTORY, LABEL_DIRECTORY, fold_path, get_image_key
from edge_rgbd.data.samples import SPLIT_SPELLINGS, SPLITS, Split, clean_label
from edge_rgbd.data.split_names import has_contrast, infer_path_splits, infer_sibling_splits
from edge_rgbd.errors import InputError
from edge_rgbd.files import parse_yaml, read_prefix, read_text, wrap_parse_errors
from edge_rgbd.listing import list_files
from edge_rgbd.vision.pairs import COLOR_SUFFIXES

logger = logging.getLogger(__name__)

YAML_SUFFIXES = (".yaml", ".yml")
# Roboflow's export for Darknet has this list of the classes in the directory of each split.
ROBOFLOW_NAMES = "_darknet.labels"
_IMAGE_LINE = rf'(?im)\.({"|".join(COLOR_SUFFIXES)})[\s"]*$'
# The length of the prefix by which a text file's format is detected.
DETECTION_BYTES = 4096
_NULL_VALUES = ("", "~", "null", "none")

Key = tuple[str, ...]


@dataclass(frozen=True)
class SplitEntry:
    """A directory of images, or one line of a list of images, that is given a split.

    Attributes:
        split: The split.
        path: The path as it is written, with forward slashes. It may be from another machine.
        bases: The directories to which `path` may be relative, in order of preference.
        is_image: Whether this is a line of a list.
    """

    split: Split
    path: str
    bases: tuple[Path, ...]
    is_image: bool = False


@dataclass(frozen=True)
class Config:
    """What a YOLO dataset states about itself.

    Attributes:
        file: The file that names the classes.
        names: The label of each class number.
        has_keypoints: Whether keypoints follow each box.
        entries: The stated splits.
        roots: The directories that contain the images and labels.
    """

    file: Path
    names: dict[str, str]
    has_keypoints: bool
    entries: list[SplitEntry]
    roots: list[Path]

    @property
    def has_cvat_layout(self) -> bool:
        """Whether `data.yaml` gives every split as a list of images, as in CVAT's export for Ultralytics."""
        return self.file.suffix.lower() in YAML_SUFFIXES and {entry.is_image for entry in self.entries} == {True}


def read_config(file: Path) -> Config:
    """Read `data.yaml` or a list of class names, with the lists of images that it refers to or that are beside it."""
    text, file = read_text(file, "a settings file"), file.parent.resolve() / file.name if ".." in file.parts else file
    directory = (
        file.parents[1] if LABEL_DIRECTORY.fullmatch(file.parent.name) or file.name == ROBOFLOW_NAMES else file.parent
    )
    with wrap_parse_errors(file):
        if file.suffix.lower() in YAML_SUFFIXES:
            fields = {key.lower(): x for key, x in msgspec.convert(parse_yaml(text), dict[str, object]).items()}
        else:
            data_files = (read_text(x, "a settings file") for x in list_files(directory, ".data"))
            fields = dict(re.findall(r"(?m)^\s*(\w+)[ \t]*=[ \t]*([^#\r\n]*)", next(data_files, "")))
            fields["names"] = text.strip().splitlines()
    names = _convert_field(file, fields, "names", list[str] | dict[str, str], "a list of the classes")
    base = directory
    if stated_base := _convert_field(file, fields, "path", str, "a directory"):
        base = next((x for x, _ in _generate_paths(stated_base, (directory,)) if os.path.isdir(x)), directory)
    bases = tuple(dict.fromkeys([base, directory]))
    stated = [
        (split, path.strip().replace("\\", "/"))
        for key in fields
        if (split := SPLIT_SPELLINGS.get(key))
        for paths in [_convert_field(file, fields, key, str | list[str], "a directory, a .txt file or a list of them")]
        for path in ([paths] if isinstance(paths, str) else paths)
        if path.strip().lower() not in _NULL_VALUES
    ]
    # A list such as `test.txt` applies even if nothing refers to it, as Darknet's `obj.data` has no key for it.
    stated += [
        (split, path.relative_to(directory).as_posix())
        for path, split in _find_split_lists(directory).items()
        if not any(x == split or fold_path(other)[-1:] == fold_path(path.name) for x, other in stated)
    ]
    entries = [entry for split, path in stated for entry in _read_entries(file, split, path, bases)]
    labels = {str(key): clean_label(x) for key, x in (names.items() if isinstance(names, dict) else enumerate(names))}
    return Config(file, labels, "kpt_shape" in fields, entries, _find_roots(bases, entries))


def _find_split_lists(directory: Path) -> dict[Path, Split]:
    """Return the files in a directory, or in its `splits`, that are named as a split and list images or their stems."""
    paths = {x.stem: x for parent in (directory / "splits", directory) for x in list_files(parent, ".txt")}
    splits = infer_sibling_splits(paths)
    pattern = _IMAGE_LINE + (r"|\A[^ \t,;]+\Z" if has_contrast(splits.values()) else "")
    prefixes = {stem: read_prefix(paths[stem], DETECTION_BYTES).replace(b"\0", b"") for stem in splits}
    return {paths[stem]: splits[stem] for stem, prefix in prefixes.items() if re.search(pattern.encode(), prefix)}


def _convert_field(file: Path, fields: dict[str, Any], key: str, kind: Any, description: str) -> Any:
    try:
        return msgspec.convert(fields.get(key, None if key == "names" else ""), kind)
    except msgspec.ValidationError as error:
        raise InputError(f"{file}: expected `{key}:` with {description}") from error


def _read_entries(file: Path, split: Split, path: str, bases: tuple[Path, ...]) -> list[SplitEntry]:
    if not path.lower().endswith(".txt"):
        return [SplitEntry(split, path, bases)]
    list_file = next((x for x, _ in _generate_paths(path, bases) if os.path.isfile(x)), None)
    if list_file is None:
        raise InputError(f"{file}: {path}, which lists the images of the {split} split, is missing")
    lines = (x.strip().strip('"').replace("\\", "/") for x in read_text(list_file, "a list or record").splitlines())
    bases = tuple(dict.fromkeys([list_file.parent, *bases]))
    return [SplitEntry(split, line, bases, is_image=True) for line in lines if line and not line.startswith("#")]


def _generate_paths(path: str, bases: tuple[Path, ...]) -> Iterator[tuple[Path, Key]]:
    """Yield the local paths that a stated one may mean, each with the leading components that were dropped from it."""
    parts = PurePosixPath(path.replace("\\", "/")).parts
    # Roboflow writes `../train/images` for a directory that is beside `data.yaml`.
    starts = [1, 0, *range(2, len(parts))] if parts[:1] == ("..",) and parts[1:] else range(len(parts) or 1)
    for start in starts:
        for base in bases:
            yield Path(os.path.normpath(base.joinpath(*parts[start:]))), parts[:start]


def _find_roots(bases: tuple[Path, ...], entries: list[SplitEntry]) -> list[Path]:
    """Return the directories to read: for each entry, the innermost of `bases` that contains it, or else its own."""
    roots = []
    # One line of a list represents all that have its directory.
    for entry in {(x.path.rpartition("/")[0] if x.is_image else x.path, x.bases): x for x in entries}.values():
        if path := next((x for x, _ in _generate_paths(entry.path, entry.bases) if os.path.exists(x)), None):
            directory = path.parent if entry.is_image else path
            enclosing = (
                x for x in bases if directory.is_relative_to(x) or directory.resolve().is_relative_to(x.resolve())
            )
            above_images = (x.parent for x in (directory, *directory.parents[:3]) if IMAGE_DIRECTORY.fullmatch(x.name))
            roots.append(max(enclosing, default=None) or next(above_images, directory))
    roots = list(dict.fromkeys(roots)) or [bases[0]]
    return [root for root in roots if not any(other in root.parents for other in roots)]


def resolve_splits(config: Config, colors: Collection[Path], labelled: Collection[Path]) -> dict[Path, set[Split]]:
    """Return the splits of the `labelled` colour files. Those that the stated splits exclude are left out.

    Raises:
        InputError: If an entry cannot be resolved, and its images could therefore be among the training images.
    """
    by_key, by_directory = defaultdict[Key, list[Path]](list), defaultdict[Key, list[Path]](list)
    for color in colors:
        by_key[get_image_key(color)].append(color)
        parts = fold_path(color)
        for length in range(1, len(parts)):
            by_directory[parts[:length]].append(color)

    def find_images(entry: SplitEntry) -> tuple[list[Path], Key]:
        for local_path, dropped in _generate_paths(entry.path, entry.bases):
            key = get_image_key(local_path) if entry.is_image else fold_path(local_path)
            if images := (by_key if entry.is_image else by_directory).get(key):
                return images, dropped
            if not entry.is_image and os.path.isdir(local_path) and any(map(local_path.is_relative_to, config.roots)):
                break
        return [], ()

    # Each split's images, with the leading components that were dropped from their stated paths.
    members, unresolved = {split: dict[Path, Key]() for split in SPLITS}, list[SplitEntry]()
    for entry in config.entries:
        images, dropped = find_images(entry)
        members[entry.split] |= dict.fromkeys(images, dropped)
        unresolved += [] if images else [entry]
    for first, second in combinations(SPLITS, 2):
        if shared := [x for x, dropped in members[first].items() if members[second].get(x, dropped) != dropped]:
            raise InputError(
                f"{config.file}: different paths of the {first} and the {second} split both resolve to {shared[0]}; "
                "make them relative to this file"
            )
    training = members["train"].keys()
    for split in (split for split in SPLITS[1:] if training and training <= members[split].keys()):
        logger.warning(f"{config.file}: the {split} split includes all training images, so they are removed from it.")
        members[split] = {color: dropped for color, dropped in members[split].items() if color not in training}

    splits = {color: {split for split, images in members.items() if color in images} for color in labelled}
    has_training_entry = any(entry.split == "train" for entry in config.entries)
    directory_splits = infer_path_splits({x.parent for x in labelled}, *config.roots, strict=not all(splits.values()))
    holds_out_images = any(members[split] for split in SPLITS[1:])
    for color in labelled:
        named_split = directory_splits[color.parent]
        is_undecided = not (splits[color] and holds_out_images)
        if is_undecided and named_split and not (named_split == "train" and has_training_entry):
            splits[color] = {named_split}
    unlisted = [color for color in labelled if not splits[color]]
    training_directories = [x for x in config.entries if x.split == "train" and not x.is_image]
    for entry in unresolved:
        could_be_in_training = entry.split != "train" and any(
            entry.is_image or fold_path(entry.path)[: len(fold_path(x.path))] == fold_path(x.path)
            for x in training_directories
        )
        if unlisted or could_be_in_training:
            raise InputError(
                f"{config.file}: no image is found at {entry.path}, of the {entry.split} split; correct or remove it"
            )
    if unresolved:
        logger.warning(f"Skipped: no image is found at {format_list((x.path for x in unresolved), 3)}")
    if unlisted and has_training_entry:
        logger.warning(f"Skipped: {len(unlisted)} labelled images are in no split ({format_list(unlisted, 3)})")
    return {color: x for color, x in splits.items() if x or not has_training_entry}
