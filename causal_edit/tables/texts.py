"""A user's plain texts: one on each line, or one column of a table."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from causal_edit.errors import CausalEditError
from causal_edit.tables.decoding import plain_text, read_text
from causal_edit.tables.reading import read_table

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".xlsx")


def _text_column(data: Any) -> list[tuple[str, str]]:
    problems = []
    for name in ("text", "sentence"):
        try:
            table = read_table(data, (name,))
        except CausalEditError as error:
            problems.append(error)
            continue
        if name in table.columns:
            return [(f"{table.source}, row {number}", cells[0]) for number, cells in table.filled([name])]
    if problems:
        raise problems[0]
    raise CausalEditError(f"{table.source} needs a column named 'text'. Or give a .txt file, a text to a line.")


def read_texts(data: Any) -> list[tuple[str, str]]:
    """(place, text) from a file with one text on each line, a table with a `text` or `sentence` column, or a list."""
    is_path = isinstance(data, str) or hasattr(data, "__fspath__")
    if not is_path and isinstance(data, Iterable) and not isinstance(data, Mapping) and not hasattr(data, "columns"):
        data = list(data)
    if is_path and Path(data).suffix.lower() not in _TABLE_SUFFIXES:
        texts = [(f"{data}, row {at}", line.strip()) for at, line in enumerate(read_text(data).split("\n"), start=1)]
    elif isinstance(data, list) and not any(isinstance(item, Mapping | list | tuple) for item in data):
        texts = [(f"Text {at}", text) for at, text in enumerate(data, start=1)]
        if other := [place for place, text in texts if not isinstance(text, str)]:
            raise CausalEditError(f"{other[0]} is missing, or is not a string. Fill it in or remove it.")
    else:
        texts = _text_column(data)
    if not (texts := [(place, plain_text(text)) for place, text in texts if text.strip()]):
        raise CausalEditError(f"{data if is_path else 'The list'} holds no text. Add some.")
    return texts
