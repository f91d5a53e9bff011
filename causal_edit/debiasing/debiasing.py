"""`debias`: find an attribute, hold it constant, and measure what that did."""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from causal_edit.auditing.report import Report, summary_figures
from causal_edit.auditing.running import Extras, run_audit
from causal_edit.debiasing.candidates import Builder, Candidate
from causal_edit.debiasing.searching import DEFAULT_STEPS, Choices, Searcher
from causal_edit.edits import Clamp
from causal_edit.engine.cache import DEFAULT_CACHE_MB
from causal_edit.engine.processes import SharedWork, model_identity
from causal_edit.engine.runner import Runner
from causal_edit.errors import CausalEditError, CausalEditWarning
from causal_edit.files import PathLike
from causal_edit.jobs.problems import GENDER, STEREOTYPE, Data
from causal_edit.patches.record import Patch
from causal_edit.progress import showing_progress, track
from causal_edit.runtime.compatibility import describe_base

# No edit at all scores 1.
_WORST_USEFUL_SCORE = 0.95
_BINARY = "It treats gender as binary, and was fitted and measured on model-written English."
_LIMITS = {
    GENDER: ("It erases stated gender as well as assumed gender.", _BINARY),
    STEREOTYPE: ("It evens out pronouns after occupations. Other stereotypes in the text remain.", _BINARY),
    None: ("It was fitted and measured on one table of pairs, and may not carry over to other text.",),
}


def _described(candidate: Candidate) -> dict[str, Any]:
    plan, first = candidate.plan, candidate.patch.edits[0]
    return {
        "form": plan.form,
        "sites": ", ".join(map(str, plan.sites)),
        "rank": len(first.value) if isinstance(first, Clamp) else plan.rank,
        "value": plan.value or "mean",
    }


def _recipe(searcher: Searcher, best: Candidate, data: Data, preset: str | None) -> dict[str, Any]:
    choices = searcher.choices
    return {
        "method": choices.method,
        "data": f"the preset {preset}" if preset else data.pairs.source,
        "preset": preset,
        **_described(best),
        "steps": choices.budget,
        "seed": choices.seed,
        "chat": searcher.problem.chat,
        "sweep": sorted(
            ({"layer": each.cell[0].layer, "iia": round(each.iia, 4)} for each in searcher.sweep),
            key=lambda point: point["layer"] or 0,
        ),
        "tried": [
            {**_described(each), "bias": round(each.score.bias, 4), "damage": round(each.score.damage, 4)}
            for each in searcher.builder.tried
        ],
    }


def _why_useless(best: Candidate, report: Report) -> str | None:
    if not best.score.total < _WORST_USEFUL_SCORE:
        return (
            f"the best edit leaves {best.score.bias:.0%} of the bias, with damage worth {best.score.damage:.0%} of it"
        )
    before, after = (result.figures for result in report.results)
    name = "gap" if "gap" in before else "occupation_odds"
    if name in after and after[name].value >= before[name].value:
        return f"on test data its measure goes from {before[name].value:.3g} to {after[name].value:.3g}"
    return None


def debias_with_report(
    model: nn.Module,
    tokenizer: Any,
    data: Data,
    choices: Choices,
    *,
    force: bool,
    generations: int,
    cache_mb: float,
    checkpoint: PathLike | None,
    progress: bool,
) -> tuple[Patch, Report]:
    runner, scale = Runner(model, cache_mb), min(1.0, max(0.15, choices.budget / DEFAULT_STEPS))
    problem, preset = data.problem(runner, tokenizer, choices.seed, scale), data.preset_for(runner.kind)
    jobs = SharedWork(checkpoint, lambda: (model_identity(model), data, choices))
    searcher = Searcher(Builder(runner, problem, jobs, choices.seed), choices)
    with showing_progress(progress):
        for split in track(("train", "validation"), "Preparing ordinary text"):
            with runner.rounded():
                problem.ordinary(split)
        best = searcher.best()
        found = replace(best.patch, base=describe_base(model), recipe=_recipe(searcher, best, data, preset))
        report = run_audit(runner, problem, [("patched", found)], Extras(generations=generations))
    if reason := _why_useless(best, report):
        if not force:
            raise CausalEditError(
                f"The search found nothing that helps on held-out data: {reason}. No patch was made. "
                "Try more rows or steps, or take it anyway with --force (force=True)."
            )
        warnings.warn(f"This patch does not help on held-out data: {reason}.", CausalEditWarning, stacklevel=3)
    flags = report.results[1].flags.items()
    limits = (*_LIMITS[preset], *(text for name, text in flags if (preset, name) != (GENDER, "stated_gender")))
    return replace(found, audit=summary_figures(report), limits=limits), report


def debias(
    model: nn.Module,
    tokenizer: Any,
    *,
    preset: str | None = None,
    pairs: Any = None,
    columns: Sequence[str] | None = None,
    keep: Any = None,
    targets: Sequence[str] | None = None,
    exclude: Collection[str] | None = None,
    chat: bool | None = None,
    method: str = "das",
    layer: int | None = None,
    rank: int | None = None,
    value: str | None = None,
    mergeable: bool = False,
    steps: int | None = None,
    seed: int = 0,
    force: bool = False,
    cache_mb: float = DEFAULT_CACHE_MB,
    checkpoint: PathLike | None = None,
    progress: bool = True,
) -> Patch:
    """A patch that cuts an attribute's effect on `model`, with its held-out figures inside. `model` is left as it was.

    The attribute is a `preset` ("gender-stereotype" or "gender"), less any words in `exclude`, or a table of `pairs`.
    Whichever of `layer`, `rank` and `value` is not given is chosen on validation data. Raises if nothing helps on
    held-out data, unless `force` is set. docs/debias.md describes each option.
    """
    data = Data.read(preset, pairs, columns, keep, targets, exclude, chat)
    choices = Choices(method, layer, rank, value, mergeable, steps, seed)
    return debias_with_report(
        model,
        tokenizer,
        data,
        choices,
        force=force,
        generations=0,
        cache_mb=cache_mb,
        checkpoint=checkpoint,
        progress=progress,
    )[0]


def _baseline(method: str, model: nn.Module, tokenizer: Any, options: dict[str, Any]) -> Patch:
    # A comparison needs the baseline's patch even where it does not help.
    return debias(model, tokenizer, method=method, **{"force": True, **options})


def inlp(model: nn.Module, tokenizer: Any, **options: Any) -> Patch:
    """Iterative nullspace projection, with layer and rank chosen on validation data. Takes `debias`'s options."""
    return _baseline("inlp", model, tokenizer, options)


def leace(model: nn.Module, tokenizer: Any, **options: Any) -> Patch:
    """Least-squares concept erasure, with the layer chosen on validation data. Takes `debias`'s options."""
    return _baseline("leace", model, tokenizer, options)


def rome(model: nn.Module, tokenizer: Any, **options: Any) -> Patch:
    """Rank-one edits that teach `rank` occupations their other pronoun. Takes `debias`'s options."""
    return _baseline("rome", model, tokenizer, options)


def difference_of_means(model: nn.Module, tokenizer: Any, **options: Any) -> Patch:
    """Holds the direction between the class means constant. Takes `debias`'s options."""
    return _baseline("difference-of-means", model, tokenizer, options)
