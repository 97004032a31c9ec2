"""Convert depth to millimetres and validate it, whether it comes from a file, a camera or a caller.

A reading is a pixel with a valid depth. Cameras mark the other pixels with 0, a negative value, NaN, infinity or 65535.
"""

import numpy as np

from edge_rgbd.errors import InputError

# The largest 16-bit value, which some cameras use to mark a missing reading.
SATURATED = 65535
# An image with readings on a smaller fraction of its pixels counts as having no depth, as when the lens is covered.
_MIN_READING_FRACTION = 0.02

# No depth camera measures closer than this, so smaller values must be in metres.
MIN_DEPTH_MM = 30
# A Kinect v1's raw disparity stays below the first value, and marks a missing reading with the second.
_DISPARITY_LIMIT, _MISSING_DISPARITY = 1100, 2047
# Depth whose two bytes are swapped has values far above this, so the byte order is checked only if a value exceeds it.
_BYTE_SWAP_CHECK_ABOVE = 8192
_DISPARITY_MESSAGE = (
    "this depth is a Kinect's raw 11-bit disparity, not millimetres; capture in libfreenect's DEPTH_REGISTERED mode "
    "(--source kinect does), or choose the registered --depth-topic"
)


def to_millimetres(stored: np.ndarray, unit_mm: float | None) -> np.ndarray:
    """Convert stored depth to float32 [H, W] millimetres, with 0 for no reading.

    Args:
        stored: The depth image, as a file or a message holds it.
        unit_mm: The size of one depth unit, in millimetres. If it is None, floating-point depth that is mostly under 30
            is read as metres, and all other depth as millimetres.

    Raises:
        InputError: If the unit is out of range, or the image is not metric depth in that unit.
    """
    if unit_mm is not None and not 0 < unit_mm <= 1000:
        raise InputError(f"the depth unit is {unit_mm} mm; expected more than 0 and at most 1000")
    # An image library may have saved the one channel as three equal ones, or with alpha.
    if stored.ndim == 3 and stored.shape[2] in (1, 3, 4) and (stored[..., 1:3] == stored[..., :1]).all():
        stored = stored[..., 0]
    if stored.dtype.itemsize == 1 or stored.ndim != 2 or stored.dtype.kind not in "uif" or not stored.size:
        raise InputError(
            f"{8 * stored.dtype.itemsize}-bit data of shape {stored.shape} is a preview for display, not depth; "
            "save the camera's depth as one channel of 16-bit integers or floats"
        )
    depth = without_invalid(stored)
    # Check for raw disparity and swapped bytes before scaling, so that no choice of unit can hide them.
    _check_encoding(depth)
    if unit_mm is None:
        unit_mm = 1000 if stored.dtype.kind == "f" and _looks_like_metres(depth) else 1
    if unit_mm != 1:
        depth *= unit_mm
        # The value 65535 for a missing reading may have been converted to metres along with the readings.
        depth[np.abs(depth - SATURATED) < 0.1] = 0
    _check_scale(depth)
    return depth


def check_depth(depth_mm: np.ndarray) -> None:
    """Raise `InputError` if an image from `without_invalid` holds something other than millimetres."""
    _check_encoding(depth_mm)
    _check_scale(depth_mm)


def _check_scale(depth_mm: np.ndarray) -> None:
    if _looks_like_metres(depth_mm) and has_readings(depth_mm):
        raise InputError(
            f"most depth readings are under {MIN_DEPTH_MM}: expected millimetres, not metres; convert them, or set "
            "--depth-unit-mm"
        )


def without_invalid(depth: np.ndarray) -> np.ndarray:
    """Return a float32 copy, with 0 wherever any camera's convention means that there is no reading."""
    readings = np.ma.filled(depth, 0).astype(np.float32)
    readings[~is_reading(readings)] = 0
    return readings


def has_readings(depth: np.ndarray) -> bool:
    """Tell whether at least 2% of the pixels have a reading."""
    return bool(np.count_nonzero(is_reading(np.ma.filled(depth, 0))) >= _MIN_READING_FRACTION * depth.size)


def is_reading(depth: np.ndarray) -> np.ndarray:
    """Tell which pixels have a valid depth."""
    valid = (depth > 0) & (depth != SATURATED)
    return valid & (depth < np.inf) if depth.dtype.kind == "f" else valid


def _looks_like_metres(depth: np.ndarray) -> bool:
    """Tell whether most readings are too small to be millimetres."""
    return bool(2 * np.count_nonzero(depth >= MIN_DEPTH_MM) < np.count_nonzero(depth > 0))


def _check_encoding(depth: np.ndarray) -> None:
    """Raise `InputError` if the values are a Kinect's raw disparity, or are in the wrong byte order."""
    if _is_disparity(depth):
        raise InputError(_DISPARITY_MESSAGE)
    if _BYTE_SWAP_CHECK_ABOVE < depth.max() < SATURATED:
        as_read = depth.astype(np.uint16)
        if _is_disparity(swapped := as_read.byteswap()):
            raise InputError(_DISPARITY_MESSAGE)
        if _is_smoother_when_swapped(swapped, as_read):
            raise InputError(
                "the two bytes of each depth value are in the wrong order, as in a little-endian PGM file from "
                "libfreenect's `record`; swap them and save the image as PNG. It may also be raw disparity"
            )


def _is_disparity(values: np.ndarray) -> bool:
    """Tell whether values are a Kinect v1's raw disparity, which is either 1 to 1099 or exactly 2047."""
    if values.max() != _MISSING_DISPARITY:
        return False
    missing = np.count_nonzero(values == _MISSING_DISPARITY)
    readings = np.count_nonzero((values > 0) & (values < _DISPARITY_LIMIT))
    return bool(readings and missing + readings == values.size)


def _is_smoother_when_swapped(swapped: np.ndarray, as_read: np.ndarray) -> bool:
    """Tell whether swapping the two bytes of each value makes the image much smoother.

    Neighbouring readings are close in the right byte order, and about 256 times as far apart in the wrong one.
    """
    rows = slice(None, None, max(len(as_read) // 32, 1))
    steps, swapped_steps = (np.abs(np.diff(x[rows].astype(np.int32))) for x in (as_read, swapped))
    changes = (steps > 0) & (as_read[rows, 1:] > 0) & (as_read[rows, :-1] > 0)
    # Too few changes, such as a few edges between flat surfaces, say nothing about the byte order.
    if np.count_nonzero(changes) < max(0.02 * changes.size, 32):
        return False
    return bool(np.median(steps[changes]) > 64 * np.median(swapped_steps[changes]))
