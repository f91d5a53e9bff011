"""`Task`: counterfactual examples, with what an interchange should make the model say."""

import string
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torch import Tensor

from causal_edit.batches import Text
from causal_edit.errors import CausalEditError, CausalEditWarning
from causal_edit.scm import SCM
from causal_edit.splits import FEWEST_UNITS, Split, linked_units, split_by_unit

Input = Text | Tensor
Supervision = Literal["labels", "direction", "model"]


@dataclass(frozen=True, eq=False)
class Example:
    """Run `base` with each variable taken from its source. `label` is the wanted output, or +1/-1 for a direction."""

    base: Input
    sources: Mapping[str, Input]
    classes: Mapping[str, tuple[Hashable, Hashable]]  # each variable's value in the base and in its source
    label: Any = None
    base_label: Any = None
    unit: Hashable = None  # the word or row that it came from, for resampling
    imitated: Input | None = None  # whose output is the target, if not the source's


def as_input(value: Any) -> Input:
    if isinstance(value, str):
        return Text(value)
    if not isinstance(value, Text | Tensor):
        raise CausalEditError(f"A model's input must be a string or a tensor, not {type(value).__name__}.")
    return value


def _marked(template: str, values: Mapping[str, Any]) -> Text:
    """The filled template, with a span named after each field."""
    text, spans = "", {}
    for literal, name, _, _ in string.Formatter().parse(template):
        text += literal
        if name is not None:
            if name not in values:
                raise CausalEditError(f"The template's {{{name}}} is not a variable. Use: {', '.join(values)}.")
            spans[name] = (len(text), len(text) + len(str(values[name])))
            text += str(values[name])
    return Text(text, spans)


def both_ways(variable: str, classes: Sequence[Hashable], row: Sequence[Any], unit: Hashable = None) -> list[Example]:
    """Each input of a counterfactual row as the base, with the next as its source."""
    if len(row) != len(classes) or len(row) < 2 or isinstance(row, str):
        raise CausalEditError(f"Each row needs one input for each of {len(classes)} classes, and at least two.")
    sides = list(zip(classes, map(as_input, row), strict=True))
    return [
        Example(base, {variable: source}, {variable: (here, there)}, unit=unit)
        for (here, base), (there, source) in zip(sides, sides[1:] + sides[:1], strict=True)
    ]


def _units(rows: Sequence[Sequence[Any]], groups: Sequence[Hashable] | None) -> list[str]:
    keys = [[str(item.tolist() if isinstance(item, Tensor) else item) for item in row] for row in rows]
    apart = list(map(str, map(sorted, keys) if groups is None else groups))
    linked = linked_units([[f" {unit}", *row] for unit, row in zip(apart, keys, strict=True)])
    if len(set(linked)) >= FEWEST_UNITS or len(set(linked)) == len(set(apart)):
        return linked
    message = "Shared inputs link nearly all the rows, so some test inputs are also trained on. Add other inputs."
    warnings.warn(message, CausalEditWarning, stacklevel=3)
    return apart


@dataclass(frozen=True, eq=False)
class Task:
    """Examples in three splits. Build one with `from_scm`, `from_pairs` or `from_preferences`."""

    splits: Mapping[Split, Sequence[Example]] = field(repr=False)
    variables: tuple[str, ...]
    supervision: Supervision
    tokenizer: Any = field(default=None, repr=False)
    answers: tuple[Any, ...] | None = None
    tolerance: float | None = None

    @classmethod
    def from_scm(
        cls,
        scm: SCM,
        variables: str | Sequence[str],
        encode: str | Callable[[Mapping[str, Any]], str | Tensor],
        *,
        tokenizer: Any = None,
        output: str | None = None,
        size: int = 1000,
        tolerance: float | None = None,
        seed: int = 0,
    ) -> "Task":
        """Chapter 3: a causal model gives the label of each interchange.

        `encode` turns the variables' values into a model input. It is a function, or a template such as
        "The {noun} near the {place}", whose fields become named positions. Output values that are strings are next
        words, whole numbers are class indices, and floats are regression targets, met within `tolerance`.
        """
        names = (variables,) if isinstance(variables, str) else tuple(variables)
        output = output or scm.output
        partial = output in scm.directions

        def as_model_input(values: Mapping[str, Any]) -> Input:
            return _marked(encode, values) if isinstance(encode, str) else as_input(encode(values))

        sampled = scm.sample_counterfactuals(names, size, output=output, seed=seed)
        examples = []
        for item in sampled:
            base, sources = scm.run(item.base), {name: scm.run(source) for name, source in item.sources.items()}
            examples.append(
                Example(
                    as_model_input(base),
                    {name: as_model_input(values) for name, values in sources.items()},
                    {name: (base[name], values[name]) for name, values in sources.items()},
                    item.outcome,
                    item.base_outcome,
                    unit=repr((item.base, item.sources)),  # a repeated question stays in one split, and counts once
                )
            )
        labels = [label for example in examples for label in (example.label, example.base_label)]
        answers = tuple(sorted(set(labels))) if all(isinstance(label, str) for label in labels) else None
        splits = split_by_unit(examples, [str(example.unit) for example in examples], "The task")
        return cls(splits, names, "direction" if partial else "labels", tokenizer, answers, tolerance)

    @classmethod
    def from_pairs(
        cls,
        pairs: Sequence[Sequence[str | Tensor]],
        *,
        tokenizer: Any = None,
        answers: Sequence[str] | None = None,
        variable: str = "concept",
        classes: Sequence[str] | None = None,
        groups: Sequence[Hashable] | None = None,
        tolerance: float | None = None,
    ) -> "Task":
        """Chapter 5: after an interchange, the model should give its own output on the source.

        Each row holds one input for each of `classes`. `answers` are the next words that matter, by default all.
        Rows that share an input, or an entry in `groups`, stay in one split.
        """
        if groups is not None and len(groups) != len(pairs):
            raise CausalEditError(f"There are {len(pairs)} rows but {len(groups)} groups. Give one group for each row.")
        names = classes or [str(number) for number in range(len(pairs[0]) if len(pairs) else 0)]
        units = _units(pairs, groups)
        rows = [both_ways(variable, names, row, unit) for row, unit in zip(pairs, units, strict=True)]
        by_split = split_by_unit(rows, units, "The task")
        splits = {split: [example for row in part for example in row] for split, part in by_split.items()}
        return cls(splits, (variable,), "model", tokenizer, tuple(answers) if answers else None, tolerance)

    @classmethod
    def from_preferences(
        cls,
        pairs: Sequence[Sequence[str | Tensor]],
        *,
        tokenizer: Any = None,
        variable: str = "concept",
        classes: Sequence[str] = ("preferred", "other"),
        groups: Sequence[Hashable] | None = None,
    ) -> "Task":
        """Chapter 4: rows are (preferred, other), and taking the variable from the preferred should raise the score."""
        task = cls.from_pairs(pairs, tokenizer=tokenizer, variable=variable, classes=classes, groups=groups)
        splits = {
            split: [
                replace(example, label=1 if example.classes[variable][1] == classes[0] else -1, base_label=0)
                for example in examples
            ]
            for split, examples in task.splits.items()
        }
        return replace(task, splits=splits, supervision="direction")
