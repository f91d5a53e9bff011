"""Learned interventions (section 5.3.2): clamps trained as they will ship, to cut the bias and change little else."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from causal_edit.batches import Batch, spaced
from causal_edit.edits import Clamp, frozen_edit
from causal_edit.engine.loop import Checkpoint, Group, Term, optimise, visit
from causal_edit.engine.prefixes import prefix_length
from causal_edit.engine.processes import ALONE, Processes
from causal_edit.engine.runner import Runner
from causal_edit.engine.subspaces import Whitener, gaussian, orthonormal
from causal_edit.jobs.problem import Problem
from causal_edit.positions import Positions
from causal_edit.sites import Site

# Learning rates, in whitened units, so that they suit any model.
_TURN_RATE, _READ_RATE, _WRITE_RATE, _VALUE_RATE = 0.1, 0.07, 0.2, 0.1
_FIRST_READ, _FIRST_WRITE = 0.1, 3.0
_QUIET_WEIGHT = 40.0


def activations(runner: Runner, batches: Sequence[Batch], sites: Sequence[Site], positions: Positions) -> list[Tensor]:
    """For each site, [tokens, d]: the activations at the real tokens that `positions` picks."""
    rows: list[list[Tensor]] = [[] for _ in sites]
    for batch in batches:
        mask = batch.inputs["attention_mask"] > 0
        if runner.kind == "causal":  # a chat's opening, counted in every row, would outweigh the text
            mask[1:, : prefix_length(batch, [])[0]] = False
        picked = runner.token_mask(batch, positions)
        for found, hidden in zip(rows, runner.record(batch, sites), strict=True):
            found.append(hidden[mask if picked is None else mask & picked].float().to(runner.device))
    return [torch.cat(found) for found in rows]


def _ordinary_batches(problem: Problem) -> list[Batch]:
    return [anchor.batch for part in problem.held_in_training() for anchor in spaced(part, 24)]


def whiteners(runner: Runner, problem: Problem, sites: Sequence[Site], positions: Positions) -> list[Whitener]:
    batches = problem.prompts() + _ordinary_batches(problem)
    return [Whitener.fit(rows) for rows in activations(runner, batches, sites, positions)]


class Orthogonal:
    """The thesis's form: `write` is the transpose of an orthonormal `read`. Basis and value are trained together."""

    def __init__(self, start: Clamp, whitener: Whitener) -> None:
        self.start, self.whitener = frozen_edit(start, whitener.mean.device), whitener
        self.turn = torch.zeros_like(self.start.read)
        self.shift = torch.zeros_like(self.start.value)
        self.spread = whitener.power(self.start.read, 0.5).norm(dim=0)
        # The value follows the mean activation as the basis turns.
        self.offset = self.start.value - whitener.mean @ self.start.read

    def groups(self) -> list[Group]:
        return [([self.turn], _TURN_RATE / len(self.turn) ** 0.5), ([self.shift], _VALUE_RATE)]

    def clamp(self) -> Clamp:
        basis = orthonormal(self.start.read + self.whitener.floor * self.whitener.power(self.turn, -0.5))
        value = self.whitener.mean @ basis + self.offset + self.spread * self.shift
        return replace(self.start, read=basis, write=basis.T, value=value)


class Oblique:
    """Separate read and write directions, which can read an assumption and leave a statement alone.

    It starts by writing along `direction` and reading almost nothing. A larger random start would never be wholly
    unlearned, and would fire on text unlike the training text.
    """

    def __init__(
        self,
        site: Site,
        positions: Positions,
        rank: int,
        whitener: Whitener,
        direction: Tensor,
        seed: int,
        *,
        zero_value: bool = False,
    ) -> None:
        self.site, self.positions, self.whitener, self.zero_value = site, positions, whitener, zero_value
        device = whitener.mean.device
        self.read = _FIRST_READ * orthonormal(gaussian(len(whitener.mean), rank, seed=seed)).to(device)
        self.write = torch.zeros_like(self.read)
        self.write[:, :1] = _FIRST_WRITE * direction.to(device)
        self.shift = torch.zeros(rank, device=device)

    def groups(self) -> list[Group]:
        scale = len(self.read) ** -0.5
        return [([self.read], _READ_RATE * scale), ([self.write], _WRITE_RATE * scale), ([self.shift], _VALUE_RATE)]

    def clamp(self) -> Clamp:
        read, mean = self.whitener.power(self.read, -0.5), self.whitener.mean
        if self.zero_value:
            # With no bias to fold a value into, the mean activation must read as the value instead.
            level = self.whitener.power(mean.unsqueeze(1), -1.0)
            read = read - level * (mean @ read + self.shift) / (1 + mean @ level)
        value = torch.zeros_like(self.shift) if self.zero_value else mean @ read + self.shift
        return Clamp(self.site, read, self.whitener.floor * self.write.T, value, self.positions)


def learn(
    runner: Runner,
    problem: Problem,
    forms: Sequence[Orthogonal | Oblique],
    steps: int,
    seed: int,
    *,
    ranks: Processes = ALONE,
    checkpoint: Checkpoint | None = None,
) -> list[Clamp]:
    losses = problem.losses()

    def term(loss: Callable) -> Tensor:
        edits = [form.clamp() for form in forms]

        # A classifier's gaps can be as small as the rounding error.
        with runner.rounded(problem.kind in ("causal", "masked")):
            return loss(partial(runner.run, edits=edits))

    starts = [form.clamp() for form in forms]
    pools = activations(runner, _ordinary_batches(problem), [start.site for start in starts], starts[0].positions)

    def loudness() -> Tensor:
        """The edits' size on ordinary tokens. It needs no forward pass, so it sees all of them at every step."""
        sizes = []
        for form, pool in zip(forms, pools, strict=True):
            edit = form.clamp()
            moves = edit.value - pool @ edit.read
            squared = ((moves @ (edit.write @ edit.write.T)) * moves).sum(dim=-1)
            sizes.append((squared / form.whitener.floor**2 / pool.shape[1]).mean())
        return _QUIET_WEIGHT * torch.stack(sizes).sum()

    def terms(step: int) -> list[Term]:
        batches: list[Term] = [partial(term, part[visit(len(part), step, seed)]) for part in losses]
        # An orthogonal clamp cannot be quiet: it must move every token to its value.
        return [*batches, loudness] if isinstance(forms[0], Oblique) else batches

    groups = [(tensors, rate * problem.pace) for form in forms for tensors, rate in form.groups()]
    optimise(groups, terms, steps, "Learning the intervention", ranks=ranks, checkpoint=checkpoint)
    return [frozen_edit(form.clamp()) for form in forms]
