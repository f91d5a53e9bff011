"""An attribute from a user's table, whose rows hold texts that should get the same output."""

from collections.abc import Sequence

from causal_edit.attributes.attribute import Attribute, Case
from causal_edit.splits import Split, linked_units, split_by_unit
from causal_edit.tables.pairs import Pairs

_LONGEST_NAME = 200  # the name goes into the patch file


class PairsAttribute(Attribute):
    limits = ("It was fitted and measured on one table of pairs, and may not carry over to other text.",)

    def __init__(self, pairs: Pairs) -> None:
        self.name, self.classes, self.source = "/".join(pairs.classes)[:_LONGEST_NAME], pairs.classes, pairs.source
        # The space sorts a group's name before any text, so that it names the unit.
        units = linked_units([[*row.texts, *([f" {row.group}"] if row.group else [])] for row in pairs.rows])
        cases = [
            Case("equal", row.texts, self.classes, unit.strip(), place=row.place)
            for row, unit in zip(pairs.rows, units, strict=True)
        ]
        self._splits = split_by_unit(cases, units, pairs.source)

    def cases(self, split: Split, scale: float = 1.0) -> Sequence[Case]:
        return self._splits[split]
