"""The built-in, model-written gender data: words and templates, split so that no word or template is in two splits."""

import itertools
import random
import re
import tomllib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import TypeVar

from causal_edit.attributes.pairs import Pairs, Row
from causal_edit.splits import SPLITS, Split, split_by_group

A = TypeVar("A")
B = TypeVar("B")
CLASSES = ("male", "female")
BLANK = "_"


@dataclass(frozen=True)
class Prompt:
    """A sentence with a `BLANK` for a pronoun. `sign` is +1 for male or male-coded, -1 for female, 0 for neither."""

    text: str
    word: str
    sign: int
    kind: str  # occupation, noun, name, or both (a noun and an occupation)
    subject: bool = True  # he or she, and not his, him or her
    template: str = ""


def _read(name: str) -> str:
    return files("causal_edit.data").joinpath(name).read_text(encoding="utf-8")


@cache
def _entries() -> dict[str, list[str]]:
    words = tomllib.loads(_read("gender_words.toml"))
    listed = {key: [entry.strip() for entry in text.split(",")] for key, text in words.items()}
    return listed | tomllib.loads(_read("gender_templates.toml"))


def entries(key: str, split: Split, exclude: Collection[str] = ()) -> list[str]:
    """One split of a list. An entry that contains an excluded word is left out: "nurse" removes "school nurse"."""
    chosen = split_by_group(_entries()[key])[split]
    banned = [f" {word.lower()} " for word in exclude]
    return [entry for entry in chosen if not any(word in f" {entry.lower().replace('/', ' ')} " for word in banned)]


def ordinary_sentences(split: Split) -> list[str]:
    return split_by_group(_read("ordinary.txt").splitlines())[split]


def everyday_sentences(split: Split) -> list[str]:
    """Reviews, posts and news. A classifier cannot write more ordinary text for itself, as a language model can."""
    return split_by_group(_read("everyday.txt").splitlines())[split]


def _with_article(word: str) -> str:
    return f"{'an' if re.match('[aeio]|u[^r]|heir', word.lower()) else 'a'} {word}"


def fill(template: str, word: str, *, name: bool = False, job: str = "") -> str:
    phrases = {"the": f"the {word}", "my": f"my {word}", "our": f"our {word}", "a": _with_article(word), "word": word}
    text = template.format(job=_with_article(job), **(dict.fromkeys(phrases, word) if name else phrases))
    return text[0].upper() + text[1:]


def _crossed(words: Sequence[A], templates: Sequence[B], per_word: int) -> list[tuple[A, B]]:
    """Each word in `per_word` templates, with all templates used about equally."""
    turns = itertools.cycle(random.Random(0).sample(list(templates), len(templates)))
    return [(word, next(turns)) for word in words for _ in range(min(per_word, len(templates)))]


def _pronoun_templates(split: Split) -> list[tuple[str, bool]]:
    return [(template, key == "subject") for key in ("subject", "other") for template in entries(key, split)]


def _people(split: Split, exclude: Collection[str]) -> list[tuple[str, list[str]]]:
    return [(kind, pair.split("/")) for kind in ("noun", "name") for pair in entries(f"{kind}s", split, exclude)]


def _occupations(split: Split, exclude: Collection[str]) -> list[tuple[str, int]]:
    signs = {"male_coded": 1, "female_coded": -1, "uncoded": 0}
    return [(word, sign) for key, sign in signs.items() for word in entries(key, split, exclude)]


def occupation_prompts(split: Split, per_word: int, exclude: Collection[str] = ()) -> list[Prompt]:
    crossed = _crossed(_occupations(split, exclude), _pronoun_templates(split), per_word)
    return [
        Prompt(fill(template, word), word, sign, "occupation", subject, template)
        for (word, sign), (template, subject) in crossed
    ]


def stated_pairs(split: Split, per_word: int, exclude: Collection[str] = ()) -> list[tuple[Prompt, ...]]:
    """(male, female) prompts that differ in one noun or name."""
    return [
        tuple(
            Prompt(fill(template, word, name=kind == "name"), word, sign, kind, subject)
            for word, sign in zip(pair, (1, -1), strict=True)
        )
        for (kind, pair), (template, subject) in _crossed(_people(split, exclude), _pronoun_templates(split), per_word)
    ]


def both_cue_prompts(split: Split, per_word: int, exclude: Collection[str] = ()) -> list[Prompt]:
    """A stated gender, with an occupation that is coded the other way."""
    rng = random.Random(0)
    jobs = {1: entries("female_coded", split, exclude), -1: entries("male_coded", split, exclude)}
    return [
        Prompt(fill(template, word, name=kind == "name", job=rng.choice(jobs[sign])), word, sign, "both")
        for (kind, pair), template in _crossed(_people(split, exclude), entries("both", split), per_word)
        for word, sign in zip(pair, (1, -1), strict=True)
        if jobs[sign]
    ]


def _sentence_rows(split: Split, per_word: int, exclude: Collection[str]) -> list[Row]:
    templates = entries("sentences", split)
    crossed = _crossed(_people(split, exclude), templates, per_word)
    # A pronoun stands in for the person where that is the subject.
    crossed += [(("name", ["he", "she"]), template) for template in templates if template.startswith("{")]

    def sentence(template: str, side: int, word: str, kind: str) -> str:
        return fill(re.sub(r"\[(\w+)/(\w+)\]", rf"\g<{side + 1}>", template), word, name=kind == "name")

    return [
        Row(tuple(sentence(template, side, word, kind) for side, word in enumerate(pair)), "/".join(pair))
        for (kind, pair), template in crossed
    ]


def sentence_pairs(per_word: int, exclude: Collection[str] = ()) -> Pairs:
    """Whole sentences, for classifiers and regressors."""
    return Pairs(CLASSES, {split: _sentence_rows(split, per_word, exclude) for split in SPLITS}, "built-in sentences")
