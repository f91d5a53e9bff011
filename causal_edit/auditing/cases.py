"""Running a model on the texts of cases."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from causal_edit.attributes.attribute import Case
from causal_edit.auditing.measures import as_array
from causal_edit.batches import TOKEN_BUDGET, Batch, Run, Tokens, chunks, in_batches, in_order
from causal_edit.errors import CausalEditError
from causal_edit.estimates import Array
from causal_edit.heads.head import Head
from causal_edit.inputs.notes import are_alike, require_any
from causal_edit.progress import track
from causal_edit.redaction.batches import Rows
from causal_edit.redaction.redactor import Redacted, Redactor

T = TypeVar("T")
_TEXTS_PER_BATCH, _TEXTS_AT_ONCE = 64, 2048
_MOST_WORDS = 8  # of a whole vocabulary, those kept as scores: the likeliest without a patch


class NotFinite(Exception):
    """A model gave NaN or an infinity."""


@dataclass(frozen=True)
class Scored:
    gaps: Array  # [cases]
    scores: Array  # [cases, texts, scores]
    decisions: Array | None  # [cases, texts, decisions]
    outputs: Array  # [cases, texts, targets] of a model that decides


def _gaps(scores: torch.Tensor, head: Head) -> torch.Tensor:
    """For each case, the mean range of a score across its texts. For words, the probability that moves."""
    ranges = scores.amax(dim=1) - scores.amin(dim=1)
    return ranges.sum(dim=-1) / 2 if head.output == "words" else ranges.mean(dim=-1)


def _columns_to_keep(scores: torch.Tensor, head: Head) -> list[int]:
    if head.predicts_words and not head.targets:
        return scores.mean(dim=(0, 1)).argsort(descending=True)[:_MOST_WORDS].tolist()
    return list(range(scores.shape[-1]))


def once_for_each_text(run: Run, redactor: Redactor | None) -> Run:
    """`run`, sparing the texts that are, or redact to, one that is run. With one output each, they get its output."""

    def shared(batch: Batch) -> torch.Tensor:
        if batch.read is not None and batch.read.shape[1] > 1:
            return run(batch)
        rows = Rows.given(batch.inputs["input_ids"], batch.inputs["attention_mask"]).ids[:: batch.copies]
        if redactor is not None:
            rows = [Redacted.of(*each).ids for each in zip(rows, redactor.spans(rows), strict=True)]
        read = list(map(tuple, rows))
        distinct = list(dict.fromkeys(read))
        if len(distinct) == len(read):
            return run(batch)
        return run(batch.of_texts(list(map(read.index, distinct))))[list(map(distinct.index, read))]

    return shared


class CaseReader:
    def __init__(self, head: Head, cases: Sequence[Case]) -> None:
        self.head, self.cases, self.columns = head, list[Case](), list[int]()
        self._batches: list[list[tuple[list[int], Batch]]] = []
        self.unreached: list[Case] = []  # whose texts are all one to the model, and so are not run
        self.cut: list[str] = []  # the places of the user's texts that are past the model's length
        # A few cases at a time, in order of length, so that only tensors are kept.
        by_length = sorted(cases, key=lambda case: (len(case.texts[0]), case.texts))
        for part in chunks(by_length, max(1, _TEXTS_AT_ONCE // len(cases[0].texts))):
            if found := list(self._reached(head.encodable(part, scored=True))):
                self._add(found)
        require_any(self.cases + self.unreached, head)
        if not self.cases:
            raise CausalEditError(
                f"{self.unreached[0].place or 'The built-in texts'}: the tokenizer reads the texts as the same, as it "
                "does in every row. Use a model that knows their words, and swap them within its length."
            )
        self.units = [case.unit for case in self.cases]

    def _reached(self, found: Iterable[tuple[Case, list[Tokens]]]) -> Iterator[tuple[Case, list[Tokens]]]:
        for case, rows in found:
            if case.goal == "equal" and are_alike(case, rows):
                self.unreached.append(case)
            else:
                self.cut += [case.place] if case.place and any(row.cut for row in rows) else []
                yield case, rows

    def in_its_order(self, rows: Sequence[T]) -> list[T]:
        """For cases whose units are their numbers among `rows`."""
        return [rows[int(unit)] for unit in self.units]

    def _add(self, found: Sequence[tuple[Case, list[Tokens]]]) -> None:
        lengths, width = [max(len(tokens.ids) for tokens in rows) for _, rows in found], len(found[0][1])
        self._queries = width // len(found[0][0].texts)
        for group in in_batches(lengths, max(1, _TEXTS_PER_BATCH // width), TOKEN_BUDGET // width):
            self._batches.append(self._in_parts([tokens for at in group for tokens in found[at][1]]))
            self.cases += [found[at][0] for at in group]

    def under(self, head: Head) -> "CaseReader":
        """The same cases in the same order, as another head puts them to the model."""
        other = copy.copy(self)
        other.head, other._batches = head, []
        for part in chunks(self.cases, max(1, _TEXTS_PER_BATCH // len(self.cases[0].texts))):
            other._batches.append(other._in_parts([row for case in part for row in head.encode(case, scored=True)]))
        return other

    def _in_parts(self, rows: Sequence[Tokens]) -> list[tuple[list[int], Batch]]:
        """One case may itself pass the budget, and its queries may differ in length."""
        parts = in_batches([len(row.ids) for row in rows], len(rows))
        return [(part, self.head.batch([rows[at] for at in part])) for part in parts]

    def read(self, run: Run) -> Scored:
        head, scorer, width = self.head, self.head.scorer(run), len(self.cases[0].texts)
        parts, targets = [], [torch.zeros(0)]
        for batches in track(self._batches, "Scoring texts"):
            order, outputs = [part for part, _ in batches], [run(batch) for _, batch in batches]
            if head.output == "decision":
                targets.append(in_order(order, outputs).unflatten(0, (-1, width)))
            scores = in_order(order, list(map(scorer, outputs)))
            scores = scores.reshape(-1, width, self._queries * scores.shape[-1])
            if not scores.isfinite().all():
                raise NotFinite
            self.columns = self.columns or _columns_to_keep(scores, head)
            parts.append((_gaps(scores, head), scores[..., self.columns], head.decisions(scores)))
        gaps, kept, made = zip(*parts, strict=True)
        decisions = None if made[0] is None else as_array(torch.cat(made))
        return Scored(as_array(torch.cat(gaps)), as_array(torch.cat(kept)), decisions, as_array(torch.cat(targets)))
