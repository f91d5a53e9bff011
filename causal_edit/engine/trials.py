"""Edits as they are tried during fitting."""

from dataclasses import dataclass, replace

from torch import Tensor

from causal_edit.edits import Clamp, Delta, clamp
from causal_edit.sites import Site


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
