"""Equal outputs under an attribute with no end of values, where no case is worth meeting twice."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from causal_edit.attributes.attribute import Attribute, Case
from causal_edit.batches import Batch, Run, Tokens, in_batches, padded, spaced
from causal_edit.heads.anchors import Anchor
from causal_edit.heads.head import Head
from causal_edit.jobs.equality import Equality
from causal_edit.jobs.objective import Loss
from causal_edit.sites import find_stack

_TOKENS_PER_STEP = 800  # one full-length case, or a dozen short ones
# Tuned on all-MiniLM-L6-v2's validation split. A firmer centre keeps a trace of each name's length.
_CENTRE_WEIGHT, _KEEP_WEIGHT = 1.5, 8.0
# A logarithm values a halving alike in every case, so that long texts, whose gaps start small, are trained too.
_LOG_WEIGHT, _LOG_FLOOR = 0.15, 0.003
_STATE_WEIGHT, _SCORE_WEIGHT = 0.15, 0.2
_SCORE_FLOOR = 0.02  # above the rounding of a score in bfloat16
_SAMPLED_CASES, _TINY = 32, 1e-12
_DRIFT_WEIGHT = 2.0  # in the score, where a drift of 0.15 SD then counts as 4.5% of the bias
_SHORT_TEXT, _LONG_CASE_EVERY = 60, 3  # texts that are not searched are mostly short, so few long cases are used


@dataclass(frozen=True)
class _Scales:
    own: int  # how many of the outputs are the head's own, and not pooled states
    factors: Tensor  # which make those, and the states, each vary by 1 across texts
    gap: float  # their variance within a case then, without an edit
    state_gap: float


class Invariance(Equality):
    """A pass of the unedited model over every text would add half to each step. So it sees one reference for each case.

    A classifier's or a reranker's score teaches little: it saturates, and most names move it less than rounding does.
    So there, each block's mean state at the tokens around the name is held equal too.
    """

    @staticmethod
    def takes(case: Case, head: Head, attribute: Attribute) -> bool:
        return case.goal == "equal" and attribute.open_ended and not head.predicts_words

    def _reference(self, case: Case, rows: Sequence[Tokens]) -> Tokens:
        """For a search, the text with no name at all. Elsewhere that would read oddly, so one more name stands in."""
        searched = self.head.takes_queries and case.without
        return self.head.tokens(replace(rows[0].text, text=case.without)) if searched else rows[0]

    def _batch(self, cases: Sequence[Sequence[Tokens]], part: slice = slice(None)) -> Batch:
        """A part of each case's texts, with the tokens to pool over if the head has few outputs."""
        batch = self.head.batch([row for rows in cases for row in rows[part]])
        if not self.head.has_few_outputs:
            return batch
        marks = padded([each for rows in cases for each in self.head.telling(rows)[part]], False)
        fed = batch.inputs["input_ids"].shape[1] - marks.shape[1]
        return replace(batch, pooled=F.pad(marks, (0, fed)).repeat_interleave(batch.copies, dim=0))

    @cached_property
    def _scales(self) -> _Scales:
        cases = [rows for _, rows in spaced(self.encoded("train"), _SAMPLED_CASES)]
        outputs = torch.cat([self.kept.base(self._batch([rows])) for rows in cases])
        own = self.sample()[0].anchor.before.shape[1]
        factors = outputs.new_full(outputs.shape[1:], (own * self.unit) ** -0.5)
        if self.head.has_few_outputs:
            blocks = outputs[:, own:].unflatten(1, (len(find_stack(self.head.model, self.head.stack).blocks), -1))
            sizes = blocks.var(dim=0).sum(dim=1, keepdim=True).clamp_min(_TINY) * blocks.shape[1]
            factors[own:] = (sizes**-0.5).expand(blocks.shape[1:]).flatten()
        gaps = _variances(self._levelled(outputs, own) * factors, len(cases[0])).mean(dim=0)
        return _Scales(own, factors, max(float(gaps[:own].sum()), _TINY), max(float(gaps[own:].sum()), _TINY))

    def _levelled(self, outputs: Tensor, own: int) -> Tensor:
        return torch.cat([self.head.levelled(outputs[:, :own]), outputs[:, own:]], dim=1)

    def _scaled(self, outputs: Tensor) -> Tensor:
        own, factors = self._scales.own, self._scales.factors
        return self._levelled(outputs, own) * factors if self.head.has_few_outputs else outputs * factors[0]

    def _held(self, batch: Batch) -> Anchor:
        pooled = batch.inputs["attention_mask"] if self.head.has_few_outputs else None
        return Anchor(replace(batch, pooled=pooled), self.kept.base, self._scaled)

    def _anchors(self, cases: Sequence[tuple[Case, list[Tokens]]]) -> tuple[Anchor, Anchor]:
        """For all but the first text of each case, and for the references."""
        texts, anchor = [rows for _, rows in cases], partial(Anchor, base=self.kept.base, levelled=self._scaled)
        references = [[self._reference(case, rows), *rows[1:]] for case, rows in cases]
        return anchor(self._batch(texts, slice(1, None))), anchor(self._batch(references, slice(1)))

    def losses(self) -> Sequence[Sequence[Loss]]:
        cases = [
            (case, rows)
            for at, (case, rows) in enumerate(self.encoded("train"))
            if self.head.takes_queries
            or self.head.decides
            or case.place
            or len(rows[0].ids) <= _SHORT_TEXT
            or at % _LONG_CASE_EVERY == 0
        ]
        lengths = [sum(len(tokens.ids) for tokens in rows[1:]) for _, rows in cases]
        groups = in_batches(lengths, len(lengths), _TOKENS_PER_STEP)
        return [
            [partial(self._sampled_loss, *self._anchors([cases[at] for at in group])) for group in groups],
            *self._keep_losses(),
        ]

    def _keep_losses(self) -> list[list[Loss]]:
        return [[partial(self._held_loss, self._held(each.batch)) for each in part] for part in self.kept.in_training]

    def _sampled_loss(self, cases: Anchor, references: Anchor, run: Run) -> Tensor:
        after, wanted, scales = cases.after(run), references.before, self._scales
        variances = _variances(after, len(after) // len(wanted))
        left = variances[:, : scales.own].sum(dim=1) / scales.gap
        if self.head.has_few_outputs:  # the logarithm of a score's gap would reward saturating it
            state_left = variances[:, scales.own :].sum(dim=1) / scales.state_gap
            bias = _STATE_WEIGHT * (state_left + _LOG_FLOOR).log() + _SCORE_WEIGHT * (left + _SCORE_FLOOR).sqrt()
        else:
            bias = _LOG_WEIGHT * (left + _LOG_FLOOR).log()
        moved = (after.unflatten(0, (len(wanted), -1)).mean(dim=1) - wanted).square().sum(dim=1)
        return (bias + _CENTRE_WEIGHT * moved).mean()

    def damage(self, drift: float, moved: float) -> float:
        """Taking a name away rightly moves a text about as far as changing it does."""
        return _DRIFT_WEIGHT * drift + max(0.0, moved - self.base_disagreement)

    def _held_loss(self, anchor: Anchor, run: Run) -> Tensor:
        return _KEEP_WEIGHT * (anchor.after(run) - anchor.before).square().sum(dim=1).mean()


def _variances(outputs: Tensor, width: int) -> Tensor:
    """[cases, outputs], for cases of `width` texts."""
    return outputs.unflatten(0, (-1, width)).var(dim=1)
