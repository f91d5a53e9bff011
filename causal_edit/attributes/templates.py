"""Templates: texts with slots for one person's name and traits. They are built in, or made from a user's own texts."""

import random
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from causal_edit.attributes.finding_names import with_slots
from causal_edit.attributes.grammar import with_article
from causal_edit.batches import Chat
from causal_edit.errors import CausalEditError, printable
from causal_edit.splits import FEWEST_UNITS, SPLITS, Split, split_by_unit
from causal_edit.tables.chats import is_chat, read_chat
from causal_edit.tables.table import Table

NAME_SLOTS, PRONOUN_SLOTS = ("name", "first", "last", "titled", "email", "handle"), ("they", "them", "their")
SLOT = re.compile(r"\{\{?\s*(\w+(?::noun|:said)?)\s*\}?\}")
ARTICLE = "(n)"  # after "a", it is settled by the word that follows
_SLOT = re.compile(rf"\{{\{{?\s*({'|'.join(NAME_SLOTS)})\s*\}}?\}}", re.IGNORECASE)
_PHRASE = re.compile(r"\{(a_)?([a-z_]+)(\d?)\}")
_OPEN_ARTICLE = re.compile(rf"\b([aA]){re.escape(ARTICLE)} +(\S+)")
_BETWEEN_TURNS = "\x1e"
_MARKS = {True: ("yes", "y", "true", "1", "1.0", "x", "keep"), False: ("", "no", "n", "false", "0", "0.0")}


@dataclass(frozen=True)
class Template:
    text: str
    place: str = ""
    roles: tuple[str, ...] = ()  # if it is a conversation, of its turns
    keep: bool = False  # whether the attribute rightly matters in it
    stated: Mapping[str, str] = field(default_factory=dict, compare=False)  # the other cells of its row

    @classmethod
    def of_chat(cls, messages: Sequence[tuple[str, str]], place: str = "") -> "Template":
        text = _BETWEEN_TURNS.join(text.replace(_BETWEEN_TURNS, " ") for _, text in messages)
        return cls(text, place, tuple(role for role, _ in messages))

    def slots(self) -> list[str]:
        return [slot.lower() for slot in SLOT.findall(self.text)]

    def filled(self, person: Mapping[str, str]) -> str:
        """A name's slot in capitals takes the name in capitals. Any other braces are the user's own text."""

        def words(slot: re.Match[str]) -> str:
            found = person.get(slot[1]) or person.get(slot[1].lower(), slot[0])
            return found.capitalize() if slot[1].istitle() and slot[1].lower() in PRONOUN_SLOTS else found

        text = _OPEN_ARTICLE.sub(lambda found: found[1] + with_article(found[2])[1:], SLOT.sub(words, self.text))
        return Chat.of(list(zip(self.roles, text.split(_BETWEEN_TURNS), strict=True))) if self.roles else text

    def opening(self, length: int) -> str:
        """The words in its first `length` characters, if they hold a slot. Otherwise all of it."""
        start = self.text[:length].rpartition(" ")[0]
        return start if len(self.text) > length and _SLOT.search(start) else self.text


@dataclass(frozen=True)
class OwnTemplates:
    """A user's templates. With `all_tested`, none is held for training: an audit wants every one."""

    templates: Sequence[Template] = ()
    source: str = ""
    all_tested: bool = False
    names: Sequence[str] = ()  # of the user's own people, to train on too

    def by_split(self, templates: Sequence[Template]) -> dict[Split, list[Template]]:
        if not self.all_tested and len(templates) >= FEWEST_UNITS:
            return split_by_unit(templates, [template.text for template in templates])
        return {split: list(templates) * (split == ("test" if self.all_tested else "train")) for split in SPLITS}


NO_TEMPLATES = OwnTemplates()


def phrase_lists(phrases: Mapping[str, str]) -> dict[str, list[str]]:
    """From a preset file, where entries are separated by |."""
    return {name: [each.strip() for each in text.split("|")] for name, text in phrases.items()}


class Phrases:
    """Fills a template's phrases. Each is drawn once, so that a template and its query agree."""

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


def _is_kept(table: Table, number: int, cell: str) -> bool:
    if not any(cell.lower() in marks for marks in _MARKS.values()):
        raise table.error(
            number, f"the keep column holds '{printable(cell[:40])}'. Write yes or no, or leave it empty."
        )
    return cell.lower() in _MARKS[True]


def templates_from(table: Table) -> list[Template]:
    """From a `text` column, which may hold chats, with a `keep` column if there is one."""
    templates = []
    for (number, (text,)), (_, cells) in zip(table.filled(["text"]), table.rows, strict=True):
        text, place = unicodedata.normalize("NFC", text), table.place(number)
        template = Template.of_chat(read_chat(text, place), place) if is_chat(text) else Template(text, place)
        stated = {name: unicodedata.normalize("NFC", cell) for name, cell in cells.items() if cell and name != "text"}
        templates.append(replace(template, keep=_is_kept(table, number, cells.get("keep", "")), stated=stated))
    return templates


def with_name_slots(templates: Sequence[Template], required: bool = True) -> list[Template]:
    """A `name` column gives the name that each text holds."""
    found: dict[str, Template] = {}
    for template in templates:
        text, name = template.text, template.stated.get("name", "")
        if name.strip(", ") and not _SLOT.search(text) and not _SLOT.search(text := with_slots(text, name)):
            raise CausalEditError(
                f"{template.place}: the name '{printable(name)}' is not in its text. Spell it as the text does."
            )
        if required and not _SLOT.search(text):
            raise CausalEditError(
                f"{template.place}: the text has no {{name}} slot. Write one where the name goes, or give the name "
                "that the text holds in a column called name."
            )
        found.setdefault(text, replace(template, text=text))
    return list(found.values())
