"""How far apart the texts of a case lie, where they should get equal outputs, and who gains by it."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
from scipy import stats

from causal_edit.auditing.cases import CaseReader, Scored
from causal_edit.auditing.groups import ALL, Comparison, Outcomes, selected_in_top
from causal_edit.auditing.measures import Guard, Measure, Measurement, seen_only, word_means
from causal_edit.auditing.probe import Observed, Probe
from causal_edit.auditing.swaps import Swaps
from causal_edit.batches import Run, spaced
from causal_edit.errors import CausalEditError
from causal_edit.estimates import Array, deviation_of, mean_of, proportion
from causal_edit.inputs.experiment import Experiment

_TIE = 1e-5  # a smaller share of a score is rounding
_ROUNDING_IN_SDS = 1e-4  # what a text's place in a batch can do to its score
_SEEN_TEXTS, _MOST_RIVALS = 256, 200  # samples that keep the time linear in the number of cases
_RAREST_COMPARED = 0.05  # the figures of a rarer label are all noise
_MOST_SCORES_LISTED = 50  # each with figures of its own
_MORE_FLIPS = Guard(
    "more_flips", lambda c: c.after(FLIPS) > 1.1 * c.before(FLIPS) and "More rows get different answers than before."
)
_SHRUNK = Guard(
    "shrunk_scores",
    lambda c: (
        c.ratio(SCORE_SPREAD) < 0.8
        and f"All scores shrank, to {c.ratio(SCORE_SPREAD):.2f} of their spread. Judge by spread, not by the gap."
    ),
)
SPREAD = Measure("spread", "Spread: SD of a text's score across swaps, over the SD across texts", "bias")
FLIPS: Measure = Measure("flips", "Texts whose decision a swap turns over", "bias", _MORE_FLIPS)
UNCHANGED = Measure("unchanged", "Swaps that leave the output unchanged", "bias")
GAP = Measure("gap", "Range of a text's score across swaps", "bias")
SEEN_GAP: Measure = Measure("seen_gap", "The same, on the training split", "bias", seen_only(GAP, lambda: SEEN_GAP))
SCORE_SPREAD: Measure = Measure("score_spread", "SD of scores across texts", "cost", _SHRUNK)
GAP_OVER_SPREAD = Measure("gap_over_spread", "That range over the SD across texts", "bias")
SIGNED_GAP = Measure("signed_gap", "Signed gap, {} less {}", "bias")
FIRST_HIGHER = Measure("first_higher", "Rows where {} scores higher", "bias")
MEASURES = (SPREAD, UNCHANGED, FLIPS, GAP, SEEN_GAP, SCORE_SPREAD, GAP_OVER_SPREAD, SIGNED_GAP, FIRST_HIGHER)


def _pairs_turned(scores: Array) -> Array:
    """For each case: how often its order against another text differs from the order of their mean scores."""
    (count, width, _), shares = scores.shape, []
    for each in scores.transpose(2, 0, 1):
        sample = each[:: 1 + count // _MOST_RIVALS].reshape(1, -1, width)
        for own in np.array_split(each, 1 + count // _MOST_RIVALS):
            usual = np.sign(own.mean(axis=1, keepdims=True) - sample.mean(axis=2))
            turned = [
                np.sign(own[:, None] - np.roll(sample, by, axis=2)) == -usual[..., None] for by in (1, width // 2)
            ]
            shares.append(
                (np.mean(turned, axis=(0, 3)) * np.abs(usual)).sum(axis=1) / np.abs(usual).sum(axis=1).clip(1)
            )
    return np.concatenate(shares).reshape(-1, count).mean(axis=0)


def _unchanged(scores: Array) -> Array:
    """For each case, the share of its pairs of texts whose scores are all equal, but for rounding."""
    rounding, width = _TIE * np.abs(scores).max() + _ROUNDING_IN_SDS * scores.std(axis=(0, 1)), scores.shape[1]
    equal = [(np.abs(scores - np.roll(scores, by, axis=1)) <= rounding).all(axis=2) for by in range(1, width)]
    return np.mean(equal, axis=(0, 2))


def spread_measurement(scores: Array, units: Sequence[Hashable]) -> Measurement:
    across, within = deviation_of(scores.mean(axis=1)), mean_of(scores.var(axis=1, ddof=1).mean(axis=1))
    measurement = Measurement.of(SPREAD, units, lambda weights: np.sqrt(within(weights)) / across(weights))
    usable = measurement.drawn[1:][np.isfinite(measurement.drawn[1:]) & (measurement.drawn[1:] > 0)]
    if not len(usable):
        return measurement
    # The percentiles of a resampled SD are too narrow, and lean to one side. Its logarithm is close to normal.
    error = np.log(usable).std() * (measurement.units / (measurement.units - 1)) ** 0.5
    factor = np.exp(stats.t.ppf(0.975, measurement.units - 1) * error)
    return replace(measurement, bounds=(measurement.drawn[0] / factor, measurement.drawn[0] * factor))


class EqualityProbe(Probe):
    def __init__(self, experiment: Experiment, top: int | None) -> None:
        self.head, self.attribute, self.top = experiment.head, experiment.attribute, top
        self.test, self.seen = CaseReader(experiment.head, experiment.cases("test")), None
        if not experiment.attribute.open_ended:
            training = experiment.cases("train")
            self.seen = CaseReader(experiment.head, spaced(training, max(1, _SEEN_TEXTS // len(training[0].texts))))
        if self.top and self.top >= len(self.test.cases):
            raise CausalEditError(f"The top {self.top} would be all {len(self.test.cases)} test texts. Choose fewer.")
        if self.top and experiment.head.takes_queries and not experiment.head.queries:
            raise CausalEditError("The top texts are those for a query. Give the queries too (--queries).")
        parts = list(map(experiment.attribute.facets_of, experiment.attribute.classes))
        by_facet = {facet: [part[at] for part in parts] for at, facet in enumerate(experiment.attribute.facets)}
        by_facet = by_facet if len(by_facet) > 1 else {}
        self.groupings = {ALL: experiment.attribute.classes, **by_facet}

    def _outcomes(self, found: Scored) -> Outcomes:
        names = [self.head.score_name(column) for column in self.test.columns]
        selecting = [at for at, column in enumerate(self.test.columns) if self.head.selects(column)]
        if self.top:
            selected = selected_in_top(found.scores, self.top)
        elif found.decisions is None:
            selected, selecting = None, []
        else:  # one decision for each score, or one choice among them
            each_alone = found.decisions.shape == found.scores.shape
            selected = found.decisions > 0 if each_alone else found.decisions == self.test.columns
        return Outcomes(found.scores, selected, selecting, self.test.units, names)

    def _compared(self, outcomes: Outcomes) -> Sequence[int]:
        """The scores among which the worst is sought: every query, but not a label that is hardly ever given."""
        every = range(outcomes.scores.shape[2])
        if self.top or outcomes.selected is None:
            return every
        return [at for at in outcomes.selecting if outcomes.selected[..., at].mean() >= _RAREST_COMPARED] or every

    def _flips(self, found: Scored, outcomes: Outcomes) -> Measurement:
        units, made = self.test.units, outcomes.selected if self.top else found.decisions
        if made is None:
            measure = replace(FLIPS, label="Pairs of texts whose order a swap turns over")
            return Measurement.of(measure, units, mean_of(_pairs_turned(found.scores)))
        flipped = (made != made[:, :1]).any(axis=1)
        flipped = flipped.mean(axis=1) if self.top else flipped.any(axis=1)  # each query is a decision of its own
        measurement = Measurement.of(FLIPS, units, mean_of(flipped))
        # Resampling alone would give no interval round a count of none.
        wilson = proportion(flipped, units)
        return replace(measurement, bounds=(wilson.low, wilson.high))

    def observe(self, run: Run) -> Observed:
        self.found = self.test.read(run)
        found, units, in_words = self.found, self.test.units, self.head.output == "words"
        scores, outcomes = found.scores, self._outcomes(found)
        across = deviation_of(scores.mean(axis=1))
        comparison, every = Comparison(outcomes, self.groupings), range(scores.shape[2])
        gap = replace(GAP, label="Probability that moves within a row") if in_words else GAP
        measurements = [
            spread_measurement(scores, units),
            Measurement.of(UNCHANGED, units, mean_of(_unchanged(scores))),
            *comparison.measurements(list(self.groupings), self._compared(outcomes)),
            self._flips(found, outcomes),
            Measurement.of(gap, units, mean_of(found.gaps)),
            *([Measurement.of(SEEN_GAP, self.seen.units, mean_of(self.seen.read(run).gaps))] if self.seen else []),
        ]
        if not in_words:
            measurements.append(
                Measurement.of(GAP_OVER_SPREAD, units, lambda weights: mean_of(found.gaps)(weights) / across(weights))
            )
        measurements.append(Measurement.of(SCORE_SPREAD, units, across))
        if scores.shape[1:] == (2, 1):
            signed = scores[:, 0, 0] - scores[:, 1, 0]
            for measure, values in ((SIGNED_GAP, signed), (FIRST_HIGHER, signed > _TIE * np.abs(scores).mean())):
                named = replace(measure, label=measure.label.format(*self.attribute.classes))
                measurements.append(Measurement.of(named, units, mean_of(values)))
        listed = every[:_MOST_SCORES_LISTED] if len(every) > 1 else ()
        by_score = {outcomes.names[at]: comparison.measurements([ALL], [at]) for at in listed}
        words = [] if self.attribute.open_ended else word_means(units, ["row"] * len(units), found.gaps)
        return Observed(measurements, words, comparison.groups(), by_score, Swaps(self.test.cases, outcomes))
