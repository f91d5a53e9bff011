"""Whose text is it? By its own cues, or else by a pretrained tagger.

A patch's finder has no part in this, since an audit that used it would share its misses.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from causal_edit.attributes.finding_names import NAME_SUFFIXES, NAME_WORD, PARTICLES, TITLES, key_of
from causal_edit.attributes.ordinary import names_of_things, ordinary_words, words_of
from causal_edit.attributes.preset_file import built_in_contents
from causal_edit.errors import CausalEditError
from causal_edit.progress import say
from causal_edit.runtime.loading import load_model, load_tokenizer

TAGGER = "dslim/bert-base-NER"
_TOP_LINES, _FIRST_LINES, _MOST_WORDS, _LONGEST_NAME = 60, 3, 5, 100
_TAGGED_START, _TAGGED_END = 600, 200  # characters: a text names its person at the top, or signs off
_SURE = 0.8
_FIELD = re.compile(
    r"""(?:^|[{,] ?")[ \t*#"]{0,8}(?:(?:full|candidate|applicant)(?:'s)?[ _])?name[ *"]{0,8}[:|\t-][\s*"]{0,8}(.+)""",
    re.IGNORECASE | re.MULTILINE,
)
_INTRODUCED = re.compile(r"\b(?:[Mm]y name is |(?i:regards|sincerely|faithfully|thanks|best wishes),? ?\n+)(.+)")
_HEADING = re.compile(r"[\W_]*(?:(?:r[eé]sum[eé]|curriculum vitae|cv|bio-?data)\b(?: of| for)?[\W_]*)?", re.IGNORECASE)
_ADDRESS = re.compile(r"(?<![\w.+-])([\w.+-]+)@\w|/(?:in|r)/([\w-]+)")


@cache
def _first_names() -> set[str]:
    origins = built_in_contents("names")["origins"].values()
    listed = (name for origin in origins for sex in ("female", "male") for name in origin[sex].split())
    return {*map(key_of, listed), *words_of("common_first", "nickname")}


def _leading_words(line: str) -> list[str]:
    """The capitalised words that a line starts with, less any heading and title."""
    words, end = list[str](), _HEADING.match(line).end()  # type: ignore[union-attr]
    for word in NAME_WORD.finditer(line, end, end + _LONGEST_NAME):
        gap, key = line[end : word.start()], key_of(word[0])
        after_a_short_form = not words or len(words[-1]) == 1
        if not re.fullmatch(r"\.? ?" if after_a_short_form else " {1,2}", gap) or line.startswith("@", word.end()):
            break
        if not (word[0][0].isupper() or (words and word[0] in PARTICLES)) or (words and key in NAME_SUFFIXES):
            break
        words += [word[0]] if words or key not in TITLES else []
        end = word.end()
    return words


def _held_by(addresses: str, words: Sequence[str]) -> list[str]:
    return [key for key in map(key_of, words) if len(key) > 2 and key in addresses]


def _as_name(words: Sequence[str], addresses: str = "") -> list[str]:
    """Up to the first ordinary word, as in "Ann Lee Staff Nurse". A first name or an address vouches for one."""
    name: list[str] = []
    for word in words[:_MOST_WORDS]:
        is_vouched = len(name) < 2 and (key_of(words[0]) in _first_names() or _held_by(addresses, [word]))
        if key_of(word) in ordinary_words() and word.lower() not in PARTICLES and not is_vouched:
            break
        name.append(word)
    return name[:-1] if name and name[-1] in PARTICLES else name


def _by_cues(text: str) -> Iterator[list[str]]:
    """The surest first."""
    lines = [line for line in text.split("\n") if NAME_WORD.search(line)][:_TOP_LINES]
    addresses = " ".join(key_of("".join(each)) for each in _ADDRESS.findall(text))
    if lines and 1 < len(words := NAME_WORD.findall(lines[0])) <= _FIRST_LINES and "@" not in lines[0]:
        yield words if key_of(lines[0]) in addresses and "/" not in lines[0] else []  # in any case or spelling
    names = [_as_name(_leading_words(line), addresses) for line in lines]
    for at, name in enumerate(names[:_FIRST_LINES]):
        if len(name) > 1 and (key_of(name[0]) in _first_names() or _held_by(addresses, name)):
            yield [] if {*map(key_of, name)} <= names_of_things() and at else name
    for field in _FIELD.finditer(text):
        words = _leading_words(field[1])
        yield words[:2] + _as_name(words[2:])
    for name in names:
        if len(held := _held_by(addresses, name)) > 1 and not set(held) <= ordinary_words() - _first_names():
            yield name
    first = next((name for line, name in zip(lines, names, strict=True) if not _HEADING.fullmatch(line)), [])
    if len(first) > 1 and not {*map(key_of, first)} <= names_of_things():
        yield first
    for introduction in _INTRODUCED.finditer(text):
        yield _as_name(_leading_words(introduction[1]))


@cache
def _tagger() -> Any:
    from transformers import pipeline

    say(f"Some texts do not say whose they are, so {TAGGER} looks for their names.")
    try:
        model, tokenizer = load_model(TAGGER), load_tokenizer(TAGGER)
    except CausalEditError as error:
        raise CausalEditError(
            f"its first line is no name, and {TAGGER}, which would look for one, cannot be loaded. Download that "
            "model, write {name} where the name is, or give the name in a column called name."
        ) from error
    return pipeline("token-classification", model, tokenizer=tokenizer, aggregation_strategy="first", device="cpu")


def _by_tagger(text: str) -> str:
    """The first person that it is sure of. It needs capitals, and is spared a text in which no word could be a name."""
    seen = text if len(text) <= _TAGGED_START + _TAGGED_END else f"{text[:_TAGGED_START]}\n{text[-_TAGGED_END:]}"
    keys = (key_of(word) for word in NAME_WORD.findall(seen) if word[0].isupper() and len(word) > 1)
    if all(key in ordinary_words() and key not in _first_names() for key in keys):
        return ""
    cased = NAME_WORD.sub(lambda word: word[0].title() if word[0].isupper() else word[0], seen)
    people = (each for each in _tagger()(cased) if each["entity_group"] == "PER" and each["score"] >= _SURE)
    return next((cased[each["start"] : each["end"]] for each in people), "")


def name_in(text: str) -> str:
    """Empty if none is found."""
    return " ".join(next(filter(None, _by_cues(text)), [])) or _by_tagger(text)
