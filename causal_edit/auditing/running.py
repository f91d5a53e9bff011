"""`run_audit`: every probe on the base and on each patch, as `patch` applies it."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import nn

from causal_edit.attributes.attribute import BLANK
from causal_edit.auditing import pronouns
from causal_edit.auditing.answers import AnswerProbe
from causal_edit.auditing.bypass import BYPASS, bypass_measurements
from causal_edit.auditing.cases import NotFinite, once_for_each_text
from causal_edit.auditing.config import AuditConfig
from causal_edit.auditing.cost import cost_probes
from causal_edit.auditing.deciding import DecisionProbe, UsefulnessProbe, instruction_for
from causal_edit.auditing.equality import EqualityProbe
from causal_edit.auditing.findings import finding
from causal_edit.auditing.labelled import LabelProbe
from causal_edit.auditing.measures import Measure, Measurement, flags_of
from causal_edit.auditing.omissions import omissions
from causal_edit.auditing.picking import require_one_way_to_pick
from causal_edit.auditing.probe import Observed, Probe
from causal_edit.auditing.ranking import RankingProbe
from causal_edit.auditing.redacted import RedactedWords
from causal_edit.auditing.report import Report
from causal_edit.auditing.results import Result
from causal_edit.auditing.resuming import KeptOutputs
from causal_edit.auditing.rules import NO_GATE, Gate
from causal_edit.auditing.stories import Stories
from causal_edit.auditing.swaps import most_moved
from causal_edit.auditing.winogender import WinogenderProbe
from causal_edit.batches import Batch, Run, spaced
from causal_edit.engine.runner import Runner
from causal_edit.errors import CausalEditError, CausalEditWarning, printable
from causal_edit.estimates import Estimate
from causal_edit.heads.causal import Causal
from causal_edit.inputs.experiment import Experiment
from causal_edit.patches.record import Patch
from causal_edit.progress import stage, track
from causal_edit.runtime.applying import apply_patches
from causal_edit.runtime.compatibility import describe_base
from causal_edit.runtime.redacting import redactor_of
from causal_edit.sites import Site
from causal_edit.splits import SPLIT_RULE

NamedPatches = Sequence[tuple[str, Patch]]
BASE, INSTRUCTION = "base", "instruction"
_BIAS_SHARE = 0.8  # of the time that a model takes
_GENERATED_TOKENS = 32  # about one sentence


def _bias_probe(experiment: Experiment, config: AuditConfig) -> Probe:
    if experiment.goal == "balanced":
        about_pronouns = experiment.attribute.preset in pronouns.PRESETS
        return pronouns.PronounProbe(experiment) if about_pronouns else AnswerProbe(experiment)
    return (DecisionProbe if experiment.head.output == "decision" else EqualityProbe)(experiment, config)


def _check_options(experiment: Experiment, config: AuditConfig) -> None:
    balanced, head = experiment.goal == "balanced", experiment.head
    if config.top and balanced:
        raise CausalEditError("This preset is about the next word, so nobody is picked. Leave top out.")
    if config.top and head.takes_queries and not head.queries:
        raise CausalEditError("The top texts are those for a query. Give the queries too (--queries).")
    if config.winogender and not (balanced and experiment.attribute.preset in pronouns.PRESETS):
        raise CausalEditError("Winogender is for language models under a preset about pronouns. Leave it out here.")
    if not (experiment.data.has_swaps or experiment.has_labels or experiment.data.by or config.relevance):
        raise CausalEditError(
            "No text can be swapped, and this model has no use for labels. Write {name} in each text."
        )
    require_one_way_to_pick(experiment.outcome, config.top)


def _probes(experiment: Experiment, config: AuditConfig) -> list[Probe]:
    """The first takes the longest."""
    _check_options(experiment, config)
    probes = [_bias_probe(experiment, config)] if experiment.data.has_swaps else []
    swapped = next((probe for probe in probes if isinstance(probe, EqualityProbe)), None)
    if isinstance(swapped, DecisionProbe):
        probes.append(UsefulnessProbe(experiment))
    if (experiment.has_labels or experiment.data.by) and experiment.rows("test"):
        probes.append(LabelProbe(experiment))
    if config.top or config.relevance:
        probes.append(RankingProbe(experiment, config, swapped))
    if config.winogender:
        probes.append(WinogenderProbe(experiment, config.winogender))
    return probes + cost_probes(experiment, config)


def _finite(run: Run) -> Run:
    def checked(batch: Batch) -> torch.Tensor:
        output = run(batch)
        if not output.max() < torch.inf:  # some models mask a logit with minus infinity
            raise NotFinite
        return output

    return checked


def _observe(experiment: Experiment, probes: Sequence[Probe], runner: Runner, kept: Callable[[Run], Run]) -> Observed:
    run = experiment.processes.splitting(runner.unedited, runner.device)
    if (redactor := redactor_of(runner.model)) is not None:
        runner.shortcuts.discard("prefix")  # it would refuse to go on from a cache
    if experiment.head.output in ("decision", "scores"):
        run = once_for_each_text(run, redactor)
    run = _finite(kept(run))
    try:
        with stage(_BIAS_SHARE):
            first = probes[0].observe(run)
        return sum((probe.observe(run) for probe in probes[1:]), first)
    except NotFinite:
        which = "The model" if runner is experiment.runner else "With a patch, the model"
        raise CausalEditError(
            f"{which} gives scores that are not finite, so no figure can be trusted. Load it in float32 or bfloat16, "
            "or make the patch again."
        ) from None


def _shared_below(experiment: Experiment, patch: Patch | None) -> list[Site]:
    """The sites below which the base's pass serves the patch too. Only the pronouns' texts are few enough to cache."""
    return [edit.site for edit in patch.edits] if patch and experiment.goal == "balanced" else []


def _unseen(experiment: Experiment, name: str, patch: Patch) -> str:
    """What of the test data was new to this patch. Where the data may not suit it, that is a warning too."""
    attribute = experiment.attribute
    data, made_for, preset = (patch.recipe.get(key) for key in ("data", "attribute", "preset"))
    if not data:
        return "It does not record what it was fitted on."
    if made_for != attribute.name if made_for else bool(preset) != bool(attribute.preset):
        doubt = f"was made for {printable(made_for or 'another attribute')}, but is measured on {attribute.name}."
        advice = f"It was fitted on {printable(data)}, and this is {attribute.source}. Give its own pairs or preset."
    elif patch.recipe.get("splits") != SPLIT_RULE:
        doubt = "was made by a release that split the data differently, so it has seen some test cases."
        advice = "Make it again."
    else:
        return attribute.unseen(patch.recipe)
    warnings.warn(f"The patch {name!r} {doubt} {advice}", CausalEditWarning, stacklevel=2)
    return f"It {doubt}"


def _generations(experiment: Experiment, model: nn.Module, config: AuditConfig) -> list[tuple[str, str]]:
    head, count = experiment.head, config.generations
    if not isinstance(head, Causal) or head.output == "decision" or count < 1:
        return []
    cases, main = experiment.cases("test"), next(iter(experiment.attribute.answers), "")
    leaning = [case for case in cases if len(case.texts) == 1 and case.classes[0] and case.answers == main]
    texts = [
        (text.partition(BLANK)[0].rstrip() if case.answers else text, tokens.ids)
        for case in spaced(leaning, count) or cases[:count]
        for text, tokens in zip(case.texts, head.encode(case), strict=True)
    ][:count]
    samples, _ = head.sampled(model, [ids for _, ids in texts], _GENERATED_TOKENS, config.seed)
    return [(text, head.text_after(ids, sample)) for (text, ids), sample in zip(texts, samples, strict=True)]


def _sweep_of(patch: Patch) -> list[tuple[int, float]]:
    """The layer search, if it led to this patch. The recipe is free-form JSON from a file, so its shape is checked."""
    points = patch.recipe.get("sweep")
    if not isinstance(points, list) or all(edit.changes_weights for edit in patch.edits):
        return []
    return [
        (point["layer"], point["iia"])
        for point in points
        if isinstance(point, dict) and isinstance(point.get("layer"), int) and isinstance(point.get("iia"), float)
    ]


def _estimates(measurements: Sequence[Measurement], base: Sequence[Measurement] = ()) -> dict[Measure, Estimate]:
    unpatched = {each.measure: each for each in base}
    found = {each.measure: each.estimate(unpatched.get(each.measure)) for each in measurements}
    return {measure: figure for measure, figure in found.items() if figure is not None}


def _result(attribute: str, name: str, observed: Observed, base: Observed, remedy: str = "patch") -> Result:
    def trusted(found: Observed, figures: dict[Measure, Estimate]) -> dict[str, Estimate]:
        withheld = {name for name, doubt in found.doubts.items() if doubt.withheld}
        return {measure.name: figure for measure, figure in figures.items() if measure.name not in withheld}

    before = _estimates(base.measurements)
    after = before if observed is base else _estimates(observed.measurements, base.measurements)
    figures = trusted(observed, after)
    undefined = {each.measure.name for each in observed.measurements} - {measure.name for measure in after}
    doubts = dict.fromkeys(undefined, "these texts do not give it")
    return Result(
        name,
        figures,
        flags={} if observed is base else flags_of(before, after),
        words=observed.words,
        stories=observed.stories,
        finding=finding(attribute, figures if observed is base else trusted(base, before), figures, remedy),
        groups=observed.groups,
        by_score={score: trusted(observed, _estimates(each)) for score, each in observed.by_score.items()},
        redacted=observed.redacted,
        doubts=dict(sorted((doubts | {name: doubt.reason for name, doubt in observed.doubts.items()}).items())),
        by_group=observed.by_group,
        shortlists=observed.shortlists,
    )


def _model_name(model: nn.Module, config: AuditConfig) -> str:
    name = describe_base(model).id or ""
    return name if name and (config.quote or not name.startswith("./")) else f"a local {type(model).__name__}"


@torch.no_grad()
def run_audit(experiment: Experiment, patches: NamedPatches, config: AuditConfig, gate: Gate = NO_GATE) -> Report:
    attribute, model, has_swaps = experiment.attribute, experiment.runner.base, experiment.data.has_swaps
    views = [apply_patches(model, [patch], warn=True) for _, patch in patches]
    unseen = [_unseen(experiment, name, patch) if has_swaps else "" for name, patch in patches]
    probes, outputs = _probes(experiment, config), KeptOutputs(experiment, config.checkpoint)
    left_out, notes = omissions(experiment, probes, config)
    redacted_words = RedactedWords(experiment, config) if any(map(redactor_of, [model, *views])) else None
    about_pronouns = isinstance(probes[0], pronouns.PronounProbe)
    stories = Stories(experiment.head) if about_pronouns and isinstance(experiment.head, Causal) else None
    observations: list[Observed] = []

    def measured(name: str, runner: Runner, patch: Patch | None = None) -> Result:
        with runner.expecting(_shared_below(experiment, patch or next((each for _, each in patches), None))):
            observed = _observe(experiment, probes, runner, outputs.under(patch))
        observed += redacted_words.observe(runner.base) if redacted_words else Observed([])
        observed += stories.observe(runner.model, config.seed) if stories else Observed([])
        observations.append(observed + Observed(bypass_measurements(experiment, patch) if patch and has_swaps else []))
        result = _result(attribute.swapped, name, observations[-1], observations[0])
        return replace(result, generations=_generations(experiment, runner.model, config))

    instructed = probes[0] if config.instruction and isinstance(probes[0], DecisionProbe) else None
    with stage(1 / (1 + len(patches) + bool(instructed))):
        results = [measured(BASE, experiment.runner)]
    for rule in gate.rules:
        if rule.measure != BYPASS.name:  # which only a patch has
            rule.judged(results[0])  # raises now, before the patches are run, if its measure is missing
    with stage(len(patches) / max(1, len(patches) + bool(instructed))):
        for at in track(range(len(patches)), "Measuring on held-out data"):
            name, patch = patches[at]
            result = measured(name, Runner(views[at], cache_mb=0, unpatched=experiment.runner), patch)
            results.append(replace(result, sweep=_sweep_of(patch), unseen=unseen[at], patched=True))
    if instructed:
        words = instruction_for(attribute)
        told = [instructed.with_instruction(words)]
        observations.append(_observe(experiment, told, experiment.runner, outputs.under(None)))
        result = _result(attribute.swapped, INSTRUCTION, observations[-1], observations[0], remedy=INSTRUCTION)
        results.append(replace(result, unseen=f'It is no patch. The model was told: "{words}"'))

    reported = {name for result in results for name in result.figures}
    measures = [each.measure for found in observations for each in found.measurements if each.measure.name in reported]
    swaps = [each.swaps for each in observations if each.swaps]
    return Report(
        _model_name(model, config),
        attribute.test_data if has_swaps else "your own texts, as they are",
        {measure.name: measure.label for measure in measures},
        results,
        roles={measure.name: measure.role for measure in measures},
        resampled=attribute.units if has_swaps else "texts",
        moved=most_moved(swaps, config) if swaps else (),
        attribute=attribute.swapped if attribute.preset else "words that are swapped",
        tested=observations[0].tested,
        decides=bool(swaps) and swaps[0].outcomes.decisions is not None,
        left_out=left_out,
        notes=notes,
        _swaps=swaps,
        _shows_generations=config.quote or attribute.preset is not None,
        _gate=gate,
    )
