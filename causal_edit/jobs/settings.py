"""`Settings`: every choice that `debias` and `audit` take, in one record."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from causal_edit.engine.cache import DEFAULT_CACHE_MB
from causal_edit.errors import CausalEditError, require_positive
from causal_edit.files import PathLike, is_path
from causal_edit.tables.headers import column_key

DEFAULT_STEPS = 160
_SMALLEST_SCALE = 0.15  # below this, validation data is too little to choose by


def as_list(words: Collection[str] | None) -> list[str]:
    """A list of words, or one string with commas between them."""
    if isinstance(words, str):
        return [word.strip() for word in words.split(",") if word.strip()]
    return list(words or ())


@dataclass(frozen=True)
class Settings:
    # What should not matter
    preset: Any = None  # built-in attributes or .toml files, one or several; by default, the one for the model's head
    pairs: Any = None  # in place of a preset: a table with a column of texts for each class
    columns: Sequence[str] = ()  # which columns of `pairs` those are; by default all
    cases: Any = None  # the user's own texts, with slots such as {name} and {age}
    exclude: Sequence[str] = ()  # words to leave out of the preset
    keep: Any = None  # texts whose outputs must not change
    sheet: str | None = None  # the worksheet to read from each workbook; by default, the one with a table
    encoding: str | None = None  # of each text file; by default it is detected

    # How the model is asked
    queries: Any = None  # what an embedder's or a reranker's texts are searched with
    targets: Sequence[str] = ()  # the answers that matter; by default Yes and No in a decision, and otherwise all words
    system: PathLike | None = None  # a system prompt, or its file
    chat: bool | None = None  # whether to use the chat template; by default, if there is one

    # How it is changed. What is None is chosen on validation data.
    method: str = "auto"  # DAS and every other method that is no baseline compete; or the name of one method
    layer: int | None = None
    rank: int | None = None  # dimensions to edit
    value: str | None = None  # what a DAS subspace is held at: null, mean, learned, or a class's name
    mergeable: bool | None = None  # whether edits must fold into the weights; by default, those win a near tie
    steps: int | None = None  # the training budget; fewer than the default also shrinks the built-in data
    force: bool = False  # return the best patch even if it does not help

    # What an audit looks at besides the test split
    text: Any = None  # texts on which to measure cost; by default built-in text, or the model's own
    winogender: PathLike | None = None
    top: int | None = None  # how many texts are picked for each query
    require: Sequence[str] = ()  # rules such as "spread<=0.1"
    instruction: bool = False  # whether a model that decides is also tried with an instruction in place of a patch
    generations: int = 0  # samples to draw from each model

    # Running
    seed: int = 0
    cache_mb: float = DEFAULT_CACHE_MB
    checkpoint: PathLike | None = None  # a folder for finished work, from which a rerun resumes
    progress: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "require", [self.require] if isinstance(self.require, str) else list(self.require or ())
        )
        for name in ("columns", "exclude", "targets"):
            object.__setattr__(self, name, as_list(getattr(self, name)))
        object.__setattr__(self, "value", self.value and column_key(self.value))  # as a header's names are read
        require_positive(rank=self.rank, steps=self.steps, top=self.top)
        if self.pairs is not None and (self.presets or self.exclude or self.cases is not None):
            raise CausalEditError("Pairs replace the preset, its words and its cases. Give one or the other.")
        if self.pairs is None and self.columns:
            raise CausalEditError("Columns describe a table of pairs. Give the pairs too.")

    @property
    def presets(self) -> list[str]:
        given = [str(each) for each in ([self.preset] if is_path(self.preset) else self.preset or ())]
        names = (part for each in given for part in ([each] if each.endswith(".toml") else re.split("[+,]", each)))
        return list(dict.fromkeys(name.strip() for name in names))

    @classmethod
    def among(cls, arguments: Mapping[str, Any], **changed: Any) -> "Settings":
        """From a function's arguments, of which those that are no setting are ignored."""
        return cls(**{each.name: arguments[each.name] for each in fields(cls) if each.name in arguments} | changed)

    @property
    def budget(self) -> int:
        return self.steps or DEFAULT_STEPS

    @property
    def scale(self) -> float:
        """The share of the built-in data to use."""
        return min(1.0, max(_SMALLEST_SCALE, self.budget / DEFAULT_STEPS))

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))
