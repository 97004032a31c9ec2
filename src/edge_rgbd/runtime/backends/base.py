"""The interface that every backend implements. A backend is the library that executes a model file."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from edge_rgbd.model_format.contract import Arrays, ModelInfo

# The most crops that a backend runs at once. This bounds its memory, and is enough for a table full of objects.
MAX_BATCH = 32


class Backend(Protocol):
    """A loaded model. Any thread may call it, and no later call overwrites the arrays that it returns.

    Attributes:
        name: The backend's name, as given to `--backend`.
        details: The versions, the device and the hashes that identify what ran, for reports.
    """

    name: str
    details: dict[str, str]

    def run(self, rgb: np.ndarray, normals: np.ndarray) -> Arrays:
        """Return the graph's outputs by name, for contiguous uint8 batches [N, H, W, 3] of at least one crop."""

    def close(self) -> None:
        """Free the backend's resources. After this, `run` raises `UnavailableError`."""


def run_in_batches(
    run: Callable[[np.ndarray, np.ndarray], Arrays],
    rgb: np.ndarray,
    normals: np.ndarray,
    size: int = MAX_BATCH,
) -> Arrays:
    """Call `run` on at most `size` crops at a time, and concatenate its outputs."""
    if len(rgb) <= size:
        return run(rgb, normals)
    parts = [run(rgb[start : start + size], normals[start : start + size]) for start in range(0, len(rgb), size)]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def saturates_on_cpu(info: ModelInfo) -> bool:
    """Tell whether a CPU must compute this file's int8 layers in fp32 to get the right results.

    An int8 file for TensorRT has full 8-bit weights, whose sums overflow on x86 processors without VNNI.
    """
    return info.target == "tensorrt" and info.precision == "int8"
