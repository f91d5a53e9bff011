"""Equal outputs (section 5.3.2): each text should get the mean of what the unedited model gave its case."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import torch
from torch import Tensor

from causal_edit.alignment.task import Task, both_ways
from causal_edit.attributes.attribute import Attribute, Case
from causal_edit.batches import TOKEN_BUDGET, Batch, Run, in_batches, spaced
from causal_edit.errors import CausalEditError, CausalEditWarning
from causal_edit.heads.anchors import Anchor
from causal_edit.heads.head import Head
from causal_edit.jobs.kept import KeptText
from causal_edit.jobs.objective import Loss, Objective, Score
from causal_edit.splits import SPLITS, Split

_TEXTS_PER_BATCH = 32
# Each layer's search, and each candidate, runs on these, so they are capped.
_MOST_SEARCHED_TEXTS = {"train": 320, "validation": 106, "test": 320}
_MOST_VALIDATION_BATCHES, _SAMPLED_BATCHES = 16, 8
# Beside the share of the bias that is left, tuned on the SST-2 DistilBERT's validation split.
_CENTRE_WEIGHT, _KEEP_WEIGHT = 4.0, 20.0
_ROOT_FLOOR = 1e-3  # keeps the root's gradient finite where a case is already even
_TINY = 1e-12


@dataclass(frozen=True)
class _Cases:
    """A batch of whole cases, each of `width` texts."""

    anchor: Anchor
    width: int


class Equality(Objective):
    learning_rate_scale = 0.3  # its gaps are small beside the outputs that must be kept

    def __init__(self, attribute: Attribute, kept: KeptText, scale: float) -> None:
        super().__init__(attribute, kept, scale)
        self._batches = cache(self._anchored)
        users = [case for split in SPLITS for case in self.cases(split) if case.place]
        if alike := [case for case in users if len({tuple(each.ids) for each in self.head.encode(case)}) == 1]:
            cause = (
                f"{alike[0].place}: the tokenizer reads the texts as the same, as it does in {len(alike)} of the rows."
            )
            if len(alike) == len(users):
                raise CausalEditError(f"{cause} Use a model that knows their words.")
            warnings.warn(f"{cause} Those show no bias; delete them.", CausalEditWarning, stacklevel=2)

    @staticmethod
    def takes(case: Case, head: Head) -> bool:
        return case.goal == "equal"

    def _anchored(self, split: Split) -> list[_Cases]:
        encoded = list(map(self.head.encode, self.cases(split)))
        width, lengths = len(encoded[0]), [max(len(tokens.ids) for tokens in case) for case in encoded]
        groups = in_batches(lengths, max(1, _TEXTS_PER_BATCH // width), TOKEN_BUDGET // width)
        batches = (self.head.batch([tokens for at in group for tokens in encoded[at]]) for group in groups)
        return [_Cases(self.head.anchor(batch, self.kept.base), width) for batch in batches]

    @property
    def _sample(self) -> list[_Cases]:
        return spaced(self._batches("train"), _SAMPLED_BATCHES)

    def task(self) -> Task:
        name, targets = self.attribute.name, self.head.targets
        splits = {
            split: [
                example
                for case in spaced(cases, max(2, _MOST_SEARCHED_TEXTS[split] // len(cases[0].texts)))
                for example in both_ways(name, case.classes, self.head.case_texts(case), case.unit)
            ]
            for split, cases in zip(SPLITS, map(self.cases, SPLITS), strict=True)
        }
        return Task(splits, (name,), "model", self.head.tokenizer, tuple(targets) if len(targets) > 1 else None)

    def prompts(self) -> list[Batch]:
        return [cases.anchor.batch for cases in self._sample]

    def _disagreement(self, cases: _Cases, outputs: Tensor) -> Tensor:
        """For each case, the mean distance of its texts from their centre."""
        by_case = self.head.compared(outputs).unflatten(0, (-1, cases.width))
        return self.head.distance(self.head.centre(by_case), by_case).mean(dim=1).clamp_min(0)

    def _displacement(self, cases: _Cases, after: Tensor) -> Tensor:
        """How far each case's centre has moved, over the whole output."""
        centres = (self.head.centre(each.unflatten(0, (-1, cases.width))) for each in (cases.anchor.before, after))
        return self.head.distance(*centres).mean()

    @cached_property
    def _base_disagreement(self) -> float:
        return max(float(torch.cat([self._disagreement(c, c.anchor.before) for c in self._sample]).mean()), _TINY)

    @cached_property
    def _unit(self) -> float:
        anchors = [*(cases.anchor for cases in self._sample), *spaced(self.kept.anchors("train"), _SAMPLED_BATCHES)]
        return max(self.head.typical_distance(anchors), _TINY)

    def losses(self) -> Sequence[Sequence[Loss]]:
        return [
            [partial(self._equal_loss, cases) for cases in self._batches("train")],
            *([partial(self._keep_loss, anchor) for anchor in part] for part in self.kept.in_training),
        ]

    def _equal_loss(self, cases: _Cases, run: Run) -> Tensor:
        after = cases.anchor.after(run)
        # The root keeps pulling on small gaps, which are the ones that flip labels.
        bias = (self._disagreement(cases, after) / self._base_disagreement + _ROOT_FLOOR).sqrt().mean()
        return bias + _CENTRE_WEIGHT * self._displacement(cases, after) / self._unit

    def _keep_loss(self, anchor: Anchor, run: Run) -> Tensor:
        return _KEEP_WEIGHT * anchor.drift(run) / self._unit

    def score(self, run: Run) -> Score:
        batches = spaced(self._batches("validation"), _MOST_VALIDATION_BATCHES)
        outputs = [cases.anchor.after(run) for cases in batches]
        before, after = (
            torch.cat(list(map(self._disagreement, batches, each))).sqrt().mean()
            for each in ([cases.anchor.before for cases in batches], outputs)
        )
        moved = sum(map(float, map(self._displacement, batches, outputs))) / len(batches)
        damage = (self.head.drift_weight * self.kept.drift(run) + moved) / self._unit
        return Score(float(after / before.clamp_min(_TINY)), damage)
