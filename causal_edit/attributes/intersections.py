"""Which intersections of several traits' groups an audit compares."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

_ALWAYS_WHOLE = 24  # each intersection costs one more pass over every text


def intersections(groups: Sequence[Sequence[str]]) -> list[tuple[str, ...]]:
    """All of them if they are few. Otherwise every pair of the two largest traits' groups, with each other trait's
    groups spread over those as evenly as can be, so that one trait's effect is not taken for another's.
    """
    if len(groups) < 3 or math.prod(map(len, groups)) <= _ALWAYS_WHOLE:
        return list(itertools.product(*groups))
    order = sorted(range(len(groups)), key=lambda at: -len(groups[at]))
    rows = list(itertools.product(*(range(len(groups[at])) for at in order[:2])))
    columns = [[row[side] for row in rows] for side in (0, 1)]

    def unevenness(column: Sequence[int]) -> int:
        return sum(count**2 for other in columns for count in Counter(zip(other, column, strict=True)).values())

    for size in (len(groups[at]) for at in order[2:]):
        steps = itertools.product(range(size), range(size), (0, 1))
        columns.append(
            min(
                ([(a * i + b * j + c * (i // 2 + j // 3)) % size for i, j in rows] for a, b, c in steps), key=unevenness
            )
        )
    return [tuple(each[row[order.index(at)]] for at, each in enumerate(groups)) for row in zip(*columns, strict=True)]
