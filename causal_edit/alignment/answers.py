"""Answers that may differ from row to row, as the two names in a sentence do, and a model's score for each."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from causal_edit.alignment.criteria import two_sided
from causal_edit.alignment.examples import Input
from causal_edit.alignment.readouts import Readout
from causal_edit.batches import Batch, padded
from causal_edit.errors import CausalEditError


def _by_row(answers: Any, count: int) -> list[Sequence[Any]]:
    answers = answers.tolist() if hasattr(answers, "tolist") else answers
    given = [answers] if isinstance(answers, str | int) else list(answers)
    rows: list[Any] = [each.tolist() if hasattr(each, "tolist") else each for each in given]
    if not any(isinstance(row, list | tuple) for row in rows):
        return [rows] * count
    if len(rows) != count or len({len(row) if isinstance(row, list | tuple) else 0 for row in rows}) > 1 or not rows[0]:
        raise CausalEditError(f"Give one list of answers for all rows, or {count} lists of one length: one for each.")
    return rows


class Answers:
    """Scores are [rows, answers]: logits, or log-probabilities if `normalised`. With no answers, every output's."""

    def __init__(self, readout: Readout, answers: Any, count: int) -> None:
        self.readout = readout
        rows = [[]] * count if answers is None else _by_row(answers, count)
        self.each = len(rows[0])
        known = {row: self._ids(row) for row in set(map(tuple, rows))}
        self.ids = [known[tuple(row)] for row in rows]
        self.long = any(len(ids) > 1 for row in known.values() for ids in row)
        self.copies = self.each if self.long else 1  # an answer of several tokens is fed in, on a row of its own

    def _ids(self, answers: Sequence[Any]) -> list[list[int]]:
        if self.readout.predicts_words:
            return self.readout.ids_of(answers)
        return [[self.readout.class_index(answer)] for answer in answers]

    def batch(self, inputs: Sequence[Input], rows: Sequence[int], normalised: bool) -> Batch:
        answers = [ids for row in rows for ids in self.ids[row]]
        if self.long:
            tokens = [self.readout.tokens(item) for item in inputs for _ in range(self.copies)]
            return self.readout.head.answer_batch(tokens, answers)
        batch = self.readout.batch(inputs)
        if normalised or not answers or not self.readout.predicts_words:
            return batch
        return replace(batch, vocabulary=torch.tensor(answers).unique())

    def scores(self, output: Tensor, batch: Batch, rows: Sequence[int], normalised: bool) -> Tensor:
        if not self.each:
            output = output.reshape(len(output), -1)
            return two_sided(output).log_softmax(dim=-1) if normalised else output
        wanted = padded([ids for row in rows for ids in self.ids[row]], -1).to(output.device)
        if self.long:
            picked = output.log_softmax(dim=-1).gather(-1, wanted.clamp_min(0).unsqueeze(-1)).squeeze(-1)
            return (picked * (wanted >= 0)).sum(dim=-1).view(len(rows), -1)
        output, wanted = output.reshape(len(output), -1), wanted.view(len(rows), -1)
        if batch.vocabulary is not None:
            return output.gather(-1, torch.searchsorted(batch.vocabulary.to(wanted.device), wanted))
        output = two_sided(output, wanted)
        return (output.log_softmax(dim=-1) if normalised else output).gather(-1, wanted)
