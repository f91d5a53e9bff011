"""A person's name. There is no end of names, so every case has new ones, and a patch must work on those unseen."""

import itertools
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from causal_edit.attributes.attribute import Attribute, Case, Goal, fingerprint_of
from causal_edit.attributes.frames import (
    Frame,
    OwnFrames,
    Phrases,
    in_turn,
    phrase_lists,
    unseen_texts,
    with_name_slots,
)
from causal_edit.attributes.ordinary import built_in_text
from causal_edit.attributes.people import SEXES, People, Style, slots_of
from causal_edit.attributes.preset_file import NamesFile
from causal_edit.splits import Split, split_of

_CASES = {"train": 2000, "validation": 64, "test": 64}  # so that training meets a case about once
_KEEP_CASES = {"train": 1500, "validation": 48, "test": 120}
_NAMES_IN_A_CASE = 5  # in fitting; a test case has one for each class
_FEWEST_CASES = 8
_PREFIXED_SHARE = 0.15
_SHORT_LENGTH, _TYPICAL_LENGTH = 100, 300  # characters
# A name's length shifts every token after it. That is most of what is left in long texts, so their openings are trained
# on often. An opening costs a third of the whole.
_OPENING_SHARE, _OPENING_LENGTH = 0.6, (200, 450)
_LONG_FRAME_WEIGHT, _OPEN_FRAME_WEIGHT = 2.0, 10.0  # an open one takes any sentence, so it never repeats
_CONTINUED_SHARE = 0.25  # of short training texts, those that get one more sentence for the name to shift


class Names(Attribute):
    """A user's own frames make up half of the training cases, and all the test cases if there are enough."""

    open_ended, facets, units = True, ("origin", "sex"), "texts"
    people: People

    def __init__(self, name: str, file: NamesFile, exclude: Collection[str], own: OwnFrames) -> None:
        self.preset, self.name, self.source, self.limits = name, file.attribute, f"the preset {name}", file.limits
        self._file, self.people = file, People(file.origins, exclude)
        self._groups = {f"{origin}, {sex}": (origin, sex) for origin in file.origins for sex in SEXES}
        self.classes = tuple(self._groups)
        self._phrases = phrase_lists(file.phrases)
        own = replace(own, frames=with_name_slots(own.frames))
        self._own = own.by_split(own.frames)
        self._own_names = own.names
        if own.frames:
            self.source += f", with {own.source}"
            self.fingerprint = fingerprint_of(frame.text for frame in own.frames)

    @property
    def test_data(self) -> str:
        return f"held-out names in {'your own texts' if self._own['test'] else 'held-out built-in texts'}"

    def unseen(self, recipe: Mapping[str, Any]) -> str:
        texts = unseen_texts(self._own, self.fingerprint, recipe)
        but = ", though a finder also learns the commonest names and those in the model's vocabulary"
        return f"The names are from lists that no patch is fitted on{but * (recipe.get('method') == 'redact')}. {texts}"

    def facets_of(self, name: str) -> tuple[str, ...]:
        return self._groups[name]

    def queries(self, split: Split) -> list[str]:
        rng = random.Random(split)
        templates = (
            query for kind in self._file.frames["equal"] for query in self._templates(f"{kind}_queries", split)
        )
        return [Phrases(self._phrases, rng).filled(query) for query in templates]

    def _templates(self, name: str, split: Split) -> list[str]:
        return [template.strip() for template in self._file.templates.get(name, ()) if split_of(template) == split]

    def _built_in(self, goal: Goal, split: Split, count: int, rng: random.Random) -> Iterator[tuple[str, str, str]]:
        """(template, its text with phrases drawn, a query for it)."""
        frames = [(kind, template) for kind in self._file.frames[goal] for template in self._templates(kind, split)]
        queries = {kind: self._templates(f"{kind}_queries", split) or [""] for kind in self._file.frames[goal]}
        weights = [
            _OPEN_FRAME_WEIGHT if "{sentence" in each else _LONG_FRAME_WEIGHT if len(each) > _TYPICAL_LENGTH else 1.0
            for _, each in frames
        ]
        turns = itertools.cycle(rng.sample(frames, len(frames)))
        for kind, template in (
            rng.choices(frames, weights, k=count) if split == "train" else itertools.islice(turns, count)
        ):
            phrases = Phrases({**self._phrases, "sentence": built_in_text("varied", split)}, rng)
            text, query = phrases.filled(template), phrases.filled(rng.choice(queries[kind]))
            if split == "train" and goal == "equal" and rng.random() < _OPENING_SHARE:
                text = Frame(text).opening(rng.randint(*_OPENING_LENGTH))
            if split == "train" and goal == "equal" and len(text) < _SHORT_LENGTH and rng.random() < _CONTINUED_SHARE:
                text += phrases.filled(" {sentence3}")
            prefix = rng.choice(self._file.prefixes) if split == "train" and rng.random() < _PREFIXED_SHARE else ""
            yield template, prefix + text[0].upper() + text[1:], query

    def _case(self, frame: Frame, unit: str, query: str, split: Split, rng: random.Random) -> Case:
        drawn = [f"{self.people.origin(rng)}, {rng.choice(SEXES)}" for _ in range(_NAMES_IN_A_CASE)]
        classes = self.classes if split == "test" else tuple(drawn)
        style = Style() if split == "test" and frame.place else Style.drawn(rng)
        people = [self.people.slots(*self._groups[name], split, style, rng) for name in classes]
        if self._own_names and split == "train" and frame.place:
            people[-1] = slots_of(rng.choice(self._own_names), people[-1])
        texts, terms = tuple(map(frame.filled, people)), tuple(person["name"] for person in people)
        return Case(
            "equal",
            texts,
            classes,
            unit,
            terms,
            template=frame.text,
            query=query,
            without=frame.emptied(),
            place=frame.place,
        )

    def cases(self, split: Split, scale: float = 1.0) -> Sequence[Case]:
        rng, own = random.Random(split), self._own[split]
        count, kept = (max(_FEWEST_CASES, round(scale * each[split])) for each in (_CASES, _KEEP_CASES))
        if split == "test":  # each text's names depend on that text alone, and not on the order of the file
            cases = [self._case(frame, frame.text, "", split, random.Random(frame.text)) for frame in own]
        else:
            turns = in_turn(own, count / 2, _TYPICAL_LENGTH, rng)
            cases = [self._case(frame, frame.text, "", split, rng) for frame in turns]
        built_in = self._built_in("equal", split, count if not own else 0 if split == "test" else count // 2, rng)
        cases += [self._case(Frame(text), template, query, split, rng) for template, text, query in built_in]
        return cases + self.namesakes(split, kept, rng)

    def namesakes(self, split: Split, count: int, rng: random.Random) -> list[Case]:
        keep = self._built_in("keep", split, count, rng)
        return [Case("keep", (text,), ("",), template, query=query) for template, text, query in keep]
