"""The `demo` command: train, export and check a model on synthetic data, with nothing to download."""

import logging
from pathlib import Path

from edge_rgbd.data.dataset import MANIFEST
from edge_rgbd.data.synthetic import write_dataset
from edge_rgbd.errors import InputError
from edge_rgbd.export.pipeline import export
from edge_rgbd.export.recipe import Recipe
from edge_rgbd.files import LOCK_FILE, lock_directory
from edge_rgbd.results.export import ExportReport
from edge_rgbd.results.training import Summary
from edge_rgbd.training.train import train
from edge_rgbd.vision.camera import CAMERA_FILE
from edge_rgbd.vision.frame import SYNTHETIC_MARK

logger = logging.getLogger(__name__)

_SCENES = 260
_EPOCHS = 8


def demo(out: str | Path, *, overwrite: bool = False) -> tuple[Summary, ExportReport]:
    """Render a dataset into `out/data`, train a network into `out/run`, and export it to `out`.

    Returns:
        The training summary and the export report.

    Raises:
        InputError: `out` holds other files, or it holds a finished demo and `overwrite` is false.
    """
    out = Path(out)
    data = out / "data"
    # A dataset that was recorded from synthetic frames is marked too, but it has a camera file.
    is_demo_directory = (data / SYNTHETIC_MARK).exists() and not (data / CAMERA_FILE).exists()
    if out.exists() and any(path.name != LOCK_FILE for path in out.iterdir()) and not is_demo_directory:
        raise InputError(f"{out} holds files that are not the demo's; choose another --out")
    with lock_directory(out):
        if (out / "model.onnx").exists() and not overwrite:
            raise InputError(f"{out} already holds the demo; choose another --out, or pass --overwrite")
        logger.warning(
            "This demo's data is synthetic: rendered shapes with Kinect-like noise. The results show that the "
            "tool works, not how accurate it is on real objects."
        )
        if not (data / MANIFEST).exists():
            write_dataset(data, scenes=_SCENES)
        summary = train(data, out / "run", preset="resnet", epochs=_EPOCHS, weights="none", overwrite=True)
    # `export` takes the lock of `out` itself.
    return summary, export(out / "run", out, Recipe(), overwrite=True)
