"""Intervals and paired tests, from resampling words and not rows: rows that share a word are not independent."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]
Statistic = Callable[[Array], Array]  # weights [draws, rows] -> one value for each draw
_DRAWS = 2000
_DRAWS_AT_ONCE = 100
FEWEST_UNITS = 5


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval. `p_value` is from a paired test against the unpatched model.

    `units` counts what was resampled. Too few give no test, and no interval: `low` and `high` are then the value.
    """

    value: float
    low: float
    high: float
    p_value: float | None = None
    units: int | None = None

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        return f"{self.value:.3f} [{self.low:.3f}, {self.high:.3f}]"


def proportion(hits: ArrayLike) -> Estimate:
    """With Wilson's interval, which stays honest at 0 and 1."""
    # Importing scipy.stats for this would be a fifth of a quick sweep.
    flags = np.asarray(hits, dtype=bool)
    share, pull = float(flags.mean()), NormalDist().inv_cdf(0.975) ** 2 / len(flags)
    centre, half = share + pull / 2, (pull * share * (1 - share) + pull**2 / 4) ** 0.5
    low, high = (centre - half) / (1 + pull), (centre + half) / (1 + pull)
    return Estimate(share, 0.0 if share == 0 else low, 1.0 if share == 1 else high)


def mean_of(values: ArrayLike, where: ArrayLike = 1.0) -> Statistic:
    """The weighted mean of `values`, over the rows picked (or further weighted) by `where`."""
    numbers = np.asarray(values, dtype=np.float64)
    counted = np.broadcast_to(np.asarray(where, dtype=np.float64), numbers.shape)
    return lambda weights: (weights @ np.where(counted > 0, numbers * counted, 0)) / (weights @ counted)


@dataclass(frozen=True)
class Measure:
    """A statistic over rows, each of which belongs to a unit. The same units always get the same resamples."""

    name: str
    label: str
    units: Sequence[Hashable]
    statistic: Statistic

    def draws(self) -> Array:
        """The statistic on the data, then on each resample. NaN where it is undefined."""
        numbers = {unit: number for number, unit in enumerate(dict.fromkeys(self.units))}
        of_row = np.array([numbers[unit] for unit in self.units], dtype=int)
        rng, even = np.random.default_rng(0), np.full(len(numbers), 1 / max(1, len(numbers)))
        with np.errstate(divide="ignore", invalid="ignore"):
            values = [self.statistic(np.ones((1, len(of_row))))]
            for _ in range(_DRAWS // _DRAWS_AT_ONCE if numbers else 0):
                values.append(
                    self.statistic(rng.multinomial(len(numbers), even, _DRAWS_AT_ONCE)[:, of_row].astype(float))
                )
        return np.concatenate(values)


def estimate(draws: Array, base_draws: Array | None = None, units: int | None = None) -> Estimate | None:
    """None if the data cannot give this measure."""
    resampled = draws[1:][np.isfinite(draws[1:])]
    if not np.isfinite(draws[0]) or not len(resampled):
        return None
    if units is not None and units < FEWEST_UNITS:
        return Estimate(float(draws[0]), float(draws[0]), float(draws[0]), units=units)
    low, high = np.quantile(resampled, [0.025, 0.975])
    p_value = None
    if base_draws is not None:
        both = np.isfinite(draws[1:]) & np.isfinite(base_draws[1:])
        change = draws[1:][both] - base_draws[1:][both]
        p_value = min(1.0, 2 * (1 + min(int((change <= 0).sum()), int((change >= 0).sum()))) / (1 + len(change)))
    return Estimate(float(draws[0]), float(low), float(high), p_value, units)
