"""`AuditConfig`: what an audit looks at besides the test split."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from causal_edit.errors import require_positive
from causal_edit.files import PathLike, is_path
from causal_edit.inputs.options import DataOptions
from causal_edit.tables.texts import read_texts
from causal_edit.tables.winogender import Schema, read_winogender


@dataclass(frozen=True, kw_only=True)
class AuditConfig:
    text: Sequence[tuple[str, str]] = ()  # (place, text) on which to measure cost; by default, ordinary text
    text_name: str = "the given text"
    winogender: Sequence[Schema] = ()
    top: int | None = None  # how many texts are picked for each query
    require: Sequence[str] = ()  # rules such as "spread<=0.1"
    instruction: bool = False  # whether a model that decides is also tried with an instruction in place of a patch
    generations: int = 0  # samples to draw from each model
    seed: int = 0  # of those samples

    def __post_init__(self) -> None:
        require_positive(top=self.top)

    @classmethod
    def reading(cls, options: DataOptions, text: Any, winogender: PathLike | None, **fields: Any) -> Self:
        """With `text` and `winogender` as a user gives them."""
        how = {"sheet": options.sheet, "encoding": options.encoding}
        if text is not None:
            fields["text"] = read_texts(text, **how)
            fields["text_name"] = Path(text).name if is_path(text) else cls.text_name
        if winogender is not None:
            fields["winogender"] = read_winogender(winogender, **how)
        return cls(**fields)
