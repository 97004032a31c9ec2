"""Render a synthetic recording, in which a camera moves around one table of objects."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from edge_rgbd.console import progress
from edge_rgbd.data import synthetic
from edge_rgbd.errors import InputError
from edge_rgbd.files import write_atomically
from edge_rgbd.listing import list_entries
from edge_rgbd.vision.camera import CAMERA_FILE

# One object of each of the renderer's shapes.
CLASSES = ("ball", "bowl", "box", "cone", "red_can")

# The objects take their sizes and colours from this seed, so that every recording shows the same ones.
_OBJECTS_SEED = 0
_TURN_PER_FRAME_RAD = math.radians(6)


@dataclass(frozen=True)
class Simulated:
    """What `simulate` wrote: the directory, the number of frames in it, and the classes of their objects."""

    folder: str
    frames: int
    classes: list[str]
    kind: Literal["simulate"] = "simulate"


def simulate(out: str | Path, *, seed: int = 0, frames: int = 20) -> Simulated:
    """Write a directory of frames that `open_source` reads, with a camera file and a manifest of the true boxes.

    Args:
        out: A new or empty directory.
        seed: Chooses the table, the light, the positions of the objects and the camera's path, but not the objects.
        frames: The number of frames.

    Returns:
        The directory, the number of frames and the classes of the objects.

    Raises:
        InputError: If `out` already holds files.
    """
    out = Path(out)
    if out.is_file() or list_entries(out):
        raise InputError(f"{out} is not empty; choose a new directory for the recording")
    rng = np.random.default_rng(seed)
    table, path = _generate_table(rng), _generate_camera_path(rng, frames)
    write_atomically(out / CAMERA_FILE, synthetic.CAMERA.to_yaml(synthetic.WIDTH, synthetic.HEIGHT))
    scenes = (synthetic.render(table, viewpoint, rng) for viewpoint in progress(path, "Rendering", total=frames))
    synthetic.write_scenes(out, scenes, "frame", group=f"recording_{seed}")
    return Simulated(str(out), frames, list(CLASSES))


def _generate_table(rng: np.random.Generator) -> synthetic.Table:
    """Return a random table, on which the reference objects stand in random positions."""
    table = synthetic.generate_table(rng, CLASSES)
    reference = synthetic.generate_table(np.random.default_rng(_OBJECTS_SEED), CLASSES).objects
    objects = [replace(x, size_m=y.size_m, color=y.color) for x, y in zip(table.objects, reference, strict=True)]
    return replace(table, objects=objects)


def _generate_camera_path(rng: np.random.Generator, frames: int) -> list[synthetic.Viewpoint]:
    """Circle the table while the pitch and the distance slowly vary, so that every object stays in the image."""
    first_heading, pitch_phase, distance_phase = rng.uniform(0, 2 * math.pi, 3)
    return [
        synthetic.Viewpoint(
            pitch_rad=math.radians(48 + 5 * math.sin(3 * turn + pitch_phase)),
            distance_m=1.05 + 0.07 * math.sin(2 * turn + distance_phase),
            heading_rad=first_heading + turn,
        )
        for turn in _TURN_PER_FRAME_RAD * np.arange(frames)
    ]
