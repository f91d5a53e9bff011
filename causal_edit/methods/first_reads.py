"""A closed-form start for what a low-rank term reads. From a random one, many steps go on finding these directions."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from causal_edit.batches import Batch, Tokens, in_batches, spaced
from causal_edit.engine.subspaces import Whitener, principal_directions
from causal_edit.jobs.aligning import aligned_columns
from causal_edit.jobs.equality import Equality
from causal_edit.jobs.job import Job
from causal_edit.sites import Site

_SAMPLED_TOKENS, _FEWEST_PAIRS = 4000, 4
_TOKENS_PER_BATCH, _MOST_SHARED_TOKENS = 800, 48  # the latter for each pair
_READS_FOR_EACH_OF_OWN = 5  # a few directions spot the attribute's words, and most follow what those do to the rest
_TINY = 1e-3


@dataclass(frozen=True)
class _Pairs:
    """A batch of pairs of texts. Tokens are numbered through all of its rows."""

    batch: Batch
    own: list[int]  # those that only one text of a pair holds
    first: list[int]  # those that both hold, in the first text
    second: list[int]

    @classmethod
    def of(cls, job: Job, pairs: Sequence[Sequence[Tokens]]) -> "_Pairs":
        batch = job.head.batch([row for pair in pairs for row in pair])
        found, stride = cls(batch, [], [], []), batch.copies * batch.inputs["input_ids"].shape[1]
        for number, pair in enumerate(pairs):
            shared = spaced(aligned_columns(pair), _MOST_SHARED_TOKENS)
            for side, numbers in enumerate((found.first, found.second)):
                start, other = (2 * number + side) * stride, set(pair[1 - side].ids)
                numbers.extend(start + columns[side] for columns in shared)
                found.own.extend(start + at for at, token in enumerate(pair[side].ids) if token not in other)
        return found


class FirstReads:
    def __init__(self, job: Job, objective: Equality) -> None:
        pairs, self._job = [rows[:2] for _, rows in objective.encoded("train")], job
        typical = sum(len(row.ids) for pair in pairs for row in pair) / len(pairs)
        pairs = spaced(pairs, max(_FEWEST_PAIRS, job.settings.scaled(round(_SAMPLED_TOKENS / typical))))
        groups = in_batches([2 * len(pair[0].ids) for pair in pairs], len(pairs), _TOKENS_PER_BATCH)
        self._pairs = [_Pairs.of(job, [pairs[at] for at in group]) for group in groups]

    def at(self, sites: Sequence[Site], whiteners: Sequence[Whitener], rank: int) -> list[Tensor]:
        """For each site, up to `rank` whitened directions [d, k]: the main ones of the attribute's own tokens, and of
        the differences that those make at the other tokens."""
        own, differences = ([list[Tensor]() for _ in sites] for _ in range(2))
        for pairs in self._pairs:
            for at, hidden in enumerate(self._job.runner.record(pairs.batch, sites)):
                tokens = hidden.flatten(0, -2)
                own[at].append(tokens[pairs.own].float())
                differences[at].append(tokens[pairs.first].float() - tokens[pairs.second].float())
        count = rank // _READS_FOR_EACH_OF_OWN
        return [
            torch.cat([_main_directions(words, whitener, count), _main_directions(rest, whitener, rank - count)], dim=1)
            for words, rest, whitener in zip(own, differences, whiteners, strict=True)
        ]


def _main_directions(parts: list[Tensor], whitener: Whitener, count: int) -> Tensor:
    rows = whitener.power(torch.cat(parts).to(whitener.mean).T, -0.5).T
    if not count or not rows.any():
        return torch.zeros(rows.shape[1], 0)
    return principal_directions(rows / rows.norm(dim=1, keepdim=True).clamp_min(_TINY).sqrt(), count)[0]
