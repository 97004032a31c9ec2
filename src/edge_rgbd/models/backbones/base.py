"""The interface that every backbone implements, and helpers for loading pretrained weights."""

from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from edge_rgbd.errors import InputError, UnavailableError, one_line
from edge_rgbd.files import read_bytes
from edge_rgbd.models.architecture import Architecture, TrunkShape

# The commit on huggingface.co of each built-in backbone's weights, so that a later upload cannot change a training.
_REVISIONS = {
    "timm/mobilenetv4_conv_small.e2400_r224_in1k": "331fb803779522b685cf942e15f914fb6741c1eb",
    "timm/resnet18.tv_in1k": "bbd144b3e5565108aad885f145491d11bc6ce807",
    "timm/vit_small_patch14_dinov2.lvd142m": "4610ca143709d58a633b6397a74412c2c3842454",
}


class Backbone(nn.Module):
    """Turns an image into feature maps at several depths, which are called taps.

    Attributes:
        taps: The channels, and the side in pixels, of each map that `forward` returns.
        byte_stem: The module name of the first convolution if its input is `centre_image(image)`, or else
            None. In an int8 graph, such a convolution reads the uint8 pixels without loss.
    """

    taps: list[tuple[int, int]]
    byte_stem: str | None = None

    def __init__(self, shape: TrunkShape, architecture: Architecture) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, image: Tensor, *, every_block: bool = False) -> list[Tensor]:
        """Map float [N, 3, H, W] in 0..1 to one feature map for each tap, or for each block if `every_block`."""
        raise NotImplementedError

    def load_pretrained(self, source: str) -> None:
        """Load weights. `source` is `imagenet` for the backbone's published weights, or a safetensors file."""
        raise NotImplementedError

    def fold(self) -> None:
        """Merge layers in place, for example batch norm into convolutions. The backbone must be in eval mode.

        The outputs stay the same and take fewer operations. By default, nothing is merged.
        """

    def speed_up_input_gradients(self, dtype: torch.dtype) -> None:
        """Make a folded backbone's gradient with respect to the image cheaper, for attacks, and compute in `dtype`.

        `forward` still takes fp32 images.
        """
        self.to(dtype)


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """Read weights from a safetensors file. Raise `InputError` for any other file, so that no pickle is loaded."""
    try:
        return safetensors.torch.load(read_bytes(path, "a file of tensors"))
    except safetensors.SafetensorError as error:
        raise InputError(f"{path}: not a safetensors file (.pt and .pth are pickles, and are never loaded)") from error


def require_weights(weights: dict[str, Tensor], expected: dict[str, Tensor], backbone: str, source: object) -> None:
    """Raise `InputError` unless `weights` has each of the `expected` tensors, in the same shape."""
    for name, tensor in expected.items():
        if not name.endswith("num_batches_tracked") and (name not in weights or weights[name].shape != tensor.shape):
            raise InputError(f"{source}: not {backbone} weights: no {name} of shape {list(tensor.shape)}")


def download_weights(repository: str) -> Path:
    """Return the cached `model.safetensors` of a repository on huggingface.co, and download it first if necessary."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, "model.safetensors", revision=_REVISIONS.get(repository)))
    # The hub's errors come from whichever HTTP library it uses, and share no base class.
    except Exception as error:
        raise make_download_error(error, f"Fetch model.safetensors from huggingface.co/{repository}") from error


def make_download_error(error: Exception, other_way: str) -> UnavailableError:
    """Return the error for a failed download. `other_way` tells the user how else to get the weights."""
    return UnavailableError(
        f"could not download pretrained weights ({type(error).__name__}: {one_line(error)[:120]}). {other_way} "
        "and pass --weights FILE, or --weights DIRECTORY for a network with two backbones. Or train from scratch, less "
        "accurately, with --weights none"
    )
