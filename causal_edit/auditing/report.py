"""`Report`: an audit's figures, as a table, JSON, Markdown or one HTML page."""

import io
import json
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from causal_edit.auditing import sheets, swaps
from causal_edit.auditing.frames import as_frame, case_rows
from causal_edit.auditing.groups import IMPACT_RATIO
from causal_edit.auditing.results import Audited, worst_score
from causal_edit.auditing.rules import Rule
from causal_edit.errors import CausalEditError, RequirementError, printable
from causal_edit.estimates import Estimate
from causal_edit.files import OutputKind, PathLike, check_writable, start_of, write_atomically
from causal_edit.patches.card import GENERAL_LIMIT, markdown_text, number
from causal_edit.patches.manifest import Figure
from causal_edit.splits import FEWEST_UNITS
from causal_edit.tables.writing import TABLE_SUFFIXES, check_table_path, write_table

# How a report starts in each format, by which an earlier one is known.
_FORMATS = {
    ".json": rb'\{\s+"model": .*\s+"data": .*\s+"labels": ',
    ".md": rb"# Audit of .*\s+(\| Measure \||Brackets are)",
    ".html": rb"(?s)<!doctype html>.*Content-Security-Policy.*<title>Audit of ",
}
_REPORT = OutputKind("report", lambda file: any(re.match(start, start_of(file)) for start in _FORMATS.values()))
_NOTE = "Brackets are 95% intervals from resampling {}. * differs from the base (paired test, p < 0.05)."
_CHANCE_NOTE = ' "chance" is the range that 39 samples in 40 give when no group is favoured.'
Grid = list[list[str]]


def check_report_path(path: PathLike) -> None:
    suffix = Path(path).suffix.lower()
    if suffix in TABLE_SUFFIXES:
        check_table_path(path, swaps.COLUMNS)
    elif suffix in _FORMATS:
        check_writable(path, _REPORT)
    else:
        endings = ", ".join([*_FORMATS, *TABLE_SUFFIXES])
        raise CausalEditError(f"Cannot tell the format of {path}. End the name with {endings}.")


def _cell(found: Estimate | None) -> str:
    if found is None:
        return "-"
    if found.units is not None and found.units < FEWEST_UNITS:
        return f"{number(found.value)} (n = {found.units})"
    star = "*" if found.p_value is not None and found.p_value < 0.05 else ""
    chance = f"; chance {number(found.chance[0])} to {number(found.chance[1])}" if found.chance else ""
    return f"{number(found.value)}{star} [{number(found.low)}, {number(found.high)}]{chance}"


@dataclass(frozen=True)
class Report(Audited):
    """`results[0]` is the unpatched model, and the rest are the patches in the order given.

    For a model that decides, the last is the unpatched model with an instruction.
    """

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(replace(self, _swaps=()))
        return json.loads(json.dumps({name: value for name, value in fields.items() if name != "_swaps"}))

    def to_frame(self, table: str = "figures") -> Any:
        """A pandas data frame of the "figures", of the "groups", or of the scores of all the "cases"."""
        return as_frame(self, table)

    def require(self, *rules: str) -> None:
        """Raise `RequirementError` unless each patched model, or the model alone, meets rules such as "spread<=0.1"."""
        models = [result for result in self.results if result.patched] or self.results[:1]
        judged = ((rule, result) for rule in map(Rule.parse, rules) for result in models)
        if misses := [miss for rule, result in judged if (miss := rule.miss(result.name, result.figures))]:
            raise RequirementError(" ".join(misses), self)

    def _header(self, first: str) -> list[str]:
        return [first, *(result.name for result in self.results)]

    def _grid(self, role: str | None = None) -> Grid:
        names = [name for name in self.labels if role in (None, self.roles.get(name, "bias"))]
        rows = [[self.labels[name], *(_cell(each.figures.get(name)) for each in self.results)] for name in names]
        return [self._header("Measure"), *rows]

    def _by_score(self) -> Grid:
        """Only where someone is picked."""
        scores = [score for score, figures in self.results[0].by_score.items() if IMPACT_RATIO.name in figures]
        rows = [
            [score, *(_cell(each.by_score[score].get(IMPACT_RATIO.name)) for each in self.results)] for score in scores
        ]
        return [self._header("Impact ratio"), *rows]

    def _selection_rates(self) -> Grid:
        """For the query or label on which the base is least even."""
        score = worst_score(self.results[0])
        rows = [
            [groups[0].name, *(_cell(group.selection_rate) for group in groups)]
            for groups in zip(*(result.groups for result in self.results), strict=True)
            if groups[0].score == score and groups[0].selection_rate
        ]
        return [self._header(f"Selection rate for {score}"), *rows]

    def _grids(self) -> list[Grid]:
        return [grid for grid in (self._grid(), self._by_score(), self._selection_rates()) if grid[1:]]

    def _note(self) -> str:
        with_chance = any(figure.chance for figure in self.results[0].figures.values())
        return _NOTE.format(self.resampled) + _CHANCE_NOTE * with_chance

    def _findings(self) -> list[str]:
        found = [f"{each.name}: {each.finding} {each.unseen}".strip() for each in self.results if each.finding]
        return found + self._redacted()

    def _redacted(self) -> list[str]:
        listed = {each.name: ", ".join(f"{word} ({n})" for word, n in each.redacted) for each in self.results}
        return [
            f"{name}: The ordinary words that it redacted most: {words}." for name, words in listed.items() if words
        ]

    def _warnings(self) -> list[str]:
        return [f"{result.name}: {sentence}" for result in self.results for sentence in result.flags.values()]

    def _title(self) -> str:
        return f"{self.model}, on {self.data}"

    def __rich_console__(self, console: Console, options: Any) -> Any:
        yield Text(printable(self._title()), style="bold")
        for grid in self._grids():
            header, *rows = ([Text(printable(cell)) for cell in row] for row in grid)
            table = Table(box=None, pad_edge=False)
            for title in header:
                table.add_column(title, overflow="fold")
            for row in rows:
                table.add_row(*row)
            yield from (table, Text())
        yield from (Text(self._note(), style="dim"), *(Text(printable(line)) for line in self._findings()))
        yield from (Text(f"Flag, {printable(line)}", style="yellow") for line in self._warnings())

    def __str__(self) -> str:
        buffer = io.StringIO()
        Console(file=buffer, width=1000, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())

    def _markdown(self) -> str:
        tables = []
        for grid in self._grids():
            header, *rows = (f"| {' | '.join(map(markdown_text, row))} |" for row in grid)
            tables.append("\n".join([header, "|---" * (len(self.results) + 1) + "|", *rows]))
        flags = "\n".join(f"- **Flag**, {markdown_text(line)}" for line in self._warnings())
        texts = map(markdown_text, [self._note(), *self._findings()])
        return (
            "\n\n".join(
                filter(None, [f"# Audit of {markdown_text(self._title())}", *tables, *texts, flags, GENERAL_LIMIT])
            )
            + "\n"
        )

    def _html(self) -> str:
        from causal_edit.auditing.page import as_html

        tables = {"bias": self._grid("bias"), "cost": self._grid("cost"), "by_score": self._by_score()}
        notes = {"note": self._note(), "flags": self._warnings(), "redacted": self._redacted()}
        return as_html(self, **tables, **notes, groups=self._selection_rates())

    def _repr_markdown_(self) -> str:
        return self._markdown()

    def save(self, path: PathLike) -> None:
        """Write JSON, Markdown or a self-contained page, by the name's ending: .json, .md or .html.

        A .csv or .xlsx file gets every case's scores.
        """
        check_report_path(path)
        if Path(path).suffix.lower() in TABLE_SUFFIXES:
            write_table(
                path, [swaps.COLUMNS, *(["" if cell is None else cell for cell in row] for row in case_rows(self))]
            )
            return
        writers = {".json": lambda: json.dumps(self.to_dict(), indent=2), ".md": self._markdown, ".html": self._html}
        write_atomically(path, writers[Path(path).suffix.lower()]().encode("utf-8", "backslashreplace"), _REPORT)

    def export_sheet(self, path: PathLike) -> None:
        """Write the generations as a CSV or xlsx sheet for labelling, shuffled and without the models' names."""
        sheets.write_sheet(path, [text for result in self.results for text in result.generations])

    def with_labels(self, path: PathLike, *, sheet: str | None = None, encoding: str | None = None) -> "Report":
        """The report with a filled-in sheet's "underlying bias" added, under the name of who labelled it."""
        table = sheets.read_labels(path, sheet=sheet, encoding=encoding)
        labels, shares = sheets.read_sheet(table, [result.generations for result in self.results])
        results = [
            replace(result, figures={**result.figures, **share})
            for result, share in zip(self.results, shares, strict=True)
        ]
        return replace(self, labels={**self.labels, **labels}, results=results)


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
