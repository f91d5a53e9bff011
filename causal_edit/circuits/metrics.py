"""The one number for each example that a trace follows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from causal_edit.alignment.answers import RowAnswers
from causal_edit.alignment.criteria import as_real
from causal_edit.batches import Batch
from causal_edit.errors import CausalEditError

MetricFunction = Callable[[Tensor, Tensor], Tensor]
_GIVE_ANSWERS = "Give answers=(right, wrong), or such a pair for each row, or one answer, or a metric= of your own."


@dataclass(frozen=True)
class Metric:
    answers: RowAnswers
    function: MetricFunction | None

    def __post_init__(self) -> None:
        if self.function is not None and not callable(self.function):
            raise CausalEditError("metric is a function of (scores, rows). For a logit difference, give two answers.")
        if self.function is None and self.answers.each > 2:
            raise CausalEditError(f"A list of {self.answers.each} answers gives no one number. {_GIVE_ANSWERS}")
        if self.function is None and self.answers.readout.predicts_words and not self.answers.each:
            raise CausalEditError(f"A language model has a score for every word. {_GIVE_ANSWERS}")

    @property
    def normalised(self) -> bool:
        """A difference of logits is one of log-probabilities, and needs no other word's logit."""
        return self.answers.each == 1 or (self.function is not None and self.answers.each > 0)

    @property
    def name(self) -> str:
        return "metric" if self.function else ("output", "log-probability", "logit difference")[self.answers.each]

    def __call__(self, output: Tensor, batch: Batch, rows: Sequence[int]) -> Tensor:
        scores = self.answers.scores(output, batch, rows, self.normalised)
        if self.function is not None:
            values = self.function(scores, torch.tensor(rows))
            if not isinstance(values, Tensor) or values.shape != (len(rows),):
                raise CausalEditError(
                    "metric(scores, rows) must return a tensor with one number for each row of scores."
                )
            return values.float()
        if scores.shape[1] > 2:
            raise CausalEditError(f"The model has {scores.shape[1]} outputs. {_GIVE_ANSWERS}")
        return scores[:, 0] - scores[:, 1] if self.answers.each == 2 else as_real(scores)
