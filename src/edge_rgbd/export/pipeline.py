"""Export a run as an ONNX model file, which is written only if it passes the parity gate.

A run is a directory with a trained and calibrated network. The parity gate compares the file's outputs with the PyTorch
network's, on clean and on attacked crops.
"""

import logging
import os
from pathlib import Path

from edge_rgbd.export.examples import make_examples
from edge_rgbd.export.model import make_model
from edge_rgbd.export.page import render_export_page
from edge_rgbd.export.recipe import Recipe
from edge_rgbd.files import check_overwrite, lock_directory, to_json, write_together
from edge_rgbd.model_format import model_file
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.results.export import ExportReport
from edge_rgbd.runs.run import Run, open_run
from edge_rgbd.runs.stored_crops import StoredCrops, load_export_crops
from edge_rgbd.runtime.backends import check_backend_name
from edge_rgbd.runtime.backends.tensorrt import library
from edge_rgbd.runtime.backends.tensorrt.compile import compile_engine
from edge_rgbd.runtime.parity import examples as parity_file
from edge_rgbd.runtime.parity.replay import check_parity
from edge_rgbd.torch_support.devices import choose_device
from edge_rgbd.vision.camera import Camera

logger = logging.getLogger(__name__)

# The files that an export writes, in order. If the gate fails, only the two reports are written.
_FILES = ("report.json", "report.html", parity_file.FILE_NAME, model_file.FILE_NAME)
# What to suggest when the gate fails, by the file's precision.
_FAILURE_HINTS = {
    "int8": "Try --precision fp16 (for tensorrt) or fp32, more range_crops in a recipe, or more calibration data.",
    "fp16": "Try --precision fp32, or another --backend to find out whether the file or the backend is at fault.",
    "fp32": "Try --backend onnxruntime to find out whether the file or the backend is at fault.",
}


def export(
    run_folder: str | Path,
    out: str | Path,
    recipe: Recipe | None = None,
    *,
    data: str | Path | None = None,
    camera: Camera | None = None,
    depth_unit_mm: float | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> ExportReport:
    """Export a run to ONNX, and check the file against the PyTorch network.

    `report.json` and `report.html` are written whether or not the parity gate passes. `model.onnx` and the gate's
    examples, `parity.npz`, are written only if it passes.

    Args:
        run_folder: A directory that `train` wrote.
        out: The directory to write to.
        recipe: The target, the precision and the gate's settings. The default is fp16 for TensorRT.
        data: The dataset directory or manifest that the gate runs on. By default, no dataset is read, and the
            gate runs on held-out crops that the run stores.
        camera: The intrinsics with which to read `data`. The file still names the camera of the last calibration.
        depth_unit_mm: The size of one stored depth step in `data`, in millimetres. The default is the run's.
        device: Where PyTorch runs: `auto`, `cpu`, `cuda` or `cuda:N`.
        overwrite: Replace a model that is already in `out`. If the gate then fails, the earlier export is moved to
            `out/previous`.

    Returns:
        The report. A failed parity gate raises no exception, so check `passed`.

    Raises:
        InputError: If the run, the data or an option cannot be used, if another process has locked `out`, or if `out`
            holds a model and `overwrite` is false.
        UnavailableError: If the device or the backend is not available.
        GateError: If the graph breaks the rules of the model format, for example with an unsupported operator.
    """
    out, recipe = Path(out), recipe or Recipe()
    path = out / model_file.FILE_NAME
    check_overwrite(path, overwrite=overwrite)
    check_backend_name(recipe.backend)
    run = open_run(run_folder, device=choose_device(device))
    crops = load_export_crops(
        run,
        range_count=recipe.range_crops,
        held_out_count=recipe.parity_crops,
        needs_calibration=recipe.chosen_precision == "int8",
        data=data,
        camera=camera,
        depth_unit_mm=depth_unit_mm,
    )
    with lock_directory(out):
        check_overwrite(path, overwrite=overwrite)
        report, files = _run_gate(run, make_model(run, recipe, path, crops), recipe, crops)
        if not report.passed and path.exists():
            # Keep the earlier model, but move it so that nobody mistakes it for the result of this export.
            for name in reversed(_FILES):
                if (out / name).exists():
                    os.renames(out / name, out / "previous" / name)
            logger.warning(f"The earlier model is now in {out / 'previous'}.")
        write_together({out / name: content for name, content in zip(_FILES, files, strict=False)})
    return report


def _run_gate(run: Run, model: ModelFile, recipe: Recipe, crops: StoredCrops) -> tuple[ExportReport, list[bytes]]:
    """Run the parity gate. Return the report, and the contents of the files to write in the order of `_FILES`."""
    backend, tensorrt = recipe.backend, None
    if recipe.target == "tensorrt":
        if backend in ("auto", "tensorrt") and library.can_execute():
            backend, tensorrt = "tensorrt", "An engine was built, and the gate ran on it."
        elif library.can_compile_without_gpu():
            compile_engine(model, library.import_tensorrt(rtx=True))
            tensorrt = "TensorRT-RTX compiled the graph. No engine has been run."
        else:
            tensorrt = "TensorRT has not compiled this graph. `edge-rgbd build` compiles and checks it on the robot."

    sets = make_examples(run.network, crops.held_out, attacked=recipe.attacked_crops, steps=recipe.attack_steps)
    examples = parity_file.Examples(run.id, model.sha256, run.record.thresholds, sets)
    parity = check_parity(model, examples, backend)
    if tensorrt:
        logger.info(tensorrt)
    report = ExportReport(
        passed=parity.passed,
        model=str(model.path) if parity.passed else None,
        size_bytes=len(model.content),
        info=model.info,
        original_thresholds=run.record.thresholds,
        split=crops.split,
        tensorrt=tensorrt,
        parity=parity,
        advice=None if parity.passed else _FAILURE_HINTS[recipe.chosen_precision],
    )

    contents = [to_json(report), render_export_page(report)]
    if parity.passed:
        contents += [examples.to_bytes(), model.content]
    return report, contents
