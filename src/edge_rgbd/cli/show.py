"""Print each command's result as text and tables."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Column, Table

from edge_rgbd.console import format_list, torchrun_rank, write_result
from edge_rgbd.errors import GateError
from edge_rgbd.files import to_json
from edge_rgbd.rejection.outcomes import TITLES
from edge_rgbd.rejection.patch_guard import PATCH_GUARD
from edge_rgbd.reports.overview import SYNTHETIC, select_sentences
from edge_rgbd.results.evaluation import DEFENCE_TITLES, Evaluation

if TYPE_CHECKING:
    from edge_rgbd.data.synthetic_recording import Simulated
    from edge_rgbd.doctor import DoctorReport
    from edge_rgbd.results.export import ExportReport
    from edge_rgbd.results.training import Summary
    from edge_rgbd.robot.checking.report import CheckReport
    from edge_rgbd.robot.collecting.collector import Collected
    from edge_rgbd.robot.record import Recorded
    from edge_rgbd.robot.scoring.report import Score
    from edge_rgbd.robot.teaching.report import TeachReport
    from edge_rgbd.runtime.bench.measure import BenchReport
    from edge_rgbd.runtime.parity.compare import ParityReport

# The summary names a class if depth alone identifies less than this fraction of its crops.
_MIN_IDENTIFIED_SHARE = 0.75
_PRINTED_CURVE_POINTS = 8


class Output:
    """Prints a command's text and tables. Under `torchrun`, only the process of rank 0 prints.

    With `json`, the constructor writes `result` to standard output as JSON, and text and tables go to standard error.
    """

    def __init__(self, json: bool, result: object = None) -> None:
        self._console = Console(stderr=json, markup=False, highlight=False, emoji=False, quiet=bool(torchrun_rank()))
        if json and result is not None and not torchrun_rank():
            write_result(to_json(result))

    def print(self, *lines: str) -> None:
        """Print each text on its own line, without inserting line breaks into it."""
        for line in lines:
            self._console.print(line, soft_wrap=True)

    def print_table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """Print a table, with each float as a percentage and None as a dash. Long cells wrap."""
        columns = (Column(title, overflow="fold") for title in header)
        table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for row in rows:
            table.add_row(*("-" if x is None else f"{x:.1%}" if isinstance(x, float) else str(x) for x in row))
        self._console.print(table)


def print_summary(result: Summary, output: Output) -> None:
    """Print the per-class results of `train` or `calibrate`, and say what could not be measured."""
    has_patch_guard = result.thresholds.get(PATCH_GUARD.name) is not None
    figures = ("correct", "rejected", "color_safe", *["patch_safe"] * has_patch_guard, "wrong_accepted")
    rows = [[x.name, x.crops, *(x.shares and x.shares[figure] for figure in figures)] for x in result.classes]
    rows.append(["(all)", result.crops, *(result.shares[figure] for figure in figures)])
    output.print_table(["Class", f"{result.split.capitalize()} crops", *(TITLES[f] for f in figures)], rows)
    uncalibrated = format_list(result.without_calibration)
    untested = format_list(row.name for row in result.classes if not row.crops)
    sentences = {
        "A crop is colour-safe if no change to its colour image can get a wrong label accepted.": True,
        "It is patch-safe if no small sticker can, whatever the sticker's colour, depth and position.": has_patch_guard,
        f"The thresholds reject {result.calibration_rejected} of the {result.calibration_crops} calibration crops. "
        f"Their budget is {100 * result.false_reject:g}%, meaning that they may reject that share of the crops that "
        "have depth.": True,
        "The dataset is small, so the thresholds are loosened to accept these classes in other rooms too. For strict "
        "ones, run `calibrate` with --false-reject, or with --data from the robot's own site.": result.loosened,
        f"{result.unknown_accepted} of {result.unknown_crops} crops of unknown objects were wrongly "
        "accepted.": result.unknown_crops,
        SYNTHETIC: result.synthetic,
        f"No calibration crops of {uncalibrated} were found, so the thresholds come from the other classes "
        "only.": uncalibrated,
        f"No {result.split} crops of {untested} were found, so those classes were not measured.": untested,
    }
    output.print(*select_sentences(sentences), *_describe_depth_confusion(result))
    if result.detector == "centroid":
        output.print(
            "This run rejects by centroid distance alone, which an attacker who knows the network can defeat. No "
            "prediction is certified as safe from colour attacks."
        )
    output.print(f"Run: {result.run}")


def _describe_depth_confusion(result: Summary) -> list[str]:
    """Return sentences that say which classes depth alone can and cannot tell apart."""
    confused = [row for row in result.classes if row.depth_confuses_with]
    lines = [f"Depth cannot tell {row.name} from {format_list(row.depth_confuses_with, 8)}." for row in confused]
    if confused and result.inputs == "both":
        lines.append("Between those classes colour decides, so an attack on the colour image can change the label.")
    identified = {x.name: x.told_by_depth for x in result.classes if x.told_by_depth is not None and x not in confused}
    if poorly_identified := [name for name, share in identified.items() if share < _MIN_IDENTIFIED_SHARE]:
        lines.append(
            f"Depth alone identifies under {_MIN_IDENTIFIED_SHARE:.0%} of the {result.split} crops of "
            f"{format_list(poorly_identified)}."
        )
    if not lines and len(identified) == len(result.classes):
        min_percent = math.floor(100 * min(identified.values()) + 1e-9)
        share = "all" if min_percent == 100 else f"at least {min_percent}%"
        lines.append(f"Depth tells every class from the others, on {share} of its {result.split} crops.")
    return lines


def print_parity(report: ParityReport, output: Output, advice: str | None = None) -> None:
    """Print the parity check, which compares a model with the PyTorch network that it was exported from.

    Raises:
        GateError: The check failed. The message ends with `advice`, if that is given.
    """
    sets = report.sets
    has_patch_guard = any(check.figure.startswith(PATCH_GUARD.output) for check in sets["clean"].checks)
    output.print("Each cell gives the PyTorch network's result / the exported model's result.")
    rows = [
        [title, *(f"{result.original[figure]:.1%} / {result.model[figure]:.1%}" for result in sets.values())]
        for figure, title in TITLES.items()
        if has_patch_guard or not figure.startswith("patch")
    ]
    output.print_table(["Test set (crops)", *(f"{name} ({result.examples})" for name, result in sets.items())], rows)
    output.print(*report.notes)
    if not report.passed:
        raise GateError(f"{report.failure_message}. {advice or 'Do not deploy this file on this backend.'}")
    output.print(f"Parity passed on {report.backend}.")


def print_export(report: ExportReport, output_directory: Path, output: Output) -> None:
    """Print the parity check of an export and the paths of its files. Raise `GateError` if the check failed."""
    output.print(f"Report: {output_directory / 'report.html'}")
    print_parity(report.parity, output, report.advice)
    output.print(f"Model: {report.model} ({report.info.precision}, {report.size_bytes / 1e6:.1f} MB)")
    examples_path = output_directory / "parity.npz"
    output.print(f"{examples_path} holds images from your dataset. Share it only where you would share them.")


def print_evaluation(result: Evaluation, page_path: Path, output: Output) -> None:
    """Print one table row for each attack and strength, and then the conclusions and the path of the report."""
    rows = [
        [
            f"{curve.name} {point.level:g}",
            *(f"{point.wrong_accepted[defence].value:.0%}" for defence in DEFENCE_TITLES),
            f"{point.ceiling.value:.0%}" if point.ceiling else "none",
        ]
        for curve in result.curves
        for point in curve.points
    ]
    titles = [title.replace(" ", "\n") for title in DEFENCE_TITLES.values()]
    output.print("The table gives the percentage of attacked crops on which each defence accepted a wrong label.")
    output.print_table(["Attack and strength", *titles, "Proven\nceiling"], rows)
    output.print(
        "Strength is in grey levels out of 255, or for a patch its side as a fraction of the crop's. The paper's "
        "detector rejects by distance to the class centroid alone. As shipped is the complete reject rule, and no "
        "attack of that kind can push it above the proven ceiling."
    )
    output.print(*result.verdict, f"Report: {page_path}")


def print_bench(report: BenchReport, output: Output) -> None:
    """Print a table of latencies for each backend that was timed, and why the others were skipped."""
    output.print(
        _format_details(report.machine),
        f"Batches were timed on {report.inputs}, and stages on one crop of {report.stage_crop}.",
        "The stages are prepare (preprocessing), run (the model), predict (run, and decoding its outputs) and "
        "classify (all of these).",
    )
    for result in report.backends:
        memory = f", peak memory {result.peak_memory_mb:.0f} MB" if result.peak_memory_mb else ""
        details = _format_details(result.details)
        output.print(f"\n{result.backend}: loads in {result.load_ms:.0f} ms{memory} ({details})")
        timings = [(f"batch {x.batch}", x.latency, f"{x.crops_per_s:.0f}") for x in result.batches]
        timings += [(f"stage: {name}", latency, "") for name, latency in result.stages.items()]
        rows = [[name, f"{x.p50_ms:.2f}", f"{x.p95_ms:.2f}", f"{x.p99_ms:.2f}", rate] for name, x, rate in timings]
        output.print_table(["", "p50 ms", "p95 ms", "p99 ms", "crops/s"], rows)
    output.print(*(f"Skipped {name}: {reason}" for name, reason in report.skipped.items()))


def print_doctor(report: DoctorReport, output: Output) -> None:
    """Print which backends and cameras work, and describe the model if one was given."""
    output.print(_format_details(report.machine))
    for title, findings in (("Backends", report.backends), ("Cameras", report.cameras)):
        output.print(f"\n{title}", *(f"  {'yes' if x.works else 'no':3}  {x.name:12}  {x.detail}" for x in findings))
    if model := report.model:
        info, settings = model.info, model.info.preprocessing
        output.print(
            f"\nModel {model.path}, {model.size_bytes / 1e6:.1f} MB, SHA-256 {model.sha256}",
            f"  {info.precision} for {info.target}; format {info.format}; {info.exported_by}",
            f"  Classes: {', '.join(info.classes)}{' (trained on synthetic data)' if info.synthetic else ''}",
            f"  Inputs: colour at {settings.color_px} px, {settings.normals} normals at {settings.normals_px} px",
            f"  Detector: {info.detector}, with a false-reject budget of {100 * info.false_reject:g}% of clean crops",
        )
        if info.patch:
            output.print(
                f"  Patch guard: covers a sticker of up to {info.patch.side:.0%} of the crop's width and height"
            )
        output.print(f"  Calibration camera: {info.camera.name or 'unnamed'}, focal length {info.camera.fx:g} px")
        output.print(f"  Examples for `edge-rgbd parity` are beside the model: {'yes' if model.has_examples else 'no'}")


def print_record(result: Recorded, output: Output) -> None:
    """Print what `record` saved and skipped, and how many more takes (recordings) the object needs."""
    skipped = "".join(f"; skipped {frames} frames with {state}" for state, frames in result.skipped.items())
    output.print(f"Saved {result.crops} crops in {result.folder}{skipped}.")
    output.print(f"Check the thumbnails in {result.contact_sheet}, and delete any crop that shows something else.")
    if result.takes_missing:
        output.print(
            f"Record {result.takes_missing} more of this object, in another place or lighting. Training, "
            "calibration and test each need a take (one recording) of their own."
        )


def print_simulate(result: Simulated, output: Output) -> None:
    """Print what `simulate` wrote."""
    output.print(f"Wrote {result.frames} synthetic frames to {result.folder}. They show {', '.join(result.classes)}.")


def print_collect(result: Collected, output: Output) -> None:
    """Print what `collect` saved, and what the user has to do next."""
    output.print(f"Added {result.new_tracks} tracks with {result.new_crops} crops.")
    output.print(
        f"{result.unlabelled} of {result.tracks} tracks have no label. Name them in {result.page}, or in the column "
        f"`label` of {result.table}. Then give the folder to `train` or `teach`."
    )


def print_teach(report: TeachReport, output: Output) -> None:
    """Print how the taught classes do and what the others lost. Raise `GateError` if the parity check failed."""
    from edge_rgbd.robot.teaching.report import FIGURES

    figures = {
        name: x for name, x in FIGURES.items() if name != "patch_safe" or report.thresholds.get(PATCH_GUARD.name)
    }
    rows = [[x.name, x.fitted_crops, x.checked_crops, *(f"{x.shares[f]:.0%}" for f in figures)] for x in report.taught]
    output.print_table(["Taught class", "Crops fitted", "Crops checked", *figures.values()], rows)
    for result in report.taught:
        if not result.is_held_out:
            output.print(
                f"{result.name} was checked on the crops that it was fitted on, so its figures are optimistic."
            )
        for sentence, counts in (
            ("Crops of {} are mistaken for {}.", result.mistaken_for),
            ("{} is given to crops of {}.", result.takes_from),
            ("Depth alone does not tell {} from {}.", result.same_shape_as),
        ):
            if counts:
                output.print(sentence.format(result.name, format_list((f"{x} ({n})" for x, n in counts.items()), 5)))
    changed = {name: x for name, x in report.old_classes.items() if x.before != x.after} | {"(all)": report.old_overall}
    rows = [
        [name, x.crops, *(f"{x.before[f]:.0%} to {x.after[f]:.0%}" for f in figures)] for name, x in changed.items()
    ]
    output.print_table(["Earlier class", "Crops", *figures.values()], rows)
    output.print(f"These are {report.old_crops}. A class that is not listed has not changed.")
    if report.parity and not report.parity.passed:
        raise GateError(f"{report.parity.failure_message}. Nothing was written; teach an fp16 or fp32 export instead")
    output.print(f"Model: {report.model}" + (", which passed the parity check" if report.parity else ""))


def print_check(report: CheckReport, output: Output) -> None:
    """Print each requirement with its value and verdict, and what to try for those that did not pass."""
    rows = [[x.requirement, x.value + ", proven" * x.is_proven, x.sample, x.verdict] for x in report.rows]
    output.print_table(["Requirement", "Value", "Sample", "Result"], rows)
    output.print(*(f"{row.requirement}: {row.advice}" for row in report.rows if row.advice))


def _format_details(details: dict[str, str]) -> str:
    return "; ".join(f"{name}: {value}" for name, value in details.items())


def print_score(result: Score, output: Output) -> None:
    """Print the recall and precision from `score`, why objects were lost, and what other thresholds would give."""
    from edge_rgbd.data.prepared import select_evenly_spaced_rows

    def format_counts(counts: dict[str, int]) -> str:
        return ", ".join(f"{count} {name}" for name, count in counts.items())

    rows = [
        [name, x.objects, x.recall, x.accepted, x.false, x.precision, format_counts(x.lost)]
        for name, x in (*result.classes.items(), ("(all)", result.overall))
    ]
    output.print_table(["Class", "Objects", "Recall", "Accepted", "False", "Precision", "Lost objects"], rows)
    output.print(f"Scored {result.split} frames: {format_counts(result.frames)}.")
    if result.false_certified:
        output.print(
            f"Certified does not mean correct: it applies to {result.false_certified} of the false detections."
        )
    if result.curve:
        output.print(
            f"The model's familiarity threshold is {result.threshold:.3g}. On these frames, others would give:"
        )
        points = [result.curve[row] for row in select_evenly_spaced_rows(len(result.curve), _PRINTED_CURVE_POINTS)]
        rows = [[f"{point.threshold:.3g}", point.recall, point.precision] for point in points]
        output.print_table(["Threshold", "Recall", "Precision"], rows)
    if result.synthetic:
        output.print(SYNTHETIC)
