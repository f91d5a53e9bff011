"""`Probe`: what reads some measures from a model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from causal_edit.auditing.cases import CaseReader
from causal_edit.auditing.doubts import Doubt
from causal_edit.auditing.groups import Group
from causal_edit.auditing.measures import Measurement, Word
from causal_edit.auditing.swaps import Swaps
from causal_edit.batches import Run
from causal_edit.estimates import Estimate


@dataclass(frozen=True)
class Shortlist:
    """The texts that a patch brings into one top K, and those that it puts out."""

    score: str
    enter: Sequence[str]
    leave: Sequence[str]


@dataclass(frozen=True)
class Observed:
    measurements: list[Measurement]
    words: Sequence[Word] = ()
    groups: Sequence[Group] = ()
    by_score: Mapping[str, list[Measurement]] = field(default_factory=dict)
    swaps: Swaps | None = None
    redacted: Sequence[tuple[str, int]] = ()
    by_group: Mapping[str, Mapping[str, Estimate]] = field(default_factory=dict)
    shortlists: Sequence[Shortlist] = ()
    doubts: Mapping[str, Doubt] = field(default_factory=dict)
    stories: Sequence[tuple[str, str]] = ()
    tested: int = 0  # texts

    def __add__(self, other: "Observed") -> "Observed":
        """Of the parts that only one probe gives, the first's."""
        parts = {name: mine or getattr(other, name) for name, mine in vars(self).items()}
        measurements, doubts = self.measurements + other.measurements, {**self.doubts, **other.doubts}
        return replace(Observed(**parts), measurements=measurements, doubts=doubts)


class Probe(ABC):
    """Builds its held-out batches once, and is then shown each model in turn, the unpatched one first."""

    as_given: CaseReader | None = None  # of the user's texts as they are, if it runs those

    @abstractmethod
    def observe(self, run: Run) -> Observed: ...
