"""How much of the attribute's effect goes round a patch's site, where no value held there can stop it."""

import torch

from causal_edit.alignment.interchanges import Interchanges
from causal_edit.auditing.measures import Guard, Measure, Measurement, as_array
from causal_edit.estimates import mean_of
from causal_edit.inputs.experiment import Experiment
from causal_edit.inputs.tasks import counterfactual_task
from causal_edit.patches.record import Patch

_GOES_ROUND = Guard("bypass", lambda c: c.after > 0.5 and f"{c.after:.0%} of the effect goes round the patched site.")
BYPASS = Measure("bypass", "Share of the effect that bypasses the site", "bias", _GOES_ROUND)


def bypass_measurements(experiment: Experiment, patch: Patch) -> list[Measurement]:
    """One less the share of the change from base to source that interchanging the clamp's subspace reproduces."""
    if len(patch.edits) != 1 or (edit := patch.edits[0].held_subspace()) is None:
        return []  # it has no one site to go round
    data = Interchanges(experiment.runner, counterfactual_task(experiment))
    reproduced, whole, units = [], [], []
    swapped = dict.fromkeys(data.task.variables, (edit.read, edit.write))
    for group in data.groups("test"):
        interchanged = data.scores(group, edit.site, edit.positions, swapped)
        before, source, after = (
            each - each.mean(dim=-1, keepdim=True) if data.readout.answer_ids else experiment.head.scores(each)
            for each in (data.plain_scores(group.base), data.targets(group), interchanged)
        )
        reproduced.append(((after - before) * (source - before)).sum(dim=-1))
        whole.append((source - before).square().sum(dim=-1))
        units += [example.unit for example in group.examples]
    part, total = (mean_of(as_array(torch.cat(values))) for values in (reproduced, whole))
    return [Measurement.of(BYPASS, units, lambda weights: 1 - part(weights) / total(weights))]
