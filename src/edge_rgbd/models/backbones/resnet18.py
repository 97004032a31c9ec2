"""ResNet-18, or a part of it with fewer stages, blocks or channels, as a backbone."""

from pathlib import Path

import torch
import torchvision
from torch import Tensor, nn
from torch.nn.functional import pad, pixel_unshuffle
from torchvision.models.resnet import BasicBlock

from edge_rgbd.models.architecture import Architecture, TrunkShape
from edge_rgbd.models.backbones.base import Backbone, download_weights, read_safetensors, require_weights
from edge_rgbd.models.backbones.normalisation import adapt_first_kernel, centre_image
from edge_rgbd.models.folding import convert_convolutions, fold_layers
from edge_rgbd.models.manifold import Mappings

# The repository on huggingface.co that holds torchvision's ImageNet weights as safetensors.
REPOSITORY = "timm/resnet18.tv_in1k"


class ResNet18(Backbone):
    """Returns the feature maps after the stem (the first convolution) and every block, or after each stage.

    `Architecture.taps` chooses between the two. Parameters are named as in torchvision.
    """

    byte_stem = "conv1"

    def __init__(self, shape: TrunkShape, architecture: Architecture) -> None:
        super().__init__(shape, architecture)
        self.every_block = every_block = architecture.taps == "blocks"
        width = shape.widths[0]
        self.conv1 = nn.Conv2d(3, width, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        side = _compute_strided_side(_compute_strided_side(shape.input_px))
        self.taps = [(width, _compute_strided_side(shape.input_px))] if every_block else []
        for stage, (new_width, count) in enumerate(zip(shape.widths, shape.blocks, strict=True)):
            first = BasicBlock(width, new_width)
            if stage:
                shortcut = nn.Sequential(nn.Conv2d(width, new_width, 1, 2, bias=False), nn.BatchNorm2d(new_width))
                first, side = BasicBlock(width, new_width, 2, shortcut), _compute_strided_side(side)
            width = new_width
            rest = (BasicBlock(width, width) for _ in range(count - 1))
            self.add_module(f"layer{stage + 1}", nn.Sequential(first, *rest))
            self.taps += [(width, side)] * (count if every_block else 1)
        widths = (width for width, count in zip(shape.widths, shape.blocks, strict=True) for _ in range(count))
        self.mappings = Mappings(widths if architecture.manifold is True else ())

    def forward(self, image: Tensor, *, every_block: bool = False) -> list[Tensor]:
        """Return the feature maps listed in `taps` for float [N, 3, H, W] images in 0..1.

        With `every_block`, return the maps of the stem and of every block, whatever `taps` lists.
        """
        every_block = every_block or self.every_block
        x = self.bn1(self.conv1(centre_image(image, self.conv1.weight)))
        # ReLU and max pooling commute. PyTorch is faster when it pools first, but an ONNX runtime can fuse ReLU into
        # the convolution only when ReLU comes first.
        pools_first = not (every_block or torch.onnx.is_in_onnx_export())
        x = x if pools_first else torch.relu_(x)
        maps = [x] if every_block else []
        x = nn.functional.max_pool2d(x, 3, stride=2, padding=1)
        x = torch.relu(x) if pools_first else x
        for stage in range(len(self.shape.widths)):
            blocks = list(self.get_submodule(f"layer{stage + 1}").children())
            for number, block in enumerate(blocks, sum(self.shape.blocks[:stage])):
                x = self.mappings(block(x), number)
                if every_block or block is blocks[-1]:
                    maps.append(x)
        return maps

    def load_pretrained(self, source: str) -> None:
        """Load a whole ResNet-18's weights. A narrower stage keeps the channels with the largest batch norm scales."""
        path = download_weights(REPOSITORY) if source == "imagenet" else Path(source)
        weights = read_safetensors(path)
        with torch.device("meta"):
            expected = torchvision.models.resnet18().state_dict()
        require_weights(weights, {k: v for k, v in expected.items() if not k.startswith("fc.")}, "resnet18", path)
        self._copy_pruned({name: tensor.float() for name, tensor in weights.items()})

    def fold(self) -> None:
        """Merge each batch norm into its convolution, and fold the manifold mappings."""
        fold_layers(self)

    def speed_up_input_gradients(self, dtype: torch.dtype) -> None:
        """Use a space-to-depth stem if the input's side is even, and convert all but the manifold mappings."""
        if self.shape.input_px % 2 == 0:
            self.conv1 = _SpaceToDepthStem(self.conv1)
        convert_convolutions(self, dtype)

    def _copy_pruned(self, weights: dict[str, Tensor]) -> None:
        """Copy a whole ResNet-18's weights into this network, dropping the least important channels of each layer."""
        state = self.state_dict()
        kernel, bias = adapt_first_kernel(weights["conv1.weight"])
        weights = weights | {"conv1.weight": kernel, "bn1.running_mean": weights["bn1.running_mean"] - bias}

        def copy(conv: str, norm: str, outputs: Tensor, inputs: Tensor) -> None:
            state[f"{conv}.weight"].copy_(weights[f"{conv}.weight"][outputs][:, inputs])
            for part in ("weight", "bias", "running_mean", "running_var"):
                state[f"{norm}.{part}"].copy_(weights[f"{norm}.{part}"][outputs])

        def select_top_channels(importance: Tensor, count: int) -> Tensor:
            return importance.topk(count).indices.sort().values

        inputs = torch.arange(3)
        for stage, (width, count) in enumerate(zip(self.shape.widths, self.shape.blocks, strict=True), 1):
            blocks = [f"layer{stage}.{index}" for index in range(count)]
            entry = "bn1" if stage == 1 else f"{blocks[0]}.downsample.1"
            # Residual connections add channel i to channel i, so all blocks of a stage must keep the same channels.
            scales = [weights[f"{norm}.weight"].abs() for norm in (entry, *(f"{block}.bn2" for block in blocks))]
            kept = select_top_channels(torch.stack(scales).sum(0), width)
            copy("conv1" if stage == 1 else f"{blocks[0]}.downsample.0", entry, kept, inputs)
            inputs = kept if stage == 1 else inputs
            for block in blocks:
                outgoing_norm = weights[f"{block}.conv2.weight"][kept].square().sum((0, 2, 3)).sqrt()
                inner = select_top_channels(weights[f"{block}.bn1.weight"].abs() * outgoing_norm, width)
                copy(f"{block}.conv1", f"{block}.bn1", inner, inputs)
                copy(f"{block}.conv2", f"{block}.bn2", kept, inner)
                inputs = kept


BACKBONE = ResNet18


class _SpaceToDepthStem(nn.Conv2d):
    """ResNet's first convolution, rewritten as a 4x4 convolution over blocks of 2x2 pixels.

    The output is the same, but the gradient with respect to 12 input channels is far cheaper to compute than for 3.
    """

    def __init__(self, stem: nn.Conv2d) -> None:
        super().__init__(12, stem.out_channels, 4, device="meta")
        self.weight = nn.Parameter(pixel_unshuffle(pad(stem.weight, (1, 0, 1, 0)), 2), requires_grad=False)
        self.bias = stem.bias

    def forward(self, image: Tensor) -> Tensor:
        return super().forward(pixel_unshuffle(pad(image, (4, 2, 4, 2)), 2))


def _compute_strided_side(side: int) -> int:
    return (side + 1) // 2
