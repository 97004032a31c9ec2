"""The interface between a classifier and its users: the checks, calibration, the attacks and export."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

# What `Classifier.encode` makes of one input. Each tensor has one row for each crop, so an attack can cache and slice
# the encoding of an input that it does not change.
Encoding = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class PrecisionPlan:
    """Which of a classifier's modules an export may run in fp16 or int8. Names are as in `named_modules`.

    Attributes:
        reduced: The modules that may. The empty name is the whole classifier.
        fp32: The modules within those that must stay in fp32.
        byte_stems: By graph input, a first convolution that reads `centre_image(image)`. In an int8 graph, it
            reads the uint8 pixels without loss.
    """

    reduced: tuple[str, ...] = ("",)
    fp32: tuple[str, ...] = ()
    byte_stems: dict[str, str] = field(default_factory=dict)


class Classifier(nn.Module):
    """Maps colour and normals to logits and features.

    A subclass must implement `forward`. The other methods are optional, and give the guards their evidence or make the
    attacks and the exported graph faster.

    Attributes:
        input_px: The sides of the colour and of the normals image, in pixels.
        feature_count: The length of a feature vector.
        feature_norm: The Euclidean norm of every feature vector, or None if it varies.
    """

    input_px: tuple[int, int]
    feature_count: int
    feature_norm: float | None = None

    def forward(self, rgb: Tensor, normals: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits [N, C] and the features [N, D] for float NCHW images in 0..1."""
        raise NotImplementedError

    def encode(self, index: int, images: Tensor, *, with_views: bool) -> Encoding:
        """Run the layers that read only one input. `index` is 0 for colour and 1 for normals.

        Without `with_views`, the layers that only the patch guard needs may be skipped.
        """
        return {"images": images}

    def classify(self, color: Encoding, depth: Encoding) -> dict[str, Tensor]:
        """Return `logits` and `features` for the two inputs' encodings.

        A classifier that supports the depth guard adds `depth_logits` [N, C] and `depth_features` [N, E], which no
        colour may reach. One that supports the patch guard adds `patch_logits` [N, V, C] and `patch_features`
        [N, V, F], if both inputs were encoded `with_views`.
        """
        logits, features = self(color["images"], depth["images"])
        return {"logits": logits, "features": features}

    def fold(self) -> None:
        """Merge layers in place, such as batch norm into convolutions. This needs eval mode, and changes no output."""

    def speed_up_input_gradients(self, dtype: torch.dtype) -> None:
        """Make a folded classifier's input gradients cheaper, in place. It may compute in `dtype` instead of fp32."""

    def plan_precision(self) -> PrecisionPlan:
        """Return which modules may run in fp16 or int8."""
        return PrecisionPlan()
