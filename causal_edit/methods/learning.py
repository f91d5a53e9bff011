"""Training edits as they will ship, to cut the bias and change little else (section 5.3.2)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from causal_edit.edits import Clamp, Delta
from causal_edit.engine.loop import Rated, Term, optimise, visit
from causal_edit.engine.processes import Processes
from causal_edit.engine.trials import Trial
from causal_edit.jobs.objective import Loss
from causal_edit.methods.method import Contest, Plan

VALUE_RATE = 0.1  # for a clamp's value, in standard deviations of its coordinate


def _detached(edits: Sequence[Clamp | Delta]) -> tuple[list[Clamp | Delta], Term]:
    """Edits that all of a step's losses share, and a last term that carries their gradients to the parameters."""
    pairs: list[tuple[Tensor, Tensor]] = []

    def leaf(tensor: Tensor) -> Any:
        pairs.append((tensor, tensor.detach().requires_grad_(tensor.requires_grad)))
        return pairs[-1][1]

    def carry_back() -> Tensor:
        if reached := [(tensor, each.grad) for tensor, each in pairs if each.grad is not None]:
            torch.autograd.backward([tensor for tensor, _ in reached], [gradient for _, gradient in reached])
        return torch.zeros(())

    return [edit.with_tensors(leaf) for edit in edits], carry_back


def learn(
    contest: Contest,
    plan: Plan,
    processes: Processes,
    parameters: Sequence[Rated],
    edits: Callable[[], Sequence[Clamp | Delta]],
    penalties: Sequence[Term] = (),
    rounded: bool = False,
) -> None:
    """Train `parameters` in place, on the job's losses under the `edits` that they give."""
    job, losses = contest.job, list(filter(None, contest.job.objective.losses()))

    def term(loss: Loss, trial: Sequence[Trial]) -> Tensor:
        with (
            job.runner.rounded(rounded or job.head.tolerates_rounding),
            job.runner.expecting([edit.site for edit in trial]),
        ):
            return loss(processes.splitting(partial(job.runner.run, edits=trial)))

    def terms(step: int) -> list[Term]:
        with torch.enable_grad():
            trial, carry_back = _detached(edits())
        batches = (part[visit(len(part), step, job.settings.seed)] for part in losses)
        return [*(partial(term, loss, trial) for loss in batches), carry_back, *processes.share(penalties)]

    scaled = [(tensors, rate * job.objective.learning_rate_scale) for tensors, rate in parameters]
    checkpoint = contest.work.checkpoint(plan)
    optimise(
        scaled,
        terms,
        plan.steps,
        "Learning the intervention",
        processes=processes,
        checkpoint=checkpoint,
        normalised=rounded and job.head.has_few_outputs,
        split_rows=True,
    )
