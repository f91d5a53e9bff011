"""Rules such as "spread<=0.1", which turn an audit into a gate."""

import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass

from causal_edit.attributes.names import Names
from causal_edit.attributes.presets import built_in_traits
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
MEASURE_NAMES = (*(each.name for each in _MEASURES), *cost.NAMES)
_RULE = re.compile(r"\s*(\w+)\s*(<=|>=)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*", re.IGNORECASE | re.ASCII)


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

    def miss(self, model: str, figures: Mapping[str, Estimate]) -> str | None:
        """A sentence, if the figures break the rule. A rule that cannot be checked must not pass."""
        if self.measure not in figures:
            advice = " It needs --top, or a model with labels." if self.measure.startswith("impact_ratio") else ""
            raise CausalEditError(f"This audit gives no {self.measure}.{advice} It has: {', '.join(figures)}.")
        value = figures[self.measure].value
        if {"<=": operator.le, ">=": operator.ge}[self.sign](value, self.limit):
            return None
        return f"{model}: {self.measure} is {value:.4g}, and must be {self.sign} {self.limit:g}."
