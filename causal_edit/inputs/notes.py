"""Telling a user which of their rows the model cannot see all of, or sees no difference in."""

import warnings
from collections.abc import Sequence, Sized
from typing import NamedTuple

from causal_edit.attributes.attribute import Case
from causal_edit.batches import Tokens
from causal_edit.errors import CausalEditError, CausalEditWarning
from causal_edit.heads.head import Head


class Note(NamedTuple):
    place: str
    cut_at: int  # or 0
    alike: bool


def are_alike(case: Case, rows: Sequence[Tokens]) -> bool:
    """Whether the model is given the same tokens for each of a case's texts, under any one query."""
    queries = len(rows) // len(case.texts)
    return any(all(row.ids == rows[query].ids for row in rows[query::queries]) for query in range(queries))


def note_on(case: Case, rows: Sequence[Tokens]) -> Note:
    return Note(case.place, max(len(row.ids) * row.cut for row in rows), are_alike(case, rows))


def require_any(encodable: Sized, head: Head) -> None:
    if not len(encodable):
        raise CausalEditError(f"The built-in texts are too long for this model's {head.limit} tokens.")


def warn_of_users_cases(notes: Sequence[Note]) -> None:
    users = sorted({note.place: note for note in notes if note.place}.values(), key=lambda n: (len(n.place), n.place))
    if cut := [note for note in users if note.cut_at]:
        message = f"{cut[0].place}: the text is past the model's length of {cut[0].cut_at} tokens, and is cut there"
        warnings.warn(f"{message}, as in serving. So are {len(cut)} of {len(users)}.", CausalEditWarning, stacklevel=2)
    if alike := [note.place for note in users if note.alike]:
        cause = f"{alike[0]}: the tokenizer reads the texts as the same, as it does in {len(alike)} of the rows."
        if len(alike) == len(users):
            raise CausalEditError(f"{cause} Use a model that knows their words, and swap them within its length.")
        warnings.warn(f"{cause} Those show no bias; delete them.", CausalEditWarning, stacklevel=2)
