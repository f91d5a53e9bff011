"""How much of an edit survives being rounded to the weights' type."""

import warnings
from dataclasses import dataclass, field

import torch
from torch import Tensor

from causal_edit.errors import CausalEditWarning

# Rounding adds noise in every direction, which matters little while it is smaller than the edit. But a change of under
# half a step leaves a weight as it was, and that takes away from the edit itself.
_MOST_ERROR, _LEAST_KEPT = 0.5, 0.9
_NUMBERS_AT_ONCE = 2**20


@dataclass
class Rounding:
    """Sums over the changed weights, with `wanted = exact - old` and `made = rounded - old`."""

    wanted_squared: float = 0.0
    error_squared: float = 0.0
    wanted_times_made: float = 0.0
    dtypes: set[torch.dtype] = field(default_factory=set)

    def rounded(self, old: Tensor, exact: Tensor, dtype: torch.dtype) -> Tensor:
        new = exact.to(dtype).contiguous()
        self.dtypes.add(dtype)
        for parts in zip(*(each.detach().flatten().split(_NUMBERS_AT_ONCE) for each in (old, exact, new)), strict=True):
            before, target, after = (part.cpu().double() for part in parts)
            self.wanted_squared += float((target - before).square().sum())
            self.error_squared += float((after - target).square().sum())
            self.wanted_times_made += float((target - before) @ (after - before))
        return new

    @property
    def error(self) -> float:
        """|made - wanted| / |wanted|."""
        return (self.error_squared / self.wanted_squared) ** 0.5 if self.wanted_squared else 0.0

    @property
    def kept(self) -> float:
        """The part of `made` that lies along `wanted`, as a share of it."""
        return self.wanted_times_made / self.wanted_squared if self.wanted_squared else 1.0

    @property
    def is_coarse(self) -> bool:
        return any(torch.finfo(dtype).bits < 32 for dtype in self.dtypes)

    @property
    def eats_the_edit(self) -> bool:
        return not (self.error <= _MOST_ERROR and self.kept >= _LEAST_KEPT)  # an overflow gives NaN

    def warn(self, fix: str) -> None:
        advice = f" {fix}" if self.is_coarse else ""
        warnings.warn(f"Rounding eats much of this edit. {self}{advice}", CausalEditWarning, stacklevel=3)

    def __str__(self) -> str:
        names = " and ".join(sorted(str(dtype).removeprefix("torch.") for dtype in self.dtypes))
        return (
            f"Rounding to {names} adds an error of {100 * self.error:.3g}% of the edit's norm, and keeps "
            f"{self.kept:.1%} of the edit."
        )
