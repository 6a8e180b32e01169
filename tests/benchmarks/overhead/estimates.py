"""Figures with 95% confidence intervals, and what they say of a target."""

import math
import statistics
from typing import NamedTuple

from scipy import stats

HOLDS, MISSED, INCONCLUSIVE = "holds", "missed", "inconclusive"
_TAIL = 0.025


class Interval(NamedTuple):
    value: float
    low: float = -math.inf
    high: float = math.inf


class Estimate(NamedTuple):
    """Sums and differences are for estimates from separate measurements."""

    value: float
    error: float
    freedom: float

    @property
    def interval(self):
        if self.freedom < 1:
            return Interval(self.value)
        margin = self.error * float(stats.t.ppf(1 - _TAIL, self.freedom))
        return Interval(self.value, self.value - margin, self.value + margin)

    def times(self, factor):
        return Estimate(self.value * factor, self.error * abs(factor), self.freedom)

    def plus(self, other):
        value, variance = self.value + other.value, self.error**2 + other.error**2
        if min(self.freedom, other.freedom) < 1 or not variance:
            return Estimate(value, math.sqrt(variance), min(self.freedom, other.freedom))
        welch = variance**2 / (self.error**4 / self.freedom + other.error**4 / other.freedom)
        return Estimate(value, math.sqrt(variance), max(welch, 1))

    def minus(self, other):
        return self.plus(other.times(-1))


def mean(values):
    """Of independent values. Not the median, since a rare long stall is a cost like any other."""
    error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0
    return Estimate(statistics.fmean(values), error, len(values) - 1)


def ratio(pairs):
    """Of the sum of the first members to that of the second, which may each be near zero."""
    above, below = map(statistics.fmean, zip(*pairs, strict=True))
    residuals = mean([(first - above / below * second) / below for first, second in pairs])
    return residuals._replace(value=above / below)


def quantile(values, share):
    """Between two order statistics, so it holds for any distribution. Too few values leave an end open."""
    ranked = [-math.inf, *sorted(values), math.inf]
    low, high = (int(stats.binom.ppf(tail, len(values), share)) for tail in (_TAIL, 1 - _TAIL))
    return Interval(ranked[math.ceil(share * len(values))], ranked[low], ranked[high + 1])


def at_most(interval, limit):
    return HOLDS if interval.high <= limit else MISSED if interval.low > limit else INCONCLUSIVE


def within_factor(interval, factor):
    if interval.low > factor or interval.high < 1 / factor:
        return MISSED
    return HOLDS if interval.low >= 1 / factor and interval.high <= factor else INCONCLUSIVE


def no_slower(interval, resolution):
    """An interval that holds zero only because it is wide shows nothing."""
    return MISSED if interval.low > 0 else HOLDS if interval.high <= resolution else INCONCLUSIVE
