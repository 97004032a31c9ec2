"""A gradient-free attack, after the Square Attack (Andriushchenko et al. 2020).

It needs only the deployed model's outputs, so it finds adversarial examples that gradient masking would hide.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from edge_rgbd.attacks.feasible_set import FeasibleSet

# The side of the square shrinks from the first value to the last. Both are shares of the image's or the patch's side.
_FIRST_SIDE = 0.3
_LAST_SIDE = 0.04


def run_square_search(
    query: Callable[[Tensor, Tensor], Tensor],
    region: FeasibleSet,
    start: Tensor,
    *,
    queries: int,
    generator: torch.Generator,
) -> Tensor:
    """Set random squares to their lowest or highest permitted values, and keep each change that lowers the loss.

    Args:
        query: Takes points [n, D] and their rows in the batch, and returns losses [n] that are zero on success.
        region: The points that the threat permits. Like all tensors here, it must be on the CPU.
        start: [N, D], the starting points.
        queries: The most squares to try on each crop.
        generator: Draws the squares' positions and values.

    Returns:
        The best point of each crop, [N, D].
    """
    best, rows = start.clone(), torch.arange(len(start))
    best_loss = query(best, rows)
    for number in range(queries):
        if not len(rows := torch.nonzero(best_loss > 0)[:, 0]):
            break
        side = _FIRST_SIDE * (_LAST_SIDE / _FIRST_SIDE) ** (number / queries) * (region.threat.patch_side or 1)
        candidates = best[rows]
        which = number % len(region.shapes)
        lower, upper = (region.unflatten_images(bound)[which] for bound in (region.lower, region.upper))
        for image, row in zip(region.unflatten_images(candidates)[which], rows.tolist(), strict=True):
            # The centre lies where the threat permits a change.
            free = upper[row, :, :, 0] > lower[row, :, :, 0]
            centre = [int(torch.multinomial(free.any(axis) + 1e-9, 1, generator=generator)) for axis in (1, 0)]
            half_side = round(side * len(image) / 2)
            square = tuple(slice(max(middle - half_side, 0), middle + half_side + 1) for middle in centre)
            raised = torch.rand(3, generator=generator) < 0.5
            image[square] = upper[row][square].where(raised, lower[row][square])
        losses = query(candidates, rows)
        better = losses < best_loss[rows]
        best[rows[better]], best_loss[rows[better]] = candidates[better], losses[better]
    return best
