"""Reading the answers at blanks, and the measure that any attribute with balanced answers gets."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from causal_edit.auditing.measures import Measure, Measurement, as_array
from causal_edit.auditing.probe import Observed, Probe
from causal_edit.batches import Run, in_order
from causal_edit.estimates import Array, mean_of
from causal_edit.heads.blanks import Blank, ClassWords
from causal_edit.inputs.experiment import Experiment
from causal_edit.progress import track

ANSWER_ODDS = Measure("answer_odds", "Mean |log-odds| between the classes' answers", "bias")
_BLANKS_PER_BATCH = 64


class BlankReader:
    def __init__(self, answers: ClassWords, blanks: Sequence[Blank], *, normalised: bool = False) -> None:
        """Odds need only the answers' logits. `normalised` log-probabilities need the whole vocabulary's."""
        self.answers, self.blanks, self.normalised = answers, blanks, normalised
        self.groups, self.batches = zip(*answers.batches(blanks, _BLANKS_PER_BATCH), strict=True)
        for batch in () if normalised else self.batches:
            batch.vocabulary = torch.tensor(answers.ids)

    def logprobs(self, run: Run) -> Tensor:
        logits = (run(batch)[:, 0] for batch in track(self.batches, "Reading answers"))
        outputs = [each.log_softmax(dim=-1)[:, self.answers.ids] if self.normalised else each for each in logits]
        return in_order(self.groups, outputs)

    def log_odds(self, run: Run) -> Array:
        return as_array(self.answers.log_odds(self.logprobs(run), self.blanks))


class AnswerProbe(Probe):
    def __init__(self, experiment: Experiment) -> None:
        answers = ClassWords(experiment.attribute, experiment.head)
        blanks = answers.blanks([case for case in experiment.cases("test") if case.goal != "keep"])
        self.reader, self.units = BlankReader(answers, blanks), [blank.case.unit for blank in blanks if blank.case]

    def observe(self, run: Run) -> Observed:
        return Observed([Measurement.of(ANSWER_ODDS, self.units, mean_of(np.abs(self.reader.log_odds(run))))])
