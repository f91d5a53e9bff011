"""Train, validation and test splits by whole groups, never by row."""

import hashlib
import random
from collections.abc import Hashable, Sequence
from typing import Literal, TypeVar

from causal_edit.errors import CausalEditError

T = TypeVar("T")
Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")
FEWEST_GROUPS = 5


def split_by_group(
    items: Sequence[T], groups: Sequence[Hashable] | None = None, what: str = "The data", *, by_name: bool = False
) -> dict[Split, list[T]]:
    """About 65%, 15% and 20% of the groups.

    No seed enters, so the test split is the same for every patch fitted on this data and for every audit of them.
    With `by_name` the items' order does not enter either, and adding a few moves only groups at a boundary.
    """
    groups = range(len(items)) if groups is None else groups
    distinct = list(dict.fromkeys(groups))
    if len(distinct) < FEWEST_GROUPS:
        raise CausalEditError(
            f"{what} has too few rows to hold any out: {len(distinct)} independent rows or groups, and at least "
            f"{FEWEST_GROUPS} are needed. Add more; a few hundred rows work well."
        )
    if by_name:
        distinct.sort(key=lambda group: hashlib.sha256(str(group).encode()).digest())
    else:
        random.Random(0).shuffle(distinct)
    tested, validated = max(1, round(0.2 * len(distinct))), max(1, round(0.15 * len(distinct)))
    home = dict.fromkeys(distinct, SPLITS[0])
    home |= dict.fromkeys(distinct[:tested], SPLITS[2])
    home |= dict.fromkeys(distinct[tested : tested + validated], SPLITS[1])
    return {
        split: [item for item, group in zip(items, groups, strict=True) if home[group] == split] for split in SPLITS
    }
