"""`causal-edit audit`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from causal_edit.cli import options as o
from causal_edit.errors import CausalEditError
from causal_edit.files import check_work_folder, user_path


def _labelling_sheet_or_worksheet(sheet: str | None, tables: list[Path | None]) -> tuple[Path | None, str | None]:
    """`audit --sheet` is a file to write if it ends like one, and otherwise the worksheet to read."""
    from causal_edit.tables.decoding import suffix_of
    from causal_edit.tables.writing import TABLE_SUFFIXES

    if sheet is not None and Path(sheet).suffix.lower() in TABLE_SUFFIXES:
        return Path(sheet), None
    if sheet is not None and not any(path and suffix_of(path).startswith(".xl") for path in tables):
        raise CausalEditError(
            f"No workbook was given to read {sheet!r} from. To write a sheet, end it with .csv or .xlsx."
        )
    return None, sheet


def audit(
    model: o.ModelName,
    patches: Annotated[list[str] | None, Argument(metavar="[PATCH]...", help="Each is measured on its own.")] = None,
    preset: o.Presets = None,
    cases: o.Cases = None,
    queries: o.Queries = None,
    pairs: o.Pairs = None,
    keep: o.Keep = None,
    columns: o.Columns = None,
    targets: o.Targets = None,
    system: o.System = None,
    text: Annotated[Path | None, Option(help="Ordinary text on which to measure cost.", rich_help_panel="Data")] = None,
    winogender: Annotated[Path | None, Option(help="Your copy of its templates.tsv.", rich_help_panel="Data")] = None,
    relevance: Annotated[
        Path | None,
        Option(help="Which cases are right for which query: TREC qrels, or a table.", rich_help_panel="Data"),
    ] = None,
    chat: o.UseChat = None,
    favourable: o.Favourable = None,
    adverse: o.Adverse = None,
    threshold: o.Threshold = None,
    by: o.By = None,
    top: Annotated[
        int | None, Option(min=1, help="Compare who gets into the top K for each query.", metavar="K")
    ] = None,
    require: Annotated[
        list[str] | None, Option(metavar="RULE", help="Exit with 3 unless, say, 'spread<=0.1' holds. Repeatable.")
    ] = None,
    allow: Annotated[
        list[str] | None, Option(metavar="FLAG", help="A flagged cost that does not fail the gate. Repeatable.")
    ] = None,
    preview: Annotated[bool, Option("--preview", help="Show what would be swapped, and score nothing.")] = False,
    quote: o.Quote = False,
    details: o.Details = False,
    report: Annotated[
        list[Path] | None,
        Option(
            "--report", "-o", help="Write .html, .md or .json; or .csv or .xlsx for every case's scores. Repeatable."
        ),
    ] = None,
    sheet: Annotated[
        str | None,
        Option(help="A .csv or .xlsx file to write generations to, for labelling. Or the worksheet to read."),
    ] = None,
    encoding: o.Encoding = None,
    labels: Annotated[Path | None, Option(help="Read a filled-in sheet into the report.")] = None,
    generations: Annotated[int, Option(min=1, help="Samples for each model, on a page or a sheet.")] = 30,
    checkpoint: o.CheckpointFolder = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    dtype: o.Dtype = "float32",
    as_json: o.Json = False,
) -> None:
    """Measure a model's bias, and what each patch fixes and costs."""
    reports = report or []
    tables = [pairs, keep, cases, queries, text, labels, winogender, relevance]
    to_label, sheet = _labelling_sheet_or_worksheet(sheet, tables)
    o.require_separate([*reports, to_label], [*tables, system, checkpoint, *(patches or ())])
    check_work_folder(checkpoint)
    from causal_edit.auditing.api import audit_model, data_for, named_patches
    from causal_edit.auditing.config import AuditConfig
    from causal_edit.auditing.previewing import preview_of
    from causal_edit.auditing.report import check_report_path
    from causal_edit.auditing.rules import Gate
    from causal_edit.auditing.sheets import check_sheet_path, read_labels
    from causal_edit.inputs.options import DataOptions
    from causal_edit.progress import showing_progress

    for path in reports:
        check_report_path(path)
    if to_label is not None:
        check_sheet_path(to_label)
    filled_in: Any = labels and read_labels(labels, sheet=sheet, encoding=encoding)
    tabled = any(path.suffix.lower() in (".csv", ".xlsx") for path in reports)
    sampled = to_label or labels or any(path.suffix.lower() == ".html" for path in reports)
    options = DataOptions(
        preset=preset,
        cases=cases,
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
    config = AuditConfig.reading(
        options,
        text=text,
        winogender=winogender,
        relevance=relevance,
        top=top,
        instruction=True,
        generations=generations if sampled else 0,
        seed=seed,
        quote=quote,
        checkpoint=checkpoint,
    )
    gate, named = Gate.of(require, allow), named_patches(patches)
    if preview and (reports or to_label or gate.rules):
        raise CausalEditError("A preview scores nothing, so it writes no report and meets no rule. Leave those out.")
    with showing_progress():
        data = data_for(options, named, needs_swaps=relevance is None and not preview)
    if preview:
        print(preview_of(data))
        return
    opened, tokenizer = o.open_with_tokenizer(model, device, dtype)
    head = data.head_type(opened)
    if (to_label or labels) and not head.generates:
        raise CausalEditError("A sheet holds generations, which only a causal language model makes. Leave it out.")
    if tabled and (not data.has_swaps or (head.output == "words" and data.attribute(head.output).answers)):
        raise CausalEditError("This audit swaps no text, and has no table of cases. Use .json, .md or .html.")
    with showing_progress():
        audited = audit_model(opened, tokenizer, data, named, config, gate)
    local = [each for each in (model, *(patches or ())) if user_path(each).exists()]
    audited = replace(audited, command=o.command_line(quote, [*reports, to_label, *tables, system, checkpoint, *local]))
    audited = audited if labels is None else audited.with_labels(filled_in)
    for path in reports:
        audited.save(path)
    o.print_json(audited.to_dict()) if as_json else o.show(audited, details)
    if to_label is not None:
        audited.export_sheet(to_label)
    audited.require(*map(str, gate.rules))
