"""The result of `check`."""

from dataclasses import dataclass
from typing import Literal

from edge_rgbd.errors import GateError
from edge_rgbd.reports.overview import Verdict
from edge_rgbd.results.shares import Share


@dataclass(frozen=True, kw_only=True)
class Row:
    """One requirement, judged against one result.

    Attributes:
        requirement: The requirement, in words.
        verdict: `pass` if the whole 95% interval meets the requirement, and `fail` if the measured value does not.
        value: The measured value, in words.
        share: The measured share with its sample size and interval, if the value is a share.
        sample: What the value was measured on, in words.
        is_proven: Whether the value is an upper bound that holds for every attack on those crops.
        advice: What to try, unless the verdict is `pass`.
        source: The path of the result, or None if there is none.
    """

    requirement: str = ""
    verdict: Verdict
    value: str = "not measured"
    share: Share | None = None
    sample: str = ""
    is_proven: bool = False
    advice: str | None = None
    source: str | None = None


@dataclass(frozen=True)
class CheckReport:
    """The result of `check`, which is also saved as `check.json`.

    Attributes:
        passed: Whether every row's verdict is `pass`.
        rows: Each requirement, judged against each result that bears on it.
        not_tested: Sentences on what the rows say nothing about.
        sources: What each result was measured on, by the path of its file.
        model: The path of the model file.
        model_sha256: Its hash.
        checked_at: The time of the check, in UTC and ISO 8601.
    """

    passed: bool
    rows: list[Row]
    not_tested: list[str]
    sources: dict[str, str]
    model: str
    model_sha256: str
    checked_at: str
    kind: Literal["check"] = "check"

    def count_rows(self, verdict: Verdict) -> int:
        """Return the number of rows that have this verdict."""
        return sum(row.verdict == verdict for row in self.rows)

    def raise_unless_passed(self) -> None:
        """Raise `GateError` if a requirement is missed, or if there is too little data to show that it is met."""
        if not self.passed:
            failed, inconclusive = self.count_rows("fail"), self.count_rows("too little data")
            raise GateError(f"of {len(self.rows)} checks, {failed} failed and {inconclusive} had too little data")
