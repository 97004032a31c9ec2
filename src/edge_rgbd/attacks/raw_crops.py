"""Threats that act on the raw crop, before resizing and before normals are computed."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from edge_rgbd.data.prepared import Crops, RawCrops
from edge_rgbd.rejection.threats import Threat
from edge_rgbd.vision.crops import Preprocessing, RawCrop


def compute_patch_window(
    shape: tuple[int, ...], side: float, corner: Sequence[float], settings: Preprocessing
) -> tuple[slice, slice]:
    """Return the rows and columns of a raw crop that lie under a square patch on the network's input.

    Args:
        shape: The raw crop's height and width.
        side: The patch's side, as a share of the input's side.
        corner: The patch's x and y, each from 0 to 1 over the positions where it fits.
        settings: How the crop becomes the input.
    """
    spans = []
    for size, position in zip(shape[:2], corner[::-1], strict=True):
        whole = max(shape[:2]) if settings.fit == "pad" else size
        start = position * (1 - side) * whole - (whole - size) / 2
        spans.append(slice(max(round(start), 0), max(round(start + side * whole), 0)))
    return spans[0], spans[1]


def change_raw_crop(threat: Threat, crop: RawCrop, corner: Sequence[float], settings: Preprocessing) -> RawCrop:
    """Return a copy of a raw crop with what the threat does to it, for a patch at `corner`."""
    depth_mm = crop.depth_mm.copy()
    if threat.blanks_depth:
        depth_mm[compute_patch_window(depth_mm.shape, threat.patch_side or 1, corner, settings)] = 0
    return replace(crop, depth_mm=depth_mm)


def apply_threat(threat: Threat, raw: RawCrops, corners: np.ndarray) -> Crops:
    """Apply a threat to each raw crop, with its patch at that crop's row of `corners` [N, 2], and prepare them."""
    changed = [change_raw_crop(threat, *pair, raw.settings) for pair in zip(raw.crops, corners.tolist(), strict=True)]
    return replace(raw, crops=changed).prepare()
