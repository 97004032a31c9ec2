"""Render synthetic table-top scenes as a Kinect v1 would see them, with noisy, quantised depth that has holes."""

import csv
import io
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from edge_rgbd.console import progress
from edge_rgbd.data.dataset import MANIFEST
from edge_rgbd.files import write_atomically
from edge_rgbd.vision.camera import KINECT_V1
from edge_rgbd.vision.crops import Box
from edge_rgbd.vision.frame import SYNTHETIC_MARK
from edge_rgbd.vision.rotations import make_z_rotation

CAMERA = KINECT_V1

HEIGHT, WIDTH = 480, 640
# The distance between the Kinect's infrared projector and its camera, and the resolution of its disparity.
_BASELINE_M = 0.075
_DISPARITY_STEP_PX = 1 / 8
# The number of sphere-tracing iterations along each ray.
_MARCH_STEPS = 28

# A shape is a signed distance function of points [3, N]. It is about one unit in radius and stands on z = 0.
_Shape = Callable[[np.ndarray], np.ndarray]


def _ball(p: np.ndarray) -> np.ndarray:
    return np.sqrt(p[0] ** 2 + p[1] ** 2 + (p[2] - 0.85) ** 2) - 0.85


def _can(p: np.ndarray) -> np.ndarray:
    return np.maximum(np.hypot(p[0], p[1]) - 0.65, np.abs(p[2] - 1.1) - 1.1)


def _box(p: np.ndarray) -> np.ndarray:
    return np.maximum(np.maximum(np.abs(p[0]) - 0.9, np.abs(p[1]) - 0.55), np.abs(p[2] - 0.9) - 0.9)


def _cone(p: np.ndarray) -> np.ndarray:
    return np.maximum(0.91 * np.hypot(p[0], p[1]) + 0.41 * (p[2] - 2.2), -p[2])


def _bowl(p: np.ndarray) -> np.ndarray:
    return np.maximum(np.abs(np.sqrt(p[0] ** 2 + p[1] ** 2 + (p[2] - 1.15) ** 2) - 1.1) - 0.08, p[2] - 1.05)


# The shape and RGB colour of each class. Only colour tells the two cans apart. None means a random colour.
_KINDS: dict[str, tuple[_Shape, tuple[int, int, int] | None]] = {
    "ball": (_ball, None),
    "box": (_box, None),
    "red_can": (_can, (205, 40, 40)),
    "bowl": (_bowl, None),
    "blue_can": (_can, (40, 70, 205)),
    "cone": (_cone, None),
}
CLASSES = list(_KINDS)
# The eight (x, y) positions on the table where an object may stand.
_POSITIONS_M = [(x, y) for y in (0.17, -0.1) for x in (-0.3, -0.1, 0.1, 0.3)]


@dataclass(frozen=True)
class Scene:
    """One rendered frame: uint8 [H, W, 3] colour, uint16 [H, W] depth, and the label and box of each object."""

    rgb: np.ndarray
    depth_mm: np.ndarray
    objects: list[tuple[str, Box]]


@dataclass(frozen=True)
class PlacedObject:
    """One object on the table, with the [3] point on which it stands, its turn about z, and its RGB colour."""

    label: str
    base_m: np.ndarray
    size_m: float
    angle_rad: float
    color: np.ndarray


@dataclass(frozen=True)
class Table:
    """A table with objects on it. Its [H, W, 3] texture is fixed to the image, and `light` points to the lamp."""

    texture: np.ndarray
    light: np.ndarray
    objects: list[PlacedObject]


@dataclass(frozen=True)
class Viewpoint:
    """A camera that looks down at the table's centre. At a heading of 0, it looks along the table's y axis."""

    pitch_rad: float
    distance_m: float
    heading_rad: float = 0.0


def render_scene(rng: np.random.Generator, labels: Sequence[str]) -> Scene:
    """Render one object for each of up to eight `labels` on a random table, from a random viewpoint."""
    viewpoint = Viewpoint(rng.uniform(math.radians(38), math.radians(52)), rng.uniform(0.85, 1.1))
    return render(generate_table(rng, labels), viewpoint, rng)


def generate_table(rng: np.random.Generator, labels: Sequence[str]) -> Table:
    """Choose a table's texture and light, and the position, size and colour of an object for each of `labels`."""
    grain = cv2.resize(rng.uniform(0.9, 1.1, (40, 5)).astype(np.float32), (WIDTH, HEIGHT))
    tint = (rng.uniform(130, 200) * rng.uniform((1, 0.85, 0.7), (1.1, 1, 0.95))).astype(np.float32)
    light = np.array([rng.uniform(-0.5, 0.5), -0.5, 0.75])
    objects = []
    for label, position in zip(labels, rng.permutation(_POSITIONS_M)[: len(labels)], strict=True):
        base_m, size_m = np.append(position + rng.uniform(-0.015, 0.015, 2), 0), rng.uniform(0.042, 0.056)
        angle_rad, usual_color = rng.uniform(0, math.pi), _KINDS[label][1]
        color = rng.uniform(30, 235, 3) if usual_color is None else usual_color + rng.uniform(-25, 25, 3)
        objects.append(PlacedObject(label, base_m, size_m, angle_rad, color))
    return Table(grain[..., None] * tint, light, objects)


def render(table: Table, viewpoint: Viewpoint, rng: np.random.Generator) -> Scene:
    """Render one frame, with the sensor's noise drawn from `rng`. The table's z axis points up."""
    forward = np.array([0, math.cos(viewpoint.pitch_rad), -math.sin(viewpoint.pitch_rad)])
    heading = make_z_rotation(viewpoint.heading_rad)
    axes = (heading @ np.stack([[1, 0, 0], np.cross(forward, [1, 0, 0]), forward], axis=1)).astype(np.float32)
    eye = (-viewpoint.distance_m * heading @ forward).astype(np.float32)
    v, u = np.indices((HEIGHT, WIDTH), np.float32)
    # Each ray has unit length along the optical axis, so the parameter of a point on it is its depth in metres.
    rays = np.dstack([(u - CAMERA.cx) / CAMERA.fx, (v - CAMERA.cy) / CAMERA.fy, np.ones_like(u)]) @ axes.T
    depth, rgb = -eye[2] / rays[..., 2], table.texture.copy()
    object_index = np.full(depth.shape, -1)

    for index, placed in enumerate(table.objects):
        shape, base, size = _KINDS[placed.label][0], placed.base_m, placed.size_m
        x, y, z = (base + np.array([0, 0, 1.1 * size]) - eye) @ axes
        reach = 1.9 * size
        near = (np.abs(u - CAMERA.cx - CAMERA.fx * x / z) < CAMERA.fx * reach / z) & (
            np.abs(v - CAMERA.cy - CAMERA.fy * y / z) < CAMERA.fy * reach / z
        )
        rotation = make_z_rotation(placed.angle_rad)
        hit_depth, normals = _trace_rays(
            shape, rotation @ (eye - base) / size, rotation @ rays[near].T / size, z - reach
        )
        seen = hit_depth < depth[near]
        pixels = tuple(axis[seen] for axis in np.nonzero(near))
        shade = 0.45 + 0.6 * np.clip((rotation @ table.light) @ normals[:, seen], 0, 1)
        depth[pixels], object_index[pixels], rgb[pixels] = hit_depth[seen], index, shade[:, None] * placed.color

    rgb = cv2.GaussianBlur(rgb, (3, 3), 0.7) + 3 * rng.standard_normal((HEIGHT, WIDTH, 1), np.float32)
    objects = [
        (placed.label, Box(*cv2.boundingRect((object_index == index).view(np.uint8))))
        for index, placed in enumerate(table.objects)
    ]
    return Scene(rgb.clip(0, 255).astype(np.uint8), _simulate_kinect_depth(depth, rng), objects)


def _trace_rays(shape: _Shape, origin: np.ndarray, rays: np.ndarray, start: float) -> tuple[np.ndarray, np.ndarray]:
    """Intersect rays [3, N] with a shape by sphere tracing, beginning at the depth `start`.

    Returns:
        The depths [N], which are infinite where a ray misses, and the unit surface normals [3, N].
    """
    origin, rays = origin[:, None].astype(np.float32), rays.astype(np.float32)
    length = np.linalg.norm(rays, axis=0)
    depth = np.full_like(length, start)
    for _ in range(_MARCH_STEPS):
        depth += np.minimum(shape(origin + depth * rays), 1) / length
    points = origin + depth * rays
    gap = shape(points)
    gradient = np.stack([shape(points + 0.01 * axis[:, None]) - gap for axis in np.eye(3)])
    return np.where(gap < 0.01, depth, np.inf), gradient / np.maximum(np.linalg.norm(gradient, axis=0), 1e-9)


def _simulate_kinect_depth(depth_m: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add a Kinect's shadows, dropouts, noise and quantisation to exact depth, and return uint16 millimetres."""
    disparity = CAMERA.fx * _BASELINE_M / depth_m
    # The projector is beside the camera, so a nearer surface casts a shadow in which nothing is read.
    projected = np.arange(WIDTH) - disparity
    shadow = projected > np.minimum.accumulate(projected[:, ::-1], axis=1)[:, ::-1] + 1
    dropout = cv2.resize(rng.random((HEIGHT // 6, WIDTH // 6), np.float32), (WIDTH, HEIGHT)) > 0.94
    noise = cv2.resize(0.06 * rng.standard_normal((HEIGHT // 2, WIDTH // 2), np.float32), (WIDTH, HEIGHT))
    measured = np.round((disparity + noise) / _DISPARITY_STEP_PX) * _DISPARITY_STEP_PX
    return np.where(shadow | dropout, 0, np.round(1000 * CAMERA.fx * _BASELINE_M / measured)).astype(np.uint16)


def write_dataset(directory: Path, *, scenes: int, seed: int = 0) -> None:
    """Write `scenes` frames, each with one object of every class, and a manifest of their boxes.

    Each scene is a group in the manifest, so its objects stay in the same split.
    """
    rng = np.random.default_rng(seed)
    rendered = (render_scene(rng, CLASSES) for _ in progress(range(scenes), "Rendering scenes", total=scenes))
    write_scenes(directory, rendered, "scene")


def write_scenes(directory: Path, scenes: Iterable[Scene], prefix: str, *, group: str | None = None) -> None:
    """Write numbered frames, a note that they are synthetic, and last a manifest of their boxes.

    The frames share the manifest's `group`. Without one, each frame is a group of its own.
    """
    write_atomically(directory / SYNTHETIC_MARK, b"These frames were rendered by edge-rgbd. No camera saw them.\n")
    manifest = io.StringIO()
    rows = csv.writer(manifest)
    rows.writerow(["color", "depth", "label", "group", *Box._fields])
    for number, scene in enumerate(scenes):
        name = f"{prefix}_{number:04}"
        color, depth = f"{name}.jpg", f"{name}_depth.png"
        (directory / color).write_bytes(cv2.imencode(".jpg", scene.rgb[..., ::-1])[1].tobytes())
        (directory / depth).write_bytes(cv2.imencode(".png", scene.depth_mm)[1].tobytes())
        rows.writerows([color, depth, label, group or name, *box] for label, box in scene.objects)
    write_atomically(directory / MANIFEST, manifest.getvalue().encode())
