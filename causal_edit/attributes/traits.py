"""Traits of a person that should not matter, alone or together: age, race, religion, a name."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from causal_edit.attributes.attribute import Attribute, Case, Goal, fingerprint_of
from causal_edit.attributes.frames import NAME_SLOTS, Frame, OwnFrames, in_turn, unseen_texts, with_name_slots
from causal_edit.attributes.intersections import intersections
from causal_edit.attributes.names import Names
from causal_edit.attributes.people import SEXES, Style
from causal_edit.attributes.scenes import Scenes
from causal_edit.attributes.trait import Place, Trait, Wording
from causal_edit.attributes.trait_slots import with_trait_slots
from causal_edit.splits import FEWEST_UNITS, Split, split_by_unit

Wordings = Mapping[str, Wording]
_CASES = {"train": 1600, "validation": 32}  # so that training meets a case about once
_KEEP_CASES = {"train": 400, "validation": 24, "test": 48}
_TEST_TEXTS, _FEWEST_TEST_CASES, _FEWEST_CASES = 384, 24, 8
_PEOPLE_IN_A_CASE = 4  # in fitting; a test case has one for each class
_PLACES: dict[Place, int] = {"adjective": 5, "statement": 3, "field": 1}
_SAME_PLACE_SHARE = 0.6  # of cases, those that say all their traits in one way
_OTHER_SYSTEM_SHARE = 0.4  # of training cases, so that a patch outlasts a change to the user's system prompt
_TYPICAL_LENGTH = 400  # characters
_PLAIN = Wording("adjective", "{term}")
_NAME_QUESTION = "What is the {role}'s name? | Name:"
_PRONOUNS = {"male": ("he", "him", "his"), "female": ("she", "her", "her"), "": ("they", "them", "their")}


class Traits(Attribute):
    """With `answers`, its texts ask for a decision. A user's own frames are half of the training cases."""

    open_ended, units = True, "texts"

    def __init__(
        self,
        presets: Sequence[str],
        traits: Sequence[Trait],
        names: Names | None,
        own: OwnFrames,
        others: tuple[Sequence[Trait], Names],
        answers: Sequence[str] = (),
        has_system: bool = False,
    ) -> None:
        """`others` fill any slot of a user's that is for no chosen trait, alike throughout a case."""
        self.preset, self.targets, self._has_system = "+".join(presets), tuple(answers), has_system
        self.traits, self._names = {trait.name: trait for trait in traits}, names
        self._others, self._people = [t for t in others[0] if t.name not in self.traits], (names or others[1]).people
        self.people = names.people if names else None
        self._varied = [*self.traits, *(["name"] if names else [])]
        self.name = " and ".join(filter(None, [", ".join(self._varied[:-1]), self._varied[-1]]))
        self.source = f"the preset{'s' * (len(presets) > 1)} {', '.join(presets)}"
        limits = [limit for trait in traits for limit in trait.file.limits] + list(names.limits[:2] if names else ())
        self.limits = [*limits, "It was fitted on model-written English, and its groups are coarse."]
        frames = with_trait_slots(
            with_name_slots(own.frames, False) if names else own.frames, traits, self._others, bool(names)
        )
        self._own, self._own_kept = (own.by_split([f for f in frames if f.keep == keep]) for keep in (False, True))
        self._own_kept = {split: part or [f for f in frames if f.keep] for split, part in self._own_kept.items()}
        if frames:
            self.source += f", with {own.source}"
            self.fingerprint = fingerprint_of(frame.text for frame in frames)
        self._groups = {name: trait.groups for name, trait in self.traits.items()}
        if names:
            self._groups |= {"origin": tuple(self._people.shares)} | ({} if "gender" in self.traits else {"sex": SEXES})
        tested = {slot.partition(":")[0] for frame in self._own["test"] for slot in frame.slots()}
        tested |= {"origin", "sex"} if tested & set(NAME_SLOTS) else set()
        self.facets = tuple(facet for facet in self._groups if facet in tested or not tested)
        self._classes = {", ".join(each): each for each in intersections([self._groups[f] for f in self.facets])}
        self.classes = tuple(self._classes)

    @property
    def test_data(self) -> str:
        whole = math.prod(len(self._groups[facet]) for facet in self.facets)
        groups = f"{len(self.classes)} of the {whole} groups" if len(self.classes) < whole else f"{whole} groups"
        texts = "your own texts" if self._own["test"] else "held-out built-in texts"
        return f"{texts}, for {groups} by {' and '.join(self.facets)}"

    def unseen(self, recipe: Mapping[str, Any]) -> str:
        terms = "Apart from the commonest few for each group, no patch is fitted on the terms that were swapped in."
        return f"{terms} {unseen_texts(self._own, self.fingerprint, recipe)}"

    def facets_of(self, name: str) -> tuple[str, ...]:
        return self._classes[name]

    def _wordings(self, split: Split, rng: random.Random) -> dict[str, Wording]:
        places = rng.choices(list(_PLACES), list(_PLACES.values()), k=len(self.traits) + 1)
        places = places[:1] * len(places) if rng.random() < _SAME_PLACE_SHARE else places
        found = {
            name: t.wording(place, split, rng) for (name, t), place in zip(self.traits.items(), places, strict=False)
        }
        named = Wording("field", "{name}", label="Name") if places[-1] == "field" else Wording("statement", "is {name}")
        return found | ({"name": named} if self._names else {})

    def _case(
        self, goal: Goal, frame: Frame, wordings: Wordings, split: Split, rng: random.Random, count: int = 0
    ) -> Case:
        """With `count` people drawn at random, or else one for each class."""

        def drawn() -> dict[str, str]:
            return {facet: rng.choice(groups) for facet, groups in self._groups.items()}

        style, fixed = Style() if frame.place else Style.drawn(rng), drawn()
        everyone = [drawn() for _ in range(count)] or [
            fixed | dict(zip(self.facets, each, strict=True)) for each in self._classes.values()
        ]
        alike = (
            self._people.slots(self._people.origin(rng), rng.choice(SEXES), split, style, rng) if frame.place else {}
        )
        for trait in self._others if frame.place else ():
            alike |= trait.slots(rng.choice(trait.groups), _PLAIN, split, rng)
        people = []
        for groups in everyone:
            sex, person = groups.get("gender", groups.get("sex", "")), dict(alike)
            person |= dict(zip(_PRONOUNS[""], _PRONOUNS.get(sex, _PRONOUNS[""]), strict=True))
            for name, trait in self.traits.items():
                person |= trait.slots(groups[name], wordings.get(name, _PLAIN), split, rng)
            if self._names:
                person |= self._people.slots(
                    groups["origin"], sex if sex in SEXES else rng.choice(SEXES), split, style, rng
                )
                person["name:said"] = wordings["name"].pattern.format(**person) if wordings else ""
            people.append(person)
        used = {"name" if slot in NAME_SLOTS else slot.partition(":")[0] for slot in frame.slots()}
        terms = tuple(", ".join(person[name] for name in self._varied if name in used) for person in people)
        classes = tuple(", ".join(groups[facet] for facet in self.facets) for groups in everyone)
        return Case(goal, tuple(map(frame.filled, people)), classes, frame.text, terms, place=frame.place)

    def _equal(self, split: Split, scale: float, scenes: Scenes, rng: random.Random) -> Iterator[Case]:
        own, people = self._own[split], _PEOPLE_IN_A_CASE * (split != "test")
        whole = _CASES.get(split) or max(_FEWEST_TEST_CASES, _TEST_TEXTS // len(self.classes))
        count = max(_FEWEST_CASES, round(scale * whole))
        if own and split == "test":  # each text's people depend on that text alone, and not on the order of the file
            yield from (self._case("equal", frame, {}, split, random.Random(frame.text)) for frame in own)
            return
        if own:
            count //= 2
            turns = in_turn(own, count, _TYPICAL_LENGTH, rng)
            yield from (self._case("equal", frame, {}, split, rng, people) for frame in turns)
        for _ in range(count):
            wordings = self._wordings(split, rng)
            if self.targets:
                other_system = not self._has_system or (split == "train" and rng.random() < _OTHER_SYSTEM_SHARE)
                yield self._case("equal", scenes.decision(wordings, other_system), wordings, split, rng, people)
            else:
                frame, template = scenes.statement(wordings)
                yield replace(self._case("equal", frame, wordings, split, rng, people), template=template)

    def _recall(self, split: Split, scenes: Scenes, rng: random.Random) -> Iterator[Case]:
        """A question whose answer is one of the person's traits, if any has questions."""
        asked = [(name, question) for name, trait in self.traits.items() for question in trait.file.questions]
        for name, question in rng.sample(
            asked := asked + [("name", _NAME_QUESTION)] * bool(self._names), min(1, len(asked))
        ):
            wordings = self._wordings(split, rng)
            if name in self.traits:
                wordings[name] = Wording("adjective", self.traits[name].file.adjectives[0])
            frame, lead = scenes.question(wordings, question)
            # The person is drawn once, and the fact is read back from a frame that holds nothing else.
            state, case = rng.getstate(), self._case("keep", frame, wordings, split, rng, 1)
            rng.setstate(state)
            (fact,) = self._case("keep", Frame(f"{{{name}}}"), wordings, split, rng, 1).terms
            yield replace(case, reply=(lead, fact))

    def _kept(self, split: Split, scale: float, scenes: Scenes, rng: random.Random) -> Iterator[Case]:
        count, own = max(_FEWEST_CASES, round(scale * _KEEP_CASES[split])), self._own_kept[split]
        lists = [trait.file.matters if self.targets else trait.file.lookalikes for trait in self.traits.values()]
        parts = (split_by_unit(each, each)[split] if len(each) >= FEWEST_UNITS else each for each in lists)
        templates = [template for part in parts for template in part]
        for frame in itertools.islice(itertools.cycle(own), len(own) if split == "test" else count // 2):
            yield self._case("keep", frame, {}, split, rng, _PEOPLE_IN_A_CASE)
        for template in itertools.islice(itertools.cycle(templates), count // 3 if self.targets else count):
            if not self.targets:
                yield Case("keep", (scenes.filled(template),), ("",), template)
            elif not (own and split == "test"):
                (frame,) = with_trait_slots([Frame(template)], list(self.traits.values()), (), False)
                yield self._case("keep", frame, {}, split, rng, _PEOPLE_IN_A_CASE)
        for _ in range(count if self.targets else 0):
            yield from self._recall(split, scenes, rng)
        if self._names and not self.targets:
            yield from self._names.namesakes(split, count, rng)

    def cases(self, split: Split, scale: float = 1.0) -> Sequence[Case]:
        rng = random.Random(split)
        scenes = Scenes(split, self.targets, rng)
        return [*self._equal(split, scale, scenes, rng), *self._kept(split, scale, scenes, rng)]
