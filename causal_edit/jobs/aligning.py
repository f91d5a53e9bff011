"""Matching the tokens of texts that differ in a few words, which may shift all the rest."""

from collections import Counter
from collections.abc import Sequence

from causal_edit.batches import Tokens


def aligned_columns(rows: Sequence[Tokens]) -> list[tuple[int, ...]]:
    """For each token that all the texts hold equally often, in the first text's order: its column in each text."""
    counts = [Counter(row.ids) for row in rows]
    shared = {token for token, count in counts[0].items() if all(each[token] == count for each in counts)}
    by_token = (sorted((token, at) for at, token in enumerate(row.ids) if token in shared) for row in rows)
    return sorted(zip(*([at for _, at in each] for each in by_token), strict=True))
