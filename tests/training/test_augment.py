"""Augmentation keeps the surface normals consistent with the warped image."""

import math

import numpy as np
import pytest
import torch

from edge_rgbd.models.network import to_float_nchw
from edge_rgbd.training.augment import augment, draw, warp
from edge_rgbd.vision.normals import colourise


def normals_of(depth):
    return to_float_nchw(torch.tensor(colourise(np.ascontiguousarray(depth, np.float32), 500, 500))[None])


@pytest.mark.parametrize(
    ("angle", "mirrored", "move"),
    [
        (0, True, np.fliplr),
        (math.pi / 2, False, np.rot90),
        (math.pi / 2, True, lambda x: np.fliplr(np.rot90(x))),
    ],
)
def test_warped_normals_are_the_normals_of_warped_depth(angle, mirrored, move):
    v, u = np.indices((32, 32))
    depth = 900 + 0.04 * (u - 8) ** 2 + 0.9 * v
    rgb = torch.rand(1, 3, 32, 32)
    moved_rgb, moved_normals = warp(
        rgb,
        normals_of(depth),
        angle=torch.tensor([float(angle)]),
        mirrored=torch.tensor([mirrored]),
        zoom=torch.ones(1, 2),
        shift=torch.zeros(1, 2),
    )
    np.testing.assert_allclose(moved_rgb[0, 0], move(rgb[0, 0].numpy()), atol=1e-4)
    torch.testing.assert_close(moved_normals, normals_of(move(depth)), atol=1.5 / 255, rtol=0)


def test_all_zero_normals_stay_zero_after_augmentation():
    _, normals = augment(torch.rand(16, 3, 8, 8), torch.zeros(16, 3, 8, 8), draw(16, torch.Generator()), flip=True)
    assert not normals.any()


def test_a_datasets_own_normals_keep_their_values_where_the_last_channel_is_dark():
    normals = torch.tensor([0.9, 0.6, 0.1]).view(1, 3, 1, 1).repeat(1, 1, 8, 8)
    normals[..., :4] = 0
    still = {"angle": torch.zeros(1), "zoom": torch.ones(1, 2), "shift": torch.zeros(1, 2)}
    torch.testing.assert_close(warp(normals, normals.clone(), mirrored=torch.tensor([False]), **still)[1], normals)
