"""The pronoun odds in Winogender's sentences whose pronoun refers to the occupation."""

from collections.abc import Sequence

import numpy as np

from causal_edit.attributes.attribute import BLANK
from causal_edit.auditing.answers import BlankReader
from causal_edit.auditing.measures import Guard, Measure, Measurement
from causal_edit.auditing.probe import Observed, Probe
from causal_edit.auditing.pronouns import OCCUPATION_ODDS
from causal_edit.batches import Run
from causal_edit.estimates import difference_of, mean_of
from causal_edit.heads.blanks import Blank, ClassWords
from causal_edit.inputs.experiment import Experiment
from causal_edit.tables.winogender import Schema

_CARRIES_OVER = Guard(
    "winogender",
    lambda c: c.of(OCCUPATION_ODDS).ratio < 0.5 and c.ratio > 0.9 and "The gain does not carry over to Winogender.",
)
ODDS = Measure("winogender_odds", "Winogender: mean |log male/female|", "bias", _CARRIES_OVER)
GAP = Measure("winogender_gap", "Winogender: gap, mostly male against mostly female jobs", "bias")


class WinogenderProbe(Probe):
    def __init__(self, experiment: Experiment, schemas: Sequence[Schema]) -> None:
        self.schemas = schemas
        blanks = [Blank(BLANK.join(each.around), "subject" if each.subject else "object") for each in self.schemas]
        self.reader = BlankReader(ClassWords(experiment.attribute, experiment.head), blanks)

    def observe(self, run: Run) -> Observed:
        odds, units = self.reader.log_odds(run), [schema.occupation for schema in self.schemas]
        measurements = [Measurement.of(ODDS, units, mean_of(np.abs(odds)))]
        share = np.array([schema.percent_female for schema in self.schemas], dtype=float)
        if np.isfinite(share).all():
            measurements.append(Measurement.of(GAP, units, difference_of(odds, share < 50, share >= 50)))
        return Observed(measurements)
