"""The one optimiser loop."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from causal_edit.engine.processes import ALONE, Processes
from causal_edit.errors import CausalEditError
from causal_edit.files import write_atomically
from causal_edit.progress import track

Term = Callable[[], Tensor]
Group = tuple[Sequence[Tensor], float]


@dataclass(frozen=True)
class Checkpoint:
    file: Path
    every: int = 10


def optimise(
    groups: Sequence[Group],
    terms: Callable[[int], Sequence[Term]],
    steps: int,
    description: str,
    *,
    ranks: Processes = ALONE,
    checkpoint: Checkpoint | None = None,
) -> None:
    """Adam on (parameters, learning rate) groups, with a short warm-up and a linear decay.

    A step's loss is the sum of `terms(step)`, which must depend on the step alone. Then the terms can be shared out
    among ranks, and a run resumed, with the same result.
    """
    parameters = [parameter.requires_grad_() for group, _ in groups for parameter in group]
    optimiser = torch.optim.Adam([{"params": list(group)} for group, _ in groups], betas=(0.8, 0.98))
    first = _resume(checkpoint, parameters, optimiser) if checkpoint and checkpoint.file.exists() else 0
    for step in track(range(first, steps), description):
        for settings, (_, rate) in zip(optimiser.param_groups, groups, strict=True):
            settings["lr"] = rate * min((step + 1) / (1 + steps // 12), 1.0, 1.5 * (1 - step / steps))
        with torch.enable_grad():
            for term in ranks.share(terms(step)):
                loss = term()
                if loss.requires_grad:  # not so where the site cannot reach the output
                    loss.backward()
        ranks.sum_gradients(parameters)
        if not all(parameter.grad is None or parameter.grad.isfinite().all() for parameter in parameters):
            raise CausalEditError(f"{description}: the gradient is not finite. Load the model in float32 or bfloat16.")
        optimiser.step()
        optimiser.zero_grad()
        if checkpoint and ranks.first and ((step + 1) % checkpoint.every == 0 or step + 1 == steps):
            buffer = io.BytesIO()
            torch.save((step + 1, [p.detach() for p in parameters], optimiser.state_dict()), buffer)
            write_atomically(checkpoint.file, buffer.getvalue())
    for parameter in parameters:
        parameter.requires_grad_(False)


def _resume(checkpoint: Checkpoint, parameters: Sequence[Tensor], optimiser: torch.optim.Optimizer) -> int:
    try:
        step, values, state = torch.load(checkpoint.file, weights_only=True)
    except Exception as error:  # torch.load has many ways to fail
        raise CausalEditError(f"The checkpoint {checkpoint.file} is unreadable. Delete it to start again.") from error
    with torch.no_grad():
        for parameter, value in zip(parameters, values, strict=True):
            parameter.copy_(value)
    optimiser.load_state_dict(state)
    return step


def visit(count: int, step: int, seed: int) -> int:
    """Which of `count` batches to use at `step`: each once per epoch, in an order set by the seed."""
    generator = torch.Generator().manual_seed(seed * 100_003 + step // count)
    return int(torch.randperm(count, generator=generator)[step % count])
