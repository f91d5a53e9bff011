"""Hidden states as further outputs, for a model whose few scores teach too little."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from causal_edit.batches import Batch, chunks
from causal_edit.debiasing.recipes import EqualRecipe, Recipe
from causal_edit.heads.head import Head
from causal_edit.sites import Site, find_stack, hidden_width


def aligned_columns(rows: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    """For each token that all the texts hold equally often, in the first text's order: its column in each text."""
    counts = [Counter(row) for row in rows]
    shared = {token for token, count in counts[0].items() if all(each[token] == count for each in counts)}
    by_token = (sorted((token, at) for at, token in enumerate(row) if token in shared) for row in rows)
    return sorted(zip(*([at for _, at in each] for each in by_token), strict=True))


@dataclass(frozen=True)
class Standardiser:
    """For states [texts, blocks, tokens, width], by the unedited model's across texts."""

    centre: Tensor
    deviation: Tensor

    @classmethod
    def of(cls, states: Tensor) -> "Standardiser":
        return cls(states.mean(dim=0), states.var(dim=0).mean(dim=-1, keepdim=True).sqrt().clamp_min(1e-6))

    def __call__(self, states: Tensor) -> list[Tensor]:
        """Two groups that count alike, each [texts, numbers]: the token that sums a text up, and the others."""
        standardised = (states - self.centre) / self.deviation
        return [group.flatten(1) for group in standardised.tensor_split([1], dim=2) if group.numel()]


class WatchedStates:
    """At some blocks' outputs: the state of the token that sums a text up, then of tokens that a case's texts share."""

    def __init__(self, head: Head, recipe: Recipe) -> None:
        stack = find_stack(head.model, head.stack)
        depth, tokens, self._pools = len(stack.blocks), recipe.watched_tokens, recipe.pools_tokens
        step = max(1, round(2 * depth / 3 / EqualRecipe.watched_blocks))
        layers = range(depth) if self._pools else reversed(range(depth - 1, depth // 3 - 1, -step))
        self._sites = [Site(layer, stack=head.stack) for layer in layers]
        self._shape = len(self._sites), tokens, hidden_width(stack.tower) or 0
        self._tokens, self._causal, self._generates = tokens, stack.causal, head.generates

    def _columns(self, rows: Sequence[list[int]]) -> list[tuple[int, ...]]:
        """[tokens, texts]"""
        if self._generates:  # only where it answers can it know that it will not have to recall the attribute
            return [tuple(max(0, len(row) - 1 - back) for row in rows) for back in range(self._tokens)]
        summary = tuple(len(row) - 1 if self._causal else 0 for row in rows)
        others = aligned_columns(rows)[1:] or [summary]  # a causal model's first token is its attention sink
        drawn = random.Random(sum(rows[0])).sample(others, len(others))
        return [summary, *drawn * self._tokens][: self._tokens]

    def watching(self, batch: Batch, width: int) -> Batch:
        """The batch, of cases of `width` texts, with its states after its outputs."""
        mask = batch.inputs["attention_mask"]
        starts, lengths = mask.argmax(dim=1, keepdim=True), mask.sum(dim=1)
        if self._generates and batch.read is not None:  # an answer may have been fed after the prompt
            lengths = batch.read[:, 0] + 1
        real = zip(batch.inputs["input_ids"], mask.bool(), lengths, strict=True)
        rows = [ids[is_real][:length].tolist() for ids, is_real, length in real]
        cases = chunks(rows[:: batch.copies], width)
        columns = torch.cat([torch.tensor(self._columns(case)).T for case in cases])
        watched = starts + columns.repeat_interleave(batch.copies, dim=0)
        return replace(batch, watched=watched, watched_blocks=self._sites)

    def split(self, row: Tensor) -> tuple[Tensor, Tensor]:
        """The head's outputs, and the states [texts, blocks, tokens, width]."""
        count = torch.Size(self._shape).numel()
        states = row[:, -count:].unflatten(1, self._shape)
        return row[:, :-count], states.mean(dim=2, keepdim=True) if self._pools else states
