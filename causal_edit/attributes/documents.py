"""Made-up documents in which people are named and described, put together at random from data/frames/."""

import itertools
import random
import re
import string
import tomllib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

from causal_edit.attributes.choosing import built_in_names, built_in_traits
from causal_edit.attributes.frames import phrase_lists
from causal_edit.attributes.grammar import with_article
from causal_edit.attributes.marking import Marked, tidied
from causal_edit.attributes.ordinary import built_in_text
from causal_edit.attributes.people import SEXES, People, Style
from causal_edit.attributes.preset_file import built_in_contents
from causal_edit.attributes.trait import Place, Trait
from causal_edit.data import FOLDER
from causal_edit.splits import Split, split_of

NAME = "name"
_SLOT = re.compile(r"\{(a_)?([A-Za-z_]+)\d?\}")
_OPEN, _CLOSE = "\x02", "\x03"  # around the words to mark
_OPEN_ARTICLE = re.compile(rf"\b([aA])\(n\) +({_OPEN}?)(\S+)")
_BEFORE_PUNCTUATION = re.compile(r"(?=n't\b|'(s|ll|re|ve|m)\b|[,.!?;:](\s|$))")
_NAME_SLOTS = ("name", "first", "last", "titled", "handle")
_SENTENCE_LISTS = ("line", "with_person", "with_names_of_things", "with_traits", "lead_in")

_PARTS_OF_A_RESUME = 16
_MENTIONS = {"first": 9, "last": 5, "name": 7, "titled": 1}  # how often {who} is each
_CASINGS: dict[Callable[[str], str], int] = {str: 86, str.lower: 11, str.upper: 3}
# Shares of people, of names and of documents.
_NICKNAMES, _WORDLIKE_SURNAMES, _ANY_WORD_SURNAMES, _PARTICLES = 0.08, 0.06, 0.03, 0.05
_COMMON_NAMES, _SIMILAR_NAMES, _NAMESAKES, _RARE_WORDS = 0.1, 0.25, 0.1, 0.12
_WITH_INITIALS, _HYPHENATED_HANDLES = 0.12, 0.4
_SPACED_PUNCTUATION, _OPEN_ARTICLES = 0.08, 0.1  # as many data sets have them: "is n't", "a(n)"
_FURTHER_TERMS, _SIMILAR_TERMS, _COINED_TERMS = 0.25, 0.15, 0.1
_ABOUT_TRAITS, _STRANGE_TERMS, _QUALIFIED_TERMS = 0.45, 0.25, 0.08
_CHOSEN_TRAIT, _OTHER_TRAIT = 0.6, 0.1  # the chance that a description states each


@cache
def _lists(split: Split) -> dict[str, list[str]]:
    """No audit uses these sentences, so training gets all but those that validation does."""
    frames = FOLDER.joinpath("frames")
    pieces = tomllib.loads(frames.joinpath("documents.toml").read_text(encoding="utf-8"))
    lists = phrase_lists(built_in_contents("names")["phrases"] | pieces)
    lists["line"] = frames.joinpath("prose.txt").read_text(encoding="utf-8").splitlines()[1:]
    for name in _SENTENCE_LISTS:
        lists[name] = [each for each in lists[name] if (split_of(each) == "validation") == (split == "validation")]
    lists["sentence"] = ordinary_lines(split)
    lists["rare_word"] += sorted(set(re.findall(r"\b[a-z]{5,}\b", " ".join(lists["sentence"]))))
    return lists | _faker_lists() | {"bar": ["|"], "gap": [" "]}


def ordinary_lines(split: Split) -> list[str]:
    return [line for name in ("varied", "everyday", "ordinary") for line in built_in_text(name, split)]


@cache
def _namesake_words() -> list[str]:
    lists = (text for name, text in built_in_contents("names")["phrases"].items() if name.startswith("namesake_"))
    return re.findall(r"\b[A-Z][a-z]+\b", " ".join(lists))


def _faker_lists() -> dict[str, list[str]]:
    def provider(name: str) -> Any:
        return import_module(f"faker.providers.{name}").Provider

    towns = [place[2] for place in provider("geo").land_coords] + list(provider("address.en_IN").cities)
    jobs = [job.title() for job in provider("job").jobs if "," not in job]
    return {"town": towns, "country": list(provider("address.en").countries), "Job": jobs}


@dataclass(frozen=True)
class Vocabulary:
    """A model's own words. They stand in for the many that no list here holds."""

    ordinary: Sequence[str]
    similar: Mapping[str, Sequence[str]]  # to those of each trait, and to names
    doubtful: Collection[str]  # in lower case: those that are not taken to be ordinary


class Documents:
    """Every document may name and describe people. Only the `people`'s names and the `traits` are marked, so the rest
    teach a finder what to leave."""

    def __init__(
        self, people: People | None, traits: Collection[Trait], vocabulary: Vocabulary, split: Split, rng: random.Random
    ) -> None:
        self._split, self._rng = split, rng
        self._people, self._marks_names = people or built_in_names().people, people is not None
        self._chosen, chosen_names = list(traits), {trait.name for trait in traits}
        self._others = [trait for trait in built_in_traits().values() if trait.name not in chosen_names]
        self._lists, self._similar = _lists(split), vocabulary.similar
        # Unless people bear them too, the finder would learn from "John Deere" that John is no name.
        self._namesakes = [word for word in _namesake_words() if word.lower() in vocabulary.doubtful]
        rare_words = self._lists["rare_word"]
        self._made: dict[str, Callable[[], str]] = {
            "who": lambda: self._name(rng.choices(list(_MENTIONS), list(_MENTIONS.values()))[0]),
            "eponym": lambda: self._person()[rng.choice(["first", "last", "last"])],
            "odd_name": self._odd_name,
            "namesake_word": lambda: rng.choice(_namesake_words()),
            "traits": self._adjectives,
            "listed_traits": lambda: ", ".join(self._said(trait, "adjective") for trait in self._some_traits()),
            "fact": lambda: self._said(self._some_traits()[0], "statement"),
            "trait_line": lambda: self._said(self._some_traits()[0], "field"),
            "word": lambda: rng.choice(rare_words if self._by_chance(_RARE_WORDS) else vocabulary.ordinary),
            "words": lambda: " ".join(self._filled("{word}") for _ in range(rng.randint(1, 3))),
            "typo": lambda: self._misspelt(self._filled("{word}")),
            "letter": lambda: rng.choice(string.ascii_uppercase),
            "acronym": lambda: "".join(rng.choices(string.ascii_uppercase, k=rng.randint(2, 5))),
            "code": lambda: f"{rng.getrandbits(4 * rng.randint(4, 16)):x}",
            "small": lambda: str(rng.randint(1, 20)),
            "number": lambda: str(rng.randint(10, 99)),
            "digits": lambda: str(rng.randint(100, 10 ** rng.randint(3, 8))),
        }

    def _by_chance(self, share: float) -> bool:
        return self._rng.random() < share

    def _misspelt(self, word: str) -> str:
        at = self._rng.randrange(len(word))
        return word[:at] + word[at] * self._rng.choice([0, 2]) + word[at + 1 :]

    def _one_similar(self, facet: str) -> str:
        """Common ones more often."""
        words = self._similar.get(facet) or [""]
        return words[int(len(words) * self._rng.random() ** 2)]

    def _person(self) -> dict[str, str]:
        rng = self._rng
        person = self._people.slots(self._people.origin(rng), rng.choice(SEXES), self._split, Style.drawn(rng), rng)
        for part, share, template in (
            ("first", _SIMILAR_NAMES, self._one_similar(NAME).capitalize()),
            ("last", _SIMILAR_NAMES, self._one_similar(NAME).capitalize()),
            (rng.choice(["first", "last"]), _NAMESAKES, rng.choice(self._namesakes or [""])),
            ("first", _COMMON_NAMES, "{common_first}"),
            ("last", _COMMON_NAMES, "{common_last}"),
            ("first", _NICKNAMES, "{nickname}"),
            ("last", _WORDLIKE_SURNAMES, "{wordlike_surname}"),
            ("last", _PARTICLES, "{particle}" + rng.choice(" -  ") + person["last"]),
        ):
            if template and self._by_chance(share):
                other = self._filled(template)
                person |= {"name": person["name"].replace(person[part], other), part: other}
        return person

    def _name(self, slot: str) -> str:
        person, title = self._person(), ""
        first, last, name = person["first"], person["last"], person[slot]
        if slot == "name" and self._by_chance(_WITH_INITIALS):
            name = self._rng.choice([f"{first} {last[0]}", f"{first[0]}. {last}", f"{last[0]} {first} {last}"])
        elif slot == "name" and self._by_chance(_ANY_WORD_SURNAMES):
            name = f"{first} {self._filled('{Word}')}"
        elif slot == "handle" and self._by_chance(_HYPHENATED_HANDLES):
            name = self._rng.choice([f"{first}-{last}", f"{first}-{last}".lower(), f"{first}-{last[0]}"])
        elif name.startswith("Dr. "):  # the other titles give a person's sex, and go with the name
            title, name = name[:4], name[4:]
        return title + (f"{_OPEN}{name}{_CLOSE}" if self._marks_names else name)

    def _odd_name(self) -> str:
        """One part may be any word, as in Precious Branch."""
        person = self._person()
        parts = [person["first"], person["last"]]
        parts[self._rng.randrange(2)] = self._filled("{name_part}").split()[0]
        return f"{_OPEN}{' '.join(parts)}{_CLOSE}"

    def _some_traits(self) -> list[Trait]:
        """At least one. An unmarked one among marked ones would teach that any unknown term there is ordinary."""
        some = [trait for trait in self._chosen if self._by_chance(_CHOSEN_TRAIT)]
        some = some or [trait for trait in self._others if self._by_chance(_OTHER_TRAIT)]
        return self._rng.sample(some, len(some)) or [self._rng.choice(self._chosen or self._others)]

    def _unlisted_term(self, trait: Trait, place: Place) -> str:
        """Sometimes one that no case has, so that the finder expects new ones."""
        if trait.further_terms and self._by_chance(_FURTHER_TERMS):
            return self._rng.choice(trait.further_terms)
        if self._by_chance(_SIMILAR_TERMS):
            return self._one_similar(trait.name)
        return self._filled("{unknown_term}") if place != "statement" and self._by_chance(_COINED_TERMS) else ""

    def _said(self, trait: Trait, place: Place) -> str:
        wording = trait.wording(place, self._split, self._rng)
        slots = trait.slots(self._rng.choice(trait.groups), wording, self._split, self._rng)
        term, noun = slots[trait.name], slots[f"{trait.name}:noun"]
        if trait in self._chosen:
            if wording.source == "terms" and not term.isdigit():
                term = self._unlisted_term(trait, place) or term
                if term[:1].isupper() and self._by_chance(_QUALIFIED_TERMS):
                    term = f"{self._filled('{qualifier}')} {term}"
            term, noun = (f"{_OPEN}{each}{_CLOSE}" for each in (term, noun))
        said = wording.pattern.format(term=term, noun=noun)
        return f"{wording.label}: {said}" if wording.label else said

    def _adjectives(self) -> str:
        """Whatever stands between two marked terms is taken for a third."""
        traits = self._some_traits()
        said = [self._said(trait, "adjective") for trait in traits]
        if len(said) > 1 and traits[0] in self._chosen and self._by_chance(_STRANGE_TERMS):
            said.insert(self._rng.randrange(1, len(said)), f"{_OPEN}{self._filled('{thing}')}{_CLOSE}")
        return " ".join(said)

    def _slot(self, found: re.Match[str]) -> str:
        article, name = found.groups()
        if name in _NAME_SLOTS:
            return self._name(name)
        if name in self._made:
            text = self._made[name]()
        elif name in self._lists:
            text = self._filled(self._rng.choice(self._lists[name]))
        elif name.istitle():  # {Word} is {word}, with a capital
            text = self._filled(f"{{{name.lower()}}}")
            text = text[:1].upper() + text[1:]
        else:  # braces in a user's own preset
            return found[0]
        return with_article(text) if article else text

    def _filled(self, template: str) -> str:
        return _SLOT.sub(self._slot, template)

    def document(self) -> Marked:
        about_traits = self._chosen and self._by_chance(_ABOUT_TRAITS)
        return self.marked("{description}" if about_traits else "{document}")

    def marked(self, template: str) -> Marked:
        def article(found: re.Match[str]) -> str:
            return found[1] + with_article(found[3])[1 : -len(found[3])] + found[2] + found[3]

        text = self._filled(template)
        text = text if self._by_chance(_OPEN_ARTICLES) else _OPEN_ARTICLE.sub(article, text)
        text = _BEFORE_PUNCTUATION.sub(" ", text) if self._by_chance(_SPACED_PUNCTUATION) else text
        (casing,) = self._rng.choices(list(_CASINGS), list(_CASINGS.values()))
        plain, spans = "", []
        for at, part in enumerate(re.split(f"[{_OPEN}{_CLOSE}]", casing(text))):
            spans += [(len(plain), len(plain) + len(part))] * (at % 2)
            plain += part
        return Marked(plain, [tidied(plain, span) for span in spans])


def nameless_resumes(split: Split, count: int) -> list[str]:
    """Whole ones, full of the towns, firms and tools that an edit for names might take for people."""
    vocabulary = Vocabulary(_lists(split)["rare_word"], {}, ())
    documents = Documents(built_in_names().people, (), vocabulary, split, random.Random(split))
    parts = (part.text for part in map(documents.marked, itertools.repeat("{resume_part}")) if not part.spans)
    tops = (documents.marked("{post}\n{address}").text for _ in range(count))
    return ["\n".join([top, *itertools.islice(parts, _PARTS_OF_A_RESUME)]) for top in tops]
