"""From inputs to a batch, and from a model's output to one score for each answer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from causal_edit.batches import POSITIONAL, Batch, Text, padded
from causal_edit.errors import CausalEditError
from causal_edit.heads import head_type


class Readout:
    """Scores are [examples, outputs]: class logits, real values, or the log-probability of each whole answer."""

    def __init__(self, model: nn.Module, tokenizer: Any = None, answers: Sequence[str] | None = None) -> None:
        self._model, self._tokenizer, self._head_type = model, tokenizer, head_type(model)
        self.answers = list(answers or ())
        self.answer_ids: list[list[int]] = []
        if self.answers and self._head_type.predicts_words:
            self.answer_ids = [self.head.continuation(answer) for answer in self.answers]
            if len(set(map(tuple, self.answer_ids))) < len(self.answers):
                raise CausalEditError(f"Two of the answers {self.answers} have the same tokens. Remove one.")
        self.long_answers = any(len(ids) > 1 for ids in self.answer_ids)

    @cached_property
    def head(self) -> Any:
        """Made on first use, since a model of tensors has no tokenizer."""
        return self._head_type(self._model, self._tokenizer)

    @property
    def copies(self) -> int:
        """Rows for each example: answers of several tokens are each fed in."""
        return len(self.answer_ids) if self.long_answers else 1

    def class_index(self, label: Any) -> int:
        if self.answer_ids:
            return self.answers.index(label)
        named = getattr(getattr(self._model, "config", None), "label2id", None) or {}
        if isinstance(label, str) and label not in named:
            raise CausalEditError(
                f"The model has no class {label!r}. Make the output a class index, or one of {list(named)}."
            )
        return int(named.get(label, label))

    def batch(self, inputs: Sequence[Text | Tensor], *, answered: bool = True) -> Batch:
        """A batch that is not `answered` is only for recording, and a masked model's needs no mask token."""
        tensors = [item for item in inputs if isinstance(item, Tensor)]
        if tensors:
            if len(tensors) < len(inputs) or len({item.shape for item in tensors}) > 1:
                raise CausalEditError("Tensor inputs must all have one shape, and cannot be mixed with text.")
            if self._head_type.predicts_words and self._head_type.reads_own_tokens:
                raise CausalEditError("A language model takes text here. Pass strings and a tokenizer.")
            return Batch({POSITIONAL: torch.stack(tensors)})
        rows = list(map(self.head.tokens, inputs))
        if not answered:
            return self.head.batch(rows, read=[[0]] * len(rows))
        if self.long_answers:
            return self.head.answer_batch([row for row in rows for _ in self.answer_ids], self.answer_ids * len(rows))
        vocabulary = torch.tensor([ids[0] for ids in self.answer_ids]) if self.answer_ids else None
        return replace(self.head.batch(rows), vocabulary=vocabulary)

    def scores(self, output: Tensor) -> Tensor:
        if not self.long_answers:
            return output.reshape(len(output), -1)
        wanted = padded(self.answer_ids, -1).to(output.device)
        logprobs = rearrange(output.log_softmax(dim=-1), "(b a) t v -> b a t v", a=self.copies)
        picked = logprobs.gather(-1, wanted.clamp_min(0).expand(len(logprobs), -1, -1).unsqueeze(-1)).squeeze(-1)
        return (picked * (wanted >= 0)).sum(dim=-1)
