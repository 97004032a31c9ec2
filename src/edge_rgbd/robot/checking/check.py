"""Decide whether a model meets its requirements, and write a page that an engineer can sign."""

from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path

from edge_rgbd.console import format_list
from edge_rgbd.files import check_overwrite, lock_directory, to_json, write_together
from edge_rgbd.model_format.model_file import ModelFile
from edge_rgbd.reports.overview import OTHER_CONDITIONS, SOFTWARE_ATTACKS, select_sentences
from edge_rgbd.results.evaluation import Evaluation
from edge_rgbd.robot.checking.page import SOME_SYNTHETIC, render_check_page
from edge_rgbd.robot.checking.report import CheckReport
from edge_rgbd.robot.checking.requirements import CLEAN, Requirements
from edge_rgbd.robot.checking.result_files import ResultFiles, read_result_files
from edge_rgbd.robot.checking.rows import judge_requirements
from edge_rgbd.robot.scoring.report import Score

PAGE_FILE, RESULT_FILE = "check.html", "check.json"


def check(
    model: str | Path,
    requirements: str | Path,
    results: Sequence[str | Path],
    out: str | Path,
    *,
    overwrite: bool = False,
) -> CheckReport:
    """Test requirements against the results of other commands, and write `check.html` and `check.json`.

    Args:
        model: The model file, or the folder that holds it.
        requirements: The TOML file of requirements.
        results: The files or folders that `score`, `evaluate`, `parity` and `bench` wrote for this model file.
        out: The folder for the report.
        overwrite: Whether to replace an earlier report in `out`.

    Returns:
        The report. A missed requirement raises nothing, so check `passed`.

    Raises:
        InputError: If a file is invalid, or a result belongs to another model file.
    """
    check_overwrite(Path(out, RESULT_FILE), overwrite=overwrite)
    model_file, required = ModelFile.read(model), Requirements.from_file(requirements)
    result_files = read_result_files(results, model_file)
    rows = judge_requirements(required, result_files)
    report = CheckReport(
        passed=all(row.verdict == "pass" for row in rows),
        rows=rows,
        not_tested=_describe_coverage_gaps(model_file, required, result_files),
        sources=_describe_sources(result_files),
        model=str(model_file.path),
        model_sha256=model_file.sha256,
        checked_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
    )
    page = render_check_page(report, model_file.info, result_files)
    with lock_directory(Path(out)):
        check_overwrite(Path(out, RESULT_FILE), overwrite=overwrite)
        write_together({Path(out, PAGE_FILE): page, Path(out, RESULT_FILE): to_json(report)})
    return report


def _describe_coverage_gaps(model: ModelFile, required: Requirements, results: ResultFiles) -> list[str]:
    limits = {
        "recall": required.min_recall,
        "precision": required.min_precision,
        "rejections of clean crops": required.max_clean_rejected,
        "unknown objects": required.max_unknown_accepted,
        "wrong labels on clean crops": required.threats.get(CLEAN),
        "parity": required.parity or None,
        "latency": required.max_p99_ms,
    }
    unrequired = [name for name, limit in limits.items() if limit is None]
    attacks = [name for name in required.threats if name != CLEAN]
    measurements: list[Score | Evaluation] = [*results.score.values(), *results.evaluate.values()]
    splits = {result.split for result in measurements}
    has_fitting_data = not splits.isdisjoint({"train", "calibration"})
    scored = {name for score in results.score.values() for name, counts in score.classes.items() if counts.objects}
    unscored = [name for name in model.info.classes if name not in scored] if results.score else []
    lacks_engine = model.info.target == "tensorrt" and all(x.backend != "tensorrt" for x in results.parity.values())
    sentences = {
        f"No requirement covers {format_list(unrequired)}.": unrequired,
        f"No requirement covers attacks{' other than ' + format_list(attacks) if attacks else ''}.": True,
        f"The scored frames show no object of {format_list(unscored)}.": unscored,
        SOME_SYNTHETIC: model.info.synthetic or any(result.synthetic for result in measurements),
        "Some results are from training or calibration data, and so are too optimistic.": has_fitting_data,
        "If the model was trained on the scored frames, recall and precision are too optimistic.": "all" in splits,
        "The file is for TensorRT, but no parity result is from a TensorRT engine.": lacks_engine,
        "Latency is that of one crop. It leaves out finding the objects, and the camera.": results.bench,
        SOFTWARE_ATTACKS: attacks,
        OTHER_CONDITIONS: True,
    }
    return select_sentences(sentences)


def _describe_sources(results: ResultFiles) -> dict[str, str]:
    sources = {
        path: f"score on {sum(x.frames.values())} frames of {x.data} ({x.split}), on {x.backend}"
        for path, x in results.score.items()
    }
    for path, x in results.evaluate.items():
        sources[path] = f"evaluate on {x.split} crops, with {x.steps} steps in each attack, on {x.backend}"
    for path, parity in results.parity.items():
        sources[path] = f"parity on {parity.backend} at {parity.checked_at}, on {parity.details.get('platform')}"
    for path, bench in results.bench.items():
        sources[path] = f"bench on {format_list(bench.machine.values())}"
    return {str(path): text for path, text in sources.items()}
