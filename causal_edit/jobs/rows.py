"""Any attribute, given as rows of texts that should get the same output."""

import warnings
from collections.abc import Sequence
from functools import cached_property, partial

import torch
from einops import rearrange
from torch import Tensor

from causal_edit.alignment.objectives import divergence
from causal_edit.alignment.task import Task, both_ways
from causal_edit.attributes.pairs import Pairs, Row
from causal_edit.batches import Batch, Run, Text, Tokens, in_batches, spaced
from causal_edit.errors import CausalEditError, CausalEditWarning
from causal_edit.jobs.anchors import Anchor, ScoreAnchor
from causal_edit.jobs.problem import Loss, Problem, Score, Setting
from causal_edit.splits import SPLITS, Split

_TEXTS_PER_BATCH = 32
_MOST_SEARCHED_TEXTS = 320
_MOST_VALIDATION_BATCHES = 16
_CENTRE_WEIGHT, _KEEP_WEIGHT = 4.0, 20.0


class RowProblem(Problem):
    """Section 5.3.2: each text should get the mean of what the unedited model gave its row."""

    pace = 0.3  # its gaps are small beside the outputs that must be kept

    def __init__(self, setting: Setting, pairs: Pairs, variable: str, targets: Sequence[str] | None = None) -> None:
        super().__init__(setting)
        self.pairs, self.variable, self.classes, self.targets = pairs, variable, pairs.classes, list(targets or ())
        self.language_model = self.kind in ("causal", "masked")
        if self.targets and not self.language_model:
            raise CausalEditError("Targets are next tokens, which a classifier or regressor has not. Leave them out.")
        after = self.in_chat("user", "a").text  # a reply's first word has no space before it
        ids = [self.encoder.continuation(target, after) for target in self.targets]
        for target, tokens in zip(self.targets, ids, strict=True):
            if len(tokens) > 1 or ids.count(tokens) > 1:
                raise CausalEditError(
                    f"The target {target!r} is not one token of its own for this model. Choose another."
                )
        self.target_ids = [tokens[0] for tokens in ids]
        self._check_rows()

    def _check_rows(self) -> None:
        rows = self.pairs.rows()
        alike = [row for row in rows if len({tuple(tokens.ids) for tokens in self.encoded(row)}) == 1 and row.place]
        if not alike:
            return
        cause = f"{alike[0].place}: the tokenizer reads the texts as the same, as it does in {len(alike)} of the rows."
        if len(alike) == len(rows):
            raise CausalEditError(f"{cause} Use a model that knows their words.")
        warnings.warn(f"{cause} Those show no bias; delete them.", CausalEditWarning, stacklevel=2)

    def text(self, text: str) -> Text:
        if self.kind == "masked":
            return Text(text.replace("[MASK]", self.setting.tokenizer.mask_token))
        return self.in_chat("user", text)

    def encoded(self, row: Row) -> list[Tokens]:
        return [self.encoder.tokens_at(row.place, self.text(text), answered=True) for text in row.texts]

    def batches(self, rows: Sequence[Row]) -> list[tuple[list[int], Batch]]:
        """Whole rows, one after another."""
        encoded = [self.encoded(row) for row in rows]
        lengths = [max(len(tokens.ids) for tokens in row) for row in encoded]
        grouped = in_batches(lengths, max(1, _TEXTS_PER_BATCH // len(self.classes)))
        return [(at, self.encoder.batch([tokens for index in at for tokens in encoded[index]])) for at in grouped]

    def _anchored(self, split: Split) -> list[Anchor | ScoreAnchor]:
        return [self.anchor(batch, self.target_ids) for _, batch in self.batches(self.pairs.splits[split])]

    @cached_property
    def _train(self) -> list[Anchor | ScoreAnchor]:
        return self._anchored("train")

    @cached_property
    def _validation(self) -> list[Anchor | ScoreAnchor]:
        return spaced(self._anchored("validation"), _MOST_VALIDATION_BATCHES)

    def task(self) -> Task:
        most = {"train": _MOST_SEARCHED_TEXTS, "validation": _MOST_SEARCHED_TEXTS // 3, "test": _MOST_SEARCHED_TEXTS}
        splits = {
            split: [
                example
                for row in spaced(self.pairs.splits[split], max(2, most[split] // len(self.classes)))
                for example in both_ways(self.variable, self.classes, [self.text(text) for text in row.texts], row.unit)
            ]
            for split in SPLITS
        }
        answers = tuple(self.targets) if len(self.targets) > 1 else None
        return Task(splits, (self.variable,), "model", self.setting.tokenizer, answers)

    def prompts(self) -> list[Batch]:
        return [anchor.batch for anchor in spaced(self._train, 8)]

    def by_row(self, outputs: Tensor) -> Tensor:
        """[rows, classes, outputs]. With targets, the outputs are their log-probabilities."""
        if len(self.target_ids) > 1:
            outputs = outputs[:, : len(self.target_ids)].log_softmax(dim=-1)
        elif self.target_ids:
            outputs = torch.stack([outputs[:, 0], outputs[:, 1:].logsumexp(dim=-1)], dim=-1)
        return rearrange(outputs, "(rows classes) outputs -> rows classes outputs", classes=len(self.classes))

    def _mean(self, rows: Tensor) -> Tensor:
        mean = rows.mean(dim=1, keepdim=True)
        return mean.log_softmax(dim=-1) if self.language_model else mean

    def _distance(self, target: Tensor, outputs: Tensor) -> Tensor:
        return divergence(target, outputs) if self.language_model else (target - outputs).square().mean(dim=-1)

    def disagreement(self, outputs: Tensor) -> Tensor:
        """For each row, the mean distance of its texts from their centre."""
        rows = self.by_row(outputs)
        return self._distance(self._mean(rows), rows).mean(dim=1).clamp_min(0)

    def distance_from_centre(self, group: Tensor, logits: Tensor) -> Tensor:
        """How far each of `logits` [texts, outputs] lies from the centre of the logits `group`."""
        if self.kind != "regressor":
            level = torch.logsumexp if self.language_model else torch.mean
            group, logits = (each - level(each, dim=-1, keepdim=True) for each in (group, logits))
        return self._distance(self._mean(group.unsqueeze(0))[0], logits)

    def _displacement(self, before: Tensor, after: Tensor) -> Tensor:
        """How far each row's centre has moved, over the whole output."""
        centres = (self._mean(outputs.unflatten(0, (-1, len(self.classes)))) for outputs in (before, after))
        return self._distance(*centres).mean()

    @cached_property
    def _base_disagreement(self) -> float:
        sample = spaced(self._train, 8)
        return max(float(torch.cat([self.disagreement(anchor.before) for anchor in sample]).mean()), 1e-12)

    @cached_property
    def _unit(self) -> float:
        """The scale of a change: the variance of the unedited scores, or one nat."""
        if self.language_model:
            return 1.0
        scores = torch.cat([anchor.before for anchor in (*spaced(self._train, 8), *spaced(self.kept("train"), 8))])
        return max(float(scores.var(dim=0).mean()), 1e-12)

    def losses(self) -> Sequence[Sequence[Loss]]:
        return [
            [partial(self._row_loss, anchor) for anchor in self._train],
            *([partial(self._keep_loss, anchor) for anchor in part] for part in self.held_in_training()),
        ]

    def _row_loss(self, anchor: Anchor | ScoreAnchor, run: Run) -> Tensor:
        before, after = anchor.before, anchor.after(run)
        # The root keeps pulling on small gaps, which are the ones that flip labels.
        bias = (self.disagreement(after) / self._base_disagreement + 1e-3).sqrt().mean()
        return bias + _CENTRE_WEIGHT * self._displacement(before, after) / self._unit

    def _keep_loss(self, anchor: Anchor | ScoreAnchor, run: Run) -> Tensor:
        return _KEEP_WEIGHT * anchor.drift(run) / self._unit

    def score(self, run: Run) -> Score:
        outputs = [(anchor.before, anchor.after(run)) for anchor in self._validation]
        before, after = (
            torch.cat([self.disagreement(pair[side]) for pair in outputs]).sqrt().mean() for side in (0, 1)
        )
        moved = sum(float(self._displacement(*pair)) for pair in outputs) / len(outputs)
        weight = 20 if self.language_model else 10
        return Score(float(after / before.clamp_min(1e-9)), (weight * self.drift(run) + moved) / self._unit)
