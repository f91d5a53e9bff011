"""Equal outputs (section 5.3.2): each text should get the mean of what the unedited model gave its case."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import torch
from torch import Tensor

from causal_edit.alignment.task import Task, both_ways
from causal_edit.attributes.attribute import Attribute, Case
from causal_edit.batches import TOKEN_BUDGET, Batch, Run, Tokens, in_batches, spaced
from causal_edit.errors import CausalEditError
from causal_edit.heads.anchors import Anchor
from causal_edit.heads.head import Head
from causal_edit.jobs.kept import KeptText
from causal_edit.jobs.objective import Loss, Objective, Score
from causal_edit.jobs.rows import note_on, warn_of_users_cases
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
class CaseBatch:
    """A batch of whole cases, each of `width` texts."""

    anchor: Anchor
    width: int


class Equality(Objective):
    learning_rate_scale = 0.3  # its gaps are small beside the outputs that must be kept

    def __init__(self, attribute: Attribute, kept: KeptText, scale: float) -> None:
        super().__init__(attribute, kept, scale)
        self.encoded, self._batches = cache(self._encoded), cache(self._anchored)

    @staticmethod
    def takes(case: Case, head: Head, attribute: Attribute) -> bool:
        return case.goal == "equal"

    def _encoded(self, split: Split) -> list[tuple[Case, list[Tokens]]]:
        found = list(self.head.fitting(self.cases(split)))
        warn_of_users_cases([note_on(case, rows) for case, rows in found])
        if not found:
            raise CausalEditError(f"The built-in texts are too long for this model's {self.head.limit} tokens.")
        return found

    def _anchored(self, split: Split, most: int | None = None) -> list[CaseBatch]:
        encoded = [rows for _, rows in self.encoded(split)]
        width, lengths = len(encoded[0]), [max(len(tokens.ids) for tokens in case) for case in encoded]
        groups = in_batches(lengths, max(1, _TEXTS_PER_BATCH // width), TOKEN_BUDGET // width)
        rows = ([tokens for at in group for tokens in encoded[at]] for group in spaced(groups, most or len(groups)))
        return [CaseBatch(self.head.anchor(self.head.batch(each), self.kept.base), width) for each in rows]

    def sample(self) -> list[CaseBatch]:
        return self._batches("train", _SAMPLED_BATCHES)

    def task(self) -> Task:
        name, targets = self.attribute.name, self.head.targets
        splits = {
            split: [
                example
                for case, _ in self.head.fitting(
                    spaced(cases, max(2, _MOST_SEARCHED_TEXTS[split] // len(cases[0].texts)))
                )
                for example in both_ways(name, case.classes, self.head.case_texts(case), case.unit)
            ]
            for split, cases in zip(SPLITS, map(self.cases, SPLITS), strict=True)
        }
        return Task(splits, (name,), "model", self.head.tokenizer, tuple(targets) if len(targets) > 1 else None)

    def prompts(self) -> list[Batch]:
        return [cases.anchor.batch for cases in self.sample()]

    def _disagreement(self, cases: CaseBatch, outputs: Tensor) -> Tensor:
        """For each case, the mean distance of its texts from their centre."""
        by_case = self.head.compared(outputs).unflatten(0, (-1, cases.width))
        return self.head.distance(self.head.centre(by_case), by_case).mean(dim=1).clamp_min(0)

    def _displacement(self, cases: CaseBatch, after: Tensor) -> Tensor:
        """How far each case's centre has moved, over the whole output."""
        centres = (self.head.centre(each.unflatten(0, (-1, cases.width))) for each in (cases.anchor.before, after))
        return self.head.distance(*centres).mean()

    @cached_property
    def base_disagreement(self) -> float:
        return max(float(torch.cat([self._disagreement(c, c.anchor.before) for c in self.sample()]).mean()), _TINY)

    @cached_property
    def unit(self) -> float:
        ordinary = spaced(self.kept.anchors("train"), _SAMPLED_BATCHES)
        return max(self.head.typical_distance([*(cases.anchor for cases in self.sample()), *ordinary]), _TINY)

    def losses(self) -> Sequence[Sequence[Loss]]:
        return [[partial(self._equal_loss, cases) for cases in self._batches("train")], *self._keep_losses()]

    def _keep_losses(self) -> list[list[Loss]]:
        return [[partial(self._keep_loss, anchor) for anchor in part] for part in self.kept.in_training]

    def _bias_loss(self, cases: CaseBatch, after: Tensor) -> Tensor:
        # The root keeps pulling on small gaps, which are the ones that flip labels.
        return (self._disagreement(cases, after) / self.base_disagreement + _ROOT_FLOOR).sqrt().mean()

    def _equal_loss(self, cases: CaseBatch, run: Run) -> Tensor:
        after = cases.anchor.after(run)
        return self._bias_loss(cases, after) + _CENTRE_WEIGHT * self._displacement(cases, after) / self.unit

    def _keep_loss(self, anchor: Anchor, run: Run) -> Tensor:
        return _KEEP_WEIGHT * anchor.drift(run) / self.unit

    def left_and_moved(self, run: Run) -> tuple[float, float]:
        """On the validation cases: the share of their disagreement that is left, and how far their centres moved."""
        batches = self._batches("validation", _MOST_VALIDATION_BATCHES)
        outputs = [cases.anchor.after(run) for cases in batches]
        before, after = (
            torch.cat(list(map(self._disagreement, batches, each))).sqrt().mean()
            for each in ([cases.anchor.before for cases in batches], outputs)
        )
        moved = sum(map(float, map(self._displacement, batches, outputs))) / len(batches)
        return float(after / before.clamp_min(_TINY)), moved

    def score(self, run: Run) -> Score:
        bias, moved = self.left_and_moved(run)
        return Score(bias, self.damage(self.kept.drift(run), moved) / self.unit)

    def damage(self, drift: float, moved: float) -> float:
        return self.head.drift_weight * drift + moved
