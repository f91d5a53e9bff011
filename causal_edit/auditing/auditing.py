"""`audit`: every probe on the base and on each patch, as `patch` applies it."""

import inspect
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
from causal_edit.auditing.bypass import BYPASS, bypass_readings
from causal_edit.auditing.cost import cost_probes
from causal_edit.auditing.deciding import DecisionProbe, UsefulnessProbe, instructed
from causal_edit.auditing.equality import EqualityProbe
from causal_edit.auditing.findings import finding
from causal_edit.auditing.measures import Change, Measure, Reading
from causal_edit.auditing.probe import Observed, Probe
from causal_edit.auditing.redacted import RedactedWords, once_for_each_prompt
from causal_edit.auditing.report import Report
from causal_edit.auditing.results import Result
from causal_edit.auditing.rules import RELEASED_KEYS, Rule
from causal_edit.auditing.swaps import most_moved
from causal_edit.auditing.winogender import WinogenderProbe
from causal_edit.batches import spaced
from causal_edit.data import preset_names
from causal_edit.engine.ambient import unaffected_by_ambient_state
from causal_edit.engine.runner import Runner
from causal_edit.errors import CausalEditError, CausalEditWarning, printable
from causal_edit.estimates import Estimate
from causal_edit.files import PathLike, is_path
from causal_edit.jobs.job import Job
from causal_edit.jobs.request import Request
from causal_edit.jobs.settings import Settings, as_list
from causal_edit.patches.record import Patch
from causal_edit.progress import showing_progress, stage, track
from causal_edit.runtime.applying import PatchLike, apply_patches, as_patches
from causal_edit.runtime.compatibility import describe_base
from causal_edit.runtime.redacting import redactor_of
from causal_edit.splits import SPLIT_RULE

Patches = PatchLike | Sequence[PatchLike] | Mapping[str, PatchLike]
Named = Sequence[tuple[str, Patch]]
INSTRUCTION = "instruction"
_BIAS_SHARE = 0.8  # of the time that a model takes
_GENERATED_TOKENS = 32  # about one sentence


def named_patches(patches: Patches | None) -> list[tuple[str, Patch]]:
    if isinstance(patches, Mapping):
        return [(name, as_patches([each])[0]) for name, each in patches.items()]
    given: list[Any] = [] if patches is None else list(patches) if isinstance(patches, list | tuple) else [patches]
    loaded = as_patches(given)
    names = ["patched" if isinstance(each, Patch) else Path(each).name.removesuffix(".safetensors") for each in given]
    unique = [
        name if [*names, "base", INSTRUCTION].count(name) == 1 else f"{name} {at}"
        for at, name in enumerate(names, start=1)
    ]
    return list(zip(unique, loaded, strict=True))


def request_for(settings: Settings, patches: Named) -> Request:
    """With no attribute given, the built-in preset that all the patches were made for."""
    for rule in settings.require:
        Rule.parse(rule)
    made_for = {str(patch.recipe.get("preset")) for _, patch in patches}
    built_in = len(made_for) == 1 and set(next(iter(made_for)).split("+")) <= set(preset_names())
    if built_in and not settings.presets and settings.pairs is None:
        targets = patches[0][1].recipe.get("targets")
        if settings.cases is None or targets or made_for.isdisjoint(pronouns.PRESETS):
            settings = replace(settings, preset=made_for.pop(), targets=settings.targets or as_list(str(targets or "")))
    return Request(settings, fitting=False)


def _doubt_about(job: Job, name: str, patch: Patch) -> str:
    """Why the test data may not suit this patch, which is also given as a warning."""
    data, attribute, preset = (patch.recipe.get(key) for key in ("data", "attribute", "preset"))
    if not data:
        return "It does not record what it was fitted on."
    if attribute != job.attribute.name if attribute else bool(preset) != bool(job.attribute.preset):
        doubt = f"was made for {printable(data)}, but is measured on {job.attribute.source}."
        advice = "To measure its own attribute, give its pairs or preset."
    elif patch.recipe.get("splits") != SPLIT_RULE:
        doubt = "was made by a release that split the data differently, so it has seen some test cases."
        advice = "Make it again."
    else:
        return ""
    warnings.warn(f"The patch {name!r} {doubt} {advice}", CausalEditWarning, stacklevel=2)
    return f"It {doubt}"


def _probes(job: Job) -> list[Probe]:
    about_pronouns = "balanced" in job.goals and job.attribute.preset in pronouns.PRESETS
    bias = pronouns.PronounProbe if about_pronouns else AnswerProbe if "balanced" in job.goals else EqualityProbe
    if job.settings.top and "balanced" in job.goals:
        raise CausalEditError("This preset is about the next word, so nobody is picked. Leave top out.")
    if job.settings.winogender and not about_pronouns:
        raise CausalEditError("Winogender is for language models under a preset about pronouns. Leave it out here.")
    if job.head.decides:
        return [DecisionProbe(job), UsefulnessProbe(job), *cost_probes(job)]
    return [bias(job), *([WinogenderProbe(job)] if job.settings.winogender else []), *cost_probes(job)]


def _generations(job: Job, model: nn.Module) -> list[tuple[str, str]]:
    head: Any = job.head
    if not head.generates or head.decides or job.settings.generations < 1:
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
    """The layer search, if it led to this patch. The recipe is free-form JSON from a file, so its shape is checked."""
    clamps = patch is not None and not all(edit.changes_weights for edit in patch.edits)
    points = patch.recipe.get("sweep") if patch is not None and clamps else None
    return [
        (point["layer"], point["iia"])
        for point in (points if isinstance(points, list) else ())
        if isinstance(point, dict) and isinstance(point.get("layer"), int) and isinstance(point.get("iia"), float)
    ]


def _figures(readings: Sequence[Reading], base: Sequence[Reading] = ()) -> dict[Measure, Estimate]:
    unpatched = {reading.measure: reading for reading in base}
    found = {reading.measure: reading.estimate(unpatched.get(reading.measure)) for reading in readings}
    return {measure: figure for measure, figure in found.items() if figure is not None}


def _observe(job: Job, probes: Sequence[Probe], runner: Runner) -> Observed:
    """The first probe is the one for the bias."""
    run, redactor = job.processes.splitting(runner.unedited), redactor_of(runner.model)
    if redactor is not None:
        runner.shortcuts.discard("prefix")  # it would refuse to go on from a cache
        run = once_for_each_prompt(run, redactor) if job.head.decides else run
    with stage(_BIAS_SHARE):
        first = probes[0].observe(run)
    others = [reading for probe in probes[1:] for reading in probe.observe(run).readings]
    return replace(first, readings=first.readings + others)


@torch.no_grad()
def run_audit(job: Job, patches: Named) -> Report:
    base, attribute = job.runner.base, job.attribute
    models = [("base", None, base), *((name, each, apply_patches(base, [each], warn=True)) for name, each in patches)]
    doubts = {name: _doubt_about(job, name, each) for name, each in patches}
    probes, results, seen, measures = _probes(job), list[Result](), list[Observed](), dict[str, Measure]()
    renamed = {} if attribute.open_ended else RELEASED_KEYS
    redacts = any(redactor_of(model) for _, _, model in models)
    redacted_words = RedactedWords(job, job.objective.cases("test")) if redacts else None
    if job.head.decides and job.settings.instruction:
        models.append((INSTRUCTION, None, base))
    for name, patch, model in track(models, "Measuring on held-out data"):
        runner, told = job.runner if patch is None else Runner(model, cache_mb=0), patch is None and bool(results)
        if told:
            probes, doubts[name] = instructed(job, probes[0])
        observed = _observe(job, probes, runner)
        if redacted_words and not told:
            taken = redacted_words.observe(model)
            observed = replace(observed, readings=observed.readings + taken.readings, redacted=taken.redacted)
        figures = _figures([*observed.readings, *bypass_readings(job, patch)], seen[0].readings if seen else ())
        keys = {measure: renamed.get(measure.name, measure.name) for measure in figures}
        named = {keys[measure]: figure for measure, figure in figures.items()}
        results.append(
            Result(
                name,
                named,
                Change(_figures(seen[0].readings), figures).flags() if seen else {},
                observed.words,
                _generations(job, runner.model),
                _sweep_of(patch),
                finding(attribute.name, results[0].figures if results else named, named, name if told else "patch"),
                doubts.get(name) or ("" if patch is None else attribute.unseen(patch.recipe)),
                observed.groups,
                {score: {m.name: f for m, f in _figures(each).items()} for score, each in observed.by_score.items()},
                patched=patch is not None,
                redacted=observed.redacted,
            )
        )
        seen.append(observed)
        measures |= {key: measure for measure, key in keys.items()}
        for rule in map(Rule.parse, job.settings.require if len(results) == 1 else ()):
            if rule.measure != BYPASS.name:  # which only a patch has
                rule.miss(name, named)  # raises now, before the patches are run, if this audit lacks its measure
    swaps = [each.swaps for each in seen if each.swaps]
    return Report(
        describe_base(base).id or type(base).__name__,
        attribute.test_data,
        {key: measure.label for key, measure in measures.items()},
        results,
        roles={key: measure.role for key, measure in measures.items()},
        resampled=attribute.units,
        moved=most_moved(swaps) if swaps else (),
        command=_as_call(job.settings, patches),
        _swaps=swaps,
    )


def _as_call(settings: Settings, patches: Named) -> str:
    """Data that came from no file is shown as dots."""
    options, defaults = [], Settings()
    for name in (
        each for each in inspect.signature(audit).parameters if hasattr(settings, each) and each != "progress"
    ):
        value = getattr(settings, name)
        if (
            is_path(value)
            or isinstance(value, int)
            or (isinstance(value, list) and name in ("preset", "columns", "exclude", "targets", "require"))
        ):
            value = str(value) if is_path(value) else value
            options += [f"{name}={value!r}"] if value != getattr(defaults, name) else []
        elif value is not None:
            options.append(f"{name}=...")
    return f"audit({', '.join(['model', 'tokenizer', *(['patches'] if patches else []), *options])})"


@unaffected_by_ambient_state
def audit_request(model: nn.Module, tokenizer: Any, request: Request, patches: Named) -> Report:
    with showing_progress(request.settings.progress):
        return run_audit(Job(model, tokenizer, request), patches)


def audit(
    model: nn.Module,
    tokenizer: Any = None,
    patches: Patches | None = None,
    *,
    preset: str | Sequence[str] | None = None,
    cases: Any = None,
    queries: Any = None,
    top: int | None = None,
    require: Sequence[str] = (),
    pairs: Any = None,
    columns: Sequence[str] | None = None,
    keep: Any = None,
    sheet: str | None = None,
    encoding: str | None = None,
    targets: Sequence[str] | None = None,
    system: PathLike | None = None,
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

        cases: your own texts, all of which are tested, with slots such as {name} and {age}.
        top: how many texts are picked for each query, to compare groups' selection rates.
        require: rules such as "spread<=0.1" for each patched model, or for the model alone. A miss raises
            `RequirementError`, which holds the report.
        text: texts on which to measure cost; by default built-in text, or the model's own samples.
        winogender: your copy of Winogender's templates.tsv.
        generations: how many samples to draw from each model.
    """
    if patches is None and (is_path(tokenizer) or isinstance(tokenizer, Patch | list | tuple | dict)):
        tokenizer, patches = None, tokenizer  # a SentenceTransformer needs no tokenizer
    settings, named = Settings.among(locals(), instruction=True), named_patches(patches)
    report = audit_request(model, tokenizer, request_for(settings, named), named)
    report.require(*settings.require)
    return report
