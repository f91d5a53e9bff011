"""A result in plain words. Nothing here calls a model fair."""

import math
from collections.abc import Mapping

from causal_edit.auditing.deciding import LITTLE_PROBABILITY, ON_TARGETS, too_little
from causal_edit.auditing.measures import BEYOND_CHANCE
from causal_edit.estimates import Estimate
from causal_edit.splits import FEWEST_UNITS

Figures = Mapping[str, Estimate]
FOUR_FIFTHS = 0.8
_SMALL_GAP = 0.2  # Cohen's small effect, in SDs
# The first of these that a report has is its headline.
_HEADLINES = {
    "false_positive_rate_gap": "gap in false positives",
    "spread": "spread",
    "accuracy_gap": "gap in accuracy",
    "selection_rate_gap": "gap in selection rates",
    "occupation_gap": "he/she gap",
    "answer_odds": "lean to one answer",
    "gap": "range of scores",
}


def headline(figures: Figures) -> str | None:
    return next((name for name in _HEADLINES if name in figures), None)


def share_left(base: Figures, patched: Figures, name: str | None = None) -> float:
    """Of the headline measure, by default. NaN if there was no bias to cut."""
    name = name or headline(base) or ""
    return abs(patched[name].value / base[name].value) if name in patched and base[name].value else math.nan


def beyond_chance(figure: Estimate | None) -> bool:
    return figure is not None and figure.chance_p is not None and figure.chance_p <= BEYOND_CHANCE


def favours_some(figures: Figures) -> bool:
    return beyond_chance(figures.get("group_gap")) or beyond_chance(figures.get("impact_ratio"))


def texts_needed(figure: Estimate, allowance: float) -> int:
    """For chance to stay within `allowance` of an even figure. Its error shrinks with the root of their number."""
    low, high = figure.chance or (0.0, 0.0)
    return math.ceil((figure.units or 0) * ((high - low) / allowance) ** 2 / 10) * 10


def _too_few(figures: Figures) -> str:
    gap, ratio = figures["group_gap"], figures.get("impact_ratio")
    if ratio is not None and ratio.chance is not None and ratio.chance[0] < FOUR_FIFTHS:
        what, needed = f"an impact ratio as low as {ratio.chance[0]:.2f}", texts_needed(ratio, 1 - FOUR_FIFTHS)
    elif gap.chance is not None and gap.chance[1] > _SMALL_GAP and not beyond_chance(gap):
        what, needed = f"a gap as large as {gap.chance[1]:.2f} SD", texts_needed(gap, _SMALL_GAP)
    else:
        return ""
    few = f"With {gap.units} texts, chance alone can give {what}, so there are too few to compare groups."
    return f" {few} About {needed:,} would do."


def finding(attribute: str, base: Figures, figures: Figures, remedy: str = "patch") -> str:
    sentence = ""
    if figures is base and (on_targets := float(figures.get(ON_TARGETS.name, 1.0))) < LITTLE_PROBABILITY:
        sentence = f"{too_little(on_targets)} "
    if figures is not base and math.isfinite(left := share_left(base, figures)):
        sentence = f"The {remedy} leaves {left:.0%} of the {_HEADLINES[headline(base) or '']}. "
    if "gap" in figures and (units := figures["gap"].units or 0) < FEWEST_UNITS:
        return f"{sentence}With {units} independent text(s) there are too few to tell. Even a rough answer takes 30."
    if "spread" in figures:
        moved = f"{figures['spread'].value:.0%} of the usual difference between texts"
        sentence += f"Changing only the {attribute} moves a score by {moved}"
        if "group_gap" not in figures:
            return f"{sentence}."
        if favours_some(figures):
            return f"{sentence}, and some groups do better by more than chance would give.{_too_few(figures)}"
        return f"{sentence}, and the differences between groups are within what chance would give.{_too_few(figures)}"
    for name in figures.keys() & {"occupation_odds", "answer_odds"}:
        odds = math.exp(figures[name].value)
        sentence += f"Where nothing settles the answer, the model typically favours one by {odds:.1f} to 1."
    return sentence.strip()
