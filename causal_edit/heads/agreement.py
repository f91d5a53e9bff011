"""The check that starts every fit and audit: a padded batch of ours gives what the model gives each text alone."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from causal_edit.batches import Run, Tokens
from causal_edit.errors import CausalEditError, first_line
from causal_edit.heads.head import Head
from causal_edit.hooking.views import make_view

# Of the outputs' norm, or of 1 where that is smaller: what reordered sums cost in 32 bits, and in fewer.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 1e-1


def _error(ours: Tensor, own: Tensor) -> float:
    """An output that is not finite is left to the audit, which says more of it."""
    ours, own = (each.flatten().float().cpu().nan_to_num(0, 0, 0) for each in (ours, own))
    return float((ours - own).norm() / own.norm().clamp_min(1.0)) if ours.shape == own.shape else torch.inf


@torch.no_grad()
def require_own_outputs(model: nn.Module, head: Head, run: Run, rows: Sequence[Tokens]) -> None:
    """Pads on the left from now on, if that is what makes the two agree: some models read the last column."""
    name, served = type(model).__name__, make_view(model).eval()
    tolerance = _TOLERANCE if all(each.element_size() >= 4 for each in model.parameters()) else _HALF_TOLERANCE
    try:
        kinds = head.kinds_of_call(rows)
        own = [torch.cat([head.served(served, row).flatten() for row in kind]) for kind in kinds]
        for left in (False, True) if head.can_pad_left else (False,):
            head.pads_left = left
            batches = (head.batch(kind, [[head.last_column(row)] for row in kind]) for kind in kinds)
            error = max(_error(run(batch), wanted) for batch, wanted in zip(batches, own, strict=True))
            if error <= tolerance:
                return
    except CausalEditError:
        raise
    except Exception as failure:  # models raise whatever they like at inputs that they do not expect
        raise CausalEditError(
            f"This {name} does not run on a batch of texts ({first_line(failure)}). Give a model of text alone, with "
            "its own tokenizer."
        ) from failure
    raise CausalEditError(
        f"This {name} gives a text other outputs in a padded batch than alone (they differ by {error:.2g} of their "
        "size), so no figure would be of the model that you serve. Models that read their padding, or that have "
        "their own code for encoding, are not supported."
    )
