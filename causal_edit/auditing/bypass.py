"""How much of the attribute's effect goes round a patch's site, where no value held there can stop it."""

import torch

from causal_edit.auditing.measures import Guard, Measure, Reading, as_array
from causal_edit.edits import Clamp
from causal_edit.estimates import mean_of
from causal_edit.jobs.job import Job
from causal_edit.patches.record import Patch

BYPASS: Measure = Measure(
    "bypass",
    "Share of the effect that bypasses the site",
    "bias",
    Guard(
        "bypass",
        lambda c: c.after(BYPASS) > 0.5 and f"{c.after(BYPASS):.0%} of the effect goes round the patched site.",
    ),
)


def _sole_projection(patch: Patch | None) -> Clamp | None:
    """The one edit, if it is a clamp that holds a subspace constant. Other patches have no one site to go round."""
    if patch is None or len(patch.edits) != 1 or not isinstance(edit := patch.edits[0], Clamp):
        return None
    if edit.positions.rule == "token_ids":  # which tokens it touches differs between base and source
        return None
    return edit if torch.allclose(edit.write @ edit.read, torch.eye(len(edit.write)), atol=1e-2) else None


def bypass_readings(job: Job, patch: Patch | None) -> list[Reading]:
    """One less the share of the change from base to source that interchanging the clamp's subspace reproduces."""
    if (edit := _sole_projection(patch)) is None:
        return []
    data, reproduced, whole, units = job.interchanges, [], [], []
    swapped = dict.fromkeys(data.task.variables, (edit.read, edit.write))
    for group in data.groups("test"):
        interchanged = data.scores(group, edit.site, edit.positions, swapped)
        before, source, after = (
            each - each.mean(dim=-1, keepdim=True) if data.readout.answer_ids else job.head.scores(each)
            for each in (data.plain_scores(group.base), data.targets(group), interchanged)
        )
        reproduced.append(((after - before) * (source - before)).sum(dim=-1))
        whole.append((source - before).square().sum(dim=-1))
        units += [example.unit for example in group.examples]
    part, total = (mean_of(as_array(torch.cat(values))) for values in (reproduced, whole))
    return [Reading.of(BYPASS, units, lambda weights: 1 - part(weights) / total(weights))]
