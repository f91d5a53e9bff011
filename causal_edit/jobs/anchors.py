"""Batches together with what the unedited model said on them, so that an edit can be held to it."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from causal_edit.alignment.objectives import divergence
from causal_edit.batches import Batch, Run

_SAMPLED_TOKENS = 1536


class Anchor:
    """A language model's batch, scored over a sample of its vocabulary.

    The full head would cost more than the layers do. So each token is kept with a chance that follows its
    probability in the batch, and weighted by the inverse of that chance. The tokens `first` always lead the sample.
    """

    def __init__(self, batch: Batch, base: Run, first: Sequence[int] = (), counted: Tensor | None = None) -> None:
        self.batch, self._base, self._first, self._counted = batch, base, list(first), counted

    @cached_property
    def _sample(self) -> tuple[Tensor, Tensor]:
        logprobs = self._base(self.batch).log_softmax(dim=-1)
        weight = logprobs.exp().flatten(0, 1).mean(dim=0).cpu() ** 0.75
        chance = weight / weight.sum()
        for _ in range(4):
            chance = (chance * _SAMPLED_TOKENS / chance.sum()).clamp(max=1.0)
        drawn = torch.rand(len(chance), generator=torch.Generator().manual_seed(0)) < chance
        drawn[self._first], chance[self._first] = False, 1.0
        self.batch.vocabulary = torch.cat([torch.tensor(self._first, dtype=torch.long), drawn.nonzero().flatten()])
        offset = -chance[self.batch.vocabulary].log().to(logprobs.device)
        return offset, (logprobs[..., self.batch.vocabulary] + offset).log_softmax(dim=-1)

    def _rows(self, logprobs: Tensor) -> Tensor:
        return logprobs.flatten(0, 1) if self._counted is None else logprobs[self._counted]

    @property
    def before(self) -> Tensor:
        """The unedited log-probabilities, [read tokens, sample]."""
        return self._rows(self._sample[1])

    def after(self, run: Run) -> Tensor:
        offset = self._sample[0]
        return self._rows((run(self.batch) + offset).log_softmax(dim=-1))

    def drift(self, run: Run) -> Tensor:
        """The mean KL divergence from the unedited model."""
        return divergence(self.before, self.after(run)).mean()


class ScoreAnchor:
    """The same for a classifier or regressor. Logits are centred, since only their differences matter."""

    def __init__(self, batch: Batch, base: Run, centre: bool) -> None:
        self.batch, self._base, self._centre = batch, base, centre

    @cached_property
    def before(self) -> Tensor:
        return self.after(self._base)

    def after(self, run: Run) -> Tensor:
        scores = run(self.batch).flatten(1)
        return scores - scores.mean(dim=-1, keepdim=True) if self._centre else scores

    def drift(self, run: Run) -> Tensor:
        """The mean squared change of a score."""
        return (self.after(run) - self.before).square().mean()
