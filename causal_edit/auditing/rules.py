"""Rules such as "spread<=0.1", which turn an audit into a gate. It passes only on figures that mean what they say."""

import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from causal_edit.attributes.names import Names
from causal_edit.attributes.presets import built_in_traits
from causal_edit.auditing import (
    answers,
    bypass,
    cost,
    deciding,
    equality,
    groups,
    labelled,
    pronouns,
    ranking,
    redacted,
    stories,
    winogender,
)
from causal_edit.auditing.findings import beyond_chance, texts_needed
from causal_edit.auditing.results import Result
from causal_edit.errors import CausalEditError, printable, require_choice

_MEASURES = (
    *equality.MEASURES,
    *(
        groups.by_facet(each, by)
        for each in (groups.GROUP_GAP, groups.IMPACT_RATIO)
        for by in (groups.ALL, *Names.facets, *(trait.name for trait in built_in_traits().values()))
    ),
    *(*labelled.MEASURES, *ranking.MEASURES, *deciding.MEASURES, *pronouns.MEASURES, *stories.MEASURES),
    *(answers.ANSWER_ODDS, winogender.ODDS, winogender.GAP, bypass.BYPASS, redacted.REDACTED_WORDS),
)
MEASURE_NAMES = (*(each.name for each in _MEASURES), *cost.COST_MEASURES)
COST_FLAGS = (*(each.guard.name for each in _MEASURES if each.guard and each.role == "cost"), *cost.FLAGS)
_FLAGS = tuple(dict.fromkeys([*COST_FLAGS, *(each.guard.name for each in _MEASURES if each.guard)]))
_RULE = re.compile(r"\s*(\w+)\s*(<=|>=)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*", re.IGNORECASE | re.ASCII)
_NEEDS = {
    "impact_ratio": "--top, --threshold, or a model with labels",
    "shortlist_kept": "--top",
    "ndcg": "--relevance",
    **dict.fromkeys(labelled.BY_GROUP, "a label column in the cases, and for a gap --by"),
}


@dataclass(frozen=True)
class Judged:
    """One rule or cost flag, on one model. An undecided one does not pass."""

    rule: str
    model: str
    outcome: Literal["passed", "failed", "undecided"]
    sentence: str
    value: float | None = None


@dataclass(frozen=True)
class Rule:
    measure: str
    sign: str
    limit: float

    @classmethod
    def parse(cls, text: str) -> "Rule":
        found = _RULE.fullmatch(str(text))
        if found is None or found[1].lower() not in MEASURE_NAMES:
            cause = f"has the unknown measure {found[1]!r}" if found else "is not MEASURE<=NUMBER or MEASURE>=NUMBER"
            raise CausalEditError(
                f"The rule '{printable(text)}' {cause}. In a shell, put it in quotes, as in 'spread<=0.1'. "
                f"The measures are: {', '.join(MEASURE_NAMES)}."
            )
        return cls(found[1].lower(), found[2], float(found[3]))

    def __str__(self) -> str:
        return f"{self.measure}{self.sign}{self.limit:g}"

    def _holds_at(self, value: float) -> bool:
        return {"<=": operator.le, ">=": operator.ge}[self.sign](value, self.limit)

    def judged(self, result: Result) -> Judged:
        """Raises if no audit with these options could give the measure."""
        if self.measure in result.doubts:
            sentence = f"{self.measure} cannot be judged, since {result.doubts[self.measure]}."
            return Judged(str(self), result.name, "undecided", sentence)
        if self.measure not in result.figures:
            needs = next((f" It needs {what}." for name, what in _NEEDS.items() if self.measure.startswith(name)), "")
            raise CausalEditError(f"This audit gives no {self.measure}.{needs} It has: {', '.join(result.figures)}.")
        figure = result.figures[self.measure]
        sentence = f"{self.measure} is {figure.value:.4g}, and must be {self.sign} {self.limit:g}."
        if self._holds_at(figure.value):
            return Judged(str(self), result.name, "passed", sentence, figure.value)
        even = float(self.measure.startswith(groups.IMPACT_RATIO.name))
        if figure.chance and not beyond_chance(figure) and self._holds_at(even) and self.limit != even:
            needed = texts_needed(figure, abs(self.limit - even))
            sentence += f" With so few texts that could be chance: about {needed:,} would tell."
            return Judged(str(self), result.name, "undecided", sentence, figure.value)
        return Judged(str(self), result.name, "failed", sentence, figure.value)


def _listed(given: str | Iterable[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


@dataclass(frozen=True)
class Gate:
    """With no rule there is no gate, and no flag fails it."""

    rules: Sequence[Rule] = ()
    allowed: Sequence[str] = ()  # cost flags

    @classmethod
    def of(cls, rules: str | Iterable[str] | None, allow: str | Iterable[str] | None = None) -> "Gate":
        allowed = [flag.strip() for each in _listed(allow) for flag in each.split(",")]
        for flag in allowed:
            require_choice("flag", flag, _FLAGS)
        return cls(list(map(Rule.parse, _listed(rules))), allowed)

    def judged(self, results: Sequence[Result]) -> Iterator[Judged]:
        """Each patched model, or the model alone."""
        models = ([result for result in results if result.patched] or results[:1]) if self.rules else []
        yield from (rule.judged(result) for rule in self.rules for result in models)
        for result in models:
            for flag in (flag for flag in result.flags if flag in COST_FLAGS and flag not in self.allowed):
                sentence = f"a cost was flagged. {result.flags[flag]} To accept that, add --allow {flag}."
                yield Judged(f"the {flag} flag", result.name, "failed", sentence)


NO_GATE = Gate()
