"""Chapter 5: one subspace at one layer, found by DAS and held at a constant."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from causal_edit.alignment.das import Search
from causal_edit.alignment.sweeping import search_cells
from causal_edit.edits import Clamp
from causal_edit.engine.processes import Processes
from causal_edit.engine.subspaces import orthonormal
from causal_edit.errors import require_choice
from causal_edit.jobs.job import Job
from causal_edit.methods.activations import whiteners
from causal_edit.methods.learning import VALUE_RATE, learn
from causal_edit.methods.method import LEARNED, Contest, Method, Plan, evenly
from causal_edit.patches.record import Patch, Subspace
from causal_edit.progress import stage
from causal_edit.sites import Site

_SEARCH_STEPS, _TRAINED_LAYERS = 12, 4  # the closed-form start is near already, and ranks the layers well
_FEW_LAYERS, _FEW_STEPS = 3, 4
_WIDER = 4  # the second rank that is tried, as a multiple of the first
_MOST_CLASS_VALUES = 8  # of more classes, no one is a likely value, and each costs a validation pass
_LEARNING_SHARE = 0.3  # of the budget: one basis that starts from DAS's settles that soon
_TURN_RATE = 0.1  # the angle that a column turns in one step, in whitened coordinates


def search_at(contest: Contest, site: Site) -> Search:
    return Search(contest.job.interchanges, site, contest.job.positions, contest.settings.seed)


def search_layers(contest: Contest, trained: bool = True) -> dict[tuple[Site, int], Tensor]:
    """DAS's closed-form start at each layer. Gives the `trained` bases of the best few, by site and rank."""
    job, name = contest.job, contest.job.attribute.name
    # Where every case has new words, one subspace seldom wins, so it gets a shorter search.
    layers, kept, steps = contest.layers, _TRAINED_LAYERS, _SEARCH_STEPS
    if job.attribute.open_ended:
        layers, kept, steps = evenly(layers, _FEW_LAYERS), 1, _FEW_STEPS
    cells = [(Site(layer), job.positions) for layer in layers]
    rank = contest.ranks(max(1, len(job.attribute.classes) - 1))[0]
    rounds = [(len(cells), 0), (kept, job.settings.scaled(steps))][: 1 + trained]
    with stage(0.2 if trained else 0.05):
        found = search_cells(job.interchanges, cells, {name: rank}, rounds, job.settings.seed, contest.work)
    contest.iia_by_layer = {each.cell[0].layer or 0: each.iia for each in found}
    return {(each.cell[0], rank): each.bases[name] for each in found if each.steps}


def _subspace(contest: Contest, site: Site, rank: int) -> Subspace:
    search, name = search_at(contest, site), contest.job.attribute.name
    basis = contest.once(search_layers).get((site, rank))
    if basis is None:
        basis = search.train(search.start({name: rank}), contest.settings.scaled(_SEARCH_STEPS))[name]
    return search.subspace(name, basis, contest.job.positions)


@dataclass(frozen=True)
class HeldSubspace(Plan):
    form = "das"

    def build(self, contest: Contest, processes: Processes) -> Patch:
        subspace = contest.once(_subspace, self.sites[0], self.rank)
        if self.value != LEARNED:
            return Patch([subspace.clamp(self.value or "mean")], alignments=(subspace,))
        edit = self._learned(contest, processes, subspace.clamp("mean"))
        moved = search_at(contest, edit.site).subspace(subspace.variable, edit.read, edit.positions)
        return Patch([edit], alignments=(moved,))

    def _learned(self, contest: Contest, processes: Processes, start: Clamp) -> Clamp:
        """Basis and value are trained together. The value follows the mean activation as the basis turns."""
        (whitener,) = whiteners(contest.job, self.sites, start.positions)
        start = start.frozen(whitener.mean.device)
        turn, shift = torch.zeros_like(start.read), torch.zeros_like(start.value)
        deviation, offset = whitener.power(start.read, 0.5).norm(dim=0), start.value - whitener.mean @ start.read

        def edits() -> list[Clamp]:
            basis = orthonormal(start.read + whitener.floor * whitener.power(turn, -0.5))
            return [replace(start, read=basis, write=basis.T, value=whitener.mean @ basis + offset + deviation * shift)]

        learn(contest, self, processes, [([turn], _TURN_RATE / len(turn) ** 0.5), ([shift], VALUE_RATE)], edits)
        return edits()[0].frozen()


class Das(Method):
    name = "das"

    def obstacle(self, job: Job) -> str | None:
        if job.settings.value is not None:
            require_choice("value", job.settings.value, ("null", "mean", LEARNED, *job.attribute.classes))
        if job.settings.mergeable:
            return "its edits do not fold into the weights"
        erases = job.objective.keeps_stated and job.settings.value in (None, LEARNED)
        return "it erases what is stated along with what is assumed" if erases else None

    def effort(self, job: Job) -> float:
        return 3.0

    def propose(self, contest: Contest) -> None:
        """Layer, then rank, then value."""
        value, classes = contest.settings.value, contest.job.attribute.classes
        first = "mean" if value in (None, LEARNED) else value
        plans = [HeldSubspace((site,), rank, first) for site, rank in contest.once(search_layers)]
        best = contest.attempt(plans, "Comparing layers", 0.1)[0]
        if contest.is_hopeless(best):
            return
        chosen, ranks = best.plan, contest.ranks(best.plan.rank, _WIDER * best.plan.rank)
        others = [] if value else ["null", *(classes if len(classes) <= _MOST_CLASS_VALUES else ())]
        fixed = [*(replace(chosen, rank=rank) for rank in ranks), *(replace(chosen, value=each) for each in others)]
        contest.attempt([plan for plan in fixed if plan != chosen], "Comparing ranks and values", 0.2)
        if value in (None, LEARNED):
            steps = max(1, int(_LEARNING_SHARE * contest.settings.budget))
            learned = [replace(chosen, rank=rank, value=LEARNED, steps=steps) for rank in ranks]
            contest.attempt(learned, "Learning values")
