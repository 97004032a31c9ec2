"""Read frames from live ROS 2 topics. A Kinect v2 is supported in this way, through its ROS driver."""

import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import rclpy
from rclpy import qos
from rclpy.executors import SingleThreadedExecutor
from rclpy.signals import SignalHandlerOptions
from sensor_msgs import msg as sensor_msgs

from edge_rgbd.errors import InputError, one_line
from edge_rgbd.sources.events import Event, Unpaired
from edge_rgbd.sources.gravity import list_imu_topics
from edge_rgbd.sources.pairing import Stream
from edge_rgbd.sources.ros_frames import FrameAssembler
from edge_rgbd.sources.ros_topics import NoTopicError, choose_topics, get_info_topic, list_candidate_topics
from edge_rgbd.sources.settings import Settings
from edge_rgbd.sources.transforms import MOVING_TRANSFORMS, NODE_NAME, STATIC_TRANSFORMS
from edge_rgbd.vision.frame import Frame

logger = logging.getLogger(__name__)

# How long to wait before each look at the list of topics.
_DISCOVERY_PERIOD_S = 1.0
# How long to wait for one message of each image topic. Some never send any, such as colour's `compressedDepth`.
_SAMPLE_TIMEOUT_S = 1.5
# Intrinsics and transforms may arrive a little after the first images. For this long, frames that are bad or lack a
# `camera_info` are dropped silently.
_GRACE_PERIOD_S = 3.0


@contextmanager
def open_node(name: str, ros_args: Sequence[str], *, is_camera: bool = False) -> Iterator[Any]:
    """Yield the node `name` as `ros_args` configure it, or with `is_camera` the node that reads images for it.

    The node has its own rclpy context, so it does not affect signal handlers or the caller's own use of rclpy.

    Raises:
        InputError: If ROS rejects `ros_args`.
    """
    context = rclpy.Context()
    try:
        rclpy.init(args=["--ros-args", *ros_args], context=context, signal_handler_options=SignalHandlerOptions.NO)
        node = rclpy.create_node(name, context=context)
    # rclpy does not export the types of these errors.
    except Exception as error:
        if not ros_args:
            raise
        raise InputError(f"--ros-args {' '.join(ros_args)}: {type(error).__name__}: {one_line(error)}") from error
    try:
        if is_camera:
            # The camera's node has a unique name, and inherits the namespace, the rules and the clock of the other.
            name, namespace, use_sim_time = node.get_name(), node.get_namespace(), node.get_parameter("use_sim_time")
            node.destroy_node()
            own_rules = "-r", f"__node:={name}_camera_pid{os.getpid()}", "-r", f"__ns:={namespace}"
            arguments = ["--ros-args", *own_rules, *(re.sub(f"^{name}:(?!=)", "", x) for x in ros_args)]
            node = rclpy.create_node(name, context=context, cli_args=arguments, parameter_overrides=[use_sim_time])
        yield node
    finally:
        node.destroy_node()
        context.try_shutdown()


class _Graph:
    """A snapshot of the topics that a node can subscribe to under its remapping rules.

    Attributes:
        types: The message type of each topic.
        aliases: For each topic, the name to subscribe to, which the rules map to that topic.
    """

    def __init__(self, node: Any, requested_names: list[str]) -> None:
        self._node = node
        all_types = {name: kinds[0] for name, kinds in node.get_topic_names_and_types()}
        self.aliases = {self.resolve_name(name): name for name in (*all_types, *requested_names)}
        self.types = {topic: all_types[topic] for topic in self.aliases if topic in all_types}

    def resolve_name(self, name: str) -> str:
        """Apply the node's namespace and remapping rules to a topic name."""
        try:
            return str(self._node.resolve_topic_name(name))
        except RuntimeError as error:
            raise InputError(f"{name!r} is not a valid ROS topic name") from error

    def select_local_topics(self, topics: list[str]) -> list[str]:
        """Return the topics in the node's namespace, or if there are none, those in no other instance's namespace."""
        namespace = self._node.get_namespace().rstrip("/") + "/"
        other_namespaces = tuple(
            f"{other}/"
            for name, other in self._node.get_node_names_and_namespaces()
            if re.search(r"_camera_pid\d+$", name) and not namespace.startswith(f"{other}/")
        )
        local_topics = [topic for topic in topics if topic.startswith(namespace)]
        return local_topics or [topic for topic in topics if not topic.startswith(other_namespaces)]

    def find_info_name(self, image_topic: str) -> str:
        """Return the `camera_info` name beside an image's alias if a rule remaps it, or else beside its topic."""
        name = get_info_topic(self._node.resolve_topic_name(self.aliases[image_topic], only_expand=True))
        return name if self.resolve_name(name) != name else get_info_topic(image_topic)


def read_frames(_address: str, settings: Settings) -> Iterator[Event | Settings]:
    """Wait for a camera's topics, and yield settings that name them. Then yield its frames without end."""
    with open_node(NODE_NAME, settings.ros_args, is_camera=True) as node:
        executor = SingleThreadedExecutor(context=node.context)
        executor.add_node(node)
        graph, topics = _discover_topics(node, executor, settings)
        # A restart after a stall must wait for this camera, and not choose another.
        yield replace(settings, color_topic=graph.aliases[topics["color"]], depth_topic=graph.aliases[topics["depth"]])
        assembler, streams_with_info = FrameAssembler(topics, settings), set()

        def add_image(stream: Stream, message: Any) -> None:
            assembler.add_image(stream, message, time.monotonic())

        for stream, topic in topics.items():
            _subscribe(node, graph.aliases[topic], graph.types[topic], partial(add_image, stream))
            _subscribe(
                node, info_name := graph.find_info_name(topic), "CameraInfo", partial(assembler.add_info, stream)
            )
            if graph.resolve_name(info_name) in graph.types:
                streams_with_info.add(stream)
        _subscribe_to_poses(node, graph, assembler, settings)

        grace_ends_at = None
        while True:
            executor.spin_once(timeout_sec=0.1)
            for event in assembler.take_events(time.monotonic()):
                grace_ends_at = grace_ends_at or time.monotonic() + _GRACE_PERIOD_S
                is_complete = streams_with_info <= assembler.infos.keys() and isinstance(event, Frame)
                if is_complete or time.monotonic() > grace_ends_at:
                    grace_ends_at = time.monotonic()
                    if assembler.too_early:
                        raise assembler.too_early
                    yield event
                elif isinstance(event, Unpaired):
                    yield event


def _subscribe_to_poses(node: Any, graph: _Graph, assembler: FrameAssembler, settings: Settings) -> None:
    """Subscribe to the transforms and the IMUs that exist, and to those that a target frame needs."""
    if settings.target_frame or graph.types.keys() & map(graph.resolve_name, (STATIC_TRANSFORMS, MOVING_TRANSFORMS)):
        from tf2_msgs.msg import TFMessage

        latched = qos.QoSProfile(depth=100, durability=qos.DurabilityPolicy.TRANSIENT_LOCAL)
        node.create_subscription(TFMessage, STATIC_TRANSFORMS, assembler.transforms.add_static, latched)
        if settings.needs_moving_transforms:
            node.create_subscription(TFMessage, MOVING_TRANSFORMS, assembler.transforms.add_moving, 100)
    for topic in () if settings.ignore_gravity else graph.select_local_topics(list_imu_topics(graph.types)):
        add_imu = assembler.gravity.add_imu
        node.create_subscription(sensor_msgs.Imu, graph.aliases[topic], add_imu, qos.qos_profile_sensor_data)


def _subscribe(node: Any, name: str, message_type: str, callback: Callable[[Any], object]) -> Any:
    """Subscribe to a topic of a `sensor_msgs` type. rclpy inspects a callback's parameters, so it gets a lambda."""
    kind = getattr(sensor_msgs, message_type.rpartition("/")[2])
    profile = _choose_qos_profile(node, node.resolve_topic_name(name))
    return node.create_subscription(kind, name, lambda message: callback(message), profile)


def _choose_qos_profile(node: Any, topic: str) -> Any:
    """Return the sensor-data profile, with reliable delivery if every publisher of the topic offers it.

    An image is larger than the default buffers of DDS. Without retransmission, most images can lose a fragment and
    never arrive. A reliable subscription receives nothing from a best-effort publisher, though.
    """
    offered = {publisher.qos_profile.reliability for publisher in node.get_publishers_info_by_topic(topic)}
    if offered != {qos.ReliabilityPolicy.RELIABLE}:
        return qos.qos_profile_sensor_data
    return qos.QoSProfile(depth=qos.qos_profile_sensor_data.depth, reliability=qos.ReliabilityPolicy.RELIABLE)


def _discover_topics(node: Any, executor: Any, settings: Settings) -> tuple[_Graph, dict[Stream, str]]:
    """Wait until colour and depth topics exist. Return the graph, and the two chosen topics."""
    last_warning, samples = None, dict[str, Any]()
    requested_names = settings.color_topic, settings.depth_topic
    while True:
        time.sleep(_DISCOVERY_PERIOD_S)
        graph = _Graph(node, list(filter(None, requested_names)))
        color_topic, depth_topic = (name and graph.resolve_name(name) for name in requested_names)
        candidates = graph.select_local_topics(list_candidate_topics(graph.types, settings))
        samples |= _sample_topics(node, executor, graph, [topic for topic in candidates if topic not in samples])
        try:
            resolved_settings = replace(settings, color_topic=color_topic, depth_topic=depth_topic)
            return graph, choose_topics(graph.types, {x: samples.get(x) for x in candidates}, resolved_settings)
        except NoTopicError as error:
            if str(error) != last_warning:
                logger.warning(f"Waiting for the camera's topics: {error}")
            last_warning = str(error)


def _sample_topics(node: Any, executor: Any, graph: _Graph, topics: list[str]) -> dict[str, Any]:
    """Return one message from each topic that sends one in time. Unsubscribe from each as soon as it has."""
    samples: dict[str, Any] = {}
    subscriptions = {
        x: _subscribe(node, graph.aliases[x], graph.types[x], partial(samples.setdefault, x)) for x in topics
    }
    deadline = time.monotonic() + _SAMPLE_TIMEOUT_S
    while subscriptions:
        executor.spin_once(timeout_sec=0.1)
        for topic in [topic for topic in subscriptions if topic in samples or time.monotonic() > deadline]:
            node.destroy_subscription(subscriptions.pop(topic))
    return samples
