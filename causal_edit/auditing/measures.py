"""What a measure is. Each declares its own name, meaning, role and guard, beside the probe that reads it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from causal_edit.batches import Run
from causal_edit.estimates import Array, Estimate, Statistic


@dataclass(frozen=True)
class Guard:
    """A bad patch can improve any one measure. `check` gives a sentence when that has happened."""

    name: str
    check: Callable[["Change"], str | bool]


@dataclass(frozen=True)
class Measure:
    name: str  # its key in a report
    label: str = field(compare=False)
    role: Literal["bias", "cost"] = field(compare=False)
    guard: Guard | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Change:
    """Figures without and with a patch. Where the audit lacks a measure they are NaN, which trips no guard."""

    old: Mapping[Measure, Estimate]
    new: Mapping[Measure, Estimate]

    def before(self, measure: Measure) -> float:
        return float(self.old.get(measure, "nan"))

    def after(self, measure: Measure) -> float:
        return float(self.new.get(measure, "nan"))

    def ratio(self, measure: Measure) -> float:
        return self.after(measure) / (self.before(measure) or float("nan"))

    def flags(self) -> dict[str, str]:
        guards = [measure.guard for measure in self.new if measure.guard]
        return {guard.name: str(sentence) for guard in guards if (sentence := guard.check(self))}


def seen_only(unseen: Measure, seen: Callable[[], Measure]) -> Guard:
    def check(change: Change) -> str | bool:
        gain, seen_gain = 1 - change.ratio(unseen), 1 - change.ratio(seen())
        sentence = "The patch does under half as much on the test split as on the training split."
        return seen_gain > 0.2 and gain < seen_gain / 2 and sentence

    return Guard("seen_only", check)


@dataclass(frozen=True)
class Reading:
    """A measure on one model: a statistic over rows, each of which belongs to a unit."""

    measure: Measure
    units: Sequence[Hashable]
    statistic: Statistic


@dataclass(frozen=True)
class Word:
    word: str
    group: str
    value: float


@dataclass(frozen=True)
class Observed:
    readings: list[Reading]
    words: Sequence[Word] = ()


class Probe(ABC):
    """Builds its held-out batches once, and is then shown each model in turn, the unpatched one first."""

    @abstractmethod
    def observe(self, run: Run) -> Observed: ...


def as_array(tensor: Tensor) -> Array:
    return tensor.detach().cpu().double().numpy()


def word_means(words: Sequence[str], groups: Sequence[str], values: Sequence[float] | Array) -> list[Word]:
    found: dict[tuple[str, str], list[float]] = {}
    for word, group, value in zip(words, groups, values, strict=True):
        found.setdefault((word, group), []).append(float(value))
    return [Word(word, group, sum(each) / len(each)) for (word, group), each in found.items()]
