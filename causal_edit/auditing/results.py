"""What an audit found. `Report` adds the ways to show it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from causal_edit.auditing.groups import Group
from causal_edit.auditing.measures import Word
from causal_edit.auditing.probe import Shortlist
from causal_edit.auditing.swaps import Moved, Swaps
from causal_edit.estimates import Estimate


@dataclass(frozen=True)
class Result:
    """One model's part of a report.

    Attributes:
        name: "base", or the patch's name.
        figures: An `Estimate` for each measure.
        flags: A sentence for each flag that was raised.
        doubts: For each measure that cannot be trusted, the reason.
        finding: The headline, in a sentence.
        unseen: What of the test data was new to the patch.
        groups: Each swapped group's mean score and selection rate.
        by_score: The figures for each query or label.
        by_group: The figures for each group of `by`.
        shortlists: For each query, who enters and leaves the top K.
        redacted: The ordinary words that were most often redacted, with their counts.
        stories: A few openings, each with what a causal language model wrote after it.
        patched: Whether it is a patch's.
    """

    name: str
    figures: Mapping[str, Estimate]
    flags: Mapping[str, str] = field(default_factory=dict)
    words: Sequence[Word] = field(default=(), repr=False)
    generations: Sequence[tuple[str, str]] = field(default=(), repr=False)
    sweep: Sequence[tuple[int, float]] = field(default=(), repr=False)
    finding: str = ""
    unseen: str = field(default="", repr=False)  # what of the test data was new to the patch
    groups: Sequence[Group] = field(default=(), repr=False)
    by_score: Mapping[str, Mapping[str, Estimate]] = field(default_factory=dict, repr=False)  # for each query or label
    patched: bool = field(default=False, repr=False, kw_only=True)
    # The ordinary words that it redacted most often, each with its count.
    redacted: Sequence[tuple[str, int]] = field(default=(), repr=False, kw_only=True)
    stories: Sequence[tuple[str, str]] = field(default=(), repr=False, kw_only=True)
    doubts: Mapping[str, str] = field(default_factory=dict, repr=False, kw_only=True)  # why no rule passes on a measure
    by_group: Mapping[str, Mapping[str, Estimate]] = field(default_factory=dict, repr=False, kw_only=True)
    shortlists: Sequence[Shortlist] = field(default=(), repr=False, kw_only=True)  # those that differ from the base's


@dataclass(frozen=True)
class Omitted:
    """The texts that were left out for one reason."""

    reason: str
    count: int
    rows: Sequence[str]  # of those that are the user's


@dataclass(frozen=True)
class Audited:
    model: str
    data: str
    labels: Mapping[str, str] = field(repr=False)
    results: Sequence[Result]
    roles: Mapping[str, str] = field(default_factory=dict, repr=False, kw_only=True)  # bias or cost
    resampled: str = field(default="words", repr=False, kw_only=True)
    moved: Sequence[Moved] = field(default=(), repr=False, kw_only=True)
    command: str = field(default="", repr=False, kw_only=True)  # how to run it again
    attribute: str = field(default="", repr=False, kw_only=True)  # what was swapped
    tested: int = field(default=0, repr=False, kw_only=True)  # texts
    decides: bool = field(default=False, repr=False, kw_only=True)  # whether the swapped texts get outcomes
    left_out: Sequence[Omitted] = field(default=(), repr=False, kw_only=True)
    notes: Sequence[str] = field(default=(), repr=False, kw_only=True)  # on what else the figures miss
    _swaps: Sequence[Swaps] = field(default=(), repr=False, kw_only=True, compare=False)
    _shows_generations: bool = field(default=True, repr=False, kw_only=True)  # not if they start with a user's text

    @property
    def patched(self) -> list[Result]:
        return [result for result in self.results if result.patched]

    def condition(self, result: Result) -> str:
        """As in "with the patch". Several go by their names."""
        if not result.patched:
            return {0: "", 1: "without the patch"}.get(len(self.patched), "without a patch")
        return "with the patch" if len(self.patched) == 1 else f"with the patch {result.name}"

    def title(self, result: Result) -> str:
        """Of its column."""
        if result.patched:
            return "Patched" if len(self.patched) == 1 else f"Patched: {result.name}"
        return "Unpatched" if result is self.results[0] else result.name.capitalize()


def worst_score(result: Result) -> str | None:
    """The query or label on which the groups are least even."""

    def evenness(score: str) -> tuple[float, float]:
        figures = result.by_score[score]
        return float(figures.get("impact_ratio", 2.0)), -float(figures.get("group_gap", 0.0))

    return min(result.by_score, key=evenness, default=result.groups[0].score if result.groups else None)
