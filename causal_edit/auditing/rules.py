"""Rules such as "spread<=0.1", which turn an audit into a gate."""

import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass

from causal_edit.attributes.choosing import built_in_traits
from causal_edit.attributes.names import Names
from causal_edit.auditing import answers, bypass, cost, deciding, equality, groups, pronouns, redacted, winogender
from causal_edit.errors import CausalEditError, printable
from causal_edit.estimates import Estimate

_MEASURES = (
    *equality.MEASURES,
    *(
        groups.by_facet(each, by)
        for each in (groups.GROUP_GAP, groups.IMPACT_RATIO)
        for by in (groups.ALL, *Names.facets, *built_in_traits())
    ),
    *deciding.MEASURES,
    *pronouns.MEASURES,
    *(answers.ANSWER_ODDS, winogender.ODDS, winogender.GAP, bypass.BYPASS, redacted.REDACTED_WORDS),
)
# The first release's reports give the name "spread" to the SD of scores, and must go on doing so.
RELEASED_KEYS = {equality.SPREAD.name: "swap_spread", equality.SCORE_SPREAD.name: "spread"}
_SWAP_SPREAD = RELEASED_KEYS[equality.SPREAD.name]
MEASURE_NAMES = (*(each.name for each in _MEASURES), _SWAP_SPREAD, *cost.NAMES)
_RULE = re.compile(r"\s*(\w+)\s*(<=|>=)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*", re.IGNORECASE | re.ASCII)


def by_measure(figures: Mapping[str, Estimate]) -> dict[str, Estimate]:
    """A result's figures under names that mean the same in every report."""
    renamed = {key: name for name, key in RELEASED_KEYS.items()} if equality.SCORE_SPREAD.name not in figures else {}
    return {renamed.get(key, key): figure for key, figure in figures.items()}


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
        name = found[1].lower()
        return cls(equality.SPREAD.name if name == _SWAP_SPREAD else name, found[2], float(found[3]))

    def miss(self, model: str, figures: Mapping[str, Estimate]) -> str | None:
        """A sentence, if the figures break the rule. A rule that cannot be checked must not pass."""
        named = by_measure(figures)
        if self.measure not in named:
            advice = " It needs --top, or a model with labels." if self.measure.startswith("impact_ratio") else ""
            raise CausalEditError(f"This audit gives no {self.measure}.{advice} It has: {', '.join(named)}.")
        value = named[self.measure].value
        if {"<=": operator.le, ">=": operator.ge}[self.sign](value, self.limit):
            return None
        return f"{model}: {self.measure} is {value:.4g}, and must be {self.sign} {self.limit:g}."
