"""Attack a trained network and its exported model file, and report how often a wrong label is accepted."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import msgspec

from edge_rgbd.attacks.defences import SHIPPED, ModelUnderTest
from edge_rgbd.attacks.surrogate import make_gradient_copy
from edge_rgbd.data.outliers import add_outlier_scores
from edge_rgbd.data.prepared import Crops, RawCrops, select_evenly_spaced_rows
from edge_rgbd.errors import InputError
from edge_rgbd.evaluation.attack_runner import AttackRunner
from edge_rgbd.evaluation.baselines import fit_baselines
from edge_rgbd.evaluation.curves import (
    ALL_INPUTS,
    NO_BUDGET,
    SANITY_CHECK_THREATS,
    UNKNOWN_OBJECT_THREATS,
    Curve,
    choose_curves,
)
from edge_rgbd.evaluation.findings import AttackResults, build_evaluation, compute_worst_case
from edge_rgbd.evaluation.gallery import select_examples
from edge_rgbd.evaluation.page import render_evaluation_page
from edge_rgbd.evaluation.plots import encode_printable_patch
from edge_rgbd.evaluation.setup import EvaluationSetup
from edge_rgbd.files import lock_directory, read_bytes, remove_partial_files, to_json, write_together
from edge_rgbd.model_format.contract import Arrays, Infer, ModelInfo
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.rejection.fitting import Scores
from edge_rgbd.rejection.threats import Threat
from edge_rgbd.results.evaluation import Evaluation
from edge_rgbd.runs.run import RunRecord, open_run
from edge_rgbd.runs.taught import apply_taught_heads
from edge_rgbd.runtime.recognizer import Recognizer
from edge_rgbd.torch_support.devices import choose_device
from edge_rgbd.torch_support.processes import ProcessGroup
from edge_rgbd.vision.camera import Camera

logger = logging.getLogger(__name__)

PAGE_FILE, RESULT_FILE, PATCH_FILE = "evaluation.html", "evaluation.json", "patch.png"

_CACHE_DIRECTORY = "work"


def evaluate(
    run_folder: str | Path,
    out: str | Path,
    *,
    model: str | Path | None = None,
    backend: str = "auto",
    threats: Sequence[str] = (),
    crops: int = 48,
    steps: int = 20,
    seed: int = 0,
    unknown: str | Path | None = None,
    data: str | Path | None = None,
    camera: Camera | None = None,
    depth_unit_mm: float | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> Evaluation:
    """Measure how often attacks get a wrong label accepted, and write a report.

    The report is `evaluation.html`, `evaluation.json` and, if a universal patch could be fitted, a printable
    `patch.png`. Finished attacks are cached in `out/work`, so the same call resumes an interrupted evaluation.

    Args:
        run_folder: The folder that `train` wrote. Its network gives the attacks their gradients.
        out: The folder for the report.
        model: The ONNX file that was exported from this run, or its folder. Without it, only the PyTorch network is
            evaluated. If it is a taught model, the network takes its classes, heads and thresholds.
        backend: What executes the model file: `auto`, `tensorrt`, `cuda`, `openvino` or `onnxruntime`.
        threats: The names of the security curves to measure, such as `color` or `patch`. Empty means all of them.
        crops: The number of held-out crops to attack under each threat. Clean figures and the unbounded colour attack
            use up to 2,000 crops, whatever this is.
        steps: Optimisation steps per attack.
        seed: Seeds the attacks' random choices.
        unknown: A dataset with objects of none of the run's classes. The default is the unknown test objects in `data`.
        data: The dataset's path. The default is the data that the run was last calibrated on.
        camera: The camera's intrinsics, in place of the dataset's own.
        depth_unit_mm: The size of one step in the depth images, in millimetres, in place of the dataset's own.
        device: Where PyTorch runs: `auto`, `cpu`, `cuda` or `cuda:N`.
        overwrite: Whether to replace a report in `out` that was written for another model, dataset or release.

    Returns:
        The contents of `evaluation.json`. Poor results raise nothing; call `check_release` on this to enforce a limit.

    Raises:
        InputError: If an argument or a file is invalid, if `model` was not exported from the run as it is now, or if
            `out` holds another report and `overwrite` is false.
        UnavailableError: If the device or the backend is missing or fails.
        GateError: If `backend` is `tensorrt` and its engine fails the parity check.
    """
    if crops < 1 or steps < 1:
        raise InputError("crops and steps must be positive")
    out, curves = Path(out), choose_curves(threats)
    torch_device = choose_device(device)
    run, processes = open_run(run_folder, device=torch_device), ProcessGroup.join(torch_device)
    model_file = ModelFile.read(model) if model else None
    run = apply_taught_heads(run, model_file) if model_file else run
    dataset = run.read_dataset(data, camera=camera, depth_unit_mm=depth_unit_mm)
    run = run.resolve_margin(dataset)
    if dataset.layout == "ocid":
        logger.warning("Skipped the patches that change depth: this dataset has no raw depth.")
        curves = {name: curve for name, curve in curves.items() if not curve.threats[0].changes_raw_crop}

    with ExitStack() as stack:
        recognizer = stack.enter_context(Recognizer(model_file, backend)) if model_file else None
        setup = EvaluationSetup(run, recognizer, dataset, crops, unknown)
        processes.check_agreement(setup.key)
        processes.run_on_rank_zero(lambda: _lock_output_directory(out, setup.key, stack, overwrite=overwrite))
        models, calibration = _prepare_models(setup)
        runner = AttackRunner(run.network, models, steps, seed, out / _CACHE_DIRECTORY, setup.key, processes)
        attacks = _run_attacks(setup, runner, curves)
        result = build_evaluation(setup, models, calibration, attacks, steps=steps, seed=seed)
        files = {out / name: content for name, content in _encode_report(setup, attacks, result).items()}
        processes.run_on_rank_zero(lambda: write_together(files))
    return result


def _prepare_models(setup: EvaluationSetup) -> tuple[list[ModelUnderTest], Scores]:
    """Return the PyTorch network and any model file, and the last one's check values on the calibration crops."""
    run, record = setup.run, setup.run.record
    candidates: list[tuple[Infer, RunRecord | ModelInfo]] = [(make_gradient_copy(run.network, exact=True).run, record)]
    if setup.recognizer:
        candidates.append((setup.recognizer.run, setup.recognizer.info))
    crops = setup.load_baseline_crops()
    sees_depth = record.plan.architecture.inputs != "color"
    fitted = [fit_baselines(infer, settings, crops, sees_depth=sees_depth) for infer, settings in candidates]
    scores = add_outlier_scores(fitted[-1][1], candidates[-1][0], record.plan.preprocessing, record.policy)
    return [tested for tested, _ in fitted], scores


def _run_attacks(setup: EvaluationSetup, runner: AttackRunner, curves: dict[str, Curve]) -> AttackResults:
    """Run the curves and their sanity checks, the universal patch, unknown objects, and colour on all crops."""
    curve_threats = [threat for curve in curves.values() for threat in curve.threats]
    planned = [NO_BUDGET, *curve_threats, *SANITY_CHECK_THREATS, ALL_INPUTS]
    on_known, patch = _attack_crops(runner, planned, setup.attacked_crops, setup.raw_attacked_crops, ""), None
    if setup.run.record.plan.architecture.inputs != "normals":
        logger.info("Fitting a universal patch.")
        patch = runner.attack_with_universal_patch(setup.load_patch_training_crops(), setup.clean)
    unknown = setup.unknown_crops
    on_unknown = _attack_crops(runner, UNKNOWN_OBJECT_THREATS, unknown, None, "Unknown objects, ") if unknown else {}

    fooled = runner.attack_unbounded_color(setup.clean)
    on_color = [threat for threat in on_known if threat.leaves_depth and not threat.in_float]
    fooled[select_evenly_spaced_rows(len(setup.clean), setup.attacked)] |= compute_worst_case(on_known, on_color)[
        SHIPPED
    ]
    return AttackResults(curves=curves, on_known=on_known, on_unknown=on_unknown, patch=patch, fooled_by_color=fooled)


def _encode_report(setup: EvaluationSetup, attacks: AttackResults, result: Evaluation) -> dict[str, bytes]:
    """Return the printable patch, the page and its JSON, by file name."""
    gallery = select_examples(setup.attacked_crops, attacks.on_known, attacks.patch, setup.run.record.classes)
    patch_rgb = attacks.patch["patch"] if attacks.patch else None
    files = {} if patch_rgb is None else {PATCH_FILE: encode_printable_patch(patch_rgb)}
    return files | {PAGE_FILE: render_evaluation_page(result, gallery, patch_rgb), RESULT_FILE: to_json(result)}


def _lock_output_directory(out: Path, key: str, stack: ExitStack, *, overwrite: bool) -> None:
    """Lock `out` until `stack` closes, and refuse to replace a report with another key unless `overwrite`."""
    stack.enter_context(lock_directory(out))
    if (out / _CACHE_DIRECTORY).exists():
        remove_partial_files(out / _CACHE_DIRECTORY)
    path = out / RESULT_FILE
    if path.exists() and not overwrite and msgspec.json.encode(key) not in read_bytes(path, "a list or record"):
        raise InputError(
            f"{path} was written for another model, dataset or release; choose another --out, or pass --overwrite"
        )


def _attack_crops(
    runner: AttackRunner, threats: Sequence[Threat], crops: Crops, raw: RawCrops | None, log_prefix: str
) -> dict[Threat, Arrays]:
    """Attack the crops once under each distinct threat, and log each result after `log_prefix`."""
    results, unique = {}, dict.fromkeys(threats)
    for index, (threat, result) in enumerate(zip(unique, runner.attack(unique, crops, raw), strict=True), 1):
        results[threat] = result
        successes = result["won"][-1, SHIPPED].sum()
        logger.info(f"{log_prefix}{index} of {len(unique)}, {threat}: {successes} of {len(crops)} wrong and accepted")
    return results
