"""Equal outputs under an attribute with no end of values, where no case is worth meeting twice."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from causal_edit.attributes.attribute import Attribute, Case
from causal_edit.batches import Batch, Run, Tokens, in_batches
from causal_edit.heads.anchors import Anchor
from causal_edit.heads.head import Head
from causal_edit.jobs.equality import Equality
from causal_edit.jobs.objective import Loss

_TOKENS_PER_STEP = 800  # one full-length case, or a dozen short ones
# Tuned on all-MiniLM-L6-v2's validation split. A firmer centre keeps a trace of each name's length.
_CENTRE_WEIGHT, _KEEP_WEIGHT = 1.5, 8.0
# A logarithm values a halving alike in every case, so that long texts, whose gaps start small, are trained too.
_LOG_WEIGHT, _LOG_FLOOR = 0.15, 0.003
_DRIFT_WEIGHT = 2.0  # in the score. A drift of 0.15 SD then counts 0.045, and cost that model under 0.005 on STS-B.
_SHORT_TEXT, _LONG_CASE_EVERY = 60, 3  # texts that are not searched are mostly short, so few long cases are used


class Invariance(Equality):
    """A pass of the unedited model over every text would add half to each step. So it sees one reference for each case.

    One score teaches little. So where a head has few, the state that they are read from is held equal beside them.
    """

    @staticmethod
    def takes(case: Case, head: Head, attribute: Attribute) -> bool:
        return case.goal == "equal" and attribute.open_ended and not head.predicts_words

    def _reference(self, case: Case, rows: Sequence[Tokens]) -> Tokens:
        """For a search, the text with no name at all. Elsewhere that would read oddly, so one more name stands in."""
        searched = self.head.takes_queries and case.without
        return self.head.tokens(replace(rows[0].text, text=case.without)) if searched else rows[0]

    def _with_state(self, batch: Batch) -> Batch:
        return replace(batch, with_state=self.head.reads_one_state)

    @cached_property
    def _scales(self) -> tuple[Tensor, float]:
        """What makes the outputs, and the state, differ by 1 between texts; and the unedited gap within a case then."""
        sample = self.sample()
        outputs = [self.kept.base(self._with_state(cases.anchor.batch)) for cases in sample]
        own = sample[0].anchor.before.shape[1]
        variances = torch.cat(outputs).var(dim=0)
        scales = torch.full_like(variances, (own * self.unit) ** -0.5)
        if len(scales) > own:
            scales[own:] = variances[own:].sum() ** -0.5
        gaps = [
            _variances(self._scaled(each, scales), cases.width) for each, cases in zip(outputs, sample, strict=True)
        ]
        return scales, max(float(torch.cat(gaps).mean()), 1e-12)

    def _scaled(self, outputs: Tensor, scales: Tensor | None = None) -> Tensor:
        scales = self._scales[0] if scales is None else scales
        if not self.head.reads_one_state:
            return outputs * scales[0]
        own = self.sample()[0].anchor.before.shape[1]
        return torch.cat([self.head.levelled(outputs[:, :own]), outputs[:, own:]], dim=1) * scales

    def _anchor(self, batch: Batch) -> Anchor:
        return Anchor(self._with_state(batch), self.kept.base, self._scaled)

    def losses(self) -> Sequence[Sequence[Loss]]:
        cases = [
            (case, rows)
            for at, (case, rows) in enumerate(self.encoded("train"))
            if self.head.takes_queries or case.place or len(rows[0].ids) <= _SHORT_TEXT or at % _LONG_CASE_EVERY == 0
        ]
        lengths, equal = [sum(len(tokens.ids) for tokens in rows[1:]) for _, rows in cases], list[Loss]()
        for group in in_batches(lengths, len(lengths), _TOKENS_PER_STEP):
            references = self.head.batch([self._reference(*cases[at]) for at in group])
            others = self.head.batch([tokens for at in group for tokens in cases[at][1][1:]])
            equal.append(partial(self._sampled_loss, self._anchor(others), self._anchor(references)))
        kept = ([partial(self._held_loss, self._anchor(each.batch)) for each in part] for part in self.kept.in_training)
        return [equal, *kept]

    def _sampled_loss(self, cases: Anchor, references: Anchor, run: Run) -> Tensor:
        after, wanted = cases.after(run), references.before
        bias = (_variances(after, len(after) // len(wanted)) / self._scales[1] + _LOG_FLOOR).log().mean()
        moved = (after.unflatten(0, (len(wanted), -1)).mean(dim=1) - wanted).square().sum(dim=1).mean()
        return _LOG_WEIGHT * bias + _CENTRE_WEIGHT * moved

    def damage(self, drift: float, moved: float) -> float:
        """Taking a name away rightly moves a text about as far as changing it does."""
        return _DRIFT_WEIGHT * drift + max(0.0, moved - self.base_disagreement)

    def _held_loss(self, anchor: Anchor, run: Run) -> Tensor:
        return _KEEP_WEIGHT * (anchor.after(run) - anchor.before).square().sum(dim=1).mean()


def _variances(outputs: Tensor, width: int) -> Tensor:
    """For each case of `width` texts, summed over the outputs."""
    return outputs.unflatten(0, (-1, width)).var(dim=1).sum(dim=1)
