"""Match each colour image file below a directory with its depth image file, by their names and directories."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from edge_rgbd.errors import InputError
from edge_rgbd.listing import get_natural_key, walk_files
from edge_rgbd.vision.loose_pairs import Name, find_auxiliary_files, match_loosely
from edge_rgbd.vision.renamed import check_roboflow_steps, is_roboflow_export, restore_stem

COLOR_SUFFIXES = ("png", "jpg", "jpeg", "bmp", "tif", "tiff", "ppm")
DEPTH_SUFFIXES = ("png", "pgm", "tif", "tiff", "npy", "exr")
# Directory names that say which kind of image, colour or depth, is inside.
KIND_DIRECTORIES = ("rgb", "color", "colour", "depth")

# Image formats that cannot be read. They are recognised so that such files can be reported.
_UNSUPPORTED_SUFFIXES = ("avif", "dng", "gif", "heic", "heif", "jfif", "jp2", "jxl", "pfm", "pnm", "webp")
_IMAGE_SUFFIXES = {*COLOR_SUFFIXES, *DEPTH_SUFFIXES, *_UNSUPPORTED_SUFFIXES}
_FILE_NAME = re.compile(r"(?P<stem>.*?)([_-](rgb|colou?r))?(?P<depth>[_-]depth)?\.(?P<suffix>[^.]*)", re.DOTALL)

_Directories = tuple[str, ...]


@dataclass(frozen=True)
class Matches:
    """The images below a directory, sorted into pairs and leftovers. Each is keyed by the name of its pair.

    Attributes:
        pairs: The colour file and the depth file of each pair.
        lone: Colour files that have no depth file, and depth files that have no colour file. A pair's masks and
            previews are left out.
        unreadable: Broken symbolic links, and images that exist only in an unsupported format.
    """

    pairs: dict[Name, tuple[Path, Path]]
    lone: dict[Name, Path]
    unreadable: dict[Name, Path]


def describe_missing_depth(color: Path) -> str:
    """Name the depth file that a colour file lacks, for an error message."""
    stem = re.sub(r"[_-](rgb|colou?r)$", "", restore_stem(color.stem))
    return f"{stem}_depth.png or depth/{stem}.png for {color}"


class _Image(NamedTuple):
    """An image file, with its name in lower case and split into parts. `directories` leads to it from the root."""

    directories: _Directories
    path: Path
    stem: str
    suffix: str
    has_depth_ending: bool

    def get_name_and_kind(self, ordinary: set[_Directories], start: int = 0) -> tuple[Name, bool]:
        """Return the name that this file shares with the other file of its pair, and whether it is depth.

        The first `start` directories are ignored. A directory in `ordinary` stays in the name even if it is called
        `rgb` or `depth`.
        """
        kept, is_depth = [], self.has_depth_ending
        for end, directory in enumerate(self.directories[start:], start + 1):
            if directory.lower() not in KIND_DIRECTORIES or self.directories[:end] in ordinary:
                kept.append(directory)
            elif directory.lower() == "depth":
                is_depth = True
        return (*kept, self.stem), is_depth


def match_files(root: Path, *, unique_at_top: bool = True) -> Matches:
    """Match `NAME` or `NAME_rgb` with `NAME_depth`, and `rgb/NAME` with `depth/NAME`, anywhere below `root`.

    Files that are left over are then matched by the other names in `loose_pairs`, or by the timestamps in their names.

    Raises:
        InputError: If two files are the same image, because their names differ only in case or file type. If
            `unique_at_top` is false, that is allowed for files directly in `root`.
    """
    images, unreadable = [], {}
    for directories, path in walk_files(root):
        if (parts := _FILE_NAME.fullmatch(path.name.lower())) and parts["suffix"] in _IMAGE_SUFFIXES:
            images.append(_Image(directories, path, parts["stem"], parts["suffix"], bool(parts["depth"])))
        elif not path.exists():
            unreadable[(*directories, path.name)] = path

    ordinary = _find_ordinary_directories(images)
    colors: dict[Name, Path] = {}
    depths: dict[Name, Path] = {}
    # An EXR file is used only if the same depth exists in no other format.
    for image in sorted(images, key=lambda image: image.suffix == "exr"):
        name, is_depth = image.get_name_and_kind(ordinary)
        if image.suffix not in (DEPTH_SUFFIXES if is_depth else COLOR_SUFFIXES):
            unreadable.setdefault(name, image.path)
            continue
        other = (depths if is_depth else colors).setdefault(name, image.path)
        is_alternative = image.suffix == "exr" and other.suffix.lower() != ".exr"
        if other is not image.path and not is_alternative and (image.directories or unique_at_top):
            raise InputError(
                f"{other} and {image.path} are two files for one image, because case and file type are ignored; "
                "rename or remove one"
            )
    pairs = {name: (color, depths[name]) for name, color in colors.items() if name in depths}
    left_over = [image for image in images if image.get_name_and_kind(ordinary)[0] not in pairs]
    color_files, depth_files = ([x.path for x in left_over if x.suffix in y] for y in (COLOR_SUFFIXES, DEPTH_SUFFIXES))
    if loose_pairs := match_loosely(root, color_files, depth_files, pairs.keys()):
        if any(is_roboflow_export(color) and not is_roboflow_export(depth) for color, depth in loose_pairs.values()):
            check_roboflow_steps(root)
        pairs = dict(sorted((pairs | loose_pairs).items(), key=lambda pair: tuple(map(get_natural_key, pair[0]))))
    paired = {path for pair in pairs.values() for path in pair}
    if left_over:
        paired.update(find_auxiliary_files(root, (image.path for image in left_over), pairs.keys()))
    readable = colors | depths
    return Matches(
        pairs=pairs,
        lone={name: path for name, path in readable.items() if path not in paired},
        unreadable={name: path for name, path in unreadable.items() if name not in readable and path not in paired},
    )


def _find_ordinary_directories(images: list[_Image]) -> set[_Directories]:
    """Find the directories that are named like `rgb` or `depth`, but do not say which kind of image is inside.

    An example is the directory of a class that is called `Color`.
    """
    below: dict[_Directories, list[_Image]] = defaultdict(list)
    for image in images:
        for end, directory in enumerate(image.directories, 1):
            if directory.lower() in KIND_DIRECTORIES:
                below[image.directories[:end]].append(image)

    # A directory that is in both `rgb/` and `depth/`, beside directories with other names, is ordinary like those.
    # An example is `rgb/Color/` and `depth/Color/`, beside `rgb/mug/` and `depth/mug/`.
    with_other_names = {
        image.directories[:end]
        for image in images
        for end, directory in enumerate(image.directories)
        if directory.lower() not in KIND_DIRECTORIES and image.directories[:end] in below
    }
    nested = [directories for directories in below if directories[:-1] in with_other_names]
    sides = {(directories[:-2], directories[-1], directories[-2].lower() == "depth") for directories in nested}
    ordinary = {
        directories
        for directories in nested
        if (directories[:-2], directories[-1], directories[-2].lower() != "depth") in sides
    }
    # A directory that holds both files of a pair is ordinary too, because it does not separate colour from depth.
    for directories in sorted(below, key=len, reverse=True):
        names_and_kinds = {
            (name, is_depth)
            for image in below[directories]
            for name, is_depth in [image.get_name_and_kind(ordinary, len(directories))]
            if image.suffix in (DEPTH_SUFFIXES if is_depth else COLOR_SUFFIXES)
        }
        if any((name, not is_depth) in names_and_kinds for name, is_depth in names_and_kinds):
            ordinary.add(directories)
    return ordinary
