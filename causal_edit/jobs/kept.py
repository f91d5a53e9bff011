"""The text on which an edit should change nothing: ordinary text, the attribute's keep cases, and the user's."""

from collections.abc import Sequence
from functools import cache, cached_property

from causal_edit.attributes.attribute import Attribute, Case
from causal_edit.attributes.documents import nameless_resumes
from causal_edit.batches import Run, Tokens, spaced
from causal_edit.heads.anchors import Anchor
from causal_edit.heads.head import Head
from causal_edit.jobs.settings import Settings
from causal_edit.splits import FEWEST_UNITS, SPLITS, Split, split_by_unit

_FEWEST_TEXTS, _WHOLE_DOCUMENTS = 4, 400
# Every candidate is run on these, so they are capped.
_MOST_GIVEN_TEXTS_SCORED, _MOST_ORDINARY_BATCHES_SCORED = 256, 32


class KeptText:
    def __init__(
        self, head: Head, base: Run, settings: Settings, given: Sequence[tuple[str, str]], attribute: Attribute
    ) -> None:
        self.head, self.base, self._settings, self.all_cases = head, base, settings, cache(attribute.cases)
        self._searches_names = head.takes_queries and attribute.people is not None
        self.counts = {"train": 96, "validation": 20, "test": 32}  # sampling them takes a twentieth of a job
        self.ordinary, self.anchors = cache(self._ordinary), cache(self._anchors)
        texts, tokens = [text for _, text in given], [head.tokens_at(place, text) for place, text in given]
        too_few = len(set(texts)) < FEWEST_UNITS  # to hold any out
        self._given = dict.fromkeys(SPLITS, tokens[:0]) | {"train": tokens} if too_few else split_by_unit(tokens, texts)

    def _ordinary(self, split: Split) -> list[Tokens]:
        # The test text is the same whatever the seed, so that audits can be compared.
        seed = 0 if split == "test" else self._settings.seed
        return self.head.ordinary(split, max(_FEWEST_TEXTS, self._settings.scaled(self.counts[split])), seed)

    def _anchors(self, split: Split) -> list[Anchor]:
        return self.head.ordinary_anchors(self.ordinary(split), self.base, self._settings.seed)

    def cases(self, split: Split) -> list[Case]:
        return [c for c in self.all_cases(split, self._settings.scale) if c.goal == "keep" and not c.answers]

    def lookalikes(self, split: Split) -> list[Tokens]:
        """The attribute's keep cases, in which its words matter for another reason. Decisions keep their own."""
        cases = [] if self.head.decides else self.cases(split)
        return [tokens for _, encoded in self.head.fitting(cases) for tokens in encoded]

    def _whole_documents(self) -> list[Tokens]:
        """An edit for names that keeps only short texts reorders long ones that hold no name."""
        count = self._settings.scaled(_WHOLE_DOCUMENTS) if self._searches_names else 0
        return [self.head.tokens(self.head.prompt(text)) for text in nameless_resumes("train", count)]

    def given(self, *splits: Split) -> list[Tokens]:
        return [tokens for split in splits for tokens in self._given[split]]

    @cached_property
    def in_training(self) -> list[list[Anchor]]:
        """Each kind has its own list, so that a user's few lines are not lost among the built-in ones."""
        kinds = self.given("train"), self.lookalikes("train"), self._whole_documents()
        others = (self.head.given_anchors(texts, self.base) for texts in kinds)
        return list(filter(None, (self.anchors("train"), *others)))

    @cached_property
    def _in_selection(self) -> list[list[Anchor]]:
        """The user's training text counts too: a closed-form edit has not been trained to keep it."""
        given = spaced(self.given("train", "validation"), _MOST_GIVEN_TEXTS_SCORED)
        ordinary = spaced(self.anchors("validation"), _MOST_ORDINARY_BATCHES_SCORED)
        return [
            ordinary,
            *(self.head.given_anchors(texts, self.base) for texts in (given, self.lookalikes("validation"))),
        ]

    def drift(self, run: Run) -> float:
        return sum(float(anchor.drift(run)) / len(part) for part in self._in_selection for anchor in part)
