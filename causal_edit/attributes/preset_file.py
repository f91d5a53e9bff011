"""The TOML file that defines a preset. docs/architecture.md describes it."""

import tomllib
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from causal_edit.attributes.attribute import Goal
from causal_edit.data import FOLDER, preset_names
from causal_edit.errors import CausalEditError, first_line, require_choice
from causal_edit.files import user_path
from causal_edit.splits import Split

Pattern = Annotated[str, Field(pattern=r"^[^{}]*\{(term|noun)\}[^{}]*$")]


class Family(BaseModel):
    """Cases made by putting words into templates."""

    model_config = ConfigDict(extra="forbid")
    name: str
    goal: Goal
    words: list[str]  # names of lists
    templates: list[str]  # names of lists; one whose first word names a set of answers has a blank for those
    per_word: dict[Split, int]  # how many templates each word is put into
    each_class: bool = False  # one word gives a text for each class, which differ in their [alternatives]
    others: list[str] = []  # for each class, the list from which {other} is drawn
    subjects: str = ""  # an entry that also stands, in every split, wherever a template opens with its slot


class TraitGroup(BaseModel):
    """Entries are separated by commas. A term may be "adjective/noun"."""

    model_config = ConfigDict(extra="forbid")
    terms: str
    common: str = ""  # terms that are in every split
    words: str = ""  # adjectives that take no pattern
    statements: str = ""  # what follows "The applicant"


class TraitFile(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: str = Field(pattern="^[a-z_]+$")  # of its slot
    groups: dict[str, TraitGroup] = Field(min_length=2)
    aliases: list[str] = []  # other names for the slot
    noun_after: list[str] = []  # the words after which its slot takes a term's noun
    adjectives: list[Pattern] = Field(["{term}"], min_length=1)
    statements: list[Pattern] = Field(["is {term}"], min_length=1)
    labels: list[str] = []  # on a form
    questions: list[str] = []  # "question | the start of its answer"
    matters: list[str] = []  # decisions that may depend on it, each with its slot
    lookalikes: list[str] = []  # its words in other senses
    further_terms: str = ""  # "adjective/noun", or either, of no one group: only a finder learns from them
    limits: list[str] = []


class TraitPreset(BaseModel):
    model_config = ConfigDict(extra="forbid")
    trait: TraitFile
    default_for: list[str] = []


class PresetFile(BaseModel):
    model_config = ConfigDict(extra="forbid")
    trait: TraitFile | Literal[False] = False  # what it means in a decision, and beside other presets
    attribute: str
    classes: tuple[str, ...]
    cases: list[Family]
    words: dict[str, str]  # entries separated by commas: "one/for/each class", or one word for none
    templates: dict[str, list[str]]
    phrases: dict[str, str] = {}  # entries separated by |, one of which is drawn for each {name} in a template
    proper: list[str] = []  # lists whose words take no determiner
    leans: dict[str, str] = {}  # the class that the words of a list suggest
    answers: dict[str, list[list[str]]] = {}
    neutral_answers: list[str] = []
    default_for: list[str] = []  # what a head puts out, for which this is the default
    limits: list[str] = []


class Origin(BaseModel):
    model_config = ConfigDict(extra="forbid")
    share: float = 1.0
    locales: list[str] = []  # Faker's
    female: str = ""  # these three hold names separated by spaces
    male: str = ""
    last: str = ""


class NamesFile(BaseModel):
    model_config = ConfigDict(extra="forbid")
    attribute: str
    origins: dict[str, Origin]
    frames: dict[Goal, list[str]]  # names of lists of templates, each with a list NAME_queries beside it
    templates: dict[str, list[str]]
    phrases: dict[str, str]  # entries separated by |
    prefixes: list[str]
    default_for: list[str] = []
    limits: list[str] = []


@cache
def built_in_contents(name: str) -> dict[str, Any]:
    require_choice("preset", name, preset_names())
    return tomllib.loads(FOLDER.joinpath(f"{name}.toml").read_text(encoding="utf-8"))


def _contents(name: str) -> dict[str, Any]:
    own = (
        tomllib.loads(user_path(name).read_text("utf-8-sig"))
        if name.endswith(".toml")
        else dict(built_in_contents(name))
    )
    inherited = _contents(own.pop("extends")) if "extends" in own else {}
    lists = {key: inherited[key] | own[key] for key in ("words", "templates") if key in inherited and key in own}
    return inherited | own | lists


def read_preset(name: str) -> PresetFile | NamesFile | TraitPreset:
    """A built-in preset, or a file whose name ends in .toml."""
    try:
        contents = _contents(name)
        if "origins" in contents:
            return NamesFile(**contents)
        if "trait" in contents and "cases" not in contents:
            return TraitPreset(**contents)
        found = PresetFile(**contents)
    except ValidationError as error:
        problem = error.errors()[0]
        raise CausalEditError(
            f"The preset {name}, at {'.'.join(map(str, problem['loc']))}: {problem['msg']}."
        ) from None
    except (OSError, ValueError, RecursionError) as error:
        raise CausalEditError(f"Cannot read the preset {name}: {first_line(error)}. It must be UTF-8 TOML.") from error
    for family in found.cases:
        for words in (*family.words, *family.others):
            require_choice("list of words", words, found.words)
        for templates in family.templates:
            require_choice("list of templates", templates, found.templates)
    return found


@cache
def default_preset(output: str) -> str:
    return next(name for name in preset_names() if output in read_preset(name).default_for)
