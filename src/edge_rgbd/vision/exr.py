"""Read depth from OpenEXR files, as renderers write them. This needs the optional extra `exr`."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np

from edge_rgbd.errors import InputError, explaining_missing_extras, one_line
from edge_rgbd.files import read_bytes
from edge_rgbd.limits import check_limit
from edge_rgbd.vision.depth import MIN_DEPTH_MM

# Channel names that hold depth, in order of preference. Blender's are `ViewLayer.Depth.Z` and `V`.
_CHANNEL_PATTERNS = (r".*depth[^.]*(\.[zvyr])?", "z", r"[^.]*\.z", "[vy]", "r")
# Renderers fill the background with infinity, 1e10, the far clipping distance, or this largest 16-bit float.
_BACKGROUND_MM = 65504
# The file is in metres if more than this fraction of its pixels is too near to be in millimetres.
_MIN_NEAR_FRACTION = 0.001


def read_exr_size(path: Path) -> tuple[int, int]:
    """Return the width and height from the header."""
    return _get_size(_read_parts(path, header_only=True)[0].header)


def read_exr_depth(path: Path, unit_mm: float | None) -> tuple[np.ndarray, float]:
    """Return the depth channel as float32 [H, W] with 0 for the background, and `unit_mm` or the inferred unit.

    Raises:
        InputError: If the file is damaged or too large, or if no single channel holds depth.
        UnavailableError: If OpenEXR is not installed.
    """
    value_count = 0
    for part in _read_parts(path, header_only=True):
        width, height = _get_size(part.header)
        value_count += width * height * len(part.header["channels"])
        check_limit(width * height, "pixels", path)
        check_limit(value_count, "values in an EXR file", path)
        if "deep" in str(part.type()) or not np.array_equal(part.header["dataWindow"], part.header["displayWindow"]):
            raise InputError(f"{path}: deep data, and a dataWindow other than the displayWindow, are not supported")
    channels = {name: x.pixels for part in _read_parts(path, header_only=False) for name, x in part.channels.items()}
    depth = _select_depth_channel(path, channels).astype(np.float32)
    if unit_mm is None:
        unit_mm = 1000 if np.mean((depth > 0) & (depth < MIN_DEPTH_MM)) > _MIN_NEAR_FRACTION else 1
    if unit_mm > 0:
        depth[depth >= _BACKGROUND_MM / max(unit_mm, 1)] = 0
    return depth, unit_mm


def _select_depth_channel(path: Path, channels: dict[str, np.ndarray]) -> np.ndarray:
    matches = ([name for name in channels if re.fullmatch(x, name, re.IGNORECASE)] for x in _CHANNEL_PATTERNS)
    names = next(filter(None, matches), list(channels))
    # Depth in an RGB image is repeated in G and B, or leaves them empty.
    is_color = names == ["R"] and any(
        channels[name].any() and not np.array_equal(channels[name], channels["R"], equal_nan=True)
        for name in channels.keys() & {"G", "B"}
    )
    if len(names) != 1 or is_color:
        raise InputError(f"{path}: expected one depth channel, such as Z, among the channels {', '.join(channels)}")
    return channels[names[0]]


def _read_parts(path: Path, *, header_only: bool) -> list[Any]:
    with explaining_missing_extras():
        import OpenEXR

    stream = io.BytesIO(read_bytes(path, "an image file"))
    try:
        parts = OpenEXR.File(stream, separate_channels=True, header_only=header_only).parts
    except (RuntimeError, ValueError, OverflowError) as error:
        raise InputError(f"{path}: not a readable EXR file ({one_line(error)})") from error
    # OpenEXR omits a part whose pixels it cannot decode.
    if not parts:
        raise InputError(f"{path}: not a readable EXR file (truncated or damaged)")
    return list(parts)


def _get_size(header: dict[str, Any]) -> tuple[int, int]:
    (left, top), (right, bottom) = (map(int, corner) for corner in header["dataWindow"])
    return right - left + 1, bottom - top + 1
