"""Estimates with their intervals. The example is always the unit that is sampled."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

Sample = Float[np.ndarray, " example"]
LEVEL = 0.95


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def columns(self, name: str = "value") -> dict[str, float]:
        prefix = "" if name == "value" else f"{name}_"
        return {name: self.value, f"{prefix}low": self.low, f"{prefix}high": self.high}


def corrected(comparisons: int) -> float:
    """The level at which that many intervals all hold 95% of the time (Bonferroni)."""
    return 1 - (1 - LEVEL) / comparisons


def _is_binary(values: Sample) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def _around(value: float, deviations: Sample, level: float) -> Estimate:
    n = len(deviations)
    if n < 2 or not np.isfinite(deviations).all():
        return Estimate(value, math.nan, math.nan)
    half = float(stdtrit(n - 1, (1 + level) / 2) * deviations.std(ddof=1) / math.sqrt(n))
    return Estimate(value, value - half, value + half)


def student(values: Sample, level: float = LEVEL) -> Estimate:
    return _around(float(values.mean()), values, level)


def wilson(share: float, n: float, level: float = LEVEL) -> Estimate:
    z = NormalDist().inv_cdf((1 + level) / 2)
    centre = (share + z * z / (2 * n)) / (1 + z * z / n)
    half = z * math.sqrt(share * (1 - share) / n + z * z / (4 * n * n)) / (1 + z * z / n)
    low, high = max(0.0, centre - half), min(1.0, centre + half)
    return Estimate(share, min(share, low), max(share, high))


def mean(values: Sample, level: float = LEVEL) -> Estimate:
    """Wilson's interval for right-or-wrong values, else Student's."""
    if _is_binary(values):
        return wilson(float(values.mean()), len(values), level)
    return student(values, level)


def paired(after: Sample, before: Sample, level: float = LEVEL) -> Estimate:
    """The mean of `after - before`.

    Right-or-wrong values get Agresti and Min's interval, which has a width even when no example
    changed.
    """
    change = after - before
    effect = float(change.mean())
    if not (_is_binary(after) and _is_binary(before)):
        return _around(effect, change, level)
    n, net, changed = len(change) + 2, change.sum(), np.abs(change).sum() + 1
    half = NormalDist().inv_cdf((1 + level) / 2) * math.sqrt(changed - net * net / n) / n
    low, high = max(-1.0, net / n - half), min(1.0, net / n + half)
    return Estimate(effect, float(min(effect, low)), float(max(effect, high)))


def ratio(top: Sample, bottom: Sample, level: float = LEVEL) -> Estimate:
    """`mean(top) / mean(bottom)`, allowing for the error in both (the delta method)."""
    value = float(top.mean() / bottom.mean())
    return _around(value, (top - value * bottom) / bottom.mean(), level)


def clustered_share(hits: Sample, counts: Sample) -> Estimate:
    """The share of tokens that are right, where the tokens of one example are not independent."""
    share, n = float(hits.sum() / counts.sum()), float(len(hits))
    variance = float(((hits - share * counts) ** 2).sum() / counts.sum() ** 2)
    if variance > 0:
        n = min(float(counts.sum()), share * (1 - share) / variance)
    return wilson(share, n)


def difference(a: Estimate, b: Estimate) -> Estimate:
    """`a - b` for independent samples, at their own level (Zou and Donner's method)."""
    value = a.value - b.value
    below = math.hypot(a.value - a.low, b.high - b.value)
    above = math.hypot(a.high - a.value, b.value - b.low)
    return Estimate(value, value - below, value + above)


def with_draws(estimate: Estimate, draws: Float[np.ndarray, " draw"]) -> Estimate:
    """Widen a mean over random controls by the error in which ones were drawn."""
    drawn = student(draws)
    return difference(estimate, Estimate(0, drawn.low - drawn.value, drawn.high - drawn.value))
