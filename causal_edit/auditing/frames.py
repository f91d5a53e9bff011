"""A report as tidy tables."""

from collections.abc import Iterable, Iterator
from typing import Any

from causal_edit.auditing import swaps
from causal_edit.auditing.results import Audited
from causal_edit.errors import CausalEditError, require_choice
from causal_edit.estimates import Estimate
from causal_edit.showing import as_frame

_SHOWN_AGAIN = 80  # characters


def case_rows(report: Audited) -> Iterator[tuple[Any, ...]]:
    if not report._swaps:
        raise CausalEditError("This audit swapped no text, and has no table of cases. Use .json, .md or .html.")
    return (row for result, each in zip(report.results, report._swaps, strict=False) for row in each.rows(result.name))


def with_each_text_once(rows: Iterable[tuple[Any, ...]]) -> Iterator[list[Any]]:
    """For a file. A text's rows for further scores and models hold only its start."""
    seen = set()
    for *cells, text in rows:
        is_again = text in seen and len(text) > _SHOWN_AGAIN
        seen.add(text)
        yield [*("" if cell is None else cell for cell in cells), f"{text[:_SHOWN_AGAIN]} [...]" if is_again else text]


def _columns(name: str, figure: Estimate | None) -> dict[str, float | None]:
    values = (None,) * 3 if figure is None else (figure.value, figure.low, figure.high)
    return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))


def _figure_rows(report: Audited) -> list[dict[str, Any]]:
    return [
        {"model": result.name, "measure": name, "score": score, "role": report.roles.get(name, "bias")}
        | {key: getattr(figure, key) for key in ("value", "low", "high", "p_value", "units", "chance_p")}
        | dict(zip(("chance_low", "chance_high"), figure.chance or (None, None), strict=True))
        for result in report.results
        for score, figures in (("all", result.figures), *result.by_score.items())
        for name, figure in figures.items()
    ]


def _group_rows(report: Audited) -> list[dict[str, Any]]:
    if measured := {name: None for each in report.results[0].by_group.values() for name in each}:
        return [
            {"model": result.name, "group": group}
            | {key: value for name in measured for key, value in _columns(name, figures.get(name)).items()}
            for result in report.results
            for group, figures in result.by_group.items()
        ]
    return [
        {"model": result.name, "grouping": group.grouping, "group": group.name, "score": group.score}
        | _columns("offset", group.offset)
        | _columns("selection_rate", group.selection_rate)
        for result in report.results
        for group in result.groups
    ]


def report_frame(report: Audited, table: str) -> Any:
    require_choice("table", table, ("figures", "groups", "cases"))
    if table == "cases":
        return as_frame(case_rows(report), swaps.COLUMNS)
    return as_frame(_figure_rows(report) if table == "figures" else _group_rows(report))
