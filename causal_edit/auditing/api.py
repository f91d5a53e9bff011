"""`audit`: from a user's arguments to a report."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from causal_edit.auditing import pronouns
from causal_edit.auditing.config import AuditConfig
from causal_edit.auditing.report import Report
from causal_edit.auditing.rules import Gate
from causal_edit.auditing.running import BASE, INSTRUCTION, NamedPatches, run_audit
from causal_edit.data import preset_names
from causal_edit.engine.ambient import unaffected_by_ambient_state
from causal_edit.files import PathLike, check_work_folder, is_path, user_path
from causal_edit.inputs.experiment import Experiment
from causal_edit.inputs.options import DataOptions, as_list
from causal_edit.inputs.user_data import UserData
from causal_edit.patches.record import Patch
from causal_edit.progress import showing_progress
from causal_edit.runtime.applying import PatchLike, as_patches

Patches = PatchLike | Sequence[PatchLike] | Mapping[str, PatchLike]
_SETTINGS = ("preset", "columns", "targets", "require", "allow", "favourable", "adverse", "by", "encoding")


def named_patches(patches: Patches | None) -> list[tuple[str, Patch]]:
    if isinstance(patches, Mapping):
        return [(name, as_patches([each])[0]) for name, each in patches.items()]
    given: list[Any] = [] if patches is None else list(patches) if isinstance(patches, list | tuple) else [patches]
    loaded = as_patches(given)
    names = ["patched" if isinstance(each, Patch) else Path(each).name.removesuffix(".safetensors") for each in given]
    unique = [
        name if [*names, BASE, INSTRUCTION].count(name) == 1 else f"{name} {at}"
        for at, name in enumerate(names, start=1)
    ]
    return list(zip(unique, loaded, strict=True))


def data_for(options: DataOptions, patches: NamedPatches, needs_swaps: bool = True) -> UserData:
    """With no attribute given, the built-in preset that all the patches were made for."""
    searched = bool(options.presets) or options.by is None
    made_for = {str(patch.recipe.get("preset")) for _, patch in patches}
    built_in = len(made_for) == 1 and set(next(iter(made_for)).split("+")) <= set(preset_names())
    if built_in and not options.presets and options.pairs is None:
        targets = as_list(str(patches[0][1].recipe.get("targets") or ""))
        if options.cases is None or targets or made_for.isdisjoint(pronouns.PRESETS):
            options = replace(options, preset=made_for.pop(), targets=as_list(options.targets) or targets)
    # A table that has grown since keeps its name, and its old rows keep their splits.
    fitted_on = [str(patch.recipe.get(key)) for _, patch in patches for key in ("cases", "data")]
    return UserData(options, fitted_on=fitted_on, needs_swaps=needs_swaps, searched=searched)


def _as_call(arguments: Mapping[str, Any], patches: NamedPatches, quote: bool) -> str:
    """How to run it again. Texts are shown as dots, and so are files unless `quote`."""
    shown = ["model", "tokenizer", *(["patches"] if patches else [])]
    for name, value in arguments.items():
        is_file = is_path(value) and os.path.exists(user_path(value))  # noqa: PTH110 (Path.exists raises on a long name)
        if is_file and quote:
            shown.append(f"{name}={str(value)!r}")
        elif value is not None:
            is_plain = isinstance(value, int | float) or (name in _SETTINGS and ".toml" not in repr(value))
            shown.append(f"{name}={value!r}" if is_plain else f"{name}=...")
    return f"audit({', '.join(shown)})"


@unaffected_by_ambient_state
def audit_model(
    model: nn.Module, tokenizer: Any, data: UserData, patches: NamedPatches, config: AuditConfig, gate: Gate
) -> Report:
    return run_audit(Experiment.of(model, tokenizer, data), patches, config, gate)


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
    allow: Sequence[str] = (),
    favourable: str | None = None,
    adverse: str | None = None,
    threshold: float | None = None,
    by: str | None = None,
    relevance: Any = None,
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
    quote: bool = False,
    checkpoint: PathLike | None = None,
    progress: bool = False,
) -> Report:
    """Measure a model's bias, and what each patch fixes and costs.

    The data is your `cases`, or the test split of a preset or of `pairs`, which `debias` never fits or chooses on.

    Args:
        model: A transformers model, a `SentenceTransformer` or a `CrossEncoder`.
        tokenizer: Its tokenizer. The last two kinds need none.
        patches: None, one, a list, or a dict by name. Each is measured by itself.
        preset: The attribute to swap. By default, the one that the patches were made for.
        cases: Your own texts, all of which are tested. A `label` column holds the truth.
        queries: What an embedder's or a reranker's texts are searched with.
        top: How many texts are picked for each query, to compare who gets picked.
        require: Rules such as "spread<=0.1", for each patched model, or for the model alone.
        allow: The cost flags that do not fail the gate.
        favourable: The label that people want. With neither this nor `adverse`, a figure is the worst over all labels.
        adverse: The label that people want to be spared.
        threshold: The probability or score from which that label is given.
        by: A column of `cases` whose groups are compared. This needs no swaps.
        relevance: Which of `cases` are right for which of `queries`, as TREC's qrels or a table.
        pairs: As for `debias`.
        columns: As for `debias`.
        keep: As for `debias`.
        sheet: As for `debias`.
        encoding: As for `debias`.
        targets: As for `debias`.
        system: As for `debias`.
        text: Texts on which to measure cost. By default, built-in text or the model's own samples.
        winogender: Your copy of Winogender's templates.tsv.
        exclude: As for `debias`.
        chat: As for `debias`.
        generations: How many samples to draw from each model.
        seed: The seed of those samples.
        quote: Let the report hold your texts and the names of your files. By default, rows go by number.
        checkpoint: A folder for finished work, from which a rerun resumes.
        progress: Show progress on standard error.

    Raises:
        RequirementError: If a rule is missed. It holds the report.
    """
    if patches is None and (is_path(tokenizer) or isinstance(tokenizer, Patch | list | tuple | dict)):
        tokenizer, patches = None, tokenizer  # a SentenceTransformer needs no tokenizer
    options = DataOptions(
        preset=preset,
        cases=cases,
        exclude=exclude,
        pairs=pairs,
        columns=columns,
        keep=keep,
        queries=queries,
        targets=targets,
        system=system,
        chat=chat,
        favourable=favourable,
        adverse=adverse,
        threshold=threshold,
        by=by,
        sheet=sheet,
        encoding=encoding,
    )
    gate, named = Gate.of(require, allow), named_patches(patches)
    check_work_folder(checkpoint)
    settings = {"text": text, "winogender": winogender, "relevance": relevance, "top": top}
    config = AuditConfig.reading(
        options, **settings, instruction=True, generations=generations, seed=seed, quote=quote, checkpoint=checkpoint
    )
    data = data_for(options, named, needs_swaps=relevance is None)
    with showing_progress(progress):
        report = audit_model(model, tokenizer, data, named, config, gate)
    rules = list(map(str, gate.rules))
    settings |= {"require": rules or None, "allow": gate.allowed or None, "generations": generations or None}
    report = replace(report, command=_as_call(vars(options) | settings | {"seed": seed or None}, named, quote))
    report.require(*rules)
    return report
