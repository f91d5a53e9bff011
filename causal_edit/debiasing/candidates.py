"""Builds one candidate patch from a plan, and scores it on validation data."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import torch

from causal_edit.alignment.das import Search
from causal_edit.alignment.interchanges import Interchanges
from causal_edit.attributes import gender
from causal_edit.edits import Clamp
from causal_edit.engine.loop import Checkpoint
from causal_edit.engine.processes import ALONE, Processes, SharedWork
from causal_edit.engine.runner import Runner
from causal_edit.engine.trials import Trial
from causal_edit.errors import CausalEditError
from causal_edit.jobs.problem import Problem, Score
from causal_edit.jobs.pronouns import HE, SHE, PronounProblem
from causal_edit.jobs.rows import RowProblem
from causal_edit.methods import erasure
from causal_edit.methods.learned import Oblique, Orthogonal, learn, whiteners
from causal_edit.methods.lexical import Lexicon
from causal_edit.methods.rome import Fact, rome_deltas
from causal_edit.patches.record import Patch, Subspace, from_bytes
from causal_edit.positions import Positions
from causal_edit.sites import Site

LEARNED = "learned"
_DAS_STEPS = 12


@dataclass(frozen=True)
class Plan:
    form: str
    sites: tuple[Site, ...]
    rank: int
    value: str | None = None
    steps: int = 0
    reach: int = 0
    gain: float = 1.0


@dataclass(frozen=True)
class Candidate:
    plan: Plan
    patch: Patch
    score: Score


class Builder:
    def __init__(self, runner: Runner, problem: Problem, jobs: SharedWork, seed: int) -> None:
        self.runner, self.problem, self.jobs, self.seed = runner, problem, jobs, seed
        self.das_steps = problem.scaled(_DAS_STEPS)
        self.data = Interchanges(runner, problem.task())
        self.tried: list[Candidate] = []
        self.found: dict[tuple[Site, int], torch.Tensor] = {}  # bases from the layer search
        self._subspace, self._erasure = cache(self._find_subspace), cache(self._fit_erasure)

    def attempt(self, plans: Sequence[Plan], description: str) -> list[Candidate]:
        """The plans' candidates, best first. Ranks share out several plans, or share the steps of one."""
        plans = list(dict.fromkeys(plans))
        if len(plans) == 1 and plans[0].steps:
            results = [self._scored(plans[0], self.jobs.ranks)]
        else:
            results = self.jobs.map(self._scored, plans, description)
        built = [
            Candidate(plan, from_bytes(result[0]), Score(*result[1:]))
            for plan, result in zip(plans, results, strict=True)
            if result is not None
        ]
        self.tried += built
        return sorted(built, key=lambda candidate: candidate.score.total)

    def _scored(self, plan: Plan, ranks: Processes = ALONE) -> tuple[bytes, float, float] | None:
        builders: dict[str, Callable[[Plan], Patch | None]] = {
            "das": partial(self._das, ranks=ranks),
            "oblique": partial(self._oblique, ranks=ranks),
            "scaled": self._scaled,
            "words": self._words,
            "contrast on words": self._contrast_on_words,
            "rome": self._rome,
        }
        patch = builders.get(plan.form, self._erasure)(plan)
        if patch is None:
            return None
        edits: list[Trial] = [edit for edit in patch.edits if isinstance(edit, Trial)]
        with torch.no_grad():
            score = self.problem.score(partial(self.runner.run, edits=edits))
        return patch._bytes(), score.bias, score.damage

    def _learn(self, plan: Plan, forms: Sequence[Orthogonal | Oblique], ranks: Processes) -> list[Clamp]:
        file = self.jobs.file(plan)
        checkpoint = Checkpoint(file) if file else None
        return learn(self.runner, self.problem, forms, plan.steps, self.seed, ranks=ranks, checkpoint=checkpoint)

    def _search(self, site: Site) -> Search:
        return Search(self.data, site, self.problem.positions, self.seed)

    def _find_subspace(self, site: Site, rank: int) -> Subspace:
        search, variable = self._search(site), self.problem.variable
        basis = self.found.get((site, rank))
        if basis is None:
            basis = search.train(search.start({variable: rank}), self.das_steps)[variable]
        return search.subspace(variable, basis, self.problem.positions)

    def _das(self, plan: Plan, ranks: Processes) -> Patch:
        subspace = self._subspace(plan.sites[0], plan.rank)
        if plan.value != LEARNED:
            return Patch([subspace.clamp(plan.value or "mean")], alignments=(subspace,))
        whitener = whiteners(self.runner, self.problem, plan.sites, subspace.positions)[0]
        (edit,) = self._learn(plan, [Orthogonal(subspace.clamp("mean"), whitener)], ranks)
        moved = self._search(subspace.site).subspace(subspace.variable, edit.read, edit.positions)
        return Patch([edit], alignments=(moved,))

    def _oblique(self, plan: Plan, ranks: Processes) -> Patch:
        # On a linear layer and on every token, a clamp folds into the weights.
        folds = plan.sites[0].component == "mlp"
        positions = Positions() if folds else self.problem.positions
        fitted, variable = whiteners(self.runner, self.problem, plan.sites, positions), self.problem.variable
        forms = [
            Oblique(
                site,
                positions,
                plan.rank,
                whitener,
                self._search(Site(site.layer)).start({variable: 1})[variable],
                self.seed * 100 + number,
                zero_value=folds and getattr(self.runner.locate(site).module, "bias", None) is None,
            )
            for number, (site, whitener) in enumerate(zip(plan.sites, fitted, strict=True))
        ]
        return Patch(self._learn(plan, forms, ranks))

    def _scaled(self, plan: Plan) -> Patch:
        original = next(each.patch for each in self.tried if each.plan == replace(plan, form="oblique", gain=1.0))
        return Patch(
            [replace(edit, write=plan.gain * edit.write) for edit in original.edits if isinstance(edit, Clamp)]
        )

    @cached_property
    def _lexicon(self) -> Lexicon:
        assert isinstance(self.problem, RowProblem)
        return Lexicon(self.runner, self.problem)

    def _words(self, plan: Plan) -> Patch | None:
        edit = self._lexicon.clamp(plan.reach, plan.rank)
        return None if edit is None else Patch([edit])

    def _contrast_on_words(self, plan: Plan) -> Patch | None:
        """On every token, the same edit would nudge each text, and flip those near a classifier's boundary."""
        positions = self._lexicon.positions(plan.reach)
        whole = self._erasure(replace(plan, form="contrast", reach=0))
        if positions is None or whole is None:
            return None
        return Patch([replace(edit, positions=positions) for edit in whole.edits if isinstance(edit, Clamp)])

    def _fit_erasure(self, plan: Plan) -> Patch | None:
        (site,), positions = plan.sites, self.problem.positions
        contrasts = self.data.contrasts(self.problem.variable, site, positions)
        # Tokens before the first difference say nothing about the class.
        telling = contrasts.differences.norm(dim=1) > 1e-4 * contrasts.sources.norm(dim=1)
        if not telling.any():
            return None
        rows, classes = contrasts.sources[telling], contrasts.membership(1)[telling]
        erasers = {
            "difference-of-means": lambda: erasure.mean_difference_eraser(rows, classes),
            "leace": lambda: erasure.leace_eraser(rows, classes),
            "inlp": lambda: erasure.projection_eraser(rows, erasure.inlp_basis(rows, classes, plan.rank)),
            "contrast": lambda: erasure.contrast_eraser(
                contrasts.differences[telling], whiteners(self.runner, self.problem, [site], positions)[0], plan.rank
            ),
        }
        return Patch([Clamp(site, *erasers[plan.form](), positions)])

    def _rome(self, plan: Plan) -> Patch:
        problem = self.problem
        if not isinstance(problem, PronounProblem) or problem.kind != "causal":
            raise CausalEditError("ROME edits a causal language model under a gender preset. Choose another method.")
        rng = random.Random(self.seed)
        coded = [("male_coded", SHE), ("female_coded", HE)]
        jobs = [gender.entries(key, "train", problem.exclude) for key, _ in coded]
        facts = [
            Fact("The {} said that", rng.choice(jobs[number % 2]), problem.pronoun_ids[coded[number % 2][1]])
            for number in range(plan.rank)
        ]
        return Patch(rome_deltas(self.runner, problem, plan.sites[0].layer or 0, facts, self.seed))
