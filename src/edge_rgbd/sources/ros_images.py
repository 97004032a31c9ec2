"""Decode ROS image messages, raw or compressed. The messages come from rclpy or from rosbags."""

import struct
import sys
import zlib
from typing import Any, NamedTuple

import cv2
import numpy as np

from edge_rgbd.errors import InputError
from edge_rgbd.limits import check_limit
from edge_rgbd.sources.rvl import decode_rvl
from edge_rgbd.vision.depth import to_millimetres
from edge_rgbd.vision.images import decode_image

# Each colour encoding's number of channels, and its OpenCV conversion to RGB. The Bayer names differ because OpenCV
# names a pattern by its second row and column.
_COLOR_ENCODINGS = {
    "rgb8": (3, None),
    "bgr8": (3, cv2.COLOR_BGR2RGB),
    "rgba8": (4, cv2.COLOR_RGBA2RGB),
    "bgra8": (4, cv2.COLOR_BGRA2RGB),
    "mono8": (1, cv2.COLOR_GRAY2RGB),
    "bayer_rggb8": (1, cv2.COLOR_BayerBG2RGB),
    "bayer_bggr8": (1, cv2.COLOR_BayerRG2RGB),
    "bayer_gbrg8": (1, cv2.COLOR_BayerGR2RGB),
    "bayer_grbg8": (1, cv2.COLOR_BayerGB2RGB),
    "yuv422": (2, cv2.COLOR_YUV2RGB_UYVY),
    "uyvy": (2, cv2.COLOR_YUV2RGB_UYVY),
    "yuv422_yuy2": (2, cv2.COLOR_YUV2RGB_YUY2),
    "yuyv": (2, cv2.COLOR_YUV2RGB_YUY2),
}
# The 16-bit colour encodings, which are reduced to their 8-bit counterparts. `mono16` is read as depth.
_16_BIT_COLOR_ENCODINGS = {f"{name[:-1]}16": name for name in _COLOR_ENCODINGS if name[-1] == "8" and name != "mono8"}
# Each depth encoding's NumPy type.
_DEPTH_ENCODINGS = {"16UC1": "u2", "mono16": "u2", "32FC1": "f4"}
# The `compressedDepth` header has four bytes each for the format, and for the scale and the offset of inverse depth.
_COMPRESSED_DEPTH_HEADER_BYTES = 12
# The `zstd` header holds the image's height, width, byte order and bytes per row, and the length of its encoding's
# name.
_ZSTD_HEADER = struct.Struct("<II?II")
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
# This `wbits` value makes zlib accept either header.
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class DecodedImage(NamedTuple):
    """A decoded image, and the ROS name of its encoding."""

    array: np.ndarray
    encoding: str

    @property
    def is_depth(self) -> bool:
        """Whether the encoding is one that depth comes in. Infrared images share those encodings."""
        return self.encoding in _DEPTH_ENCODINGS


def get_stamp_ns(message: Any) -> int:
    """Return the time in a message's header, in nanoseconds."""
    return message.header.stamp.sec * 10**9 + message.header.stamp.nanosec


def decode_rgb(message: Any) -> np.ndarray:
    """Return a colour message's image as uint8 [H, W, 3] RGB."""
    pixels = decode_message(message)
    if pixels.is_depth:
        raise InputError(f"colour is encoded as {pixels.encoding!r}; expected one of {', '.join(_COLOR_ENCODINGS)}")
    conversion = _COLOR_ENCODINGS[pixels.encoding][1]
    try:
        return pixels.array if conversion is None else cv2.cvtColor(pixels.array, conversion)
    except cv2.error as error:
        raise InputError(f"a colour image of shape {pixels.array.shape} is not valid {pixels.encoding}") from error


def decode_depth_mm(message: Any, unit_mm: float | None) -> np.ndarray:
    """Return a depth message's image as float32 [H, W] millimetres."""
    pixels = decode_message(message)
    if not pixels.is_depth:
        raise InputError(f"depth is encoded as {pixels.encoding!r}; expected one of {', '.join(_DEPTH_ENCODINGS)}")
    return to_millimetres(pixels.array, unit_mm)


def decode_message(message: Any) -> DecodedImage:
    """Decode an `Image`, or a `CompressedImage` of the `compressed`, `compressedDepth`, `zstd` or `zlib` transport."""
    if not hasattr(message, "format"):
        return _unpack_pixels(
            message.data, message.height, message.width, message.is_bigendian, message.step, message.encoding
        )
    content = bytes(message.data)
    if message.format in ("zstd", "zlib"):
        return _decode_zstd(content)
    if "compressedDepth" in message.format:
        return _decode_compressed_depth(content, message.format)
    return _decode_compressed(content, message.format)


def _decode_compressed(content: bytes, message_format: str) -> DecodedImage:
    """Decode the `compressed` transport, whose format is `ORIGINAL_ENCODING; CODEC compressed [STORED_ENCODING]`.

    Without a stored encoding, as always for TIFF, the publisher gave OpenCV the original channels in their own order.
    """
    image = decode_image(content, cv2.IMREAD_UNCHANGED)
    original, _, compression = message_format.partition(";")
    encoding = compression.partition("compressed")[2].strip() or original.strip()
    if image.ndim == 3:
        channel_order = "rgb" if encoding.startswith("rgb") else "bgr"
        encoding = channel_order + "a" * (image.shape[2] == 4)
    elif encoding.startswith("bayer"):
        encoding = encoding.rstrip("0123456789")
    else:
        return DecodedImage(image, {1: "mono8", 2: "16UC1"}.get(image.itemsize, "32FC1"))
    if image.dtype.kind != "u" or f"{encoding}8" not in _COLOR_ENCODINGS:
        raise InputError(f"an image has the format {message_format!r} and type {image.dtype}; expected 8 or 16 bits")
    return DecodedImage(_reduce_to_8_bits(image), f"{encoding}8")


def _reduce_to_8_bits(image: np.ndarray) -> np.ndarray:
    return image if image.itemsize == 1 else (image >> 8).astype(np.uint8)


def _unpack_pixels(data: Any, height: int, width: int, is_bigendian: bool, step: int, encoding: str) -> DecodedImage:
    """Convert raw image bytes, with `step` bytes in each row, to an array [H, W, channels] in native byte order."""
    color_encoding = _16_BIT_COLOR_ENCODINGS.get(encoding, encoding)
    if encoding in _DEPTH_ENCODINGS:
        kind, channels = _DEPTH_ENCODINGS[encoding], 1
    elif color_encoding in _COLOR_ENCODINGS:
        kind, channels = "u1" if color_encoding == encoding else "u2", _COLOR_ENCODINGS[color_encoding][0]
    else:
        raise InputError(
            f"an image is encoded as {encoding!r}; expected one of {', '.join([*_COLOR_ENCODINGS, *_DEPTH_ENCODINGS])}"
        )
    dtype = np.dtype((">" if is_bigendian else "<") + kind)
    if not 0 < height * width * channels * dtype.itemsize <= height * step <= len(data):
        raise InputError(
            f"{len(data)} bytes in rows of {step} bytes cannot hold a {encoding} image of {width}x{height}"
        )
    rows = np.ndarray((height, width, channels), dtype, data, strides=(step, channels * dtype.itemsize, dtype.itemsize))
    image = rows.astype(kind, order="C")
    return DecodedImage(image if encoding in _DEPTH_ENCODINGS else _reduce_to_8_bits(image), color_encoding)


def _decode_compressed_depth(content: bytes, message_format: str) -> DecodedImage:
    """Decode the `compressedDepth` transport, which is a header followed by a PNG or RVL image."""
    body = content[_COMPRESSED_DEPTH_HEADER_BYTES:]
    stored = decode_rvl(body) if message_format.endswith("rvl") else decode_image(body, cv2.IMREAD_UNCHANGED)
    if not message_format.startswith("32FC1"):
        return DecodedImage(stored, "16UC1")
    # Floating-point depth is stored as inverse depth, quantised to integers.
    scale, offset = np.frombuffer(content, "<f4", count=2, offset=4)
    return DecodedImage(
        np.divide(scale, stored - offset, out=np.zeros(stored.shape, np.float32), where=stored > 0), "32FC1"
    )


def _decode_zstd(content: bytes) -> DecodedImage:
    """Decode the `zstd` or `zlib` transport, which is a header followed by the compressed raw image."""
    damaged = "an image of the zstd transport is damaged"
    if len(content) < _ZSTD_HEADER.size:
        raise InputError(damaged)
    height, width, is_bigendian, step, name_length = _ZSTD_HEADER.unpack_from(content)
    check_limit(height * step, "bytes in an image file")
    start = _ZSTD_HEADER.size + name_length
    # Despite its name, the transport held gzip data in its first releases, which include ROS 2 Jazzy's.
    if content.startswith(_ZSTD_MAGIC, start):
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            import backports.zstd as zstd
        stream, failure = zstd.ZstdDecompressor(), zstd.ZstdError
    else:
        stream, failure = zlib.decompressobj(_GZIP_OR_ZLIB), zlib.error  # type: ignore[assignment]
    try:
        # Asking for one byte more than the image holds makes the decoder read on and verify the checksum.
        data = stream.decompress(content[start:], height * step + 1)
    except failure as error:
        raise InputError(damaged) from error
    return _unpack_pixels(
        data, height, width, is_bigendian, step, content[_ZSTD_HEADER.size : start].decode(errors="replace")
    )
