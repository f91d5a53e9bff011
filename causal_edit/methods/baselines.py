"""The baselines that erase classes from activations, each with its layer chosen on validation data."""

from dataclasses import dataclass, replace
from typing import ClassVar

from torch import Tensor

from causal_edit.edits import Clamp
from causal_edit.engine.processes import Processes
from causal_edit.jobs.job import Job
from causal_edit.methods import erasure
from causal_edit.methods.activations import class_activations
from causal_edit.methods.method import Contest, Method, Plan
from causal_edit.patches.record import Patch

_INLP_RANKS = (1, 4, 16)
_LAYERS_TRIED_AT_EACH_RANK = 3


@dataclass(frozen=True)
class _Erased(Plan):
    def eraser(self, rows: Tensor, classes: Tensor) -> erasure.Eraser:
        raise NotImplementedError

    def build(self, contest: Contest, processes: Processes) -> Patch | None:
        rows, _, classes = class_activations(contest.job, self.sites[0])
        return Patch([Clamp(self.sites[0], *self.eraser(rows, classes), contest.job.positions)]) if len(rows) else None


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
    baseline = takes_any_stack = True
    plan: ClassVar[type[_Erased]]
    ranks: ClassVar[tuple[int, ...]] = ()  # none, where the number of classes sets it

    def obstacle(self, job: Job) -> str | None:
        fixed = job.settings.rank is not None and not self.ranks
        return "the rank follows from the number of classes" if fixed else super().obstacle(job)

    def propose(self, contest: Contest) -> None:
        first, *others = contest.ranks(*self.ranks or [len(contest.job.attribute.classes) - 1])
        plans = [self.plan((contest.job.site(layer),), first) for layer in contest.layers]
        by_layer = contest.attempt(plans, "Comparing layers", 0.6 if others else 1.0)
        best = by_layer[:_LAYERS_TRIED_AT_EACH_RANK]
        contest.attempt([replace(each.plan, rank=rank) for each in best for rank in others], "Comparing ranks")


class DifferenceOfMeans(_Baseline):
    name, plan = _MeansErased.form, _MeansErased


class Leace(_Baseline):
    name, plan = _LeaceErased.form, _LeaceErased


class Inlp(_Baseline):
    name, plan, ranks = _ProbesErased.form, _ProbesErased, _INLP_RANKS
