"""Read frames from ROS 1 and ROS 2 bags, without needing ROS. RealSense's `.bag` recordings are ROS 1 bags too."""

import math
import shlex
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

from edge_rgbd.errors import InputError, one_line, prefix_errors
from edge_rgbd.listing import list_files
from edge_rgbd.sources.bag_order import has_clock_reset, use_write_order
from edge_rgbd.sources.drivers import list_bag_paths
from edge_rgbd.sources.events import BadFrame, Event
from edge_rgbd.sources.gravity import list_imu_topics
from edge_rgbd.sources.pairing import Stream
from edge_rgbd.sources.repair import format_repair_hint
from edge_rgbd.sources.ros_frames import FrameAssembler
from edge_rgbd.sources.ros_topics import choose_topics, get_info_topic, list_candidate_topics
from edge_rgbd.sources.settings import Settings
from edge_rgbd.sources.transforms import MOVING_TRANSFORMS, STATIC_TRANSFORMS, transform_to_matrix

# The RealSense SDK's recordings have image topics that end in this.
_REALSENSE_SUFFIX = "/image/data"
_REORDER_FRAME_COUNT = 4


class _DamagedBagError(Exception):
    """rosbags has failed to read a bag's container. It raises errors of many types, from several libraries."""


@contextmanager
def _wrap_container_errors() -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise
    except Exception as error:
        raise _DamagedBagError(one_line(error)) from error


def read_frames(address: str, settings: Settings) -> Iterator[Event]:
    """Yield the frames of a bag file, or of a directory of bag files."""
    paths = list_bag_paths(Path(address))
    try:
        with prefix_errors(address), closing(_open_reader(paths)) as reader:
            yield from _assemble_frames(reader, settings)
    except _DamagedBagError as error:
        path = _find_damaged_file(paths)
        raise InputError(f"{path} cannot be read: {str(error).rstrip('.')}. {format_repair_hint(path)}") from error


def _open_reader(paths: list[Path]) -> AnyReader:
    for path in _list_storage_files(paths):
        # rosbags would ignore the messages in SQLite's write-ahead log.
        if (log_path := Path(f"{path}-wal")).is_file() and log_path.stat().st_size:
            raise InputError(
                f"the recorder has not closed {path.name}. When it has stopped, merge {log_path.name} into it with "
                f"`sqlite3 {shlex.quote(str(path))} 'PRAGMA wal_checkpoint'`"
            )
    with _wrap_container_errors():
        # Bags before ROS 2 Iron carry no message definitions.
        reader = AnyReader(paths, default_typestore=get_typestore(Stores.ROS2_HUMBLE))
        reader.open()
    return reader


def _list_storage_files(paths: list[Path]) -> list[Path]:
    """List the files that hold a bag's messages. `paths` are those files, or the one directory with metadata.yaml."""
    return list_files(paths[0], ".mcap", ".db3") if paths[0].is_dir() else paths


def _find_damaged_file(paths: list[Path]) -> Path:
    """Return the first storage file that cannot be read to its end, or else the bag's path."""
    for path in _list_storage_files(paths) if len(paths) > 1 or paths[0].is_dir() else ():
        try:
            with closing(_open_reader([path])) as reader:
                deque(_read_records(reader, reader.connections), maxlen=0)
        except _DamagedBagError:
            return path
    return paths[0]


def _assemble_frames(reader: AnyReader, settings: Settings) -> Iterator[Event]:
    """Choose the bag's colour and depth topics, pair their images by time stamp, and yield the frames."""
    types = {connection.topic: connection.msgtype for connection in reader.connections}
    samples = {topic: _read_first_message(reader, topic) for topic in list_candidate_topics(types, settings)}
    topics = choose_topics(types, samples, settings)
    # A damaged file is reported later, after the frames before the damage.
    with suppress(_DamagedBagError), _wrap_container_errors():
        if has_clock_reset(reader, topics["color"]):
            use_write_order(reader)
    is_realsense = topics["depth"].endswith(_REALSENSE_SUFFIX)
    assembler = (_build_realsense_assembler if is_realsense else _build_ros_assembler)(reader, topics, settings)
    images = {topic.lstrip("/"): stream for stream, topic in topics.items()}
    infos = {stream: get_info_topic(topic).lstrip("/") for stream, topic in topics.items()}

    imus = [] if settings.ignore_gravity or is_realsense else list_imu_topics(types)
    handlers: dict[str, Callable[[Any], None]] = {topic.lstrip("/"): assembler.gravity.add_imu for topic in imus}
    handlers[STATIC_TRANSFORMS.lstrip("/")] = assembler.transforms.add_static
    if settings.needs_moving_transforms:
        handlers[MOVING_TRANSFORMS.lstrip("/")] = assembler.transforms.add_moving

    def add_message(topic: str, recorded_ns: int, message: Any) -> None:
        if message is None:
            if topic in images:
                assembler.add_damaged_image(BadFrame(f"a message on /{topic} is damaged", recorded_ns))
        elif topic in images:
            if is_realsense:
                message.header.frame_id = f"camera_{images[topic]}_optical_frame"
            assembler.add_image(images[topic], message, elapsed_s)
        elif topic in handlers:
            handlers[topic](message)
        else:
            # Binning and the region of interest may change during a recording.
            for stream in (stream for stream in infos if infos[stream] == topic):
                assembler.add_info(stream, message)

    elapsed_s, previous_ns = 0.0, math.inf
    try:
        for topic, recorded_ns, message in _read_messages(reader, *images, *infos.values(), *handlers):
            elapsed_s, previous_ns = elapsed_s + max(recorded_ns - previous_ns, 0) / 1e9, recorded_ns
            add_message(topic, recorded_ns, message)
            yield from assembler.take_events(elapsed_s, _REORDER_FRAME_COUNT)
    except _DamagedBagError:
        yield from assembler.take_events(math.inf)
        raise
    yield from assembler.take_events(math.inf)
    if assembler.too_early:
        raise assembler.too_early
    if not assembler.has_paired:
        raise InputError(f"{topics['color']} and {topics['depth']} have no images from the same moment")


def _build_ros_assembler(reader: AnyReader, topics: dict[Stream, str], settings: Settings) -> FrameAssembler:
    """Return an assembler that holds each stream's first `camera_info` and each static link's first transform."""
    assembler = FrameAssembler(topics, settings)
    for stream, topic in topics.items():
        if info := _read_first_message(reader, get_info_topic(topic)):
            assembler.add_info(stream, info)
    for _, _, message in reversed(list(_read_messages(reader, STATIC_TRANSFORMS))):
        if message is not None:
            assembler.transforms.add_static(message)
    return assembler


def _build_realsense_assembler(reader: AnyReader, topics: dict[Stream, str], settings: Settings) -> FrameAssembler:
    """Return an assembler for a RealSense recording.

    The RealSense SDK stores the intrinsics, the extrinsics and the depth unit on topics of its own.
    """
    prefixes = {stream: topic.removesuffix(_REALSENSE_SUFFIX) for stream, topic in topics.items()}
    if unit := _read_first_message(reader, f"{prefixes['depth'].rpartition('/')[0]}/option/Depth Units/value"):
        settings = replace(settings, depth_unit_mm=settings.depth_unit_mm or 1000 * unit.data)
    assembler = FrameAssembler(topics, settings, name="realsense")
    for stream, prefix in prefixes.items():
        if info := _read_first_message(reader, f"{prefix}/info/camera_info"):
            assembler.add_info(stream, info)
        if from_reference := _read_first_message(reader, f"{prefix}/tf/0"):
            to_reference = np.linalg.inv(transform_to_matrix(from_reference))
            assembler.transforms.add_link(f"camera_{stream}_optical_frame", "reference", to_reference)
    return assembler


def _read_messages(reader: AnyReader, *topics: str) -> Iterator[tuple[str, int, Any]]:
    """Yield (topic without its leading slash, recording time in ns, message). A damaged message is None."""
    names = {topic.lstrip("/") for topic in topics}
    connections = [connection for connection in reader.connections if connection.topic.lstrip("/") in names]
    for connection, recorded_ns, content in _read_records(reader, connections):
        try:
            message = reader.deserialize(content, connection.msgtype)
        except Exception:
            message = None
        yield connection.topic.lstrip("/"), recorded_ns, message


def _read_records(reader: AnyReader, connections: list[Any]) -> Iterator[tuple[Any, int, bytes]]:
    """Yield (connection, recording time in ns, serialised message)."""
    with _wrap_container_errors():
        # With no connections given, the reader would yield every message.
        yield from reader.messages(connections) if connections else ()


def _read_first_message(reader: AnyReader, topic: str) -> Any:
    """Return the topic's first undamaged message, or None if there is none."""
    return next((message for _, _, message in _read_messages(reader, topic) if message is not None), None)
