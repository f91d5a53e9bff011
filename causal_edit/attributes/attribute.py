"""`Attribute`: something that should not matter, as the cases that show it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from causal_edit.splits import Split

Goal = Literal["equal", "balanced", "keep"]
BLANK = "_"


@dataclass(frozen=True)
class Case:
    """A few texts with a goal: `equal` outputs, `balanced` answers at a `BLANK`, or to `keep` the old outputs."""

    goal: Goal
    texts: tuple[str, ...]
    classes: tuple[str, ...]  # for each text, the class that it states or suggests, or ""
    unit: str  # cases of one unit are not independent, so they are resampled together
    terms: tuple[str, ...] = ()  # for each text, the words that were put into its template
    family: str = ""
    word_list: str = ""
    template: str = ""
    answers: str = ""  # which of the attribute's sets of answers fills the blank
    place: str = ""  # where a user's file holds it, for messages


class Attribute(ABC):
    name: str
    classes: tuple[str, ...]
    source: str  # where the cases come from, as a report should say it
    preset: str | None = None
    limits: Sequence[str] = ()
    answers: Mapping[str, Sequence[Sequence[str]]] = {}  # each set of answers has some words for each class
    neutral_answers: Sequence[str] = ()  # words for no class, whose probability must stay

    @abstractmethod
    def cases(self, split: Split, scale: float = 1.0) -> Sequence[Case]:
        """The cases of one split. A `scale` below 1 asks for fewer of those that are made from templates."""
