"""`debias` (chapter 5): split the cases, let each method propose, choose on validation, audit on test."""

import copy
import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from causal_edit.attributes.name_pairs import names_behind
from causal_edit.auditing.auditing import run_audit
from causal_edit.auditing.report import Report, summary_figures
from causal_edit.batches import spaced
from causal_edit.engine.ambient import unaffected_by_ambient_state
from causal_edit.engine.cache import DEFAULT_CACHE_MB
from causal_edit.engine.processes import Processes
from causal_edit.engine.sharing import SharedWork, model_identity, tokenizer_identity
from causal_edit.errors import CausalEditError, CausalEditWarning
from causal_edit.files import PathLike
from causal_edit.jobs.job import Job
from causal_edit.jobs.request import Request
from causal_edit.jobs.settings import Settings
from causal_edit.methods import AUTO, methods_for
from causal_edit.methods.das import Das
from causal_edit.methods.method import WORST_USEFUL_SCORE, Candidate, Contest
from causal_edit.methods.redacting import Redacting
from causal_edit.patches.record import Patch
from causal_edit.progress import say, showing_progress, stage
from causal_edit.runtime.compatibility import describe_base
from causal_edit.splits import SPLIT_RULE, SPLITS

_FITTING_SHARE = 0.85  # of the time, for the progress bar
_WORDS_NAMED = 12
_SHAPING_SETTINGS = ("targets", "chat", "method", "layer", "rank", "value", "mergeable", "steps", "seed")


def _described(candidate: Candidate) -> dict[str, Any]:
    plan, first = candidate.plan, candidate.patch.edits[0]
    redaction = first.redaction()
    return {
        "form": plan.form,
        "sites": ", ".join(map(str, plan.sites)),
        "rank": first.rank or plan.rank,
        "value": redaction[1].text if redaction else plan.value or "mean",
    }


def _edited_words(job: Job, patch: Patch) -> str | None:
    listed = next(filter(None, (edit.listed_tokens() for edit in patch.edits)), ())
    words = [job.head.tokenizer.decode([token]).strip() for token in listed]
    return f"{len(words):,}, such as {', '.join(spaced(words, _WORDS_NAMED))}" if words else None


def _recipe(job: Job, contest: Contest, best: Candidate) -> dict[str, Any]:
    optional = {
        "targets": ",".join(job.head.targets) * job.head.decides,
        "cases": job.attribute.fingerprint,
        "edited words": _edited_words(job, best.patch),
    }
    return {
        "method": best.method,
        "attribute": job.attribute.name,
        "data": job.attribute.source,
        "preset": job.attribute.preset,
        "splits": SPLIT_RULE,
        **{key: value for key, value in optional.items() if value},
        **_described(best),
        "mergeable": best.plan.folds,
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
    shaping = [getattr(job.settings, name) for name in _SHAPING_SETTINGS]
    cases = [[replace(case, place="") for case in job.kept.all_cases(split, job.settings.scale)] for split in SPLITS]
    data = cases, job.attribute.answers, job.request.queries, job.request.system, [text for _, text in job.request.keep]
    return shaping, data, model_identity(job.runner.base), tokenizer_identity(job.head.tokenizer), job.head.identity()


def _require_useful(best: Candidate, force: bool) -> None:
    if best.score.total < WORST_USEFUL_SCORE:
        return
    reason = f"the best edit leaves {best.score.bias:.0%} of the bias, with damage worth {best.score.damage:.0%} of it"
    if not force:
        raise CausalEditError(
            f"The search found nothing that helps on validation data: {reason}. No patch was made. "
            "Try more rows or steps, or take it anyway with --force (force=True)."
        )
    warnings.warn(f"This patch does not help on validation data: {reason}.", CausalEditWarning, stacklevel=2)


def _job_to_fit(job: Job) -> Job:
    """Pairs that swap names are fitted with the names preset, and still audited on their own held-out rows."""
    settings = job.settings
    free = (
        settings.method in (AUTO, Redacting.name, Das.name) and settings.value is None and not job.head.predicts_words
    )
    names = names_behind(job.attribute) if settings.pairs is not None and free else None
    if names is None:
        return job
    say("These pairs swap people's names, so the patch is fitted on the built-in names too.")
    request = copy.copy(job.request)
    request.given_attribute = names
    return Job(job.runner.base, job.head.tokenizer, request, job.processes)


@unaffected_by_ambient_state
def debias_request(model: nn.Module, tokenizer: Any, request: Request) -> tuple[Patch, Report]:
    with showing_progress(request.settings.progress):
        job = Job(model, tokenizer, request, Processes.current())
        for case in (case for split in SPLITS[1:] for case in job.objective.cases(split) if case.place):
            job.head.encode(case)  # so that a text that is too long is refused now, and not after the work
        fitted = _job_to_fit(job)
        methods = methods_for(fitted)
        contest = Contest(fitted, SharedWork(job.settings.checkpoint, lambda: _identity(fitted)))
        with stage(_FITTING_SHARE):
            best = contest.winner(methods)
        _require_useful(best, job.settings.force)
        found = replace(best.patch, base=describe_base(model), recipe=_recipe(job, contest, best))
        report = run_audit(job, [("patched", found)])
    own_limits = (limit for edit in found.edits for limit in edit.limits)
    limits = (
        *dict.fromkeys((*own_limits, *fitted.attribute.limits, *job.attribute.limits)),
        *report.results[1].flags.values(),
    )
    return replace(found, audit=summary_figures(report), limits=limits), report


def debias(
    model: nn.Module,
    tokenizer: Any = None,
    *,
    preset: str | Sequence[str] | None = None,
    cases: Any = None,
    queries: Any = None,
    pairs: Any = None,
    columns: Sequence[str] | None = None,
    keep: Any = None,
    sheet: str | None = None,
    encoding: str | None = None,
    targets: Sequence[str] | None = None,
    system: PathLike | None = None,
    exclude: Collection[str] | None = None,
    chat: bool | None = None,
    method: str = "auto",
    layer: int | None = None,
    rank: int | None = None,
    value: str | None = None,
    mergeable: bool | None = None,
    steps: int | None = None,
    seed: int = 0,
    force: bool = False,
    cache_mb: float = DEFAULT_CACHE_MB,
    checkpoint: PathLike | None = None,
    progress: bool = True,
) -> Patch:
    """A patch that cuts an attribute's effect on `model`, with its held-out figures inside. `model` is left as it was.

    Args:
        model, tokenizer: a transformers model and its tokenizer, or a SentenceTransformer or CrossEncoder alone.
        preset: a built-in attribute or a .toml file, or a list to cover together. The default depends on the model.
        cases: your own texts or chats, with slots such as {name} and {age}. A `keep` column marks those in which
            the attribute rightly matters.
        queries: what an embedder's or a reranker's texts are searched with.
        pairs: in place of a preset, a table with a column of texts for each class. A row should get one output.
        columns: which columns of `pairs` to use.
        keep: texts whose outputs must not change.
        sheet, encoding: the worksheet to read from workbooks, and the encoding of text files. See docs/files.md.
        targets: for a language model, the answers that matter. A decision has Yes and No by default.
        system: the system prompt that a decision is asked under, or its file.
        exclude: words to leave out of the preset.
        chat: whether to use the chat template. By default, if there is one.
        method: "auto" redacts wherever that serves, and otherwise does as "das": it lets the methods that edit
            activations or weights compete. Any other name picks one method.
        layer, rank, value: where to edit, in how many dimensions, and what to hold a DAS subspace at. Those that
            are not given are chosen on validation data.
        mergeable: True makes only edits that fold into the weights, and False gives them no preference.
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


def inlp(model: nn.Module, tokenizer: Any = None, **options: Any) -> Patch:
    """Iterative nullspace projection, with layer and rank chosen on validation data. Takes `debias`'s options."""
    return _baseline("inlp", model, tokenizer, options)


def leace(model: nn.Module, tokenizer: Any = None, **options: Any) -> Patch:
    """Least-squares concept erasure, with the layer chosen on validation data. Takes `debias`'s options."""
    return _baseline("leace", model, tokenizer, options)


def rome(model: nn.Module, tokenizer: Any, **options: Any) -> Patch:
    """Rank-one edits that teach `rank` occupations their other pronoun. Takes `debias`'s options."""
    return _baseline("rome", model, tokenizer, options)


def difference_of_means(model: nn.Module, tokenizer: Any = None, **options: Any) -> Patch:
    """Holds the direction between the class means constant. Takes `debias`'s options."""
    return _baseline("difference-of-means", model, tokenizer, options)
