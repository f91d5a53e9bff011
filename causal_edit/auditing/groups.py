"""Groups compared on the same texts: their mean scores, how often each is picked, and what chance alone would give.

A largest gap is above 0, and a smallest ratio below 1, even where no group is favoured. So a plain resampled interval
would miss the truth. These intervals come from the largest error over all pairs of groups, and cover it.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from causal_edit.auditing.measures import Measure, Measurement
from causal_edit.auditing.picking import Outcomes
from causal_edit.estimates import Array, Estimate, draws

GROUP_GAP = Measure("group_gap", "Largest gap between groups, in SDs across texts", "bias")
IMPACT_RATIO = Measure("impact_ratio", "Impact ratio: lowest selection rate over the highest", "bias")
ALL = "group"  # the grouping that keeps every class apart
_SHUFFLES = 1000
_UNSEEN_EVENTS = 3  # the rule of three: this many could well happen where none was seen


def by_facet(measure: Measure, facet: str) -> Measure:
    return measure if facet == ALL else Measure(f"{measure.name}_by_{facet}", f"{measure.label}, by {facet}", "bias")


@dataclass(frozen=True)
class Group:
    """One group on one score. `offset` is its mean less that of all groups, in SDs across texts."""

    grouping: str
    name: str
    score: str
    offset: Estimate | None
    selection_rate: Estimate | None
    picked_as: str = ""  # what being picked is


def _shuffled_means(values: Array, units: Sequence[Hashable]) -> Array:
    """[shuffles, classes, scores]: the class means, had each unit's classes been dealt out at random."""
    _, of_row = np.unique(np.array(units, dtype=object), return_inverse=True)
    totals = np.zeros((of_row.max() + 1, *values.shape[1:]))
    np.add.at(totals, of_row, values)
    rng, (rows, order) = np.random.default_rng(0), np.indices(totals.shape[:2])
    return np.stack([totals[rows, rng.permuted(order, axis=1)].sum(axis=0) for _ in range(_SHUFFLES)]) / len(values)


def _ratios(rates: Array) -> Array:
    """NaN where nobody is picked."""
    return rates.min(axis=1) / rates.max(axis=1)


def _interval(drawn: Array) -> Estimate | None:
    if not np.isfinite(drawn[0]):
        return None
    low, high = np.nanquantile(drawn, [0.025, 0.975])
    return Estimate(float(drawn[0]), float(low), float(high))


def _margin(values: Array) -> float:
    """From `values` [1 + draws, groups, scores]: 95% of the time, no difference between two groups is further off."""
    errors = np.ptp(values[1:] - values[0], axis=1).max(axis=1)
    return float(np.quantile(errors[np.isfinite(errors)], 0.95)) if np.isfinite(errors).any() else 0.0


class Comparison:
    """`groupings` gives, for each way to group the classes, each class's group."""

    def __init__(self, outcomes: Outcomes, groupings: Mapping[str, Sequence[str]]) -> None:
        self.outcomes, self.groupings, self.units = outcomes, groupings, len(set(outcomes.units))
        scores, picked = outcomes.scores - outcomes.scores.mean(axis=(0, 1)), outcomes.selected
        values = np.concatenate([scores, *([] if picked is None else [picked])], axis=2)
        count, centres = scores.shape[2], scores.mean(axis=1)
        columns = np.concatenate([values.reshape(len(values), -1), centres**2], axis=1)
        moments = draws(lambda weights: weights @ columns / weights.sum(axis=1, keepdims=True), outcomes.units)
        means, shuffled = moments[:, :-count].reshape(-1, *values.shape[1:]), _shuffled_means(values, outcomes.units)
        overall = means[..., :count].mean(axis=1, keepdims=True)
        variances = moments[:, None, -count:] - overall**2
        deviations = np.sqrt(np.where(variances > 0, variances, np.nan))  # texts that all score alike give no unit
        self.offsets = (means[..., :count] - overall) / deviations
        self.chance_offsets = shuffled[..., :count] / deviations[0]
        self.rates, self.chance_rates = means[..., count:], shuffled[..., count:]

    def _grouped(self, values: Array, grouping: str, scores: Sequence[int] | slice = slice(None)) -> Array:
        of_class = np.array(self.groupings[grouping])
        groups = [values[:, of_class == name].mean(axis=1) for name in dict.fromkeys(self.groupings[grouping])]
        return np.stack(groups, axis=1)[..., scores]

    def gap(self, grouping: str, scores: Sequence[int]) -> Measurement | None:
        """On the worst of `scores`."""
        if not (scores := [at for at in scores if np.isfinite(self.offsets[0, :, at]).all()]):
            return None
        offsets, chance = (self._grouped(each, grouping, scores) for each in (self.offsets, self.chance_offsets))
        gaps, margin = np.ptp(offsets, axis=1).max(axis=1), _margin(offsets)
        bounds = max(0.0, gaps[0] - margin), gaps[0] + margin
        return Measurement(by_facet(GROUP_GAP, grouping), gaps, self.units, bounds, np.ptp(chance, axis=1).max(axis=1))

    def ratio(self, grouping: str, scores: Sequence[int]) -> Measurement | None:
        """On the worst outcome of `scores` that anyone gets, however rare."""
        scores = [at for at in scores if at in self.outcomes.selecting]
        if not scores:
            return None
        rates, chance = (self._grouped(each, grouping, scores) for each in (self.rates, self.chance_rates))
        if self.outcomes.both_ways:
            rates, chance = (np.concatenate([each, (1 - each).round(12)], axis=2) for each in (rates, chance))
        if not (given := rates[0].any(axis=0)).any():
            return None
        rates, chance = rates[..., given], chance[..., given]
        with np.errstate(invalid="ignore"):
            ratios, smoothed = _ratios(rates).min(axis=1), np.log(rates + 0.5 / self.units)
        margin = max(_margin(smoothed), _UNSEEN_EVENTS / (self.units * rates[0].max(axis=0).min()))
        bounds = ratios[0] * np.exp(-margin), min(1.0, np.exp(margin - np.ptp(smoothed[0], axis=0).max()))
        return Measurement(
            by_facet(IMPACT_RATIO, grouping), ratios, self.units, bounds, _ratios(chance).min(axis=1), even=1.0
        )

    def measurements(self, groupings: Sequence[str], scores: Sequence[int]) -> list[Measurement]:
        found = (read(grouping, scores) for read in (self.gap, self.ratio) for grouping in groupings)
        return [measurement for measurement in found if measurement is not None]

    def groups(self) -> list[Group]:
        found = []
        for grouping, of_class in self.groupings.items():
            offsets, rates = (self._grouped(each, grouping) for each in (self.offsets, self.rates))
            for at, score in enumerate(self.outcomes.names):
                picked_as = self.outcomes.picked_as or score
                for place, name in enumerate(dict.fromkeys(of_class)):
                    rate = _interval(rates[:, place, at]) if at in self.outcomes.selecting else None
                    found.append(Group(grouping, name, score, _interval(offsets[:, place, at]), rate, picked_as))
        return found
