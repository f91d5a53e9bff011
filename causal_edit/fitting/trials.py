"""Edits as they are tried during fitting, and which of a batch's tokens they leave alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from causal_edit.edits import Clamp, Delta, clamp
from causal_edit.sites import Site
from causal_edit.tasks.batches import Batch

_SHORTEST_SHARED_PREFIX = 8


@dataclass(frozen=True, eq=False)
class Swap:
    """A clamp with a mask [batch, tokens] in place of a rule. An interchange gives each token its own `value`."""

    site: Site
    read: Tensor | None
    write: Tensor | None
    value: Tensor
    mask: Tensor | None

    def __call__(self, hidden: Tensor) -> Tensor:
        return clamp(hidden, self.read, self.write, self.value, self.mask)

    def part(self, rows: slice, columns: slice) -> "Swap":
        mask = None if self.mask is None else self.mask[rows, columns]
        return replace(self, mask=mask, value=self.value[rows, columns] if self.value.ndim == 3 else self.value)


Trial = Swap | Clamp | Delta


def shared_columns(batch: Batch) -> int:
    """How many leading columns are the same in every row."""
    same = torch.stack([(tensor == tensor[0]).all(dim=0) for tensor in batch.inputs.values()]).all(dim=0)
    return int(same.cumprod(dim=0).sum())


def prefix_length(batch: Batch, edits: Sequence[Swap | Delta]) -> tuple[int, bool]:
    """In a causal model: how many leading columns need not run with the rest, and whether edits act on them."""
    if batch.read is None:
        return 0, False
    first_read = int(batch.read.min())
    masks = [edit.mask if isinstance(edit, Swap) else None for edit in edits]
    touched = [0 if mask is None else int(mask.any(dim=0).int().argmax()) for mask in masks]
    untouched = min(first_read, *touched) if edits else 0
    per_token = any(isinstance(edit, Swap) and edit.value.ndim == 3 for edit in edits)
    shared = min(first_read, shared_columns(batch))
    if not per_token and len(batch.read) > 1 and shared >= max(_SHORTEST_SHARED_PREFIX, untouched + 1):
        return shared, True
    return untouched, False
