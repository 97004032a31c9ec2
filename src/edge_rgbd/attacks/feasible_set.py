"""The set of images that a threat permits around some clean ones.

Images here are float and channels-last, in grey levels from 0 to 255.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from edge_rgbd.data.prepared import Crops
from edge_rgbd.rejection.threats import Threat


@dataclass(frozen=True)
class FeasibleSet:
    """The feasible set of an attack on N crops. A point is one crop's attacked images, flattened to D numbers.

    Attributes:
        threat: The threat that defines the set.
        shapes: The shape [H, W, 3] of each attacked image.
        clean: [N, D], the unperturbed points.
        lower: [N, D], the lowest permitted value of each number.
        upper: [N, D], the highest permitted value of each number.
    """

    threat: Threat
    shapes: list[torch.Size]
    clean: Tensor
    lower: Tensor
    upper: Tensor

    def __getitem__(self, rows: Tensor) -> "FeasibleSet":
        return replace(self, clean=self.clean[rows], lower=self.lower[rows], upper=self.upper[rows])

    def unflatten_images(self, points: Tensor) -> list[Tensor]:
        """Return views of points [N, D] as one batch [N, H, W, 3] for each attacked input."""
        return [part.unflatten(1, shape) for part, shape in zip(self._split_inputs(points), self.shapes, strict=True)]

    def project(self, points: Tensor) -> Tensor:
        """Clip points to their bounds and, under an L2 threat, shrink each input's perturbation to the budget."""
        points = points.clamp(self.lower, self.upper)
        if self.threat.norm == "l2":
            changes = [part.renorm(2, 0, self.threat.budget) for part in self._split_inputs(points - self.clean)]
            points = self.clean + torch.cat(changes, dim=1)
        return points

    def compute_direction(self, gradient: Tensor) -> Tensor:
        """Return the direction of steepest ascent, with length one in the threat's norm."""
        if self.threat.norm == "linf":
            return gradient.sign()
        parts = self._split_inputs(gradient * (self.upper > self.lower))
        return torch.cat([torch.nn.functional.normalize(part, eps=1e-30) for part in parts], dim=1)

    def draw_random_point(self, generator: torch.Generator) -> Tensor:
        """Draw a point for each crop uniformly between its bounds, and project it into the region."""
        shares = torch.rand(self.clean.shape, generator=generator).to(self.clean.device)
        return self.project(torch.lerp(self.lower, self.upper, shares))

    def project_and_round(self, points: Tensor) -> Tensor:
        """Project points into the region, and round them to whole grey levels unless the threat is `in_float`.

        Values that are not finite are replaced by the clean ones.
        """
        points = self.project(points.where(points.isfinite(), self.clean))
        if self.threat.in_float:
            return points
        if self.threat.norm == "l2":
            parts = self._split_inputs(points - self.clean)
            points = self.clean + torch.cat([_round_within_radius(x, self.threat.budget) for x in parts], dim=1)
        return points.round().clamp_(self.lower.ceil(), self.upper.floor())

    def _split_inputs(self, points: Tensor) -> Sequence[Tensor]:
        return points.split([math.prod(shape) for shape in self.shapes], dim=1)


def to_tensors(crops: Crops, device: torch.device | None = None) -> list[Tensor]:
    """Return copies of the crops' colour and normals batches on `device`, or by default on the CPU."""
    return [torch.tensor(images, device=device) for images in (crops.rgb, crops.normals)]


def build_feasible_set(threat: Threat, images: Sequence[Tensor], corners: Tensor | None = None) -> FeasibleSet:
    """Return the perturbed images that a threat permits around some clean ones.

    Args:
        threat: The limits on the attacker.
        images: The clean colour and normals batches, each [N, H, W, 3].
        corners: [N, 2], each patch's x and y, from 0 to 1 over the positions where it fits. Only a patch needs them.
    """
    attacked = [images[index] for index in threat.attacked_inputs]
    clean = torch.cat([x.flatten(1) for x in attacked], dim=1).float()
    max_change: Tensor | float = threat.budget
    if threat.patch_side is not None:
        assert corners is not None
        masks = [_make_patch_mask(x, threat.patch_side, corners).flatten(1) for x in attacked]
        max_change = threat.budget * torch.cat(masks, dim=1)
    lower, upper = (clean - max_change).clamp_(min=0), (clean + max_change).clamp_(max=255)
    return FeasibleSet(threat, [x.shape[1:] for x in attacked], clean, lower, upper)


def _make_patch_mask(images: Tensor, side_share: float, corners: Tensor) -> Tensor:
    size = images.shape[1]
    side = round(side_share * size)
    starts = (corners.to(images.device) * (size - side)).round()[:, :, None]
    along = torch.arange(size, device=images.device)
    inside = (along >= starts) & (along < starts + side)
    return (inside[:, 1, :, None] & inside[:, 0, None, :])[..., None].expand(images.shape)


def _round_within_radius(change: Tensor, radius: float) -> Tensor:
    """Round an L2 perturbation, after scaling it so that the rounded result comes close to the radius.

    Plain rounding would erase a perturbation that is spread thinly over many pixels. The scale is found by bisection.
    """
    scale = torch.zeros(len(change), 1, device=change.device)
    for halving in range(-2, 8):
        candidate = scale + 0.5**halving
        scale = candidate.where((change * candidate).round_().norm(dim=1, keepdim=True) <= radius, scale)
    return (change * scale).round_()
