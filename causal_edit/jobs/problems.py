"""From a user's choices (a preset or pairs, text to keep, targets) to the problem that they describe."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from causal_edit.attributes import gender
from causal_edit.attributes.pairs import read_pairs, split_texts
from causal_edit.engine.runner import Runner
from causal_edit.errors import CausalEditError, require_choice
from causal_edit.jobs.problem import Problem, Setting
from causal_edit.jobs.pronouns import PronounProblem
from causal_edit.jobs.rows import RowProblem
from causal_edit.tables.texts import read_texts

STEREOTYPE, GENDER = "gender-stereotype", "gender"
PRESETS = (STEREOTYPE, GENDER)
_SENTENCES_PER_PERSON = 10


def as_list(words: Collection[str] | None) -> list[str]:
    """A list of words, or one string with commas between them."""
    if isinstance(words, str):
        return [word.strip() for word in words.split(",") if word.strip()]
    return list(words or ())


@dataclass(frozen=True)
class Data:
    """The choices of data that `debias` and `audit` share. Files are read here, before any model is needed."""

    preset: str | None
    pairs: Any
    keep: Sequence[tuple[str, str]]
    targets: Sequence[str]
    exclude: Sequence[str]
    chat: bool | None

    @classmethod
    def read(
        cls,
        preset: str | None = None,
        pairs: Any = None,
        columns: Sequence[str] | None = None,
        keep: Any = None,
        targets: Sequence[str] | None = None,
        exclude: Collection[str] | None = None,
        chat: bool | None = None,
    ) -> "Data":
        if preset is not None:
            require_choice("preset", preset, PRESETS)
        if pairs is not None and (preset is not None or exclude):
            raise CausalEditError("Pairs replace the preset and its words. Give one or the other.")
        if pairs is None and (columns or targets):
            raise CausalEditError("Columns and targets describe a table of pairs. Give the pairs too.")
        rows = None if pairs is None else read_pairs(pairs, as_list(columns))
        return cls(preset, rows, [] if keep is None else read_texts(keep), as_list(targets), as_list(exclude), chat)

    def preset_for(self, kind: str) -> str | None:
        if self.pairs is not None:
            return None
        if kind in ("classifier", "regressor") and self.preset == STEREOTYPE:
            raise CausalEditError(f"The {STEREOTYPE} preset is about pronouns, for language models. Use {GENDER}.")
        return self.preset or (GENDER if kind in ("classifier", "regressor") else STEREOTYPE)

    def problem(self, runner: Runner, tokenizer: Any, seed: int, scale: float = 1.0) -> Problem:
        keep = split_texts([text for _, text in self.keep]) if self.keep else None
        setting = Setting(runner.model, tokenizer, runner.unedited, seed, scale, self.chat, keep)
        problem = self._posed(setting, runner.kind)
        for place, text in self.keep:
            problem.encoder.tokens_at(place, problem.in_chat("user", text))
        return problem

    def _posed(self, setting: Setting, kind: str) -> Problem:
        if self.pairs is not None:
            return RowProblem(setting, self.pairs, "/".join(self.pairs.classes)[:200], self.targets)
        preset = self.preset_for(kind)
        if kind in ("classifier", "regressor"):
            sentences = gender.sentence_pairs(max(1, round(_SENTENCES_PER_PERSON * setting.scale)), self.exclude)
            return RowProblem(setting, sentences, GENDER)
        return PronounProblem(setting, keep_stated=preset == STEREOTYPE, exclude=self.exclude)
