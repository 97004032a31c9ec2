"""Reproduce the poster's segmentation tables: Dice under dense adversary generation (DAG), white-box and by transfer.

    python benchmarks/poster/segmentation.py ../shared/data/clutter --train 'learn*' --test 'test*'

It reads any folder where NAME + --mask-suffix is the mask of the image NAME. Every nonzero pixel is foreground.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
import torch
from networks import Segmenter, Squeezed, strongest_responses
from strongest import minimise
from torch.nn.functional import cross_entropy

from edge_rgbd.console import logger, progress, show_messages
from edge_rgbd.errors import InputError
from edge_rgbd.listing import get_natural_key
from edge_rgbd.models.manifold import ManifoldMapping
from edge_rgbd.torch_support.devices import choose_device
from edge_rgbd.vision.images import read_color
from edge_rgbd.vision.pairs import COLOR_SUFFIXES

# The width and height, in pixels, to which images are resized.
SIZE = (96, 72)
BATCH = 4
# The largest change to a pixel in one step of DAG, and the budget of our own attack and of adversarial training.
DAG_STEP, BUDGET = 4 / 255, 8 / 255


def read_folder(folder, pattern, suffix):
    found = sorted(folder.glob(pattern), key=lambda path: get_natural_key(str(path)))
    files = {x.with_suffix(""): x for x in found if x.suffix[1:].lower() in COLOR_SUFFIXES and x.name[0] != "."}
    pairs = [(path, files[mask]) for name, path in files.items() if (mask := Path(f"{name}{suffix}")) in files]
    if not pairs:
        raise InputError(f"{folder}: nothing that matches {pattern} has a mask NAME{suffix}")
    images = [cv2.resize(read_color(image), SIZE, interpolation=cv2.INTER_AREA) for image, _ in pairs]
    # Masks are read at their full bit depth, since 16-bit instance numbers would all be 0 in 8 bits.
    masks = [cv2.imdecode(np.fromfile(mask, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR) for _, mask in pairs]
    masks = [cv2.resize(np.float32(mask.any(2)), SIZE, interpolation=cv2.INTER_AREA) >= 0.5 for mask in masks]
    return torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 255, torch.tensor(np.stack(masks)).long()


def dice(foreground, masks):
    """Return the Dice score [N] of each predicted foreground against its mask."""
    return (2 * (foreground * masks).sum((1, 2)) + 1e-6) / ((foreground + masks).sum((1, 2)) + 1e-6)


def score(network, images, masks):
    return dice(network(images).argmax(1), masks)


def pixel_margins(network, images, masks):
    """Return [N, H, W]: the logit of each pixel's true label minus that of the other label."""
    logits = network(images)
    return (logits[:, 1] - logits[:, 0]) * (2 * masks - 1)


def dag(network, images, masks, iterations):
    """Run DAG (Xie et al. 2017), which pushes still-correct pixels to the other label. ART and Foolbox lack it."""
    for _ in range(iterations):
        images = images.detach().requires_grad_()
        (slope,) = torch.autograd.grad(pixel_margins(network, images, masks).relu().sum(), images)
        images = (images - DAG_STEP * slope / slope.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-30)).clamp(0, 1)
    return images.detach()


def strongest(network, images, masks, steps=50):
    """Return each image's lowest Dice under three attacks: on soft Dice, the objects' margin and the background's."""

    def soft_dice(points, rows):
        return dice((network(points) / 3).softmax(1)[:, 1], masks[rows])

    def margin_of(label):
        return lambda points, rows: (
            (pixel_margins(network, points, masks[rows]) + 1).relu().log1p() * (masks[rows] == label)
        ).mean((1, 2))

    found = (
        minimise(loss, images, BUDGET, steps=steps, rule="coarse") for loss in (soft_dice, *map(margin_of, (1, 0)))
    )
    return torch.stack([score(network, points, masks) for points in found]).amin(0)


def scaled_mapping(channels):
    return ManifoldMapping(channels, scale=1 / channels)


def trained(kind, layer, images, masks, *, steps, seed, adversarial=False):
    torch.manual_seed(seed)
    network = Segmenter(kind, layer)
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for _ in progress(range(steps), f"Training a {kind}", total=steps):
        rows, axes = torch.randint(len(masks), (BATCH,)), [axis for axis in (-1, -2) if torch.rand(()) < 0.5]
        batch, truth = (images[rows].flip(axes) * (0.7 + 0.6 * torch.rand(BATCH, 1, 1, 1))).clamp(0, 1), masks[rows]
        truth, half = truth.flip(axes), BATCH // 2
        if adversarial:
            network.eval()

            def likelihood(points, among, truth=truth):
                return -cross_entropy(network(points), truth[among], reduction="none").mean((1, 2))

            batch[:half] = minimise(likelihood, batch[:half], BUDGET, steps=3, rule="coarse")
        logits = network.train()(batch)
        optimizer.zero_grad()
        (cross_entropy(logits, truth) - dice(logits.softmax(1)[:, 1], truth).mean()).backward()
        optimizer.step()
        schedule.step()
    return network.eval().requires_grad_(False)


def cell(scores):
    return f"{scores.mean():.2f} ± {scores.std() / len(scores) ** 0.5:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--train", default="train/*", help="a glob pattern for the training files within the folder")
    parser.add_argument("--test", default="test/*")
    parser.add_argument("--mask-suffix", default="_label")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    choose_device("cpu")
    train, (images, masks) = (
        read_folder(arguments.data, pattern, arguments.mask_suffix) for pattern in (arguments.train, arguments.test)
    )
    options = {"steps": arguments.steps, "seed": arguments.seed}

    print("| | Clean | DAG, 10 | DAG, 30 | Our search |\n|---|---|---|---|---|")
    sources = {}
    for kind in ("U-Net", "V-Net"):
        plain, mapped = (trained(kind, layer, *train, **options) for layer in (None, scaled_mapping))
        logger.info(f"The strongest kernel's mean response in each mapping: {strongest_responses(mapped, train[0])}")
        networks = {
            kind: plain,
            f"{kind} with the layer": mapped,
            f"{kind} squeezed by a median": Squeezed(plain),
            f"{kind}, adversarial training": trained(kind, None, *train, adversarial=True, **options),
        }
        for name, network in networks.items():
            after_10 = dag(network, images, masks, 10)
            after_30 = dag(network, after_10, masks, 20)
            change = 255 * (after_30 - images).flatten(1)
            logger.info(
                f"DAG, 30: up to {change.abs().amax(1).mean():.0f} levels, RMS {change.square().mean() ** 0.5:.1f}"
            )
            scores = [score(network, x, masks) for x in (images, after_10, after_30)]
            print(f"| {name} | {' | '.join(map(cell, [*scores, strongest(network, images, masks)]))} |", flush=True)
            if network in (plain, mapped):
                sources[name] = network, after_30

    print(f"\n| Attacked \\ made on | {' | '.join(sources)} |\n|{'---|' * (len(sources) + 1)}")
    for name, (network, _) in sources.items():
        cells = ("" if other is network else cell(score(network, x, masks)) for other, x in sources.values())
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    show_messages()
    main()
