"""Read camera calibrations in the form of ROS's `sensor_msgs/CameraInfo`, from messages, files and drivers."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from edge_rgbd.errors import InputError
from edge_rgbd.files import parse_yaml, read_text, wrap_parse_errors

# The distortion models as ROS, Kalibr and the RealSense SDK name them, without separators. Whatever their names
# suggest, RealSense's three Brown-Conrady models all map a ray to its distorted pixel, as `plumb_bob` does.
_RADIAL_TANGENTIAL = re.compile(r"|none|plumbbob|rationalpolynomial|radtan|(inverse|modified)?brownconrady")
_EQUIDISTANT = re.compile(r"equidistant|fisheye|kannalabrandt4")
# The keys of a camera file as ROS saves it, as OpenCV's tutorials do, as `ros2 topic echo` prints it, and as
# Open3D and BOP do.
_MATRIX_KEYS = {
    "k": "k|cameramatrix|camk|intrinsics?(matrix)?",
    "d": "d|dist(ortion)?(coeff?(icient)?s?)?",
    "r": "r|rectificationmatrix",
    "p": "p|projectionmatrix",
}
# The keys of a file that has no matrix. RealSense's tools call the principal point `ppx` and `ppy`.
_PARAMETER_KEYS = ("fx", "fy", "cx|ppx", "cy|ppy")


@dataclass(frozen=True, kw_only=True)
class CameraInfo:
    """A calibration, with the fields and the meaning that ROS gives them. Matrices are stored row by row.

    Attributes:
        k: The 3x3 intrinsic matrix of the raw image.
        d: The distortion coefficients of the raw image.
        distortion_model: The name of the model that `d` belongs to.
        r: The 3x3 rotation from the raw image's axes to the rectified image's. Empty or all zeros means no rotation.
        p: The 3x4 projection matrix of the rectified image. If it is empty or all zeros, `k` is used instead.
        width: The width at which the camera was calibrated, in pixels, or 0 if it is unknown.
        height: The height at which the camera was calibrated.
        binning: How many sensor pixels make one image pixel, horizontally and vertically. 0 means 1.
        roi: The x, y, width and height of the part of the sensor that is read, before binning. Zeros mean all of it.
        name: The kind of camera, such as `realsense`.
        depth_unit_mm: The size of one step in the camera's depth images, if its file states a `depth_scale`.
    """

    k: tuple[float, ...]
    d: tuple[float, ...] = ()
    distortion_model: str = ""
    r: tuple[float, ...] = ()
    p: tuple[float, ...] = ()
    width: int = 0
    height: int = 0
    binning: tuple[int, int] = (0, 0)
    roi: tuple[int, int, int, int] = (0, 0, 0, 0)
    name: str = ""
    depth_unit_mm: float | None = None

    @classmethod
    def from_message(cls, message: Any, name: str = "") -> "CameraInfo":
        """Convert a ROS 2 message, or a ROS 1 message, which spells its matrices in capitals."""
        k, d, r, p = (tuple(map(float, getattr(message, x))) for x in ("kdrp" if hasattr(message, "k") else "KDRP"))
        return cls(
            k=k,
            d=d,
            distortion_model=message.distortion_model,
            r=r,
            p=p,
            width=message.width,
            height=message.height,
            binning=(message.binning_x, message.binning_y),
            roi=(message.roi.x_offset, message.roi.y_offset, message.roi.width, message.roi.height),
            name=name,
        )

    @classmethod
    def from_file(cls, path: str | Path) -> "CameraInfo":
        """Read a camera file as ROS, OpenCV, Open3D or BOP writes it, or a text file that holds only the matrix."""
        is_per_frame = Path(path).name.lower() == "scene_camera.json"
        text = read_text(Path(path), "a list or record" if is_per_frame else "a settings file")
        # OpenCV's first line is not valid YAML, and neither are the tabs in Open3D's JSON.
        text = re.sub(r"\A%YAML:.*", "", text)
        with wrap_parse_errors(path):
            if numbers := _parse_plain_numbers(text):
                fields = {"k": numbers}
            elif is_per_frame:
                fields = _parse_per_frame_fields(text)
            else:
                fields = _normalise_keys(parse_yaml(text.replace("\t", " ") if text.lstrip().startswith("{") else text))
            return cls._from_fields(fields)

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> "CameraInfo":
        k, d, r, p = (_read_numbers(fields, keys) for keys in _MATRIX_KEYS.values())
        k = _build_intrinsic_matrix(k or tuple(x for key in _PARAMETER_KEYS for x in _read_numbers(fields, key)))
        if len(r) not in (0, 9) or len(p) not in (0, 12):
            raise InputError("expected 9 numbers in the rectification matrix, and 12 in the projection matrix")
        roi = _normalise_keys(fields.get("roi") or {})
        left, top, width, height = (_read_integer(roi, key) for key in ("xoffset", "yoffset", "width", "height"))
        is_fisheye = _read_integer(fields, "fisheyemodel")
        return cls(
            k=k,
            d=d,
            distortion_model="equidistant" if is_fisheye else str(fields.get("distortionmodel", "")),
            r=r,
            p=p,
            width=_read_integer(fields, "(image)?width"),
            height=_read_integer(fields, "(image)?height"),
            binning=(_read_integer(fields, "binningx"), _read_integer(fields, "binningy")),
            roi=(left, top, width, height),
            name=str(fields.get("cameraname", "")),
            depth_unit_mm=next(map(_convert_depth_scale, _read_numbers(fields, "depthscale")), None),
        )

    @property
    def is_calibrated(self) -> bool:
        """Whether there is a calibration. A driver without one publishes zeros."""
        return bool(self.k[0])

    def compute_pose(self, *, rectified: bool) -> np.ndarray:
        """Return the [4, 4] transform from the image's own optical frame to the frame that `p` projects from.

        It differs from the identity for stereo cameras, whose images may all carry the first camera's `frame_id`.
        """
        pose = np.eye(4)
        if any(self.r) and not rectified:
            pose[:3, :3] = np.reshape(self.r, (3, 3))
        if any(self.p) and self.p[0] and self.p[5]:
            pose[:2, 3] = -self.p[3] / self.p[0], -self.p[7] / self.p[5]
        return pose

    def is_fisheye(self) -> bool:
        """Tell whether the lens model is equidistant. Raise `InputError` for distortion in an unknown model."""
        model = _normalise_name(self.distortion_model)
        if _EQUIDISTANT.fullmatch(model):
            return True
        if any(self.d) and not _RADIAL_TANGENTIAL.fullmatch(model):
            raise InputError(
                f"unknown distortion model {self.distortion_model!r}; expected plumb_bob, rational_polynomial or "
                "equidistant"
            )
        return False


def _parse_plain_numbers(text: str) -> list[str] | None:
    """Return the numbers of a file that holds nothing else, apart from brackets and comments, or else None.

    Commas separate the numbers, unless spaces, tabs or semicolons already do and every comma is within a number.
    """
    text = re.sub(r"#.*|[][]", " ", text)
    if not re.fullmatch(r"[-+\d\s.,;eE]+", text):
        return None
    has_decimal_commas = "." not in text and re.search(r"\d[ \t;]+[-\d]", text) and not re.search(r",\s", text)
    return (text.replace(",", ".") if has_decimal_commas else text.replace(",", " ")).replace(";", " ").split()


def _parse_per_frame_fields(text: str) -> dict[str, Any]:
    """Return the fields of BOP's `scene_camera.json`, which has an entry for each frame."""
    frames = map(_normalise_keys, msgspec.json.decode(text, type=dict[str, dict[str, Any]]).values())
    cameras = [{key: value for key, value in fields.items() if key in ("camk", "depthscale")} for fields in frames]
    if any(fields != cameras[0] for fields in cameras):
        raise InputError("its frames have different intrinsics, so they cannot be read as one camera's")
    return cameras[0] if cameras else {}


def _build_intrinsic_matrix(numbers: tuple[float, ...]) -> tuple[float, ...]:
    """Return the 3x3 matrix, row by row, from fx, fy, cx and cy, or from a 3x3 or 4x4 matrix in either order."""
    if len(numbers) == 4:
        fx, fy, cx, cy = numbers
        return fx, 0, cx, 0, fy, cy, 0, 0, 1
    if len(numbers) not in (9, 16):
        raise InputError(
            "expected `camera_matrix:` with `data: [fx, 0, cx, 0, fy, cy, 0, 0, 1]` under it, or the keys fx, fy, "
            "cx and cy"
        )
    matrix = np.reshape(numbers, (3, 3) if len(numbers) == 9 else (4, 4))[:3, :3]
    # Open3D and MATLAB store the matrix column by column.
    matrix = matrix if matrix[:2, 2].any() else matrix.T
    if matrix[2, :2].any():
        raise InputError(f"the last row of the camera matrix is {matrix[2].tolist()}; expected 0, 0, 1")
    return tuple(matrix.ravel().tolist())


def _convert_depth_scale(depth_scale: float) -> float:
    """Convert a `depth_scale` to millimetres per step.

    It is in metres per step for RealSense, in millimetres per step for BOP, and in steps per metre for Open3D. For real
    cameras, these three lie in ranges that are far apart.
    """
    if not 0 < depth_scale < np.inf:
        raise InputError(f"the depth_scale is {depth_scale:g}; expected a positive number")
    unit_mm = 1000 * depth_scale if depth_scale < 0.02 else depth_scale if depth_scale < 30 else 1000 / depth_scale
    return round(unit_mm, 6)


def _normalise_name(name: str) -> str:
    """Lower the case and remove separators, so that `camera_matrix` and `cameraMatrix` compare equal."""
    return re.sub(r"[\s_-]", "", name.lower())


def _normalise_keys(fields: object) -> dict[str, Any]:
    if not isinstance(fields, dict):
        raise InputError("expected YAML or JSON with keys such as `camera_matrix:`, or a 3x3 matrix")
    return {_normalise_name(key): value for key, value in fields.items()}


def _read_numbers(fields: dict[str, Any], key_pattern: str) -> tuple[float, ...]:
    """Read the number, list or matrix under the one key that matches. If there is no such key, the result is empty."""
    keys = [key for key in fields if re.fullmatch(key_pattern, key)]
    if len(keys) > 1:
        raise InputError(f"the keys {' and '.join(keys)} describe the same thing; remove one")
    if not keys:
        return ()
    value = fields[keys[0]]
    try:
        numbers = _normalise_keys(value)["data"] if isinstance(value, dict) else value
        return tuple(np.array(numbers, float).ravel().tolist())
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"expected numbers under the key {keys[0]}, or under its `data:`") from error


def _read_integer(fields: dict[str, Any], key_pattern: str) -> int:
    """Read the non-negative integer under the key that matches, or return 0 if there is no such key."""
    numbers = _read_numbers(fields, key_pattern) or (0.0,)
    if len(numbers) > 1 or numbers[0] < 0 or not numbers[0].is_integer():
        raise InputError(f"expected one whole number for a size, an offset or binning, not {numbers[0]:g}")
    return int(numbers[0])
