"""Writing tables that a spreadsheet opens, in which no one's text becomes a formula."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

from causal_edit.errors import CausalEditError
from causal_edit.files import PathLike, check_writable, write_atomically

_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def check_table_path(path: PathLike) -> None:
    if Path(path).suffix.lower() not in (".csv", ".xlsx"):
        raise CausalEditError(f"Cannot tell the format of {path}. End the name with .csv or .xlsx.")
    check_writable(path)


def _as_text(cell: str) -> str:
    line = " ".join("".join(char if char.isprintable() else " " for char in cell).split())
    return f"'{line}" if line.startswith(_FORMULA_STARTS) else line


def write_table(path: PathLike, rows: Sequence[Sequence[str | float]]) -> None:
    check_table_path(path)
    safe = [[_as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    if Path(path).suffix.lower() == ".csv":
        text = io.StringIO()
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(safe)
        write_atomically(path, text.getvalue().encode("utf-8-sig"))
        return
    import openpyxl

    book, content = openpyxl.Workbook(), io.BytesIO()
    for row in safe:
        book.active.append(row)
    for column in book.active.columns:
        book.active.column_dimensions[column[0].column_letter].width = min(
            110, 2 + max(len(str(c.value)) for c in column)
        )
    book.save(content)
    write_atomically(path, content.getvalue())
