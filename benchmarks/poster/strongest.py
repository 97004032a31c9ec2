"""Adapt this project's attack optimiser to networks with a single image input."""

import torch

from edge_rgbd.attacks.feasible_set import build_feasible_set
from edge_rgbd.attacks.loop import descend
from edge_rgbd.rejection.threats import Threat


def minimise(loss, images, budget, *, steps, rule="auto", norm="linf", start=None):
    """Return the images within `budget` of `images` that minimise `loss`. Images and the budget are on a 0 to 1 scale.

    `loss` takes images and their rows, and returns [n]. `start` is a batch of images, or a generator for a random
    start.
    """
    region = build_feasible_set(Threat(budget=255 * budget, norm=norm, in_float=True), [255 * images], torch.zeros(0))

    def objective(points, rows, *, gradient):
        points = points.detach().requires_grad_()
        losses = loss(region.unflatten_images(points)[0] / 255, rows)
        slope = torch.autograd.grad(losses.sum(), points)[0] if gradient else torch.zeros_like(points)
        return losses.detach(), slope

    if start is not None:
        start = region.project(255 * start.flatten(1)) if torch.is_tensor(start) else region.draw_random_point(start)
    return region.unflatten_images(descend(objective, region, steps=steps, rule=rule, start=start)[0])[0] / 255


def searches(network, labels, budget, norm, *, steps=100):
    """Return untargeted margin attacks with two step rules, then nine targeted ones, most likely wrong label first.

    Each attack takes clean images and their rows, and returns adversarial images.
    """
    generator = torch.Generator().manual_seed(0)

    def search(rule, rank, start):
        def attack(images, rows):
            truth = labels[rows, None]
            wrong_labels = network(images).scatter(1, truth, -torch.inf).argsort(1, descending=True)[:, :-1]
            wrong_labels = wrong_labels if rank is None else wrong_labels[:, rank % wrong_labels.shape[1], None]

            def margin(points, among):
                logits = network(points)
                return logits.gather(1, truth[among])[:, 0] - logits.gather(1, wrong_labels[among]).amax(1)

            return minimise(margin, images, budget, steps=steps, rule=rule, norm=norm, start=start)

        return attack

    targeted = [search(("coarse", "auto")[rank % 2], rank, generator) for rank in range(9)]
    return [search("coarse", None, None), search("auto", None, None), *targeted]
