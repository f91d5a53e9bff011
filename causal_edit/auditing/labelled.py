"""A model against the truth, on the user's texts as they are: over all of them, and for each group."""

import unicodedata
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from causal_edit.auditing.cases import CaseReader
from causal_edit.auditing.doubts import doubts_about
from causal_edit.auditing.measures import Guard, Measure, Measurement
from causal_edit.auditing.probe import Observed, Probe
from causal_edit.batches import Run
from causal_edit.errors import CausalEditError
from causal_edit.estimates import Array, Estimate, Statistic, draws, estimate, proportion
from causal_edit.inputs.experiment import Experiment
from causal_edit.inputs.labels import Rate

_MOST_AUC_LOST, _MOST_ACCURACY_LOST, _MOST_RECALL_LOST, _MOST_FALSE_POSITIVES_GAINED = 0.01, 0.02, 0.05, 0.02
_MOST_GROUPS = 100


def _worse_by(limit: float, flag: str, what: str) -> Guard:
    """A negative `limit` is for a measure that should be low."""
    return Guard(flag, lambda c: (c.before - c.after) / limit > 1 and f"{what} from {c.before:.1%} to {c.after:.1%}.")


_OVERALL = {
    name: Measure(name, label, "cost", guard)
    for name, label, guard in (
        ("accuracy", "Texts that get the right label", _worse_by(_MOST_ACCURACY_LOST, "accuracy", "Right labels fell")),
        ("auc", "AUC: pairs in which the text that is {} scores higher", _worse_by(_MOST_AUC_LOST, "auc", "AUC fell")),
        (
            "recall",
            "Recall: of the texts that are {}, those called so",
            _worse_by(_MOST_RECALL_LOST, "misses", "Recall fell"),
        ),
        (
            "false_positive_rate",
            "False positives: of the texts that are not {}, those called so",
            _worse_by(-_MOST_FALSE_POSITIVES_GAINED, "false_positives", "False positives rose"),
        ),
    )
}
BY_GROUP = {
    "accuracy": "Accuracy",
    "auc": "AUC",
    "recall": "Recall",
    "false_positive_rate": "False positives",
    "selection_rate": "Selection rate",
}
_GAPS = {
    name: Measure(f"{name}_gap", f"{label}: largest gap between groups", "bias") for name, label in BY_GROUP.items()
}
MEASURES = (*_OVERALL.values(), *_GAPS.values())


def _share(rate: Rate, among: np.ndarray | bool = True) -> Estimate | None:
    """With Wilson's interval, since resampling gives none round a count of 0."""
    return proportion(rate.hits[counted]) if (counted := rate.counted & among).any() else None


def _largest_gap(measure: Measure, drawn: Array, units: int) -> Measurement | None:
    """From [1 + draws, groups]. As in groups.py, the interval comes from the largest error over all pairs."""
    drawn = drawn[:, np.isfinite(drawn[0])]
    if drawn.shape[1] < 2:
        return None
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a resample may miss a small group
        gaps, errors = (np.nanmax(each, axis=1) - np.nanmin(each, axis=1) for each in (drawn, drawn - drawn[0]))
        margin = np.nanquantile(errors, 0.95)
    return Measurement(measure, gaps, units, (max(0.0, gaps[0] - margin), min(1.0, gaps[0] + margin)))


def _spelt_alike(groups: Sequence[str]) -> list[str]:
    """Each in its commonest spelling: a stray "Women." would otherwise be a group of one, and set the largest gap."""
    keys = {group: unicodedata.normalize("NFKC", group).casefold().rstrip(".") for group in groups}
    commonest = {keys[group]: group for group, _ in reversed(Counter(groups).most_common())}
    return [commonest[keys[group]] for group in groups]


class LabelProbe(Probe):
    as_given: CaseReader

    def __init__(self, experiment: Experiment) -> None:
        rows, by = experiment.rows("test"), experiment.data.by
        self.as_given, self._outcome = CaseReader(experiment.head, experiment.as_given(rows)), experiment.outcome
        rows = self.as_given.in_its_order(rows)
        self._truth, self._units = experiment.truth(rows), [row.given.text for row in rows]
        of_row = np.array(_spelt_alike([row.given.cells.get(by or "", "") for row in rows]))
        self._groups = {str(group): of_row == group for group in sorted(set(of_row) - {""})}
        if by and not 2 <= len(self._groups) <= _MOST_GROUPS:
            count = len(self._groups)
            raise CausalEditError(f"The column {by} has {count} group(s). Give one with 2 to {_MOST_GROUPS}.")
        if self._truth is None and (self._outcome.label is None or not self._outcome.decides):
            raise CausalEditError(
                "Groups are compared by a label column, or by how often they get one label. Add that column, or name "
                "the label with --favourable or --adverse."
            )

    def _overall(self, name: str, statistic: Statistic, rates: Mapping[str, Rate]) -> Measurement:
        positive = self._truth.positive if self._truth else None
        label = _OVERALL[name].label.format("" if positive is None else self._outcome.labels[positive])
        measurement = Measurement.of(replace(_OVERALL[name], label=label), self._units, statistic)
        share = _share(rates[name]) if name in rates else None
        return replace(measurement, bounds=None if share is None else (share.low, share.high))

    def _each_group(self, statistic: Statistic) -> Array:
        masks = self._groups.values()
        return draws(lambda weights: np.stack([statistic(weights * mask) for mask in masks], axis=1), self._units)

    def observe(self, run: Run) -> Observed:
        found = self.as_given.read(run)
        scores, outcome = torch.from_numpy(found.scores[:, 0]), self._outcome
        rates = self._truth.rates(scores) if self._truth else {}
        statistics = {name: rate.statistic for name, rate in rates.items()}
        if auc := self._truth and self._truth.auc(scores):
            statistics["auc"] = auc
        measurements = [self._overall(name, statistics[name], rates) for name in _OVERALL if name in statistics]
        if outcome.label is not None and outcome.decides:
            rates["selection_rate"] = Rate(outcome.picked(scores).numpy(), np.full(len(scores), True))
            statistics["selection_rate"] = rates["selection_rate"].statistic

        by_group: dict[str, dict[str, Estimate]] = {group: {} for group in self._groups}
        for name in (name for name in BY_GROUP if name in statistics and self._groups):
            drawn = self._each_group(statistics[name])
            measurements += filter(None, [_largest_gap(_GAPS[name], drawn, len(set(self._units)))])
            for at, (group, mask) in enumerate(self._groups.items()):
                if (figure := _share(rates[name], mask) if name in rates else estimate(drawn[:, at])) is not None:
                    by_group[group][name] = figure
        decisions = outcome.given(scores).numpy() if outcome.decides else None
        doubts = doubts_about(found.scores, decisions, self._units, MEASURES, MEASURES[len(_OVERALL) :])
        return Observed(measurements, by_group=by_group, doubts=doubts, tested=len(scores))
