"""Training edits as they will ship, to cut the bias and change little else (section 5.3.2)."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from causal_edit.engine.loop import Rated, Term, optimise, visit
from causal_edit.engine.processes import Processes
from causal_edit.engine.trials import Trial
from causal_edit.jobs.objective import Loss
from causal_edit.methods.method import Contest, Plan

VALUE_RATE = 0.1  # for a clamp's value, in standard deviations of its coordinate


def learn(
    contest: Contest,
    plan: Plan,
    processes: Processes,
    parameters: Sequence[Rated],
    edits: Callable[[], Sequence[Trial]],
    penalties: Sequence[Term] = (),
    rounded: bool = False,
) -> None:
    """Train `parameters` in place, on the job's losses under the `edits` that they give."""
    job, losses = contest.job, list(filter(None, contest.job.objective.losses()))

    def term(loss: Loss) -> Tensor:
        trial = edits()
        with job.runner.rounded(rounded or job.head.tolerates_rounding):
            return loss(partial(job.runner.run, edits=trial))

    def terms(step: int) -> list[Term]:
        return [*(partial(term, part[visit(len(part), step, job.settings.seed)]) for part in losses), *penalties]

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
    )
