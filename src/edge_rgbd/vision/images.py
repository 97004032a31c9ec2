"""Read, encode and validate colour and depth images."""

import io
import math
import re
from pathlib import Path
from tokenize import TokenError

import cv2
import imagesize
import numpy as np

from edge_rgbd.errors import InputError, one_line, prefix_errors
from edge_rgbd.files import read_bytes, read_prefix, wrap_os_errors
from edge_rgbd.limits import check_limit
from edge_rgbd.vision import exr
from edge_rgbd.vision.depth import SATURATED, to_millimetres, without_invalid

_TIFF_SUFFIXES = (".tif", ".tiff")
_UNREADABLE_MESSAGE = "not a readable image (truncated, or of an unknown kind)"
# The Orientation entry of a PNG file's `eXIf` chunk, in either byte order. `imagesize` does not read that chunk.
_PNG_ORIENTATION = re.compile(rb"\x01\x12\0\x03\0\0\0\x01\0([\x01-\x08])|\x12\x01\x03\0\x01\0\0\0([\x01-\x08])")
_PNG_HEADER_BYTES = 2**16


def read_color(path: Path) -> np.ndarray:
    """Read a colour image as uint8 [H, W, 3], in RGB order, and in its stored orientation.

    Raises:
        InputError: If the file is unreadable or too large, or is a TIFF with transparent parts.
    """
    # OpenCV multiplies a TIFF's colours by its alpha channel, and the original colours cannot be recovered.
    if (
        path.suffix.lower() in _TIFF_SUFFIXES
        and (np.atleast_3d(_read_image(path, cv2.IMREAD_UNCHANGED))[..., 3:] < 255).any()
    ):
        raise InputError(f"{path}: a TIFF with transparent parts cannot be read; save it as PNG, or without alpha")
    return cv2.cvtColor(_read_image(path, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION), cv2.COLOR_BGR2RGB)


def read_depth(path: Path, *, unit_mm: float | None = None) -> np.ndarray:
    """Read a depth image, an `.exr` or an `.npy` file as float32 [H, W] millimetres, with 0 for no reading.

    Args:
        path: The file.
        unit_mm: The size of one stored depth unit, in millimetres. By default, metres or millimetres are inferred.

    Raises:
        InputError: If the file is unreadable or too large, or does not hold metric depth.
    """
    if path.suffix.lower() == ".exr":
        stored, unit_mm = exr.read_exr_depth(path, unit_mm)
    else:
        stored = (
            np.array(_map_array(path)) if path.suffix.lower() == ".npy" else _read_image(path, cv2.IMREAD_UNCHANGED)
        )
    with prefix_errors(path):
        return to_millimetres(stored, unit_mm)


def encode_pair(rgb: np.ndarray, depth_mm: np.ndarray) -> tuple[bytes, bytes]:
    """Return the contents of two lossless PNG files: the colour image, and the depth in whole millimetres."""
    depth = without_invalid(depth_mm).round().clip(0, SATURATED).astype(np.uint16)
    return cv2.imencode(".png", rgb[..., ::-1])[1].tobytes(), cv2.imencode(".png", depth)[1].tobytes()


def read_pair(color: Path, depth: Path, *, unit_mm: float | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Read two files as `read_color` and `read_depth` do. Raise `InputError` if their image sizes differ."""
    rgb, depth_mm = read_color(color), read_depth(depth, unit_mm=unit_mm)
    rgb = orient_to_depth(rgb, color, depth_mm.shape)
    with prefix_errors(f"{color} and {depth}"):
        check_pair(rgb, depth_mm)
    return rgb, depth_mm


def orient_to_depth(rgb: np.ndarray, path: Path, depth_shape: tuple[int, ...]) -> np.ndarray:
    """Apply the EXIF orientation of the colour file `path` if depth is portrait and `rgb` landscape, or vice versa."""
    is_transposed = (rgb.shape[0] - rgb.shape[1]) * (depth_shape[0] - depth_shape[1]) < 0
    if is_transposed and (orientation := read_orientation(path)) > 4:
        return np.ascontiguousarray(rgb.swapaxes(0, 1)[_get_flips(orientation)])
    return rgb


def read_size(path: Path) -> tuple[int, int]:
    """Return the stored width and height of a colour or depth file, from its header."""
    if path.suffix.lower() == ".exr":
        return exr.read_exr_size(path)
    if path.suffix.lower() == ".npy":
        height, width, *_ = *_map_array(path).shape, 0, 0
    else:
        width, height = imagesize.get(path, exif_rotation=False)
    if min(width, height) <= 0:
        raise InputError(f"{path}: {_UNREADABLE_MESSAGE}")
    return width, height


def read_orientation(path: Path) -> int:
    """Return a file's EXIF orientation, from 1 to 8. It is 1 if the image is displayed as it is stored."""
    header = read_prefix(path, _PNG_HEADER_BYTES)
    if header.startswith(b"\x89PNG"):
        entry = _PNG_ORIENTATION.search(header.partition(b"IDAT")[0].partition(b"eXIf")[2])
        return ord(entry[1] or entry[2]) if entry else 1
    # `get_info` raises various exceptions for a damaged header, for which `get` returns -1.
    orientation = imagesize.get_info(path, dpi=False).rotation if imagesize.get(path)[0] > 0 else 1
    return orientation if 1 <= orientation <= 8 else 1


def _get_flips(orientation: int) -> tuple[slice, slice]:
    """Return the slices that flip the rows and columns of a displayed image. Orientations 5 to 8 also transpose it."""
    row_step, column_step = (-1 if orientation in flipped else 1 for flipped in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return slice(None, None, row_step), slice(None, None, column_step)


def to_stored_box(
    box: tuple[int, int, int, int], orientation: int, displayed_size: tuple[int, int]
) -> tuple[int, int, int, int]:
    """Convert x, y, width and height from the displayed image of an EXIF `orientation` to the stored image."""
    (x, y, width, height), (rows, columns) = box, _get_flips(orientation)
    x = x if columns.step > 0 else displayed_size[0] - x - width
    y = y if rows.step > 0 else displayed_size[1] - y - height
    return (y, x, height, width) if orientation > 4 else (x, y, width, height)


def check_pair(rgb: np.ndarray, depth_mm: np.ndarray) -> None:
    """Raise `InputError` unless colour is uint8 [H, W, 3], and depth is [H, W] with at least 16 bits a pixel.

    Both images must have the same size, which must be within the limit on pixels.
    """
    if not isinstance(rgb, np.ndarray) or rgb.dtype != np.uint8 or rgb.shape[2:] != (3,) or not rgb.size:
        raise InputError(f"colour is {describe_value(rgb)}; expected uint8 [H, W, 3], RGB")
    is_array = isinstance(depth_mm, np.ndarray)
    if not is_array or depth_mm.ndim != 2 or depth_mm.dtype.kind not in "uif" or depth_mm.itemsize == 1:
        raise InputError(f"depth is {describe_value(depth_mm)}; expected uint16 or float [H, W], in millimetres")
    if rgb.shape[:2] != depth_mm.shape:
        raise InputError(
            f"colour is {rgb.shape[1]}x{rgb.shape[0]} but depth is {depth_mm.shape[1]}x{depth_mm.shape[0]}; "
            "depth must be registered to colour"
        )
    check_limit(depth_mm.size, "pixels")
    check_limit(max(depth_mm.shape), "pixels along one side")


def describe_value(value: object) -> str:
    """Describe a value for an error message: an array by its dtype and shape, and anything else by its type."""
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, np.ndarray) else type(value).__name__


def decode_image(content: bytes, flags: int) -> np.ndarray:
    """Decode the content of an image file, with OpenCV's `IMREAD_*` flags.

    Raises:
        InputError: If the header states too many pixels, or the content cannot be decoded.
    """
    check_limit(math.prod(imagesize.get(io.BytesIO(content), exif_rotation=False)), "pixels")
    try:
        image = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    except cv2.error:
        image = None
    if image is None:
        raise InputError(_UNREADABLE_MESSAGE)
    return image


def _read_image(path: Path, flags: int) -> np.ndarray:
    """Decode an image file in its stored orientation, and name the file in any error."""
    content = read_bytes(path, "an image file")
    with prefix_errors(path):
        image = decode_image(content, flags)
    # OpenCV applies a TIFF's orientation tag whatever the flags say, so undo it here.
    if path.suffix.lower() in _TIFF_SUFFIXES and (orientation := read_orientation(path)) > 1:
        image = image[_get_flips(orientation)]
        return image.swapaxes(0, 1) if orientation > 4 else image
    return image


def _map_array(path: Path) -> np.ndarray:
    with wrap_os_errors(path):
        try:
            # Memory-mapping reads only the header, so the size can be checked first. It also refuses pickled objects.
            stored = np.lib.format.open_memmap(path, "r")
        except (ValueError, EOFError, OverflowError, SyntaxError, TypeError, TokenError) as error:
            raise InputError(f"{path}: not a readable array ({one_line(error)})") from error
    check_limit(stored.size, "pixels", path)
    return stored
