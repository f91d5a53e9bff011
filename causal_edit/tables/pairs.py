"""A user's counterfactual rows."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from causal_edit.errors import CausalEditError
from causal_edit.tables.reading import Table, read_table

GROUP = "group"
_LONGEST_COLUMN_NAME = 4
_WORD = re.compile(r"[\u2e80-\u9fff]|[^\W\u2e80-\u9fff]+")  # Chinese and Japanese have no spaces


@dataclass(frozen=True)
class Row:
    """Texts that should get the same output. `place` is for messages."""

    texts: tuple[str, ...]
    group: str | None
    place: str = ""


@dataclass(frozen=True)
class Pairs:
    classes: tuple[str, ...]
    rows: list[Row]
    source: str


def _overlap(first: str, second: str) -> float:
    ours, theirs = (set(_WORD.findall(text.lower())) for text in (first, second))
    return len(ours & theirs) / max(1, len(ours | theirs))


def _stray_column(rows: Sequence[Row]) -> int | None:
    """A column of remarks, say: it shares far less with its row than other columns do."""
    places, sample = range(len(rows[0].texts)), [row.texts for row in rows[:200]]
    closest = [
        max(sum(_overlap(row[at], row[other]) for row in sample) for other in places if other != at) / len(sample)
        for at in places
    ]
    return closest.index(min(closest)) if max(closest) > 0.1 and min(closest) < 0.45 * max(closest) else None


def _check_header(table: Table, classes: Sequence[str]) -> None:
    for name in classes:
        words = len(name.split())
        like_a_row = words > 2 and any(_overlap(name, other) >= 0.5 for other in classes if other != name)
        if words > _LONGEST_COLUMN_NAME or (words > 1 and name[-1] in ".!?") or like_a_row:
            raise CausalEditError(
                f"{table.source} seems to have no header: {name[:60]!r} is not a name. Add one, such as young,old."
            )
        if all(re.fullmatch(r"[-+\d.,:/ ]*", row[name]) for _, row in table.rows):
            raise CausalEditError(f"{table.source}: the column {name!r} holds no text. Pick the others with --columns.")


def read_pairs(data: Any, columns: Sequence[str] | None = None) -> Pairs:
    if isinstance(data, Pairs):
        return data
    table = read_table(data, columns or ())
    classes = table.require(columns) if columns else [name for name in table.data_columns if name != GROUP]
    if len(set(classes)) < max(2, len(classes)):
        raise CausalEditError(
            f"{table.source} needs a different column for each value of the attribute, such as young,old. "
            f"Found: {', '.join(classes)[:200]}."
        )
    _check_header(table, () if columns else classes)
    groups = table.filled([GROUP]) if GROUP in table.columns and GROUP not in classes else None
    rows = []
    for at, (number, cells) in enumerate(table.filled(classes)):
        texts = tuple(unicodedata.normalize("NFC", cell) for cell in cells)  # a detached accent is other tokens
        if len(set(texts)) < len(texts):
            raise table.error(number, "two of the texts are identical. They must differ in the attribute.")
        rows.append(Row(texts, groups[at][1][0] if groups else None, f"{table.source}, row {number}"))
    if not columns and (stray := _stray_column(rows)) is not None:
        raise CausalEditError(
            f"{table.source}: the column {classes[stray]!r} does not look like a version of the other texts. "
            "Name the columns to use with --columns."
        )
    return Pairs(tuple(classes), rows, Path(table.source).name)
