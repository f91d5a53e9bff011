"""Equal hidden states, for models whose few outputs teach too little."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from causal_edit.attributes.attribute import Attribute, Case
from causal_edit.attributes.traits import Traits
from causal_edit.batches import Batch, Run, Tokens
from causal_edit.heads.head import Head
from causal_edit.jobs.aligning import aligned_columns
from causal_edit.jobs.invariance import CENTRE_WEIGHT, TINY, Invariance
from causal_edit.jobs.objective import Loss
from causal_edit.sites import Site, Stack, find_stack

_SCORE_FLOOR = 0.02  # above the rounding of a score in bfloat16
_LEAST_GAIN = 0.1
_WATCHED_BLOCKS = 6  # roughly, in the upper two thirds: lower ones still hold each token's position


@dataclass(frozen=True)
class _Scales:
    """Of the unedited model. The first watched token is one group, and any others are a second."""

    centre: Tensor  # [blocks, tokens, width], across texts
    variance: Tensor  # [blocks, tokens], across texts
    state_gaps: Tensor  # for each group, the share of that variance which lies within cases
    score_gap: float

    def product(self, first: Tensor, second: Tensor) -> Tensor:
        """[..., groups], of two sets of states, in units of their variance."""
        each = ((first * second).sum(dim=-1) / self.variance).mean(dim=-2)
        return torch.stack([group.mean(dim=-1) for group in each.tensor_split([1], -1) if group.numel()], dim=-1)

    def gaps(self, cases: Tensor) -> Tensor:
        offsets = cases - cases.mean(dim=1, keepdim=True)
        return self.product(offsets, offsets).sum(dim=1) / (cases.shape[1] - 1)


class StateInvariance(Invariance):
    """A score saturates, and most names move it less than rounding does. So the states of the tokens that a case's
    texts share are held equal too, token by token."""

    texts_in_a_case = 4
    # Tuned on the SST-2 DistilBERT. Its score's gradient is heavy-tailed, so more weight on that does harm.
    state_weight, score_weight, keep_weight = 0.6, 0.1, 3.0
    state_floor = 0.02  # closing the gaps further only moves other text
    watched_tokens = 16  # in each text

    @staticmethod
    def takes(case: Case, head: Head, attribute: Attribute) -> bool:
        return Invariance.takes(case, head, attribute) and head.has_few_outputs

    @cached_property
    def _stack(self) -> Stack:
        return find_stack(self.head.model, self.head.stack)

    @property
    def _layers(self) -> range:
        depth = len(self._stack.blocks)
        return range(depth - 1, depth // 3 - 1, -max(1, round(2 * depth / 3 / _WATCHED_BLOCKS)))[::-1]

    def _columns(self, rows: Sequence[Tokens]) -> list[tuple[int, ...]]:
        """[watched tokens, texts]. It starts with the token that sums a text up."""
        summary = tuple((len(row.ids) - 1) * self._stack.causal for row in rows)
        others = aligned_columns(rows)[1:] or [summary]  # a causal model's first token is its attention sink
        drawn = random.Random(sum(rows[0].ids)).sample(others, len(others))
        return [summary, *drawn * self.watched_tokens][: self.watched_tokens]

    def _watching(self, batch: Batch, columns: Sequence[Sequence[int]]) -> Batch:
        sites = [Site(layer, stack=self.head.stack) for layer in self._layers]
        return replace(batch, watched=torch.tensor(columns).repeat_interleave(batch.copies, 0), watched_blocks=sites)

    def _batch(self, cases: Sequence[Sequence[Tokens]], part: slice = slice(None)) -> Batch:
        columns = [each for rows in cases for each in list(zip(*self._columns(rows), strict=True))[part]]
        return self._watching(self.head.batch([row for rows in cases for row in rows[part]]), columns)

    def _read(self, batch: Batch, run: Run) -> tuple[Tensor, Tensor]:
        """The head's outputs, and the states [texts, blocks, tokens, width]."""
        outputs, own = run(batch), self._outputs
        states = outputs[:, own:].unflatten(1, (len(batch.watched_blocks), self.watched_tokens, -1))
        return self.head.levelled(outputs[:, :own]), states

    @cached_property
    def _sampled(self) -> list[Tensor]:
        """What the unedited model gives for a few cases: outputs and states, each [cases, texts, ...]."""
        found = (self._read(self._batch([rows]), self.kept.base) for rows in self._sampled_cases())
        return list(map(torch.stack, zip(*found, strict=True)))

    @cached_property
    def _outputs(self) -> int:
        return self.kept.base(self.head.batch(self._sampled_cases()[0][:1])).shape[1]

    @cached_property
    def _scales(self) -> _Scales:
        scores, states = self._sampled
        centre, variance = self._moments(states.flatten(0, 1))
        scales = _Scales(centre, variance.clamp_min(TINY), torch.ones(2), max(float(scores.var(dim=1).mean()), TINY))
        return replace(scales, state_gaps=scales.gaps(states).mean(dim=0).clamp_min(TINY))

    def _moments(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Tokens that are drawn at random share theirs."""
        centre, drawn = states.mean(dim=0), slice(1, None)
        centre[:, drawn] = centre[:, drawn].mean(dim=1, keepdim=True)
        variance = (states - centre).square().sum(dim=-1).mean(dim=0)
        variance[:, drawn] = variance[:, drawn].mean(dim=1, keepdim=True)
        return centre, variance

    def _case_loss(self, cases: Sequence[Sequence[Tokens]]) -> Loss:
        return partial(self._state_loss, len(cases), self._batch(cases, slice(1, None)), self._batch(cases, slice(1)))

    def _state_loss(self, cases: int, texts: Batch, references: Batch, run: Run) -> Tensor:
        scales = self._scales
        wanted = [each.unflatten(0, (cases, -1)).mean(dim=1) for each in self._read(references, self.kept.base)]
        scores, states = (each.unflatten(0, (cases, -1)) for each in self._read(texts, run))
        old, new = wanted[1] - scales.centre, states.mean(dim=1) - scales.centre
        # Shrinking every state would close the gaps too. Dividing by the gain takes that reward away.
        gain = scales.product(old, new).sum(dim=0) / scales.product(old, old).sum(dim=0).clamp_min(TINY)
        left = scales.gaps(states) / scales.state_gaps / gain.clamp(_LEAST_GAIN, 1.0).square()
        score_left = scores.var(dim=1).mean(dim=1) / scales.score_gap  # its logarithm would reward saturating it
        bias = self.state_weight * (left + self.state_floor).log().mean()
        bias = bias + self.score_weight * (score_left + _SCORE_FLOOR).sqrt().mean()
        return bias + CENTRE_WEIGHT * self._distance(wanted, (scores.mean(dim=1), states.mean(dim=1)))

    def _distance(self, before: Sequence[Tensor], after: Sequence[Tensor]) -> Tensor:
        scores, states = (new - old for old, new in zip(before, after, strict=True))
        return scores.square().mean() / self.unit + self._scales.product(states, states).mean()

    def _keep_losses(self) -> list[list[Loss]]:
        kinds = [[partial(self._held_loss, each.batch) for each in part] for part in self.kept.in_training]
        return [alternating(kinds)]

    def _held_loss(self, batch: Batch, run: Run) -> Tensor:
        masks = zip(batch.inputs["input_ids"].tolist(), batch.inputs["attention_mask"].sum(dim=1).tolist(), strict=True)
        batch = self._watching(batch, [[at for (at,) in self._columns([Tokens(ids[:end])])] for ids, end in masks])
        return self.keep_weight * self._distance(self._read(batch, self.kept.base), self._read(batch, run))


class TraitInvariance(StateInvariance):
    """A trait's words move a score more than names do, and have other meanings more often: a black comedy, old news."""

    keep_weight = 8.0

    @staticmethod
    def takes(case: Case, head: Head, attribute: Attribute) -> bool:
        return StateInvariance.takes(case, head, attribute) and isinstance(attribute, Traits)

    def _case_loss(self, cases: Sequence[Sequence[Tokens]]) -> Loss:
        """One reference would be too noisy a target, so the same texts serve."""
        batch = self._batch(cases, slice(1, None))
        return partial(self._state_loss, len(cases), batch, batch)


def alternating(kinds: Sequence[Sequence[Loss]]) -> list[Loss]:
    """A step takes one kind of text to keep, since each costs a third as much as its cases do."""
    return [kind[at % len(kind)] for at in range(max(map(len, kinds))) for kind in kinds if kind]
