"""`Objective`: an attribute's cases on one model, as pairs to search with, losses, and a score to choose by."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

from torch import Tensor

from causal_edit.alignment.task import Task
from causal_edit.attributes.attribute import Attribute, Case
from causal_edit.batches import Batch, Run
from causal_edit.heads.head import Head
from causal_edit.jobs.kept import KeptText
from causal_edit.splits import Split

Loss = Callable[[Run], Tensor]


@dataclass(frozen=True)
class Score:
    """`bias` is the share of the unedited model's that is left. `damage` is in units that weigh the same."""

    bias: float
    damage: float

    @property
    def total(self) -> float:
        return self.bias + self.damage


class Objective(ABC):
    learning_rate_scale: ClassVar[float] = 1.0
    # Whether a text that states its class must keep its output. One subspace held constant cannot do that.
    keeps_stated = False
    tolerates_rounding = False  # whether its score is as good when the model multiplies in bfloat16

    def __init__(self, attribute: Attribute, kept: KeptText, scale: float) -> None:
        self.attribute, self.kept, self.head, self.scale = attribute, kept, kept.head, scale
        self.cases = cache(self._cases)

    def _cases(self, split: Split, scale: float = 1.0) -> list[Case]:
        cases = self.kept.all_cases(split, scale * self.scale)
        return [case for case in cases if self.takes(case, self.head, self.attribute)]

    @staticmethod
    @abstractmethod
    def takes(case: Case, head: Head, attribute: Attribute) -> bool:
        """Whether this objective can work on such a case."""

    @abstractmethod
    def task(self) -> Task:
        """The counterfactual pairs, for DAS."""

    @abstractmethod
    def losses(self) -> Sequence[Sequence[Loss]]:
        """Lists of batch losses. A training step takes one from each list."""

    @abstractmethod
    def prompts(self) -> list[Batch]:
        """A few training batches that show the attribute."""

    @abstractmethod
    def score(self, run: Run) -> Score:
        """On the validation split."""
