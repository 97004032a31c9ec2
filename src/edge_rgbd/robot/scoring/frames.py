"""Read a dataset as whole frames with their labelled boxes."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from edge_rgbd.data.dataset import Dataset, list_crops
from edge_rgbd.data.prepared import check_frame_size
from edge_rgbd.data.samples import Sample, Split
from edge_rgbd.errors import InputError, prefix_errors
from edge_rgbd.vision.camera import Camera
from edge_rgbd.vision.crops import clip
from edge_rgbd.vision.frame import Frame
from edge_rgbd.vision.images import read_pair

Selection = Split | Literal["all"]


@dataclass(frozen=True)
class LabelledFrames:
    """The frames to score.

    Attributes:
        dataset: The dataset that they belong to, which knows their cameras and depth units.
        split: Which of its frames were chosen.
        objects: For each frame, all of its labelled boxes.
    """

    dataset: Dataset
    split: Selection
    objects: list[list[Sample]]

    @classmethod
    def of(
        cls,
        data: str | Path,
        split: Selection | None = None,
        *,
        camera: Camera | None = None,
        depth_unit_mm: float | None = None,
    ) -> "LabelledFrames":
        """List the frames that have a box in `split`. By default that is `test` if the data names it, or else `all`."""
        listing = list_crops(data)
        if boxless := [sample for sample in listing.samples if sample.box is None]:
            raise InputError(
                f"{listing.path}: {len(boxless)} crops have no box, such as {boxless[0].color.name}. Scoring needs "
                "whole frames, with COCO, YOLO or BOP annotations, or a manifest with the columns x, y, width and "
                "height"
            )
        # Only splits that the data names count here. Automatic ones could differ from those of the training run.
        split = split or ("test" if any(sample.split == "test" for sample in listing.samples) else "all")
        frames = defaultdict(list)
        for sample in listing.samples:
            frames[sample.color, sample.depth].append(sample)
        chosen = [boxes for boxes in frames.values() if split in ("all", *(sample.split for sample in boxes))]
        if not chosen:
            raise InputError(f"{listing.path}: it names no {split} split; use --split all")
        return cls(listing.build_dataset(camera=camera, depth_unit_mm=depth_unit_mm), split, chosen)

    def read(self, number: int) -> Frame:
        """Decode one frame, and raise `InputError` if it is unreadable or implausible."""
        sample = self.objects[number][0]
        camera = self.dataset.get_camera(sample)
        images = read_pair(sample.color, sample.depth, unit_mm=self.dataset.get_depth_unit(sample))
        with prefix_errors(sample.depth):
            check_frame_size(camera, images[1].shape)
            return Frame(*images, camera)

    def objects_within(self, number: int, frame: Frame) -> list[Sample]:
        """Return a frame's objects with their boxes clipped to it, and raise `InputError` if a box covers nothing."""
        objects = self.objects[number]
        with prefix_errors(objects[0].color):
            return [replace(sample, box=clip(sample.box, frame.depth_mm.shape)) for sample in objects if sample.box]
