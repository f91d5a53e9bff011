"""`Method`: a way to change a model. It proposes plans to a `Contest`, which builds them and keeps the score."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch

from causal_edit.engine.processes import Processes
from causal_edit.engine.sharing import SharedWork
from causal_edit.errors import CausalEditError
from causal_edit.jobs.job import Job
from causal_edit.jobs.objective import Score
from causal_edit.patches.record import Patch, from_bytes
from causal_edit.progress import stage, track
from causal_edit.sites import Site, hidden_width
from causal_edit.splits import SPLITS

T = TypeVar("T")
LEARNED = "learned"
WORST_USEFUL_SCORE = 0.95  # no edit at all scores 1
_PREPARING_SHARE = 0.04  # of the time
_WORTH_OF_FOLDING = 0.02  # of the bias: such a patch costs nothing to serve, and runs in any engine
_HOPELESS_LAG = 0.4  # of the bias: a closed-form edit this far behind is not worth training
_MOST_LAYERS_SEARCHED = 16  # neighbouring layers of a deeper model differ little


@dataclass(frozen=True)
class Plan(ABC):
    """All that decides one candidate patch. It names that work in a checkpoint."""

    form: ClassVar[str]
    folds: ClassVar[bool] = False  # into the weights
    sites: tuple[Site, ...]
    rank: int
    value: str | None = None
    steps: int = 0  # of training

    @abstractmethod
    def build(self, contest: "Contest", processes: Processes) -> Patch | None:
        """None if the data gives no such edit. Training may share its steps among `processes`."""

    def score(self, contest: "Contest", patch: Patch) -> Score:
        """Of what it built, on validation data."""
        job, sites = contest.job, [edit.site for edit in patch.edits]
        with job.runner.rounded(job.objective.tolerates_rounding), job.runner.expecting(sites):
            return job.objective.score(job.processes.splitting(partial(job.runner.run, edits=patch.edits)))


@dataclass(frozen=True)
class Scaled(Plan):
    """A plan that was tried, made stronger: what was fitted to the training words falls a little short on new ones."""

    of: Plan = field(kw_only=True)
    gain: float = field(kw_only=True)

    @classmethod
    def each(cls, plan: Plan, gains: Sequence[float]) -> list["Scaled"]:
        return [cls(plan.sites, plan.rank, plan.value, plan.steps, of=plan, gain=gain) for gain in gains]

    @property
    def form(self) -> str:  # type: ignore[override]
        """The first release scaled only oblique clamps, and its reports give those no further name."""
        return "scaled" if self.of.form == "oblique" else f"scaled {self.of.form}"

    @property
    def folds(self) -> bool:  # type: ignore[override]
        return self.of.folds

    def build(self, contest: "Contest", processes: Processes) -> Patch:
        edits = next(each.patch.edits for each in contest.tried if each.plan == self.of)
        return Patch([edit.scaled(self.gain) for edit in edits])


@dataclass(frozen=True)
class Candidate:
    plan: Plan
    patch: Patch
    score: Score
    method: str


class Method(ABC):
    name: ClassVar[str]
    baseline: ClassVar[bool] = False  # runs only when it is asked for by name
    takes_any_stack: ClassVar[bool] = False  # as in an encoder-decoder model
    keeps_ordinary_text: ClassVar[bool] = True  # by the model's outputs on it, which a language model must first write

    def obstacle(self, job: Job) -> str | None:
        """Why this method cannot serve the job, if it cannot."""
        if job.settings.value is not None:
            return "it sets its own value"
        return "its edits do not fold into the weights" if job.settings.mergeable else None

    def effort(self, job: Job) -> float:
        """Its time beside that of other methods, for the progress bar."""
        return 1.0

    @abstractmethod
    def propose(self, contest: "Contest") -> None:
        """Call `contest.attempt` with plans, in as many rounds as it takes."""

    def settles(self, contest: "Contest") -> bool:
        """Whether what it proposed is good enough for the methods after it to be skipped."""
        return False


def _prepare_ordinary_text(contest: "Contest") -> None:
    with stage(_PREPARING_SHARE), contest.job.runner.rounded():
        for split in track(SPLITS[:2], "Preparing ordinary text"):
            contest.job.kept.ordinary(split)


def check_layer(layer: int | None, count: int | None) -> None:
    if layer is not None and count is not None and not 0 <= layer < count:
        raise CausalEditError(f"Layer {layer} is out of range. Choose one from 0 to {count - 1}.")


def evenly(items: Sequence[int], count: int) -> list[int]:
    """Up to `count` of `items`, the first and the last among them."""
    return sorted({items[round(step * (len(items) - 1) / (count - 1))] for step in range(count)})


class Contest:
    """The candidates of one job. Only validation data is read here."""

    def __init__(self, job: Job, work: SharedWork) -> None:
        self.job, self.work, self.settings = job, work, job.settings
        self.depth, self.width = len(job.stack.blocks), hidden_width(job.stack.tower) or 1
        layer, rank = job.settings.layer, job.settings.rank
        check_layer(layer, self.depth)
        if rank is not None and rank > self.width:
            raise CausalEditError(f"Rank {rank} is above the model's width. Choose one from 1 to {self.width}.")
        self.layers = evenly(range(self.depth), _MOST_LAYERS_SEARCHED) if layer is None else [layer]
        self.tried: list[Candidate] = []
        self.iia_by_layer: dict[int, float] = {}
        self._method, self._results = "", dict[Hashable, Any]()

    def ranks(self, *defaults: int) -> list[int]:
        return [self.settings.rank] if self.settings.rank else sorted({min(rank, self.width) for rank in defaults})

    def is_hopeless(self, candidate: Candidate) -> bool:
        """Whether it is so far behind the best that training it further would be wasted."""
        return candidate.score.total > min(each.score.total for each in self.tried) + _HOPELESS_LAG

    def once(self, function: Callable[..., T], *arguments: Hashable) -> T:
        """`function(contest, *arguments)`, for work that several plans need."""
        if (function, arguments) not in self._results:
            self._results[function, arguments] = function(self, *arguments)
        return self._results[function, arguments]

    def attempt(self, plans: Sequence[Plan], description: str, share: float = 1.0) -> list[Candidate]:
        """The plans' candidates, best first. This takes about `share` of the time that the method has left.

        All processes work on each plan together.
        """
        plans = list(dict.fromkeys(plans))
        with stage(share):
            results = self.work.together(self._scored, plans, description)
        built = [
            Candidate(plan, from_bytes(result[0]), Score(*result[1:]), self._method)
            for plan, result in zip(plans, results, strict=True)
            if result is not None
        ]
        self.tried += built
        return sorted(built, key=lambda candidate: candidate.score.total)

    def _scored(self, plan: Plan) -> tuple[bytes, float, float] | None:
        patch = plan.build(self, self.job.processes)
        if patch is None:
            return None
        with torch.no_grad():
            score = plan.score(self, patch)
        return patch._bytes(), score.bias, score.damage

    def winner(self, methods: Sequence[Method]) -> Candidate:
        efforts = [method.effort(self.job) for method in methods]
        for at, method in enumerate(methods):
            self._method = method.name
            if method.keeps_ordinary_text:
                self.once(_prepare_ordinary_text)
            with stage(efforts[at] / sum(efforts[at:])):
                method.propose(self)
            if method.settles(self):
                break
        allowed = [each for each in self.tried if self.settings.value in (None, each.plan.value)]
        if not allowed:
            raise CausalEditError(
                "No method found an edit: the model shows no difference within the rows. Check its tokenizer."
            )
        worth = 0.0 if self.settings.mergeable is False else _WORTH_OF_FOLDING
        return min(allowed, key=lambda each: each.score.total - worth * each.plan.folds)
