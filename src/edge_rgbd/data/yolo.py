"""Read boxes in the YOLO format, with a depth image for each colour image.

Each image has a label file, beside it or at the same path under `labels`. Each line holds a class number, and then a
box's centre and size, or the corners of a polygon or an oriented box, as fractions of the displayed image's size.
CVAT appends the id of the object's track.
"""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from edge_rgbd.data.annotated_frames import (
    LABEL_DIRECTORY,
    AnnotatedFrame,
    build_contents,
    get_image_key,
    list_color_files,
    read_displayed_size,
)
from edge_rgbd.data.samples import Contents
from edge_rgbd.data.yolo_config import (
    DETECTION_BYTES,
    ROBOFLOW_NAMES,
    YAML_SUFFIXES,
    Config,
    read_config,
    resolve_splits,
)
from edge_rgbd.errors import InputError
from edge_rgbd.files import read_prefix, read_text
from edge_rgbd.limits import FILE_BYTES
from edge_rgbd.listing import find_entry, list_files, list_subdirectories, walk_files
from edge_rgbd.vision.crops import Box
from edge_rgbd.vision.renamed import strip_upload_prefix

_NAME_LISTS = ("classes.txt", "obj.names", "classes.names")
_LABEL_LINE = re.compile(r"\d+(\.0*)?([\s,;]+[-+.\deE]+){4}")

# A label, and the left, top, right and bottom of its box as fractions of the image.
_RelativeBox = tuple[str, list[float]]


def find_config_file(directory: Path) -> Path | None:
    """Return the file that names a YOLO dataset's classes, or None if this directory is no such dataset.

    Raises:
        InputError: If there are YOLO labels, but no file or several files name their classes.
    """
    label_directory = next((x for x in list_subdirectories(directory) if LABEL_DIRECTORY.fullmatch(x.name)), None)
    yaml_files = list(filter(_has_names_key, list_files(directory, *YAML_SUFFIXES)))
    name_lists = (find_entry(x, *_NAME_LISTS) for x in (directory, label_directory) if x)
    files = (
        [path for path in yaml_files if path.stem.lower() == "data"]
        or yaml_files
        or list(filter(None, name_lists))[:1]
        or list_files(directory, ".names")
        or sorted(directory.glob(f"*/{ROBOFLOW_NAMES}"))[:1]
    )
    roots = [label_directory or directory] if files or label_directory else []
    with suppress(InputError):
        roots += read_config(files[0]).roots if yaml_files else []
    if not any(_is_label_file(path) for root in roots for _, path in walk_files(root)):
        return None
    if not files:
        raise InputError(f"{directory}: it has YOLO labels, but no data.yaml or classes.txt that names their classes")
    if files[1:]:
        raise InputError(f"{directory}: both {files[0].name} and {files[1].name} name classes; give the path of one")
    return files[0]


def _has_names_key(path: Path) -> bool:
    # Without the zero bytes, this also recognises a file in UTF-16, so that the user is told to save it as UTF-8.
    content = read_prefix(path, FILE_BYTES["a settings file"]).replace(b"\0", b"")
    return bool(re.search(rb"(?im)(^|\r)[^\w\r\n#]*names\W?\s*:", content))


def _is_label_file(path: Path) -> bool:
    is_text = path.suffix.lower() == ".txt" and path.is_file()
    return is_text and bool(_LABEL_LINE.match(read_prefix(path, DETECTION_BYTES).decode("utf-8-sig", "ignore").strip()))


def read_yolo(config: Config) -> Contents:
    """List the boxes of the dataset that `config` describes."""
    depth_by_color = {x: y for root in config.roots for x, y in list_color_files(root).items()}
    colors_by_key = defaultdict(list)
    for color in depth_by_color:
        colors_by_key[get_image_key(color)].append(color)
    label_files, missing = dict[Path, tuple[Path, list[_RelativeBox]]](), list[tuple[str, str]]()
    for directories, path in (file for root in config.roots for file in walk_files(root)):
        if path.suffix.lower() != ".txt" or path.name.lower() in _NAME_LISTS:
            continue
        *parents, stem = get_image_key(path)
        colors = colors_by_key.get((*parents, stem)) or colors_by_key.get((*parents, strip_upload_prefix(stem)))
        if colors:
            color, boxes = _select_image(path, colors), _read_boxes(path, config)
            other_path, other_boxes = label_files.setdefault(color, (path, boxes))
            if other_boxes != boxes:
                raise InputError(f"{other_path} and {path} give different boxes for {color}; remove one")
        elif any(map(LABEL_DIRECTORY.fullmatch, directories)):
            missing += [(label, f"the image of {path}") for label, _ in _read_boxes(path, config)]
    frames = []
    labelled = {color: boxes for color, (_, boxes) in label_files.items() if boxes}
    for color, splits in resolve_splits(config, depth_by_color, labelled).items():
        size, orientation = read_displayed_size(color)
        pixel_boxes = [(label, _convert_to_pixels(corners, *size)) for label, corners in labelled[color]]
        frames.append(AnnotatedFrame(color, depth_by_color[color], splits, pixel_boxes, orientation))
    return build_contents(frames, missing)


def _select_image(label_file: Path, colors: list[Path]) -> Path:
    """Choose among the images with a label file's key: the one beside it, or else the one under `images`."""
    if len(colors) > 1:
        directory = Path(*("images" if LABEL_DIRECTORY.fullmatch(x) else x for x in label_file.parent.parts))
        preferred = [color for color in colors if color.parent in (label_file.parent, directory)]
        if len(preferred) != 1:
            raise InputError(f"{label_file} could describe {colors[0]} or {colors[1]}; rename or remove one")
        return preferred[0]
    return colors[0]


def _read_boxes(path: Path, config: Config) -> list[_RelativeBox]:
    boxes, track_ids = [], set[str]()
    for line_number, line in enumerate(read_text(path, "a label file").replace(";", " ").splitlines(), 1):
        # A comma separates the numbers if nothing else does. Otherwise it is a decimal mark.
        if not (cells := line.replace(",", "." if line.split()[1:] and "." not in line else " ").split()):
            continue
        if config.has_keypoints:
            del cells[5:]
        elif len(cells) > 5 and len(cells) % 2 == 0:
            # Tools other than CVAT put an angle here, which would change the box.
            if not (config.has_cvat_layout and cells[-1].isdecimal() and cells[-1] not in track_ids):
                raise InputError(
                    f"{path}, line {line_number}: the last value may be an angle, a confidence or a track id; remove "
                    "it, or give a rotated box as four corners. Track ids are read only with CVAT's own data.yaml"
                )
            track_ids.add(cells.pop())
        try:
            index, *values = map(float, cells)
        except ValueError:
            index, values = 0, []
        if len(values) < 4 or len(values) % 2 or not all(-0.5 < value < 1.5 for value in values):
            raise InputError(
                f"{path}, line {line_number}: expected a class's number, and then only a box's centre, width and "
                "height, or a polygon's corners, from 0 to 1"
            )
        if not (label := config.names.get(f"{index:g}")):
            raise InputError(f"{path}, line {line_number}: there is no name for the class {index:g}")
        if len(values) == 4:
            x, y, width, height = values
            values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        boxes.append((label, [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]))
    return boxes


def _convert_to_pixels(corners: list[float], width: int, height: int) -> Box:
    left, top, right, bottom = (round(x * size) for x, size in zip(corners, (width, height) * 2, strict=True))
    return Box(left, top, right - left, bottom - top)
