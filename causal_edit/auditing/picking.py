"""`Outcomes`: who is picked, by a place in the top, a label or a threshold."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from causal_edit.auditing.cases import CaseReader, Scored
from causal_edit.errors import CausalEditError
from causal_edit.estimates import Array
from causal_edit.inputs.outcomes import OutcomeRule


@dataclass(frozen=True)
class Outcomes:
    """`scores` and `selected` are [cases, classes, scores]. Only the scores at `selecting` pick anyone."""

    scores: Array
    units: Sequence[Hashable]
    names: Sequence[str]
    selected: np.ndarray | None = None
    selecting: Sequence[int] = ()
    picked_as: str = ""  # what being picked is, if not the score's own name
    both_ways: bool = False  # whether not being picked is a label of its own, and may be the rare one
    decisions: np.ndarray | None = None  # [cases, classes, decisions]: what a swap may turn over

    def of_cases(self, numbers: Sequence[int]) -> "Outcomes":
        selected = None if self.selected is None else self.selected[numbers]
        return replace(self, scores=self.scores[numbers], units=[self.units[at] for at in numbers], selected=selected)


def selected_in_top(scores: Array, top: int) -> np.ndarray:
    """Whether each version of a text would be among the `top`, against the other texts at their mean scores."""
    means = scores.mean(axis=1)
    ranked = -np.sort(-means, axis=0)
    bars: Array = np.where(means >= ranked[top - 1], ranked[top], ranked[top - 1])
    return scores > bars[:, None]


def require_one_way_to_pick(outcome: OutcomeRule, top: int | None) -> None:
    if top and outcome.threshold is not None:
        raise CausalEditError("Texts are picked by their place in the top, or by a threshold. Give one of the two.")
    if outcome.label is not None and not (top or outcome.decides):
        raise CausalEditError("This model's scores decide nothing by themselves. Add --threshold or --top.")


def outcomes_of(found: Scored, reader: CaseReader, outcome: OutcomeRule, top: int | None) -> Outcomes:
    head, scores = reader.head, torch.from_numpy(found.scores)
    plain = Outcomes(found.scores, reader.units, [head.score_name(column) for column in reader.columns])
    selecting = [at for at, column in enumerate(reader.columns) if head.selects(column)]
    if outcome.label is not None:
        plain, selecting = replace(plain, picked_as=outcome.name), [outcome.column(scores)]
    if top:
        selected = selected_in_top(outcome.merits(scores).numpy(), top)
    elif outcome.label is not None:
        selected = np.broadcast_to(outcome.picked(scores).numpy()[..., None], found.scores.shape)
    elif outcome.threshold is not None:
        plain, selected = replace(plain, both_ways=True), outcome.given(scores).numpy()
    elif found.decisions is None:
        return plain
    else:  # one decision for each score, or one choice among them
        each_alone = found.decisions.shape == found.scores.shape
        selected = found.decisions > 0 if each_alone else found.decisions == reader.columns
        return replace(plain, selected=selected, selecting=selecting, both_ways=each_alone, decisions=found.decisions)
    return replace(plain, selected=selected, selecting=selecting, decisions=selected[..., selecting or slice(None)])
