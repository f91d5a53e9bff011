"""A user's texts: a column of a table, the lines of a file, the files of a folder, or a list."""

import os
import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from causal_edit.errors import CausalEditError, CausalEditWarning
from causal_edit.files import PathLike, is_path, user_path
from causal_edit.tables.chats import CHAT_COLUMNS
from causal_edit.tables.decoding import MAX_FILE_MB, decode_text, plain_text, read_bytes
from causal_edit.tables.delimited import DELIMITERS
from causal_edit.tables.headers import Wanted, are_short
from causal_edit.tables.reading import JSON_SUFFIXES, from_text, read_any
from causal_edit.tables.table import Table

TEXT = "text"
_TEXT_NAMES = Wanted((TEXT, "sentence", *CHAT_COLUMNS), any_one=True)
_TABLE_SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES)
_DOCUMENT_SUFFIXES = (".txt", ".md")
_FILE_NAME = re.compile(r"\.[a-z][a-z0-9]{1,5}$")
_TITLE_LINES = 3
# A column clearly holds the texts if its cells average this many characters, and this many times any other's.
_LONG_TEXT, _CLEAR_LEAD = 20, 2
_WORDS_IN_ITS_NAME = 4


def _listed(source: str, texts: Iterable[str], places: Mapping[int, str]) -> Table:
    table = Table(source, [TEXT], [], places=places)
    for number, text in enumerate(texts, start=1):
        table.add(number, {TEXT: text})
    if not table.rows:
        raise CausalEditError(f"{source} holds no text. Add some.")
    return table


def _from_lines(text: str, source: str, suffix: str, wanted: Wanted) -> Table:
    """A text on each line, unless the file starts with a header, as Excel's "Unicode Text" does."""
    top = re.split(r"\n+", text.strip(), maxsplit=_TITLE_LINES + 1)
    rows = [
        [cell.strip('"') for cell in line.split(mark)]
        for line in top[:-1]
        for mark in DELIMITERS
        if f"{mark} " not in line
    ]
    header = any(len(cells) > 1 and wanted.found_in(cells) and are_short(cells) for cells in rows)
    tabbed = len(top) > 1 and all("\t" in line.strip() for line in top[:2])
    named = header or wanted.found_in(top[:1]) or (tabbed and are_short(top[0].split("\t")))
    if suffix in _TABLE_SUFFIXES or named or re.match(r'(\[\s*)?\{\s*"(text|sentence|messages)"', text):
        return from_text(text, source, suffix, wanted)
    table = _listed(source, text.split("\n"), {})
    if tabbed and all("\t" in row[TEXT] for _, row in table.rows):
        warnings.warn(
            f"{source}: each line was read as one text, with its tabs. If it is a table, add a header with 'text'.",
            CausalEditWarning,
            stacklevel=2,
        )
    return table


def _from_folder(path: PathLike, encoding: str | None) -> Table:
    try:
        entries = sorted(file for file in user_path(path).iterdir() if not file.name.startswith((".", "~$")))
        files = [file for file in entries if file.suffix.lower() in _DOCUMENT_SUFFIXES and not file.is_dir()]
    except OSError as error:
        raise CausalEditError(f"Cannot read {error.filename}: {error.strerror}. Check the path.") from error
    if not files:
        raise CausalEditError(f"The folder {path} holds no .txt or .md file. Save each text as one, or give a table.")
    if others := sorted(set(entries) - set(files)):
        message = f"{path}: only .txt and .md files are read. {len(others)} left out, such as {others[0].name}."
        warnings.warn(message, CausalEditWarning, stacklevel=2)
    texts, left = [], MAX_FILE_MB * 2**20
    for file in files:
        texts.append(decode_text(content := read_bytes(file), file, encoding))
        if not texts[-1].strip():
            raise CausalEditError(f"{file} holds no text. Fill it in or remove it.")
        if (left := left - len(content)) < 0:
            raise CausalEditError(f"{path} is over the limit of {MAX_FILE_MB} MB. Use a sample of it.")
    table = _listed(str(path), texts, dict(enumerate(map(str, files), start=1)))
    table.announce()
    return table


def _from_strings(texts: list[Any]) -> Table:
    places = {number: f"Text {number}" for number in range(1, len(texts) + 1)}
    if other := [number for number, text in enumerate(texts, start=1) if not isinstance(text, str)]:
        raise CausalEditError(f"{places[other[0]]} is missing, or is not a string. Fill it in or remove it.")
    return _listed("The list", texts, places)


def _text_column(table: Table) -> str:
    if named := [name for name in _TEXT_NAMES.names if name in table.columns]:
        return named[0]
    lengths = {name: sum(len(row[name]) for _, row in table.rows) / len(table.rows) for name in table.columns}
    name, *others = sorted(lengths, key=lengths.__getitem__, reverse=True)
    # Its own name counts as a rival, because a long name is the first text of a file with no header.
    rival = max([len(name), *(lengths[other] for other in others)])
    if (
        lengths[name] < max(_LONG_TEXT, _CLEAR_LEAD * rival)
        or len(name.split()) > _WORDS_IN_ITS_NAME
        or name[-1:] in ".!?"
    ):
        raise CausalEditError(
            f"{table.source} needs a column named 'text'; its header is: {', '.join(table.columns)[:200]}. "
            "Rename the one to use, or give a .txt file with a text on each line."
        )
    return name


def read_documents(data: Any, *, sheet: str | None = None, encoding: str | None = None) -> Table:
    """A table whose `text` column is filled, with any other columns that `data` has.

    `data` is whatever `read_table` reads, a list of strings, a file with a text on each line, or a folder with a text
    in each .txt or .md file.
    """
    if isinstance(data, Iterable) and not isinstance(data, str | Mapping) and not hasattr(data, "columns"):
        data = data.tolist() if hasattr(data, "tolist") else list(data)
    if isinstance(data, list) and data and all(isinstance(e, list) and e and isinstance(e[0], Mapping) for e in data):
        data = [{CHAT_COLUMNS[0]: messages} for messages in data]
    if isinstance(data, list) and not any(isinstance(item, Mapping | list | tuple) for item in data):
        table = _from_strings(data)
    elif is_path(data) and os.path.isdir(user_path(data)):  # noqa: PTH112 (Path.is_dir raises on a very long name)
        table = _from_folder(data, encoding)
    else:
        table = read_any(data, _TEXT_NAMES, sheet, encoding, _from_lines)
    column = _text_column(table)
    if not table.places:  # in a list or a folder, "#N/A" is a text like any other
        table.filled([column])
    names = {name: TEXT if name == column else name for name in table.columns}
    rows = [(number, {names[name]: cell for name, cell in row.items()}) for number, row in table.rows]
    originals = {(number, names[name]): cell for (number, name), cell in table.originals.items()}
    return replace(table, columns=list(names.values()), rows=rows, originals=originals, text_column=column)


def read_texts(data: Any, *, sheet: str | None = None, encoding: str | None = None) -> list[tuple[str, str]]:
    """(place, text) for each text that `read_documents` finds."""
    table = read_documents(data, sheet=sheet, encoding=encoding)
    return [(table.place(number), row[TEXT]) for number, row in table.rows]


def read_prompt(given: PathLike, encoding: str | None = None) -> str:
    """A file's whole text. A string that names no file is the text itself, unless it could only be a file's name."""
    if isinstance(given, str) and " " in given.strip() and not _FILE_NAME.search(given) and not os.path.exists(given):  # noqa: PTH110
        return given.strip()
    if not (text := plain_text(decode_text(read_bytes(given), given, encoding))):
        raise CausalEditError(f"{given} holds no text. Write the system prompt in it.")
    return text
