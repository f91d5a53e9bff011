"""Frames: texts with slots for one person's name. They are built in, or made from a user's own texts."""

import random
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from causal_edit.attributes.finding_names import with_slots
from causal_edit.attributes.grammar import with_article
from causal_edit.errors import CausalEditError, printable
from causal_edit.tables.table import Table

_SLOT = re.compile(r"\{\{?\s*(name|first|last|titled|email|handle)\s*\}?\}", re.IGNORECASE)
_PHRASE = re.compile(r"\{(a_)?([a-z_]+)(\d?)\}")


@dataclass(frozen=True)
class Frame:
    text: str
    place: str = ""

    def filled(self, person: Mapping[str, str]) -> str:
        """A slot in capitals takes the name in capitals. Any other braces are the user's own text."""
        return _SLOT.sub(lambda slot: person.get(slot[1]) or person[slot[1].lower()], self.text)

    def opening(self, length: int) -> str:
        """The words in its first `length` characters, if they hold a slot. Otherwise all of it."""
        start = self.text[:length].rpartition(" ")[0]
        return start if len(self.text) > length and _SLOT.search(start) else self.text

    def emptied(self) -> str:
        return _SLOT.sub("", self.text).strip()


@dataclass(frozen=True)
class OwnFrames:
    """A user's frames. With `all_tested`, none is held for training: an audit wants every one."""

    frames: Sequence[Frame] = ()
    source: str = ""
    all_tested: bool = False
    names: Sequence[str] = ()  # of the user's own people, to train on too


class Phrases:
    """Fills a template's phrases. Each is drawn once, so that a frame and its query agree."""

    def __init__(self, lists: Mapping[str, Sequence[str]], rng: random.Random) -> None:
        self._lists, self._rng, self._drawn = lists, rng, dict[str, str]()

    def _phrase(self, found: re.Match[str]) -> str:
        article, name, number = found.groups()
        if name not in self._lists:
            return found[0]
        if name + number not in self._drawn:
            self._drawn[name + number] = self.filled(self._rng.choice(self._lists[name]))
        return with_article(self._drawn[name + number]) if article else self._drawn[name + number]

    def filled(self, template: str) -> str:
        return _PHRASE.sub(self._phrase, template)


def frames_from(table: Table) -> list[Frame]:
    """From a `text` column with slots, or one beside a `name` column that gives the name which each text holds."""
    frames = []
    for (number, (text,)), (_, cells) in zip(table.filled(["text"]), table.rows, strict=True):
        name, place = unicodedata.normalize("NFC", cells.get("name", "")), table.place(number)
        text = unicodedata.normalize("NFC", text)
        if name.strip(", ") and not _SLOT.search(text) and not _SLOT.search(text := with_slots(text, name)):
            raise CausalEditError(
                f"{place}: the name '{printable(name)}' is not in its text. Spell it as the text does."
            )
        if not _SLOT.search(text):
            raise CausalEditError(
                f"{place}: the text has no {{name}} slot. Write one where the name goes, or give the name that the "
                "text holds in a column called name."
            )
        frames.append(Frame(text, place))
    return list({frame.text: frame for frame in reversed(frames)}.values())[::-1]
