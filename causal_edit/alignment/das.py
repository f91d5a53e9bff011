"""Distributed alignment search (section 5.2.2): train an orthonormal basis by interchange interventions."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Integral

import torch
from torch import Tensor

from causal_edit.alignment.interchanges import Contrasts, Interchanges, Projection, projection
from causal_edit.alignment.matching import Where
from causal_edit.alignment.task import Task
from causal_edit.engine.loop import LossTerm, optimise, visit
from causal_edit.engine.subspaces import completed, orthonormal, principal_directions
from causal_edit.errors import CausalEditError
from causal_edit.patches.record import Subspace
from causal_edit.positions import Positions
from causal_edit.sites import Site

Bases = dict[str, Tensor]
_MOST_CLASSES = 64  # past this, too few examples are sampled of each for a difference of means
# Adam moves every entry by about the learning rate, so this is the angle that a column turns in one step.
_TURN_PER_STEP = 0.15


def mean_directions(contrasts: Contrasts, rank: int) -> Tensor:
    """Up to `rank` directions between class means. A variable with very many values has none."""
    if len(contrasts.names) > _MOST_CLASSES:
        return contrasts.differences.new_zeros(contrasts.differences.shape[1], 0)
    return principal_directions(contrasts.mean_differences(), min(rank, max(1, len(contrasts.names) - 1)))[0]


def closed_form_start(contrasts: Contrasts, rank: int, seed: int) -> Tensor:
    """The difference of class means, then the main directions of what that leaves."""
    means = mean_directions(contrasts, rank)
    rest = contrasts.differences - contrasts.differences @ means @ means.T
    more = principal_directions(rest, rank - means.shape[1], seed)[0] if means.shape[1] < rank else means[:, :0]
    return completed(torch.cat([means, more], dim=1), rank, seed)


def in_blocks(matrix: Tensor, ranks: Mapping[str, int]) -> Bases:
    """One orthonormal basis, cut into a block for each variable."""
    return dict(zip(ranks, orthonormal(matrix).split(list(ranks.values()), dim=1), strict=True))


def projections(bases: Mapping[str, Tensor]) -> dict[str, Projection]:
    return {variable: projection(basis) for variable, basis in bases.items()}


def ranks_for(task: Task, rank: int | Mapping[str, int]) -> dict[str, int]:
    if not all(isinstance(each, Integral) for each in (rank.values() if isinstance(rank, Mapping) else [rank])):
        raise CausalEditError(f"A rank is a whole number, or a dict with one for each variable, not {rank!r}.")
    if not isinstance(rank, Mapping):
        return dict.fromkeys(task.variables, rank)
    if set(rank) != set(task.variables):
        raise CausalEditError(f"Give one rank for each of the task's variables: {', '.join(task.variables)}.")
    return {variable: rank[variable] for variable in task.variables}


def turning_rate(width: int) -> float:
    return _TURN_PER_STEP / width**0.5


@dataclass(frozen=True)
class Search:
    """DAS at one site and one choice of positions."""

    data: Interchanges
    site: Site
    where: Where
    seed: int = 0

    def start(self, ranks: Mapping[str, int]) -> Bases:
        width = self.data.width(self.site)
        if min(ranks.values()) < 1 or sum(ranks.values()) > width:
            raise CausalEditError(f"Ranks must be 1 or more, and {width} at most in all: the width at {self.site}.")
        starts = [
            closed_form_start(self.data.contrasts(variable, self.site, self.where), rank, self.seed + number)
            for number, (variable, rank) in enumerate(ranks.items())
        ]
        return in_blocks(torch.cat(starts, dim=1), ranks)

    def loss(self, step: int, swapped: Mapping[str, Projection]) -> Tensor:
        groups = self.data.groups("train")
        return self.data.loss(groups[visit(len(groups), step, self.seed)], self.site, self.where, swapped)

    def train(self, start: Mapping[str, Tensor], steps: int) -> Bases:
        ranks = {variable: basis.shape[1] for variable, basis in start.items()}
        matrix = torch.cat(list(start.values()), dim=1).to(self.data.runner.device)

        def loss(step: int) -> Tensor:
            return self.loss(step, projections(in_blocks(matrix, ranks)))

        def terms(step: int) -> list[LossTerm]:
            return [partial(loss, step)]

        optimise([([matrix], turning_rate(len(matrix)))], terms, steps, f"DAS at {self.site}")
        return in_blocks(matrix.cpu(), ranks)

    def subspace(self, variable: str, basis: Tensor, positions: Positions) -> Subspace:
        contrasts = self.data.contrasts(variable, self.site, self.where)
        classes = tuple(map(str, contrasts.names))
        return Subspace(variable, self.site, positions, basis, classes, contrasts.class_means() @ basis)
