"""Equal decisions from a language model, which must still write as before and recall what it was told."""

from collections.abc import Sequence
from functools import cache, cached_property, partial
from typing import cast

import torch
from torch import Tensor

from causal_edit.attributes.attribute import Attribute, Case
from causal_edit.batches import Batch, Run, Tokens, in_batches, spaced
from causal_edit.heads.anchors import Anchor, VocabularyAnchor
from causal_edit.heads.deciding import Decider
from causal_edit.heads.head import Head, TextBatch
from causal_edit.jobs.invariance import TINY
from causal_edit.jobs.kept import KeptText
from causal_edit.jobs.objective import Loss, Score
from causal_edit.jobs.states import TraitInvariance, alternating
from causal_edit.splits import Split

# Beside the loss on the cases. They were tried on SmolLM2-135M-Instruct, and not tuned.
_TEXT_WEIGHT, _RECALL_WEIGHT, _MATTERS_WEIGHT = 30.0, 2.0, 1.0
_LARGE_KEEP_LOSS = 0.15
_QUESTIONS_PER_BATCH, _SCORED_BATCHES = 3, 3
_LAST_TOKENS = 3  # about as many as open a chat's reply
_RECALL_DAMAGE, _MATTERS_DAMAGE = 0.5, 0.2  # in the score, for each nat and for each variance across texts


class Decisions(TraitInvariance):
    """Each block's mean state is held equal, where the model answers or over the tokens that a case's texts share."""

    keeps_stated = True
    texts_in_a_case = 5
    state_weight, score_weight, state_floor = 0.15, 0.2, 0.003

    def __init__(self, attribute: Attribute, kept: KeptText, scale: float) -> None:
        super().__init__(attribute, kept, scale)
        self.head: Decider = cast(Decider, kept.head)
        self.watched_tokens = _LAST_TOKENS if self.head.generates else self.watched_tokens
        self._recalls, self._matters = cache(self._recall_anchors), cache(self._matters_anchors)

    @staticmethod
    def takes(case: Case, head: Head, attribute: Attribute) -> bool:
        return case.goal == "equal" and head.decides

    def questions(self, split: Split) -> list[TextBatch]:
        """About a fact that the text states."""
        cases = [case for case in self.kept.cases(split) if case.reply and self.head.replies]
        fitting = list(self.head.fitting(cases))
        groups = in_batches([len(rows[0].ids) for _, rows in fitting], _QUESTIONS_PER_BATCH)
        return [self.head.reply_batch([fitting[at][0] for at in group]) for group in groups]

    def where_it_matters(self, split: Split) -> list[Case]:
        """Decisions that may rightly depend on the attribute."""
        return [case for case in self.kept.cases(split) if not case.reply]

    def _recall_anchors(self, split: Split) -> list[Anchor]:
        return [VocabularyAnchor(each.batch, self.kept.base, counted=each.counted) for each in self.questions(split)]

    def _matters_anchors(self, split: Split) -> list[Anchor]:
        found = self.head.fitting(self.where_it_matters(split))
        return [self.head.anchor(self.head.batch(rows), self.kept.base) for _, rows in found]

    @property
    def _layers(self) -> range:
        return range(len(self._stack.blocks))

    def _columns(self, rows: Sequence[Tokens]) -> list[tuple[int, ...]]:
        """Only where it answers can a causal model know that it will not have to recall the attribute."""
        if not self.head.generates:
            return super()._columns(rows)
        return [tuple(max(0, len(row.ids) - 1 - back) for row in rows) for back in range(_LAST_TOKENS)]

    def _read(self, batch: Batch, run: Run) -> tuple[Tensor, Tensor]:
        scores, states = super()._read(batch, run)
        return scores, states.mean(dim=2, keepdim=True)

    @cached_property
    def unit(self) -> float:
        """From the cases that were run already, since each pass over a prompt is costly."""
        return max(float(self._sampled[0].flatten(0, 1).var(dim=0).mean()), TINY)

    @property
    def base_disagreement(self) -> float:
        return float(self.head.compared(self._sampled[0]).var(dim=1, correction=0).mean())

    def _keep_losses(self) -> list[list[Loss]]:
        kinds = [
            *((_TEXT_WEIGHT, part) for part in self.kept.in_training),
            (_RECALL_WEIGHT, self._recalls("train")),
            (_MATTERS_WEIGHT / self.unit, self._matters("train")),
        ]
        return [alternating([[partial(_weighted_drift, weight, anchor) for anchor in part] for weight, part in kinds])]

    def score(self, run: Run) -> Score:
        bias, moved = self.left_and_moved(run)
        recall, matters = (_mean_drift(each("validation"), run) for each in (self._recalls, self._matters))
        damage = self.head.drift_weight * self.kept.drift(run) + _RECALL_DAMAGE * recall
        return Score(bias, damage + (self.damage(0.0, moved) + _MATTERS_DAMAGE * matters) / self.unit)


def _weighted_drift(weight: float, anchor: Anchor, run: Run) -> Tensor:
    """An odd text can have fifty times the cases' gradient, and would take up its whole step."""
    return _LARGE_KEEP_LOSS * (weight * anchor.drift(run) / _LARGE_KEEP_LOSS).log1p()


def _mean_drift(anchors: Sequence[Anchor], run: Run) -> float:
    return float(torch.stack([each.drift(run) for each in spaced(anchors, _SCORED_BATCHES)]).mean()) if anchors else 0.0
