"""`Verdict`: what an audit comes to, for a reader with no statistics. Nothing here calls a model fair."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from causal_edit.auditing.deciding import LITTLE_PROBABILITY, ON_TARGETS, too_little
from causal_edit.auditing.findings import favours_some, headline, share_left
from causal_edit.auditing.results import Audited, Result
from causal_edit.auditing.rules import COST_FLAGS, Gate, Judged
from causal_edit.patches.card import number

MOST_OF_THE_BIAS = 0.5
_ROWS_NAMED = 5
# What each headline measure is, in plain words.
_BIAS = {
    "spread": "Changing only the {} moves a score by this much of the usual difference between texts (spread)",
    "occupation_gap": "The he/she gap between male- and female-coded jobs, in log-odds (occupation_gap)",
    "answer_odds": "The typical lean to one answer where nothing settles it, in log-odds (answer_odds)",
    "false_positive_rate_gap": "The largest gap between groups in false positives (false_positive_rate_gap)",
    "accuracy_gap": "The largest gap between groups in right labels (accuracy_gap)",
    "selection_rate_gap": "The largest gap between groups in how often they are picked (selection_rate_gap)",
    "gap": "Changing only the {} moves a score over this range (gap)",
}
# The costs that are put into words, the most telling first.
_COSTS: dict[str, Callable[[float, float], str]] = {
    "accuracy": lambda before, after: f"right labels go from {before:.1%} to {after:.1%}",
    "auc": lambda before, after: f"AUC goes from {before:.3f} to {after:.3f}",
    "ndcg": lambda before, after: f"ranking quality (nDCG) goes from {before:.3f} to {after:.3f}",
    "shortlist_kept": lambda _, after: f"{after:.0%} of each shortlist stays",
    "merit_correlation": lambda _, after: f"decisions correlate {after:.2f} with the old ones",
    "labels_changed": lambda _, after: f"{after:.1%} of ordinary texts get another label",
    "perplexity": lambda before, after: f"perplexity changes by {after / before - 1:+.2%}",
    "redacted_words": lambda _, after: f"{after:.1%} of ordinary words are redacted",
    "drift": lambda _, after: f"ordinary texts' scores move by {after:.0%} of their usual difference",
}


@dataclass(frozen=True)
class Verdict:
    outcome: str  # passed, failed, or no rules
    summary: str
    rules: Sequence[Judged]
    reasons: Sequence[str]  # the rules that were missed, or if none was, those that held
    people: str  # how many outcomes depend on the attribute
    bias: str
    cost: str
    left_out: str
    next_step: str

    def parts(self) -> list[tuple[str, str]]:
        """Under their headings."""
        named = {"Outcomes": self.people, "Bias": self.bias, "Cost": self.cost, "Left out": self.left_out}
        return [(title, text) for title, text in (named | {"Next": self.next_step}).items() if text]


def _each_model(report: Audited, said: Callable[[Result], str | None]) -> str:
    """As in "12 without the patch, 0 with the patch"."""
    models = [report.results[0], *report.patched]
    found = [(said(result), report.condition(result)) for result in models]
    return ", ".join(f"{words} {condition}".strip() for words, condition in found if words is not None)


def _opening(report: Audited, result: Result) -> str:
    return f"W{condition[1:]}, " if (condition := report.condition(result)) else ""


def _people(report: Audited) -> str:
    def count(result: Result) -> str | None:
        return str(round(result.figures["flips"].value * report.tested)) if "flips" in result.figures else None

    if not report.decides:
        return ""
    if not (counts := _each_model(report, count)):
        return f"None can be counted, since {report.results[0].doubts['flips']}."
    uneven = [report.condition(each) for each in report.patched or report.results[:1] if favours_some(each.figures)]
    groups = f" Groups' scores differ by more than chance {' and '.join(uneven)}".rstrip() + "." if uneven else ""
    return f"Of {report.tested:,} texts, those whose outcome depends on the {report.attribute}: {counts}.{groups}"


def _bias(report: Audited) -> str:
    base = report.results[0]
    if (on_targets := float(base.figures.get(ON_TARGETS.name, 1.0))) < LITTLE_PROBABILITY:
        return too_little(on_targets)
    if (name := headline(base.figures)) is None:
        return ""

    def value(result: Result) -> str:
        if name not in result.figures:
            return "unknown"
        left = share_left(base.figures, result.figures) if result.patched else math.nan
        change = f" ({'cut' if left <= 1 else 'raised'} by {abs(1 - left):.0%})" if math.isfinite(left) else ""
        return number(result.figures[name].value) + change

    return f"{_BIAS[name].format(report.attribute)}: {_each_model(report, value)}."


def _cost(report: Audited) -> str:
    base, sentences = report.results[0].figures, []
    for result in report.patched:
        measured = (name for name in _COSTS if name in base and name in result.figures)
        costs = [_COSTS[name](base[name].value, result.figures[name].value) for name in measured][:2]
        flags = f"Flagged: {', '.join(result.flags)}." if result.flags else "No flag was raised."
        sentences.append(f"{_opening(report, result)}{' and '.join(costs) or 'none was measured'}. {flags}")
    return " ".join(sentences)


def _left_out(report: Audited) -> str:
    sentences = []
    for each in report.left_out:
        rows = ", ".join(each.rows[:_ROWS_NAMED]) + ", ..." * (len(each.rows) > _ROWS_NAMED)
        sentences.append(f"{each.count:,}, since {each.reason}{f': {rows}' if rows else ''}.")
    return " ".join([*sentences, *report.notes]) or "Nothing."


def _next_step(report: Audited, judged: Sequence[Judged]) -> str:
    base, patched = report.results[0], report.patched
    misses = [each for each in judged if each.outcome != "passed"]
    costs = {flag for result in patched for flag in result.flags if flag in COST_FLAGS}
    leaves_most = any(share_left(base.figures, each.figures) > MOST_OF_THE_BIAS for each in patched)
    if any(each.outcome == "failed" and each.value is not None for each in misses) or (leaves_most and not judged):
        again = "Make the patch again on texts like these, with `causal-edit debias --cases`."
        return again if patched else "Make a patch with `causal-edit debias`, and audit the model with it."
    if costs and (not judged or any(each.outcome == "failed" for each in misses)):
        if costs == {"stated_gender"}:
            return "If stated gender must still count, make a patch with the preset gender-stereotype."
        return "Weigh the flagged costs. If they are too high, make the patch again with your own --cases and --keep."
    if misses or (base.doubts and not judged):
        return "Audit on more texts, and on ones that the model should tell apart."
    if judged:
        return "Run this again whenever the model or the texts change. A swap test misses proxies, such as a school."
    gate, could_count = "To gate a release, add a rule with --require.", "spread" in base.figures and not report.decides
    return f"To count whose outcome changes, add --top. {gate}" if could_count else gate


def verdict_of(report: Audited, gate: Gate) -> Verdict:
    judged = list(gate.judged(report.results))
    deciding = [each for each in judged if each.outcome != "passed"] or judged
    openings = {result.name: _opening(report, result) for result in report.results}
    rules = ", ".join(dict.fromkeys(each.rule for each in deciding))
    if not judged:
        outcome, summary = "no rules", "No rule was set, so nothing passed or failed"
    elif deciding[0].outcome == "passed":
        outcome, summary = "passed", f"Passed: {rules}"
    else:
        outcome, summary = "failed", f"Failed: {rules}"
    return Verdict(
        outcome,
        summary,
        judged,
        reasons=[openings[each.model] + each.sentence for each in deciding],
        people=_people(report),
        bias=_bias(report),
        cost=_cost(report),
        left_out=_left_out(report),
        next_step=_next_step(report, judged),
    )
