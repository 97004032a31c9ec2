"""A camera's intrinsics and lens distortion, and the `camera.yaml` file that stores them."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from edge_rgbd.errors import InputError
from edge_rgbd.files import wrap_parse_errors
from edge_rgbd.listing import find_entry
from edge_rgbd.vision.camera_info import CameraInfo

CAMERA_FILE = "camera.yaml"
# In order of preference. Notepad adds the suffix `.txt` without showing it.
_CAMERA_FILES = (
    CAMERA_FILE, "camera.yml", f"{CAMERA_FILE}.txt", "scene_camera.json", "camera.json", "camera_intrinsic.json",
    "intrinsics.json", "intrinsics.txt", "camera-intrinsics.txt", "cam_k.txt",
)  # fmt: skip


def find_camera_file(directory: Path) -> Path | None:
    """Find a directory's camera file, under our name or one that public datasets and capture tools use."""
    return find_entry(directory, *_CAMERA_FILES)


def read_camera_info(path: str | Path) -> CameraInfo:
    """Read a camera file. Raise `InputError`, with its path, unless its numbers describe a camera."""
    info = CameraInfo.from_file(path)
    with wrap_parse_errors(path):
        Camera.from_info(info, rectified=False)
    return info


@dataclass(frozen=True)
class Camera:
    """The intrinsics of the image that colour and depth are both aligned to.

    Attributes:
        fx: The horizontal focal length, in pixels.
        fy: The vertical focal length, in pixels.
        cx: The column of the principal point. The centre of the first pixel is 0.
        cy: The row of the principal point.
        name: The kind of camera, such as `kinect_v1`.
        width: The image's width in pixels, if it is known. A frame of another size is refused.
        height: The image's height in pixels, if it is known.
        distortion: The lens distortion in OpenCV's order: k1, k2, p1, p2, k3, k4, k5, k6, s1, s2, s3, s4.
            Coefficients that are left out are zero.
        fisheye: Whether the lens follows the equidistant model, whose `distortion` is k1, k2, k3, k4.
        origin_m: The x and y of the optical centre in the frame that positions are given in, in metres. It is zero
            except for the second camera of a stereo pair.

    Raises:
        InputError: If the numbers cannot describe a camera.
    """

    fx: float
    fy: float
    cx: float
    cy: float
    name: str = ""
    width: int | None = field(default=None, compare=False)
    height: int | None = field(default=None, compare=False)
    distortion: tuple[float, ...] = ()
    fisheye: bool = False
    origin_m: tuple[float, float] = (0.0, 0.0)

    def __post_init__(self) -> None:
        for name in ("fx", "fy", "cx", "cy"):
            object.__setattr__(self, name, float(getattr(self, name)))
        coefficients = [float(value) for value in self.distortion]
        while coefficients and not coefficients[-1]:
            coefficients.pop()
        object.__setattr__(self, "distortion", tuple(coefficients))
        if not all(map(math.isfinite, (self.fx, self.fy, self.cx, self.cy))) or min(self.fx, self.fy) < 10:
            raise InputError(
                f"fx={self.fx:g}, fy={self.fy:g}, cx={self.cx:g}, cy={self.cy:g} cannot describe a camera; "
                "give them in pixels, such as fx=525"
            )
        max_coefficients = 4 if self.fisheye else 12
        if len(coefficients) > max_coefficients or not all(map(math.isfinite, coefficients)):
            raise InputError(
                f"the lens distortion is {coefficients}; expected at most {max_coefficients} finite coefficients"
            )
        if (self.width is None) != (self.height is None):
            raise InputError("a camera needs both its image's width and height, or neither")

    @classmethod
    def from_file(cls, path: str | Path, *, rectified: bool = False) -> "Camera":
        """Read a camera file as ROS, OpenCV, Open3D or BOP writes it, or a text file that holds only the matrix.

        Args:
            path: The file.
            rectified: Whether lens distortion has already been removed from the images.

        Returns:
            The camera. It has an image size and lens distortion if the file gives them, except that the camera of
            rectified images has no distortion.

        Raises:
            InputError: If the file cannot be read, or does not describe a camera.
        """
        return cls.from_info(read_camera_info(path), rectified=rectified)

    @classmethod
    def from_info(cls, info: CameraInfo, *, rectified: bool) -> "Camera":
        """Return the geometry of the raw or the rectified image, after the region of interest and binning."""
        if not info.is_calibrated:
            raise InputError("the camera is not calibrated, as its camera_info holds zeros; give --camera")
        if rectified and any(info.p):
            fx, _, cx, _, _, fy, cy, *_ = info.p
        else:
            fx, _, cx, _, fy, cy, *_ = info.k
        left, top, width, height = info.roi
        width, height = width or info.width, height or info.height
        bin_x, bin_y = (max(factor, 1) for factor in info.binning)
        return cls(
            fx / bin_x,
            fy / bin_y,
            # A binned pixel's centre is the mean of its sensor pixels' centres.
            (cx - left - (bin_x - 1) / 2) / bin_x,
            (cy - top - (bin_y - 1) / 2) / bin_y,
            info.name,
            width=width // bin_x or None,
            height=height // bin_y or None,
            distortion=() if rectified else info.d,
            fisheye=not rectified and info.is_fisheye(),
        )

    @property
    def is_pinhole(self) -> bool:
        """Whether the lens has no distortion."""
        return not (self.distortion or self.fisheye)

    def check_frame_size(self, shape: tuple[int, ...]) -> None:
        """Raise `InputError` if the camera knows its image size, and a whole frame's shape is not that size."""
        if self.width is not None and (self.height, self.width) != shape[:2]:
            raise InputError(
                f"the camera's intrinsics are for {self.width}x{self.height} images, but the frame is "
                f"{shape[1]}x{shape[0]}; give the intrinsics for this size (--camera)"
            )

    def to_yaml(self, width: int, height: int) -> bytes:
        """Describe the camera, for images of the given size, as a ROS `camera_info` YAML file."""
        matrix = {"rows": 3, "cols": 3, "data": [self.fx, 0.0, self.cx, 0.0, self.fy, self.cy, 0.0, 0.0, 1.0]}
        fields = {"camera_name": self.name, "image_width": width, "image_height": height, "camera_matrix": matrix}
        if not self.is_pinhole:
            radial = ("plumb_bob", 5) if len(self.distortion) <= 5 else ("rational_polynomial", 8)
            fields["distortion_model"], count = ("equidistant", 4) if self.fisheye else radial
            coefficients = [*self.distortion, *[0.0] * (count - len(self.distortion))]
            fields["distortion_coefficients"] = {"rows": 1, "cols": len(coefficients), "data": coefficients}
        return yaml.safe_dump(fields, default_flow_style=None, sort_keys=False).encode()

    def is_same_kind(self, other: "Camera") -> bool:
        """Tell whether two cameras are probably the same type of device.

        If both are named after one of our drivers, the names decide. Otherwise their focal lengths must agree to within
        about 12%.
        """
        kinds = {self.name, other.name}
        if kinds <= {"kinect_v1", "kinect_v2", "azure_kinect", "realsense"}:
            return len(kinds) == 1
        return abs(math.log(self.fx / other.fx)) < 0.12

    def __str__(self) -> str:
        return f"{self.name or 'a camera'} with a focal length of {self.fx:.0f} px"


# The nominal intrinsics of a Kinect v1's colour image at 640x480.
KINECT_V1 = Camera(525.0, 525.0, 319.5, 239.5, "kinect_v1")
