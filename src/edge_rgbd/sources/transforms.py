"""The transforms between ROS's coordinate frames, static and moving. Bags need them too, so tf2 is not used.

A transform is a homogeneous [4, 4] matrix, with its translation in metres.
"""

from bisect import bisect_left
from typing import Any

import cv2
import numpy as np

from edge_rgbd.errors import InputError
from edge_rgbd.sources.ros_images import get_stamp_ns
from edge_rgbd.sources.timeline import History, SourceClock, Time, get_sample_stamp
from edge_rgbd.vision.rotations import to_matrix

STATIC_TRANSFORMS, MOVING_TRANSFORMS = "/tf_static", "/tf"
# The default name of the node of `run --publish`, which prefixes the names of its frames.
NODE_NAME = "edge_rgbd"

# An optical frame has z ahead, x to the right and y down. A body frame has x ahead, y to the left and z up.
_BODY_FROM_OPTICAL = np.array([[0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1.0]])
# The optical axes of one camera's colour and depth sensors must agree to within about 45 degrees.
_MIN_AXIS_COSINE = 0.7


class MissingTransformError(InputError):
    """Two frames are not linked, or not at the time that was asked for."""


class TooEarlyError(MissingTransformError):
    """The time is before the first transform of a moving link, so no later message can help."""


def transform_to_matrix(transform: Any) -> np.ndarray:
    """Convert a `geometry_msgs/Transform`, which is a quaternion and a translation, to a [4, 4] matrix."""
    q, t = transform.rotation, transform.translation
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = to_matrix((q.x, q.y, q.z, q.w)), (t.x, t.y, t.z)
    return matrix


class _MovingLink:
    """The recent `geometry_msgs/Transform` messages from one frame to its parent."""

    def __init__(self, child: str, parent: str, clock: SourceClock) -> None:
        self.child, self.parent, self.history = child, parent, History(clock)

    def interpolate_transform(self, time: Time | None, tolerance_ns: int) -> np.ndarray:
        """Return the transform at a time up to `tolerance_ns` outside the history, or the latest one for None."""
        if time is None:
            return transform_to_matrix(self.history.latest)
        link = f"the link from {self.parent!r} to {self.child!r}"
        if not (samples := self.history.get_samples(time)):
            raise MissingTransformError(f"{link} has not been published since the clock was reset")
        first_ns, last_ns, time_ns = samples[0][0], samples[-1][0], time.stamp_ns
        if not first_ns - tolerance_ns <= time_ns <= last_ns + tolerance_ns:
            raise (TooEarlyError if time_ns < first_ns else MissingTransformError)(
                f"{link} is known only from {first_ns / 1e9:.3f} to {last_ns / 1e9:.3f} s"
            )
        index = bisect_left(samples, min(time_ns, last_ns), key=get_sample_stamp)
        (start_ns, start), (end_ns, end) = samples[max(index - 1, 0)], samples[index]
        fraction = min((time_ns - start_ns) / (end_ns - start_ns), 1) if end_ns > start_ns else 1
        matrix, end_matrix = transform_to_matrix(start), transform_to_matrix(end)
        rotation_vector = cv2.Rodrigues(matrix[:3, :3].T @ end_matrix[:3, :3])[0]
        matrix[:3, :3] = matrix[:3, :3] @ cv2.Rodrigues(fraction * rotation_vector)[0]
        matrix[:3, 3] += fraction * (end_matrix[:3, 3] - matrix[:3, 3])
        return matrix


class TransformTree:
    """The links between coordinate frames that have been received so far."""

    def __init__(self, clock: SourceClock) -> None:
        self._clock = clock
        self._parents: dict[str, tuple[str, np.ndarray]] = {}
        self._moving: dict[str, _MovingLink] = {}

    def add_link(self, child: str, parent: str, matrix: np.ndarray) -> None:
        """Add a static link whose [4, 4] `matrix` transforms points from the child's frame to the parent's."""
        self._parents[child.lstrip("/")] = parent.lstrip("/"), matrix

    def add_static(self, message: Any) -> None:
        """Add the links of a `tf2_msgs/TFMessage` from `/tf_static`."""
        for link in message.transforms:
            self.add_link(link.child_frame_id, link.header.frame_id, transform_to_matrix(link.transform))

    def add_moving(self, message: Any) -> None:
        """Add the links of a `tf2_msgs/TFMessage` from `/tf`."""
        for link in message.transforms:
            child, parent = link.child_frame_id.lstrip("/"), link.header.frame_id.lstrip("/")
            # The objects that `run --publish` finds are many, and never lie between a camera and a target frame.
            if f"{NODE_NAME}/" in child:
                continue
            if child not in self._moving or self._moving[child].parent != parent:
                self._moving[child] = _MovingLink(child, parent, self._clock)
            self._moving[child].history.add(get_stamp_ns(link), link.transform)

    def lookup_transform(self, target: str, source: str, time: Time | None, tolerance_ns: int = 0) -> np.ndarray:
        """Return the transform from the frame `source` to the frame `target` at a time, or the latest for None.

        Raises:
            MissingTransformError: If the frames are not linked, or a moving link between them has no message within
                `tolerance_ns` on each side of that time.
        """
        missing = f"there is no transform from the camera's frame {source!r} to {target!r}"
        upward, downward = self._list_ancestors(source), self._list_ancestors(target)
        if (common := next((frame for frame in upward if frame in downward), None)) is None:
            linked = ", ".join(upward[1:]) or "no other frame"
            raise MissingTransformError(f"{missing}; /tf and /tf_static link the camera to {linked}")

        def compose_links(frames: list[str]) -> np.ndarray:
            matrix = np.eye(4)
            for frame in frames[: frames.index(common)]:
                if frame in self._parents:
                    matrix = self._parents[frame][1] @ matrix
                else:
                    matrix = self._moving[frame].interpolate_transform(time, tolerance_ns) @ matrix
            return matrix

        try:
            matrix = np.linalg.inv(compose_links(downward)) @ compose_links(upward)
        except MissingTransformError as error:
            assert time
            raise type(error)(f"{missing} at {time.stamp_ns / 1e9:.3f} s: {error}") from None
        if not np.isfinite(matrix).all():
            raise MissingTransformError(f"{missing}: a link between them is not finite")
        return matrix

    def _list_ancestors(self, frame_id: str) -> list[str]:
        """List a frame, its parent, and so on up to the root, or until the links form a cycle."""
        frames = [frame_id.lstrip("/")]
        while frames[-1] in self._parents or frames[-1] in self._moving:
            parent = self._parents[frames[-1]][0] if frames[-1] in self._parents else self._moving[frames[-1]].parent
            if parent in frames:
                break
            frames.append(parent)
        return frames

    def find_optical_frame(self, frame_id: str) -> str:
        """Return the optical frame of a camera whose images carry this `frame_id`.

        Simulators often stamp images with the camera's body frame. The optical frame is then a child of that frame,
        at the same position.
        """
        for child, (parent, matrix) in self._parents.items():
            if parent == frame_id.lstrip("/") and np.allclose(matrix, _BODY_FROM_OPTICAL, atol=2e-3):
                return child
        return frame_id

    def lookup_depth_to_color(self, depth_frame: str, color_frame: str) -> np.ndarray:
        """Return the transform from the depth sensor's optical frame to the colour sensor's.

        Raises:
            InputError: If the frames are not linked, or cannot belong to two sensors that see the same scene.
        """
        frames = f"depth is in the frame {depth_frame!r} and colour in {color_frame!r}"
        hint = "Choose a registered --depth-topic, or pass --assume-aligned if this topic is already registered"
        try:
            # The sensors of one camera are rigidly linked, even if a driver publishes their links on /tf.
            matrix = self.lookup_transform(
                self.find_optical_frame(color_frame), self.find_optical_frame(depth_frame), None
            )
        except MissingTransformError:
            raise InputError(f"{frames}, and {STATIC_TRANSFORMS} does not link them. {hint}") from None
        # Depth may be stamped with a body frame that has no optical child.
        for candidate in (matrix, matrix @ _BODY_FROM_OPTICAL):
            if candidate[2, 2] > _MIN_AXIS_COSINE:
                return candidate
        raise InputError(
            f"{frames}, whose z axes are {np.degrees(np.arccos(matrix[2, 2].clip(-1, 1))):.0f} degrees apart. Images "
            f"must be stamped with optical frames, in which z points ahead. {hint}"
        )
