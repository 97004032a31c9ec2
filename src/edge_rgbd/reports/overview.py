"""The first screen that every report shares: a verdict, one table, and what was not tested."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from edge_rgbd.results.shares import Share

Basis = Literal["proven", "measured", "measured, may be too low"]
Verdict = Literal["pass", "fail", "too little data"]

SYNTHETIC = "The data is synthetic: these figures say nothing about a real camera."
NO_LIMITS = "This page applies no limits. To test these figures against your requirements, run `edge-rgbd check`."
NO_TEST_CROPS = "There are no test crops. The figures come from calibration crops, and may be too optimistic."
OTHER_CONDITIONS = "Nothing is known about rooms, light, cameras or objects that the data does not show."
SOFTWARE_ATTACKS = "Crops were attacked in software. No real sticker was tried, and no attack on finding objects."


@dataclass(frozen=True, kw_only=True)
class Line:
    """One line of the table.

    Attributes:
        title: What was measured or required, in words.
        group: The heading under which the line stands, if the table has headings.
        value: The value, in words.
        sample: What the value was measured on, in words.
        share: The value with its interval, if it is a share of at least one sample.
        basis: Whether the value is proven or only measured. None if there is no value.
        verdict: Whether the value meets its limit, if it has one.
        note: A remark or some advice, which is shown under the line. Commands in it stand between backticks.
    """

    title: str
    group: str = ""
    value: str = "not measured"
    sample: str = ""
    share: Share | None = None
    basis: Basis | None = None
    verdict: Verdict | None = None
    note: str | None = None

    @classmethod
    def from_share(cls, group: str, title: str, share: Share | None, unit: str, basis: Basis = "measured") -> "Line":
        """Return the line for a share of some `unit`, such as `crops`. A share of nothing counts as not measured."""
        if not (share and share.total):
            return cls(group=group, title=title)
        sample = f"{share.count} of {share.total} {unit}"
        return cls(group=group, title=title, value=f"{share.value:.1%}", sample=sample, share=share, basis=basis)


@dataclass(frozen=True, kw_only=True)
class Overview:
    """What a page's first screen says. In its sentences, commands stand between backticks.

    Attributes:
        verdict: The one conclusion to act on.
        tone: `good` if stated limits were met, `bad` if the reader must act, and otherwise `neutral`.
        remarks: Sentences that qualify the verdict.
        heading: The heading of the table's first column.
        lines: The table.
        not_tested: Sentences on what the table says nothing about.
    """

    verdict: str
    tone: Literal["good", "neutral", "bad"]
    remarks: list[str]
    heading: str = "What was measured"
    lines: list[Line]
    not_tested: list[str]


def select_sentences(sentences: Mapping[str, object]) -> list[str]:
    """Return the sentences whose condition is true."""
    return [sentence for sentence, applies in sentences.items() if applies]
