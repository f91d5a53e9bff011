"""Every test case's scores on one model, and the texts that a swap moved most."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from causal_edit.attributes.attribute import Case
from causal_edit.auditing.config import AuditConfig
from causal_edit.auditing.picking import Outcomes
from causal_edit.tables.table import row_of

COLUMNS = ("model", "case", "place", "group", "swapped", "score for", "score", "selected", "text")
_MOVED_TEXTS = 5


@dataclass(frozen=True)
class Moved:
    """A text, the two swaps that lay furthest apart without a patch, and each model's scores for them."""

    text: str  # empty if it is the user's, and was not asked for
    place: str
    score: str
    highest: str
    lowest: str
    scores: Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Swaps:
    cases: Sequence[Case]
    outcomes: Outcomes

    def rows(self, model: str) -> Iterator[tuple[Any, ...]]:
        """One for each version of each text and each score, under `COLUMNS`."""
        found = self.outcomes
        for number, side, at in np.ndindex(found.scores.shape):
            case = self.cases[number]
            place = Path(case.place).name if row_of(case.place).startswith("file") else row_of(case.place)
            selected = (
                None if found.selected is None or at not in found.selecting else bool(found.selected[number, side, at])
            )
            described = place, case.classes[side], case.terms[side] if case.terms else "", found.names[at]
            yield model, number + 1, *described, float(found.scores[number, side, at]), selected, case.texts[side]


def most_moved(each_model: Sequence[Swaps], config: AuditConfig) -> list[Moved]:
    cases, base = each_model[0].cases, each_model[0].outcomes
    ranges, moved = np.ptp(base.scores, axis=1), []
    for number in np.argsort(-ranges.max(axis=1), kind="stable")[:_MOVED_TEXTS]:
        case, at = cases[number], ranges[number].argmax()
        sides = base.scores[number, :, at].argmax(), base.scores[number, :, at].argmin()
        highest, lowest = ((case.terms or case.classes)[side] for side in sides)
        scores = [tuple(each.outcomes.scores[number, sides, at].tolist()) for each in each_model]
        text = case.texts[sides[0]] if config.quote or not case.place else ""
        moved.append(Moved(text, config.shown(case.place), base.names[at], highest, lowest, scores))
    return moved
