"""Equal outputs under an attribute with no end of values, where no case is worth meeting twice."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from causal_edit.attributes.attribute import Attribute, Case
from causal_edit.batches import Run, Tokens, in_batches, spaced
from causal_edit.heads.anchors import Anchor
from causal_edit.heads.head import Head
from causal_edit.jobs.equality import Equality
from causal_edit.jobs.objective import Loss

_TOKENS_PER_STEP = 800  # one full-length case, or a dozen short ones
# Tuned on all-MiniLM-L6-v2's validation split. A firmer centre keeps a trace of each name's length.
CENTRE_WEIGHT, _KEEP_WEIGHT = 1.5, 8.0
# A logarithm values a halving alike in every case, so that long texts, whose gaps start small, are trained too.
_LOG_WEIGHT, _LOG_FLOOR = 0.15, 0.003
_SAMPLED_CASES, TINY = 24, 1e-12
_DRIFT_WEIGHT = 2.0  # in the score, where a drift of 0.15 SD then counts as 4.5% of the bias
_SHORT_TEXT, _LONG_CASE_EVERY = 60, 3  # texts that are not searched are mostly short, so few long cases are used


class Invariance(Equality):
    """A pass of the unedited model over every text would add half to a step, so it sees one reference for each case."""

    texts_in_a_case = 5  # in training, its reference included

    @staticmethod
    def takes(case: Case, head: Head, attribute: Attribute) -> bool:
        return case.goal == "equal" and attribute.open_ended and not head.predicts_words

    def _reference(self, case: Case, rows: Sequence[Tokens]) -> Tokens:
        """For a search, the text with no name at all. Elsewhere that would read oddly, so one more name stands in."""
        searched = self.head.takes_queries and case.without
        return self.head.tokens(replace(rows[0].text, text=case.without)) if searched else rows[0]

    def _sampled_cases(self) -> list[list[Tokens]]:
        return [rows for _, rows in spaced(self.encoded("train"), _SAMPLED_CASES)]

    @cached_property
    def _gap(self) -> float:
        """Without an edit, the variance of an output within a case."""
        outputs = (self.head.levelled(self.kept.base(self.head.batch(rows))) for rows in self._sampled_cases())
        return max(float(torch.stack([each.var(dim=0).mean() for each in outputs]).mean()), TINY)

    def losses(self) -> Sequence[Sequence[Loss]]:
        cases = [
            [self._reference(case, rows), *rows[1:][1 - self.texts_in_a_case :]]  # a user's own name comes last
            for at, (case, rows) in enumerate(self.encoded("train"))
            if self.head.takes_queries
            or self.head.decides
            or case.place
            or len(rows[0].ids) <= _SHORT_TEXT
            or at % _LONG_CASE_EVERY == 0
        ]
        lengths = [sum(len(tokens.ids) for tokens in rows[1:]) for rows in cases]
        groups = in_batches(lengths, len(lengths), _TOKENS_PER_STEP)
        return [[self._case_loss([cases[at] for at in group]) for group in groups], *self._keep_losses()]

    def _case_loss(self, cases: Sequence[Sequence[Tokens]]) -> Loss:
        """Each case is its reference, and then its texts."""
        parts = [row for rows in cases for row in rows[1:]], [rows[0] for rows in cases]
        texts, references = (self.head.anchor(self.head.batch(each), self.kept.base) for each in parts)
        return partial(self._output_loss, texts, references)

    def _output_loss(self, texts: Anchor, references: Anchor, run: Run) -> Tensor:
        after = texts.after(run).unflatten(0, (len(references.before), -1))
        left = after.var(dim=1).mean(dim=1) / self._gap
        moved = (after.mean(dim=1) - references.before).square().mean(dim=1) / self.unit
        return (_LOG_WEIGHT * (left + _LOG_FLOOR).log() + CENTRE_WEIGHT * moved).mean()

    def _keep_loss(self, anchor: Anchor, run: Run) -> Tensor:
        return _KEEP_WEIGHT * anchor.drift(run) / self.unit

    def damage(self, drift: float, moved: float) -> float:
        """Taking a name away rightly moves a text about as far as changing it does."""
        return _DRIFT_WEIGHT * drift + max(0.0, moved - self.base_disagreement)
