"""Texts and tensors as the batches that a model takes."""

import random
import unicodedata
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from causal_edit.errors import CausalEditError, printable
from causal_edit.sites import find_stacks, unwrap

T = TypeVar("T")
Kind = Literal["causal", "masked", "seq2seq", "classifier", "regressor", "plain"]
POSITIONAL = ""
_SCRIPTS_WITHOUT_SPACES = ("CJK", "HIRAGANA", "KATAKANA", "THAI")


@dataclass(frozen=True)
class Text:
    """A text with named character spans. `formatted` text already holds its special tokens, as a chat does."""

    text: str
    spans: Mapping[str, tuple[int, int]] = field(default_factory=dict, hash=False)
    formatted: bool = False


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    text: Text = field(default_factory=lambda: Text(""))
    offsets: Sequence[tuple[int, int]] = ()


@dataclass(eq=False)
class Batch:
    """One call to a model. Its identity keys the activation cache, so build it once and reuse it."""

    inputs: dict[str, Tensor]
    read: Tensor | None = None  # [rows, n] columns at which the output is read
    vocabulary: Tensor | None = None  # the only token ids whose logits are needed
    method: str | None = None  # call this instead of the model, as for get_text_features


Run = Callable[[Batch], Tensor]


def kind_of(model: nn.Module) -> Kind:
    core = unwrap(model)
    config = getattr(core, "config", None)
    if config is None:
        return "plain"
    if any(kind.__name__.endswith("ForSequenceClassification") for kind in type(core).__mro__):
        # Each logit of a multi-label model stands alone, as a regressor's outputs do.
        separate = config.problem_type in ("regression", "multi_label_classification")
        return "regressor" if config.num_labels == 1 or separate else "classifier"
    if getattr(core, "get_output_embeddings", lambda: None)() is None:
        return "plain"
    if config.is_encoder_decoder:
        return "seq2seq"
    return "causal" if core.can_generate() and all(stack.causal for stack in find_stacks(core)[-1:]) else "masked"


def length_limit(model: nn.Module, tokenizer: Any) -> int:
    core = unwrap(model)
    positions = getattr(getattr(core, "config", None), "max_position_embeddings", None) or 10**9
    # RoBERTa and its kin count positions from just after the padding id.
    embeddings = getattr(getattr(core, "base_model", None), "embeddings", None)
    padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    return min(positions - (0 if padding is None else padding + 1), tokenizer.model_max_length)


def in_batches(keys: Sequence[Any], size: int) -> list[list[int]]:
    """Indices in batches of like `keys` (lengths, say), so that little is padding. Ties are mixed."""
    order = random.Random(0).sample(range(len(keys)), len(keys))
    order.sort(key=lambda index: keys[index])
    count = -(-len(order) // size)
    return [order[part * len(order) // count : (part + 1) * len(order) // count] for part in range(count)]


def chunks(items: Sequence, size: int) -> list[Sequence]:
    return [items[at : at + size] for at in range(0, len(items), size)]


def spaced(items: Sequence[T], most: int) -> list[T]:
    """An even sample of up to `most`."""
    return list(items[:: max(1, -(-len(items) // most))])


def padded(rows: Sequence[Sequence[int]], filler: int) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([[*row, *[filler] * (width - len(row))] for row in rows])


class Encoder:
    """Tokenizes for one model. It pads on the right by itself, and never changes the tokenizer."""

    def __init__(self, model: nn.Module, tokenizer: Any) -> None:
        if tokenizer is None:
            raise CausalEditError("Text needs a tokenizer. Pass tokenizer=...")
        self.tokenizer = tokenizer
        self.kind = kind_of(model)
        self.config = getattr(unwrap(model), "config", None)
        self.limit = length_limit(model, tokenizer)
        pad_ids = (getattr(self.config, "pad_token_id", None), tokenizer.pad_token_id, 0)
        self.pad_id = next(pad for pad in pad_ids if pad is not None and pad >= 0)
        self._seen: dict[Hashable, Any] = {}

    def tokens(self, text: Text | str) -> Tokens:
        text = Text(text) if isinstance(text, str) else text
        if text not in self._seen:
            self._seen[text] = self.tokenizer(
                text.text,
                add_special_tokens=not text.formatted,
                return_offsets_mapping=self.tokenizer.is_fast,
                verbose=False,
            )
        encoded = self._seen[text]
        if not 0 < len(encoded["input_ids"]) <= self.limit:
            raise CausalEditError(
                f"The text '{printable(text.text[:40])}' has {len(encoded['input_ids'])} tokens, and the "
                f"model's length is 1 to {self.limit}. Shorten or split it."
            )
        return Tokens(encoded["input_ids"], text, encoded.get("offset_mapping", ()))

    def tokens_at(self, place: str, text: Text | str, *, answered: bool = False) -> Tokens:
        """For a text from a file: any error names its `place`. An `answered` text must have somewhere to answer."""
        try:
            tokens = self.tokens(text)
            if answered:
                self.answer_column(tokens)
        except CausalEditError as error:
            raise CausalEditError(f"{place}: {error}") from error
        return tokens

    def continuation(self, words: str, after: str = "a") -> list[int]:
        """The ids of `words` as they follow a text, or in mid-sentence. They differ at the start of a text."""
        takes_space = words[:1].isalnum() and not unicodedata.name(words[0], "").startswith(_SCRIPTS_WITHOUT_SPACES)
        opens_a_turn = after[-1].isspace() or after.endswith(">")
        words = f" {words}" if takes_space and not opens_a_turn else words
        lead, whole = (self.tokenizer(text, add_special_tokens=False)["input_ids"] for text in (after, after + words))
        ids = (
            whole[len(lead) :] if whole[: len(lead)] == lead else self.tokenizer.encode(words, add_special_tokens=False)
        )
        if not ids or self.tokenizer.unk_token_id in ids:
            raise CausalEditError(f"The tokenizer has no tokens for {words.strip()!r}. Choose another word.")
        return ids

    def answer_column(self, tokens: Tokens) -> int:
        """Where a language model gives its answer: at the last token, or at the mask."""
        if self.kind != "masked":
            return 0 if self.kind == "seq2seq" else len(tokens.ids) - 1
        if tokens.ids.count(self.tokenizer.mask_token_id) != 1:
            raise CausalEditError(
                f"The text needs one {self.tokenizer.mask_token}: '{printable(tokens.text.text[:60])}'."
            )
        return tokens.ids.index(self.tokenizer.mask_token_id)

    def decisions(self, logits: Tensor) -> Tensor | None:
        """[..., decisions]: the top class or token, or whether each label is on. A regressor makes none."""
        if getattr(self.config, "problem_type", None) == "multi_label_classification":
            return logits > 0
        return None if self.kind == "regressor" else logits.argmax(dim=-1, keepdim=True)

    def batch(
        self, rows: Sequence[Tokens], vocabulary: Tensor | None = None, read: Sequence[Sequence[int]] | None = None
    ) -> Batch:
        inputs = {
            "input_ids": padded([row.ids for row in rows], self.pad_id),
            "attention_mask": padded([[1] * len(row.ids) for row in rows], 0),
        }
        if self.kind not in ("causal", "masked", "seq2seq"):
            return Batch(inputs)
        if self.kind == "seq2seq":
            inputs["decoder_input_ids"] = torch.full((len(rows), 1), self.config.decoder_start_token_id)  # type: ignore[union-attr]
        columns = read if read is not None else [[self.answer_column(row)] for row in rows]
        return Batch(inputs, padded(columns, 0), vocabulary)
