"""Synthetic inputs of any size for the benchmarks. Large ones link to a few rendered frames, to save disk space."""

import math
import sys
from dataclasses import replace
from functools import cache, wraps
from pathlib import Path

import cv2
import numpy as np

from edge_rgbd import Camera, Frame
from edge_rgbd.console import progress
from edge_rgbd.data import synthetic
from edge_rgbd.data.dataset import list_crops
from edge_rgbd.data.samples import SPLITS
from edge_rgbd.data.synthetic_recording import CLASSES, simulate
from edge_rgbd.vision.crops import Box, cut
from edge_rgbd.vision.frame import SYNTHETIC_MARK
from edge_rgbd.vision.images import encode_pair

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from annotations import WRITERS

TAKES = 5
# The camera circles each room's table in this many frames, and the video moves on to the next room after three turns.
ROOMS, FRAMES_PER_TURN, TURNS_PER_VISIT = 4, 60, 3


def written_once(write):
    """Make a function that fills a folder skip a folder that it has finished before, and return that folder."""

    @wraps(write)
    def unless_finished(folder, *arguments):
        if not (finished := folder / ".finished").exists():
            write(folder, *arguments)
            (folder / SYNTHETIC_MARK).write_text("Rendered for the benchmarks.\n")
            finished.touch()
        return folder

    return unless_finished


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(target)
    return path


def table_of_balls(width, height, count, rng):
    """Render a frame of `count` coloured balls on a table."""
    camera = Camera(*[525 * height / 480] * 2, width / 2, height / 2)
    v, u = np.indices((height, width), np.float32)
    rays = np.dstack([(u - camera.cx) / camera.fx, (v - camera.cy) / camera.fy, np.ones_like(u)])
    up, away = np.array([0, -0.5, -math.sqrt(0.75)]), np.array([0, -math.sqrt(0.75), 0.5])
    depth, lengths = -0.95 / (rays @ up), (rays**2).sum(2)
    rgb = np.full((height, width, 3), 160.0)
    for place in range(count):
        centre = [0.16 * (place % 6 - 2.5), 0, 0.95 / -up[2]] + 0.16 * (place // 6 - 1.6) * away + 0.04 * up
        along = rays @ centre
        reach = along**2 - lengths * (centre @ centre - 0.04**2)
        depth[reach > 0] = ((along - np.sqrt(np.abs(reach))) / lengths)[reach > 0]
        rgb[reach > 0] = rng.uniform(20, 230, 3)
    noise = rng.normal(0, 1, depth.shape)
    return Frame(np.uint8(rgb + 2 * noise[..., None]), np.uint16(1000 * depth + noise), camera)


@written_once
def write_crops(folder, classes, count, name="class"):
    """Write a synthetic dataset where each class is a shape and a tint. Random corner pixels make each crop unique."""
    rng, views = np.random.default_rng(0), {}
    for _ in range(20):
        scene = synthetic.render_scene(rng, synthetic.CLASSES)
        for shape, box in scene.objects:
            grey = cv2.cvtColor(cut(scene.rgb, box, 0), cv2.COLOR_RGB2GRAY)[..., None] / 255
            views.setdefault(shape, []).append((grey, encode_pair(scene.rgb[:1], cut(scene.depth_mm, box, 0))[1]))
    tints = rng.uniform(40, 255, (classes, 3))
    for number in progress(range(count), "Writing crops", total=count):
        label, turn = number % classes, number // classes
        grey, depth = views[synthetic.CLASSES[label % len(views)]][rng.integers(20)]
        color = np.uint8(grey * tints[label])
        color[:4, :4] = rng.integers(0, 256, (4, 4, 3))
        take = folder / f"{name}-{label}" / f"take-{turn % TAKES}"
        take.mkdir(parents=True, exist_ok=True)
        (take / f"{turn}.jpg").write_bytes(cv2.imencode(".jpg", color)[1])
        (take / f"{turn}_depth.png").write_bytes(depth)


@written_once
def write_room(folder, seed):
    simulate(folder, seed=seed, frames=FRAMES_PER_TURN)


@cache
def rooms_in(work):
    """Return a dataset for each room. They are rendered once, into this folder."""
    return [list_crops(write_room(work / f"room-{seed}", seed)).build_dataset() for seed in range(ROOMS)]


@written_once
def write_video(folder, count):
    """Write `count` frames of a camera that visits one table after another, so that the number of tracks grows."""
    rooms = [sorted({(x.color, x.depth) for x in room.samples}) for room in rooms_in(folder.parent)]
    for number in range(count):
        color, depth = rooms[number // (FRAMES_PER_TURN * TURNS_PER_VISIT) % ROOMS][number % FRAMES_PER_TURN]
        link(folder / f"{number}{color.suffix}", color)
        link(folder / f"{number}_depth.png", depth)
    link(folder / "camera.yaml", color.with_name("camera.yaml"))


@written_once
def write_annotations(folder, layout, frames, classes=CLASSES):
    """Write frames with five boxes each as `coco`, `yolo` or `bop`. Each box is moved a little, to make it unique."""
    rng, rooms, samples = np.random.default_rng(0), rooms_in(folder.parent), []
    by_frame = {}
    for sample in (sample for room in rooms for sample in room.samples):
        by_frame.setdefault(sample.color, []).append(sample)
    rendered, sources = list(by_frame.values()), folder.with_name("links")
    for number in progress(range(frames), "Writing annotations", total=frames):
        objects = rendered[number % len(rendered)]
        files = {
            "color": link(sources / f"{number}.jpg", objects[0].color),
            "depth": link(sources / f"{number}_depth.png", objects[0].depth),
        }
        split = SPLITS[max(number * 10 // frames - 7, 0)]
        for sample in objects:
            label = classes[CLASSES.index(sample.label) % len(classes)]
            box = Box(*(sample.box + rng.integers(-4, 5, 4)).tolist())
            samples.append(replace(sample, **files, label=label, split=split, box=box))
    WRITERS[layout](replace(rooms[0], samples=samples), folder)
