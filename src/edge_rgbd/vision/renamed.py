"""Recover the original names of colour images that annotation tools renamed, so that their depth files are found."""

import re
from pathlib import Path
from urllib.parse import unquote

from edge_rgbd.errors import InputError
from edge_rgbd.files import read_text
from edge_rgbd.listing import find_entry

ROBOFLOW_HINT = "Export it from Roboflow without resizing, cropping, tiling or augmentation"

# Roboflow exports `NAME.png` as `NAME_png.rf.HASH.jpg`, and appends such a suffix again after each upload.
_ROBOFLOW_SUFFIX = re.compile(r"(([_-](png|jpe?g|bmp|tiff?|ppm))*[._-]rf[.-][0-9a-z]{16,})+$")
# Roboflow replaces the decimal point of a timestamp.
_ROBOFLOW_TIMESTAMP = re.compile(r"^(\d{10})[-_](\d{3,})$")
_ROBOFLOW_GEOMETRIC_STEP = re.compile(r"(?im)^\* (.*\b(flip|rotations?|crop|shear|tile|tiling|mosaic|isolate)\b.*)")
# Label Studio prepends 8 hexadecimal digits and `-` to an upload, or `__` to a stored file. A date is no such prefix.
_LABEL_STUDIO_PREFIX = re.compile(r"^(?!(19|20)\d\d[01]\d[0-3]\d)[0-9a-f]{8}(-|__)(?=.)")
# Converters append the new file extension to the old one.
_INNER_EXTENSION = re.compile(r"\.(png|jpe?g|bmp|tiff?|ppm)$")


def is_roboflow_export(path: Path) -> bool:
    """Return whether Roboflow named this file."""
    return bool(_ROBOFLOW_SUFFIX.search(path.stem.lower()))


def strip_upload_prefix(stem: str) -> str:
    """Remove Label Studio's hash and URL encoding from a file stem."""
    return unquote(_LABEL_STUDIO_PREFIX.sub("", stem))


def restore_stem(stem: str) -> str:
    """Return the lower-case stem that an image had before Roboflow or Label Studio renamed it."""
    stem, suffix_count = _ROBOFLOW_SUFFIX.subn("", strip_upload_prefix(stem.lower()))
    return _ROBOFLOW_TIMESTAMP.sub(r"\1.\2", stem) if suffix_count else _INNER_EXTENSION.sub("", stem)


def check_roboflow_steps(root: Path) -> None:
    """Raise `InputError` if the README of the Roboflow export at or above `root` lists a step that moves pixels."""
    readme = next(filter(None, (find_entry(x, "readme.roboflow.txt") for x in (root, root.parent))), None)
    if readme and (step := _ROBOFLOW_GEOMETRIC_STEP.search(read_text(readme, "a settings file"))):
        raise InputError(
            f"{readme}: after the step {step[1].strip()!r}, the colour images do not match their depth. {ROBOFLOW_HINT}"
        )
