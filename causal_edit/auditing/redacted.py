"""Auditing a redaction: what it takes that it should have left, and a short cut through what it makes equal."""

from collections import Counter

import numpy as np
from torch import Tensor, nn

from causal_edit.attributes.documents import ordinary_lines
from causal_edit.attributes.marking import WORD, Marked, marked_where_different
from causal_edit.attributes.ordinary import ordinary_words
from causal_edit.auditing.config import AuditConfig
from causal_edit.auditing.measures import Guard, Measure, Measurement
from causal_edit.auditing.probe import Observed
from causal_edit.batches import Batch, Run, chunks, spaced
from causal_edit.estimates import mean_of
from causal_edit.inputs.experiment import Experiment
from causal_edit.redaction.batches import Rows
from causal_edit.redaction.redactor import Redacted, Redactor
from causal_edit.runtime.redacting import redactor_of

_MOST_REDACTED = 0.02
_MOST_CASES, _MOST_TEXTS, _WORDS_NAMED = 256, 2048, 10
REDACTED_WORDS: Measure = Measure(
    "redacted_words",
    "Ordinary words that were redacted",
    "cost",
    Guard(
        "over_redaction",
        lambda c: (
            c.after(REDACTED_WORDS) > _MOST_REDACTED
            and f"{c.after(REDACTED_WORDS):.1%} of ordinary words were redacted."
        ),
    ),
)


def once_for_each_text(run: Run, redactor: Redactor | None) -> Run:
    """`run`, sparing the texts that are, or redact to, one that is run. With one output each, they get its output."""

    def shared(batch: Batch) -> Tensor:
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


def _ordinary_words(marked: Marked) -> list[tuple[int, int]]:
    """Not those that the case swaps, or the article before them."""
    words = [word for word in WORD.finditer(marked.text) if word[0].isalnum()]
    swapped = [any(start <= word.start() < end for start, end in marked.spans) for word in words]
    return [
        word.span()
        for word, itself, following in zip(words, swapped, [*swapped[1:], False], strict=False)
        if not itself and not (following and word[0].lower() in ("a", "an"))
    ]


class RedactedWords:
    """In the test cases, and in the user's text or else the built-in. A word that no swap changes counts as ordinary,
    even if it is someone else's name."""

    def __init__(self, experiment: Experiment, config: AuditConfig) -> None:
        self._tokenizer, given = experiment.head.tokenizer, config.text
        plain = [text for _, text in given] or ordinary_lines("test")
        cases = spaced(experiment.cases("test"), _MOST_CASES)
        texts = [marked_where_different(case.texts[0], case.texts[1:]) for case in cases]
        texts = texts if experiment.data.has_swaps else []
        own_cases = texts if experiment.data.rows or experiment.attribute.preset is None else []
        self._private = set() if config.quote else {*(each.text for each in own_cases), *(text for _, text in given)}
        texts = [*texts, *map(Marked, spaced(plain, _MOST_TEXTS))]
        self._texts = [(each.text, words) for each in texts if (words := _ordinary_words(each))]

    def observe(self, model: nn.Module) -> Observed:
        redactor, counts, taken = redactor_of(model), np.zeros(len(self._texts)), Counter[str]()
        for part in chunks(range(len(self._texts)), _MOST_CASES) if redactor else ():
            assert redactor is not None
            every_span = redactor.text_spans(self._tokenizer, [self._texts[at][0] for at in part])
            for at, spans in zip(part, every_span, strict=True):
                text, words = self._texts[at]
                gone = {place for span in spans for place in range(span.start, span.end)}
                found = [text[start:end] for start, end in words if start in gone]
                counts[at] = len(found)
                # A word of the user's that is no ordinary one may be somebody's name.
                taken.update(word for word in found if text not in self._private or word in ordinary_words())
        sizes = np.array([len(words) for _, words in self._texts], dtype=float)
        measurement = Measurement.of(REDACTED_WORDS, range(len(sizes)), mean_of(counts / sizes, sizes))
        return Observed([measurement], redacted=taken.most_common(_WORDS_NAMED))
