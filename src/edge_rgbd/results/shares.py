"""A proportion of crops, with its confidence interval."""

import math
from dataclasses import dataclass

import numpy as np

# The standard normal quantile for a two-sided 95% interval.
_Z = 1.96


@dataclass(frozen=True)
class Share:
    """A proportion with its 95% Wilson score interval.

    The interval assumes independent crops, so it is too narrow for frames of one video.

    Attributes:
        count: The number of crops that have the property.
        total: The number of crops that were tested.
        value: `count / total`, or 0 if there were none.
        low: The interval's lower end.
        high: The interval's upper end.
    """

    count: int
    total: int
    value: float
    low: float
    high: float

    @classmethod
    def from_flags(cls, flags: np.ndarray) -> "Share":
        """Return the proportion of true values in a bool array."""
        return cls.from_counts(int(np.count_nonzero(flags)), flags.size)

    @classmethod
    def from_counts(cls, count: int, total: int) -> "Share":
        """Return the proportion that `count` is of `total`."""
        value = count / max(total, 1)
        center = (count + _Z**2 / 2) / (total + _Z**2)
        radius = _Z * math.sqrt(total * value * (1 - value) + _Z**2 / 4) / (total + _Z**2)
        return cls(count, total, value, max(center - radius, 0), min(center + radius, 1))

    def invert(self) -> "Share":
        """Return the proportion of the same crops that lack the property."""
        return Share.from_counts(self.total - self.count, self.total)

    def compute_required_total(self, limit: float) -> int | None:
        """Return the sample size at which this value's interval would end at `limit`, or None if there is none."""
        variance = limit * (1 - limit)
        return math.ceil(_Z**2 * variance / (self.value - limit) ** 2) if variance and self.value != limit else None

    def __str__(self) -> str:
        return f"{self.value:.0%} ({self.low:.0%} to {self.high:.0%})"
