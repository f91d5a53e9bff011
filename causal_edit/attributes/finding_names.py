"""Where a text holds a known person's name, and where it only holds something that is spelt like it."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from causal_edit.attributes.ordinary import names_of_things, ordinary_words
from causal_edit.attributes.people import ascii_key
from causal_edit.attributes.slots import Mention, apart, with_slots_at

Reading = Literal["person", "other", "doubt"]
_SEXED_TITLES = ("mr", "mrs", "ms", "miss", "mx", "sir", "dame")
TITLES = (*_SEXED_TITLES, "dr", "prof", "professor", "rev")
NAME_SUFFIXES = (
    "jr",
    "sr",
    "ii",
    "iii",
    "iv",
    "phd",
    "md",
    "cpa",
    "mba",
    "esq",
    "rn",
    "dds",
    "jd",
    "cfa",
    "pmp",
    "msc",
)
PARTICLES = ("van", "von", "der", "den", "de", "del", "della", "la", "le", "da", "di", "dos", "bin", "binti", "al")
NAME_WORD = re.compile(r"[^\W\d_]+(?:[-'\u2019\u02bc](?![sS]\b)[^\W\d_]+)*")
_LONGEST_CREDENTIAL, _MOST_MIDDLE_NAMES = 5, 3
_CONTEXT = 40  # characters
_ADDRESS = re.compile(
    r"(?<![\w.+-])[\w.+-]+(?=@\w)"  # of e-mail
    r"|(?:(?<=\.com/)|(?<=/in/)|(?<=/r/)|(?<=\s@))\w[\w-]*(?:(?<=-)\n\w[\w-]*)?"  # of a profile, which may be wrapped
    r"|(?<![\w@-])[\w-]+(?=\.(?:com|net|org|io|dev|me)\b)"  # of a site
)
_WITHIN_A_NAME = re.compile(r"""[ \t.()"'\u201c\u201d]{1,4}""")

# What stands just before a part of a name, or just after it
_TITLE = re.compile(rf"\b({'|'.join(TITLES)})\.? +$", re.IGNORECASE)
_ADDRESSED = re.compile(
    r"\b(dear|hi|hello|name(?: is)?|named|i am|i.m|ask|contact|recommend|thanks|regards|sincerely)[,:]?\s+$", re.I
)
_A_PLACE_OR_TOOL = re.compile(r"\b(in|at|near|using|the) +$|(?:[,;/|\u2022]|\b(?:skills|tools|languages):) *$", re.I)
_ACTS = re.compile(
    r"['\u2019]s\b|,? (is|was|has|had|will|would|can|who|and I|led|met|ran|built|[a-z]{2,}(ed|[^su]s))\b"
)
_IN_A_LONGER_NAME = re.compile(r" ?&| (on|of|and) [A-Z]\w| \d|[-/+#][a-z\d+#]")


@dataclass
class Sighting:
    mentions: list[Mention] = field(default_factory=list)
    doubts: list[Mention] = field(default_factory=list)  # what may or may not be the person


def key_of(word: str) -> str:
    """The same for José and JOSE, and for O'Brien with any apostrophe."""
    if word.isascii() and word.isalpha():
        return word.lower()
    return "".join(filter(str.isalpha, unicodedata.normalize("NFKD", word.casefold().replace("\u02bc", ""))))


def _parts(name: str) -> list[str]:
    """Its words, first name first, without titles and letters after it."""
    before, _, after = (part.split() for part in name.partition(","))
    credentials = len(before) > 1 and all(word.isupper() and len(word) <= _LONGEST_CREDENTIAL for word in after)
    words = NAME_WORD.findall(" ".join(before if credentials and not name.isupper() else after + before))
    return [word for word in words if key_of(word) not in (*TITLES, *NAME_SUFFIXES)] or words


def _is_a_name_too(word: str) -> bool:
    """Of a word beside a name: "Lee" is one, and "Dear", "I" and "CPA" are not."""
    key = key_of(word)
    return word[0].isupper() and key not in ordinary_words() and key not in (*TITLES, *NAME_SUFFIXES, "i")


class _NameSearch:
    def __init__(self, text: str, name: str) -> None:
        self.text, self.words, self.parts = text, list(NAME_WORD.finditer(text)), _parts(name)
        self.first, self.last = key_of(self.parts[0]), key_of(self.parts[-1])
        pieces = [key_of(piece) for part in self.parts for piece in (part, *part.split("-"))]
        self.keys = {key for key in pieces if key not in PARTICLES} | {self.first, self.last}
        self.initials = {key[:1] for key in pieces}
        in_an_address = {place for each in _ADDRESS.finditer(text) for place in range(*each.span())}
        self.own = ["" if word.start() in in_an_address else self._key(word[0]) for word in self.words]

    def _key(self, word: str) -> str:
        """The part of the name that `word` is, if any. "Jones-Smith" is Jones's, and "Ruby-based" is not Ruby's."""
        pieces = word.split("-") if "-" in word and all(piece[0].isupper() for piece in word.split("-")) else []
        return next((key for key in map(key_of, (word, *pieces)) if key in self.keys), "")

    def _gap(self, at: int) -> str:
        """After word `at`."""
        return self.text[self.words[at].end() : self.words[at + 1].start()] if 0 <= at < len(self.words) - 1 else ""

    def _joined(self, at: int) -> bool:
        """To the next word. A full stop ends a name, unless it is an initial's, or as in a heading "Thea. V" is."""
        gap = self._gap(at)
        has_an_initial = bool(gap) and (len(self.words[at][0]) == 1 or (at == 0 and self._is_initial(1)))
        return bool(_WITHIN_A_NAME.fullmatch(gap)) and ("." not in gap or has_an_initial)

    def _is_initial(self, at: int) -> bool:
        return len(word := self.words[at][0]) == 1 and word.isupper() and key_of(word) in self.initials

    def _end_of_whole_name(self, start: int) -> int | None:
        """Two different parts in either order, or a part and an initial, with any middle names between them."""
        if not (self.own[start] or self._is_initial(start)):
            return None
        end, gap = None, self._gap(start).strip()
        is_split = not gap or (gap == "," and self.own[start] == self.last)  # over two lines, or as "Lee, Ann"
        for at in range(start + 1, min(len(self.words), start + _MOST_MIDDLE_NAMES + 2)):
            word = self.words[at][0]
            if not (self._joined(at - 1) or (at == start + 1 and is_split and self.own[at])):
                break
            if (self.own[at] and self.own[at] != self.own[start]) or (self.own[start] and self._is_initial(at)):
                end = at
            elif not (self._is_initial(at) or (self.own[start] and (word[0].isupper() or word in PARTICLES))):
                break
        return end

    def _with_a_second_surname(self, start: int, end: int) -> int:
        """As in a heading "Jose Garcia Lopez"."""
        opens_a_line = start == 0 or "\n" in self._gap(start - 1)
        closes_it = end + 2 == len(self.words) or bool(re.match(r" *[\n,|]", self._gap(end + 1)))
        if opens_a_line and closes_it and self._gap(end) == " " and _is_a_name_too(self.words[end + 1][0]):
            return end + (key_of(self.words[end + 1][0]) not in names_of_things())
        return end

    def _mention(self, start: int, end: int, slot: str) -> Mention:
        """With a title that gives a sex, which would otherwise contradict the new name."""
        first, last = self.words[start].start(), self.words[end].end()
        slot = slot.upper() if self.text[first:last].isupper() else slot
        title = _TITLE.search(self.text, max(0, first - _CONTEXT), first)
        if title and title[1].lower() in _SEXED_TITLES:
            return Mention(title.start(), last, slot if end > start else "titled")
        return Mention(first, last, slot)

    def _is_in_another_name(self, at: int) -> bool:
        """Bob Lee, J.P. Morgan, Morgan Stanley."""
        before = self._joined(at - 1) and _is_a_name_too(self.words[at - 1][0])
        return before or (self._gap(at) == " " and self.words[at + 1][0][0].isupper() and self.words[at + 1][0] != "I")

    def _reading(self, at: int) -> Reading:
        """Of one part alone."""
        (start, end), key = self.words[at].span(), self.own[at]
        before, after = self.text[max(0, start - _CONTEXT) : start], self.text[end : end + _CONTEXT]
        has_other_uses = key in ordinary_words() or key in names_of_things()
        if self.words[at][0].islower():
            return "other" if has_other_uses else "person"
        if _TITLE.search(before):
            return "person"
        if self._is_in_another_name(at) or before.rstrip().endswith("&") or after.lstrip().startswith("&"):
            return "other"
        if has_other_uses and _IN_A_LONGER_NAME.match(after):
            return "other"
        if _ADDRESSED.search(before) or (not before and after[:1] in "\n,"):
            return "person"
        if _A_PLACE_OR_TOOL.search(before) and not (before.rstrip().endswith(",") and _ACTS.match(after)):
            return "other" if has_other_uses else "doubt"
        return "person" if _ACTS.match(after) or not has_other_uses else "doubt"

    def _addresses(self) -> Iterator[Mention]:
        """E-mail addresses, profiles and sites that are made of the name."""
        given, family = ascii_key(self.parts[0]), ascii_key(self.parts[-1])
        joined = (given + family, family + given, given[:1] + family, family + given[:1], given + family[:1])
        for found in _ADDRESS.finditer(self.text) if given and family else ():
            letters, pieces = ascii_key(found[0]), re.split(r"[^a-z]+", found[0].lower())
            has_both = given != family and len(given + family) > 4 and given in letters and family in letters
            has_one = any(part in pieces or (len(part) > 3 and part in letters) for part in (given, family) if part[1:])
            is_a_site = self.text.startswith(".", found.end())  # which one part alone may well name
            if has_both or letters in joined or (has_one and not is_a_site):
                yield Mention(*found.span(), "handle")

    def found(self) -> Sighting:
        found, at, in_opening_names = Sighting(), 0, []
        while at < len(self.words):
            if (end := self._end_of_whole_name(at)) is not None:
                end = self._with_a_second_surname(at, end)
                found.mentions.append(self._mention(at, end, "name"))
            elif len(self.own[at]) > 1:
                mention = self._mention(at, at, "last" if self.own[at] == self.last != self.first else "first")
                {"person": found.mentions, "doubt": found.doubts, "other": []}[self._reading(at)].append(mention)
                in_opening_names += [mention] * (at < _MOST_MIDDLE_NAMES and self._is_in_another_name(at))
            at = 1 + (at if end is None else end)
        if not any(each.slot.lower() == "name" for each in found.mentions):
            found.doubts += in_opening_names  # a text of Robert Smith's that opens with Bob Smith
        # An address alone is no match: the name must then be spelt in some other way.
        found.mentions = apart([*found.mentions, *self._addresses()]) if found.mentions else []
        return found


def find_name(text: str, name: str) -> Sighting:
    return _NameSearch(text, name).found() if NAME_WORD.search(name) else Sighting()


def with_slots(text: str, name: str) -> str:
    return with_slots_at(text, find_name(text, name).mentions)
