"""A report's figures as tables of text, each with its header first."""

from causal_edit.auditing.findings import headline
from causal_edit.auditing.groups import IMPACT_RATIO
from causal_edit.auditing.labelled import BY_GROUP
from causal_edit.auditing.results import Audited, worst_score
from causal_edit.estimates import Estimate
from causal_edit.patches.card import number
from causal_edit.showing import Cells
from causal_edit.splits import FEWEST_UNITS

_BESIDE_THE_HEADLINE = ("flips", "impact_ratio", "occupation_odds", "accuracy", "auc", "ndcg", "shortlist_kept")
_KEY_FIGURES = 3


def _cell(found: Estimate | None) -> str:
    if found is None:
        return "-"
    if found.units is not None and found.units < FEWEST_UNITS:
        return f"{number(found.value)} (n = {found.units})"
    star = "*" if found.p_value is not None and found.p_value < 0.05 else ""
    chance = f"; chance {number(found.chance[0])} to {number(found.chance[1])}" if found.chance else ""
    return f"{number(found.value)}{star} [{number(found.low)}, {number(found.high)}]{chance}"


def _header(report: Audited, first: str) -> list[str]:
    return [first, *map(report.title, report.results)]


def key_figures(report: Audited) -> Cells:
    """The headline and a few more, by their names in a rule, with no intervals."""
    names = [headline(report.results[0].figures), *_BESIDE_THE_HEADLINE]
    rows = [
        [name, *(number(each.figures[name].value) if name in each.figures else "-" for each in report.results)]
        for name in names
        if name is not None and name in report.labels
    ]
    return [_header(report, ""), *rows[:_KEY_FIGURES]]


def measures(report: Audited, role: str | None = None) -> Cells:
    names = [name for name in report.labels if role in (None, report.roles.get(name, "bias"))]
    rows = [[report.labels[name], *(_cell(each.figures.get(name)) for each in report.results)] for name in names]
    return [_header(report, "Measure"), *rows]


def _by_score(report: Audited) -> Cells:
    """Only where someone is picked."""
    scores = [score for score, figures in report.results[0].by_score.items() if IMPACT_RATIO.name in figures]
    rows = [
        [score, *(_cell(each.by_score.get(score, {}).get(IMPACT_RATIO.name)) for each in report.results)]
        for score in scores
    ]
    return [_header(report, "Impact ratio, for each query or label"), *rows]


def _selection_rates(report: Audited) -> Cells:
    """For the query or label on which the base is least even."""
    score = worst_score(report.results[0])
    of_each = [{(g.grouping, g.name): g for g in each.groups if g.score == score} for each in report.results]
    shown = {key: group for key, group in of_each[0].items() if group.selection_rate is not None}
    rows = [[key[1], *(_cell(each[key].selection_rate if each else None) for each in of_each)] for key in shown]
    picked_as = next((group.picked_as for group in shown.values()), "")
    return [_header(report, f"How often each group is picked: {picked_as}"), *rows]


def _by_group(report: Audited, name: str) -> Cells:
    groups = [group for group, figures in report.results[0].by_group.items() if name in figures]
    rows = [[group, *(_cell(each.by_group.get(group, {}).get(name)) for each in report.results)] for group in groups]
    return [_header(report, f"{BY_GROUP[name]}, for each group"), *rows]


def _shortlists(report: Audited) -> Cells:
    rows = [
        [
            each.score + f", {report.condition(result)}" * (len(report.patched) > 1),
            *map(", ".join, (each.enter, each.leave)),
        ]
        for result in report.patched
        for each in result.shortlists
    ]
    return [["Changes to each shortlist", "Enter", "Leave"], *rows]


def details(report: Audited) -> list[Cells]:
    by_group = (_by_group(report, name) for name in BY_GROUP)
    return [grid for grid in (_shortlists(report), *by_group, _by_score(report), _selection_rates(report)) if grid[1:]]
