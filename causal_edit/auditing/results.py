"""What an audit found. `Report` adds the ways to show it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from causal_edit.auditing.groups import Group
from causal_edit.auditing.measures import Word
from causal_edit.auditing.swaps import Moved, Swaps
from causal_edit.estimates import Estimate


@dataclass(frozen=True)
class Result:
    """One model's part of a report. `flags` maps each tripped guard to a sentence."""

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
    _swaps: Sequence[Swaps] = field(default=(), repr=False, kw_only=True, compare=False)


def worst_score(result: Result) -> str | None:
    """The query or label on which the groups are least even."""

    def evenness(score: str) -> tuple[float, float]:
        figures = result.by_score[score]
        return float(figures.get("impact_ratio", 2.0)), -float(figures.get("group_gap", 0.0))

    return min(result.by_score, key=evenness, default=result.groups[0].score if result.groups else None)
