"""Learned clamps at several layers. Each reads along other directions than it writes, so it can read an assumption
and leave a statement alone."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from causal_edit.edits import Clamp
from causal_edit.engine.loop import Rated
from causal_edit.engine.processes import Processes
from causal_edit.engine.subspaces import Whitener, gaussian, orthonormal
from causal_edit.errors import CausalEditError
from causal_edit.jobs.job import Job
from causal_edit.methods.activations import activations, ordinary_batches, whiteners
from causal_edit.methods.das import search_at, search_layers
from causal_edit.methods.learning import VALUE_RATE, learn
from causal_edit.methods.method import LEARNED, Contest, Method, Plan, Scaled, evenly
from causal_edit.patches.record import Patch
from causal_edit.positions import Positions
from causal_edit.sites import Site

# Tuned on GPT-2's validation split. They are in whitened units, so that they suit other models.
_LAYERS, _RANK = 4, 4
_READ_RATE, _WRITE_RATE = 0.08, 0.26
# A larger random start would never be wholly unlearned, and would fire on text unlike the training text.
_FIRST_READ_NORM, _FIRST_WRITE_NORM = 0.1, 3.0
_NORM_WEIGHT = 40.0  # on the edits' squared norm at ordinary tokens
_WORKING_IIA = 0.85  # of the best layer's; from such a layer on, the attribute is there to be read
_STEPS_ALONE, _STEPS_AMONG_OTHERS = 0.8, 0.5  # of the budget
_GAINS = (1.15, 1.3)


class _TrainedClamp:
    """It starts by writing along `direction` and reading almost nothing."""

    def __init__(self, start: Clamp, whitener: Whitener, origin: Tensor | None) -> None:
        """With an `origin`, the layer's output for no input, the edit is a change to the weight alone."""
        self.start, self.whitener, self.origin = start, whitener, origin
        self.read, self.write, self.shift = (
            each.to(whitener.mean.device, copy=True) for each in (start.read, start.write.T.contiguous(), start.value)
        )

    def parameters(self) -> list[Rated]:
        scale = len(self.read) ** -0.5
        return [([self.read], _READ_RATE * scale), ([self.write], _WRITE_RATE * scale), ([self.shift], VALUE_RATE)]

    def clamp(self) -> Clamp:
        read, mean = self.whitener.power(self.read, -0.5), self.whitener.mean
        if self.origin is not None:
            # With no constant to hold a value, the mean activation must read as the value instead.
            mean = mean - self.origin
            level = self.whitener.power(mean.unsqueeze(1), -1.0)
            read = read - level * (mean @ read + self.shift) / (1 + mean @ level)
        value = mean @ read + self.shift if self.origin is None else self.origin @ read
        return replace(self.start, read=read, write=self.whitener.floor * self.write.T, value=value)

    def squared_norm(self, tokens: Tensor) -> Tensor:
        edit = self.clamp()
        moves = edit.value - tokens @ edit.read
        squared = ((moves @ (edit.write @ edit.write.T)) * moves).sum(dim=-1)
        return (squared / self.whitener.floor**2 / tokens.shape[1]).mean()


@dataclass(frozen=True)
class LearnedClamps(Plan):
    form = "oblique"

    @property
    def folds(self) -> bool:  # type: ignore[override]
        return self.sites[0].component == "mlp"

    def build(self, contest: Contest, processes: Processes) -> Patch:
        job, name, folds = contest.job, contest.job.attribute.name, self.folds
        positions = Positions() if folds else job.positions  # weights act on every token alike
        clamps = []
        for number, (site, whitener) in enumerate(zip(self.sites, whiteners(job, self.sites, positions), strict=True)):
            noise = gaussian(len(whitener.mean), self.rank, seed=contest.settings.seed * 100 + number)
            write = torch.zeros_like(noise)
            write[:, :1] = _FIRST_WRITE_NORM * search_at(contest, Site(site.layer)).start({name: 1})[name]
            start = Clamp(site, _FIRST_READ_NORM * orthonormal(noise), write.T, torch.zeros(self.rank), positions)
            bias = getattr(job.runner.locate(site).module, "bias", None)
            origin = (
                torch.zeros_like(whitener.mean) if bias is None or bias.is_meta else bias.detach().to(whitener.mean)
            )
            clamps.append(_TrainedClamp(start, whitener, origin if folds else None))
        pools = activations(job.runner, ordinary_batches(job), self.sites, positions)

        def norm_penalty() -> Tensor:
            """It needs no forward pass, so it sees every ordinary token at every step."""
            return _NORM_WEIGHT * torch.stack(list(map(_TrainedClamp.squared_norm, clamps, pools))).sum()

        parameters = [each for clamp in clamps for each in clamp.parameters()]
        learn(contest, self, processes, parameters, lambda: [each.clamp() for each in clamps], [norm_penalty])
        return Patch([each.clamp() for each in clamps])


def _is_the_only_choice(job: Job) -> bool:
    return job.settings.mergeable or job.objective.keeps_stated


def folding_clamps_serve(job: Job) -> bool:
    """For answers, clamps on the MLPs' outputs even out as much as `lora` does, and cost far less on real text."""
    try:
        for layer in range(len(job.stack.blocks)):
            job.runner.locate(job.site(layer, "mlp"))
    except CausalEditError:  # a mixture of experts has no one such output
        return False
    return "balanced" in job.goals and job.objective.keeps_stated and job.settings.mergeable is not False


class Oblique(Method):
    name = "oblique"

    def effort(self, job: Job) -> float:
        return 4.0

    def obstacle(self, job: Job) -> str | None:
        if job.attribute.open_ended and job.settings.method != self.name:
            return "a few linear reads cannot spot words that they were not fitted on"
        if job.head.decides and job.settings.method != self.name:
            return "it would lose the facts that a model must recall"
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
        folds = settings.mergeable or folding_clamps_serve(contest.job)
        sites = tuple(Site(layer, "mlp" if folds else "output") for layer in evenly(span, _LAYERS))
        steps = max(
            1, round(settings.budget * (_STEPS_ALONE if _is_the_only_choice(contest.job) else _STEPS_AMONG_OTHERS))
        )
        plan = LearnedClamps(sites, contest.ranks(_RANK)[0], LEARNED, steps)
        contest.attempt([plan], "Learning", 0.95)
        contest.attempt(Scaled.each(plan, _GAINS), "Calibrating")
