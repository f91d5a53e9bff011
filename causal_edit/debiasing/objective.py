"""What a goal gives a fit: losses to train on, and a score to choose by."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from causal_edit.batches import Batch, Run

Loss = Callable[[Run], Tensor]


@dataclass(frozen=True)
class Score:
    """`bias` is the share of the unedited model's that is left. `cost` is in units that weigh the same."""

    bias: float
    cost: float
    harm: str = ""  # how the model is worse at its job, if labels show that it is

    @property
    def total(self) -> float:
        return self.bias + self.cost + bool(self.harm)


class Objective(Protocol):
    def losses(self) -> Sequence[Sequence[Loss]]:
        """Lists of batch losses. A training step takes one from each list."""

    def sampled_batches(self) -> list[Batch]:
        """A few training batches that show the attribute."""

    def score(self, run: Run) -> Score:
        """On the validation split."""
