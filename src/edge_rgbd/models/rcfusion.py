"""RCFusion (Loghmani et al. 2019), a classifier with a colour stream and a depth stream.

Each stream has a backbone, called its trunk, that returns feature maps from several depths, called taps. Each tap is
projected to a vector, and a GRU reads the two streams' vectors as one sequence. Each stream also has its own
classifier, called its head. The depth guard uses the depth head to reject predictions that depth alone does not
support.

"The paper" below is Zheng et al., whose version of RCFusion this follows (see docs/paper.md).
"""

import math
from typing import NamedTuple

import torch
from msgspec import UNSET
from msgspec.structs import replace
from torch import Tensor, nn

from edge_rgbd.model_format.contract import INPUTS
from edge_rgbd.models.architecture import Architecture, TrunkShape
from edge_rgbd.models.backbones import create_backbone
from edge_rgbd.models.classifier import Classifier, Encoding, PrecisionPlan
from edge_rgbd.models.folding import convert_convolutions, fold_layers
from edge_rgbd.models.gru import UnrolledGRU
from edge_rgbd.models.manifold import FoldedMapping, ManifoldMapping
from edge_rgbd.models.pooling import CentreWeightedMean
from edge_rgbd.models.views import ViewNetwork
from edge_rgbd.vision.inputs import uses

# The kernel size and stride of the paper's projection.
_PAPER_KERNEL = 7
# A `pooled` projection averages its feature map down to about this many cells on each side.
_POOLED_GRID = 3
# The length of the general features. Unit vectors would need very large classifier weights to give confident logits.
_GENERAL_LENGTH = 10.0


class StreamOutput(NamedTuple):
    """The output of one stream for a batch of images."""

    logits: Tensor
    """The class logits [N, C] from this stream alone."""
    embedding: Tensor
    """What the stream's own head reads, [N, E]."""
    steps: Tensor | None = None
    """The stream's part of the GRU's input sequence, [N, taps, projection width]. None for an unused stream."""
    general: Tensor | None = None
    """The backbone's general features [N, G], if the architecture uses those of this stream."""
    tiles: Tensor | None = None
    """The features [N, tiles, T] of the image's tiles, if the patch guard reads them. `RCFusion.encode` adds these."""


def _centre_and_normalise(vectors: Tensor) -> Tensor:
    """Subtract each vector's own mean, and scale it to unit length.

    Features that follow a ReLU are all positive, so without the subtraction even noise would resemble every class.
    """
    return _normalise(vectors - vectors.mean(1, keepdim=True))


def _normalise(vectors: Tensor) -> Tensor:
    return vectors / (torch.linalg.vector_norm(vectors, dim=1, keepdim=True) + 1e-6)


class Projection(nn.Module):
    """Reduces one feature map to a vector: downsampling, then a 1x1 convolution, then global max pooling.

    `pool` is the window of the average pooling that downsamples. If it is None, the paper's 7x7 convolution is used.
    """

    def __init__(self, channels: int, side: int, width: int, *, pool: int | None) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        if pool is None:
            layers += _make_convolution(channels, width, _PAPER_KERNEL)
            channels, side = width, side // _PAPER_KERNEL
        elif pool > 1:
            layers.append(nn.AvgPool2d(pool))
            side //= pool
        self.layers = nn.Sequential(*layers, *_make_convolution(channels, width, 1), nn.MaxPool2d(side))

    def forward(self, tap: Tensor) -> Tensor:
        """Return [N, width] for a feature map [N, channels, side, side]."""
        return self.layers(tap).flatten(1)


def _make_convolution(channels: int, width: int, kernel: int) -> list[nn.Module]:
    return [nn.Conv2d(channels, width, kernel, stride=kernel, bias=False), nn.BatchNorm2d(width), nn.ReLU()]


class Stream(nn.Module):
    """The layers for one input, colour or normals: a backbone, a projection for each tap, and a linear head."""

    def __init__(self, shape: TrunkShape, architecture: Architecture, class_count: int) -> None:
        super().__init__()
        self.backbone, self.trunk = architecture.backbone, create_backbone(shape, architecture)
        self.general = CentreWeightedMean(self.trunk.taps[-1][1]) if architecture.general else None
        convolved, width = architecture.projection == "convolved", architecture.projection_width
        self.projections = nn.ModuleList()
        for index, (channels, side) in enumerate(self.trunk.taps if architecture.fusion == "gru" else []):
            paper_pool = None if index else _PAPER_KERNEL
            pool = paper_pool if convolved else max(side // _POOLED_GRID, 1)
            self.projections.append(Projection(channels, side, width, pool=pool))
        last_width = self.trunk.taps[-1][0]
        self.step_width = width if self.projections else last_width
        # The paper fine-tunes each trunk before it trains the projections, so in its architecture the head reads the
        # trunk's last feature map.
        self.head_reads_trunk = convolved or not self.projections
        self.head = nn.Linear(last_width if self.head_reads_trunk else width * len(self.projections), class_count)

    def forward(self, image: Tensor) -> StreamOutput:
        """Return the projected taps and this stream's own logits, for float [N, 3, H, W] images in 0..1."""
        maps = self.trunk(image)
        general = _centre_and_normalise(self.general(maps[-1])) if self.general else None
        if not self.projections:
            mean = _pool_globally(maps[-1])
            return StreamOutput(self.head(mean), mean, mean.unsqueeze(1), general)
        vectors = [project(tap) for project, tap in zip(self.projections, maps, strict=True)]
        projected = torch.cat(vectors, dim=1).float()
        embedding = _pool_globally(maps[-1]) if self.head_reads_trunk else projected
        return StreamOutput(self.head(embedding), embedding, projected.unflatten(1, (len(maps), -1)), general)

    def compute_logits(self, image: Tensor) -> Tensor:
        """Return only this stream's logits [N, C]. The projections are skipped if the head does not read them."""
        return self.head(_pool_globally(self.trunk(image)[-1])) if self.head_reads_trunk else self(image).logits


def _pool_globally(feature_map: Tensor) -> Tensor:
    return nn.functional.avg_pool2d(feature_map, feature_map.shape[-1]).flatten(1).float()


class UnusedStream(nn.Module):
    """A placeholder for a stream whose input the network ignores. Its logits are zero for every class."""

    zeros: Tensor

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.register_buffer("zeros", torch.zeros(class_count), persistent=False)

    def forward(self, image: Tensor) -> StreamOutput:
        """Return zero logits, and no sequence for the GRU."""
        zeros = self.compute_logits(image)
        return StreamOutput(zeros, zeros)

    def compute_logits(self, image: Tensor) -> Tensor:
        """Return zeros of shape [N, C]."""
        # The batch size must come from this stream's own image. In the exported graph, the depth guard's output may not
        # depend on the colour input, even through its shape.
        return image.flatten(1)[:, :1] * self.zeros


class RCFusion(Classifier):
    """The two streams, the GRU that fuses them, the final classifier, and any network for the patch guard."""

    def __init__(self, architecture: Architecture, class_count: int) -> None:
        super().__init__()
        self.architecture = architecture
        color_settings, depth_settings = architecture, replace(architecture, general=UNSET)
        if architecture.general:
            color_settings = replace(architecture, backbone=architecture.general.backbone, manifold=UNSET)
        has_color, has_depth = uses(architecture.inputs)
        self.color = Stream(architecture.color, color_settings, class_count) if has_color else UnusedStream(class_count)
        self.depth = Stream(architecture.depth, depth_settings, class_count) if has_depth else UnusedStream(class_count)
        width = sum(stream.step_width for stream in self.streams)
        self.gru = UnrolledGRU(width, architecture.gru_hidden_size) if architecture.fusion == "gru" else None
        general_width = sum(stream.trunk.taps[-1][0] for stream in self.general_streams)
        self.input_px = architecture.color.input_px, architecture.depth.input_px
        self.feature_count = general_width + (architecture.gru_hidden_size if self.gru else width)
        if architecture.general and self.general_streams:
            self.feature_norm = _GENERAL_LENGTH * math.hypot(1, architecture.general.fused_weight)
        self.classifier = nn.Linear(self.feature_count, class_count)
        self.views = ViewNetwork(architecture, architecture.views, class_count) if architecture.views else None

    @property
    def streams(self) -> list[Stream]:
        """The streams that the network uses, with colour before depth."""
        return [stream for stream in (self.color, self.depth) if isinstance(stream, Stream)]

    @property
    def general_streams(self) -> list[Stream]:
        """The streams that give general features: the colour stream, or none."""
        return [stream for stream in self.streams if stream.general]

    def forward(self, rgb: Tensor, normals: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits [N, C] and the features [N, D] for float NCHW images in 0..1."""
        features, logits = self.fuse(self.color(rgb), self.depth(normals))
        return logits, features

    def encode(self, index: int, images: Tensor, *, with_views: bool) -> Encoding:
        """Return the fields of one stream's `StreamOutput` that are not None."""
        output = (self.color, self.depth)[index](images)
        if with_views and self.views and (tile_trunk := (self.views.color, self.views.depth)[index]):
            output = output._replace(tiles=tile_trunk(images))
        return {name: tensor for name, tensor in output._asdict().items() if tensor is not None}

    def classify(self, color: Encoding, depth: Encoding) -> dict[str, Tensor]:
        """Return the logits and the features of the fused streams, of the depth stream and of any views."""
        features, logits = self.fuse(StreamOutput(**color), StreamOutput(**depth))
        tensors = {"logits": logits, "features": features}
        tensors |= {"depth_logits": depth["logits"], "depth_features": depth["embedding"]}
        if self.views and (tiles := [encoding["tiles"] for encoding in (color, depth) if "tiles" in encoding]):
            tensors["patch_features"], tensors["patch_logits"] = self.views(tiles)
        return tensors

    def plan_precision(self) -> PrecisionPlan:
        """Let the backbones, the projections and the tile trunks run in fp16 or int8, but not the GRU or the heads."""
        modules = dict(self.named_modules())
        names = [f"{stream}.{part}" for stream in ("color", "depth") for part in ("trunk", "projections")]
        stems = {
            input_name: f"{name}.trunk.{stream.trunk.byte_stem}"
            for input_name, name in zip(INPUTS, ("color", "depth"), strict=True)
            if isinstance(stream := modules[name], Stream) and stream.trunk.byte_stem
        }
        return PrecisionPlan(
            reduced=tuple(name for name in (*names, "views.color", "views.depth") if name in modules),
            # A manifold mapping's distance is a sum of three terms that nearly cancel.
            fp32=tuple(name for name, x in modules.items() if isinstance(x, (ManifoldMapping, FoldedMapping))),
            byte_stems=stems,
        )

    def fold(self) -> None:
        """Merge layers in place, such as batch norm into convolutions, to save operations. This needs eval mode."""
        for stream in self.streams:
            stream.trunk.fold()
            fold_layers(stream.projections)
        if self.views:
            self.views.fold()

    def speed_up_input_gradients(self, dtype: torch.dtype) -> None:
        """Rewrite the backbones' slow layers, and convert the backbones, projections and tile trunks to `dtype`."""
        for stream in self.streams:
            stream.trunk.speed_up_input_gradients(dtype)
            convert_convolutions(stream.projections, dtype)
        for tile_trunk in filter(None, (self.views.color, self.views.depth) if self.views else ()):
            tile_trunk.to(dtype)

    def fuse(self, color: StreamOutput, depth: StreamOutput) -> tuple[Tensor, Tensor]:
        """Fuse the two streams' outputs, and return the features [N, D] and the logits [N, C].

        D is the GRU's hidden size or, without a GRU, the total width of the backbones' last feature maps. Any
        general features come before those.
        """
        sequences = [stream.steps for stream in (color, depth) if stream.steps is not None]
        # Two different backbones may have different numbers of taps. Their last ones are then paired.
        length = min(x.shape[1] for x in sequences)
        steps = torch.cat([x if x.shape[1] == length else x[:, -length:] for x in sequences], dim=2)
        features = self.gru(steps) if self.gru else steps.flatten(1)
        if self.architecture.general and color.general is not None:
            fused = self.architecture.general.fused_weight * _normalise(features.float())
            features = _GENERAL_LENGTH * torch.cat([color.general, fused], dim=1)
        return features, self.classifier(features)
