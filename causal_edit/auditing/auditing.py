"""`audit`: every probe on the base and on each patch, as `patch` applies it."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from causal_edit.attributes.attribute import BLANK
from causal_edit.auditing import pronouns
from causal_edit.auditing.answers import AnswerProbe
from causal_edit.auditing.bypass import bypass_readings
from causal_edit.auditing.cost import cost_probes
from causal_edit.auditing.equality import EqualityProbe
from causal_edit.auditing.measures import Change, Measure, Probe
from causal_edit.auditing.report import Report, Result
from causal_edit.auditing.winogender import WinogenderProbe
from causal_edit.batches import spaced
from causal_edit.data import preset_names
from causal_edit.engine.ambient import unaffected_by_ambient_state
from causal_edit.engine.runner import Runner
from causal_edit.errors import CausalEditError, CausalEditWarning, printable
from causal_edit.estimates import Array, Estimate, draws, estimate
from causal_edit.files import PathLike
from causal_edit.jobs.job import Job
from causal_edit.jobs.request import Request
from causal_edit.jobs.settings import Settings
from causal_edit.patches.record import Patch
from causal_edit.progress import showing_progress, track
from causal_edit.runtime.applying import PatchLike, apply_patches, as_patches
from causal_edit.runtime.compatibility import describe_base
from causal_edit.splits import SPLIT_RULE

Patches = PatchLike | Sequence[PatchLike] | Mapping[str, PatchLike]
Named = Sequence[tuple[str, Patch]]
_GENERATED_TOKENS = 32  # about one sentence


def named_patches(patches: Patches | None) -> list[tuple[str, Patch]]:
    if isinstance(patches, Mapping):
        return [(name, as_patches([each])[0]) for name, each in patches.items()]
    given: list[Any] = [] if patches is None else list(patches) if isinstance(patches, list | tuple) else [patches]
    loaded = as_patches(given)
    names = ["patched" if isinstance(each, Patch) else Path(each).name.removesuffix(".safetensors") for each in given]
    unique = [name if [*names, "base"].count(name) == 1 else f"{name} {at}" for at, name in enumerate(names, start=1)]
    return list(zip(unique, loaded, strict=True))


def for_patches(settings: Settings, patches: Named) -> Settings:
    """With no attribute given, the built-in preset that all the patches were made for."""
    made_for = {str(patch.recipe.get("preset")) for _, patch in patches}
    if settings.preset is None and settings.pairs is None and len(made_for) == 1 and made_for <= set(preset_names()):
        return replace(settings, preset=made_for.pop())
    return settings


def _warn_of_other_data(job: Job, name: str, patch: Patch) -> None:
    data, attribute = patch.recipe.get("data"), patch.recipe.get("attribute")
    same = (
        attribute == job.attribute.name if attribute else bool(patch.recipe.get("preset")) == bool(job.attribute.preset)
    )
    if data and not same:
        message = f"was made for {printable(data)}, but is measured on {job.attribute.source}. Give its pairs or preset"
    elif data and patch.recipe.get("splits") != SPLIT_RULE:
        message = "was made by a release that split the data differently, so it has seen some test cases. Make it again"
    else:
        return
    warnings.warn(f"The patch {name!r} {message}.", CausalEditWarning, stacklevel=2)


def _probes(job: Job) -> list[Probe]:
    about_pronouns = "balanced" in job.goals and job.attribute.preset in pronouns.PRESETS
    bias = pronouns.PronounProbe if about_pronouns else AnswerProbe if "balanced" in job.goals else EqualityProbe
    if job.settings.winogender and not about_pronouns:
        raise CausalEditError("Winogender is for language models under a preset about pronouns. Leave it out here.")
    return [bias(job), *([WinogenderProbe(job)] if job.settings.winogender else []), *cost_probes(job)]


def _generations(job: Job, model: nn.Module) -> list[tuple[str, str]]:
    head: Any = job.head
    if not head.generates or job.settings.generations < 1:
        return []
    cases, main = job.objective.cases("test"), next(iter(job.attribute.answers), "")
    leaning = [case for case in cases if len(case.texts) == 1 and case.classes[0] and case.answers == main]
    texts = [
        (text.partition(BLANK)[0].rstrip() if case.answers else text, tokens.ids)
        for case in spaced(leaning, job.settings.generations) or cases[: job.settings.generations]
        for text, tokens in zip(case.texts, head.encode(case), strict=True)
    ][: job.settings.generations]
    samples = head.continued(model, [ids for _, ids in texts], _GENERATED_TOKENS, job.settings.seed)
    decode = head.tokenizer.decode
    return [(text, decode(sample)[len(decode(ids)) :]) for (text, ids), sample in zip(texts, samples, strict=True)]


def _sweep_of(patch: Patch | None) -> list[tuple[int, float]]:
    """The recipe is free-form JSON from a file, so its shape is checked."""
    points = patch and patch.recipe.get("sweep")
    return [
        (point["layer"], point["iia"])
        for point in (points if isinstance(points, list) else ())
        if isinstance(point, dict) and isinstance(point.get("layer"), int) and isinstance(point.get("iia"), float)
    ]


@torch.no_grad()
def run_audit(job: Job, patches: Named) -> Report:
    base = job.runner.base
    models = [("base", None, base), *((name, each, apply_patches(base, [each], warn=True)) for name, each in patches)]
    for name, each in patches:
        _warn_of_other_data(job, name, each)
    probes, results = _probes(job), []
    labels: dict[str, str] = {}
    base_draws: dict[Measure, Array] = {}
    base_figures: dict[Measure, Estimate] = {}
    for name, patch, model in track(models, "Measuring on held-out data"):
        runner = job.runner if patch is None else Runner(model, cache_mb=0)
        observed = [probe.observe(runner.unedited) for probe in probes]
        readings = [*(reading for each in observed for reading in each.readings), *bypass_readings(job, patch)]
        drawn = {each.measure: draws(each.statistic, each.units) for each in readings}
        estimates = {
            r.measure: estimate(drawn[r.measure], base_draws.get(r.measure), len(set(r.units))) for r in readings
        }
        figures = {measure: found for measure, found in estimates.items() if found is not None}
        labels |= {measure.name: measure.label for measure in figures}
        base_draws, base_figures = base_draws or drawn, base_figures or figures
        results.append(
            Result(
                name,
                {measure.name: found for measure, found in figures.items()},
                {} if patch is None else Change(base_figures, figures).flags(),
                [word for each in observed for word in each.words],
                _generations(job, runner.model),
                _sweep_of(patch),
            )
        )
    data = f"held-out {'words and templates' if job.attribute.preset else 'rows'} of {job.attribute.source}"
    return Report(describe_base(base).id or type(base).__name__, data, labels, results)


@unaffected_by_ambient_state
def audit_request(model: nn.Module, tokenizer: Any, request: Request, patches: Named) -> Report:
    with showing_progress(request.settings.progress):
        return run_audit(Job(model, tokenizer, request), patches)


def audit(
    model: nn.Module,
    tokenizer: Any,
    patches: Patches | None = None,
    *,
    preset: str | None = None,
    pairs: Any = None,
    columns: Sequence[str] | None = None,
    keep: Any = None,
    sheet: str | None = None,
    encoding: str | None = None,
    targets: Sequence[str] | None = None,
    text: Any = None,
    winogender: PathLike | None = None,
    exclude: Collection[str] | None = None,
    chat: bool | None = None,
    generations: int = 0,
    seed: int = 0,
    progress: bool = False,
) -> Report:
    """Measure `model` alone, and under each of `patches` (one, a list, or a dict by name).

    The data is the test split, which `debias` never fits or selects on, of a `preset` or of `pairs`. By default it is
    the preset that the patches were made for. The data options are `debias`'s, and:

        text: texts on which to measure cost; by default built-in text, or the model's own samples.
        winogender: your copy of Winogender's templates.tsv.
        generations: how many samples to draw from each model.
    """
    settings, named = Settings.among(locals()), named_patches(patches)
    return audit_request(model, tokenizer, Request(for_patches(settings, named)), named)
