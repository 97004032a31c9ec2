"""Read a dataset of the BOP benchmark: one scene, one split of scenes, or a directory of splits."""

import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from edge_rgbd.data.samples import Contents, Sample
from edge_rgbd.data.split_names import infer_path_splits, infer_sibling_splits
from edge_rgbd.errors import InputError
from edge_rgbd.files import read_json, wrap_parse_errors
from edge_rgbd.listing import list_entries, list_subdirectories
from edge_rgbd.vision.camera import Camera
from edge_rgbd.vision.crops import Box
from edge_rgbd.vision.pairs import COLOR_SUFFIXES, DEPTH_SUFFIXES

logger = logging.getLogger(__name__)

# Group 1 is `_CAMTYPE` in a scene with several cameras. All of a camera's files and directories have that suffix.
_GROUND_TRUTH = re.compile(r"scene_gt(?!_info|_coco)(_[\w-]+)?\.json")
# BOP's own evaluation leaves out the objects of which less than this is visible.
_MIN_VISIBLE_FRACTION = 0.1


class _Object(msgspec.Struct):
    obj_id: int


class _Visibility(msgspec.Struct):
    bbox_visib: tuple[float, float, float, float]
    visib_fract: float = 1.0

    @property
    def box(self) -> Box | None:
        is_visible = self.visib_fract >= _MIN_VISIBLE_FRACTION and min(self.bbox_visib[2:]) > 0
        return Box.of(self.bbox_visib) if is_visible else None


class _Camera(msgspec.Struct):
    matrix: tuple[float, float, float, float, float, float, float, float, float] = msgspec.field(name="cam_K")
    depth_scale: float = 1.0


def find_scenes(directory: Path) -> list[Path]:
    """List the annotated scenes of a directory that is a scene, a split, or a dataset with several splits."""
    if _list_camera_suffixes(directory):
        return [directory]
    children = list_subdirectories(directory)
    if scenes := list(filter(_list_camera_suffixes, children)):
        return scenes
    splits = infer_sibling_splits([child.name for child in children])
    # A single subdirectory that is no split encloses the dataset.
    children = [child for child in children if child.name in splits] or (children if children[1:] else [])
    return [scene for child in children for scene in list_subdirectories(child) if _list_camera_suffixes(scene)]


def read_bop(root: Path) -> Contents:
    """List the visible part of each object, with its frame's camera and depth unit. Each scene is a group."""
    samples, hidden_count = [], 0
    for scene, split in infer_path_splits(find_scenes(root), root).items():
        group, suffixes = "/".join(scene.relative_to(root).parts) or root.name, _list_camera_suffixes(scene)
        for suffix in suffixes:
            # The directories of a scene's only camera need no suffix.
            endings = [suffix] if suffixes[1:] else [suffix, ""]
            find_color = _index_files([scene / f"{x}{y}" for y in endings for x in ("rgb", "gray")], COLOR_SUFFIXES)
            find_depth = _index_files([scene / f"depth{ending}" for ending in endings], DEPTH_SUFFIXES)
            for number, camera, unit_mm, label, box in _read_objects(scene, suffix):
                hidden_count += box is None
                if box:
                    paths = find_color(number), find_depth(number)
                    samples.append(Sample(*paths, label, split, group, box, camera=camera, depth_unit_mm=unit_mm))
    if hidden_count:
        logger.info(f"Skipped: less than {_MIN_VISIBLE_FRACTION:.0%} of {hidden_count} objects is visible.")
    return Contents.from_candidates(samples)


def _list_camera_suffixes(scene: Path) -> list[str]:
    """Return the suffixes of a scene's annotated cameras. If any has depth, those without depth are left out."""
    matches = (_GROUND_TRUTH.fullmatch(path.name) for path in sorted(scene.glob("scene_gt*.json")))
    suffixes = [match[1] or "" for match in matches if match]
    return [suffix for suffix in suffixes if (scene / f"depth{suffix}").is_dir()] or suffixes


def _read_objects(scene: Path, suffix: str) -> Iterator[tuple[int, Camera, float, str, Box | None]]:
    """Yield the frame number, camera, depth unit, label and box of each object. A hidden object has no box."""
    object_file, box_file, camera_file = (scene / f"scene_{x}{suffix}.json" for x in ("gt", "gt_info", "camera"))
    if not box_file.is_file():
        raise InputError(
            f"{scene}: {box_file.name}, which holds the boxes, is missing; bop_toolkit's calc_gt_info.py writes it"
        )
    boxes, cameras = read_json(box_file, dict[int, list[_Visibility]]), read_json(camera_file, dict[int, _Camera])
    for number, objects in sorted(read_json(object_file, dict[int, list[_Object]]).items()):
        if number not in cameras or len(boxes.get(number, ())) != len(objects):
            raise InputError(f"{object_file}, {box_file.name} and {camera_file.name} do not agree about frame {number}")
        with wrap_parse_errors(camera_file):
            fx, _, cx, _, fy, cy, *_ = cameras[number].matrix
            camera = Camera(fx, fy, cx, cy)
        for instance, visibility in zip(objects, boxes.get(number, ()), strict=True):
            yield number, camera, cameras[number].depth_scale, f"obj_{instance.obj_id:06}", visibility.box


def _index_files(directories: list[Path], suffixes: tuple[str, ...]) -> Callable[[int], Path]:
    """Return a function from a frame number to its file in the first directory that exists, or to the missing path."""
    directory, files = next(filter(Path.is_dir, directories), directories[0]), dict[int, Path]()
    for path in list_entries(directory):
        if path.stem.isdecimal() and path.suffix[1:].lower() in suffixes:
            if (other := files.get(int(path.stem), path)).stem != path.stem:
                raise InputError(f"{other} and {path} have the same frame number; remove one")
            files[int(path.stem)] = path
    return lambda number: files.get(number) or directory / f"{number:06}.*"
