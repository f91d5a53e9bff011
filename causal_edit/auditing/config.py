"""`AuditConfig`: what an audit looks at besides the test split."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from causal_edit.errors import require_positive
from causal_edit.files import PathLike
from causal_edit.inputs.options import DataOptions
from causal_edit.tables.relevance import Judgement, read_relevance
from causal_edit.tables.table import row_of
from causal_edit.tables.texts import read_texts
from causal_edit.tables.winogender import Schema, read_winogender


@dataclass(frozen=True, kw_only=True)
class AuditConfig:
    text: Sequence[tuple[str, str]] = ()  # (place, text) on which to measure cost; by default, ordinary text
    winogender: Sequence[Schema] = ()
    relevance: Sequence[Judgement] = ()
    top: int | None = None  # how many texts are picked for each query
    instruction: bool = False  # whether a model that decides is also tried with an instruction in place of a patch
    generations: int = 0  # samples to draw from each model
    seed: int = 0  # of those samples
    quote: bool = False  # whether a report may hold the user's texts and the names of their files
    checkpoint: PathLike | None = None  # a folder for finished work, from which a rerun resumes

    def __post_init__(self) -> None:
        require_positive(top=self.top)

    @classmethod
    def reading(cls, options: DataOptions, **fields: Any) -> Self:
        """With `text`, `winogender` and `relevance` as a user gives them."""
        for name, read in (("text", read_texts), ("winogender", read_winogender), ("relevance", read_relevance)):
            given = fields.get(name)
            fields[name] = () if given is None else read(given, sheet=options.sheet, encoding=options.encoding)
        return cls(**fields)

    def shown(self, place: str) -> str:
        """What a report calls one of the user's rows."""
        row = row_of(place)
        return f"{row} ({Path(place).name})" if self.quote and row.startswith("file") else row
