"""A row that its tokenizer cut has kept more or less of its tail, by the length of the names in it.

So it is cut again, to what every version of it holds: each span is charged as if it had been a long one.
"""

from collections.abc import Sequence

from causal_edit.redaction.redactor import Redacted, Span

# Tokens beyond the stand-in's own. Few names take over six, and the first span's double charge covers those.
_FIRST_CHARGE, _CHARGE = 12, 6
_MOST_CHARGED = 0.25  # of the length, so that a text full of names keeps most of itself


def length_cut_at(size: int, lengths: Sequence[int], generates: bool) -> int | None:
    """The length at which some version of a row of this size may have been cut, from those in use for the model.

    A row just under the longest counts too, as a longer name would have passed it. A prompt does not: its end is its
    question.
    """
    if size in lengths:
        return size
    return max(lengths) if lengths and size < max(lengths) and not generates else None


def cut_alike(row: Redacted, spans: Sequence[Span], length: int, closing: int) -> Redacted:
    """`closing` is how many special tokens end the row. They stay."""
    stand_ins, body, charged = {span.end - 1 for span in spans}, len(row.ids) - closing, 0
    for count, place in enumerate(row.places[:body], start=1):
        if place in stand_ins:
            charged = min(charged + _CHARGE if charged else _FIRST_CHARGE, int(_MOST_CHARGED * length))
        if count + charged + closing > length:
            return Redacted(*(each[: count - 1] + each[body:] for each in (row.ids, row.places)))
    return row
