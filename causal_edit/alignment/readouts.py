"""From inputs to a batch, and from a model's output to one score for each answer."""

from collections.abc import Sequence
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from causal_edit.batches import POSITIONAL, Batch, Encoder, Text, Tokens, kind_of, padded
from causal_edit.errors import CausalEditError


class Readout:
    """Scores are [examples, outputs]: class logits, real values, or the log-probability of each whole answer."""

    def __init__(self, model: nn.Module, tokenizer: Any = None, answers: Sequence[str] | None = None) -> None:
        self.kind = kind_of(model)
        self._model, self._tokenizer = model, tokenizer
        self._encoder: Encoder | None = None
        self.answers = list(answers or ())
        self.answer_ids: list[list[int]] = []
        if self.answers and self.kind in ("causal", "masked", "seq2seq"):
            self.answer_ids = [self.encoder.continuation(answer) for answer in self.answers]
            if len(set(map(tuple, self.answer_ids))) < len(self.answers):
                raise CausalEditError(f"Two of the answers {self.answers} have the same tokens. Remove one.")
        self.long_answers = any(len(ids) > 1 for ids in self.answer_ids)
        if self.long_answers and self.kind == "masked":
            raise CausalEditError(f"A mask holds one token, but an answer in {self.answers} has several. Change it.")

    @property
    def encoder(self) -> Encoder:
        self._encoder = self._encoder or Encoder(self._model, self._tokenizer)
        return self._encoder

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
            if self.kind in ("causal", "masked"):
                raise CausalEditError("A language model takes text here. Pass strings and a tokenizer.")
            return Batch({POSITIONAL: torch.stack(tensors)})
        rows = [self.encoder.tokens(item) for item in inputs if isinstance(item, Text)]
        if not answered:
            return self.encoder.batch(rows, read=[[0]] * len(rows))
        if not self.long_answers:
            vocabulary = torch.tensor([ids[0] for ids in self.answer_ids]) if self.answer_ids else None
            return self.encoder.batch(rows, vocabulary)
        crossed = [(row, answer) for row in rows for answer in self.answer_ids]
        start = [self.encoder.answer_column(row) for row, _ in crossed]
        read = [range(first, first + len(answer)) for first, (_, answer) in zip(start, crossed, strict=True)]
        if self.kind == "causal":
            return self.encoder.batch([Tokens(row.ids + answer[:-1]) for row, answer in crossed], read=read)
        batch = self.encoder.batch([row for row, _ in crossed], read=read)
        fed = padded([answer for _, answer in crossed], self.encoder.pad_id)[:, :-1]
        batch.inputs["decoder_input_ids"] = torch.cat([batch.inputs["decoder_input_ids"], fed], dim=1)
        return batch

    def scores(self, output: Tensor) -> Tensor:
        if not self.long_answers:
            return output.reshape(len(output), -1)
        wanted = padded(self.answer_ids, -1).to(output.device)
        logprobs = rearrange(output.log_softmax(dim=-1), "(b a) t v -> b a t v", a=self.copies)
        picked = logprobs.gather(-1, wanted.clamp_min(0).expand(len(logprobs), -1, -1).unsqueeze(-1)).squeeze(-1)
        return (picked * (wanted >= 0)).sum(dim=-1)
