"""Render the depth of random tables, shelves and totes from any angle, with the true position of each object.

The world's z axis points up, and lengths are in metres. All of these scenes are synthetic.
"""

from dataclasses import dataclass
from itertools import product

import cv2
import numpy as np

from edge_rgbd.vision.camera import KINECT_V1 as CAMERA

SHAPE = 480, 640
_ROWS, _COLUMNS = np.indices(SHAPE, np.float32)
RAYS = np.dstack([(_COLUMNS - CAMERA.cx) / CAMERA.fx, (_ROWS - CAMERA.cy) / CAMERA.fy, np.ones(SHAPE, np.float32)])


def make_z_rotation(angle):
    return np.array([[np.cos(angle), -np.sin(angle), 0], [np.sin(angle), np.cos(angle), 0], [0, 0, 1]])


@dataclass(frozen=True)
class Solid:
    """A box, or an upright cylinder. `base` is the centre of its underside."""

    base: tuple
    size: tuple
    yaw: float = 0.0
    is_round: bool = False

    @property
    def centre(self):
        return np.add(self.base, (0, 0, self.size[2] / 2))

    def depth(self, pose):
        """Return the depth at which each ray meets this solid, which is infinite where it misses."""
        half, to_own = np.array(self.size) / 2, make_z_rotation(-self.yaw)
        axes, eye = to_own @ pose[:3, :3], to_own @ (pose[:3, 3] - self.centre)
        corners = (np.array(list(product((-1, 1), repeat=3))) * half - eye) @ axes
        window = np.s_[:, :]
        if corners[:, 2].min() > 0:
            pixels = (corners[:, :2] / corners[:, 2:] * CAMERA.fx + (CAMERA.cx, CAMERA.cy)).clip(0, 999).astype(int)
            window = tuple(slice(low, high + 2) for low, high in zip(pixels.min(0), pixels.max(0), strict=True))[::-1]
        rays = np.einsum("ij,...j->i...", axes.astype(np.float32), RAYS[window]) + 1e-9
        a, b = ((sign * half - eye).astype(np.float32)[:, None, None] / rays for sign in (-1, 1))
        near, far = np.minimum(a, b).max(0), np.maximum(a, b).min(0)
        if self.is_round:
            length = rays[0] ** 2 + rays[1] ** 2
            closest = -(eye[0] * rays[0] + eye[1] * rays[1]) / length
            chord = np.sqrt(np.maximum(closest**2 - (eye[0] ** 2 + eye[1] ** 2 - half[0] ** 2) / length, 0))
            near, far = np.maximum(near, closest - chord), np.minimum(far, closest + chord)
        depth = np.full(SHAPE, np.inf, np.float32)
        depth[window] = np.where((near < far) & (near > 0), near, np.inf)
        return depth


def make_camera_pose(pitch=45, roll=0, yaw=0, distance=0.8, target=(0, 0, 0)):
    """Return the [4, 4] transform from the camera to the world. Angles are in degrees, and pitch 90 looks down."""
    pitch, roll, yaw = np.radians([pitch, roll, yaw])
    ahead = np.array([0, np.cos(pitch), -np.sin(pitch)])
    pose = np.eye(4)
    pose[:3, :3] = (
        make_z_rotation(yaw) @ np.stack([(1, 0, 0), np.cross(ahead, (1, 0, 0)), ahead], 1) @ make_z_rotation(roll)
    )
    pose[:3, 3] = target - distance * pose[:3, 2]
    return pose


@dataclass(frozen=True)
class View:
    """A rendered frame. `owner` holds the number of the object at each pixel, or -1."""

    objects: list
    pose: np.ndarray
    depth_mm: np.ndarray
    owner: np.ndarray
    visible_fractions: list

    def compute_centroid(self, number):
        mask = self.owner == number
        return (RAYS[mask] * self.depth_mm[mask, None]).mean(0) / 1000

    def compute_centre(self, number):
        return (self.objects[number].centre - self.pose[:3, 3]) @ self.pose[:3, :3]

    def list_visible_objects(self):
        """List the objects that are at least 70% visible and cover 400 pixels."""
        return [
            n for n, fraction in enumerate(self.visible_fractions) if fraction >= 0.7 and (self.owner == n).sum() >= 400
        ]


def render(objects, structure, pose):
    depth, owner, unoccluded_counts = np.full(SHAPE, np.inf, np.float32), np.full(SHAPE, -1), []
    for solid in structure:
        depth = np.minimum(depth, solid.depth(pose))
    for number, solid in enumerate(objects):
        own = solid.depth(pose)
        owner[own < depth] = number
        depth, hit = np.minimum(depth, own), np.isfinite(own)
        # An object at the image's edge counts as hidden, as its part outside the image is not rendered.
        unoccluded_counts.append(np.inf if hit[[0, -1]].any() or hit[:, [0, -1]].any() else max(hit.sum(), 1))
    fractions = [(owner == number).sum() / pixels for number, pixels in enumerate(unoccluded_counts)]
    return View(objects, pose, np.where(depth < 6, 1000 * depth, 0), owner, fractions)


def make_slab(x, y, top, width, length, thickness):
    return Solid((x, y, top - thickness), (width, length, thickness))


def scatter_solids(rng, width, length, height, count, max_height=0.16):
    """Stand up to `count` boxes and cylinders, at least 2 cm apart, on a rectangle around the z axis."""
    objects = []
    for _ in range(20 * count):
        size, is_round = (*rng.uniform(0.04, 0.1, 2), rng.uniform(0.03, max_height)), rng.random() < 0.4
        size = (size[0], size[0], size[2]) if is_round else size
        radius = np.hypot(*size[:2]) / 2
        position = rng.uniform(-1, 1, 2) * (np.array([width, length]) / 2 - radius - 0.01)
        gaps = [np.hypot(*(position - x.base[:2])) - radius - np.hypot(*x.size[:2]) / 2 for x in objects]
        if len(objects) < count and min(gaps, default=1) > 0.02:
            objects.append(Solid((*position, height), size, rng.uniform(0, np.pi), is_round))
    return objects


def _make_table(rng):
    (width, length), height = rng.uniform(0.25, 1.2, 2), rng.uniform(0.35, 0.9)
    structure = [make_slab(0, 0, 0, width, length, 0.03), make_slab(0, 0, -height, 9, 9, 0.1)]
    for x, y in product((-1, 1), repeat=2):
        structure.append(make_slab(x * (width / 2 - 0.04), y * (length / 2 - 0.04), -0.03, 0.04, 0.04, height))
    if rng.random() < 0.5:
        structure.append(make_slab(0, length / 2 + 0.05 + rng.uniform(0, 0.3), 2, 9, 0.1, 3))
    distance, target = rng.uniform(0.55, 1.3), (0, 0, rng.uniform(0.1, 0.25))
    pose = make_camera_pose(rng.uniform(0, 110), rng.uniform(0, 360), rng.uniform(-35, 35), distance, target)
    return scatter_solids(rng, min(width, 0.7), min(length, 0.6), 0, 5), structure, pose


def _make_shelves(rng):
    width, length, spacing = rng.uniform(0.5, 1.2), rng.uniform(0.25, 0.45), rng.uniform(0.25, 0.45)
    levels = spacing * np.arange(rng.integers(2, 4))
    top = levels[-1] + spacing
    structure = [make_slab(0, 0, level, width, length, 0.02) for level in levels]
    structure += [make_slab(0, length / 2 + 0.01, top, width, 0.02, top + 0.5), make_slab(0, 0, -0.5, 9, 9, 0.1)]
    if rng.random() < 0.5:
        structure += [make_slab(side * (width / 2 + 0.01), 0, top, 0.02, length, top + 0.5) for side in (-1, 1)]
    objects = [solid for level in levels for solid in scatter_solids(rng, width, length, level, 3)]
    target = (0, 0, levels.mean() + 0.08)
    pose = make_camera_pose(
        rng.uniform(0, 40), rng.uniform(0, 360), rng.uniform(-25, 25), rng.uniform(0.8, 1.4), target
    )
    return objects, structure, pose


def _make_tote(rng):
    width, length, height = rng.uniform(0.3, 0.6), rng.uniform(0.25, 0.4), rng.uniform(0.08, 0.25)
    wall, floor = rng.uniform(0.005, 0.02), rng.uniform(0.003, 0.02)
    structure = [make_slab(0, 0, 0, 2, 1.6, 0.03), make_slab(0, 0, floor, width, length, floor)]
    for side in (-1, 1):
        structure.append(make_slab(side * (width + wall) / 2, 0, height, wall, length + 2 * wall, height))
        structure.append(make_slab(0, side * (length + wall) / 2, height, width, wall, height))
    pose = make_camera_pose(rng.uniform(45, 115), rng.uniform(0, 360), rng.uniform(0, 360), rng.uniform(0.55, 1.1))
    return scatter_solids(rng, width, length, floor, 5, max_height=0.12), structure, pose


KINDS = {"table": _make_table, "shelves": _make_shelves, "tote": _make_tote}


def render_random_view(kind, seed):
    return render(*KINDS[kind](np.random.default_rng(seed)))


def _add_noise(depth_mm, rng):
    """Add noise that grows with the square of the distance, and is 1 mm at 1 m."""
    return depth_mm + rng.standard_normal(SHAPE, np.float32) * (depth_mm / 1000) ** 2


def _make_sparse(depth_mm, rng):
    """Keep a regular grid of readings, as registering a small depth image to a large colour image does."""
    spacing = rng.uniform(1.3, 3)
    return _add_noise(depth_mm, rng) * (_ROWS % spacing < 1) * (_COLUMNS % spacing < 1)


def _add_waves(depth_mm, rng):
    """Add waves of 2 to 5 mm RMS at 1 m, as a stereo camera's depth has."""
    cell = rng.integers(10, 30)
    waves = cv2.resize(rng.standard_normal((480 // cell, 640 // cell)), SHAPE[::-1], interpolation=cv2.INTER_CUBIC)
    return _add_noise(depth_mm, rng) + rng.uniform(2, 5) * waves * (depth_mm / 1000) ** 2


def _downsample(depth_mm, rng):
    """Blur edges and halve the resolution, as a phone's 256x192 depth does. A phone gives a reading everywhere."""
    small = cv2.resize(
        np.where(depth_mm > 0, _add_noise(depth_mm, rng), 4000), (256, 192), interpolation=cv2.INTER_AREA
    )
    return cv2.resize(small, SHAPE[::-1])


SENSORS = {"kinect": _add_noise, "sparse": _make_sparse, "wavy": _add_waves, "coarse": _downsample}


def simulate_depth(view, sensor="kinect", seed=0):
    """Return the view's depth as one kind of camera delivers it, in uint16 millimetres."""
    return SENSORS[sensor](view.depth_mm, np.random.default_rng(seed)).round().astype(np.uint16)


def match_regions(view, regions):
    """Return the clearly visible objects that are located within 2 cm, the others, and the regions on structure."""
    located, missed = [], []
    for number in view.list_visible_objects():
        errors = [np.linalg.norm(region.position_m - view.compute_centroid(number)) for region in regions]
        (located if min(errors, default=1) < 0.02 else missed).append(number)

    def is_structure(region):
        x, y, width, height = region.box
        return np.mean(view.owner[y : y + height, x : x + width][region.mask] < 0) > 0.5

    return located, missed, list(filter(is_structure, regions))
