"""A classifier together with the reject rule, which decides whether to accept each prediction.

PyTorch inference, the attacks and the ONNX export all use this one module. The rule is a list of checks, each of which
compares a value with a threshold. A guard is a check that has a value for every class, and so allows a set of classes.
"""

import copy
from collections import namedtuple
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from edge_rgbd.console import progress
from edge_rgbd.errors import InputError
from edge_rgbd.model_format.contract import EMBEDDING_OUTPUTS, HEADS, INPUTS, Arrays, Thresholds
from edge_rgbd.models.classifier import Classifier, Encoding
from edge_rgbd.rejection.check import Guard, by_view
from edge_rgbd.rejection.patch_guard import PATCH_GUARD
from edge_rgbd.rejection.rule import get_graph_checks, get_graph_limits, output_names
from edge_rgbd.torch_support.threads import use_free_cores

# A named tuple of tensors. It holds the model file's outputs in their order, and then any other tensor from
# `Network.measure`.
Outputs = Any

_BATCH_SIZE = 32


class _HasDepth(nn.Module):
    """Tells which crops have normals that are not all zero. It is a module so that export can find it by name."""

    def forward(self, normals: Tensor) -> Tensor:
        return normals.flatten(1).amax(1, keepdim=True) > 0


class Network(nn.Module):
    """A trained classifier with its centroids and thresholds. It is in eval mode.

    Attributes:
        rcfusion: The classifier.
        classes: The class names, in the order of the logits.
        centroids: float32 [C, D], the mean features of each class's training crops.
        thresholds: The threshold of each rejection check, by the check's name.
    """

    centroids: Tensor

    def __init__(self, rcfusion: Classifier, classes: Sequence[str], centroids: Tensor, thresholds: Thresholds) -> None:
        super().__init__()
        self.rcfusion, self.has_depth = rcfusion, _HasDepth()
        self.classes = list(classes)
        self.thresholds = thresholds
        self.register_buffer("centroids", centroids)
        self.eval()

    @property
    def output_names(self) -> tuple[str, ...]:
        """The names of the exported graph's outputs, in order."""
        has_views = PATCH_GUARD.name in self.thresholds
        return (*output_names(self.thresholds), *(x for x in EMBEDDING_OUTPUTS if has_views or x != "patch_features"))

    def forward(self, rgb: Tensor, normals: Tensor, limits: Mapping[str, Tensor] | None = None) -> Outputs:
        """Classify a batch of crops, and apply the reject rule.

        Args:
            rgb: The colour images, float [N, 3, H, H] in 0..1. H is the architecture's `color.input_px`.
            normals: The surface normals encoded as colours, float [N, 3, h, h] in 0..1. h is `depth.input_px`.
            limits: Tensors to compare with in place of the thresholds, by the check's name. Only export gives these.

        Returns:
            A named tuple with these fields, for C classes and D features:
            `logits`, float [N, C], whose largest entry is the predicted class;
            `reject`, bool [N], true if any check fails;
            `certified`, bool [N], true if the crop is accepted and the depth guard allows no other class;
            `score`, float [N], the distance from the features to the predicted class's centroid;
            `depth_probs`, float [N, C], the class probabilities from the normals alone;
            `allowed`, bool [N, C], the classes that the depth guard allows;
            `features`, float [N, D], the input of the classifier;
            `depth_features`, float [N, E], the input of the depth head, which no colour reaches.
            With the patch guard and its V views, there are also
            `patch_scores`, float [N, V, C], each class's probability in a view, divided by the view's highest;
            `patch_allowed`, bool [N, V, C], the classes that each view allows;
            `patch_certified`, bool [N], true if the crop is accepted and no view allows another class;
            `patch_features`, float [N, V, F], the input of the views' head.

        Raises:
            InputError: If an input has another size or type.
        """
        for name, images, side in zip(INPUTS, (rgb, normals), self.rcfusion.input_px, strict=True):
            if images.shape[1:] != (3, side, side) or not images.is_floating_point():
                raise InputError(
                    f"{name} is {images.dtype} {list(images.shape)}; expected float [N, 3, {side}, {side}]"
                )
        return self.decide(self.encode(0, rgb), self.encode(1, normals), normals, limits)

    def encode(self, index: int, images: Tensor, *, with_views: bool = True) -> Encoding:
        """Run the layers that read only one input, where index 0 is colour and 1 is normals.

        Without `with_views`, the patch guard's layers are skipped, and `measure` then leaves out its tensors.
        """
        return self.rcfusion.encode(index, images, with_views=with_views and PATCH_GUARD.name in self.thresholds)

    def measure(self, color: Encoding, depth: Encoding) -> dict[str, Tensor]:
        """Return the logits, the embeddings, and the tensor that each check in the graph reads, by output name."""
        device = self.centroids.device.type
        # The ONNX exporter forgets which module made a node within `autocast`, so enter it only if that is necessary.
        if torch.is_autocast_enabled(device):
            with torch.autocast(device, enabled=False):
                return self.measure(color, depth)
        tensors = self.rcfusion.classify(color, depth)
        centroids = nn.functional.embedding(tensors["logits"].argmax(1, keepdim=True)[:, 0], self.centroids)
        # Eq. 7 of Zheng et al. (docs/paper.md)
        tensors["score"] = torch.linalg.vector_norm(tensors["features"] - self.scale_centroids(centroids), dim=1)
        if "depth_logits" not in tensors:
            # Every class is then equally likely. Even the batch size must not come from colour: see `runtime.verify`.
            zeros = next(iter(depth.values())).flatten(1)[:, :1] * (0 * self.centroids[:, 0])
            tensors |= {"depth_logits": zeros, "depth_features": zeros}
        tensors["depth_probs"] = tensors.pop("depth_logits").float().softmax(1)
        if (view_logits := tensors.pop("patch_logits", None)) is not None:
            tensors[PATCH_GUARD.output] = (view_logits - view_logits.amax(2, keepdim=True)).exp()
        return tensors

    def scale_centroids(self, centroids: Tensor) -> Tensor:
        """Return the points [K, D] that `score` is measured from, for K centroids.

        If all features have one length, the centroids are scaled to it. The plain mean of a varied class is short, and
        so lies near everything. Clutter would then pass as that class.
        """
        norm = self.rcfusion.feature_norm
        return norm * centroids / torch.linalg.vector_norm(centroids, dim=1, keepdim=True) if norm else centroids

    def decide(
        self, color: Encoding, depth: Encoding, normals: Tensor, limits: Mapping[str, Tensor] | None = None
    ) -> Outputs:
        """Apply the reject rule to the encodings of the two inputs, and return what `forward` returns.

        Each check is written as a condition for accepting, so a NaN value rejects the crop.
        """
        tensors = self.measure(color, depth)
        label, accepted, has_one_class = tensors["logits"].argmax(1, keepdim=True), None, {}
        check_limits: Mapping[str, Tensor | float] = limits or get_graph_limits(self.thresholds)
        for check in get_graph_checks(self.thresholds):
            values = tensors[check.outputs[0]]
            if isinstance(check, Guard):
                allowed = values >= check_limits[check.name]
                if check.needs_depth and self.thresholds[check.name] is not None:
                    allowed = allowed & self.has_depth(normals)
                tensors[check.allowed_output], views = allowed, by_view(allowed).shape[1]
                votes = allowed.float().sum(1) if allowed.ndim == 3 else allowed.float()
                passed = votes.gather(1, label)[:, 0] > views - 0.5
                has_one_class[check.certified_output] = votes.sum(1) < views + 0.5
            else:
                passed = values <= check_limits[check.name]
            accepted = passed if accepted is None else accepted & passed
        assert accepted is not None
        # A crop is certified if it is accepted and the guard allows only one class. A guard that is off allows every
        # class, and there are at least two, so it certifies nothing.
        tensors |= {name: accepted & flags for name, flags in has_one_class.items()} | {"reject": ~accepted}
        return _make_outputs_type(tuple(dict.fromkeys([*self.output_names, *tensors])))(**tensors)

    def get_heads(self) -> Arrays:
        """Return copies of the classifiers' weights and of the centroids, by the names in `contract.HEADS`."""
        state = self.state_dict()
        return {name: state[key].cpu().numpy().copy() for name, key in HEADS.items() if key in state}

    def replace_heads(self, heads: Mapping[str, np.ndarray]) -> None:
        """Replace the weights of some heads with arrays of the same shapes, such as a model file's."""
        shapes = {name: weights.shape for name, weights in self.get_heads().items()}
        for name, weights in heads.items():
            if shapes.get(name) != weights.shape:
                raise InputError(f"the network has no head {name} of shape {list(weights.shape)}")
        self.load_state_dict({HEADS[name]: torch.tensor(weights) for name, weights in heads.items()}, strict=False)

    def copy_for_inference(self) -> "Network":
        """Return a copy that computes the same faster, with batch norm folded away and no gradients for weights."""
        network = copy.deepcopy(self).eval()
        network.rcfusion.fold()
        return network.requires_grad_(False)

    @torch.no_grad()
    def run(self, rgb: np.ndarray, normals: np.ndarray) -> dict[str, np.ndarray]:
        """Run the network in fp32 on NumPy arrays, with the same interface as a model file.

        Args:
            rgb: The colour images, uint8 [N, H, H, 3]. N may be large, because the crops are run in batches.
            normals: The surface normals encoded as colours, uint8 [N, h, h, 3].

        Returns:
            The fields that `forward` returns, as arrays by name.
        """
        starts = range(0, len(rgb), _BATCH_SIZE)
        batches = []
        # cuDNN's default, TF32, has only ten mantissa bits. That is too coarse for the reference outputs, which an fp32
        # model file must match to 1e-3.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            for start in progress(starts, "Running the network", total=len(starts)):
                use_free_cores()
                images = (
                    torch.tensor(x[start : start + _BATCH_SIZE], device=self.centroids.device) for x in (rgb, normals)
                )
                batches.append(self(*map(to_float_nchw, images)))
        columns = zip(batches[0]._fields, zip(*batches, strict=True), strict=True)
        return {name: torch.cat(parts).cpu().numpy() for name, parts in columns}


@cache
def _make_outputs_type(names: tuple[str, ...]) -> Any:
    return namedtuple("Outputs", names)  # type: ignore[misc]


def to_float_nchw(images: Tensor) -> Tensor:
    """Convert images [N, H, W, 3] in 0..255 to float [N, 3, H, W] in 0..1."""
    return images.float().permute(0, 3, 1, 2) / 255
