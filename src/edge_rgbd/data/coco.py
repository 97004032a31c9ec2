"""Read a COCO dataset: find its files, and the colour and the depth image that each of their entries refers to."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from edge_rgbd.data.annotated_frames import (
    IMAGE_DIRECTORY,
    AnnotatedFrame,
    build_contents,
    fold_path,
    list_color_files,
    read_displayed_size,
)
from edge_rgbd.data.coco_file import Entry, is_coco_file, read_coco_file
from edge_rgbd.data.samples import Contents
from edge_rgbd.data.split_names import has_contrast, infer_path_splits, infer_sibling_splits, parse_split
from edge_rgbd.errors import InputError
from edge_rgbd.listing import list_files, list_subdirectories
from edge_rgbd.vision.renamed import strip_upload_prefix

_ANNOTATION_DIRECTORY = "annotations"
# Path components that do not distinguish one set of images from another.
_GENERIC_DIRECTORY = re.compile(rf"{IMAGE_DIRECTORY.pattern}|data|default|annotations|\.\.|/")

_Parts = tuple[str, ...]


class _Rank(NamedTuple):
    """The evidence that a directory holds the image of an entry, strongest first."""

    is_stated: bool
    """Whether `file_name` names the directory."""
    split_agreement: int
    """1 if the directory and the COCO file have the same split, -1 if they differ, and 0 if either has none."""
    is_beside_file: bool
    shared_word_count: int
    """How many of the path's directories are words of the COCO file's name."""
    matches_without_generic_directories: bool
    matches_exactly: bool


def find_coco_files(directory: Path, max_depth: int = 2) -> list[Path]:
    """List the COCO files in a directory, and in the directories for annotations and for splits below it."""
    names = [path.name for path in list_subdirectories(directory)] if max_depth else []
    splits = infer_sibling_splits(names)
    searched = (directory / name for name in names if name in splits or name.lower() == _ANNOTATION_DIRECTORY)
    files = sorted(filter(is_coco_file, list_files(directory, ".json")))
    files += [path for child in searched for path in find_coco_files(child, max_depth - 1)]
    if files or len(names) < 2:
        return files
    # Directories with other names are parts of one dataset if each has annotations.
    for name in (name for name in names if name.lower() != "depth"):
        if not (found := find_coco_files(directory / name, max_depth - 1)):
            return []
        files += found
    return files


def find_root(path: Path) -> Path:
    """Return the directory that contains the images of a COCO file, or of a dataset's directory."""
    directory = path.parent if path.is_file() else path
    return directory.parent if directory.name.lower() == _ANNOTATION_DIRECTORY else directory


def read_coco(path: Path) -> Contents:
    """List the boxes of one COCO file, or of all in a directory."""
    root = find_root(path)
    depth_by_color = list_color_files(root)
    files = [path] if path.is_file() else find_coco_files(path)
    index = _ImageIndex(root, depth_by_color)
    entries_by_color, missing = index.resolve_files(files)
    if path.is_file() and not all(index.is_own_image(path, color) for color in entries_by_color):
        # These images may be namesakes that another file describes.
        entries_by_color, missing = index.resolve_files(list(dict.fromkeys([path, *find_coco_files(root)])))
    if not any(index.splits[entry.file] for entries in entries_by_color.values() for entry in entries):
        infer_path_splits({color.parent for color in entries_by_color}, root, strict=True)
    frames = []
    for color, entries in entries_by_color.items():
        entries = [entry for entry in entries if entry.file in files and entry.boxes]
        # Two files may describe the same objects, as COCO's own files of instances and of keypoints do.
        if boxes := list(dict.fromkeys(box for entry in entries for box in entry.boxes)):
            splits = {y for x in entries if (y := index.splits[x.file])} or set(
                filter(None, [index.splits[color.parent]])
            )
            orientation = max(_read_box_orientation(entry, color) for entry in entries)
            frames.append(AnnotatedFrame(color, depth_by_color[color], splits, boxes, orientation))
    missing = [entry for entry in missing if entry.file in files]
    return build_contents(frames, ((label, f"{x.file_name} of {x.file.name}") for x in missing for label, _ in x.boxes))


def _read_box_orientation(entry: Entry, color: Path) -> int:
    """Return the EXIF orientation under which the boxes were drawn. Raise `InputError` if the stated size is wrong."""
    (width, height), orientation = read_displayed_size(color)
    stated_size = entry.width or width, entry.height or height
    if stated_size == (width, height):
        return orientation
    if orientation > 4 and stated_size == (height, width):
        # Label Studio states the stored size, although its boxes are on the displayed image.
        if entry.is_label_studio:
            return orientation
        if all(box.x + box.width <= height + 1 and box.y + box.height <= width + 1 for _, box in entry.boxes):
            return 1
    raise InputError(
        f"{entry.file}: its boxes for {color} are for {stated_size[0]}x{stated_size[1]} pixels, but that image has "
        f"{width}x{height}{f' under its EXIF orientation {orientation}' if orientation > 1 else ''}"
    )


def _drop_generic(directories: Iterable[str]) -> _Parts:
    return tuple(name for name in directories if not _GENERIC_DIRECTORY.fullmatch(name.lower()))


class _ImageIndex:
    """Resolves each `file_name`, which may lack its directories or have those of another machine.

    Attributes:
        splits: The split that the name of each image directory, and of each resolved COCO file, denotes.
    """

    def __init__(self, root: Path, colors: dict[Path, Path | None]) -> None:
        self._root, self._depth_by_color = root, colors
        self.splits = infer_path_splits({color.parent for color in colors}, root)
        self._colors = defaultdict[str, dict[Path, Path]](dict)
        for color in colors:
            self._colors[fold_path(color.name)[0]][color.parent] = color
        # Thousands of scenes may have images of the same name, so directories are also indexed by their suffixes.
        self._directories = defaultdict[_Parts, list[Path]](list)
        for directory in self.splits:
            key = _drop_generic(fold_path(directory.relative_to(root)))
            for start in range(len(key)):
                self._directories[key[start:]].append(directory)

    def is_own_image(self, file: Path, color: Path) -> bool:
        """Return whether an image is in a directory of the COCO file's split, or in none that has a specific name."""
        if split := self.splits[color.parent]:
            return split == parse_split(file.stem)
        return not _drop_generic(color.parent.relative_to(self._root).parts)

    def resolve_files(self, files: list[Path]) -> tuple[dict[Path, list[Entry]], list[Entry]]:
        """Return the entries that refer to each colour file, and those whose image is missing."""
        stem_splits = infer_path_splits((file.with_suffix("") for file in files), self._root, strict=True)
        self.splits |= {file: stem_splits[file.with_suffix("")] for file in files}
        entries = [entry for file in files for entry in read_coco_file(file)]
        groups = defaultdict(list)
        for entry in entries:
            groups[entry.file, fold_path(entry.file_name)[:-1]].append(entry)
        resolved = dict(item for (_, stated), group in groups.items() for item in self._resolve_group(stated, group))
        claims, missing = defaultdict(list), [entry for entry in entries if entry not in resolved]
        for entry in (entry for entry in entries if entry in resolved):
            rank, color = resolved[entry]
            claims[color].append((rank, entry))

        # Of the entries that resolve to one image, some may describe a missing namesake of it.
        entries_by_color = defaultdict[Path, list[Entry]](list)
        for color, ranked_entries in claims.items():
            best_rank, owner = max(ranked_entries, key=lambda claim: claim[0])
            # Two files may divide the images of one split's directory, but that split must then have a file.
            has_own_file = self.splits[color.parent] in stem_splits.values()
            for rank, entry in ranked_entries:
                is_other_split = has_contrast(self.splits[x.file] for x in (entry, owner))
                is_same_file, is_copy = entry.file == owner.file, set(entry.boxes) <= set(owner.boxes)
                is_outranked = rank < best_rank and (is_same_file or not rank.is_stated)
                is_foreign = not rank.is_stated and rank.split_agreement < 0 and not has_own_file
                if is_foreign or (is_outranked and (is_other_split or not is_copy)):
                    missing.append(entry)
                elif not is_copy and owner.boxes and (is_same_file or (is_other_split and not rank.is_stated)):
                    raise InputError(
                        f"{owner.file_name} of {owner.file} and {entry.file_name} of {entry.file} have "
                        f"different boxes, but both resolve to {color}; give each file_name its directory"
                    )
                else:
                    entries_by_color[color].append(entry)
        return entries_by_color, missing

    def _resolve_group(self, stated: _Parts, entries: list[Entry]) -> Iterator[tuple[Entry, tuple[_Rank, Path]]]:
        """Yield the rank and the colour file of the entries of one file that state the same directories."""
        candidates = [self._find_namesakes(entry.file_name) for entry in entries]
        key = _drop_generic(stated)
        if named := next(filter(None, (self._directories.get(key[start:]) for start in range(len(key)))), None):
            candidates = [{x: found[x] for x in named if x in found} for found in candidates]
        directories = {directory for found in candidates for directory in found}
        ranks = {x: rank for x in directories if (rank := self._rank_directory(x, stated, entries[0].file))}
        rejected = directories - ranks.keys()
        # A directory that loses for one name holds the namesakes of another set, so it is not used for any name.
        for competitors in (found.keys() & ranks.keys() for found in candidates if len(found) > 1):
            best_rank = max((ranks[directory] for directory in competitors), default=None)
            rejected.update(directory for directory in competitors if ranks[directory] != best_rank)
        for entry, found in zip(entries, candidates, strict=True):
            colors = sorted(color for directory, color in found.items() if directory not in rejected)
            if entry.boxes and len({self._depth_by_color[color] or color for color in colors}) > 1:
                raise InputError(
                    f"{entry.file}: {entry.file_name} could be {colors[0]} or {colors[1]}; give its directory too"
                )
            if colors:
                yield entry, (ranks[colors[0].parent], colors[0])

    def _find_namesakes(self, file_name: str) -> dict[Path, Path]:
        name = PurePosixPath(*fold_path(file_name)).name
        return self._colors.get(name) or self._colors.get(strip_upload_prefix(name), {})

    def _rank_directory(self, directory: Path, stated: _Parts, file: Path) -> _Rank | None:
        """Return how well a directory fits the `stated` ones, or None if they contradict it."""
        actual, file_parts = (fold_path(x.relative_to(self._root)) for x in (directory, file.parent))
        actual_key, stated_key, file_key = map(_drop_generic, (actual, stated, file_parts))
        is_beside_file = actual_key[: len(file_key)] == file_key
        keys = [actual_key, actual_key[len(file_key) :]] if is_beside_file else [actual_key]
        if not any(all(a == b for a, b in zip(key[::-1], stated_key[::-1], strict=False)) for key in keys):
            return None
        split, file_split, stem = self.splits[directory], self.splits[file], fold_path(file.stem)[0]
        is_located = bool(stated_key and actual_key) and stated_key[-len(actual_key) :] == actual_key
        return _Rank(
            is_located or (bool(stated_key) and stated_key in keys),
            0 if None in (split, file_split) else 1 if split == file_split else -1,
            bool(file_key) and is_beside_file,
            sum(bool(re.search(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", stem)) for name in actual_key),
            stated_key in keys,
            actual in (stated, file_parts + stated),
        )
