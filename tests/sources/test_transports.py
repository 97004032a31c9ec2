"""Image codecs, topic names and bag directories, in the forms that newer ROS releases and various robots produce."""

import gzip
import re
import struct
import zlib
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import rvl
from bags import COLOR_TOPIC, DEPTH, DEPTH_TOPIC, RGB, Bag
from support import make_scene, write_frames

from edge_rgbd import Frame, InputError, open_source
from edge_rgbd.sources.ros_images import decode_rgb
from edge_rgbd.sources.rvl import decode_rvl

try:
    from compression import zstd
except ImportError:
    from backports import zstd


def encode_rvl(depth):
    """Encode depth as ROS's RVL. Its header is the width and the height, where the `rvl` package's is a count."""
    return struct.pack("<II", *depth.shape[::-1]) + rvl.compress(depth.tobytes())[4:]


def encode_zstd(array, encoding, compress=gzip.compress):
    """Encode an image as the content of a message of the `zstd` transport."""
    header = struct.pack("<II?II", *array.shape[:2], False, array[0].nbytes, len(encoding))
    return header + encoding.encode() + compress(array.tobytes())


@pytest.mark.parametrize(
    "make",
    [
        lambda: make_scene(0).depth_mm,
        lambda: np.zeros((480, 640), np.uint16),
        lambda: np.full((3, 5), 65535, np.uint16),
        lambda: np.random.default_rng(0).choice(np.uint16([0, 1, 32767, 32768, 65535, 900]), (31, 17)),
    ],
)
def test_rvl_decodes_what_another_implementation_encodes(make):
    np.testing.assert_array_equal(decode_rvl(encode_rvl(make())), make())


def test_damaged_rvl_is_an_error_and_never_a_crash():
    content, rng = encode_rvl(make_scene(0).depth_mm[200:260, 200:280].copy()), np.random.default_rng(0)
    for size in range(0, len(content) - 4, 7):
        with pytest.raises(InputError, match="damaged"):
            decode_rvl(content[:size])
    for _ in range(200):
        with pytest.raises(InputError):
            decode_rvl(content[:8] + rng.choice(np.uint8([0, 0x77, 0xFF, 0x9A]), 400).tobytes())


def test_rvl_depth_in_a_bag_is_decoded(tmp_path):
    bag = Bag(tmp_path).image(COLOR_TOPIC, RGB, "rgb8")
    bag.encoded(f"{DEPTH_TOPIC}/compressedDepth", bytes(12) + encode_rvl(DEPTH), "16UC1; compressedDepth rvl")
    inverse = np.uint16(np.divide(10**7, DEPTH, where=DEPTH > 0, out=np.zeros(DEPTH.shape)))
    content = struct.pack("<iff", 0, 10000, 0) + encode_rvl(inverse)
    bag.encoded(f"{DEPTH_TOPIC}/compressedDepth", content, "32FC1; compressedDepth rvl", 33)
    for frame in (frames := bag.image(COLOR_TOPIC, RGB, "rgb8", 33).read()):
        np.testing.assert_allclose(frame.depth_mm, DEPTH, atol=0.01)
    assert len(frames) == 2


@pytest.mark.parametrize("compress", [gzip.compress, zlib.compress, zstd.compress])
def test_the_zstd_transport_is_decoded_with_each_of_its_codecs(tmp_path, compress):
    bag = Bag(tmp_path)
    for ms, kept in ((0, None), (33, 40), (66, None)):
        bag.encoded(f"{COLOR_TOPIC}/zstd", encode_zstd(RGB, "rgb8", compress), "zstd", ms)
        bag.encoded(f"{DEPTH_TOPIC}/zstd", encode_zstd(DEPTH, "16UC1", compress)[:kept], "zstd", ms)
    frames = bag.read()
    assert [isinstance(frame, Frame) for frame in frames] == [True, False, True]
    np.testing.assert_equal((frames[2].rgb, frames[2].depth_mm), (RGB, DEPTH))


def convert_color(encoding):
    """Return `RGB` in a ROS encoding such as `bgra16`."""
    channels = {"r": RGB[..., 0], "g": RGB[..., 1], "b": RGB[..., 2], "a": np.full_like(RGB[..., 0], 255)}
    image = np.dstack([channels[letter] for letter in encoding.rstrip("168")])
    return image if encoding.endswith("8") else image * np.uint16(257)


@pytest.mark.parametrize(
    ("message_format", "stored_encoding"),
    [
        *((f"{x}; tiff compressed ", x) for x in ("rgb8", "bgr8", "rgba8", "bgra8", "rgb16", "bgr16", "rgba16")),
        ("rgba8; png compressed bgra8", "bgra8"),
        ("rgb16; png compressed bgr16", "bgr16"),
        ("rgba8; jpeg compressed bgr8", "bgr8"),
        ("bgr8; jpeg compressed rgb8", "rgb8"),
        ("jpeg", "bgr8"),
        ("tiff", "bgr8"),
    ],
)
def test_the_compressed_transport_keeps_the_channel_order(message_format, stored_encoding):
    codec = re.search("tiff|png|jpeg", message_format)[0]
    content = cv2.imencode(f".{codec}", convert_color(stored_encoding))[1].tobytes()
    rgb = decode_rgb(SimpleNamespace(format=message_format, data=content))
    assert rgb.dtype == np.uint8
    np.testing.assert_allclose(rgb, RGB, atol=2 * (codec == "jpeg"))


@pytest.mark.parametrize(("encoding", "depth"), [("16UC1", DEPTH), ("32FC1", np.float32(DEPTH / 1000))])
def test_tiff_holds_depth_and_16_bit_bayer_holds_colour(tmp_path, encoding, depth):
    mosaic, bag = np.tile(np.uint16([[200, 100], [100, 30]]) * 257, (24, 32)), Bag(tmp_path)
    for topic, image, name in ((COLOR_TOPIC, mosaic, "bayer_rggb16"), (DEPTH_TOPIC, depth, encoding)):
        bag.encoded(f"{topic}/compressed", cv2.imencode(".tiff", image)[1].tobytes(), f"{name}; tiff compressed ")
    (frame,) = bag.read()
    np.testing.assert_equal((frame.rgb, frame.depth_mm), (RGB, DEPTH))


def test_raw_16_bit_colour_is_reduced_to_8_bits(tmp_path):
    image = (convert_color("bgr16") & 0xFF00).astype(">u2")
    (frame,) = Bag(tmp_path).image(COLOR_TOPIC, image, "bgr16").image(DEPTH_TOPIC, DEPTH, "16UC1").read()
    np.testing.assert_array_equal(frame.rgb, RGB)


GREY = RGB[..., 0].copy()


@pytest.mark.parametrize(
    ("color", "depth", "others"),
    [
        # These names are uninformative, or have "depth" in the name of the camera itself.
        ("/cam0/image", "/cam1/image", {}),
        ("/depth_camera/image_raw", "/depth_camera/depth/image_raw", {}),
        ("/rgbd_camera/image", "/rgbd_camera/depth_image", {}),
        # The bag also holds the annotated image of `run --publish`.
        ("/camera/color/image", "/camera/depth/image", {"/edge_rgbd/image": RGB}),
        # These cameras also publish infrared, previews of depth, or colour that is registered to depth.
        ("/rgb/image_raw", "/depth_to_rgb/image_raw", {"/rgb_to_depth/image_raw": RGB, "/depth/image_raw": DEPTH}),
        ("/camera/image", "/camera/range", {"/camera/ir/image": DEPTH, "/camera/infra1/image_rect_raw": GREY}),
        ("/color/image", "/depth/image", {"/depth/preview": GREY, "/depth/colorized": RGB, "/depth/confidence": DEPTH}),
    ],
)
def test_topics_are_chosen_by_encoding_and_then_by_name(tmp_path, capsys, color, depth, others):
    bag = Bag(tmp_path, with_infos=False).info(color).image(color, RGB, "rgb8").image(depth, DEPTH, "16UC1")
    for topic, image in others.items():
        bag.image(topic, image // 2, "rgb8" if image.ndim == 3 else {1: "mono8", 2: "16UC1"}[image.itemsize])
    (frame,) = bag.read()
    np.testing.assert_equal((frame.rgb, frame.depth_mm), (RGB, DEPTH))
    assert f"colour from {color} and depth from {depth}." in capsys.readouterr().err


def test_several_transports_of_one_image_count_as_one_camera(tmp_path, capsys):
    bag = Bag(tmp_path).image(COLOR_TOPIC, RGB, "rgb8").encoded(f"{COLOR_TOPIC}/zstd", encode_zstd(RGB, "rgb8"), "zstd")
    # The JPEG transport publishes empty messages for depth.
    bag.encoded(f"{DEPTH_TOPIC}/compressed", b"", "16UC1; jpeg compressed ")
    assert len(bag.encoded(f"{DEPTH_TOPIC}/zstd", encode_zstd(DEPTH, "16UC1"), "zstd").read()) == 1
    assert f"colour from {COLOR_TOPIC} and depth from {DEPTH_TOPIC}/zstd." in capsys.readouterr().err


def test_the_error_for_a_missing_topic_lists_the_other_topics_and_encodings(tmp_path):
    with pytest.raises(InputError, match=r"no depth image topic.*depth/image_raw \(mono8\)"):
        Bag(tmp_path).image(COLOR_TOPIC, RGB, "rgb8").image(DEPTH_TOPIC, GREY, "mono8").read()


@pytest.mark.parametrize("metadata", [None, ""])
def test_a_split_bag_is_read_without_its_metadata_file(tmp_path, metadata):
    (directory := tmp_path / "take").mkdir()
    for number in range(2):
        (part := tmp_path / str(number)).mkdir()
        bag = Bag(part, with_infos=not number).image(COLOR_TOPIC, RGB, "rgb8", 33 * number)
        bag.image(DEPTH_TOPIC, DEPTH + number, "16UC1", 33 * number)
        next(bag.write(100 * number + 1).glob("*.db3")).rename(directory / f"take_{number}.db3")
    if metadata is not None:
        (directory / "metadata.yaml").write_text(metadata)
    assert [frame.depth_mm[9, 9] for frame in open_source(directory)] == [1000, 1001]


def test_frames_beside_the_bag_that_they_came_from_are_read_as_frames(tmp_path):
    (write_frames(tmp_path, [make_scene(0)]) / "take.bag").write_bytes(b"not read")
    assert len(list(open_source(tmp_path))) == 1
