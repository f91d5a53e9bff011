"""The one reader of users' tables: CSV, TSV, JSON Lines, JSON and xlsx, as people and spreadsheets save them."""

import csv
import io
import json
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from causal_edit.errors import CausalEditError, first_line, near_matches
from causal_edit.files import PathLike
from causal_edit.tables.decoding import MAX_FILE_MB, decode_text, plain_text, read_bytes
from causal_edit.tables.headers import are_names, column_key, filled_width, find_header

Row = tuple[int, list[str]]
_DELIMITERS = ",\t;|"
_INDEX_COLUMN = re.compile(r"#|unnamed: 0|__index_level_\d+__")
_FORMULA_ERROR = re.compile(r"#(REF!|VALUE!|NAME\?|DIV/0!|N/A|NUM!|NULL!|SPILL!)")


@dataclass(frozen=True)
class Table:
    """Text cells under lower-case column names. Each row keeps the number that its author would see."""

    source: str
    columns: list[str]
    rows: list[tuple[int, dict[str, str]]]

    def error(self, row: int, cause: str) -> CausalEditError:
        return CausalEditError(f"{self.source}, row {row}: {cause}")

    @property
    def data_columns(self) -> list[str]:
        """Less any row numbers that a data frame or spreadsheet added."""
        return [name for name in self.columns if not _INDEX_COLUMN.fullmatch(name)]

    def require(self, names: Iterable[str]) -> list[str]:
        keys = [column_key(name) for name in names]
        for key in keys:
            if key not in self.columns:
                raise CausalEditError(
                    f"{self.source} has no column {key!r}; its header is: {', '.join(self.columns)[:200]}. "
                    f"{near_matches(key, self.columns)}"
                )
        return keys

    def filled(self, names: Sequence[str]) -> list[tuple[int, tuple[str, ...]]]:
        """The named cells of each row, none of which may be empty."""
        keys = self.require(names)
        for number, row in self.rows:
            if empty := [key for key in keys if not row[key]]:
                raise self.error(number, f"the cell in column {empty[0]!r} is missing. Fill it in or delete the row.")
            if broken := [row[key] for key in keys if _FORMULA_ERROR.fullmatch(row[key])]:
                raise self.error(number, f"a cell holds the spreadsheet error {broken[0]}. Mend its formula.")
        return [(number, tuple(row[key] for key in keys)) for number, row in self.rows]


def _cell(value: Any) -> str:
    if value is None or type(value).__name__ == "NAType" or (isinstance(value, float) and value != value):
        return ""
    return plain_text(str(int(value) if isinstance(value, float) and value.is_integer() else value))


def _from_grid(source: str, grid: Iterable[Row], wanted: Sequence[str]) -> Table:
    rows = [(number, cells) for number, cells in grid if any(cells)]
    if not rows:
        raise CausalEditError(f"{source} is empty. It needs a header and rows.")
    start = find_header([cells for _, cells in rows], wanted)
    header_number, header = rows[start][0], [column_key(cell) for cell in rows[start][1]]
    table = Table(source, [name for name in header if name], [])
    if repeated := [name for name, count in Counter(table.columns).items() if count > 1]:
        raise table.error(header_number, f"the header has the column {repeated[0]!r} twice. Rename one.")
    for number, cells in rows[start + 1 :]:
        if [column_key(cell) for cell in cells] == header:  # files that were joined end to end
            continue
        # An unnamed first column is a data frame's index.
        if any(cell and at > 0 and (at >= len(header) or not header[at]) for at, cell in enumerate(cells)):
            raise table.error(number, "a cell has no column name above it. Quote any text that holds the separator.")
        table.rows.append(
            (number, {name: cells[at] if at < len(cells) else "" for at, name in enumerate(header) if name})
        )
    return table


def _split(text: str, delimiter: str, source: str) -> list[Row]:
    def parse(**dialect: Any) -> list[Row]:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, **dialect)
        rows: list[Row] = []
        try:
            rows.extend((number, list(map(_cell, cells))) for number, cells in enumerate(reader, start=1))
        except csv.Error as error:
            raise CausalEditError(
                f"{source}, row {len(rows) + 1}: a quote is not closed, or a cell is too long ({error}). "
                'Put the whole cell in quotes, and write a quote inside it as "".'
            ) from error
        return rows

    try:
        return parse(strict=True)
    except CausalEditError:
        if delimiter == "\t":  # many TSV files have no quoting at all
            return parse(quoting=csv.QUOTE_NONE)
        text = re.sub(rf'(?<!")" +(?={re.escape(delimiter)}|$)', '"', text, flags=re.MULTILINE)
        return parse(strict=True)


def _delimiter(text: str, suffix: str) -> str:
    """The one that cuts the most rows into one same width. Sentences hold commas, so others win a tie."""
    lines = text[:200_000]

    def fit(delimiter: str) -> tuple[float, bool]:
        try:
            rows = [
                cells
                for cells in csv.reader(io.StringIO(lines), delimiter=delimiter, skipinitialspace=True)
                if any(cells)
            ]
        except csv.Error:
            return 0, False
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        return max(widths.values(), default=0) / max(1, len(rows)), delimiter != ","

    best = max(_DELIMITERS, key=fit)
    return best if fit(best)[0] > 0 else "\t" if suffix == ".tsv" else ","


def _from_delimited(text: str, source: str, suffix: str, wanted: Sequence[str]) -> Table:
    if declared := re.match(r'"?sep=(.)"?\n', text):
        return _from_grid(source, _split("\n" + text[declared.end() :], declared[1], source), wanted)
    # Under a header of one name, commas and semicolons are only punctuation.
    lone = len(wanted) == 1 and wanted[0] in (column_key(line.strip('"')) for line in text.split("\n", 20)[:20])
    delimiter = "\t" if lone else _delimiter(text, suffix)
    return _from_grid(source, _split(text, delimiter, source), wanted)


def _from_records(source: str, records: Iterable[tuple[int, Any]]) -> Table:
    table = Table(source, [], [])
    for number, record in records:
        if not isinstance(record, Mapping):
            raise table.error(number, 'each row must be an object with named fields, as in {"young": ..., "old": ...}.')
        row = {column_key(name): _cell(value) for name, value in record.items()}
        if len(row) < len(record):
            raise table.error(number, "two fields have the same name. Rename one.")
        row = {
            name: cell
            for (name, cell), raw in zip(row.items(), record.values(), strict=True)
            if not isinstance(raw, list | dict)
        }
        table.columns.extend(name for name in row if name not in table.columns)
        if any(row.values()):
            table.rows.append((number, row))
    for _, row in table.rows:
        row.update({name: "" for name in table.columns if name not in row})
    return table


def _from_json(text: str, source: str) -> Table:
    decoder, values, at, line = json.JSONDecoder(), [], 0, 1
    gap = re.compile(r"[\s\ufeff]*")
    while (start := gap.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            where = getattr(error, "lineno", line)
            raise CausalEditError(f"{source}, row {where}: this is not valid JSON ({first_line(error)}).") from error
        values.append((line, value))
        line += text.count("\n", start, at)
    if len(values) == 1 and isinstance(values[0][1], list):
        values = list(enumerate(values[0][1], start=1))
    return _from_records(source, values)


def _from_workbook(content: bytes, source: str, wanted: Sequence[str]) -> Table:
    import openpyxl

    try:
        if sum(item.file_size for item in zipfile.ZipFile(io.BytesIO(content)).infolist()) > 4 * MAX_FILE_MB * 2**20:
            raise ValueError(f"it unpacks to over {4 * MAX_FILE_MB} MB")
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        grids = {}
        for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
            sheet.reset_dimensions()  # some writers record a wrong size, which would cut rows off
            grids[sheet.title] = [(at, list(map(_cell, row))) for at, row in enumerate(sheet.values, start=1)]
    except Exception as error:  # zip, XML and openpyxl each fail in their own ways
        raise CausalEditError(f"Cannot read {source} as xlsx: {first_line(error)}. Save it as CSV.") from error
    tables = [name for name, grid in grids.items() if sum(filled_width(cells) > 1 for _, cells in grid) > 1]
    if len(tables) > 1:
        raise CausalEditError(
            f"{source} has tables on several sheets ({', '.join(tables)}). Save the one to use alone."
        )
    return _from_grid(source, grids[tables[0]] if tables else next(iter(grids.values()), []), wanted)


def _from_file(path: PathLike, wanted: Sequence[str]) -> Table:
    content, source, suffix = read_bytes(path), str(path), Path(path).suffix.lower()
    if content.startswith(b"PK\x03\x04"):
        return _from_workbook(content, source, wanted)
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise CausalEditError(f"{source} is an old or encrypted Excel file. Save it as xlsx or CSV.")
    text = decode_text(content, source)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _from_json(text, source)
    return _from_delimited(text, source, suffix, wanted)


def read_table(data: Any, wanted: Sequence[str] = ()) -> Table:
    """A file, a data frame, a `datasets` object, a dict of columns, or a list of dicts or of rows.

    `wanted` names help to find the header, and name the columns of plain rows.
    """
    if isinstance(data, str) or hasattr(data, "__fspath__"):
        table = _from_file(data, wanted)
    else:
        table = _from_records("The table", enumerate(_records(data, wanted), start=1))
    if not table.rows:
        raise CausalEditError(f"{table.source} has no rows under its header. Add some.")
    return table


def _records(data: Any, wanted: Sequence[str]) -> Iterable[Any]:
    if hasattr(data, "to_dicts"):  # polars
        return data.to_dicts()
    if hasattr(data, "iloc"):  # pandas
        return data.to_dict("records")
    if isinstance(data, Mapping):
        if any(hasattr(column, "column_names") for column in data.values()):
            raise CausalEditError(f"This data set has the splits {', '.join(data)}. Pass one, as in data['train'].")
        if len({len(column) for column in data.values()}) > 1:
            raise CausalEditError("The table's columns differ in length. Give each row a cell in every column.")
        return [dict(zip(data, cells, strict=True)) for cells in zip(*data.values(), strict=True)]
    if not isinstance(data, Iterable):
        raise CausalEditError(f"Expected a file, a data frame or a list of rows, not {type(data).__name__}.")
    return _named_rows(data.tolist() if hasattr(data, "tolist") else list(data), wanted)


def _named_rows(rows: list[Any], wanted: Sequence[str]) -> Iterable[Any]:
    """Plain rows take their names from a header row, from `wanted`, or from their places."""
    top = [list(map(_cell, row)) for row in rows[:21] if isinstance(row, list | tuple)]
    if top and len(top) == len(rows[:21]):
        given = set(map(column_key, wanted))
        if given <= set(map(column_key, top[0])) if given else are_names(top[0], top[1:]):
            wanted, rows = top[0], [{}, *rows[1:]]  # a blank in its place keeps the rows' numbers
    return (
        dict(zip(wanted if len(wanted) == len(row) else map(str, range(len(row))), row, strict=True))
        if isinstance(row, list | tuple)
        else row
        for row in rows
    )
