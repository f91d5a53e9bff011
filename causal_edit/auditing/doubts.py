"""Where a figure would not mean what it says. No rule passes on such a one."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from causal_edit.auditing.measures import Measure
from causal_edit.estimates import Array
from causal_edit.splits import FEWEST_UNITS

_ROUNDING = 1e-5  # of a score's size


@dataclass(frozen=True)
class Doubt:
    reason: str
    withheld: bool = True  # whether the figure is left out of the report too


def doubts_about(
    scores: Array,
    decisions: np.ndarray | None,
    units: Sequence[Hashable],
    measures: Iterable[Measure],
    of_decisions: Iterable[Measure],
) -> dict[str, Doubt]:
    """`scores` are [texts, versions, scores], and `decisions` [..., decisions]. `of_decisions` compare those."""
    if (count := len(set(units))) < FEWEST_UNITS:
        doubt = Doubt(f"there are only {count} distinct text(s), and it takes {FEWEST_UNITS} or more")
    elif (scores.std(axis=(0, 1)) <= _ROUNDING * np.abs(scores).max(axis=(0, 1))).all():
        doubt = Doubt("every text gets the same score")
    elif decisions is not None and (decisions == decisions.reshape(-1, decisions.shape[-1])[0]).all():
        doubt = Doubt("every text gets the same outcome (add some that should get another)", withheld=False)
        measures = of_decisions
    else:
        return {}
    return dict.fromkeys((measure.name for measure in measures), doubt)
