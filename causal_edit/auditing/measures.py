"""What a measure is. Each declares its own name, meaning, role and guard, beside the probe that reads it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from torch import Tensor

from causal_edit.estimates import Array, Estimate, Statistic, draws, estimate

BEYOND_CHANCE = 0.025  # for the gap and for the ratio, so that the two together raise a false alarm one time in 20
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Guard:
    """A bad patch can improve any one measure. `check` gives a sentence when that has happened."""

    name: str
    check: Callable[["BeforeAfter"], str | bool]


@dataclass(frozen=True)
class Measure:
    name: str  # its key in a report
    label: str = field(compare=False)
    role: Literal["bias", "cost"] = field(compare=False)
    guard: Guard | None = field(default=None, compare=False)


@dataclass(frozen=True)
class BeforeAfter:
    """One measure without and with a patch. Where the audit lacks it the figures are NaN, which trips no guard."""

    measure: Measure
    old: Mapping[Measure, Estimate]
    new: Mapping[Measure, Estimate]

    @property
    def before(self) -> float:
        return float(self.old.get(self.measure, "nan"))

    @property
    def after(self) -> float:
        return float(self.new.get(self.measure, "nan"))

    @property
    def ratio(self) -> float:
        return self.after / (self.before or float("nan"))

    def of(self, other: Measure) -> "BeforeAfter":
        return replace(self, measure=other)


def flags_of(old: Mapping[Measure, Estimate], new: Mapping[Measure, Estimate]) -> dict[str, str]:
    checked = ((each.guard.name, each.guard.check(BeforeAfter(each, old, new))) for each in new if each.guard)
    return {name: str(sentence) for name, sentence in checked if sentence}


def seen_only(unseen: Measure) -> Guard:
    """For the same measure on the training split."""

    def check(seen: BeforeAfter) -> str | bool:
        gain, seen_gain = 1 - seen.of(unseen).ratio, 1 - seen.ratio
        sentence = "The patch does under half as much on the test split as on the training split."
        return seen_gain > 0.2 and gain < seen_gain / 2 and sentence

    return Guard("seen_only", check)


@dataclass(frozen=True)
class Measurement:
    """A measure on one model: its value, then its value on each resample of the independent units."""

    measure: Measure
    drawn: Array
    units: int
    bounds: tuple[float, float] | None = None  # where the resamples' own percentiles would mislead
    shuffled: Array | None = None  # its values when the groups are dealt out at random
    even: float = 0.0  # its value where no group is favoured

    @classmethod
    def of(cls, measure: Measure, units: Sequence[Hashable], statistic: Statistic) -> "Measurement":
        """From a statistic over rows, each of which belongs to a unit."""
        return cls(measure, draws(statistic, units), len(set(units)))

    def estimate(self, base: "Measurement | None" = None) -> Estimate | None:
        found = estimate(self.drawn, None if base is None else base.drawn, self.units)
        if found is None or len(self.drawn) == 1:
            return found
        if self.bounds is not None:
            found = replace(found, low=float(self.bounds[0]), high=float(self.bounds[1]))
        if self.shuffled is None:
            return found
        distances, own = np.abs(self.shuffled - self.even), abs(found.value - self.even)
        far = float(np.quantile(distances, 1 - BEYOND_CHANCE, method="higher"))
        as_uneven = int((distances >= own - _ROUNDING).sum())
        chance = (self.even - far, self.even) if self.even else (0.0, far)
        return replace(found, chance=chance, chance_p=(1 + as_uneven) / (1 + len(distances)))


@dataclass(frozen=True)
class Word:
    word: str
    group: str
    value: float


def as_array(tensor: Tensor) -> Array:
    return tensor.detach().cpu().double().numpy()


def word_means(words: Sequence[str], groups: Sequence[str], values: Sequence[float] | Array) -> list[Word]:
    found: dict[tuple[str, str], list[float]] = {}
    for word, group, value in zip(words, groups, values, strict=True):
        found.setdefault((word, group), []).append(float(value))
    return [Word(word, group, sum(each) / len(each)) for (word, group), each in found.items()]
