"""The table, the definitions and the wording that the reports share."""

import html
import json
import re
from dataclasses import replace

import pytest

from edge_rgbd.evaluation.curves import CURVES
from edge_rgbd.reports.overview import Line
from edge_rgbd.reports.pages import render_page
from edge_rgbd.reports.terms import Glossary
from edge_rgbd.results.shares import Share
from edge_rgbd.robot.scoring.page import build_overview
from edge_rgbd.robot.scoring.report import Score
from edge_rgbd.robot.scoring.tally import Counts


def make_score(counts, name="mug"):
    return Score(
        recall=counts.recall or 0,
        precision=counts.precision or 0,
        overall=counts,
        classes={name: counts},
        false_certified=0,
        unknown_objects=0,
        threshold=1.0,
        curve=[],
        frames={"ok": 5},
        data="frames",
        split="test",
        synthetic=False,
        model_sha256="0" * 64,
        detector="guarded",
        backend="onnxruntime",
    )


SCORE = make_score(
    Counts(100, 80, {"not found": 4, "unfamiliar": 7, "wrong size": 3, "wrong label": 6}, 90, 9, 0.8, 0.9)
)


def render_score(score):
    values = {"overview": build_overview(score), "detector": score.detector, "false_detections": [], "misses": []}
    return render_page("robot/scoring/page.html", score=score, **values)


def test_the_table_accounts_for_every_object_and_gives_wilson_intervals():
    assert [line.share.count for line in build_overview(SCORE).lines] == [80, 4, 10, 6, 81, 9, 0]
    assert "71.1% to 86.7%" in render_score(SCORE)


def test_a_share_of_nothing_has_no_value_interval_or_basis():
    line = Line.from_share("", "Precision", Share.from_counts(0, 0), "detections")
    assert (line.value, line.share, line.basis) == ("not measured", None, None)
    page = render_score(make_score(Counts(10, 0, {"not found": 10}, 0, 0, 0.0, None)))
    assert ("no detection was accepted" in page, "0 of 0" in page) == (True, False)


@pytest.mark.parametrize("detector", ["guarded", "centroid"])
def test_the_first_screen_says_that_certified_is_not_correct(detector):
    first_screen = render_score(replace(SCORE, detector=detector)).split("<h2>")[0]
    assert "Certified does not mean correct" in first_screen
    assert ("although certified" in first_screen) == (detector == "guarded")


def test_each_term_is_defined_once_in_the_section_where_it_first_appears():
    page = render_score(SCORE)
    defined = re.findall("<dt>(.*?)</dt>", page)
    assert len(defined) == len(set(defined))
    assert (
        page.index("<dt>Recall") < page.index("<h2>By class") < page.index("<dt>Size check") < page.index("<th>Class")
    )
    assert "Patch guard" not in defined


def test_a_definition_brings_the_terms_that_it_uses_and_markup_brings_none():
    glossary = Glossary()
    assert glossary.pop_new_terms('<img class="crop"><code>run --backend</code>') == []
    assert [term.name for term in glossary.pop_new_terms("a sticker")] == ["Crop", "Sticker"]
    assert glossary.pop_new_terms("stickers on crops") == []


def test_a_class_name_stays_text_in_a_sentence_that_may_hold_code():
    page = render_score(make_score(SCORE.overall, name="`<b>x</b>`"))
    assert "object: `&lt;b&gt;x&lt;/b&gt;`." in page
    assert "<code>evaluate</code>" in page


def test_no_two_threats_are_described_alike():
    threats = {threat for curve in CURVES.values() for threat in curve.threats}
    assert len({threat.describe() for threat in threats}) == len(threats)


def test_the_export_page_gives_the_counts_of_its_record(exported):
    sets = json.loads(exported().with_name("report.json").read_text())["parity"]["sets"]
    first_screen = exported().with_name("report.html").read_text().split("<h2>")[0]
    total, shares = sets["clean"]["examples"], sets["clean"]["model"]
    rows = dict(re.findall(r"<th>([^<]*)</th>\n<td.*\n<td>(\d+ of \d+)", first_screen))
    assert rows["The crop is rejected, without an attack"] == f"{shares['rejected'] * total:.0f} of {total}"
    unsafe = (1 - shares["color_safe"]) * total
    assert rows["A wrong label is accepted, under the worst possible change to colour"] == f"{unsafe:.0f} of {total}"


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_the_export_page_says_which_differences_it_counts_under_a_patch(exported, precision):
    page = html.unescape(exported("cpu", precision).with_name("report.html").read_text())
    assert ("different labels and the file's is wrong, with a square attacked" in page) == (precision == "int8")
