"""Cut crops from frames, and turn them into the network's two inputs.

A crop is one object's part of a frame. The inputs are its colour image and its normals, which are its depth encoded as
an image of surface normals. Training, calibration, attacks and live cameras all use this preprocessing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import cv2
import msgspec
import numpy as np

from edge_rgbd.errors import InputError
from edge_rgbd.limits import check_limit
from edge_rgbd.vision import tiles
from edge_rgbd.vision.camera import Camera
from edge_rgbd.vision.depth import check_depth, without_invalid
from edge_rgbd.vision.images import check_pair
from edge_rgbd.vision.normals import colourise
from edge_rgbd.vision.sparse import fill_sparse_tiles
from edge_rgbd.vision.tile_normals import colourise_by_tile

# The versions of the preprocessing. The first treats the crop as a whole. The others make each tile of the normals, or
# of both inputs, from that tile of the crop alone, as the patch guard needs. A file that needs a later one is refused.
WHOLE_CROP, NORMALS_BY_TILE, BOTH_BY_TILE = 1, 2, 3
# A crop with a shorter side than this is too small to have normals.
_MIN_SIDE_PX = 3
# A crop needs depth readings on more than this share of its pixels.
MIN_DEPTH_SHARE = 0.1
# A function that takes an image, the new width and height, and one of OpenCV's interpolation flags.
_Resize = Callable[[np.ndarray, tuple[int, int], int], np.ndarray]


class Box(NamedTuple):
    """A rectangle in an image, in pixels.

    Attributes:
        x: The column of the left edge.
        y: The row of the top edge.
        width: The number of columns.
        height: The number of rows.
    """

    x: int
    y: int
    width: int
    height: int

    @classmethod
    def of(cls, numbers: Sequence[float | str]) -> "Box":
        """Round x, y, width and height, given as numbers or as strings, to whole pixels.

        Raises:
            InputError: If there are not exactly four finite numbers.
        """
        try:
            return cls(*(round(float(number)) for number in numbers))
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"x, y, width and height are {numbers}; expected four numbers of pixels") from error


@dataclass(frozen=True)
class RawCrop:
    """One object's part of a frame, as the camera delivered it.

    Attributes:
        rgb: uint8 [H, W, 3].
        depth_mm: uint16 or float [H, W], in millimetres.
        camera: The camera of the whole frame.
    """

    rgb: np.ndarray
    depth_mm: np.ndarray
    camera: Camera


class Preprocessing(msgspec.Struct, frozen=True, kw_only=True):
    """How a crop becomes the network's inputs. Training runs and model files store these settings.

    Attributes:
        color_px: The side of the square colour input, in pixels.
        normals_px: The side of the square normals input, in pixels.
        version: The version of the preprocessing that the network was trained with.
        fit: How a crop is made square. `stretch` changes its aspect ratio, and `pad` adds a border. That border repeats
            the crop's last pixels, except in an input that is made by tile, where it is zero.
        margin: How much to add to each side of a box before cutting, as a fraction of the box's width or height.
        min_depth_share: A crop gets all-zero normals unless more than this fraction of its pixels have a depth reading.
            From version 2, this applies to each tile.
        normals: `computed` if normals are computed here from raw depth. `supplied` if the dataset came with depth
            images that were already colourised by another method.
    """

    color_px: int
    normals_px: int
    version: int = WHOLE_CROP
    fit: Literal["stretch", "pad"] = "stretch"
    margin: float = 0.0
    min_depth_share: float = MIN_DEPTH_SHARE
    normals: Literal["computed", "supplied"] = "computed"


def clip(box: Box, shape: tuple[int, ...]) -> Box:
    """Return the part of a box that lies inside an image of this shape. Raise `InputError` if no part does."""
    left, top = max(box.x, 0), max(box.y, 0)
    right, bottom = min(box.x + box.width, shape[1]), min(box.y + box.height, shape[0])
    if right <= left or bottom <= top:
        raise InputError(f"{box} covers nothing of the {shape[1]}x{shape[0]} image")
    return Box(left, top, right - left, bottom - top)


def cut(image: np.ndarray, box: Box, margin: float) -> np.ndarray:
    """Return a view of the part of an image that a box and its margin cover.

    Args:
        image: A colour or depth image, [H, W, ...].
        box: The box. It is clipped to the image.
        margin: How much to add to each side, as a fraction of the clipped box's width or height.

    Raises:
        InputError: If the box lies outside the image.
    """
    x, y, width, height = clip(box, image.shape)
    pad_x, pad_y = round(width * margin), round(height * margin)
    return image[max(y - pad_y, 0) : y + height + pad_y, max(x - pad_x, 0) : x + width + pad_x]


def turned(crop: RawCrop, quarter_turns: int) -> RawCrop:
    """Turn a crop anticlockwise by a multiple of 90 degrees. That moves whole pixels, so certificates still hold."""
    if not quarter_turns:
        return crop
    camera = replace(crop.camera, fx=crop.camera.fy, fy=crop.camera.fx) if quarter_turns % 2 else crop.camera
    return RawCrop(np.rot90(crop.rgb, quarter_turns).copy(), np.rot90(crop.depth_mm, quarter_turns).copy(), camera)


def prepare(
    rgb: np.ndarray, depth_mm: np.ndarray, camera: Camera, settings: Preprocessing
) -> tuple[np.ndarray, np.ndarray]:
    """Turn one crop into the network's two inputs.

    Args:
        rgb: The crop's colour image, uint8 [H, W, 3], in RGB order.
        depth_mm: The crop's depth, uint16 or float [H, W], in millimetres and registered to `rgb`.
        camera: The camera of the whole frame. Only its focal lengths are used.
        settings: The preprocessing that the network was trained with.

    Returns:
        The colour input, uint8 [color_px, color_px, 3], and the normals, uint8 [normals_px, normals_px, 3]. The normals
        are all zero if the crop has too few depth readings, or a side of under 3 pixels (8 from version 2).

    Raises:
        InputError: If an array has the wrong type or shape, if the depth is not in millimetres, or if the network was
            trained on a dataset's own colourised depth.
    """
    if settings.normals == "supplied":
        raise InputError(
            "this network was trained on a dataset's own colourised depth, so it cannot take raw depth; "
            "pass images that are colourised in the same way to Recognizer.run, or train on raw depth"
        )
    check_pair(rgb, depth_mm)
    if depth_mm.dtype not in (np.uint16, np.float32) or np.ma.isMaskedArray(depth_mm):
        depth_mm = np.ma.filled(depth_mm, 0).astype(np.float32)
    return (
        (_fit_by_tile if settings.version == BOTH_BY_TILE else fit_image)(rgb, settings.color_px, settings),
        (_prepare_normals if settings.version == WHOLE_CROP else _normals_by_tile)(depth_mm, camera, settings),
    )


def has_depth(normals: np.ndarray) -> np.ndarray:
    """Tell which crops have usable depth, as bool [N], given their normals [N, h, w, 3] from `prepare`."""
    return np.asarray(normals.any(axis=(1, 2, 3)))


def fit_image(image: np.ndarray, side: int, settings: Preprocessing) -> np.ndarray:
    """Resize an image to `side` x `side` pixels, by stretching or by padding as `settings.fit` says."""
    size = _fitted_size(image, side, settings)
    return _pad(cv2.resize(_shrink_to_twice_size(image, size, cv2.INTER_LINEAR, _resize), size), side)


def _fit_by_tile(rgb: np.ndarray, side: int, settings: Preprocessing) -> np.ndarray:
    """Do what `fit_image` does, such that each tile of the result depends only on the same tile of the crop."""
    if min(rgb.shape[:2]) < tiles.MIN_SIDE_PX:
        return np.zeros((side, side, 3), np.uint8)
    rgb = _pad(rgb, max(rgb.shape[:2]), cv2.BORDER_CONSTANT) if settings.fit == "pad" else rgb
    size, resize = (side, side), tiles.resize_by_tile
    return resize(_shrink_to_twice_size(rgb, size, cv2.INTER_LINEAR, resize), size)


def _normals_by_tile(depth_mm: np.ndarray, camera: Camera, settings: Preprocessing) -> np.ndarray:
    """Do what `_prepare_normals` does, such that each tile of the result depends only on the same tile of the crop."""
    side = settings.normals_px
    if min(depth_mm.shape) < tiles.MIN_SIDE_PX:
        return np.zeros((side, side, 3), np.uint8)
    depth_mm = _pad(depth_mm, max(depth_mm.shape), cv2.BORDER_CONSTANT) if settings.fit == "pad" else depth_mm
    (height, width), size, resize = depth_mm.shape, (side, side), tiles.resize_by_tile
    readings = without_invalid(_shrink_to_twice_size(depth_mm, size, cv2.INTER_NEAREST, resize))
    fill_sparse_tiles(readings)
    resized = _resize_depth(readings, size, resize)
    return colourise_by_tile(resized, camera.fx * side / width, camera.fy * side / height, settings.min_depth_share)


def _prepare_normals(depth_mm: np.ndarray, camera: Camera, settings: Preprocessing) -> np.ndarray:
    """Resize a crop's depth and encode it as normals. Return zeros if it has too few readings."""
    side = settings.normals_px
    height, width = depth_mm.shape
    size = _fitted_size(depth_mm, side, settings)
    readings = without_invalid(_shrink_to_twice_size(depth_mm, size, cv2.INTER_NEAREST_EXACT, _resize))
    resized = _resize_depth(readings, size, _resize)
    if min(height, width) < _MIN_SIDE_PX or np.count_nonzero(resized) <= settings.min_depth_share * resized.size:
        return np.zeros((side, side, 3), np.uint8)
    return _pad(colourise(resized, camera.fx * size[0] / width, camera.fy * size[1] / height), side)


def _resize_depth(readings: np.ndarray, size: tuple[int, int], resize: _Resize) -> np.ndarray:
    """Check and resize depth from `without_invalid`. A new pixel has a reading if readings cover half of it."""
    check_depth(readings)
    # Missing readings are zeros. Dividing by the resized mask keeps them from lowering their neighbours' depth.
    coverage = resize((readings > 0).astype(np.float32), size, cv2.INTER_LINEAR)
    return resize(readings, size, cv2.INTER_LINEAR) / np.maximum(coverage, 0.5) * (coverage >= 0.5)


def _fitted_size(image: np.ndarray, side: int, settings: Preprocessing) -> tuple[int, int]:
    """Return the (width, height) to which an image is resized before any padding."""
    if settings.fit == "stretch":
        return side, side
    height, width = image.shape[:2]
    scale = side / max(height, width)
    return max(round(width * scale), 1), max(round(height * scale), 1)


def _shrink_to_twice_size(image: np.ndarray, size: tuple[int, int], interpolation: int, resize: _Resize) -> np.ndarray:
    """Shrink an image to at most twice `size`, so that the cost of later steps does not grow with the crop."""
    height, width = image.shape[:2]
    limited = min(width, 2 * size[0]), min(height, 2 * size[1])
    return image if limited == (width, height) else resize(image, limited, interpolation)


def _resize(image: np.ndarray, size: tuple[int, int], interpolation: int) -> np.ndarray:
    return cv2.resize(image, size, interpolation=interpolation)


def _pad(image: np.ndarray, side: int, border: int = cv2.BORDER_REPLICATE) -> np.ndarray:
    """Centre an image in a square of this side. By default, the rest of the square repeats its border pixels."""
    rows, columns = side - image.shape[0], side - image.shape[1]
    if not rows and not columns:
        return image
    check_limit(side**2, "pixels", f"a {image.shape[1]}x{image.shape[0]} crop, padded to a square")
    top, left = rows // 2, columns // 2
    return cv2.copyMakeBorder(image, top, rows - top, left, columns - left, border)
