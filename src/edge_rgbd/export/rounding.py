"""Round a convolution's weights to int8 so that their errors cancel on real inputs, as GPTQ does.

Neighbouring pixels, and related channels, are nearly equal. If each weight is rounded on its own, the errors add up,
and an edge filter starts to respond to uniform brightness. So the weights are rounded one at a time, and the remaining
ones are adjusted to cancel each error. A stem is a backbone's first convolution.
"""

from collections.abc import Sequence

import numpy as np
import onnx
import torch

from edge_rgbd.console import progress
from edge_rgbd.data.prepared import Crops
from edge_rgbd.model_format.graph import copy_with_outputs, set_constant
from edge_rgbd.models.backbones.normalisation import ZERO_LEVEL
from edge_rgbd.runtime.backends.onnxruntime import open_session

# The standard deviation, in grey levels, of the pixel noise that is assumed when a stem's weights are rounded. Attacks
# add such noise, so the rounding must not be tuned to smooth images alone.
_PIXEL_NOISE = 8.0
# For other layers, the assumed noise has this share of each input's power, so that the rounding suits new crops too.
_NOISE_SHARE = 0.01
_BATCH_SIZE = 16


def round_stem(quantized: onnx.GraphProto, original: onnx.GraphProto, stem: onnx.NodeProto, images: np.ndarray) -> None:
    """Round the weights of a stem that reads these uint8 images. In a ResNet, that halves the whole graph's error."""
    side = next(tensor for tensor in original.initializer if tensor.name == stem.input[1]).dims[-1]
    windows = np.lib.stride_tricks.sliding_window_view(images, (side, side), axis=(1, 2))[:, ::side, ::side]
    patches = windows.reshape(-1, images.shape[-1] * side**2) - np.float32(ZERO_LEVEL)
    moments = (patches.T @ patches).astype(np.float64) / len(patches)
    _round_weights(quantized, original, stem, (moments + _PIXEL_NOISE**2 * np.eye(len(moments)))[None])


def round_convolutions(
    quantized: onnx.GraphProto, original: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], crops: Crops
) -> None:
    """Round the weights of these convolutions of `original`, for the inputs that they get from `crops`."""
    inputs = list(dict.fromkeys(node.input[0] for node in nodes))
    session = open_session(copy_with_outputs(original, inputs).SerializeToString(), cuda=False)
    shapes = {tensor.name: tuple(tensor.dims) for tensor in original.graph.initializer}
    sums = [torch.zeros(())] * len(nodes)
    starts = range(0, len(crops), _BATCH_SIZE)
    for start in progress(starts, "Rounding int8 weights", total=len(starts)):
        batch = crops[start : start + _BATCH_SIZE]
        values = dict(zip(inputs, session.run(None, {"rgb": batch.rgb, "normals": batch.normals}), strict=True))
        for index, node in enumerate(nodes):
            sums[index] = sums[index] + _compute_moments(values[node.input[0]], shapes[node.input[1]])
    for node, total in zip(nodes, sums, strict=True):
        power = total.double().diagonal(dim1=1, dim2=2)
        # The floor keeps the matrix invertible if an input is always zero.
        noise = _NOISE_SHARE * (power + _NOISE_SHARE * power.mean()) + 1e-9
        _round_weights(quantized, original.graph, node, (total + noise.diag_embed()).numpy())


def _compute_moments(activations: np.ndarray, weight_shape: tuple[int, ...]) -> torch.Tensor:
    """Return [groups, K, K]: the summed outer products of the K inputs that each group's filters read."""
    _, channels, height, width = weight_shape
    patches = torch.nn.functional.unfold(
        torch.from_numpy(activations), (height, width), padding=(height // 2, width // 2), stride=min(height, 2)
    )
    columns = patches.transpose(0, 1).reshape(activations.shape[1] // channels, channels * height * width, -1)
    return columns @ columns.mT


def _round_weights(
    quantized: onnx.GraphProto, original: onnx.GraphProto, node: onnx.NodeProto, moments: np.ndarray
) -> None:
    """Replace a convolution's int8 weights, given the second moments [groups, K, K] of its inputs."""
    stored = {tensor.name: tensor for tensor in (*original.initializer, *quantized.initializer)}
    weights, nearest, scale = (
        onnx.numpy_helper.to_array(stored[node.input[1] + suffix]) for suffix in ("", "_quantized", "_scale")
    )
    limit = np.abs(nearest.astype(int)).max()
    inverse_cholesky = np.linalg.cholesky(np.linalg.inv(moments))
    # These are the weights in units of one quantisation step, as [K, groups, output channels of a group].
    steps = weights.reshape(len(weights), -1) / scale.astype(np.float64)[:, None]
    steps = np.ascontiguousarray(steps.T.reshape(-1, len(moments), len(weights) // len(moments)))
    for index in range(len(steps)):
        error = steps[index] - steps[index].round().clip(-limit, limit)
        shares = inverse_cholesky[:, index:, index].T / inverse_cholesky[:, index, index]
        steps[index:] -= shares[:, :, None] * error
    rounded = steps.reshape(len(steps), -1).T.round().astype(np.int8).reshape(weights.shape)
    set_constant(quantized, node.input[1] + "_quantized", rounded)
