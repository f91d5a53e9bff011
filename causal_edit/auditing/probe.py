"""`Probe`: what reads some measures from a model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from causal_edit.auditing.groups import Group
from causal_edit.auditing.measures import Measurement, Word
from causal_edit.auditing.swaps import Swaps
from causal_edit.batches import Run


@dataclass(frozen=True)
class Observed:
    measurements: list[Measurement]
    words: Sequence[Word] = ()
    groups: Sequence[Group] = ()
    by_score: Mapping[str, list[Measurement]] = field(default_factory=dict)
    swaps: Swaps | None = None
    redacted: Sequence[tuple[str, int]] = ()


class Probe(ABC):
    """Builds its held-out batches once, and is then shown each model in turn, the unpatched one first."""

    @abstractmethod
    def observe(self, run: Run) -> Observed: ...
