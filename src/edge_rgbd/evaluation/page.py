"""The page of `edge-rgbd evaluate`."""

from collections.abc import Iterator

import numpy as np

from edge_rgbd.console import format_list
from edge_rgbd.evaluation import plots, verdict
from edge_rgbd.evaluation.curves import CURVES
from edge_rgbd.evaluation.gallery import Example
from edge_rgbd.reports import overview
from edge_rgbd.reports.overview import Basis, Line, Overview, select_sentences
from edge_rgbd.reports.pages import render_page
from edge_rgbd.results.evaluation import DEFENCE_TITLES, Evaluation, ThreatResult
from edge_rgbd.results.shares import Share

# The table shows one strength of each attack on depth: this side for a sticker, unless the patch guard covers another,
# and this many grey levels for a change to every pixel. The details show all strengths.
_STICKER_SIDE, _SMALL_BUDGET = 0.25, 8


def render_evaluation_page(result: Evaluation, gallery: list[Example], patch_rgb: np.ndarray | None) -> bytes:
    """Return a self-contained HTML page. `patch_rgb` is the universal patch, if one was fitted."""
    return render_page(
        "evaluation/page.html",
        result=result,
        overview=build_overview(result),
        detector=result.detector,
        patch_side=result.patch_side,
        plots=plots,
        defences=DEFENCE_TITLES,
        gallery=gallery,
        patch_rgb=patch_rgb,
    ).encode()


def build_overview(result: Evaluation) -> Overview:
    """Return the first screen. Its tone is never `good`, because an evaluation has no requirement to meet."""
    scope = " beyond one small sticker" if result.patch_side else ""
    remarks = {
        f"No proof covers an attacker who can change depth{scope}.": result.detector == "guarded",
        overview.SYNTHETIC: result.synthetic,
        overview.NO_LIMITS: True,
    }
    skipped = format_list(name for name in CURVES if name not in {curve.name for curve in result.curves})
    not_tested = {
        f"There is no curve for these values of `--threat`: {skipped}.": skipped,
        overview.SOFTWARE_ATTACKS: True,
        overview.OTHER_CONDITIONS: True,
    }
    return Overview(
        verdict=verdict.format_headline(result),
        tone="bad" if verdict.requires_action(result) else "neutral",
        remarks=verdict.describe_failed_checks(result) + select_sentences(remarks),
        lines=[*_build_clean_lines(result), *_build_attack_lines(result)],
        not_tested=verdict.describe_coverage_gaps(result) + select_sentences(not_tested),
    )


def _build_clean_lines(result: Evaluation) -> Iterator[Line]:
    group, clean, unknown = "Without an attack", result.shipped.clean, result.shipped.unknown_accepted
    yield Line.from_share(group, "The right label is accepted", clean.correct["shipped"], "crops")
    yield Line.from_share(group, "The crop is rejected", clean.rejected["shipped"], "crops")
    yield Line.from_share(group, "A wrong label is accepted", clean.wrong_accepted["shipped"], "crops")
    yield Line.from_share(group, "An unknown object is accepted", unknown["shipped"] if unknown else None, "crops")
    if result.detector == "guarded":
        yield Line.from_share(group, "The label is certified", clean.certified, "crops")
        yield Line.from_share(group, "The label is certified, but wrong", clean.certified_wrong, "crops")


def _build_attack_lines(result: Evaluation) -> Iterator[Line]:
    group = "Under attack: how often a wrong label is accepted"
    basis: Basis = "measured, may be too low" if result.failed_check_names else "measured"

    def build_lines(title: str, success_rate: Share | None, ceiling: Share | None = None) -> Iterator[Line]:
        yield Line.from_share(group, title, success_rate, "crops", basis)
        if ceiling and result.proofs_hold:
            suffix = "could reach" if ceiling.count < ceiling.total else "could reach (no crop is protected)"
            yield Line.from_share(group, f"… and the most that any such attack {suffix}", ceiling, "crops", "proven")

    def build_point_lines(point: ThreatResult | None, default_title: str) -> Iterator[Line]:
        if not point:
            return build_lines(default_title, None)
        title = point.threat.describe()
        return build_lines(title[0].upper() + title[1:], point.wrong_accepted["shipped"], point.ceiling)

    unsafe = result.shipped.clean.color_safe.invert() if result.detector == "guarded" else None
    yield from build_lines("Any change to colour", result.worst_on_color, unsafe)
    points = {curve.name: curve.points for curve in result.curves}
    stickers = [x for x in points.get("sticker", []) if x.level <= (result.patch_side or _STICKER_SIDE)]
    yield from build_point_lines(stickers[-1] if stickers else None, "A sticker of any colour and depth")
    small = next((x for x in points.get("both", []) if x.level == _SMALL_BUDGET), None)
    yield from build_point_lines(small, "A small change to colour and depth")
    if on_color := [x for x in result.unknown if x.threat.leaves_depth and x.threat.is_unbounded]:
        yield from build_lines("Any change to the colour of an unknown object", on_color[0].wrong_accepted["shipped"])
