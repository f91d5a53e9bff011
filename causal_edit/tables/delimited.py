"""CSV and TSV."""

import csv
import io
import re
import warnings
from collections import Counter
from typing import Any

from causal_edit.errors import CausalEditError, CausalEditWarning
from causal_edit.tables.headers import ROWS_SEARCHED, Line, Wanted
from causal_edit.tables.table import Table, from_grid
from causal_edit.tables.writing import SCORE_COLUMNS, unguarded

DELIMITERS = ",\t;|"
_SAMPLE_CHARACTERS = 200_000


def _parse(text: str, delimiter: str, source: str, **dialect: Any) -> list[Line]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, **dialect)
    lines: list[Line] = []
    number = 0
    try:
        for number, cells in enumerate(reader, start=1):
            if cells:
                lines.append((number, cells))
    except csv.Error as error:
        raise CausalEditError(
            f"{source}, row {number + 1}: a quote is not closed, or a cell is too long ({error}). "
            'Put the whole cell in quotes, and write a quote inside it as "".'
        ) from error
    return lines


def _is_several_rows(cells: Any) -> bool:
    """Whether two stray quotes joined lines, each of which has the tabs of a whole row."""
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and len(cells) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines)


def _split(text: str, delimiter: str, source: str) -> list[Line]:
    try:
        lines = _parse(text, delimiter, source, strict=True)
    except CausalEditError:
        if delimiter == "\t":  # many TSV files have no quoting at all
            return _parse(text, delimiter, source, quoting=csv.QUOTE_NONE)
        spaces_after_a_quote = rf'(?<!")" +(?={re.escape(delimiter)}|$)'
        return _parse(re.sub(spaces_after_a_quote, '"', text, flags=re.MULTILINE), delimiter, source, strict=True)
    if delimiter == "\t" and (joined := [number for number, cells in lines if _is_several_rows(cells)]):
        warnings.warn(
            f"{source}, row {joined[0]}: a quote would join several whole rows, so quotes were read as text. "
            "If they are one cell, save the file as CSV.",
            CausalEditWarning,
            stacklevel=2,
        )
        return _parse(text, delimiter, source, quoting=csv.QUOTE_NONE)
    return lines


def _delimiter(text: str, suffix: str, wanted: Wanted) -> str:
    """The one that cuts the most rows into one same width. Sentences hold commas, so others win a tie."""
    sample = text[:_SAMPLE_CHARACTERS]
    top = sample.split("\n")[:ROWS_SEARCHED]
    # Under a header of one name, commas and semicolons are only punctuation.
    if any(wanted.found_in([line.strip('"')]) for line in top):
        return "\t"

    def fit(delimiter: str) -> tuple[bool, float, bool]:
        try:
            rows = [cells for _, cells in _parse(sample, delimiter, "") if any(cells)]
        except CausalEditError:  # a stray quote, which swallows the rest
            rows = [line.split(delimiter) for line in top if line]
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        share = max(widths.values(), default=0) / max(1, len(rows))
        return any(map(wanted.found_in, rows[:ROWS_SEARCHED])), share, delimiter != ","

    best = max(DELIMITERS, key=fit)
    return best if fit(best)[1] > 0 else "\t" if suffix == ".tsv" else ","


def from_delimited(text: str, source: str, suffix: str, wanted: Wanted) -> Table:
    if declared := re.match(r'"?sep=([^"\n])"?\n', text):
        text, delimiter = "\n" + text[declared.end() :], declared[1]
    else:
        delimiter = _delimiter(text, suffix, wanted)
    lines = _split(text, delimiter, source)
    if lines and tuple(lines[0][1]) == SCORE_COLUMNS:
        lines = [(number, list(map(unguarded, cells))) for number, cells in lines]
    top = text[:_SAMPLE_CHARACTERS].split("\n")[:ROWS_SEARCHED]
    prose = [number for number, line in enumerate(top, start=1) if f"{delimiter} " in line]
    return from_grid(source, lines, wanted, prose=prose)
