"""Write small ROS bags for tests, and read them back with `open_source`."""

from functools import cache, partial

import cv2
import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from edge_rgbd import open_source
from edge_rgbd.sources.ros_images import get_stamp_ns

RGB = np.full((48, 64, 3), (200, 100, 30), np.uint8)
DEPTH = np.full((48, 64), 1000, np.uint16)
DEPTH[20:30, 20:30], DEPTH[0, 0] = 500, 0
COLOR_TOPIC, DEPTH_TOPIC = "/camera/color/image_raw", "/camera/depth/image_raw"


@cache
def load_typestore(version):
    store = get_typestore(Stores.ROS1_NOETIC if version == 1 else Stores.ROS2_HUMBLE)
    if version == 1:
        store.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", "tf2_msgs/msg/TFMessage"))
    return store


class Bag:
    """Builds a ROS 1 or ROS 2 bag. The methods that add a message return the bag, so calls can be chained.

    With `with_infos`, the bag starts with a `camera_info` for each of the two default topics.
    """

    def __init__(self, directory, version=2, *, with_infos=True):
        self.version, self.messages = version, []
        self.path = directory / ("a.bag" if version == 1 else "a")
        self.store = load_typestore(version)
        for topic in (COLOR_TOPIC, DEPTH_TOPIC) if with_infos else ():
            self.info(topic)

    def info(self, topic, k=(50, 50, 31.5, 23.5), size=(64, 48), d=(0,) * 5, model="", r=None, p=None, **readout):
        """Add a `camera_info` in an image topic's namespace.

        `k` is (fx, fy, cx, cy). `p` is the same for the rectified image, optionally followed by Tx. `readout` may give
        `binning` and `roi`.
        """
        matrices = [
            d,
            [k[0], 0, k[2], 0, k[1], k[3], 0, 0, int(k[0] > 0)],
            np.zeros(9) if r is None else np.ravel(r),
            np.zeros(12) if p is None else [p[0], 0, p[2], sum(p[4:]), 0, p[1], p[3], 0, 0, 0, 1, 0],
        ]
        x, y, width, height = readout.get("roi", (0, 0, 0, 0))
        roi = self.make("sensor_msgs/RegionOfInterest", x, y, height, width, False)
        fields = *size[::-1], model, *(np.array(m, float) for m in matrices), *readout.get("binning", (0, 0)), roi
        message = self.make("sensor_msgs/CameraInfo", self.header(0, ""), *fields)
        self.messages.append((topic.rpartition("/")[0] + "/camera_info", message))
        return self

    def make(self, kind, *fields):
        """Build a message of a type such as `std_msgs/Header` from its fields, in order."""
        return self.store.types[kind.replace("/", "/msg/")](*fields)

    def header(self, ms, frame_id):
        """Build a header that is stamped `ms` milliseconds after 7 s. Only ROS 1 has a sequence number."""
        stamp = self.make("builtin_interfaces/Time", *divmod(round((7000 + ms) * 10**6), 10**9))
        return self.make("std_msgs/Header", *[0][: self.version == 1], stamp, frame_id)

    def image(self, topic, array, encoding, ms=0, frame_id="optical", padding=0):
        """Add a raw image, with `padding` extra bytes at the end of each row."""
        rows = np.pad(array.view(np.uint8).reshape(len(array), -1), ((0, 0), (0, padding)))
        fields = *array.shape[:2], encoding, array.dtype.byteorder == ">", rows.shape[1], rows.ravel()
        self.messages.append((topic, self.make("sensor_msgs/Image", self.header(ms, frame_id), *fields)))
        return self

    def compressed(self, topic, array, message_format, prefix=b""):
        """Add a `CompressedImage` that holds `prefix` followed by the array as a PNG file."""
        return self.encoded(topic, prefix + cv2.imencode(".png", array)[1].tobytes(), message_format)

    def encoded(self, topic, content, message_format, ms=0):
        """Add a `CompressedImage` that holds exactly these bytes."""
        fields = self.header(ms, "optical"), message_format, np.frombuffer(content, np.uint8)
        self.messages.append((topic, self.make("sensor_msgs/CompressedImage", *fields)))
        return self

    def imu(self, frame_id, acceleration, ms=0):
        """Add a reading of an accelerometer."""
        vector, unknown = partial(self.make, "geometry_msgs/Vector3"), np.zeros(9)
        fields = self.make("geometry_msgs/Quaternion", 0, 0, 0, 1), unknown, vector(0, 0, 0), unknown
        message = self.make("sensor_msgs/Imu", self.header(ms, frame_id), *fields, vector(*acceleration), unknown)
        self.messages.append(("/camera/imu", message))
        return self

    def link(self, parent, child, x, quaternion=(0, 0, 0, 1), ms=None):
        """Add a transform that places the child `x` metres along the parent's x axis. It is static without a time."""
        parts = self.make("geometry_msgs/Vector3", x, 0, 0), self.make("geometry_msgs/Quaternion", *quaternion)
        link = self.make(
            "geometry_msgs/TransformStamped",
            self.header(ms or 0, parent),
            child,
            self.make("geometry_msgs/Transform", *parts),
        )
        self.messages.append(("/tf_static" if ms is None else "/tf", self.make("tf2_msgs/TFMessage", [link])))
        return self

    def write(self, start_ns=1, storage="SQLITE3", *, use_sim_time=False):
        """Write the bag unless it exists, and return its path. `use_sim_time` records messages at their stamps."""
        if not self.path.exists():
            serialize = self.store.serialize_ros1 if self.version == 1 else self.store.serialize_cdr
            open_rosbag2 = partial(rosbag2.Writer, version=8, storage_plugin=rosbag2.StoragePlugin[storage])
            with (rosbag1.Writer if self.version == 1 else open_rosbag2)(self.path) as writer:
                kinds = {topic: message.__msgtype__ for topic, message in self.messages}
                links = {
                    topic: writer.add_connection(topic, kind, typestore=self.store) for topic, kind in kinds.items()
                }
                for time, (topic, message) in enumerate(self.messages):
                    stamped = message.transforms[0] if hasattr(message, "transforms") else message
                    recorded_ns = get_stamp_ns(stamped) if use_sim_time else start_ns + time
                    writer.write(links[topic], recorded_ns, serialize(message, kinds[topic]))
        return self.path

    def read(self, **settings):
        """Write the bag, and return everything that `open_source` yields for it."""
        with open_source(self.write(), **settings) as source:
            return list(source)
