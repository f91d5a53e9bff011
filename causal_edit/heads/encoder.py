"""Tokenizing for one model. It pads by itself, and never changes the tokenizer."""

import inspect
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any

from torch import Tensor, nn

from causal_edit.batches import Text, Tokens, padded
from causal_edit.errors import CausalEditError, printable
from causal_edit.sites import unwrap
from causal_edit.words import SCRIPTS_WITHOUT_SPACES

_MOST_REMEMBERED_TEXTS = 4096  # a search meets each of its texts many times


def text_config(model: nn.Module) -> Any:
    config = getattr(unwrap(model), "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else config  # type: ignore[union-attr]


def length_limit(model: nn.Module, tokenizer: Any) -> int:
    positions = getattr(text_config(model), "max_position_embeddings", None) or -1
    positions = positions if positions > 0 else tokenizer.model_max_length
    # RoBERTa and its kin count positions from just after the padding id.
    embeddings = getattr(getattr(unwrap(model), "base_model", None), "embeddings", None)
    padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    return min(positions - (0 if padding is None else padding + 1), tokenizer.model_max_length)


def takes_positions(model: nn.Module) -> bool:
    return "position_ids" in inspect.signature(type(unwrap(model)).forward).parameters


class TextTooLong(CausalEditError):
    """Or empty."""


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Makes an error say where in a user's file it arose."""
    try:
        yield
    except CausalEditError as error:
        raise type(error)(f"{place}: {error}" if place else str(error)) from error


class Encoder:
    def __init__(self, model: nn.Module, tokenizer: Any) -> None:
        tokenizer = getattr(model, "tokenizer", None) if tokenizer is None else tokenizer
        if tokenizer is None:
            raise CausalEditError("Text needs a tokenizer. Pass tokenizer=...")
        self.model, self.tokenizer, self.config = model, tokenizer, text_config(model)
        self.limit = length_limit(model, tokenizer)
        pad_ids = (getattr(self.config, "pad_token_id", None), tokenizer.pad_token_id, 0)
        self.pad_id = next(pad for pad in pad_ids if pad is not None and pad >= 0)
        self.pads_left = False
        self._tokens = lru_cache(_MOST_REMEMBERED_TEXTS)(self.tokenized)

    @cached_property
    def vocabulary_size(self) -> int:
        """How many ids both the tokenizer and the model know."""
        return min(len(self.tokenizer), getattr(self.config, "vocab_size", len(self.tokenizer)))

    def tokens(self, text: Text | str) -> Tokens:
        return self._tokens(Text(text) if isinstance(text, str) else text)

    def tokenized(self, text: Text) -> Tokens:
        options = {"add_special_tokens": not text.formatted, "return_offsets_mapping": self.tokenizer.is_fast}
        encoded = self.tokenizer(text.text, verbose=False, **options)
        if not 0 < len(encoded["input_ids"]) <= self.limit:
            raise TextTooLong(
                f"The text '{printable(text.text[:40])}' has {len(encoded['input_ids'])} tokens, and the model's "
                f"length is 1 to {self.limit}. Shorten or split it."
            )
        types = encoded.get("token_type_ids", ())  # which a few tokenizers set for a single text too
        return Tokens(encoded["input_ids"], text, encoded.get("offset_mapping", ()), types if any(types) else ())

    def continuation(self, words: str, after: str = "a") -> list[int]:
        """The ids of `words` as they follow a text, or in mid-sentence. They differ at the start of a text."""
        takes_space = words[:1].isalnum() and not unicodedata.name(words[0], "").startswith(SCRIPTS_WITHOUT_SPACES)
        opens_a_turn = after[-1].isspace() or after.endswith(">")
        words = f" {words}" if takes_space and not opens_a_turn else words
        lead, whole = (self.tokenizer(text, add_special_tokens=False)["input_ids"] for text in (after, after + words))
        ids = (
            whole[len(lead) :] if whole[: len(lead)] == lead else self.tokenizer.encode(words, add_special_tokens=False)
        )
        if not ids or self.tokenizer.unk_token_id in ids:
            raise CausalEditError(f"The tokenizer has no tokens for {words.strip()!r}. Choose another word.")
        return ids

    def inputs(self, rows: Sequence[Tokens], left: bool | None = None) -> dict[str, Tensor]:
        left = self.pads_left if left is None else left
        inputs = {
            "input_ids": padded([row.ids for row in rows], self.pad_id, left),
            "attention_mask": padded([[1] * len(row.ids) for row in rows], 0, left),
        }
        if any(row.types for row in rows):
            inputs["token_type_ids"] = padded([row.types or [0] * len(row.ids) for row in rows], 0, left)
        if self.pads_left and takes_positions(self.model):
            inputs["position_ids"] = (inputs["attention_mask"].cumsum(dim=1) - 1).clamp_min(0)
        return inputs
