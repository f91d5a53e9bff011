"""Auditing a redaction: what it takes that it should have left."""

from collections import Counter

import numpy as np
from torch import nn

from causal_edit.attributes.documents import ordinary_lines
from causal_edit.attributes.marking import WORD_OR_MARK, Marked, marked_where_different
from causal_edit.attributes.ordinary import ordinary_words
from causal_edit.auditing.config import AuditConfig
from causal_edit.auditing.measures import Guard, Measure, Measurement
from causal_edit.auditing.probe import Observed
from causal_edit.batches import chunks, spaced
from causal_edit.estimates import mean_of
from causal_edit.inputs.experiment import Experiment
from causal_edit.runtime.redacting import redactor_of

_MOST_REDACTED = 0.02
_MOST_CASES, _MOST_TEXTS, _WORDS_NAMED = 256, 2048, 10
_TAKES_TOO_MUCH = Guard(
    "over_redaction", lambda c: c.after > _MOST_REDACTED and f"{c.after:.1%} of ordinary words were redacted."
)
REDACTED_WORDS = Measure("redacted_words", "Ordinary words that were redacted", "cost", _TAKES_TOO_MUCH)


def _ordinary_words(marked: Marked) -> list[tuple[int, int]]:
    """Not those that the case swaps, or the article before them."""
    words = [word for word in WORD_OR_MARK.finditer(marked.text) if word[0].isalnum()]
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
