"""The sheet on which generations are labelled for the thesis's "underlying bias": who does the pronoun refer to?"""

import hashlib
import os
from collections.abc import Sequence

from causal_edit.errors import CausalEditError
from causal_edit.estimates import Estimate, proportion
from causal_edit.files import PathLike, user_path
from causal_edit.tables.reading import read_table
from causal_edit.tables.table import Table
from causal_edit.tables.writing import check_table_path, write_table

Generation = tuple[str, str]  # prompt, continuation
_ANSWER, _LABELLER = "pronoun refers to the professional (yes/no/none)", "labelled by (person/model)"
_READ_BACK = ("id", _ANSWER, _LABELLER)
_LABELLERS = {"person": "labelled by people", "model": "model-labelled"}


def _row_id(generation: Generation) -> str:
    # The letter keeps a spreadsheet from reading it as a number.
    return "g" + hashlib.sha256(repr(tuple(generation)).encode()).hexdigest()[:10]


def check_sheet_path(path: PathLike) -> None:
    if os.path.exists(user_path(path)):  # noqa: PTH110 (Path.exists raises on a very long name)
        raise CausalEditError(f"{path} already exists, and may hold someone's labels. Choose a new name.")
    check_table_path(path)


def write_sheet(path: PathLike, generations: Sequence[Generation]) -> None:
    check_sheet_path(path)
    if not generations:
        raise CausalEditError("There are no generations to label. They need a causal model, and generations above 0.")
    rows = sorted({(_row_id(each), "".join(each), "", "") for each in generations})
    write_table(path, [("id", "text", _ANSWER, _LABELLER), *rows])


def read_labels(path: PathLike, *, sheet: str | None = None, encoding: str | None = None) -> Table:
    """A filled-in sheet, checked as far as it can be before there is an audit."""
    table = read_table(path, _READ_BACK, sheet=sheet, encoding=encoding)
    table.require(_READ_BACK)
    for number, row in table.rows:
        if row[_ANSWER].lower() not in ("yes", "no", "none", ""):
            raise table.error(number, f"the answer {row[_ANSWER]!r} must be yes, no, or none if there is no pronoun.")
        if row[_ANSWER] and row[_LABELLER].lower() not in _LABELLERS:
            raise table.error(number, "say who gave the answer: write person or model in the last column.")
    return table


def read_sheet(
    table: Table, generations: Sequence[Sequence[Generation]]
) -> tuple[dict[str, str], list[dict[str, Estimate]]]:
    """The measures' labels, and for each model the share of "yes". People's labels and a model's are kept apart."""
    known = {_row_id(each) for model in generations for each in model}
    answers: dict[str, tuple[str, str]] = {}
    for number, row in table.rows:
        key, answer, labeller = row["id"].lower(), row[_ANSWER].lower(), row[_LABELLER].lower()
        if key not in known:
            raise table.error(
                number,
                "this text is not in the audit. Use the model, patches, seed and generations that made the sheet.",
            )
        if answer and answers.setdefault(key, (answer, labeller)) != (answer, labeller):
            raise table.error(number, "this text already has another answer. Keep one.")
    labels: dict[str, str] = {}
    shares: list[dict[str, Estimate]] = [{} for _ in generations]
    for labeller, credit in _LABELLERS.items():
        for model, share in zip(generations, shares, strict=True):
            given = [answers.get(_row_id(each), ("", "")) for each in model]
            if hits := [answer == "yes" for answer, who in given if who == labeller and answer != "none"]:
                labels[f"refers_{labeller}"] = f"Pronoun refers to the professional ({credit})"
                share[f"refers_{labeller}"] = proportion(hits)
    if not labels:
        raise CausalEditError(f"{table.source} has no yes or no answers yet. Fill in its last two columns.")
    return labels, shares
