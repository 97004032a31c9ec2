"""Match colour and depth files under the other names that public datasets, capture tools and annotation tools use.

Examples are `color_0.png` with `depth_0.npy`, `frame-0.color.png` with `frame-0.depth.png`, `image/0.jpg` with
`depth/0.png`, and TUM's files, which are each named by their own timestamp.
"""

import re
import statistics
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import pairwise, product
from pathlib import Path

from edge_rgbd.errors import InputError
from edge_rgbd.vision.renamed import ROBOFLOW_HINT, is_roboflow_export, restore_stem

# The name that both files of a pair share: their directories, without those such as `rgb` and `depth`, and their stem.
Name = tuple[str, ...]


def _compile_word(pattern: str) -> re.Pattern[str]:
    # The turntable convention appends `crop` without a separator, as in `NAME_depthcrop.png`.
    return re.compile(rf"(?<![a-z])(?:{pattern})(?![a-z])|(?<![a-z])(?:{pattern})(?=crop$)")


_DEPTH = _compile_word(
    r"((aligned|registered)[_ -]?)?depths?"
    r"([_ -]?(maps?|images?|imgs?|png|npy|exr|registered|aligned|to[_-](colou?r|rgb)))?"
)
_COLOR = _compile_word(r"(rgbs?|colou?rs?)([_ -]?(images?|imgs?))?|(jpeg)?images?|imgs?")
# These words denote colour only where they replace the word `depth`, as in `frame0.jpg` beside `depth0.png`.
_FILLER = _compile_word("frames?|left")
# Images that belong to a pair, but are neither colour nor depth.
_AUXILIARY = _compile_word(
    r"(seg)?masks?(_visib)?|labels?|seg(mentations?)?|instances?|semantics?|annotations?|normals?|coords?|nocs"
    r"|ir|infra(red)?|conf(idence)?|preview|vis|colou?rized|colou?rmap|right"
)
# The directories into which annotation tools sort colour images. Group 1 identifies the split.
_EXPORT_DIRECTORY = re.compile(r"(?:obj_)?(train|val|test)(?:ing|id|idation)?(?:\d{4}|_data)?|default|data", re.I)
_SEPARATORS = re.compile(r"[\s._-]+")
# A timestamp is seconds with a fraction, or a whole number of milliseconds, microseconds or nanoseconds since 1970.
_TIMESTAMP = re.compile(r"\d+\.\d{3,}|\d{13}|\d{16}|\d{19}")
# Two timestamps match within this fraction of the frame period, which allows for jitter, and within the maximum.
_TOLERANCE_PERIODS, _MAX_TOLERANCE_S = 0.6, 0.05
_DEFAULT_PERIOD_S = 1 / 30


def match_loosely(
    root: Path, color_files: Iterable[Path], depth_files: Iterable[Path], paired_names: Collection[Name]
) -> dict[Name, tuple[Path, Path]]:
    """Return the colour and the depth file of each pair, by the pair's name.

    Args:
        root: The directory that contains the files.
        color_files: The unpaired files whose format can hold colour.
        depth_files: The unpaired files whose format can hold depth.
        paired_names: The names of the pairs that have been found already.

    Raises:
        InputError: If two files could be the same image of a pair.
    """
    colors = {path: _get_directories(root, path) for path in color_files if not is_named_depth(root, path)}
    depths = {x: _get_name(_get_directories(root, x), x.stem) for x in depth_files if is_named_depth(root, x)}
    pairs = dict[Name, tuple[Path, Path]]()
    # Later passes undo what annotation tools do to colour images: rename them, and move them to a split's directory.
    for directory_mode, restores_stem in product(("exact", "same split", "no split"), (False, True)):
        if not depths:
            break
        known_names = {*paired_names, *pairs}
        # Files have not moved if their directory has pairs. A namesake elsewhere is then another frame.
        settled = set() if directory_mode == "exact" else {name[:-1] for name in paired_names}
        names = {
            path: _get_name(x, restore_stem(path.stem) if restores_stem else path.stem) for path, x in colors.items()
        }
        colors_by_key, depths_by_key = defaultdict[Name, list[Path]](list), defaultdict[Name, list[Path]](list)
        for files, files_by_key in ((names, colors_by_key), (depths, depths_by_key)):
            for path, name in files.items():
                if name not in known_names and name[:-1] not in settled:
                    directories = _normalise_directories(name[:-1], directory_mode, is_color=files is names)
                    stem = _strip_punctuation(name[-1]) if restores_stem else name[-1]
                    files_by_key[(*directories, stem)].append(path)
        partners = {key: key for key in colors_by_key if key in depths_by_key}
        partners |= _match_timestamps(
            colors_by_key.keys() - partners.keys(), depths_by_key.keys() - partners.keys(), known_names | set(partners)
        )
        for color_key, depth_key in partners.items():
            color, depth = _select_file(colors_by_key[color_key]), _select_file(depths_by_key[depth_key])
            pairs[names[color]] = color, depth
            del colors[color]
            for path in depths_by_key[depth_key]:
                del depths[path]
        if directory_mode == "exact":
            paired_names = {*paired_names, *pairs}
    return pairs


def find_auxiliary_files(root: Path, files: Iterable[Path], paired_names: Collection[Name]) -> Iterator[Path]:
    """Yield the files that are a mask, a preview or the like of one of these pairs."""
    known_names = {(*name[:-1], _normalise_stem(name[-1])) for name in paired_names}
    for path in files:
        directories = _get_directories(root, path)
        kept = tuple(name for name in directories if _normalise_stem(_AUXILIARY.sub("", name.lower())))
        stem, word_count = _AUXILIARY.subn("", path.stem.lower())
        if word_count or kept != directories:
            *parents, stem = _get_name(kept, stem)
            # A mask of one object is often named by its frame and a number.
            if (*parents, stem) in known_names or (*parents, stem.rpartition("_")[0]) in known_names:
                yield path


def is_named_depth(root: Path, path: Path) -> bool:
    """Return whether a file's name, or one of its directories below `root`, says that it holds depth."""
    directories = _get_directories(root, path)
    return any(_DEPTH.fullmatch(name.lower()) for name in directories) or bool(_DEPTH.search(path.stem.lower()))


def _get_directories(root: Path, path: Path) -> tuple[str, ...]:
    return path.parts[len(root.parts) : -1]


def _get_name(directories: tuple[str, ...], stem: str) -> Name:
    """Return a file's name without the words that say whether it holds colour or depth."""
    kept = (name for name in directories if not (_DEPTH.fullmatch(name.lower()) or _COLOR.fullmatch(name.lower())))
    return (*kept, _normalise_stem(_DEPTH.sub("", stem.lower())))


def _normalise_stem(stem: str) -> str:
    stem = _FILLER.sub("", _COLOR.sub("", stem)).strip(" ._-")
    return stem if _TIMESTAMP.fullmatch(stem) else _SEPARATORS.sub("_", stem)


def _strip_punctuation(stem: str) -> str:
    return stem if _TIMESTAMP.fullmatch(stem) else re.sub(r"[\W_]+", "_", stem).strip("_")


def _normalise_directories(directories: Name, mode: str, *, is_color: bool) -> Iterator[str]:
    for name in directories:
        if mode == "exact" or not (match := _EXPORT_DIRECTORY.fullmatch(name)):
            yield name
        elif match[1] and not (is_color and mode == "no split"):
            yield match[1].lower()


def _select_file(candidates: list[Path]) -> Path:
    """Return the only candidate for one image of a pair. An EXR file counts only if there is no other."""
    first, *others = [path for path in candidates if path.suffix.lower() != ".exr"] or candidates
    if others and is_roboflow_export(first):
        raise InputError(
            f"{first} and {others[0]} are augmented copies or namesakes, so one depth file cannot match both. "
            f"{ROBOFLOW_HINT}"
        )
    if others:
        raise InputError(f"{first} and {others[0]} could both be the same image of a pair; rename or remove one")
    return first


def _match_timestamps(colors: Iterable[Name], depths: Iterable[Name], paired_names: Iterable[Name]) -> dict[Name, Name]:
    """Pair names that are timestamps, within each directory. The closest go first, and each is used only once."""
    streams = defaultdict[Name, list[list[tuple[float, Name]]]](lambda: [[], [], []])
    for index, names in enumerate((colors, depths, paired_names)):
        for name in (name for name in names if _TIMESTAMP.fullmatch(name[-1])):
            seconds = float(name[-1]) / (1 if "." in name[-1] else 10 ** (len(name[-1]) - 10))
            streams[name[:-1]][index].append((seconds, name))
    partners, used_depths = dict[Name, Name](), set[Name]()
    for color_times, depth_times, paired_times in (map(sorted, times) for times in streams.values()):
        # Paired frames count towards the period, or a dropped colour image and a dropped depth image could match.
        periods_s = [
            statistics.median(later - earlier for (earlier, _), (later, _) in pairwise(times))
            for times in (sorted(color_times + paired_times), sorted(depth_times + paired_times))
            if len(times) > 1
        ]
        tolerance_s = min(_TOLERANCE_PERIODS * min(periods_s, default=_DEFAULT_PERIOD_S), _MAX_TOLERANCE_S)
        candidates = []
        for seconds, name in color_times:
            index = bisect_left(depth_times, (seconds, name))
            candidates += [(abs(seconds - x), name, other) for x, other in depth_times[max(index - 1, 0) : index + 1]]
        for gap_s, name, other in sorted(candidates):
            if gap_s <= tolerance_s and name not in partners and other not in used_depths:
                partners[name] = other
                used_depths.add(other)
    return partners
