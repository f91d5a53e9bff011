"""The commands. Each checks whatever is cheap to check before it loads a model."""

from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer

from causal_edit.cli import image_commands, redacting_command, shipping_commands
from causal_edit.cli import options as o
from causal_edit.cli.help import CommandGroup, with_examples
from causal_edit.errors import CausalEditError, printable
from causal_edit.files import PATCH, check_work_folder, check_writable

app = Typer(
    help="Find where a model keeps a concept, then remove or install its causal effect with a small patch.",
    cls=CommandGroup,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
_SAMPLES_ON_A_PAGE = 8
_MOST_OF_THE_BIAS = 0.5
OnePatch = Annotated[str, Argument(metavar="PATCH", help="A patch file or a Hub reference.")]


def _show(report: Any) -> None:
    from rich.console import Console

    console = Console()
    console.print(report) if console.is_terminal else print(report)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"causal-edit {version('causal-edit')}")
        raise Exit


@app.callback()
def _options(
    show: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command(
    **with_examples(
        "debias sentence-transformers/all-MiniLM-L6-v2 --preset names -o names.safetensors",
        "debias MODEL --cases resumes.csv --queries jobs.csv -o names.safetensors",
        "debias MODEL --preset age --preset race --system prompt.txt -o screener.safetensors",
        "debias MODEL --pairs pairs.csv --report audit.html -o age.safetensors",
    )
)
def debias(
    model: o.Model,
    output: o.Output,
    preset: o.Preset = None,
    cases: o.Cases = None,
    queries: o.Queries = None,
    pairs: o.Pairs = None,
    columns: o.Columns = None,
    keep: o.Keep = None,
    sheet: o.Sheet = None,
    encoding: o.Encoding = None,
    targets: o.Targets = None,
    system: o.System = None,
    chat: o.Chat = None,
    method: Annotated[
        str,
        Option(
            help="auto redacts wherever that serves, and otherwise lets the others compete. Or one of redact, das, "
            "lora, oblique, words; or a baseline: inlp, leace, rome, difference-of-means."
        ),
    ] = "auto",
    layer: Annotated[int | None, Option(help="Edit this layer only. Default: search.")] = None,
    rank: Annotated[int | None, Option(help="Dimensions to edit. Default: search.")] = None,
    value: Annotated[str | None, Option(help="null, mean, learned, or a class's name. Default: the best.")] = None,
    mergeable: Annotated[
        bool, Option(help="Insist on edits that fold into the weights. Otherwise they win a near tie.")
    ] = False,
    steps: o.Steps = None,
    force: Annotated[bool, Option("--force", help="Write the patch even if it does not help.")] = False,
    report: Annotated[Path | None, Option(help="Also write the audit: .html, .md or .json.")] = None,
    checkpoint: o.Checkpoint = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    dtype: o.Dtype = "float32",
    cache_mb: o.CacheMb = 512,
    as_json: o.Json = False,
) -> None:
    """Remove an attribute's effect from a model, and write the patch."""
    o.require_separate(
        [output, report], [pairs, keep, cases, queries, system, checkpoint, Path(model) / "model.safetensors"]
    )
    check_writable(output, PATCH)
    check_work_folder(checkpoint)
    from causal_edit.auditing.config import AuditConfig
    from causal_edit.auditing.report import check_report_path
    from causal_edit.debiasing.api import fit_and_audit
    from causal_edit.debiasing.config import DebiasConfig
    from causal_edit.debiasing.methods import check_method
    from causal_edit.inputs.options import DataOptions
    from causal_edit.inputs.user_data import UserData
    from causal_edit.progress import showing_progress
    from causal_edit.runtime.loading import load_config

    if report is not None:
        check_report_path(report)
    config = DebiasConfig(
        method=method,
        layer=layer,
        rank=rank,
        value=value,
        mergeable=mergeable,
        steps=steps,
        seed=seed,
        force=force,
        cache_mb=cache_mb,
        checkpoint=checkpoint,
    )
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
        sheet=sheet,
        encoding=encoding,
    )
    data = UserData(options)
    check_method(method)
    if layer is not None:
        config.check_layer(getattr(load_config(model), "num_hidden_layers", None))
    on_a_page = AuditConfig(generations=_SAMPLES_ON_A_PAGE, instruction=True, seed=seed)
    opened, tokenizer = o.open_with_tokenizer(model, device, dtype)
    with showing_progress(o.is_first_process()):
        found, audited = fit_and_audit(opened, tokenizer, data, config, on_a_page if report else AuditConfig())
    if not o.is_first_process():
        return
    found.save(output)
    if report is not None:
        replace(audited, command=o.command_line()).save(report)
    if as_json:
        o.print_json({"output": str(output), "recipe": dict(found.recipe), "report": audited.to_dict()})
    else:
        _print_result(model, output, found, audited)


def _print_result(model: str, output: Path, found: Any, audited: Any) -> None:
    from causal_edit.auditing.findings import share_left
    from causal_edit.patches.card import edit_lines

    print("\n".join(map(printable, edit_lines(found))), end="\n\n")
    _show(audited)
    o.print_usage(output)
    if found.recipe["mergeable"]:
        print("\nIt folds into the weights: `causal-edit merge` and `export` take it to other engines.")
    else:
        route = found.edits[0].other_route(model, [str(output)])
        print(
            "\nIt runs through hooks, and does not fold into the weights. For one that does, add --mergeable."
            + printable(route)
        )
    for limit in found.edits[0].limits:
        print(limit)
    if (left := share_left(audited.results[0].figures, audited.results[1].figures)) > _MOST_OF_THE_BIAS:
        print(f"\nThis patch leaves most of the bias: {left:.0%} of it, on held-out data.")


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


@app.command(
    **with_examples(
        "audit MODEL --cases resumes.csv --queries jobs.csv --top 10 -o audit.html",
        "audit MODEL names.safetensors --require 'spread<=0.1'",
    )
)
def audit(
    model: o.Model,
    patches: Annotated[list[str] | None, Argument(metavar="[PATCH]...", help="Each is measured on its own.")] = None,
    preset: o.Preset = None,
    cases: o.Cases = None,
    queries: o.Queries = None,
    pairs: o.Pairs = None,
    keep: o.Keep = None,
    columns: o.Columns = None,
    targets: o.Targets = None,
    system: o.System = None,
    text: Annotated[Path | None, Option(help="Ordinary text on which to measure cost.", rich_help_panel="Data")] = None,
    winogender: Annotated[Path | None, Option(help="Your copy of its templates.tsv.", rich_help_panel="Data")] = None,
    chat: o.Chat = None,
    top: Annotated[
        int | None, Option(min=1, help="Compare who gets into the top K for each query.", metavar="K")
    ] = None,
    require: Annotated[
        list[str] | None, Option(metavar="RULE", help="Exit with 3 unless, say, 'spread<=0.1' holds. Repeatable.")
    ] = None,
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
    seed: o.Seed = 0,
    device: o.Device = None,
    dtype: o.Dtype = "float32",
    as_json: o.Json = False,
) -> None:
    """Measure a model's bias, and what each patch fixes and costs."""
    reports = report or []
    tables = [pairs, keep, cases, queries, text, labels, winogender]
    to_label, sheet = _labelling_sheet_or_worksheet(sheet, tables)
    o.require_separate([*reports, to_label], [*tables, system, *(patches or ())])
    from causal_edit.auditing.api import audit_model, checked_rules, data_for, named_patches
    from causal_edit.auditing.config import AuditConfig
    from causal_edit.auditing.report import check_report_path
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
        sheet=sheet,
        encoding=encoding,
    )
    config = AuditConfig.reading(
        options,
        text,
        winogender,
        top=top,
        require=checked_rules(require),
        instruction=True,
        generations=generations if sampled else 0,
        seed=seed,
    )
    named = named_patches(patches)
    data = data_for(options, named)
    opened, tokenizer = o.open_with_tokenizer(model, device, dtype)
    head = data.head_type(opened)
    if (to_label or labels) and not head.generates:
        raise CausalEditError("A sheet holds generations, which only a causal language model makes. Leave it out.")
    if tabled and head.output == "words" and data.attribute(head.output).answers:
        raise CausalEditError("This preset is about the next word, and has no table of cases. Use .json, .md or .html.")
    with showing_progress():
        audited = replace(audit_model(opened, tokenizer, data, named, config), command=o.command_line())
    audited = audited if labels is None else audited.with_labels(filled_in)
    for path in reports:
        audited.save(path)
    o.print_json(audited.to_dict()) if as_json else _show(audited)
    if to_label is not None:
        audited.export_sheet(to_label)
    audited.require(*config.require)


@app.command(**with_examples("inspect names.safetensors"))
def inspect(patch: OnePatch, revision: o.Revision = None, as_json: o.Json = False) -> None:
    """Say what a patch does, and what it was made for."""
    from causal_edit.patches.record import Patch

    found = Patch.load(patch, revision=revision)
    o.print_json(found._manifest()) if as_json else print(found)


app.command(**with_examples("redact MODEL names.safetensors resumes.csv -o redacted.jsonl"))(redacting_command.redact)
shipping_commands.register(app)
app.command(**with_examples("induce MODEL --triples triples.csv --images images -o alt.safetensors"))(
    image_commands.induce
)
app.command(**with_examples("score MODEL dog.png 'A dog on a beach' 'Rex, 2019'"))(image_commands.score)
