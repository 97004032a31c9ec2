"""AlexNet's convolutional layers as a backbone."""

from pathlib import Path

import torch
import torchvision
from torch import Tensor, nn

from edge_rgbd.models.architecture import Architecture, TrunkShape
from edge_rgbd.models.backbones.base import Backbone, make_download_error, read_safetensors, require_weights
from edge_rgbd.models.backbones.normalisation import adapt_first_kernel, centre_image
from edge_rgbd.models.folding import convert_convolutions, fold_layers
from edge_rgbd.models.manifold import Mappings

# Each row is (output channels, kernel size, stride, padding, whether 3x3 max pooling with stride 2 follows).
_LAYERS = (
    (64, 11, 4, 2, True),
    (192, 5, 1, 2, True),
    (384, 3, 1, 1, False),
    (256, 3, 1, 1, False),
    (256, 3, 1, 1, False),
)


class AlexNet(Backbone):
    """Returns the feature map after each of AlexNet's five convolutions. Parameters are named as in torchvision."""

    byte_stem = "features.0"

    def __init__(self, shape: TrunkShape, architecture: Architecture) -> None:
        super().__init__(shape, architecture)
        self.features = nn.Sequential()
        self.taps = []
        channels, side = 3, shape.input_px
        for width, kernel, stride, padding, pooled in _LAYERS:
            convolution = nn.Conv2d(channels, width, kernel, stride, padding)
            nn.init.kaiming_normal_(convolution.weight)
            self.features.extend([convolution, nn.ReLU()])
            channels, side = width, (side + 2 * padding - kernel) // stride + 1
            self.taps.append((channels, side))
            if pooled:
                self.features.append(nn.MaxPool2d(3, 2))
                side = (side - 3) // 2 + 1
        self.mappings = Mappings(width for width, _ in self.taps if architecture.manifold is True)

    def forward(self, image: Tensor, *, every_block: bool = True) -> list[Tensor]:
        """Return five feature maps for float [N, 3, H, W] images in 0..1. `every_block` makes no difference."""
        x = centre_image(image, next(self.parameters()))
        maps: list[Tensor] = []
        for layer in self.features:
            x = layer(x)
            if isinstance(layer, nn.ReLU):
                x = self.mappings(x, len(maps))
                maps.append(x)
        return maps

    def load_pretrained(self, source: str) -> None:
        """Load weights that are named as in torchvision's AlexNet."""
        weights = _download() if source == "imagenet" else read_safetensors(Path(source))
        require_weights(weights, self.features.state_dict(prefix="features."), "alexnet", source)
        own = {name: weights[f"features.{name}"].float() for name in self.features.state_dict()}
        kernel, bias = adapt_first_kernel(own["0.weight"])
        self.features.load_state_dict(own | {"0.weight": kernel, "0.bias": own["0.bias"] + bias})

    def fold(self) -> None:
        """Precompute the parts of each manifold mapping that do not depend on the input."""
        fold_layers(self)

    def speed_up_input_gradients(self, dtype: torch.dtype) -> None:
        """Convert the convolutions, and leave the manifold mappings in fp32."""
        convert_convolutions(self, dtype)


BACKBONE = AlexNet


def _download() -> dict[str, Tensor]:
    """Download the ImageNet weights from torchvision, which is their only source.

    The file is a pickle, so it is opened only if its hash is the known one, and only tensors are loaded from it.
    """
    try:
        return dict(torchvision.models.AlexNet_Weights.IMAGENET1K_V1.get_state_dict(check_hash=True, weights_only=True))
    except (OSError, RuntimeError) as error:
        raise make_download_error(error, "Save torchvision's AlexNet weights as safetensors") from error
