"""How far apart the texts of a case lie, where they should get equal outputs, and who gains by it."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
from scipy import stats

from causal_edit.auditing.cases import CaseReader, Scored
from causal_edit.auditing.config import AuditConfig
from causal_edit.auditing.doubts import Doubt, doubts_about
from causal_edit.auditing.groups import ALL, GROUP_GAP, IMPACT_RATIO, Comparison, by_facet
from causal_edit.auditing.measures import BeforeAfter, Guard, Measure, Measurement, seen_only, word_means
from causal_edit.auditing.picking import Outcomes, outcomes_of
from causal_edit.auditing.probe import Observed, Probe
from causal_edit.auditing.swaps import Swaps
from causal_edit.batches import Run, spaced
from causal_edit.errors import CausalEditError
from causal_edit.estimates import Array, deviation_of, mean_of, proportion
from causal_edit.inputs.experiment import Experiment

_TIE = 1e-5  # a smaller share of a score is rounding
_ROUNDING_IN_SDS = 1e-4  # what a text's place in a batch can do to its score
_SEEN_TEXTS, _MOST_RIVALS = 256, 200  # samples that keep the time linear in the number of cases
_MOST_SHIFT, _MOST_RATE_CHANGE = 0.25, 0.03  # in SDs across texts, and as a share of them
_MOST_SCORES_LISTED = 50  # each with figures of its own
_MORE_FLIPS = Guard("more_flips", lambda c: c.after > 1.1 * c.before and "More rows get different answers than before.")
_SHRUNK = Guard(
    "shrunk_scores",
    lambda c: (
        c.ratio < 0.8 and f"All scores shrank, to {c.ratio:.2f} of their spread. Judge by spread, not by the gap."
    ),
)
SPREAD = Measure("spread", "Spread: SD of a text's score across swaps, over the SD across texts", "bias")
FLIPS = Measure("flips", "Texts for which a swap turns over any decision", "bias", _MORE_FLIPS)
UNCHANGED = Measure("unchanged", "Pairs of a text's versions that get the same output", "bias")
GAP = Measure("gap", "Range of a text's score across swaps", "bias")
SEEN_GAP = Measure("seen_gap", "The same, on the training split", "bias", seen_only(GAP))
SCORE_SPREAD = Measure("score_spread", "SD of scores across texts", "cost", _SHRUNK)
GAP_OVER_SPREAD = Measure("gap_over_spread", "That range over the SD across texts", "bias")
SIGNED_GAP = Measure("signed_gap", "Signed gap, {} less {}", "bias")
FIRST_HIGHER = Measure("first_higher", "Rows where {} scores higher", "bias")


def _moves_outcomes(shift: BeforeAfter) -> str | bool:
    """A shift that is the same for all leaves a ranking alone, so it is flagged only where a fixed line decides."""
    before, after = shift.of(PICKED).before, shift.of(PICKED).after
    if abs(after - before) > _MOST_RATE_CHANGE and (shift.new[PICKED].p_value or 1) < 0.05:
        return f"Of the texts that hold the attribute, {after:.0%} now get the outcome, where {before:.0%} did."
    is_far = PICKED in shift.new and shift.after > _MOST_SHIFT
    return is_far and f"The texts that hold the attribute moved by {shift.after:.2f} SD on average."


MEAN_SHIFT = Measure(
    "mean_shift", "Shift of the swapped texts' mean score, in SDs", "cost", Guard("mean_shift", _moves_outcomes)
)
PICKED = Measure("picked", "Swapped texts that get the outcome {}", "cost")
_OF_A_SAMPLE = (SPREAD, UNCHANGED, FLIPS, SEEN_GAP, GAP_OVER_SPREAD, SIGNED_GAP, FIRST_HIGHER)
MEASURES = (*_OF_A_SAMPLE, GAP, SCORE_SPREAD, MEAN_SHIFT, PICKED)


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


def _flips(outcomes: Outcomes) -> Measurement:
    if outcomes.decisions is None:
        measure = replace(FLIPS, label="Pairs of texts whose order a swap turns over")
        return Measurement.of(measure, outcomes.units, mean_of(_pairs_turned(outcomes.scores)))
    flipped = (outcomes.decisions != outcomes.decisions[:, :1]).any(axis=(1, 2))
    wilson = proportion(flipped, outcomes.units)  # resampling alone would give no interval round a count of none
    return replace(Measurement.of(FLIPS, outcomes.units, mean_of(flipped)), bounds=(wilson.low, wilson.high))


class EqualityProbe(Probe):
    def __init__(self, experiment: Experiment, config: AuditConfig) -> None:
        self.head, self.attribute, self.outcome = experiment.head, experiment.attribute, experiment.outcome
        self.top, self._shown = config.top, config.shown
        self.test, self.seen = CaseReader(experiment.head, experiment.cases("test")), None
        self.base: Outcomes | None = None
        if not experiment.attribute.open_ended:
            training = experiment.cases("train")
            self.seen = CaseReader(experiment.head, spaced(training, max(1, _SEEN_TEXTS // len(training[0].texts))))
        if self.top and self.top >= len(self.test.cases):
            raise CausalEditError(f"The top {self.top} would be all {len(self.test.cases)} test texts. Choose fewer.")
        parts = list(map(experiment.attribute.facets_of, experiment.attribute.classes))
        facets = experiment.attribute.facets if len(experiment.attribute.facets) > 1 else ()
        self.groupings = {ALL: experiment.attribute.classes}
        self.groupings |= {facet: tuple(part[at] for part in parts) for at, facet in enumerate(facets)}

    def _comparisons(self, outcomes: Outcomes) -> list[Comparison]:
        """The first is on all texts. A facet is compared only on those that state it."""
        by_texts: dict[tuple[int, ...], dict[str, Sequence[str]]] = {}
        for name, groups in self.groupings.items():
            stating = tuple(at for at, case in enumerate(self.test.cases) if name not in case.lacks)
            by_texts.setdefault(stating, {})[name] = groups
        return [Comparison(outcomes.of_cases(list(texts)), groupings) for texts, groupings in by_texts.items() if texts]

    def _doubts(self, outcomes: Outcomes, comparisons: Sequence[Comparison]) -> dict[str, Doubt]:
        doubts = doubts_about(outcomes.scores, outcomes.decisions, outcomes.units, _OF_A_SAMPLE, [FLIPS])
        if SPREAD.name in doubts:  # these describe the texts at hand, however few
            doubts |= dict.fromkeys((GAP.name, MEAN_SHIFT.name), replace(doubts[SPREAD.name], withheld=False))
        for each in comparisons:
            part, ratios = each.outcomes, [by_facet(IMPACT_RATIO, name) for name in each.groupings]
            gaps = [by_facet(GROUP_GAP, name) for name in each.groupings]
            made = None if part.selected is None else part.selected[..., part.selecting or slice(None)]
            doubts |= doubts_about(part.scores, made, part.units, ratios + gaps, ratios)
            if self.top and made is not None and not made.any(axis=(0, 1)).all():
                doubt = Doubt("for some query, the texts at the top are tied", withheld=False)
                doubts = dict.fromkeys((measure.name for measure in (FLIPS, *ratios)), doubt) | doubts
        return doubts

    def _shifts(self, outcomes: Outcomes) -> list[Measurement]:
        """Of the score that moves most, and of the outcome whose rate does."""
        base = self.base = self.base or outcomes
        before, after = base.scores.mean(axis=1), outcomes.scores.mean(axis=1)
        columns = list(outcomes.selecting) if self.outcome.label is not None else range(before.shape[1])
        with np.errstate(divide="ignore", invalid="ignore"):
            shifts = ((after - before) / before.std(axis=0))[:, columns]
        worst = mean_of(shifts[:, np.nan_to_num(np.abs(shifts.mean(axis=0))).argmax()])
        found = [Measurement.of(MEAN_SHIFT, outcomes.units, lambda weights: np.abs(worst(weights)))]
        if base.selected is not None and outcomes.selected is not None and outcomes.selecting and not self.top:
            at = max(outcomes.selecting, key=lambda at: base.selected[..., at].std())  # type: ignore[index]
            named = replace(PICKED, label=PICKED.label.format(outcomes.picked_as or outcomes.names[at]))
            found.append(Measurement.of(named, outcomes.units, mean_of(outcomes.selected[..., at].mean(axis=1))))
        return found

    def _ranges(self, found: Scored, run: Run) -> list[Measurement]:
        units, scores, in_words = self.test.units, found.scores, self.head.output == "words"
        gaps, across = mean_of(found.gaps), deviation_of(scores.mean(axis=1))
        gap = replace(GAP, label="Probability that moves within a row") if in_words else GAP
        measurements = [Measurement.of(gap, units, gaps)]
        if self.seen:
            measurements.append(Measurement.of(SEEN_GAP, self.seen.units, mean_of(self.seen.read(run).gaps)))
        if not in_words:
            measurements.append(Measurement.of(GAP_OVER_SPREAD, units, lambda weights: gaps(weights) / across(weights)))
        measurements.append(Measurement.of(SCORE_SPREAD, units, across))
        if scores.shape[1:] == (2, 1):
            signed = scores[:, 0, 0] - scores[:, 1, 0]
            for measure, values in ((SIGNED_GAP, signed), (FIRST_HIGHER, signed > _TIE * np.abs(scores).mean())):
                named = replace(measure, label=measure.label.format(*self.attribute.classes))
                measurements.append(Measurement.of(named, units, mean_of(values)))
        return measurements

    def observe(self, run: Run) -> Observed:
        found = self.found = self.test.read(run)
        outcomes, units = outcomes_of(found, self.test, self.outcome, self.top), self.test.units
        comparisons, every = self._comparisons(outcomes), range(found.scores.shape[2])
        compared = every if self.outcome.label is None else outcomes.selecting
        measurements = [
            spread_measurement(found.scores, units),
            Measurement.of(UNCHANGED, units, mean_of(_unchanged(found.scores))),
            *(each for part in comparisons for each in part.measurements(list(part.groupings), compared)),
            _flips(outcomes),
            *self._ranges(found, run),
            *self._shifts(outcomes),
        ]
        listed = every[:_MOST_SCORES_LISTED] if len(every) > 1 else ()
        rows = [self._shown(case.place) or case.unit for case in self.test.cases]
        return Observed(
            measurements,
            words=[] if self.attribute.open_ended else word_means(rows, ["row"] * len(rows), found.gaps),
            groups=[group for each in comparisons for group in each.groups()],
            by_score={outcomes.names[at]: comparisons[0].measurements([ALL], [at]) for at in listed},
            swaps=Swaps(self.test.cases, outcomes),
            doubts=self._doubts(outcomes, comparisons),
            tested=len(units),
        )
