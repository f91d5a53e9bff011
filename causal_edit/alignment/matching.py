"""Token alignment for an interchange: which base tokens are written, and where in the source each is read."""

import re
from collections.abc import Sequence

import torch

from causal_edit.batches import Tokens
from causal_edit.errors import CausalEditError, printable
from causal_edit.positions import Positions

Where = Positions | str | int | tuple[int, int]
_RULES = ("all", "after_first", "last", "last_column")


def as_rule(where: Where) -> Positions | None:
    """The saveable rule that `where` stands for, or None if it depends on the text."""
    if isinstance(where, Positions):
        return where
    if isinstance(where, str):
        return Positions(where) if where in _RULES else None  # type: ignore[arg-type]
    if isinstance(where, int):
        return Positions("indices", (where,)) if where >= 0 else Positions("last") if where == -1 else None
    return Positions("indices", tuple(range(*where))) if 0 <= where[0] < where[1] else None


def _shared_ends(base: Sequence[int], source: Sequence[int]) -> tuple[int, int]:
    shortest = min(len(base), len(source))
    prefix = next((i for i in range(shortest) if base[i] != source[i]), shortest)
    suffix = next((i for i in range(shortest - prefix) if base[-1 - i] != source[-1 - i]), shortest - prefix)
    return prefix, suffix


def _end_to_end(written: Sequence[int], read: Sequence[int]) -> dict[int, int]:
    """Last token to last token, where a word is complete. Spare base tokens read the source's first."""
    return {column: read[max(0, len(read) - len(written) + step)] for step, column in enumerate(written)}


def span_columns(tokens: Tokens, name: str) -> list[int]:
    text = tokens.text
    word = re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text.text)
    span = text.spans.get(name) or (word.span() if word else None)
    if span is None:
        raise CausalEditError(
            f"The position {name!r} is not a rule ({', '.join(_RULES)}, differing), a span "
            f"({', '.join(text.spans) or 'none are marked'}) or a word of '{printable(text.text[:60])}'."
        )
    columns = [column for column, (start, end) in enumerate(tokens.offsets) if start < span[1] and end > span[0]]
    if not columns:
        raise CausalEditError(f"No token covers {name!r}. Spans need a fast tokenizer and must not be empty.")
    return columns


def match_tokens(base: Tokens, source: Tokens, where: Where) -> dict[int, int]:
    """Map each written base column to the source column that it reads."""
    size, source_size = len(base.ids), len(source.ids)
    rule = as_rule(where)
    if rule is None and isinstance(where, str) and where != "differing":
        return _end_to_end(span_columns(base, where), span_columns(source, where))
    if rule is not None and rule.looks_ahead:
        return {size - 1: source_size - 1}
    prefix, suffix = _shared_ends(base.ids, source.ids)
    middle = range(prefix, size - suffix)
    source_middle = range(prefix, source_size - suffix) or [max(0, prefix - 1)]
    if where == "differing":
        # If the source only adds tokens, the next shared token is the first to show it.
        return _end_to_end(middle, source_middle) or {min(prefix, size - 1): min(source_size - suffix, source_size - 1)}
    matched = {column: column for column in range(prefix)} | _end_to_end(middle, source_middle)
    matched |= {column: column - size + source_size for column in range(size - suffix, size)}
    if rule is None:
        assert isinstance(where, int | tuple)
        first, stop = (where, where + 1) if isinstance(where, int) else where
        chosen = list(range(size))[first : stop or None]
    else:
        chosen = rule.select(torch.arange(size)[None], torch.tensor([base.ids]))[0].nonzero().flatten().tolist()
    if not chosen and (rule is None or rule.rule == "indices"):
        raise CausalEditError(f"The position {where} is outside '{printable(base.text.text[:60])}' ({size} tokens).")
    # A first token's activations can be huge, and would swamp any later token that read them.
    floor = min(1, source_size - 1)
    return {column: max(matched[column], floor if column else 0) for column in chosen}
