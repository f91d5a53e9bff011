"""Learned clamps at several layers. Each reads along other directions than it writes, so it can read an assumption
and leave a statement alone."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from causal_edit.edits import Clamp
from causal_edit.engine.loop import Rated
from causal_edit.engine.processes import Processes
from causal_edit.engine.subspaces import Whitener, gaussian, orthonormal
from causal_edit.jobs.job import Job
from causal_edit.methods.activations import activations, ordinary_batches, whiteners
from causal_edit.methods.das import search_at, search_layers
from causal_edit.methods.learning import VALUE_RATE, learn
from causal_edit.methods.method import LEARNED, Contest, Method, Plan, evenly
from causal_edit.patches.record import Patch
from causal_edit.positions import Positions
from causal_edit.sites import Site

# Tuned on GPT-2's validation split. They are in whitened units, so that they suit other models.
_LAYERS, _RANK = 4, 4
_READ_RATE, _WRITE_RATE = 0.07, 0.2
# A larger random start would never be wholly unlearned, and would fire on text unlike the training text.
_FIRST_READ_NORM, _FIRST_WRITE_NORM = 0.1, 3.0
_NORM_WEIGHT = 40.0  # on the edits' squared norm at ordinary tokens
_WORKING_IIA = 0.85  # of the best layer's; from such a layer on, the attribute is there to be read
_GAINS = (1.1, 1.2)  # what was fitted to the training words falls a little short on new ones


class _TrainedClamp:
    """It starts by writing along `direction` and reading almost nothing."""

    def __init__(self, start: Clamp, whitener: Whitener, zero_value: bool) -> None:
        self.start, self.whitener, self.zero_value = start, whitener, zero_value
        self.read, self.write, self.shift = (
            each.to(whitener.mean.device, copy=True) for each in (start.read, start.write.T.contiguous(), start.value)
        )

    def parameters(self) -> list[Rated]:
        scale = len(self.read) ** -0.5
        return [([self.read], _READ_RATE * scale), ([self.write], _WRITE_RATE * scale), ([self.shift], VALUE_RATE)]

    def clamp(self) -> Clamp:
        read, mean = self.whitener.power(self.read, -0.5), self.whitener.mean
        if self.zero_value:
            # With no bias to fold a value into, the mean activation must read as the value instead.
            level = self.whitener.power(mean.unsqueeze(1), -1.0)
            read = read - level * (mean @ read + self.shift) / (1 + mean @ level)
        value = torch.zeros_like(self.shift) if self.zero_value else mean @ read + self.shift
        return replace(self.start, read=read, write=self.whitener.floor * self.write.T, value=value)

    def squared_norm(self, tokens: Tensor) -> Tensor:
        edit = self.clamp()
        moves = edit.value - tokens @ edit.read
        squared = ((moves @ (edit.write @ edit.write.T)) * moves).sum(dim=-1)
        return (squared / self.whitener.floor**2 / tokens.shape[1]).mean()


@dataclass(frozen=True)
class LearnedClamps(Plan):
    form = "oblique"

    def build(self, contest: Contest, processes: Processes) -> Patch:
        job, name, folds = contest.job, contest.job.attribute.name, bool(contest.settings.mergeable)
        positions = Positions() if folds else job.positions  # weights act on every token alike
        clamps = []
        for number, (site, whitener) in enumerate(zip(self.sites, whiteners(job, self.sites, positions), strict=True)):
            noise = gaussian(len(whitener.mean), self.rank, seed=contest.settings.seed * 100 + number)
            write = torch.zeros_like(noise)
            write[:, :1] = _FIRST_WRITE_NORM * search_at(contest, Site(site.layer)).start({name: 1})[name]
            start = Clamp(site, _FIRST_READ_NORM * orthonormal(noise), write.T, torch.zeros(self.rank), positions)
            no_bias = getattr(job.runner.locate(site).module, "bias", None) is None
            clamps.append(_TrainedClamp(start, whitener, zero_value=folds and no_bias))
        pools = activations(job.runner, ordinary_batches(job), self.sites, positions)

        def norm_penalty() -> Tensor:
            """It needs no forward pass, so it sees every ordinary token at every step."""
            return _NORM_WEIGHT * torch.stack(list(map(_TrainedClamp.squared_norm, clamps, pools))).sum()

        parameters = [each for clamp in clamps for each in clamp.parameters()]
        learn(contest, self, processes, parameters, lambda: [each.clamp() for each in clamps], [norm_penalty])
        return Patch([each.clamp() for each in clamps])


@dataclass(frozen=True)
class ScaledClamps(Plan):
    form = "scaled"
    gain: float = 1.0

    def build(self, contest: Contest, processes: Processes) -> Patch:
        learned = LearnedClamps(self.sites, self.rank, self.value, self.steps)
        edits = next(each.patch.edits for each in contest.tried if each.plan == learned)
        return Patch([replace(edit, write=self.gain * edit.write) for edit in edits if isinstance(edit, Clamp)])


def _is_the_only_choice(job: Job) -> bool:
    return job.settings.mergeable or job.objective.keeps_stated


def _is_left_to_choose(job: Job) -> bool:
    return job.settings.method != Oblique.name and job.settings.value is None


class Oblique(Method):
    name = "oblique"

    def effort(self, job: Job) -> float:
        return 4.0

    def obstacle(self, job: Job) -> str | None:
        if job.attribute.open_ended and job.settings.method != self.name:
            return "a few linear reads cannot spot words that they were not fitted on"
        if job.objective.keeps_stated and job.settings.mergeable is not False and _is_left_to_choose(job):
            return "low-rank terms do as well, and fold into the weights"
        if job.settings.value not in ((None, LEARNED) if _is_the_only_choice(job) else (None,)):
            return "it learns its own value"
        serves = _is_the_only_choice(job) or "equal" in job.goals or job.settings.method == self.name
        return None if serves else "one subspace is enough to erase all of an attribute"

    def propose(self, contest: Contest) -> None:
        settings, span = contest.settings, contest.layers
        if not contest.iia_by_layer:
            search_layers(contest, trained=False)
        if settings.layer is None:
            # The first third has yet to build the attribute, and an edit after the last layer is felt by no token.
            searched = sorted(contest.iia_by_layer)
            inner = [layer for layer in searched if contest.depth // 3 <= layer < contest.depth - 1] or searched
            iia = [contest.iia_by_layer[layer] for layer in inner]
            span = inner[next(at for at, each in enumerate(iia) if each >= _WORKING_IIA * max(iia)) :]
            span = span if len(span) >= _LAYERS else inner
        sites = tuple(Site(layer, "mlp" if settings.mergeable else "output") for layer in evenly(span, _LAYERS))
        steps = settings.budget if _is_the_only_choice(contest.job) else max(1, settings.budget // 2)
        plan = (sites, contest.ranks(_RANK)[0], LEARNED, steps)
        contest.attempt([LearnedClamps(*plan)], "Learning", 0.95)
        contest.attempt([ScaledClamps(*plan, gain) for gain in _GAINS], "Calibrating")
