"""How much of the attribute's effect goes round a patch's site, where no value held there can stop it."""

import torch

from causal_edit.alignment.interchanges import Interchanges
from causal_edit.auditing.measures import class_scores
from causal_edit.edits import Clamp
from causal_edit.estimates import Measure, mean_of
from causal_edit.patches.record import Patch


def sole_projection(patch: Patch) -> Clamp | None:
    """The one edit, if it is a clamp that holds a subspace constant. Other patches have no one site to go round."""
    if len(patch.edits) != 1 or not isinstance(edit := patch.edits[0], Clamp):
        return None
    if edit.positions.rule == "token_ids":  # which tokens it touches differs between base and source
        return None
    return edit if torch.allclose(edit.write @ edit.read, torch.eye(len(edit.write)), atol=1e-2) else None


def bypass_share(data: Interchanges, edit: Clamp) -> Measure:
    """One less the share of the change from base to source that interchanging the clamp's subspace reproduces."""
    reproduced, whole, units = [], [], []
    swapped = dict.fromkeys(data.task.variables, (edit.read, edit.write))
    for group in data.groups("test"):
        outputs = (
            data.plain_scores(group.base),
            data.targets(group),
            data.scores(group, edit.site, edit.positions, swapped),
        )
        if data.readout.kind in ("causal", "masked") and not data.readout.answer_ids:
            before, source, after = (output.softmax(dim=-1) for output in outputs)
        else:
            before, source, after = (class_scores(output, data.readout.kind) for output in outputs)
        reproduced.append(((after - before) * (source - before)).sum(dim=-1))
        whole.append((source - before).square().sum(dim=-1))
        units += [example.unit for example in group.examples]
    part, total = (mean_of(torch.cat(values).cpu().numpy()) for values in (reproduced, whole))
    return Measure("bypass", "Share of the effect that bypasses the site", units, lambda w: 1 - part(w) / total(w))
