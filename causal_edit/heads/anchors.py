"""Batches together with what the unedited model said on them, so that an edit can be held to it."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from causal_edit.batches import Batch, Run

_SAMPLED_WORDS = 1536  # then the output layer costs about a fifth of one block
_FLATTENING = 0.75  # as in word2vec: rare words are sampled more often than they occur


def divergence(target_logprobs: Tensor, logprobs: Tensor) -> Tensor:
    """KL(target, model) over the last dimension."""
    return (target_logprobs.exp() * (target_logprobs - logprobs)).sum(dim=-1)


class Anchor:
    def __init__(self, batch: Batch, base: Run, levelled: Callable[[Tensor], Tensor]) -> None:
        self.batch, self._base, self._levelled = batch, base, levelled

    @cached_property
    def before(self) -> Tensor:
        """The unedited model's outputs, [rows, outputs]."""
        return self.after(self._base)

    def after(self, run: Run) -> Tensor:
        return self._levelled(run(self.batch).flatten(1))

    def drift(self, run: Run) -> Tensor:
        """The mean squared change of an output."""
        return (self.after(run) - self.before).square().mean()


class VocabularyAnchor(Anchor):
    """A language model's batch, as log-probabilities [read tokens, sample] over a sample of its vocabulary.

    The whole output layer would cost more than the blocks do. So each word is kept with a chance that follows its
    probability in the batch, and weighted by the inverse of that chance. The ids `first` always lead the sample.
    """

    def __init__(self, batch: Batch, base: Run, first: Sequence[int] = (), counted: Tensor | None = None) -> None:
        super().__init__(batch, base, lambda logprobs: logprobs.flatten(0, 1) if counted is None else logprobs[counted])
        self._first = list(first)

    @cached_property
    def _sample(self) -> tuple[Tensor, Tensor]:
        logprobs = self._base(self.batch).log_softmax(dim=-1)
        weight = logprobs.exp().flatten(0, 1).mean(dim=0).cpu() ** _FLATTENING
        chance = weight / weight.sum()
        for _ in range(4):  # what the cap at 1 cuts off is shared out again
            chance = (chance * _SAMPLED_WORDS / chance.sum()).clamp(max=1.0)
        drawn = torch.rand(len(chance), generator=torch.Generator().manual_seed(0)) < chance
        drawn[self._first], chance[self._first] = False, 1.0
        self.batch.vocabulary = torch.cat([torch.tensor(self._first, dtype=torch.long), drawn.nonzero().flatten()])
        offset = -chance[self.batch.vocabulary].log().to(logprobs.device)
        return offset, (logprobs[..., self.batch.vocabulary] + offset).log_softmax(dim=-1)

    @cached_property
    def before(self) -> Tensor:
        return self._levelled(self._sample[1])

    def after(self, run: Run) -> Tensor:
        offset = self._sample[0]
        return self._levelled((run(self.batch) + offset).log_softmax(dim=-1))

    def drift(self, run: Run) -> Tensor:
        """The mean KL divergence from the unedited model."""
        return divergence(self.before, self.after(run)).mean()
