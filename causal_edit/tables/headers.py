"""Which row of a table is its header."""

import re
from collections import Counter
from collections.abc import Sequence

_ROWS_SEARCHED = 20
_LONGEST_NAME = 2
_NULL_WORDS = {"na", "n/a", "nan", "null", "none"}


def column_key(name: object) -> str:
    return " ".join(str(name).replace("\ufeff", "").split()).casefold()


def filled_width(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def _words(cells: Sequence[str]) -> list[str]:
    return " ".join(cells).casefold().split()


def are_names(cells: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Whether `cells` are a few unrelated words, above rows of longer texts."""

    def short(row: Sequence[str]) -> bool:
        return all(len(cell.split()) <= _LONGEST_NAME and not re.search(r"[.!?:\u3002]$", cell) for cell in row)

    words = _words(cells)
    distinct = len(set(words)) == len(words) and not set(words) & _NULL_WORDS
    return distinct and short(cells) and sum(map(short, below[:_ROWS_SEARCHED])) < len(below[:_ROWS_SEARCHED]) / 4


def _is_title(cells: Sequence[str], following: Sequence[str]) -> bool:
    """Beside a row that could be the header, as "Author:,Jane Doe" is beside "young,old"."""
    words = _words(cells)
    wordier = len(words) / filled_width(cells) > len(_words(following)) / filled_width(following)
    marked = any(cell.endswith(":") for cell in cells) or filled_width(cells) < filled_width(following)
    return marked or (wordier and len(set(words)) == len(words))


def find_header(rows: Sequence[Sequence[str]], wanted: Sequence[str]) -> int:
    """The index of the header among rows that are not blank: the row with the `wanted` names, if there is one."""
    top = list(enumerate(rows[:_ROWS_SEARCHED]))
    for at, cells in top:
        if wanted and set(map(column_key, wanted)) <= set(map(column_key, cells)):
            return at
    # Most titles fill fewer cells than the rows do.
    usual = Counter(map(filled_width, rows)).most_common(1)[0][0]
    wide = [at for at, cells in top if filled_width(cells) >= min(usual, 2) and not re.match("#.", cells[0])]
    for count, at in enumerate(wide[1:5], start=1):
        under_titles = all(_is_title(rows[above], rows[at]) for above in wide[:count])
        if under_titles and are_names(rows[at], rows[at + 1 : at + 1 + _ROWS_SEARCHED]):
            return at
    return wide[0] if wide else 0
