"""What an interchange did to each example, and the figures and tables that are made from that."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from torch import Tensor

from causal_edit.alignment.examples import Example, shown
from causal_edit.estimates import Estimate, average, proportion

MEASURES = {
    "iia": "IIA",
    "iia_changed": "IIA where the output should change",
    "iia_unchanged": "IIA where the output should stay",
    "log_odds_ratio": "Log odds-ratio",
    "logit_difference": "Logit difference",
    "loss": "Loss",
}


@dataclass(frozen=True)
class ExampleResults:
    """One entry for each example of a split, in its order. `changed` marks those whose output should change.

    The logit difference is the target's score less that of the base's answer, and the log odds-ratio is how much the
    interchange raised it. Both are NaN where those are one answer, and for outputs that are not classes.
    """

    hits: Tensor
    changed: Tensor
    losses: Tensor
    predicted: Tensor
    logit_difference: Tensor
    log_odds_ratio: Tensor

    @property
    def loss(self) -> float:
        return float(self.losses.mean())

    def means(self) -> dict[str, float | None]:
        """Each of `MEASURES`, or None if no example has it."""
        parts = (self.hits, self.hits[self.changed], self.hits[~self.changed])
        means = [part.float().nanmean() for part in (*parts, self.log_odds_ratio, self.logit_difference, self.losses)]
        return {name: None if mean.isnan() else float(mean) for name, mean in zip(MEASURES, means, strict=True)}

    def rows(self, examples: Sequence[Example], answers: Sequence[Any]) -> list[dict[str, Any]]:
        """`answers` name the classes, if there are any."""
        values = {item.name: getattr(self, item.name).tolist() for item in fields(self)}
        return [
            {"example": at, "row": example.row, "base": shown(example.base)}
            | {"source" if len(example.classes) == 1 else f"source_{k}": shown(v) for k, v in example.sources.items()}
            | {"label": example.label, "base_label": example.base_label}
            | {"predicted": answers[values["predicted"][at]] if answers else values["predicted"][at]}
            | {"correct": values["hits"][at], "should_change": values["changed"][at]}
            | {name: values[name][at] for name in ("log_odds_ratio", "logit_difference")}
            | {"loss": values["losses"][at]}
            for at, example in enumerate(examples)
        ]


@dataclass(frozen=True)
class Accuracy:
    """Interchange intervention accuracy on all test examples, then each figure that the examples allow."""

    iia: Estimate
    iia_changed: Estimate | None
    iia_unchanged: Estimate | None = None
    log_odds_ratio: Estimate | None = None
    logit_difference: Estimate | None = None

    @classmethod
    def of(cls, outcome: ExampleResults, examples: Sequence[Example]) -> "Accuracy":
        units = [example.unit for example in examples]

        def on(chosen: Tensor) -> Estimate | None:
            return proportion(outcome.hits[chosen], list(itertools.compress(units, chosen))) if chosen.any() else None

        margins = (average(each, units) for each in (outcome.log_odds_ratio, outcome.logit_difference))
        return cls(proportion(outcome.hits, units), on(outcome.changed), on(~outcome.changed), *margins)
