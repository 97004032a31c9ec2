"""Find the direction of gravity in a camera's frame, from ROS's transforms or from an IMU."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from edge_rgbd.sources.ros_images import get_stamp_ns
from edge_rgbd.sources.timeline import History, SourceClock, Time, get_sample_stamp
from edge_rgbd.sources.transforms import MissingTransformError, TransformTree

# By ROS's conventions, the z axis of each of these frames points up.
_LEVEL_FRAMES = ("map", "world", "odom", "base_footprint", "base_link")
# A direction is needed only roughly, so a transform or an IMU's reading may be this far from the image's time.
_TOLERANCE_NS = 300_000_000
# An IMU's acceleration is averaged over this time, up to the last reading before the image.
_AVERAGING_NS = 100_000_000
# An acceleration that differs from gravity's by more than a fifth is not used, as the robot may be moving sharply.
_GRAVITY_M_S2, _MAX_DIFFERENCE = 9.81, 0.2


def list_imu_topics(types: Mapping[str, str]) -> list[str]:
    """List the IMU topics. `types` maps each topic to its message type."""
    return sorted(topic for topic, kind in types.items() if kind == "sensor_msgs/msg/Imu")


class Gravity:
    """Estimates the direction of gravity from each IMU's recent acceleration, or from a level frame of TF."""

    def __init__(self, transforms: TransformTree, clock: SourceClock) -> None:
        self._transforms = transforms
        self._imus: defaultdict[str, History] = defaultdict(lambda: History(clock))

    def add_imu(self, message: Any) -> None:
        """Add a `sensor_msgs/Imu` message. One without an acceleration, such as a gyroscope's, is ignored."""
        reading = message.linear_acceleration
        acceleration = reading.x, reading.y, reading.z
        if message.linear_acceleration_covariance[0] >= 0 and 0 < math.hypot(*acceleration) < math.inf:
            self._imus[message.header.frame_id].add(get_stamp_ns(message), acceleration)

    def estimate_direction(self, frame_id: str, time: Time) -> tuple[float, float, float] | None:
        """Return the direction of gravity in a coordinate frame at a time, or None if it is unknown."""
        # An IMU at rest measures an acceleration that points up.
        imu_vectors = [(name, _average_acceleration(history, time)) for name, history in self._imus.items()]
        for name, up in (*imu_vectors, *((name, np.array([0, 0, 1])) for name in _LEVEL_FRAMES)):
            if up is not None:
                with suppress(MissingTransformError):
                    rotation = self._transforms.lookup_transform(name, frame_id, time, _TOLERANCE_NS)[:3, :3]
                    x, y, z = (-up @ rotation).tolist()
                    return x, y, z
        return None


def _average_acceleration(history: History, time: Time) -> np.ndarray | None:
    """Return an IMU's mean acceleration at a time, or None if it has no reading then or is not at rest."""
    samples = history.get_samples(time)
    end_index = max(bisect_right(samples, time.stamp_ns, key=get_sample_stamp), 1)
    if not samples or abs((end_ns := samples[end_index - 1][0]) - time.stamp_ns) > _TOLERANCE_NS:
        return None
    start_index = bisect_left(samples, end_ns - _AVERAGING_NS, key=get_sample_stamp)
    mean = np.mean([acceleration for _, acceleration in samples[start_index:end_index]], axis=0)
    return mean if abs(math.hypot(*mean) / _GRAVITY_M_S2 - 1) < _MAX_DIFFERENCE else None
