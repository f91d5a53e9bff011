"""The baselines that erase classes from activations, each with its layer chosen on validation data."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

from torch import Tensor

from causal_edit.debiasing.job import Job
from causal_edit.debiasing.methods import erasure
from causal_edit.debiasing.methods.activations import class_activations
from causal_edit.debiasing.selection import Method, Plan, Selection
from causal_edit.edits import Clamp
from causal_edit.patches.record import Patch

_INLP_RANKS = (1, 4, 16)
_LAYERS_TRIED_AT_EACH_RANK = 3


@dataclass(frozen=True)
class _Erased(Plan):
    @abstractmethod
    def eraser(self, rows: Tensor, classes: Tensor) -> erasure.Eraser: ...

    def build(self, selection: Selection) -> Patch | None:
        rows, classes = class_activations(selection.job, self.sites[0])
        return (
            Patch([Clamp(self.sites[0], *self.eraser(rows, classes), selection.job.positions)]) if len(rows) else None
        )


class _MeansErased(_Erased):
    form = "difference-of-means"

    def eraser(self, rows: Tensor, classes: Tensor) -> erasure.Eraser:
        return erasure.mean_difference_eraser(rows, classes)


class _LeaceErased(_Erased):
    form = "leace"

    def eraser(self, rows: Tensor, classes: Tensor) -> erasure.Eraser:
        return erasure.leace_eraser(rows, classes)


class _ProbesErased(_Erased):
    form = "inlp"

    def eraser(self, rows: Tensor, classes: Tensor) -> erasure.Eraser:
        return erasure.projection_eraser(rows, erasure.inlp_basis(rows, classes, self.rank))


class _Baseline(Method):
    takes_any_stack = True
    plan: ClassVar[type[_Erased]]
    ranks: ClassVar[tuple[int, ...]] = ()  # none, where the number of classes sets it

    def obstacle(self, job: Job) -> str | None:
        fixed = job.config.rank is not None and not self.ranks
        return "the rank follows from the number of classes" if fixed else super().obstacle(job)

    def competes(self, job: Job) -> bool:
        return False

    def propose(self, selection: Selection) -> None:
        first, *others = selection.ranks(*self.ranks or [len(selection.job.attribute.classes) - 1])
        plans = [self.plan((selection.job.site(layer),), first) for layer in selection.layers]
        by_layer = selection.attempt(plans, "Comparing layers", 0.6 if others else 1.0)
        best = by_layer[:_LAYERS_TRIED_AT_EACH_RANK]
        selection.attempt([replace(each.plan, rank=rank) for each in best for rank in others], "Comparing ranks")


class DifferenceOfMeans(_Baseline):
    name, plan = _MeansErased.form, _MeansErased


class Leace(_Baseline):
    name, plan = _LeaceErased.form, _LeaceErased


class Inlp(_Baseline):
    name, plan, ranks = _ProbesErased.form, _ProbesErased, _INLP_RANKS
