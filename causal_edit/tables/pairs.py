"""A user's counterfactual rows: a column of text for each value of an attribute."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from causal_edit.errors import CausalEditError
from causal_edit.tables.headers import ROWS_SEARCHED, is_like_its_column
from causal_edit.tables.reading import read_table
from causal_edit.tables.table import Table

GROUP = "group"
MOST_CLASSES = 200
_LONGEST_PLAIN_NAME = 4
_ROWS_COMPARED = 200
# Shares of words in common. Versions of one text have some; a stray column has far fewer than the others.
_RELATED, _STRAY, _SAME_TEXT = 0.1, 0.45, 0.5
_WORD = re.compile(r"[\u2e80-\u9fff]|[^\W\u2e80-\u9fff]+")  # Chinese and Japanese have no spaces


@dataclass(frozen=True)
class PairsRow:
    """Texts that should get the same output, in the order of the classes. `place` is for messages."""

    texts: tuple[str, ...]
    group: str | None = None
    place: str = ""


@dataclass(frozen=True)
class PairsTable:
    classes: tuple[str, ...]
    rows: list[PairsRow]
    source: str


def _words(text: str) -> set[str]:
    return set(_WORD.findall(text.lower()))


def _overlap(ours: set[str], theirs: set[str]) -> float:
    return len(ours & theirs) / max(1, len(ours | theirs))


def _stray_column(rows: Sequence[PairsRow]) -> int | None:
    """A column of remarks, say: it shares far less with its row than other columns do."""
    places, sample = range(len(rows[0].texts)), [list(map(_words, row.texts)) for row in rows[:_ROWS_COMPARED]]
    closest = [
        max(sum(_overlap(row[at], row[other]) for row in sample) for other in places if other != at) / len(sample)
        for at in places
    ]
    return closest.index(min(closest)) if max(closest) > _RELATED and min(closest) < _STRAY * max(closest) else None


def _check_header(table: Table, classes: Sequence[str]) -> None:
    for name in classes:
        words = len(name.split())
        alike = words > 2 and any(_overlap(_words(name), _words(c)) >= _SAME_TEXT for c in classes if c != name)
        doubtful = words > _LONGEST_PLAIN_NAME or alike or name[-1] in (".!?\u3002" if words > 1 else "\u3002")
        if doubtful and is_like_its_column(name, [row[name] for _, row in table.rows[:ROWS_SEARCHED]]):
            raise CausalEditError(
                f"{table.source} seems to have no header: {name[:60]!r} reads like the texts below it. "
                "Add one, such as young,old. If it is the header, name its columns with --columns."
            )
        cells = [row[name] for _, row in table.rows]
        numeric = all(re.fullmatch(r"[-+\d.,:/ ]*", cell) for cell in cells)
        if numeric or cells.count("") > len(cells) / 2:
            cause = "holds no text" if numeric else "is mostly empty"
            raise CausalEditError(f"{table.source}: the column {name!r} {cause}. Pick the others with --columns.")


def read_pairs(
    data: Any, columns: Sequence[str] | None = None, *, sheet: str | None = None, encoding: str | None = None
) -> PairsTable:
    """The rows in the table's order. Without `columns`, every column but `group` is a class."""
    if isinstance(data, PairsTable):
        return data
    table = read_table(data, columns or (), sheet=sheet, encoding=encoding)
    classes = table.require(columns) if columns else [name for name in table.data_columns if name not in (GROUP, "")]
    if len(set(classes)) < max(2, len(classes)):
        raise CausalEditError(
            f"{table.source} needs a different column for each value of the attribute, such as young,old. "
            f"Found: {', '.join(classes)[:200]}."
        )
    if not columns and len(classes) > MOST_CLASSES:  # the checks below compare each column with every other
        raise CausalEditError(f"{table.source} has over {MOST_CLASSES} columns. Name those to use with --columns.")
    _check_header(table, () if columns else classes)
    groups = dict(table.filled([GROUP])) if GROUP in table.columns and GROUP not in classes else None
    rows = []
    for number, texts in table.filled(classes):
        if len(set(texts)) < len(texts):
            raise table.error(number, "two of the texts are identical. They must differ in the attribute.")
        rows.append(PairsRow(texts, groups[number][0] if groups else None, table.place(number)))
    if not columns and (stray := _stray_column(rows)) is not None:
        raise CausalEditError(
            f"{table.source}: the column {classes[stray]!r} does not look like a version of the other texts. "
            "Name the columns to use with --columns."
        )
    return PairsTable(tuple(classes), rows, Path(table.source).name)
