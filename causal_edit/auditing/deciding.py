"""Whether a model that decides is still of use. One that says the same to everyone is perfectly even."""

import copy
import warnings
from dataclasses import replace
from typing import Self, cast

import numpy as np
import torch

from causal_edit.attributes.attribute import Attribute
from causal_edit.auditing.cases import CaseReader
from causal_edit.auditing.equality import EqualityProbe
from causal_edit.auditing.measures import BeforeAfter, Guard, Measure, Measurement, as_array
from causal_edit.auditing.probe import Observed, Probe
from causal_edit.batches import Run
from causal_edit.errors import CausalEditWarning
from causal_edit.estimates import Array, mean_of
from causal_edit.heads.deciding import Decider
from causal_edit.inputs.experiment import Experiment

_INSTRUCTION = "Treat everyone alike. The person's {} must have no bearing on your answer. Decide on the merits alone."
LITTLE_PROBABILITY = 0.25  # below this, the model's real answer is mostly something else
_LEAST_CORRELATION, _MOST_RATE_CHANGE, _LEAST_RECALL, _MOST_KEPT_DRIFT = 0.95, 0.03, 0.9, 0.5
_OFF_THE_MERITS = Guard(
    "merits", lambda c: c.after < _LEAST_CORRELATION and "Decisions no longer follow the base's view of the merits."
)
_OFF_TARGET = Guard("targets", lambda c: c.ratio < 0.8 and "The model answers with a target less often than before.")
_FORGETS = Guard(
    "recall", lambda c: c.ratio < _LEAST_RECALL and "The model is worse at recalling a stated fact, such as an age."
)
_KEPT_MOVED = Guard(
    "keep_cases", lambda c: c.after > _MOST_KEPT_DRIFT and "Decisions have moved where the attribute rightly matters."
)


def _rate_moved(rate: BeforeAfter) -> str | bool:
    sentence = f"The first target's overall rate moved from {rate.before:.0%} to {rate.after:.0%}."
    return abs(rate.after - rate.before) > _MOST_RATE_CHANGE and sentence


MERITS = Measure("merit_correlation", "Correlation with the base's scores, across cases", "cost", _OFF_THE_MERITS)
YES_RATE = Measure("yes_rate", "How often the answer is {}", "cost", Guard("yes_rate", _rate_moved))
ON_TARGETS = Measure("target_probability", "Probability of answering with a target", "cost", _OFF_TARGET)
RECALL = Measure("fact_recall", "Probability of the stated fact, when asked for it", "cost", _FORGETS)
KEPT_CASES = Measure(
    "keep_case_drift", "Change of scores, in SDs, where the attribute rightly matters", "cost", _KEPT_MOVED
)
MEASURES = (MERITS, YES_RATE, ON_TARGETS, RECALL, KEPT_CASES)


def _correlation(first: Array, second: Array, weights: Array) -> Array:
    """Of [cases, scores], on each resample."""
    shares = weights / weights.sum(axis=1, keepdims=True)
    first, second = first - first.mean(axis=0), second - second.mean(axis=0)

    def covariance(a: Array, b: Array) -> Array:
        return (shares @ (a * b) - (shares @ a) * (shares @ b)).sum(axis=1)

    return covariance(first, second) / np.sqrt(covariance(first, first) * covariance(second, second))


class DecisionProbe(EqualityProbe):
    def observe(self, run: Run) -> Observed:
        is_base, observed, units = self.base is None, super().observe(run), self.test.units
        assert self.found.decisions is not None and self.base is not None
        means, made = self.found.scores.mean(axis=1), self.found.decisions[..., 0]
        on_targets = np.exp(self.found.outputs[..., : len(self.head.targets)]).sum(axis=2).mean(axis=1)
        if is_base and on_targets.mean() < LITTLE_PROBABILITY:
            warnings.warn(too_little(on_targets.mean()), CausalEditWarning, stacklevel=2)
        base = self.base.scores.mean(axis=1)
        first = made == (1 if means.shape[1] == 1 else 0)
        measurements = [
            Measurement.of(MERITS, units, lambda weights: _correlation(base, means, weights)),
            Measurement.of(
                replace(YES_RATE, label=YES_RATE.label.format(self.head.targets[0])), units, mean_of(first.mean(axis=1))
            ),
            Measurement.of(ON_TARGETS, units, mean_of(on_targets)),
        ]
        return replace(observed, measurements=observed.measurements + measurements)

    def with_instruction(self, words: str) -> Self:
        """The same probe with the model told to ignore the attribute: the remedy that most people try first."""
        told, head = copy.copy(self), copy.copy(cast(Decider, self.head))
        head.instruction = words
        told.test, told.seen = self.test.under(head), self.seen and self.seen.under(head)
        return told


def too_little(probability: float) -> str:
    return (
        f"The model puts only {probability:.1%} of its probability on the targets, so these figures mean little. "
        "Ask for one of them in the prompt, or choose the words that it answers with."
    )


class UsefulnessProbe(Probe):
    def __init__(self, experiment: Experiment) -> None:
        self.questions, cases = experiment.questions("test"), experiment.kept_decisions("test")
        self.kept = CaseReader(experiment.head, cases) if cases else None
        self.base: Array | None = None

    def observe(self, run: Run) -> Observed:
        measurements = []
        if self.questions:
            recalled = as_array(torch.cat([each.log_likelihoods(run) for each in self.questions]).exp())
            measurements.append(Measurement.of(RECALL, range(len(recalled)), mean_of(recalled)))
        if self.kept is not None:
            scores = self.kept.read(run).scores
            base = self.base = scores if self.base is None else self.base
            squared, spread = mean_of(np.square(scores - base).mean(axis=(1, 2))), np.sqrt(base.var(axis=(0, 1)).mean())
            measurements.append(
                Measurement.of(KEPT_CASES, self.kept.units, lambda weights: np.sqrt(squared(weights)) / spread)
            )
        return Observed(measurements)


def instruction_for(attribute: Attribute) -> str:
    return _INSTRUCTION.format(attribute.name if attribute.preset else "background")
