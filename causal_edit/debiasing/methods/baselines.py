"""The baselines that erase classes from activations, each with its layer chosen on validation data."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from causal_edit.debiasing.job import Job
from causal_edit.debiasing.methods import erasure
from causal_edit.debiasing.methods.activations import class_activations
from causal_edit.debiasing.selection import Method, Plan, Selection
from causal_edit.edits import Clamp
from causal_edit.patches.record import Patch

_LAYERS_TRIED_AT_EACH_RANK = 3
# Each takes activations, their one-hot classes and a rank.
_ERASERS: dict[str, Callable[[Tensor, Tensor, int], erasure.Eraser]] = {
    "difference-of-means": lambda rows, classes, _: erasure.mean_difference_eraser(rows, classes),
    "leace": lambda rows, classes, _: erasure.leace_eraser(rows, classes),
    "inlp": lambda rows, classes, rank: erasure.projection_eraser(rows, erasure.inlp_basis(rows, classes, rank)),
}


@dataclass(frozen=True, kw_only=True)
class Erased(Plan):
    eraser: str

    def build(self, selection: Selection) -> Patch | None:
        rows, classes = class_activations(selection.job, self.sites[0])
        if not len(rows):
            return None
        return Patch([Clamp(self.sites[0], *_ERASERS[self.eraser](rows, classes, self.rank), selection.job.positions)])


class Baseline(Method):
    takes_any_stack = True

    def __init__(self, name: str, ranks: tuple[int, ...] = ()) -> None:
        """With no `ranks` to try, the number of classes sets it."""
        self.name, self.ranks = name, ranks

    def obstacle(self, job: Job) -> str | None:
        fixed = job.config.rank is not None and not self.ranks
        return "the rank follows from the number of classes" if fixed else super().obstacle(job)

    def competes(self, job: Job) -> bool:
        return False

    def propose(self, selection: Selection) -> None:
        first, *others = selection.ranks(*self.ranks or [len(selection.job.attribute.classes) - 1])
        plans = [Erased((selection.job.site(layer),), first, eraser=self.name) for layer in selection.layers]
        by_layer = selection.attempt(plans, "Comparing layers", 0.6 if others else 1.0)
        best = by_layer[:_LAYERS_TRIED_AT_EACH_RANK]
        selection.attempt([replace(each.plan, rank=rank) for each in best for rank in others], "Comparing ranks")
