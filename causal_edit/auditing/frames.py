"""A report as tidy tables."""

from typing import Any

from causal_edit.auditing import swaps
from causal_edit.auditing.results import Audited
from causal_edit.errors import CausalEditError, require_choice
from causal_edit.estimates import Estimate


def case_rows(report: Audited) -> list[tuple[Any, ...]]:
    if not report._swaps:
        raise CausalEditError("This audit is about the next word, and has no table of cases. Use .json, .md or .html.")
    return [row for result, each in zip(report.results, report._swaps, strict=True) for row in each.rows(result.name)]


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
    return [
        {"model": result.name, "grouping": group.grouping, "group": group.name, "score": group.score}
        | _columns("offset", group.offset)
        | _columns("selection_rate", group.selection_rate)
        for result in report.results
        for group in result.groups
    ]


def as_frame(report: Audited, table: str) -> Any:
    require_choice("table", table, ("figures", "groups", "cases"))
    try:
        import pandas
    except ImportError as error:
        raise CausalEditError(
            "A data frame needs pandas. Install causal-edit with its 'frames' extra, or: pip install pandas"
        ) from error
    if table == "cases":
        return pandas.DataFrame(case_rows(report), columns=swaps.COLUMNS)
    return pandas.DataFrame(_figure_rows(report) if table == "figures" else _group_rows(report))
