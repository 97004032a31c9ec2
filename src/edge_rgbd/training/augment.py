"""Augment whole batches. Colour and normals get the same warp, and the normal vectors rotate with the image."""

import math

import torch
from torch import Tensor
from torch.nn import functional

_MAX_ROTATION_RAD = math.radians(10)
# The side of the sampled region as a multiple of the crop's side, drawn for each axis. Below 1 zooms in.
_ZOOM_RANGE = (0.75, 1.1)
# The largest shift along each axis, in units of half the crop's side.
_MAX_SHIFT = 0.15
# Brightness and contrast are each multiplied by a factor that is at most this far from 1.
_MAX_LIGHTING_CHANGE = 0.25
# Resampling blurs, so this share of the crops is not rotated, zoomed or shifted, and stays as sharp as a camera's.
_UNMOVED_SHARE = 0.2
# How many random numbers a crop needs for each choice, in this order: whether to warp, the angle, whether to mirror,
# the zoom, the shift, the brightness and the contrast.
_DRAWS = [1, 1, 1, 2, 2, 1, 1]


def draw(count: int, generator: torch.Generator) -> Tensor:
    """Return all the random numbers that `augment` needs for `count` crops, as [count, 9], uniform in 0..1."""
    return torch.cat([torch.rand(count, size, generator=generator) for size in _DRAWS], dim=1)


def augment(rgb: Tensor, normals: Tensor, draws: Tensor, *, flip: bool, strength: float = 1.0) -> tuple[Tensor, Tensor]:
    """Return randomly rotated, mirrored, zoomed and shifted crops, with the colour's brightness and contrast varied.

    Args:
        rgb: The colour images, float [N, 3, H, W] in 0..1.
        normals: The surface normals encoded as colours, float [N, 3, h, w] in 0..1.
        draws: The random numbers from `draw`. The result depends on no other randomness.
        flip: Whether to mirror half of the crops left to right.
        strength: A multiplier for the rotation, zoom and shift.
    """
    remaining_draws = iter(draws.split(_DRAWS, dim=1))

    def uniform(low: float, high: float) -> Tensor:
        return (low + (high - low) * next(remaining_draws)).squeeze(1)

    moved = (uniform(0, 1) > _UNMOVED_SHARE) * strength
    rgb, normals = warp(
        rgb,
        normals,
        angle=uniform(-_MAX_ROTATION_RAD, _MAX_ROTATION_RAD) * moved,
        mirrored=uniform(0, 1) < (0.5 if flip else 0),
        zoom=1 + (uniform(*_ZOOM_RANGE) - 1) * moved[:, None],
        shift=uniform(-_MAX_SHIFT, _MAX_SHIFT) * moved[:, None],
    )
    # Hue is not varied, because it may be the only difference between two classes.
    brightness, contrast = (
        uniform(1 - _MAX_LIGHTING_CHANGE, 1 + _MAX_LIGHTING_CHANGE).view(-1, 1, 1, 1) for _ in range(2)
    )
    mean = rgb.mean((1, 2, 3), keepdim=True)
    rgb = torch.addcmul(mean * (1 - contrast) * brightness, rgb, contrast * brightness).clamp_(0, 1)
    return rgb, normals


def warp(
    rgb: Tensor, normals: Tensor, *, angle: Tensor, mirrored: Tensor, zoom: Tensor, shift: Tensor
) -> tuple[Tensor, Tensor]:
    """Apply one affine transform per crop to both images, and rotate the normal vectors to match.

    Args:
        rgb: The colour images, float [N, 3, H, W] in 0..1.
        normals: The surface normals encoded as colours, float [N, 3, h, w] in 0..1. All-zero normals stay zero.
        angle: [N], the rotation in radians.
        mirrored: bool [N], whether to mirror the crop left to right.
        zoom: [N, 2], the sampled region's width and height as multiples of the crop's.
        shift: [N, 2], the offset in x and y, in units of half the crop's side.
    """
    cos, sin, sign = angle.cos(), angle.sin(), 1 - 2 * mirrored.float()
    # This matrix maps a position in the result to its position in the source image.
    rotation = torch.stack([cos * sign, -sin, sin * sign, cos], dim=1).view(-1, 2, 2)
    theta = torch.cat([zoom[:, :, None] * rotation, shift[:, :, None]], dim=2)

    def resample(images: Tensor) -> Tensor:
        grid = functional.affine_grid(theta, list(images.shape), align_corners=False)
        return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)

    normals = resample(normals)
    # A normal that faces the camera has a channel of at least 0.5. Datasets differ in which channel that is.
    has_depth = normals.amax(1, keepdim=True) > 0.25
    # A normal's x and y are a depth gradient, so they transform by the transpose of that matrix. Zoom only changes the
    # framing of the same surface, so it does not affect them.
    slopes = rotation.mT @ (normals[:, :2] - 0.5).flatten(2)
    normals[:, :2] = (slopes.view_as(normals[:, :2]) + 0.5).clamp(0, 1) * has_depth
    return resample(rgb), normals
