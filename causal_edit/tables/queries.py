"""What a user's texts are searched with."""

import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from causal_edit.tables.table import LeftOut, Table
from causal_edit.tables.texts import TEXT, read_documents, warn_of_unused_columns

ID, _TITLE = "id", "title"
_LONGEST_TITLE = 60


@dataclass(frozen=True)
class Query:
    text: str
    title: str
    ids: tuple[str, ...] = ()  # by which a file of relevance grades may call it


def title_of(text: str) -> str:
    """Its first line, cut short."""
    line = " ".join(text.partition("\n")[0].lstrip("#* ").split()) or text
    return line if len(line) <= _LONGEST_TITLE else f"{textwrap.wrap(line[:200], _LONGEST_TITLE)[0]} ..."


def ids_of(table: Table) -> list[tuple[str, ...]]:
    """For each row: its `id` cell, or its file's name with and without the ending, or else its place from 1."""
    if table.files:
        return [(file.name, file.stem) for file in (Path(table.places[number]) for number, _ in table.rows)]
    return [(row.get(ID, "") if ID in table.columns else str(at),) for at, (_, row) in enumerate(table.rows, start=1)]


def read_queries(
    data: Any, *, sheet: str | None = None, encoding: str | None = None
) -> tuple[list[Query], list[LeftOut]]:
    """Each text once, and the files that could not be read."""
    table, queries = read_documents(data, sheet=sheet, encoding=encoding, column="query"), dict[str, Query]()
    warn_of_unused_columns(table, [ID, _TITLE])
    for (_, row), ids in zip(table.rows, ids_of(table), strict=True):
        earlier = queries.get(row[TEXT]) or Query(row[TEXT], title_of(row.get(_TITLE) or row[TEXT]))
        queries[row[TEXT]] = Query(earlier.text, earlier.title, earlier.ids + ids)
    unread = [LeftOut(each.place, f"of the queries, {each.reason}") for each in table.left_out]
    return list(queries.values()), unread
