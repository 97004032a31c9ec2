"""Any model of the `timm` library that can return intermediate feature maps, as a backbone."""

from pathlib import Path
from typing import Any

import timm
import torch
from timm.utils import reparameterize_model
from torch import Tensor, nn

from edge_rgbd.errors import InputError, one_line
from edge_rgbd.models.architecture import Architecture, TrunkShape
from edge_rgbd.models.backbones.base import Backbone, download_weights, read_safetensors


class TimmBackbone(Backbone):
    """Returns the feature maps that `timm` selects by default, which are usually the outputs of the model's stages."""

    # A subclass for one particular model sets this. The default is the architecture's `backbone`.
    timm_name: str = ""
    mean: Tensor
    std: Tensor

    def __init__(self, shape: TrunkShape, architecture: Architecture) -> None:
        super().__init__(shape, architecture)
        self._name = self.timm_name or architecture.backbone
        if not timm.is_model(self._name):
            raise InputError(f"unknown backbone {self._name!r}; expected resnet18, alexnet, dinov2 or a timm model")
        if architecture.manifold is True:
            raise InputError("--manifold needs the backbone resnet18 or alexnet")
        self.model = self._create()
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(self.model.pretrained_cfg[name]).view(1, 3, 1, 1))
        with torch.no_grad():
            maps = self.eval()(torch.zeros(1, 3, shape.input_px, shape.input_px))
        self.taps = [(x.shape[1], x.shape[2]) for x in maps]
        self.train()

    def forward(self, image: Tensor, *, every_block: bool = False) -> list[Tensor]:
        """Return the feature maps, channels first, for float [N, 3, H, W] images in 0..1. `every_block` is ignored."""
        maps = self.model((image.to(self.mean.dtype) - self.mean) / self.std)
        is_channels_last = getattr(self.model, "output_fmt", "NCHW") == "NHWC"
        return [x.permute(0, 3, 1, 2) if is_channels_last else x for x in maps]

    def load_pretrained(self, source: str) -> None:
        """Load the weights that `timm` publishes for this name, or a safetensors file of the same model."""
        repository = self.model.pretrained_cfg.get("hf_hub_id")
        if source == "imagenet" and not repository:
            raise InputError(f"timm publishes no weights for {self._name}; pass --weights FILE or --weights none")
        path = download_weights(repository) if source == "imagenet" else Path(source)
        weights = read_safetensors(path)
        # The weights go through timm, which adapts them, for instance a transformer's position embedding to our input
        # size. timm silently leaves any weight that the file lacks at its random value, so load twice and compare.
        first, second = (
            self._create(pretrained=True, pretrained_cfg_overlay={"state_dict": dict(weights)}).state_dict()
            for _ in range(2)
        )
        if missing := [name for name in first if not torch.equal(first[name], second[name])]:
            raise InputError(f"{path}: not {self._name} weights: no {missing[0]}")
        self.model.load_state_dict(first)

    def fold(self) -> None:
        """Merge the parallel branches of reparameterisable models. The ONNX exporter folds plain batch norm itself."""
        self.model = reparameterize_model(self.model, inplace=True)

    def speed_up_input_gradients(self, dtype: torch.dtype) -> None:
        """Convert the model and, on a CPU, rewrite its linear layers, fused attention and patch embedding."""
        self.to(dtype)
        if not self.mean.is_cpu:
            return
        # PyTorch does not vectorise an operation that broadcasts over the three channels of a channels-last image.
        self.mean, self.std = (x.repeat(1, 1, *[self.shape.input_px] * 2) for x in (self.mean, self.std))
        for name, module in list(self.model.named_modules()):
            if type(module) is nn.Linear:
                self.model.set_submodule(name, _ConvolvedLinear(module))
            elif type(module) is nn.Conv2d and _embeds_patches(module):
                self.model.set_submodule(name, _make_pointwise_embedding(module))
            elif hasattr(module, "fused_attn"):
                module.fused_attn = False

    def _create(self, **options: Any) -> Any:
        try:
            config = timm.get_pretrained_cfg(self._name)
            size: dict[str, Any] = {"img_size": self.shape.input_px} if config and config.fixed_input_size else {}
            return self._create_timm_model(**size, **options)
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"the backbone {self._name} cannot be made: {one_line(error)[:300]}") from error

    def _create_timm_model(self, **options: Any) -> Any:
        return timm.create_model(self._name, features_only=True, **options)


class _ConvolvedLinear(nn.Linear):
    """A linear layer computed as a 1x1 convolution. That runs on oneDNN, which in fp32 is faster than `nn.Linear`."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, tokens: Tensor) -> Tensor:
        image = tokens.reshape(1, -1, 1, self.in_features).permute(0, 3, 1, 2)
        # Dilation does not change a 1x1 kernel, but without it a single-threaded PyTorch bypasses oneDNN.
        image = nn.functional.conv2d(image, self.weight[:, :, None, None], self.bias, dilation=2)
        return image.permute(0, 2, 3, 1).reshape(*tokens.shape[:-1], -1)


def _embeds_patches(layer: nn.Conv2d) -> bool:
    """Tell whether a convolution reads each square of the colour image once."""
    return layer.in_channels == 3 and layer.padding == (0, 0) and len({*layer.kernel_size, *layer.stride}) == 1


def _make_pointwise_embedding(layer: nn.Conv2d) -> nn.Module:
    """Rewrite a patch embedding as a 1x1 convolution, whose gradient is several times cheaper."""
    pointwise = nn.Conv2d(layer.weight[0].numel(), layer.out_channels, 1, device="meta")
    pointwise.weight = nn.Parameter(layer.weight.flatten(1)[:, :, None, None], requires_grad=False)
    pointwise.bias = layer.bias
    return nn.Sequential(nn.PixelUnshuffle(layer.stride[0]), pointwise)
