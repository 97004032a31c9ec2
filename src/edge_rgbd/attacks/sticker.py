"""An adaptive attack with a sticker of any colour and depth, which is pasted on the raw crop.

Every example goes through the real preprocessing, so the attack also tests that preprocessing does not spread the
sticker. Only the gradient is approximate: it ignores the smoothing of depth and the filling of holes.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from edge_rgbd.attacks import losses
from edge_rgbd.attacks.defences import DEFENCES, Defence
from edge_rgbd.attacks.feasible_set import FeasibleSet, build_feasible_set, to_tensors
from edge_rgbd.attacks.judge import Judge
from edge_rgbd.attacks.loop import StepRule, descend
from edge_rgbd.attacks.losses import Goal, Loss
from edge_rgbd.attacks.raw_crops import compute_patch_window
from edge_rgbd.attacks.suite import compute_step_scale
from edge_rgbd.attacks.surrogate import Surrogate
from edge_rgbd.data.prepared import Crops, RawCrops
from edge_rgbd.models.network import Network
from edge_rgbd.rejection.threats import UNBOUNDED, Threat
from edge_rgbd.vision.crops import RawCrop
from edge_rgbd.vision.depth import without_invalid

# The positions to try. Each x and y runs from 0 to 1 over the positions where the sticker fits. For a quarter of the
# side, each of these lies across the corner of four tiles, so that only one view of the patch guard hides it.
_CORNERS = [(x, y) for y in (1 / 6, 1 / 2, 5 / 6) for x in (1 / 6, 1 / 2, 5 / 6)]
# A sticker's relief is an image of grey levels. This level leaves its surface where it is, and each other level moves
# it by this share of the width of one pixel of the normals.
_LEVEL, _RELIEF_PER_LEVEL = 128, 1 / 24
_CENTRE = (1 / 2, 1 / 2)


class _Attack(NamedTuple):
    """One optimisation of the stickers against one defence.

    It starts from the placement of this `rank`, where 0 is the most promising. If `centred`, only the placements in the
    middle of the crop count, because the features weigh that part most.
    """

    loss: Loss
    defence: Defence
    rule: StepRule
    rank: int = 0
    centred: bool = False


_ATTACKS = (
    _Attack(losses.penalised, "shipped", "coarse"),
    _Attack(losses.centroid, "detector", "fine", centred=True),
    _Attack(losses.penalised, "shipped", "fine", rank=1),
    _Attack(losses.centroid, "detector", "fine"),
    _Attack(losses.depth_alone, "depth_alone", "coarse"),
)


@dataclass(frozen=True)
class _Placement:
    """Where a sticker lies on one crop, and what it starts as.

    Attributes:
        corner: Its x and y, from 0 to 1 over the positions where it fits.
        color: uint8 [K, K, 3], at the scale of the network's colour input.
        depth_mm: float32, its surface before any relief is added, at the scale of the raw crop. 0 is a hole.
    """

    corner: tuple[float, float]
    color: np.ndarray
    depth_mm: np.ndarray


class StickerAttacker:
    """Searches for the position, the colour and the depth of a sticker on each raw crop, and submits them to a judge.

    Crops that are proven safe are attacked like all others, so that a fault in the proof can show.

    Args:
        network: The network that gives the gradients, from `make_gradient_copy`.
        judge: Holds the prepared crops and the threat, and records the successes.
        raw: The same crops before preprocessing.
    """

    def __init__(self, network: Network, judge: Judge, raw: RawCrops) -> None:
        self._judge, self._raw, self._side = judge, raw, judge.threat.patch_side or 1
        self._device = network.centroids.device
        self._surrogate = Surrogate(network, to_tensors(judge.crops, self._device), [0, 1])
        color, depth = (max(round(self._side * x), 1) for x in (raw.settings.color_px, raw.settings.normals_px))
        self._shapes = [torch.Size([color, color, 3]), torch.Size([depth, depth])]

    def run(self, *, steps: int) -> None:
        """Find the most promising placements on each crop, and then optimise the stickers there."""
        rows = np.arange(len(self._raw.crops))
        options = [self._list_placements(row) for row in range(len(rows))]
        start_losses = []
        for placements in map(list, zip(*options, strict=True)):
            examples = self._paste_stickers(rows, placements, self._make_start_points(placements))
            start_losses.append(self._compute_gradients(rows, examples, losses.penalised, "shipped", gradient=False)[0])
        ranking = torch.stack(start_losses, dim=1).argsort(dim=1, stable=True).cpu().numpy()
        for attack in _ATTACKS:
            if len(left := rows[~self._is_fooled(attack.defence, rows)]):
                ranked = ([options[row][index] for index in ranking[row]] for row in left)
                starts = [
                    [x for x in each if x.corner == _CENTRE or not attack.centred][attack.rank] for each in ranked
                ]
                self._descend(left, starts, attack, steps)

    def _list_placements(self, row: int) -> list[_Placement]:
        """Return, at each position, a hole, a flat sticker, and that part of a crop of a likely wrong class."""
        crop, clean = self._raw.crops[row], self._judge.clean[-1]
        support = self._judge.compute_reachable_labels("shipped")[-1, row] * 1.0 + self._judge.target_mask[row] * (
            2 + clean["depth_probs"][row]
        )
        other = self._raw.crops[int(support[clean["logits"].argmax(1)].argmax())]
        own_mm, other_mm = without_invalid(crop.depth_mm), without_invalid(other.depth_mm)
        other_mm = other_mm * (_compute_median_mm(own_mm) / _compute_median_mm(other_mm))
        other_mm = cv2.resize(other_mm, own_mm.shape[::-1], interpolation=cv2.INTER_NEAREST)
        other_rgb, placements = cv2.resize(other.rgb, own_mm.shape[::-1]), []
        for corner in _CORNERS:
            window = self._get_window(crop, corner)
            color = _resize_image(other_rgb[window], self._shapes[0])
            flat = np.full_like(own_mm[window], _compute_median_mm(own_mm[window]))
            placements += [_Placement(corner, color, x) for x in (0 * flat, flat, other_mm[window])]
        return placements

    def _descend(self, rows: np.ndarray, placements: list[_Placement], attack: _Attack, steps: int) -> None:
        """Optimise the colour and the relief of one sticker on each of these crops, and submit the best ones."""
        start, loss, defence = self._make_start_points(placements), attack.loss, attack.defence
        region = FeasibleSet(self._judge.threat, self._shapes, start, 0 * start, 0 * start + UNBOUNDED)

        def paste_active(active: Tensor, points: Tensor) -> tuple[np.ndarray, list[_Placement], Crops]:
            chosen = [placements[index] for index in active.tolist()]
            return rows[active.numpy()], chosen, self._paste_stickers(rows[active.numpy()], chosen, points)

        def objective(points: Tensor, rows: Tensor, *, gradient: bool) -> tuple[Tensor, Tensor]:
            crops, chosen, examples = paste_active(rows, points)
            values, color_gradients, normals_gradients = self._compute_gradients(
                crops, examples, loss, defence, gradient=gradient
            )
            depth_gradients = _compute_depth_gradient(torch.tensor(examples.normals), normals_gradients)
            parts = [
                _cut_square(gradients[index], shape[0], placement.corner).flatten()
                for index, placement in enumerate(chosen)
                for gradients, shape in zip((color_gradients, depth_gradients), self._shapes, strict=True)
            ]
            return values, torch.cat(parts).view(len(chosen), -1)

        def confirm(active: Tensor, points: Tensor) -> Tensor:
            crops, _, examples = paste_active(active, points)
            self._judge.judge(crops, examples)
            return torch.tensor(self._is_fooled(defence, crops))

        scale = compute_step_scale(self._judge.threat)
        best, _ = descend(objective, region, steps=steps, rule=attack.rule, confirm=confirm, max_step_scale=scale)
        confirm(torch.arange(len(rows)), best)

    def _make_start_points(self, placements: list[_Placement]) -> Tensor:
        """Return the points [N, D] that hold each placement's own colour, and no relief."""
        colors = torch.tensor(np.stack([placement.color.ravel() for placement in placements]))
        return torch.cat([colors, torch.full((len(colors), self._shapes[1].numel()), _LEVEL)], dim=1).float()

    def _paste_stickers(self, rows: np.ndarray, placements: list[_Placement], points: Tensor) -> Crops:
        """Paste one sticker on a copy of each of these raw crops, and prepare them."""
        crops = []
        for row, placement, point in zip(rows, placements, points.round().numpy(), strict=True):
            crop, (color, relief) = self._raw.crops[row], np.split(point, [self._shapes[0].numel()])
            rgb, depth_mm = crop.rgb.copy(), without_invalid(crop.depth_mm)
            window, size = self._get_window(crop, placement.corner), placement.depth_mm.shape
            pixel_width = max(depth_mm.shape) / self._raw.settings.normals_px / crop.camera.fx
            relief = (_resize_image(relief.reshape(self._shapes[1]), size) - _LEVEL) * _RELIEF_PER_LEVEL * pixel_width
            rgb[window] = _resize_image(color.reshape(self._shapes[0]).astype(np.uint8), size)
            depth_mm[window] = (placement.depth_mm * np.exp(relief)).round()
            crops.append(RawCrop(rgb, depth_mm, crop.camera))
        return replace(self._raw, crops=crops, labels=self._raw.labels[rows]).prepare()

    def _compute_gradients(
        self, rows: np.ndarray, examples: Crops, loss: Loss, defence: Defence, *, gradient: bool
    ) -> list[Tensor]:
        """Return the losses of prepared examples, and their gradients for the colour and the normals, on the CPU."""
        judge, all_rows = self._judge, torch.arange(len(rows), device=self._device)
        # Aim for the labels that no proof rules out. Where there is none, any wrong label will do.
        reachable = judge.compute_reachable_labels(defence)[:, rows].max(0)
        target_mask = np.where(reachable.any(1, keepdims=True), reachable, judge.target_mask[rows])
        goal = Goal(torch.tensor(target_mask, device=self._device), judge.models[-1].get_thresholds(defence))
        region = build_feasible_set(Threat(budget=0, inputs="both"), to_tensors(examples, self._device))
        objective = self._surrogate.make_objective(all_rows, region, loss, goal)
        values, gradients = objective(region.clean, all_rows, gradient=gradient)
        return [values.cpu(), *region.unflatten_images(gradients.cpu())]

    def _is_fooled(self, defence: Defence, rows: np.ndarray) -> np.ndarray:
        return np.asarray(self._judge.succeeded[:, DEFENCES.index(defence), rows].all(0))

    def _get_window(self, crop: RawCrop, corner: tuple[float, float]) -> tuple[slice, slice]:
        return compute_patch_window(crop.depth_mm.shape, self._side, corner, self._raw.settings)


def _compute_depth_gradient(normals: Tensor, gradient: Tensor) -> Tensor:
    """Turn a gradient for the normals [N, h, h, 3] into one for the depth [N, h, h], up to a positive factor."""
    unit = normals / 127.5 - 1
    slope_gradient = (gradient - unit * (gradient * unit).sum(3, keepdim=True)) * unit[..., 2:].clamp_min(0)
    return -(torch.gradient(slope_gradient[..., 0], dim=2)[0] + torch.gradient(slope_gradient[..., 1], dim=1)[0])


def _cut_square(image: Tensor, side: int, corner: tuple[float, float]) -> Tensor:
    """Return the square of one of the network's inputs that a sticker at this corner covers."""
    x, y = (round(position * (len(image) - side)) for position in corner)
    return image[y : y + side, x : x + side]


def _resize_image(image: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize to this height and width. Either may be empty, where a sticker lies on the padding of a crop."""
    if not image.size or not min(shape[:2]):
        return np.zeros((*shape[:2], *image.shape[2:]), image.dtype)
    return cv2.resize(image, (shape[1], shape[0]))


def _compute_median_mm(depth_mm: np.ndarray) -> float:
    """Return the median of the readings, or one metre if there are none."""
    return float(np.median(depth_mm[depth_mm > 0])) if depth_mm.any() else 1000.0
