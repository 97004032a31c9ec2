"""Run the examples of `parity.npz` through a backend, and compare the outputs with the PyTorch network's.

`export` does this on the workstation, and `edge-rgbd parity` repeats it on the robot.
"""

import logging
import os
from contextlib import closing
from pathlib import Path

from edge_rgbd.errors import InputError
from edge_rgbd.files import to_json, write_atomically
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.runtime.backends import open_backend
from edge_rgbd.runtime.backends.tensorrt import engines, library
from edge_rgbd.runtime.parity.compare import ParityReport, compare
from edge_rgbd.runtime.parity.examples import FILE_NAME, Examples

logger = logging.getLogger(__name__)


def replay(path: str | Path, *, backend: str = "auto", examples: str | Path | None = None) -> ParityReport:
    """Check the model at `path` against a file of examples, which by default is the `parity.npz` beside it."""
    model = ModelFile.read(path)
    examples = Path(examples or model.path.with_name(FILE_NAME))
    if not examples.is_file():
        raise InputError(f"{examples}: not found; copy it from the directory that `edge-rgbd export` wrote")
    return check_parity(model, Examples.read(examples, model), backend)


def check_parity(model: ModelFile, examples: Examples, backend: str) -> ParityReport:
    """Open the named backend, and compare its outputs on the examples with the saved ones."""
    # A failing TensorRT engine must be reported here, so `auto` must not fall back to a backend that passes.
    if backend == "tensorrt" or (backend == "auto" and model.info.target == "tensorrt" and library.can_execute()):
        return engines.check_parity(model, examples)
    with closing(open_backend(model, backend)) as opened:
        return compare(model, opened, examples)


def save_report(report: ParityReport, model: str | Path, out: Path | None = None) -> None:
    """Write the report to `out`, or beside the model unless that directory is read-only."""
    directory = Path(model) if Path(model).is_dir() else Path(model).parent
    if out is None and not os.access(directory, os.W_OK):
        logger.warning(f"{directory} is read-only, so the evidence was not saved; give --out FILE.")
        return
    out = out or directory / f"parity-{report.backend}.json"
    write_atomically(out, to_json(report))
    logger.info(f"Evidence: {out}")
