"""The page of `edge-rgbd check`."""

from typing import get_args

from edge_rgbd.model_format.contract import ModelInfo
from edge_rgbd.reports.overview import Line, Overview, Verdict, select_sentences
from edge_rgbd.reports.pages import render_page
from edge_rgbd.robot.checking.report import CheckReport, Row
from edge_rgbd.robot.checking.result_files import ResultFiles

SOME_SYNTHETIC = "The model or some of the data is synthetic, which says nothing about a real camera."


def render_check_page(report: CheckReport, info: ModelInfo, results: ResultFiles) -> bytes:
    """Return a self-contained HTML page. It needs only the robot's install."""
    passed, failed, inconclusive = map(report.count_rows, get_args(Verdict))
    counts = f"of {len(report.rows)} checks, {passed} passed, {failed} failed and {inconclusive} had too little data"
    if report.passed:
        verdict = "This model meets every stated requirement."
    elif failed:
        verdict = f"This model does not meet its requirements: {counts}."
    else:
        verdict = f"This model is not shown to meet its requirements: {counts}."
    remarks = {
        "A percentage passes only if its whole 95% interval meets the requirement. It fails if the value itself "
        "misses it, and otherwise there is too little data.": True,
        SOME_SYNTHETIC: SOME_SYNTHETIC in report.not_tested,
        "Some self-checks of `evaluate` failed, so no attack result passes without a proof.": any(
            result.failed_check_names for result in results.evaluate.values()
        ),
    }
    caveats = {str(path): " ".join(result.notes) for path, result in results.parity.items()}
    overview = Overview(
        verdict=verdict,
        tone="good" if report.passed else "bad" if failed else "neutral",
        remarks=select_sentences(remarks),
        heading="Requirement",
        lines=[_build_line(row, list(report.sources), caveats.get(row.source or "")) for row in report.rows],
        not_tested=[sentence for sentence in report.not_tested if sentence != SOME_SYNTHETIC],
    )
    patch_side = info.patch and info.patch.side
    values = {"report": report, "overview": overview, "info": info, "detector": info.detector, "patch_side": patch_side}
    return render_page("robot/checking/page.html", **values).encode(errors="replace")


def _build_line(row: Row, sources: list[str], caveat: str | None) -> Line:
    return Line(
        title=row.requirement,
        value=row.value,
        sample=f"{row.sample}\N{NO-BREAK SPACE}[{sources.index(row.source) + 1}]" if row.source else "",
        share=row.share,
        basis="proven" if row.is_proven else "measured" if row.sample else None,
        verdict=row.verdict,
        note=f"What to try: {row.advice}" if row.advice else caveat,
    )
