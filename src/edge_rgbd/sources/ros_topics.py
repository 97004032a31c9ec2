"""Choose the ROS topics for colour and depth, first by their messages' encodings and then by their names."""

import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

from edge_rgbd.errors import InputError
from edge_rgbd.sources.pairing import Stream
from edge_rgbd.sources.ros_images import DecodedImage, decode_message
from edge_rgbd.sources.settings import Settings
from edge_rgbd.sources.transforms import NODE_NAME

logger = logging.getLogger(__name__)

# The topic suffixes under which image_transport publishes the same image, with the cheapest to decode first.
_TRANSPORTS = ("", "/compressedDepth", "/compressed", "/zstd", "/zlib")
# Topic names of other measurements that use the same encodings as depth.
_NOT_DEPTH = re.compile(
    r"(^|[/_])(ir|infra(red)?|thermal|confidence|disparity|amplitude|intensity|labels?|mask)([/_\d]|$)"
)
_RECTIFIED = re.compile(r"(^|[/_])rect(ified)?([/_]|$)")
# Preferences among the topics that hold the right kind of image. Each pattern in turn keeps only the topics that match
# it, if any do. The first colour pattern avoids topics with `depth` in the last two parts of their name.
_PREFERENCES: dict[Stream, tuple[str, ...]] = {
    "color": (r"^(?!.*depth[^/]*(/[^/]*)?$)", "colou?r|rgb", _RECTIFIED.pattern),
    "depth": ("depth", "aligned|registered|to_rgb", _RECTIFIED.pattern),
}


class NoTopicError(InputError):
    """There is no suitable topic. In a running ROS system, it may still appear."""


def list_candidate_topics(types: Mapping[str, str], settings: Settings) -> list[str]:
    """List the image topics whose first message `choose_topics` needs. `types` maps each topic to its message type."""
    if settings.color_topic and settings.depth_topic:
        return []
    # The annotated image of `run --publish` is not a camera's.
    return [
        topic
        for topic in _list_image_topics(types)
        if not topic.endswith(f"/{NODE_NAME}/image")
        and re.sub("image$", "patch_certified_detections", topic) not in types.keys() - {topic}
    ]


def choose_topics(types: Mapping[str, str], samples: Mapping[str, Any], settings: Settings) -> dict[Stream, str]:
    """Return the colour and depth topics that the settings name, or else choose them, and log the choice.

    Args:
        types: The message type of every topic.
        samples: One message from each candidate topic, or None if it has sent none.
        settings: The source's options, which may name either topic.

    Raises:
        NoTopicError: If no topic is suitable.
        InputError: If several topics are equally suitable.
    """
    contents = {
        name: _decode_sample(samples[name]) if name in samples else "ignored" for name in _list_image_topics(types)
    }
    requested: dict[Stream, str | None] = {"color": settings.color_topic, "depth": settings.depth_topic}
    chosen = {stream: _choose_topic(stream, topic, contents) for stream, topic in requested.items()}
    logger.info(f"Reading colour from {chosen['color']} and depth from {chosen['depth']}.")
    return chosen


def get_info_topic(image_topic: str) -> str:
    """Return the `camera_info` topic of an image topic, which by ROS's convention is in the same namespace."""
    return "/" + re.sub(r"[^/]+$", "camera_info", _split_transport(image_topic)[0].lstrip("/"))


def is_rectified(image_topic: str) -> bool:
    """Tell whether a topic is named as ROS names rectified images, such as `image_rect_color`."""
    return bool(_RECTIFIED.search(image_topic.lower()))


def _list_image_topics(types: Mapping[str, str]) -> list[str]:
    return sorted(name for name, kind in types.items() if re.fullmatch(r"sensor_msgs/msg/(Compressed)?Image", kind))


def _decode_sample(message: Any) -> DecodedImage | str:
    """Decode a topic's message, or return the reason why that is not possible."""
    try:
        return "no messages" if message is None else decode_message(message)
    except InputError as error:
        return str(error)


def _choose_topic(stream: Stream, requested: str | None, contents: Mapping[str, DecodedImage | str]) -> str:
    """Choose one stream's topic. `contents` holds each topic's decoded sample, or the reason why it has none."""
    if requested:
        names = [name for name in contents if name.lstrip("/") == requested.lstrip("/")]
    else:
        names = [
            name
            for name, content in contents.items()
            if isinstance(content, DecodedImage) and _can_be_stream(stream, name, content)
        ]
    if not names:
        found = (
            f"{name} ({content if isinstance(content, str) else content.encoding})"
            for name, content in contents.items()
        )
        raise NoTopicError(
            f"no {requested or stream} image topic (--{stream}-topic); there are: {', '.join(found) or 'none'}"
        )

    def prefer(test: Callable[[str], object]) -> list[str]:
        return [name for name in names if test(name)] or names

    names = prefer(lambda name: getattr(contents[name], "encoding", "") != "mono8")
    for pattern in _PREFERENCES[stream]:
        names = prefer(lambda name: re.search(pattern, _split_transport(name)[0].lower()))  # noqa: B023
    if len({_split_transport(name)[0] for name in names}) > 1:
        raise InputError(f"several topics are suitable, so choose a --{stream}-topic: {', '.join(names)}")
    return min(names, key=lambda name: _TRANSPORTS.index(_split_transport(name)[1]))


def _can_be_stream(stream: Stream, topic: str, pixels: DecodedImage) -> bool:
    """Tell whether a topic's encoding and name are plausible for the colour stream or the depth stream."""
    if stream == "depth":
        # Only the last two parts of a name describe the image. Those before them name the robot and the camera.
        description = "/".join(_split_transport(topic)[0].lower().split("/")[-2:])
        return pixels.is_depth and not _NOT_DEPTH.search(description)
    # A grey image is usually infrared, or a preview of depth.
    return not pixels.is_depth and (pixels.encoding != "mono8" or bool(re.search("colou?r|rgb", topic.lower())))


def _split_transport(topic: str) -> tuple[str, str]:
    """Split a topic into its base name and its transport suffix, which is empty for raw images."""
    suffix = max((suffix for suffix in _TRANSPORTS if topic.endswith(suffix)), key=len)
    return topic.removesuffix(suffix), suffix
