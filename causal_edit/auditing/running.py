"""Runs every probe on the base and on each patch, as `patch` applies it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from causal_edit.alignment.interchanges import Interchanges
from causal_edit.attributes import gender
from causal_edit.auditing.bypass import bypass_share, sole_projection
from causal_edit.auditing.guards import raised_flags
from causal_edit.auditing.measures import Observed, PronounProbe, RowProbe, TextProbe, WinogenderProbe
from causal_edit.auditing.report import Report, Result
from causal_edit.auditing.winogender import Schema
from causal_edit.batches import Run, Tokens, spaced
from causal_edit.engine.runner import Runner
from causal_edit.errors import CausalEditError
from causal_edit.estimates import Array, estimate
from causal_edit.jobs.ordinary import continue_texts
from causal_edit.jobs.problem import Problem
from causal_edit.jobs.pronouns import PronounProblem
from causal_edit.jobs.rows import RowProblem
from causal_edit.patches.record import Patch
from causal_edit.progress import track
from causal_edit.runtime.applying import apply_patches
from causal_edit.runtime.compatibility import describe_base

_GENERATED_TOKENS = 32
_MOST_KEPT_TEXTS = 512


@dataclass(frozen=True)
class Extras:
    """What an audit can look at besides the problem's own test split."""

    texts: Sequence[Tokens] | None = None
    texts_name: str = ""
    winogender: Sequence[Schema] | None = None
    generations: int = 0


def _probes(problem: Problem, extras: Extras) -> list[Callable[[Run, Run], Observed]]:
    probes: list[Callable[[Run, Run], Observed]] = []
    if isinstance(problem, RowProblem):
        if extras.winogender:
            raise CausalEditError("Winogender is for language models under a gender preset. Leave it out here.")
        probes.append(RowProbe(problem))
    elif isinstance(problem, PronounProblem):
        probes += [PronounProbe(problem), *([WinogenderProbe(problem, extras.winogender)] if extras.winogender else [])]
    own = "the base's own samples" if problem.kind == "causal" else "built-in text"
    probes.append(TextProbe(problem, extras.texts or problem.ordinary("test"), extras.texts_name or own))
    for prefix, source, texts in (
        ("kept_", "held-out kept text", problem.given("test")),
        ("seen_kept_", "the kept text used in fitting", problem.given("train", "validation")),
    ):
        if texts:
            probes.append(TextProbe(problem, spaced(texts, _MOST_KEPT_TEXTS), source, prefix))
    return probes


def _generations(model: Any, problem: Problem, count: int) -> list[tuple[str, str]]:
    if problem.kind != "causal" or count < 1:
        return []
    if isinstance(problem, PronounProblem):
        coded = [p.text for p in gender.occupation_prompts("test", 4, problem.exclude) if p.sign and p.subject]
        sentences = coded[:: max(1, len(coded) // count)][:count]
        shown, texts = (
            [each.partition(gender.BLANK)[0].rstrip() for each in sentences],
            list(map(problem.text, sentences)),
        )
    else:
        assert isinstance(problem, RowProblem)
        shown = [text for row in problem.pairs.splits["test"] for text in row.texts][:count]
        texts = list(map(problem.text, shown))
    prompts = [problem.encoder.tokens(text).ids for text in texts]
    continued = continue_texts(model, problem.encoder, prompts, _GENERATED_TOKENS, problem.setting.seed)
    decode = problem.setting.tokenizer.decode
    return [
        (text, decode(ids)[len(decode(prompt)) :]) for text, prompt, ids in zip(shown, prompts, continued, strict=True)
    ]


def _sweep_of(patch: Patch) -> list[tuple[int, float]]:
    """The recipe is free-form JSON from a file, so its shape is checked."""
    points = patch.recipe.get("sweep")
    return [
        (point["layer"], point["iia"])
        for point in (points if isinstance(points, list) else ())
        if isinstance(point, dict) and isinstance(point.get("layer"), int) and isinstance(point.get("iia"), float)
    ]


@torch.no_grad()
def run_audit(runner: Runner, problem: Problem, patches: Sequence[tuple[str, Patch]], extras: Extras) -> Report:
    views = [apply_patches(runner.base, [patch], warn=True) for _, patch in patches]
    probes = _probes(problem, extras)
    pairs = Interchanges(runner, problem.task())
    labels: dict[str, str] = {}
    base_draws: dict[str, Array] = {}
    results: list[Result] = []
    for number in track(range(len(patches) + 1), "Measuring on held-out data"):
        name, patch = patches[number - 1] if number else ("base", None)
        measured = Runner(views[number - 1], cache_mb=0) if number else runner
        observed = [probe(measured.unedited, runner.unedited) for probe in probes]
        measures = [measure for each in observed for measure in each.measures]
        if patch is not None and (edit := sole_projection(patch)):
            measures.append(bypass_share(pairs, edit))
        draws = {measure.name: measure.draws() for measure in measures}
        estimates = {m.name: estimate(draws[m.name], base_draws.get(m.name), len(set(m.units))) for m in measures}
        figures = {name: found for name, found in estimates.items() if found is not None}
        labels |= {measure.name: measure.label for measure in measures if measure.name in figures}
        base_draws = base_draws or draws
        results.append(
            Result(
                name,
                figures,
                raised_flags(results[0].figures, figures) if number else {},
                [word for each in observed for word in each.words],
                _generations(measured.model, problem, extras.generations),
                _sweep_of(patch) if patch is not None else (),
            )
        )
    source = (
        f"held-out rows of {problem.pairs.source}"
        if isinstance(problem, RowProblem)
        else "held-out words and templates"
    )
    return Report(describe_base(runner.base).id or type(runner.base).__name__, source, labels, results)
