"""The options for reading a camera or a recording."""

from collections.abc import Sequence
from dataclasses import dataclass

from edge_rgbd.vision.camera import Camera
from edge_rgbd.vision.camera_info import CameraInfo


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keyword arguments of `open_source`.

    Attributes:
        camera: The intrinsics of the colour image. They replace those that the source provides.
        rectified: Whether lens distortion has been removed from the images. By default, that is assumed only for ROS
            topics with `rect` in their name.
        depth_unit_mm: The size of one depth unit in directories, bags and ROS topics, in millimetres. Camera drivers
            know their own unit, and ignore this.
        color_topic: The ROS topic of the colour images, for when the automatic choice is wrong or ambiguous.
        depth_topic: The ROS topic of the depth images, likewise.
        assume_aligned: Assume that depth covers exactly the same view as colour, whatever its size, `frame_id` and
            `camera_info` say.
        target_frame: The ROS coordinate frame in which detections are to be given, such as `base_link`. Each frame's
            `target` then holds the camera's pose in it, from TF at the image's time.
        ignore_gravity: Do not take the direction of gravity from TF or from an IMU topic.
        ros_args: The arguments that would follow `--ros-args`, such as `["-r", "__ns:=/left"]`, for the source `ros`.
    """

    camera: Camera | CameraInfo | None = None
    rectified: bool | None = None
    depth_unit_mm: float | None = None
    color_topic: str | None = None
    depth_topic: str | None = None
    assume_aligned: bool = False
    target_frame: str | None = None
    ignore_gravity: bool = False
    ros_args: Sequence[str] = ()

    @property
    def needs_moving_transforms(self) -> bool:
        """Whether a ROS source must read `/tf`, for the target frame or for the direction of gravity."""
        return bool(self.target_frame) or not self.ignore_gravity

    def choose_camera(self, source_camera: Camera | CameraInfo, *, rectified: bool = False) -> Camera:
        """Return the camera from these settings if there is one, and otherwise the source's own.

        `rectified` says whether the source believes that its images are rectified. The setting of the same name
        overrides it.
        """
        chosen = self.camera or source_camera
        if isinstance(chosen, Camera):
            return chosen
        return Camera.from_info(chosen, rectified=rectified if self.rectified is None else self.rectified)
