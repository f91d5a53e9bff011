"""A user's file of texts or chats, written again with other texts in their place."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from causal_edit.errors import CausalEditError
from causal_edit.files import OutputKind, PathLike, check_writable, write_atomically
from causal_edit.tables.chats import CHAT_COLUMNS, is_chat, read_chat
from causal_edit.tables.texts import TEXT, read_documents
from causal_edit.tables.writing import TABLE_SUFFIXES, check_table_path, write_table

_PLAIN_SUFFIXES = (".txt", ".jsonl")
_NEW_FILE = OutputKind("output that can be told from your own files", lambda file: False)


@dataclass(frozen=True)
class Row:
    texts: Sequence[str]  # one, or one for each of a chat's `roles`
    roles: Sequence[str]
    others: dict[str, str]  # its other cells

    def record(self) -> dict[str, Any]:
        if not self.roles:
            return {**self.others, TEXT: self.texts[0]}
        messages = [{"role": role, "content": text} for role, text in zip(self.roles, self.texts, strict=True)]
        return {**self.others, CHAT_COLUMNS[0]: messages}


@dataclass(frozen=True)
class TextTable:
    rows: Sequence[Row]

    @classmethod
    def read(cls, path: PathLike, *, sheet: str | None = None, encoding: str | None = None) -> "TextTable":
        table, rows = read_documents(path, sheet=sheet, encoding=encoding), []
        for number, cells in table.rows:
            others = {name: table.as_given(number, name, cell) for name, cell in cells.items() if name != TEXT}
            others |= {"file": Path(table.places[number]).name} if table.places else {}
            turns = read_chat(cells[TEXT], table.place(number)) if is_chat(cells[TEXT]) else []
            rows.append(Row([text for _, text in turns] or [cells[TEXT]], [role for role, _ in turns], others))
        return cls(rows)

    def texts(self) -> list[str]:
        return [text for row in self.rows for text in row.texts]

    def rewritten(self, texts: Sequence[str]) -> "TextTable":
        new = iter(texts)
        return TextTable([replace(row, texts=[next(new) for _ in row.texts]) for row in self.rows])

    def records(self) -> list[dict[str, Any]]:
        return [row.record() for row in self.rows]

    def other_columns(self) -> list[str]:
        return list(self.rows[0].others)

    def lines(self) -> list[str] | None:
        """None unless each text can be a line of its own."""
        fit = not any(row.roles or len(row.texts[0].splitlines()) != 1 for row in self.rows)
        return self.texts() if fit else None

    def _header(self) -> list[str]:
        return [*self.other_columns(), CHAT_COLUMNS[0] if self.rows[0].roles else TEXT]

    def check_output(self, path: PathLike) -> None:
        suffix = Path(path).suffix.lower()
        if suffix in TABLE_SUFFIXES:
            return check_table_path(path, self._header())
        if suffix not in _PLAIN_SUFFIXES:
            endings = ", ".join([*_PLAIN_SUFFIXES, *TABLE_SUFFIXES])
            raise CausalEditError(f"Cannot tell the format of {path}. End the name with {endings}.")
        if suffix == ".txt" and self.lines() is None:
            raise CausalEditError("A .txt file has a text on each line, and these take several. Write .jsonl or .csv.")
        check_writable(path, _NEW_FILE)

    def write(self, path: PathLike) -> None:
        def as_json(value: Any) -> str:
            return json.dumps(value, ensure_ascii=False)

        suffix = Path(path).suffix.lower()
        if suffix in TABLE_SUFFIXES:
            cells = ([each if isinstance(each, str) else as_json(each) for each in r.values()] for r in self.records())
            return write_table(path, [self._header(), *cells])
        lines = self.texts() if suffix == ".txt" else map(as_json, self.records())
        write_atomically(path, "".join(f"{line}\n" for line in lines).encode("utf-8", "backslashreplace"), _NEW_FILE)
