"""Segment depth into surfaces, which are separated by jumps in depth and by concave creases."""

import cv2
import numpy as np

from edge_rgbd.finding.grid import PointGrid
from edge_rgbd.vision.points import dot

# A jump is a depth difference that exceeds the sensor's noise by this many pixel widths at that distance.
_JUMP_PX = 3.0
# A crease is found by comparing the chords from a point to the points this far away on either side of it.
_CHORD_LENGTH_PX = 4
# The two chords of a crease differ in direction by more than about 30 degrees.
_MAX_CREASE_COSINE = 0.87
# Connected components with fewer pixels are discarded.
_MIN_SURFACE_PIXELS = 25
# How far a surface may grow back into the edge pixels that were removed to separate it.
_MAX_GROWTH_PX = 4


def label_surfaces(grid: PointGrid, mask: np.ndarray, *, creases: bool = True) -> np.ndarray:
    """Give each surface within a mask a number of its own.

    Args:
        grid: The depth image as a grid of points.
        mask: bool [h, w], true at the points to segment.
        creases: Whether concave creases separate surfaces, as jumps in depth always do.

    Returns:
        int32 [h, w], with 0 at the points that belong to no surface.
    """
    labels = np.zeros(mask.shape, np.int32)
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    if min(width, height) <= 2 * _CHORD_LENGTH_PX:
        return labels
    window = np.s_[y : y + height, x : x + width]
    xyz, mask = grid.xyz[:, y : y + height, x : x + width], mask[window]
    z = xyz[2]
    step_m = grid.estimate_noise_m(z) + _JUMP_PX / grid.camera.fx * z

    inner = mask & ~_find_jumps(z, step_m)
    if creases:
        inner &= ~_find_creases(xyz, inner)
    _, found, stats, _ = cv2.connectedComponentsWithStats(inner.view(np.uint8), connectivity=4)
    retained_labels = np.arange(len(stats), dtype=np.int32) * (stats[:, cv2.CC_STAT_AREA] >= _MIN_SURFACE_PIXELS)
    labels[window] = _grow_labels(retained_labels.take(found), mask, z, step_m)
    return labels


def group_pixels_by_label(labels: np.ndarray) -> list[np.ndarray]:
    """Return the flat indices of the pixels of each non-zero label."""
    pixels = np.flatnonzero(labels)
    pixel_labels = labels.ravel()[pixels].astype(np.uint16)
    order = np.argsort(pixel_labels, kind="stable")
    return np.split(pixels[order], np.flatnonzero(np.diff(pixel_labels[order])) + 1) if len(pixels) else []


def _find_jumps(z: np.ndarray, step_m: np.ndarray) -> np.ndarray:
    """Mark the pixels on the far side of each jump in depth that is larger than `step_m`."""
    nearest = cv2.erode(np.where(z > 0, z, np.float32(np.inf)), cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3)))
    return z - nearest > step_m


def _find_creases(xyz: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Mark those pixels of a mask at which the surface bends concavely, along a row or along a column."""
    z, chord_px = xyz[2], _CHORD_LENGTH_PX
    scale = cv2.bilateralFilter(np.ascontiguousarray(z), 5, 0.01, 2) / np.maximum(z, np.float32(1e-6))
    padded = np.zeros((3, z.shape[0] + 2 * chord_px, z.shape[1] + 2 * chord_px), np.float32)
    np.multiply(xyz, scale, out=padded[:, chord_px:-chord_px, chord_px:-chord_px])
    cloud, pixels = padded.reshape(3, -1), np.flatnonzero(np.pad(mask, chord_px))
    centre, found = cloud.take(pixels, axis=1), np.zeros(len(pixels), bool)
    for step in (chord_px, chord_px * padded.shape[2]):
        before, after = cloud.take(pixels - step, axis=1), cloud.take(pixels + step, axis=1)
        first, second = centre - before, after - centre
        is_bent = dot(first, second) < _MAX_CREASE_COSINE * np.sqrt(dot(first, first) * dot(second, second))
        # Inverse depth is linear along a plane, so the surface is concave where it is below the neighbours' mean.
        product = before[2] * after[2]
        found |= is_bent & (2 * product < centre[2] * (before[2] + after[2])) & (product > 0)
    is_crease = np.zeros(z.shape, bool)
    is_crease[mask] = found
    return is_crease


def _grow_labels(labels: np.ndarray, mask: np.ndarray, z: np.ndarray, step_m: np.ndarray) -> np.ndarray:
    """Give each unlabelled pixel the label of the neighbour that is closest in depth, if within `step_m`."""
    padded, depth = np.pad(labels, 1), np.pad(z, 1).ravel()
    flat, width = padded.ravel(), padded.shape[1]
    unlabelled = mask & (labels == 0)
    pixels, limits = np.flatnonzero(np.pad(unlabelled, 1)), step_m[unlabelled]
    for _ in range(_MAX_GROWTH_PX):
        neighbours = pixels + np.array([[-1], [1], [-width], [width]])
        gaps = np.where(flat[neighbours] > 0, np.abs(depth[neighbours] - depth[pixels]), np.inf)
        is_assigned = gaps.min(0) < limits
        flat[pixels[is_assigned]] = flat[neighbours[gaps.argmin(0), np.arange(len(pixels))][is_assigned]]
        pixels, limits = pixels[~is_assigned], limits[~is_assigned]
    return padded[1:-1, 1:-1]
