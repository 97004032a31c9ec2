"""The result of `cka`."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class HeatMap:
    """The CKA between every two layers of one stream.

    Attributes:
        stream: `color` or `normals`.
        kernel: `linear` or `rbf`.
        similarity: [layer, layer], from 0 to 1. The first layer is the stem.
        mean: The mean similarity over all pairs of different layers.
    """

    stream: str
    kernel: str
    similarity: list[list[float]]
    mean: float


@dataclass(frozen=True)
class Similarities:
    """The result of `cka`, as saved in `cka.json`.

    Attributes:
        run_id: Identifies the trained network.
        crops: The number of crops that the layers were compared on.
        synthetic: Whether those crops were rendered.
        maps: One heat map for each stream and kernel.
    """

    run_id: str
    crops: int
    synthetic: bool
    maps: list[HeatMap]
    kind: Literal["cka"] = "cka"
