"""Measure how similar a network's layers are, by centred kernel alignment (CKA).

The colour stream and the depth stream are measured separately, as in the paper's Eq. 4 and 5 and Fig. 8.
"""

from collections.abc import Callable
from itertools import combinations_with_replacement
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from edge_rgbd.console import progress
from edge_rgbd.data.prepared import Crops
from edge_rgbd.errors import InputError
from edge_rgbd.evaluation.plots import plot_heat_maps
from edge_rgbd.files import check_overwrite, lock_directory, to_json, write_together
from edge_rgbd.limits import check_limit
from edge_rgbd.models.network import to_float_nchw
from edge_rgbd.models.rcfusion import Stream
from edge_rgbd.results.cka import HeatMap, Similarities
from edge_rgbd.runs.run import Run, open_run, select_held_out_split
from edge_rgbd.torch_support.devices import choose_device
from edge_rgbd.vision.camera import Camera

PLOT_FILE, RESULT_FILE = "cka.png", "cka.json"

# Crops per forward pass.
_BLOCK_SIZE = 32
# The RBF kernel's sigma, as a share of the median distance between two crops' activations.
_RBF_WIDTH = 0.8
_MIN_CROP_COUNT = 4


def compute_gram_matrices(
    layers: Callable[[slice], list[Tensor]], count: int, block_size: int = _BLOCK_SIZE
) -> np.ndarray:
    """Return each layer's exact Gram matrix over `count` crops, as [layer, N, N].

    `layers` returns every layer's activations for a slice of the crops. To save memory, only two blocks of
    `block_size` crops are held at a time, and the others are recomputed when needed.
    """
    blocks = [slice(start, start + block_size) for start in range(0, count, block_size)]
    pairs = list(combinations_with_replacement(blocks, 2))
    grams = None
    for rows, columns in progress(pairs, "Comparing layers", total=len(pairs)):
        second = [x.flatten(1) for x in layers(columns)]
        if rows == columns:
            first = second
        if grams is None:
            grams = np.empty((len(first), count, count))
        grams[:, rows, columns] = torch.stack([a @ b.T for a, b in zip(first, second, strict=True)]).cpu().numpy()
        grams[:, columns, rows] = grams[:, rows, columns].transpose(0, 2, 1)
    assert grams is not None
    return grams


def compute_rbf_kernels(grams: np.ndarray) -> np.ndarray:
    """Convert Gram matrices [layer, N, N] to Gaussian (RBF) kernel matrices of the same shape."""
    squared_norms = np.einsum("lii->li", grams)
    squared_distances = np.maximum(squared_norms[:, :, None] + squared_norms[:, None] - 2 * grams, 0)
    medians = np.median(squared_distances[(slice(None), *np.triu_indices(grams.shape[1], 1))], axis=1)
    return np.exp(-squared_distances / np.maximum(2 * _RBF_WIDTH**2 * medians, 1e-30)[:, None, None])


def compute_alignment(kernels: np.ndarray) -> np.ndarray:
    """Return the CKA of every pair of layers, [layer, layer], from their kernel matrices [layer, N, N]."""
    centred = kernels - kernels.mean(1, keepdims=True)
    centred = (centred - centred.mean(2, keepdims=True)).reshape(len(kernels), -1)
    centred /= np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-30)
    return np.asarray(centred @ centred.T)


def cka(
    run_folder: str | Path,
    out: str | Path,
    *,
    crops: int = 256,
    data: str | Path | None = None,
    camera: Camera | None = None,
    depth_unit_mm: float | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> Similarities:
    """Compare the layers of each stream on held-out crops, and write `cka.png` and `cka.json`.

    Args:
        run_folder: The folder that `train` wrote.
        out: The folder for the two files.
        crops: The most crops to use, from 4 to 2,048. They are test crops, or calibration crops if there are none.
        data: The dataset's path. The default is the data that the run was last calibrated on.
        camera: The camera's intrinsics, in place of the dataset's own.
        depth_unit_mm: The size of one step in the depth images, in millimetres, in place of the dataset's own.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        overwrite: Whether to replace an earlier result in `out`.

    Returns:
        The similarities, with a linear and with an RBF kernel for each stream.

    Raises:
        InputError: If the run or the data cannot be read, if there are too few or too many crops, or if `out` already
            holds a result and `overwrite` is false.
        UnavailableError: If the device does not exist.
    """
    check_limit(crops, "crops to compare layers on")
    out, torch_device = Path(out), choose_device(device)
    check_overwrite(out / RESULT_FILE, overwrite=overwrite)
    run = open_run(run_folder, device=torch_device)
    dataset = run.read_dataset(data, camera=camera, depth_unit_mm=depth_unit_mm)
    run = run.resolve_margin(dataset)
    samples = run.load_crops(dataset, select_held_out_split(dataset), max_count=crops)
    if len(samples) < _MIN_CROP_COUNT:
        raise InputError(f"{len(samples)} crops are too few to compare layers on")
    with lock_directory(out):
        check_overwrite(out / RESULT_FILE, overwrite=overwrite)
        result = Similarities(run.id, len(samples), dataset.synthetic, _compute_heat_maps(run, samples, torch_device))
        write_together({out / PLOT_FILE: plot_heat_maps(result), out / RESULT_FILE: to_json(result)})
    return result


def _compute_heat_maps(run: Run, samples: Crops, device: torch.device) -> list[HeatMap]:
    rcfusion, maps = run.network.copy_for_inference().rcfusion, []
    for name, stream, images in (("color", rcfusion.color, samples.rgb), ("normals", rcfusion.depth, samples.normals)):
        if isinstance(stream, Stream):
            grams = compute_gram_matrices(_bind_layer_outputs(stream, images, device), len(images))
            for kernel, matrices in (("linear", grams), ("rbf", compute_rbf_kernels(grams))):
                similarity = compute_alignment(matrices)
                mean = float(similarity[np.triu_indices(len(similarity), 1)].mean())
                maps.append(HeatMap(name, kernel, similarity.tolist(), mean))
    return maps


def _bind_layer_outputs(stream: Stream, images: np.ndarray, device: torch.device) -> Callable[[slice], list[Tensor]]:
    return lambda rows: stream.trunk(to_float_nchw(torch.tensor(images[rows], device=device)), every_block=True)
