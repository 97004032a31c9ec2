"""Test centred kernel alignment (CKA) against the paper's equations, and the `cka` command."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import pdist, squareform

from edge_rgbd.evaluation.cka import compute_alignment, compute_gram_matrices, compute_rbf_kernels


def compute_reference_cka(kernel_x, kernel_z):
    centring = np.eye(len(kernel_x)) - 1 / len(kernel_x)

    def compute_hsic(a, b):
        return np.trace(a @ centring @ b @ centring) / (len(a) - 1) ** 2

    return compute_hsic(kernel_x, kernel_z) / np.sqrt(
        compute_hsic(kernel_x, kernel_x) * compute_hsic(kernel_z, kernel_z)
    )


def compute_gaussian_kernel(x):
    squares = pdist(x, "sqeuclidean")
    return np.exp(-squareform(squares) / (2 * 0.8**2 * np.median(squares)))


def test_cka_computed_in_blocks_equals_equations_4_and_5():
    rng, sizes = np.random.default_rng(0), []
    x = rng.normal(size=(23, 9))
    layers = [x, np.tanh(x @ rng.normal(size=(9, 4))), 7 * x @ np.linalg.qr(rng.normal(size=(9, 9)))[0]]

    def get_activations(rows):
        sizes.append(len(x[rows]))
        return [torch.tensor(layer[rows]) for layer in layers]

    grams = compute_gram_matrices(get_activations, 23, block_size=5)
    assert max(sizes) == 5
    for kernels, kernel in ((grams, lambda a: a @ a.T), (compute_rbf_kernels(grams), compute_gaussian_kernel)):
        similarity = compute_alignment(kernels)
        assert similarity[0, 1] == pytest.approx(compute_reference_cka(kernel(layers[0]), kernel(layers[1])))
        assert similarity[0, 2] == pytest.approx(1)


def test_the_command_draws_both_streams_and_kernels(cli, run, tmp_path):
    maps = cli("cka", run, "--out", tmp_path, "--json").json["maps"]
    assert [(m["stream"], m["kernel"]) for m in maps] == [
        (s, k) for s in ("color", "normals") for k in ("linear", "rbf")
    ]
    assert all(np.shape(m["similarity"]) == (3, 3) and 0 < m["mean"] < 1 for m in maps)
    assert (tmp_path / "cka.png").read_bytes().startswith(b"\x89PNG")
    assert "--overwrite" in cli("cka", run, "--out", tmp_path).error
