"""A fast copy of the network that gives attacks their gradients. It never decides whether an attack succeeded."""

from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from edge_rgbd.attacks import losses
from edge_rgbd.attacks.feasible_set import FeasibleSet
from edge_rgbd.attacks.loop import Objective
from edge_rgbd.attacks.losses import Goal, Loss
from edge_rgbd.models.classifier import Encoding
from edge_rgbd.models.network import Network, to_float_nchw
from edge_rgbd.torch_support.cuda_graphs import CudaGraphCache, Step
from edge_rgbd.torch_support.devices import has_bf16

# The minimum batch size of a forward pass. On a CPU, the last batch may be smaller.
_MIN_BATCH = 16
# On a CPU, larger batches than this are padded to a multiple of it.
_BATCH_MULTIPLE = 4
# Colour pixels per forward pass. More would need more memory, and be no faster.
_CPU_PIXELS, _GPU_PIXELS = 48 * 128**2, 256 * 96**2


class _FastNetwork(Network):
    """A network whose weights never change or move, so one attack's CUDA graphs can be reused by the next."""

    def __init__(self, network: Network) -> None:
        super().__init__(network.rcfusion, network.classes, network.centroids, network.thresholds)
        self.graphs = CudaGraphCache()


def make_gradient_copy(network: Network, *, exact: bool = False) -> Network:
    """Return a frozen copy of the network that computes input gradients quickly, in bf16 where that is faster.

    bf16 represents whole grey levels exactly. For smaller perturbations, pass `exact=True` to stay in fp32.
    """
    network = _FastNetwork(network.copy_for_inference())
    in_bf16 = not exact and has_bf16(network.centroids.device)
    network.rcfusion.speed_up_input_gradients(torch.bfloat16 if in_bf16 else torch.float32)
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


class Surrogate:
    """Computes attack losses and gradients for a fixed set of crops.

    An input is encoded only once if it is not attacked, or if the loss does not depend on it.

    Args:
        network: The network, usually from `make_gradient_copy`.
        images: The clean colour and normals batches, each [N, H, W, 3], in grey levels from 0 to 255.
        attacked_inputs: The indices into `images` of the inputs that are attacked.
    """

    def __init__(self, network: Network, images: list[Tensor], attacked_inputs: list[int]) -> None:
        self.network, self._images, self._attacked_inputs = network, images, attacked_inputs
        self._on_gpu = images[0].is_cuda
        self._batch_size = max((_GPU_PIXELS if self._on_gpu else _CPU_PIXELS) // images[0].shape[1] ** 2, _MIN_BATCH)
        self._clean_encodings: dict[tuple[int, bool], Encoding] = {}

    @torch.no_grad()
    def _encode_clean(self, index: int, with_views: bool) -> Encoding:
        """Return the cached encoding of one input's clean images."""
        if (key := (index, with_views)) not in self._clean_encodings:
            batches = self._images[index].split(self._batch_size)
            parts = [self.network.encode(index, to_float_nchw(x), with_views=with_views) for x in batches]
            self._clean_encodings[key] = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        return self._clean_encodings[key]

    def _round_up_batch_size(self, count: int) -> int:
        """Round a batch size up to one of a few sizes, as each size needs its own kernels and CUDA graph."""
        if self._on_gpu:
            return min(max(1 << (count - 1).bit_length(), _MIN_BATCH), self._batch_size)
        return count if count < _BATCH_MULTIPLE else count + -count % _BATCH_MULTIPLE

    def make_objective(self, crops: Tensor, region: FeasibleSet, loss: Loss, goal: Goal) -> Objective:
        """Return the function that `descend` minimises, for the clean images at the indices `crops`.

        `region` and `goal` have one row for each of those indices.
        """
        with_views = losses.reads_patch_guard(loss, goal)
        encoded_inputs = [index for index in self._attacked_inputs if index or losses.reads_color(loss)] or [0]
        clean_encoding = {} if len(encoded_inputs) == 2 else self._encode_clean(1 - encoded_inputs[0], with_views)

        def compute_batch(gradient: bool, points: Tensor, target_mask: Tensor, *clean: Tensor) -> tuple[Tensor, Tensor]:
            points = points.detach().requires_grad_(gradient)
            with torch.set_grad_enabled(gradient):
                images = dict(zip(self._attacked_inputs, region.unflatten_images(points), strict=True))
                color, depth = (
                    self.network.encode(index, to_float_nchw(images[index]), with_views=with_views)
                    if index in encoded_inputs
                    else dict(zip(clean_encoding, clean, strict=True))
                    for index in (0, 1)
                )
                outputs = SimpleNamespace(**self.network.measure(color, depth))
                values = loss(self.network, outputs, Goal(target_mask, goal.thresholds))
                total = values.sum()
            # There is no gradient if the network does not use the attacked input.
            if not total.requires_grad:
                return values, torch.zeros_like(points)
            return values.detach(), torch.autograd.grad(total, points, materialize_grads=True)[0]

        def evaluate(points: Tensor, rows: Tensor, *, gradient: bool) -> tuple[Tensor, Tensor]:
            values, gradients = points.new_empty(len(points)), torch.empty_like(points)
            call: Step = partial(compute_batch, gradient)
            if isinstance(self.network, _FastNetwork):
                key = (*self._attacked_inputs, loss, goal.thresholds, gradient)
                call = partial(self.network.graphs.call, key, call)
            for start in range(0, len(points), self._batch_size):
                stop = min(start + self._batch_size, len(points))
                padded_stop = start + self._round_up_batch_size(stop - start)
                padded = torch.arange(start, padded_stop, device=rows.device).clamp_(max=stop - 1)
                batch_rows = rows[padded]
                results = call(
                    points[padded],
                    goal.target_mask[batch_rows],
                    *(x[crops[batch_rows]] for x in clean_encoding.values()),
                )
                values[start:stop], gradients[start:stop] = (x[: stop - start] for x in results)
            return values, gradients

        return evaluate
