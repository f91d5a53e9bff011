"""Writing tables that a spreadsheet opens, in which text is kept as given and never becomes a formula."""

import csv
import io
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

from causal_edit.errors import CausalEditError
from causal_edit.files import OutputKind, PathLike, check_writable, start_of, write_atomically

Sheet = Sequence[Sequence[str | float]]
TABLE_SUFFIXES = (".csv", ".xlsx")
SCORE_COLUMNS = ("image", "text", "score")
# Apostrophes count as blanks here, so that adding one can always be undone.
_FORMULA = re.compile("['\\s\0-\x1f\u200b-\u200f\ufeff]*[-=+@\uff1d\uff0b\uff0d\uff20]")
_NOT_XML = re.compile("[\0-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}[_\0-\x08\x0b-\x1f\ufffe\uffff])")
_LONGEST_XLSX_CELL, _WIDEST_COLUMN = 32_767, 110
_SHEET_START_BYTES = 4096


def is_guarded(cell: str) -> bool:
    """Whether it gets an apostrophe in a CSV file."""
    return _FORMULA.match(cell) is not None


def unguarded(cell: str) -> str:
    """A cell of a CSV file that `write_table` wrote, as it was given."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _encodable(text: str) -> str:
    """A file's name can hold bytes that are no character."""
    return text.encode("utf-8", "backslashreplace").decode()


def _csv(rows: Sheet) -> bytes:
    """CSV has no types, so only an apostrophe keeps a spreadsheet from calculating a text."""
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(
        [f"'{cell}" if isinstance(cell, str) and is_guarded(cell) else cell for cell in row] for row in rows
    )
    return _encodable(text.getvalue()).encode("utf-8-sig")


def _xlsx(rows: Sheet) -> bytes:
    import openpyxl

    book, content = openpyxl.Workbook(), io.BytesIO()
    for number, row in enumerate(rows, start=1):
        for column, value in enumerate(row, start=1):
            cell = book.active.cell(number, column)
            if not isinstance(value, str):
                cell.value = value
            elif text := _NOT_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", _encodable(value)):
                if len(text) > _LONGEST_XLSX_CELL:
                    raise CausalEditError(f"Row {number} has a text too long for an xlsx cell. Write .csv instead.")
                cell.value = text
                cell.data_type = "s"
                cell.quotePrefix = bool(_FORMULA.match(value))  # so that it stays text when someone edits it
    for cells in book.active.columns:
        width = 2 + max(len(str(cell.value)) for cell in cells)
        book.active.column_dimensions[cells[0].column_letter].width = min(_WIDEST_COLUMN, width)
    book.save(content)
    return content.getvalue()


def _kind(header: Sequence[str | float]) -> OutputKind:
    """A table with this header, as it is written here. One that a spreadsheet has saved may hold someone's work."""

    def matches(file: Path) -> bool:
        try:
            with zipfile.ZipFile(file) as book, book.open("xl/worksheets/sheet1.xml") as sheet:
                start = sheet.read(_SHEET_START_BYTES).decode(errors="replace").partition("</row>")[0]
        except (zipfile.BadZipFile, KeyError):
            return start_of(file).startswith(_csv([header]))
        return "<cols>" in start and re.findall("<t>(.*?)</t>", start) == list(header)

    return OutputKind(f"output with the columns {', '.join(map(str, header))}", matches)


def check_table_path(path: PathLike, header: Sequence[str | float] = SCORE_COLUMNS) -> None:
    if Path(path).suffix.lower() not in TABLE_SUFFIXES:
        raise CausalEditError(f"Cannot tell the format of {path}. End the name with .csv or .xlsx.")
    check_writable(path, _kind(header))


def write_table(path: PathLike, rows: Sheet) -> None:
    """`rows[0]` is the header."""
    check_table_path(path, rows[0])
    write_atomically(path, (_csv if Path(path).suffix.lower() == ".csv" else _xlsx)(rows), _kind(rows[0]))
