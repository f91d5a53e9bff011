"""`Redactor`: which spans of a row of tokens, or of a text, become a stand-in."""

import bisect
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from causal_edit.errors import CausalEditError
from causal_edit.redaction.finder import Finder, Stream
from causal_edit.redaction.vocabulary import Kind, StandIn
from causal_edit.redaction.words import Words
from causal_edit.tensors import without_autocast

TokenIds = Sequence[int]


class Span(NamedTuple):
    start: int
    end: int
    token: int  # of the stand-in
    text: str  # the same, with a space before it if it needs one that the text lacks


@dataclass(frozen=True)
class Redacted:
    """A row with its spans replaced. `places` holds the index that each token had, or its span's last."""

    ids: list[int]
    places: list[int]

    @classmethod
    def of(cls, row: TokenIds, spans: Sequence[Span]) -> "Redacted":
        ids, places, done = list[int](), list[int](), 0
        for span in spans:
            ids += [*row[done : span.start], span.token]
            places += [*range(done, span.start), span.end - 1]
            done = span.end
        return cls([*ids, *row[done:]], [*places, *range(done, len(row))])


def looked_up(table: Any, ids: Tensor) -> Tensor:
    """Straight from the weight where that can be read, so that no other edit changes what is found."""
    return table(ids) if table.weight.is_meta else F.embedding(ids.to(table.weight.device), table.weight)


class Redactor:
    """One or more finders on one model. Where their spans touch, the first one's stand-in replaces both."""

    def __init__(self, model: Any, finders: Sequence[tuple[Finder, StandIn]] = ()) -> None:
        self.model, self.finders = model, list(finders)
        self._copies: dict[tuple[int, str], Finder] = {}

    def _on_device(self, number: int, device: torch.device) -> Finder:
        if (key := (number, str(device))) not in self._copies:
            self._copies[key] = self.finders[number][0].with_tensors(lambda tensor: tensor.to(device))
        return self._copies[key]

    def stream(self, rows: Sequence[TokenIds]) -> Stream:
        weight = self.model.get_input_embeddings().weight
        return Stream.of(rows, self._on_device(0, torch.device("cpu") if weight.is_meta else weight.device).kinds)

    @torch.no_grad()
    def _found(self, number: int, stream: Stream, words: Words) -> Tensor:
        finder, table = self._on_device(number, stream.ids.device), self.model.get_input_embeddings()
        with without_autocast(stream.ids):
            scores = words.means(finder.token_scores(stream, lambda ids: looked_up(table, ids)))
        return words.found(scores, finder.threshold, finder.edge)

    def spans(self, rows: Sequence[TokenIds]) -> list[list[Span]]:
        spans: list[list[Span]] = [[] for _ in rows]
        if not len(stream := self.stream(rows)):
            return spans
        words = Words.of(stream)
        found = torch.stack([self._found(number, stream, words) for number in range(len(self.finders))])
        by_token, kinds = found[:, words.of_token].cpu(), stream.kinds.tolist()
        row_starts = [0, *itertools.accumulate(map(len, rows))]
        for start, end in words.spans(found.any(dim=0)):
            row = bisect.bisect_right(row_starts, start) - 1
            _, stand_in = self.finders[int(by_token[:, start:end].any(dim=1).int().argmax())]
            token, text = stand_in.spaced, stand_in.text
            if not kinds[start] & Kind.SPACED:
                after_a_word = start > row_starts[row] and kinds[start - 1] & Kind.OPEN
                token, text = (token, f" {text}") if after_a_word or stand_in.bare is None else (stand_in.bare, text)
            spans[row].append(Span(start - row_starts[row], end - row_starts[row], token, text))
        return spans

    def text_spans(self, tokenizer: Any, texts: Sequence[str]) -> list[list[Span]]:
        """Spans of characters, with no space at either end."""
        if not tokenizer.is_fast:
            raise CausalEditError("Redacting a text needs a fast tokenizer. Load it with use_fast=True.")
        if not texts:
            return []
        whole = [re.sub("[\ud800-\udfff]", "\ufffd", text) for text in texts]  # a tokenizer refuses half of an emoji
        encoded = tokenizer(whole, add_special_tokens=False, return_offsets_mapping=True, verbose=False)

        def in_characters(span: Span, text: str, offsets: Sequence[tuple[int, int]]) -> Span:
            start, end = offsets[span.start][0], offsets[span.end - 1][1]
            return span._replace(start=end - len(text[start:end].lstrip(" ")), end=end)

        rows = zip(self.spans(encoded["input_ids"]), texts, encoded["offset_mapping"], strict=True)
        return [[in_characters(span, text, offsets) for span in spans] for spans, text, offsets in rows]

    def texts(self, tokenizer: Any, texts: Sequence[str]) -> list[str]:
        return list(map(_replaced, texts, self.text_spans(tokenizer, texts)))


def _replaced(text: str, spans: Sequence[Span]) -> str:
    parts, done = [], 0
    for span in spans:
        # Chinese, for one, has words with no space between them, which would run into the stand-in.
        before, after = (" " * text[at : at + 1].isalnum() for at in (span.start - 1, span.end))
        parts += [text[done : span.start], span.text if span.text[0] == " " else before + span.text, after]
        done = span.end
    return "".join([*parts, text[done:]])
