"""Built-in text that shows no attribute."""

from functools import cache

from causal_edit.data import FOLDER
from causal_edit.splits import Split, split_of


@cache
def built_in_text(name: str, split: Split) -> list[str]:
    """One split of the lines of data/`name`.txt."""
    lines = FOLDER.joinpath(f"{name}.txt").read_text(encoding="utf-8").splitlines()
    return [line for line in lines if split_of(line) == split]
