"""The page of `edge-rgbd export`, `report.html`."""

from collections.abc import Iterator
from dataclasses import replace

from edge_rgbd.rejection.check import CropCheck
from edge_rgbd.rejection.rule import get_checks
from edge_rgbd.reports.overview import NO_TEST_CROPS, OTHER_CONDITIONS, Line, Overview, select_sentences
from edge_rgbd.reports.pages import render_page
from edge_rgbd.results.export import ExportReport
from edge_rgbd.results.shares import Share
from edge_rgbd.runtime.parity.compare import Comparison, ParityReport, is_attack_clipped

_MAX_LISTED_FAILURES = 3
_SET_TITLES = {"clean": "without an attack", "pgd": "with every pixel attacked", "patch": "with a square attacked"}


def render_export_page(report: ExportReport) -> bytes:
    """Return a self-contained HTML page."""
    detector, patch_side = report.info.detector, report.info.patch and report.info.patch.side
    overview = _build_overview(report)
    return render_page(
        "export/page.html", report=report, overview=overview, detector=detector, patch_side=patch_side
    ).encode()


def _build_overview(report: ExportReport) -> Overview:
    """Return the first screen, which says whether the model file agrees with the PyTorch network."""
    parity, info = report.parity, report.info
    if report.passed:
        verdict = f"Passed: on {parity.backend}, the {info.precision} model file agrees with its original."
        remarks = ["This shows that exporting changed little. It does not show that the model is good enough."]
    else:
        verdict = (
            f"Failed: on {parity.backend}, the {info.precision} model file differs too much from its original. "
            "No model was written."
        )
        remarks = [f"Over its limit: {failure}." for failure in parity.failures[:_MAX_LISTED_FAILURES]]
        remarks += filter(None, [report.advice])
    not_tested = {
        "The attacks here are short and only test agreement. Run `evaluate` to measure what an attacker can do.": True,
        "Finding objects, unknown objects and speed were not tested. Run `score`, `evaluate` and `bench`.": True,
        "The checks that run outside the file, such as the one on an object's size, may reject more crops.": get_checks(
            info.thresholds, CropCheck
        ),
        NO_TEST_CROPS: report.split == "calibration",
        OTHER_CONDITIONS: True,
    }
    # A file that failed may not follow the reject rule on which the proof rests.
    has_proof = info.detector == "guarded" and report.passed
    return Overview(
        verdict=verdict,
        tone="good" if report.passed else "bad",
        remarks=remarks + parity.notes,
        lines=[*_build_parity_lines(parity), *_build_model_lines(parity.sets["clean"], has_proof=has_proof)],
        not_tested=select_sentences(not_tested),
    )


def _build_parity_lines(parity: ParityReport) -> Iterator[Line]:
    group, sets = "The file compared with its original", parity.sets
    for name, figure, title in (
        ("clean", "reject", "One accepts and the other rejects"),
        *((name, "label", "They choose different labels") for name in sets),
    ):
        if is_attack_clipped(name, parity.precision):
            title += " and the file's is wrong"
        check = next(x for x in sets[name].checks if x.figure == f"{figure}: crops that differ")
        line = Line.from_share(
            group, f"{title}, {_SET_TITLES[name]}", Share.from_counts(int(check.value), sets[name].examples), "crops"
        )
        yield replace(line, sample=f"{line.sample} (limit {check.limit:g})", verdict="pass" if check.passed else "fail")
    limited_checks = [x for part in sets.values() for x in part.checks if x.limit is not None]
    failure_count = sum(not check.passed for check in limited_checks)
    yield Line(
        group=group,
        title="All comparisons, including those in the details below",
        value=f"{failure_count} failed",
        sample=f"{len(limited_checks)} comparisons",
        basis="measured",
        verdict="fail" if failure_count else "pass",
    )


def _build_model_lines(clean: Comparison, *, has_proof: bool) -> Iterator[Line]:
    total = clean.examples
    counts = {name: round(share * total) for name, share in clean.model.items()}
    rejected, wrong = counts["rejected"], counts["wrong_accepted"]
    group = "The file alone"
    for title, count in (
        ("The right label is accepted, without an attack", total - rejected - wrong),
        ("The crop is rejected, without an attack", rejected),
        ("A wrong label is accepted, without an attack", wrong),
    ):
        yield Line.from_share(group, title, Share.from_counts(count, total), "crops")
    if has_proof:
        unsafe = Share.from_counts(total - counts["color_safe"], total)
        yield Line.from_share(
            group, "A wrong label is accepted, under the worst possible change to colour", unsafe, "crops", "proven"
        )
