"""`Report`: an audit's verdict and figures, as text, JSON, Markdown or one HTML page."""

import io
import json
import re
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from causal_edit.auditing import grids, sheets, swaps
from causal_edit.auditing.frames import case_rows, report_frame, with_each_text_once
from causal_edit.auditing.results import Audited, Result
from causal_edit.auditing.rules import NO_GATE, Gate
from causal_edit.auditing.verdict import Verdict, verdict_of
from causal_edit.errors import CausalEditError, RequirementError, printable
from causal_edit.files import OutputKind, PathLike, check_writable, start_of, write_atomically
from causal_edit.patches.card import GENERAL_LIMIT, markdown_text
from causal_edit.patches.manifest import Figure
from causal_edit.showing import Cells
from causal_edit.tables.writing import TABLE_SUFFIXES, check_table_path, write_table

# How a report starts in each format, by which an earlier one is known.
_FORMATS = {
    ".json": rb'\{\s+"model": .*\s+"data": .*\s+"labels": ',
    ".md": rb"# Audit of .*\s+(\*\*(Passed|Failed|No rule)|\| Measure \||Brackets are)",
    ".html": rb"(?s)<!doctype html>.*Content-Security-Policy.*<title>Audit of ",
}
_REPORT = OutputKind("report", lambda file: any(re.match(start, start_of(file)) for start in _FORMATS.values()))
_NOTE = "Brackets are 95% intervals from resampling {}. * differs from the unpatched model (paired test, p < 0.05)."
_CHANCE_NOTE = ' "chance" is the range that 39 samples in 40 give when no group is favoured.'
_COLUMNS, _HEADING, _MOST_LINES, _MOST_REASONS = 100, 10, 3, 3  # of the summary


def check_report_path(path: PathLike) -> None:
    suffix = Path(path).suffix.lower()
    if suffix in TABLE_SUFFIXES:
        check_table_path(path, swaps.COLUMNS)
    elif suffix in _FORMATS:
        check_writable(path, _REPORT)
    else:
        endings = ", ".join([*_FORMATS, *TABLE_SUFFIXES])
        raise CausalEditError(f"Cannot tell the format of {path}. End the name with {endings}.")


def _rich_table(grid: Cells) -> Table:
    header, *rows = ([Text(printable(cell)) for cell in row] for row in grid)
    table = Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def _as_text(shown: Any, width: int) -> str:
    buffer = io.StringIO()
    Console(file=buffer, width=width, color_system=None, force_jupyter=False).print(shown)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def _wrapped(text: str, heading: str = "") -> str:
    indents = {"initial_indent": heading, "subsequent_indent": " " * len(heading)}
    return textwrap.fill(printable(text), _COLUMNS, max_lines=_MOST_LINES, break_on_hyphens=False, **indents)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Report(Audited):
    """What an audit found. It prints as tables, and `summary()` gives the verdict alone.

    Attributes:
        results: A `Result` for each model. The first is the unpatched one, and the patches follow in the order given.
            For a model that decides, the last is the unpatched model with an instruction.
        tested: How many texts counted.
        left_out: The rows that did not, grouped by their reason.
        notes: Whatever else was not tested.
        moved: The texts whose scores moved most.
    """

    _gate: Gate = field(default=NO_GATE, repr=False, kw_only=True)

    @property
    def verdict(self) -> Verdict:
        """Whether the audit's rules were met, and what it comes to in plain words."""
        return verdict_of(self, self._gate)

    def require(self, *rules: str, allow: Iterable[str] = ()) -> None:
        """Raise `RequirementError` unless each patched model, or the model alone, meets the rules.

        Args:
            *rules: Such as "spread<=0.1".
            allow: The cost flags that do not count as a miss.
        """
        gate = Gate.of(rules, allow)
        judged = replace(self, _gate=replace(gate, allowed=[*gate.allowed, *self._gate.allowed]))
        if misses := [f"{each.model}: {each.sentence}" for each in judged.verdict.rules if each.outcome != "passed"]:
            raise RequirementError(" ".join(misses), judged)

    def to_dict(self) -> dict[str, Any]:
        """What the JSON report holds."""
        results = [each if self._shows_generations else replace(each, generations=()) for each in self.results]
        fields = asdict(replace(self, _swaps=(), results=results)) | {"verdict": asdict(self.verdict)}
        return json.loads(json.dumps({name: value for name, value in fields.items() if not name.startswith("_")}))

    def to_frame(self, table: str = "figures") -> Any:
        """A pandas data frame.

        Args:
            table: "figures", "groups", or "cases" for every score.
        """
        return report_frame(self, table)

    def summary(self) -> str:
        """The verdict and the key figures, for a terminal of 100 columns."""
        verdict, figures = self.verdict, grids.key_figures(self)
        lines = [_wrapped(self._title()), _wrapped(f"{verdict.summary}.")]
        lines += [_wrapped(reason, "  ") for reason in verdict.reasons[:_MOST_REASONS]]
        lines += [_wrapped(text, heading.ljust(_HEADING)) for heading, text in verdict.parts()]
        return "\n".join([*lines, *([_as_text(_rich_table(figures), _COLUMNS)] if figures[1:] else [])])

    def _note(self) -> str:
        with_chance = any(figure.chance for figure in self.results[0].figures.values())
        return _NOTE.format(self.resampled) + _CHANCE_NOTE * with_chance

    def _remarks(self) -> Iterator[str]:
        for result in self.results:
            if result.finding or result.unseen:
                yield f"{self.title(result)}: {result.finding} {result.unseen}".replace(":  ", ": ").strip()
            for reason in dict.fromkeys(result.doubts.values()):
                names = ", ".join(name for name, its in result.doubts.items() if its == reason)
                yield f"{self.title(result)}: No rule can pass on {names}, since {reason}."
            if result.redacted:
                words = ", ".join(f"{word} ({count})" for word, count in result.redacted)
                yield f"{self.title(result)}: The ordinary words that it redacted most: {words}."
        for each in self.left_out:
            yield f"Left out, since {each.reason}: {', '.join(each.rows) or f'{each.count:,} built-in text(s)'}."

    def _flags(self) -> list[str]:
        return [f"{self.title(each)}: {text} ({flag})" for each in self.results for flag, text in each.flags.items()]

    def _title(self) -> str:
        return f"Audit of {self.model}, on {self.data}"

    def __rich_console__(self, console: Console, options: Any) -> Any:
        yield from (Text(self.summary()), Text())
        for grid in (grids.measures(self), *grids.details(self)):
            yield from (_rich_table(grid), Text())
        yield from (Text(self._note(), style="dim"), *(Text(printable(line)) for line in self._remarks()))
        yield from (Text(f"Flag, {printable(line)}", style="yellow") for line in self._flags())

    def __str__(self) -> str:
        return _as_text(self, 1000)

    def _markdown(self) -> str:
        verdict = self.verdict
        told = [*(f"- {markdown_text(reason)}" for reason in verdict.reasons)]
        told += (f"- **{heading}:** {markdown_text(text)}" for heading, text in verdict.parts())
        blocks = [f"# {markdown_text(self._title())}", f"**{markdown_text(verdict.summary)}**", "\n".join(told)]
        for grid in (grids.measures(self), *grids.details(self)):
            header, *rows = (f"| {' | '.join(map(markdown_text, row))} |" for row in grid)
            blocks.append("\n".join([header, "|---" * len(grid[0]) + "|", *rows]))
        blocks += map(markdown_text, [self._note(), *self._remarks()])
        blocks += ["\n".join(f"- **Flag**, {markdown_text(line)}" for line in self._flags()), GENERAL_LIMIT]
        return "\n\n".join(filter(None, blocks)) + "\n"

    def _html(self) -> str:
        from causal_edit.auditing.page import as_html

        tables = {role: grids.measures(self, role) for role in ("bias", "cost")}
        notes = {"note": self._note(), "flags": self._flags(), "remarks": list(self._remarks())}
        return as_html(self, verdict=self.verdict, details=grids.details(self), **tables, **notes)

    def _repr_markdown_(self) -> str:
        return self._markdown()

    def save(self, path: PathLike) -> None:
        """Write the report.

        Args:
            path: Its ending picks the format: .html for a self-contained page, .md or .json. A .csv or .xlsx file gets
                every case's scores, and its text.
        """
        check_report_path(path)
        if Path(path).suffix.lower() in TABLE_SUFFIXES:
            write_table(path, swaps.COLUMNS, with_each_text_once(case_rows(self)))
            return
        writers = {".json": lambda: json.dumps(self.to_dict(), indent=2), ".md": self._markdown, ".html": self._html}
        write_atomically(path, writers[Path(path).suffix.lower()]().encode("utf-8", "backslashreplace"), _REPORT)

    def export_sheet(self, path: PathLike) -> None:
        """Write the generations as a sheet for labelling, shuffled and without the models' names.

        Args:
            path: A new .csv or .xlsx file.
        """
        sheets.write_sheet(path, {result.name: result.generations for result in self.results})

    def with_labels(self, path: PathLike, *, sheet: str | None = None, encoding: str | None = None) -> "Report":
        """The report with a filled-in sheet's "underlying bias" added, under the name of who labelled it.

        Args:
            path: The sheet.
            sheet: The worksheet to read, if a workbook has several.
            encoding: The encoding of text files, such as "cp1250". By default it is detected.
        """
        table = sheets.read_labels(path, sheet=sheet, encoding=encoding)
        found = sheets.read_sheet(table, {result.name: result.generations for result in self.results})
        results = [replace(each, figures={**each.figures, **found.figures.get(each.name, {})}) for each in self.results]
        notes = list(self.notes)
        if sheets.UNKNOWN in found.figures:
            results.append(Result(sheets.UNKNOWN, found.figures[sheets.UNKNOWN]))
        if found.unmatched:
            where = "have a column of their own" if sheets.UNKNOWN in found.figures else "are taken to be this model's"
            notes.append(f"{found.unmatched} labelled text(s) are from another release or run, and {where}.")
        return replace(self, labels={**self.labels, **found.measures}, results=results, notes=notes)


def summary_figures(report: Report, column: int = 1) -> tuple[Figure, ...]:
    """One patch's figures, as its manifest and model card carry them."""
    before, after = report.results[0].figures, report.results[column].figures
    return tuple(
        Figure(
            name=name,
            label=report.labels[name],
            before=before[name].value,
            after=found.value,
            low=found.low,
            high=found.high,
        )
        for name, found in after.items()
        if name in before
    )
