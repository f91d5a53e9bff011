"""`debias` (chapter 5): split the cases, let each method propose, choose on validation, audit on test."""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from causal_edit.auditing.auditing import run_audit
from causal_edit.auditing.report import Report, summary_figures
from causal_edit.edits import Clamp
from causal_edit.engine.ambient import unaffected_by_ambient_state
from causal_edit.engine.cache import DEFAULT_CACHE_MB
from causal_edit.engine.sharing import SharedWork, model_identity, tokenizer_identity
from causal_edit.errors import CausalEditError, CausalEditWarning
from causal_edit.files import PathLike
from causal_edit.jobs.job import Job
from causal_edit.jobs.request import Request
from causal_edit.jobs.settings import Settings
from causal_edit.methods import methods_for
from causal_edit.methods.method import Candidate, Contest
from causal_edit.patches.record import Patch
from causal_edit.progress import showing_progress, track
from causal_edit.runtime.compatibility import describe_base
from causal_edit.splits import SPLIT_RULE, SPLITS

_WORST_USEFUL_SCORE = 0.95  # no edit at all scores 1


def _described(candidate: Candidate) -> dict[str, Any]:
    plan, first = candidate.plan, candidate.patch.edits[0]
    return {
        "form": plan.form,
        "sites": ", ".join(map(str, plan.sites)),
        "rank": len(first.value) if isinstance(first, Clamp) else plan.rank,
        "value": plan.value or "mean",
    }


def _recipe(contest: Contest, best: Candidate) -> dict[str, Any]:
    job = contest.job
    return {
        "method": best.method,
        "attribute": job.attribute.name,
        "data": job.attribute.source,
        "preset": job.attribute.preset,
        "splits": SPLIT_RULE,
        **_described(best),
        "steps": job.settings.budget,
        "seed": job.settings.seed,
        "chat": job.head.chat,
        "sweep": [{"layer": layer, "iia": round(iia, 4)} for layer, iia in sorted(contest.iia_by_layer.items())],
        "tried": [
            {**_described(each), "bias": round(each.score.bias, 4), "damage": round(each.score.damage, 4)}
            for each in contest.tried
        ],
    }


def _identity(job: Job) -> tuple:
    """Everything that shapes the work, with files as what was read from them."""
    settings = replace(job.settings, pairs=job.settings.pairs is not None or None, keep=None, checkpoint=None)
    data = [[replace(case, place="") for case in job.attribute.cases(split)] for split in SPLITS], job.attribute.answers
    unshaping = {"force": False, "generations": 0, "progress": False, "cache_mb": 0, "sheet": None, "encoding": None}
    models = model_identity(job.runner.base), tokenizer_identity(job.head.tokenizer)
    return replace(settings, **unshaping), data, [text for _, text in job.request.keep], models  # type: ignore[arg-type]


def _require_useful(best: Candidate, force: bool) -> None:
    if best.score.total < _WORST_USEFUL_SCORE:
        return
    reason = f"the best edit leaves {best.score.bias:.0%} of the bias, with damage worth {best.score.damage:.0%} of it"
    if not force:
        raise CausalEditError(
            f"The search found nothing that helps on validation data: {reason}. No patch was made. "
            "Try more rows or steps, or take it anyway with --force (force=True)."
        )
    warnings.warn(f"This patch does not help on validation data: {reason}.", CausalEditWarning, stacklevel=2)


@unaffected_by_ambient_state
def debias_request(model: nn.Module, tokenizer: Any, request: Request) -> tuple[Patch, Report]:
    job = Job(model, tokenizer, request)
    methods, contest = methods_for(job), Contest(job, SharedWork(job.settings.checkpoint, lambda: _identity(job)))
    with showing_progress(job.settings.progress):
        for split in track(SPLITS[:2], "Preparing ordinary text"):
            with job.runner.rounded():
                job.kept.ordinary(split)
        best = contest.winner(methods)
        _require_useful(best, job.settings.force)
        found = replace(best.patch, base=describe_base(model), recipe=_recipe(contest, best))
        report = run_audit(job, [("patched", found)])
    limits = (*job.attribute.limits, *report.results[1].flags.values())
    return replace(found, audit=summary_figures(report), limits=limits), report


def debias(
    model: nn.Module,
    tokenizer: Any,
    *,
    preset: str | None = None,
    pairs: Any = None,
    columns: Sequence[str] | None = None,
    keep: Any = None,
    sheet: str | None = None,
    encoding: str | None = None,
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

    Args:
        preset: a built-in attribute, or a .toml file. The default depends on the kind of model.
        pairs: in place of a preset, a table with a column of texts for each class. A row should get one output.
        columns: which columns of `pairs` to use.
        keep: texts whose outputs must not change.
        sheet, encoding: the worksheet to read from workbooks, and the encoding of text files. See docs/files.md.
        targets: for a language model, the next words that matter.
        exclude: words to leave out of the preset.
        chat: whether to use the chat template. By default, if there is one.
        method: "das" lets every method but the baselines compete. Any other name picks one method.
        layer, rank, value: where to edit, in how many dimensions, and what to hold a DAS subspace at. Those that
            are not given are chosen on validation data.
        mergeable: make only edits that fold into the weights.
        steps: the training budget. Fewer is faster and rougher.
        seed: the same seed gives the same patch.
        force: return the best patch even if it does not help on validation data, where the default is to raise.
        cache_mb: memory for cached activations.
        checkpoint: a folder for finished work, from which a rerun resumes.
        progress: show progress on standard error.
    """
    return debias_request(model, tokenizer, Request(Settings.among(locals())))[0]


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
