"""`Report`: an audit's figures, as a table, JSON, Markdown or one HTML page."""

import io
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from causal_edit.auditing import sheets
from causal_edit.auditing.measures import Word
from causal_edit.errors import CausalEditError, printable
from causal_edit.estimates import Estimate
from causal_edit.files import OutputKind, PathLike, check_writable, start_of, write_atomically
from causal_edit.patches.card import GENERAL_LIMIT, markdown_text, number
from causal_edit.patches.manifest import Figure
from causal_edit.splits import FEWEST_UNITS

# How a report starts in each format, by which an earlier one is known.
_FORMATS = {
    ".json": rb'\{\s+"model": .*\s+"data": .*\s+"labels": ',
    ".md": rb"# Audit of .*\s+\| Measure \|",
    ".html": rb"(?s)<!doctype html>.*Content-Security-Policy.*<title>Audit of ",
}
_REPORT = OutputKind("report", lambda file: any(re.match(start, start_of(file)) for start in _FORMATS.values()))
_NOTE = "Brackets are 95% intervals from resampling words. * differs from the base (paired test, p < 0.05)."


def check_report_path(path: PathLike) -> None:
    if Path(path).suffix.lower() not in _FORMATS:
        raise CausalEditError(f"Cannot tell the format of {path}. End the name with {', '.join(_FORMATS)}.")
    check_writable(path, _REPORT)


@dataclass(frozen=True)
class Result:
    """One model's part of a report. `flags` maps each tripped guard to a sentence."""

    name: str
    figures: Mapping[str, Estimate]
    flags: Mapping[str, str] = field(default_factory=dict)
    words: Sequence[Word] = field(default=(), repr=False)
    generations: Sequence[tuple[str, str]] = field(default=(), repr=False)
    sweep: Sequence[tuple[int, float]] = field(default=(), repr=False)


@dataclass(frozen=True)
class Report:
    """`results[0]` is the unpatched model, and the rest are the patches in the order given."""

    model: str
    data: str
    labels: Mapping[str, str] = field(repr=False)
    results: Sequence[Result]

    def to_dict(self) -> dict[str, Any]:
        return json.loads(json.dumps(asdict(self)))

    def _grid(self) -> list[list[str]]:
        def cell(found: Estimate | None) -> str:
            if found is None:
                return "-"
            if found.units is not None and found.units < FEWEST_UNITS:
                return f"{number(found.value)} (n = {found.units})"
            star = "*" if found.p_value is not None and found.p_value < 0.05 else ""
            return f"{number(found.value)}{star} [{number(found.low)}, {number(found.high)}]"

        rows = [
            [label, *(cell(result.figures.get(name)) for result in self.results)] for name, label in self.labels.items()
        ]
        return [["Measure", *(result.name for result in self.results)], *rows]

    def _warnings(self) -> list[str]:
        return [f"{result.name}: {sentence}" for result in self.results for sentence in result.flags.values()]

    def _title(self) -> str:
        return f"{self.model}, on {self.data}"

    def __rich_console__(self, console: Console, options: Any) -> Any:
        header, *rows = ([Text(printable(cell)) for cell in row] for row in self._grid())
        table = Table(box=None, pad_edge=False)
        for title in header:
            table.add_column(title, overflow="fold")
        for row in rows:
            table.add_row(*row)
        yield from (Text(printable(self._title()), style="bold"), table, Text(_NOTE, style="dim"))
        yield from (Text(f"Flag, {printable(line)}", style="yellow") for line in self._warnings())

    def __str__(self) -> str:
        buffer = io.StringIO()
        Console(file=buffer, width=400, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())

    def _markdown(self) -> str:
        header, *rows = (f"| {' | '.join(map(markdown_text, row))} |" for row in self._grid())
        flags = [f"- **Flag**, {markdown_text(line)}" for line in self._warnings()]
        table = [header, "|---" * (len(self.results) + 1) + "|", *rows]
        parts = [f"# Audit of {markdown_text(self._title())}", "\n".join(table), markdown_text(_NOTE), "\n".join(flags)]
        return "\n\n".join(filter(None, [*parts, GENERAL_LIMIT])) + "\n"

    def _html(self) -> str:
        from jinja2 import Environment, PackageLoader

        from causal_edit.auditing.figures import report_figures

        page = Environment(loader=PackageLoader(__package__, "."), autoescape=True).get_template("page.html")
        return page.render(
            title=self._title(),
            grid=self._grid(),
            note=_NOTE,
            flags=self._warnings(),
            figures=report_figures(self),
            results=self.results,
            limit=GENERAL_LIMIT,
        )

    def _repr_markdown_(self) -> str:
        return self._markdown()

    def save(self, path: PathLike) -> None:
        """Write JSON, Markdown or a self-contained page, by the name's ending: .json, .md or .html."""
        check_report_path(path)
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
