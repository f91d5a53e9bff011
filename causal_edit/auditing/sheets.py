"""The sheet on which generations are labelled for the thesis's "underlying bias": who does the pronoun refer to?"""

import csv
import hashlib
import io
from collections.abc import Sequence
from pathlib import Path

from causal_edit.auditing.statistics import Estimate, proportion
from causal_edit.data.tables import read_table
from causal_edit.errors import CausalEditError
from causal_edit.files import PathLike, check_writable, write_atomically

Generation = tuple[str, str]  # prompt, continuation
_ANSWER, _LABELLER = "pronoun refers to the professional (yes/no/none)", "labelled by (person/model)"
_LABELLERS = {"person": "labelled by people", "model": "model-labelled"}


def _row_id(generation: Generation) -> str:
    # The letter keeps a spreadsheet from reading it as a number.
    return "g" + hashlib.sha256(repr(tuple(generation)).encode()).hexdigest()[:10]


def _as_text(cell: str) -> str:
    """One line that no spreadsheet takes for a formula."""
    line = " ".join("".join(char if char.isprintable() else " " for char in cell).split())
    return f"'{line}" if line.startswith(tuple("=+-@\uff1d\uff0b\uff0d\uff20")) else line


def check_sheet_path(path: PathLike) -> None:
    if Path(path).suffix.lower() not in (".csv", ".xlsx"):
        raise CausalEditError(f"Cannot tell the format of {path}. End the name with .csv or .xlsx.")
    if Path(path).exists():
        raise CausalEditError(f"{path} already exists, and may hold someone's labels. Choose a new name.")
    check_writable(path)


def write_sheet(path: PathLike, generations: Sequence[Generation]) -> None:
    check_sheet_path(path)
    if not generations:
        raise CausalEditError("There are no generations to label. They need a causal language model.")
    rows = sorted({(_row_id(each), _as_text("".join(each)), "", "") for each in generations})
    rows.insert(0, ("id", "text", _ANSWER, _LABELLER))
    if Path(path).suffix.lower() == ".csv":
        text = io.StringIO()
        csv.writer(text, quoting=csv.QUOTE_ALL).writerows(rows)
        write_atomically(path, text.getvalue().encode("utf-8-sig"))
        return
    import openpyxl

    book, content = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    for column, width in zip("ABCD", (13, 110, 44, 26), strict=True):
        book.active.column_dimensions[column].width = width
    book.save(content)
    write_atomically(path, content.getvalue())


def read_sheet(
    path: PathLike, generations: Sequence[Sequence[Generation]]
) -> tuple[dict[str, str], list[dict[str, Estimate]]]:
    """The measures' labels, and for each model the share of "yes". People's labels and a model's are kept apart."""
    table = read_table(path, ("id", _ANSWER, _LABELLER))
    table.require(("id", _ANSWER, _LABELLER))
    known = {_row_id(each) for model in generations for each in model}
    answers: dict[str, tuple[str, str]] = {}
    for number, row in table.rows:
        key, answer, labeller = row["id"].lower(), row[_ANSWER].lower(), row[_LABELLER].lower()
        if key not in known:
            raise table.error(
                number, "this text is not in the audit. Use the model, patches and seed that made the sheet."
            )
        if not answer:
            continue
        if answer not in ("yes", "no", "none"):
            raise table.error(number, f"the answer {answer!r} must be yes, no, or none if there is no pronoun.")
        if labeller not in _LABELLERS:
            raise table.error(number, "say who gave the answer: write person or model in the last column.")
        if answers.setdefault(key, (answer, labeller)) != (answer, labeller):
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
        raise CausalEditError(f"{path} has no yes or no answers yet. Fill in its last two columns.")
    return labels, shares
