"""A user's counterfactual rows, and the text whose behaviour must be kept."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from causal_edit.data.splits import FEWEST_GROUPS, SPLITS, Split, split_by_group
from causal_edit.data.tables import plain_text, read_table, read_text
from causal_edit.errors import CausalEditError

GROUP = "group"
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".xlsx")
_LONGEST_COLUMN_NAME = 4


@dataclass(frozen=True)
class Row:
    """Texts that should get the same output. `unit` is what intervals resample, and `place` is for messages."""

    texts: tuple[str, ...]
    unit: str
    place: str = ""


@dataclass(frozen=True)
class Pairs:
    classes: tuple[str, ...]
    splits: dict[Split, list[Row]]
    source: str

    def rows(self) -> list[Row]:
        return [row for split in SPLITS for row in self.splits[split]]


def _linked_groups(rows: Sequence[Row]) -> list[Hashable]:
    """Rows that share a group, or hold the same texts, must not be on both sides of a split."""
    leader: dict[Hashable, Hashable] = {}

    def find(key: Hashable) -> Hashable:
        while leader.setdefault(key, key) != key:
            leader[key] = leader[leader[key]]
            key = leader[key]
        return key

    for row in rows:
        leader[find(row.unit)] = find(frozenset(row.texts))
    return [find(row.unit) for row in rows]


def _stray_column(rows: Sequence[Row]) -> int | None:
    """A column of remarks, say: it mostly shares no word with its row, while other columns do."""
    words = [[set(text.lower().split()) for text in row.texts] for row in rows[:200]]
    related = [
        sum(any(row[at] & other for other in row[:at] + row[at + 1 :]) for row in words) > len(words) / 2
        for at in range(len(words[0]))
    ]
    return related.index(False) if any(related) and not all(related) else None


def read_pairs(data: Any, columns: Sequence[str] | None = None) -> Pairs:
    if isinstance(data, Pairs):
        return data
    table = read_table(data, columns or ())
    classes = table.require(columns) if columns else [name for name in table.columns if name != GROUP]
    if len(set(classes)) < max(2, len(classes)):
        raise CausalEditError(
            f"{table.source} needs a different column for each value of the attribute, such as young,old. "
            f"Found: {', '.join(classes)[:200]}."
        )
    for name in () if columns else classes:
        if len(name.split()) > _LONGEST_COLUMN_NAME or (" " in name and name[-1] in ".!?"):
            raise CausalEditError(
                f"{table.source} seems to have no header: {name[:60]!r} is not a name. Add one, such as young,old."
            )
        if all(re.fullmatch(r"[-+\d.,:/ ]*", row[name]) for _, row in table.rows):
            raise CausalEditError(f"{table.source}: the column {name!r} holds no text. Pick the others with --columns.")
    groups = table.filled([GROUP]) if GROUP in table.columns and GROUP not in classes else None
    rows = []
    for at, (number, texts) in enumerate(table.filled(classes)):
        if len(set(texts)) < len(texts):
            raise table.error(number, "two of the texts are identical. They must differ in the attribute.")
        rows.append(Row(texts, groups[at][1][0] if groups else texts[0], f"{table.source}, row {number}"))
    if not columns and (stray := _stray_column(rows)) is not None:
        raise CausalEditError(
            f"{table.source}: the column {classes[stray]!r} does not look like a version of the other texts. "
            "Name the columns to use with --columns."
        )
    return Pairs(tuple(classes), split_by_group(rows, _linked_groups(rows), table.source), Path(table.source).name)


def read_texts(data: Any) -> list[tuple[str, str]]:
    """(place, text) from a file with one text on each line, a table with a `text` or `sentence` column, or a list."""
    is_path = isinstance(data, str) or hasattr(data, "__fspath__")
    if is_path and Path(data).suffix.lower() not in _TABLE_SUFFIXES:
        texts = [(f"{data}, row {at}", line.strip()) for at, line in enumerate(read_text(data).split("\n"), start=1)]
    elif (
        not is_path
        and not hasattr(data, "columns")
        and all(isinstance(item, str) for item in data)
        and not isinstance(data, dict)
    ):
        texts = [(f"Text {at}", text.strip()) for at, text in enumerate(data, start=1)]
    else:
        table = read_table(data)
        column = next((name for name in ("text", "sentence") if name in table.columns), None)
        if column is None:
            raise CausalEditError(f"{table.source} needs a column named 'text'. Or give a .txt file, a text to a line.")
        texts = [(f"{table.source}, row {number}", cells[0]) for number, cells in table.filled([column])]
    if not (texts := [(place, plain_text(text)) for place, text in texts if text]):
        raise CausalEditError(f"{data if is_path else 'The list'} holds no text. Add some.")
    return texts


def split_texts(texts: Sequence[str]) -> dict[Split, list[str]]:
    """Too few to hold any out are all trained on."""
    if len(set(texts)) < FEWEST_GROUPS:
        return {"train": list(texts), "validation": [], "test": []}
    return split_by_group(texts, texts)
