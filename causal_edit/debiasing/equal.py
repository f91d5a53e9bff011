"""Equal outputs: the texts of a case should all get the mean of what the unedited model gave them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from causal_edit.batches import Batch, Run, Tokens, in_batches, spaced
from causal_edit.debiasing import losses
from causal_edit.debiasing.kept import KeptText
from causal_edit.debiasing.objective import Loss, Score
from causal_edit.debiasing.recipes import EqualRecipe, Recipe
from causal_edit.debiasing.references import Reference, WordReference
from causal_edit.debiasing.states import Standardiser, WatchedStates
from causal_edit.engine.distances import Distance, logit_divergence, squared_distance
from causal_edit.heads.language import LanguageModel
from causal_edit.inputs.experiment import Experiment
from causal_edit.inputs.notes import note_on, require_any, warn_of_users_cases
from causal_edit.splits import Split

_FEWEST_SAMPLED_CASES, _SAMPLED_KEPT_BATCHES = 8, 8
_TINY = 1e-12


@dataclass(frozen=True)
class _CaseBatch:
    """Whole cases, each of `width` texts. A text to keep is a case of one."""

    reference: Reference
    width: int = 1

    @property
    def distance(self) -> Distance:
        return logit_divergence if isinstance(self.reference, WordReference) else squared_distance


class _Outputs(NamedTuple):
    """Each is [cases, texts, numbers], in units of how far unrelated texts lie apart."""

    scores: Tensor
    states: Sequence[Tensor] = ()


class EqualOutputs:
    def __init__(self, experiment: Experiment, kept: KeptText, recipe: Recipe, scale: float) -> None:
        self._experiment, self._head, self._kept = experiment, experiment.head, kept
        self._recipe, self._scale, self._encoded = recipe, scale, cache(self._encode)
        self._states = WatchedStates(self._head, recipe) if recipe.state_weight else None

    # Training

    def losses(self) -> Sequence[Sequence[Loss]]:
        cases = [partial(self._case_loss, each) for each in self._batches(self._encoded("train"), self._states)]
        kept = [
            [partial(self._keep_loss, self._recipe.keep_weights[part.kind], each) for each in part.references]
            for part in self._kept.in_training
        ]
        if self._recipe.keeps_in_turns:
            kept = [[part[at % len(part)] for at in range(max(map(len, kept))) for part in kept]]
        return [cases, *kept]

    def _case_loss(self, batch: _CaseBatch, run: Run) -> Tensor:
        recipe, (before, after) = self._recipe, self._before_and_after(batch, run)
        score_gap, *state_gaps = self._base_gaps
        loss = recipe.gap_weight * losses.gap_loss(self._compared(after.scores), score_gap, batch.distance)
        for old, new, gap in zip(before.states, after.states, state_gaps, strict=True):
            state_loss = losses.state_gap_loss(old, new, gap, recipe.state_floor)
            loss = loss + recipe.state_weight * state_loss / len(state_gaps)
        return loss + recipe.centre_weight * _centre_drift(before, after, batch.distance)

    def _keep_loss(self, weight: float, reference: Reference, run: Run) -> Tensor:
        if self._states and not isinstance(reference, WordReference):
            reference = Reference(self._states.watching(reference.batch, 1), self._experiment.base)
        batch = _CaseBatch(reference)
        loss = weight * _centre_drift(*self._before_and_after(batch, run), batch.distance)
        return loss if (scale := self._recipe.keep_scale) is None else scale * (loss / scale).log1p()

    # Validation

    def score(self, run: Run) -> Score:
        old_gaps, gaps, drifts = [], [], []
        for batch in self._validation:
            before, after = self._before_and_after(batch, run)
            old_gaps.append(losses.gaps(self._compared(before.scores), batch.distance))
            gaps.append(losses.gaps(self._compared(after.scores), batch.distance))
            drifts.append(_centre_drift(before, after, batch.distance))
        old_gap, gap = torch.cat(old_gaps), torch.cat(gaps)
        # Taking a word away rightly moves a text about as far as changing it does.
        cost = max(0.0, float(torch.stack(drifts).mean() - old_gap.mean()))
        for part in self._kept.in_validation:
            for batch in map(_CaseBatch, part.references):
                drift = float(_centre_drift(*self._before_and_after(batch, run), batch.distance))
                cost += self._recipe.keep_costs[part.kind] * drift / len(part.references)
        return Score(float(gap.sqrt().mean() / old_gap.sqrt().mean().clamp_min(_TINY)), cost)

    # From cases to batches

    def _encode(self, split: Split) -> list[list[Tokens]]:
        found = list(self._head.encodable(self._experiment.cases(split, self._scale)))
        warn_of_users_cases([note_on(case, rows) for case, rows in found])
        require_any(found, self._head)
        return [rows for _, rows in found]

    def _batches(self, cases: Sequence[list[Tokens]], states: WatchedStates | None = None) -> list[_CaseBatch]:
        head, base, width = self._head, self._experiment.base, len(cases[0])
        lengths = [width * max(len(row.ids) for row in rows) for rows in cases]
        batches = []
        for group in in_batches(lengths, max(1, EqualRecipe.texts_per_step // width), EqualRecipe.tokens_per_step):
            batch = head.batch([row for at in group for row in cases[at]])
            if isinstance(head, LanguageModel) and head.output == "words":
                reference: Reference = WordReference(batch, base, head.target_ids)
            else:
                reference = Reference(states.watching(batch, width) if states else batch, base)
            batches.append(_CaseBatch(reference, width))
        return batches

    def _some_batches(self, split: Split, texts: int, states: WatchedStates | None = None) -> list[_CaseBatch]:
        cases = self._encoded(split)
        return self._batches(spaced(cases, max(_FEWEST_SAMPLED_CASES, texts // len(cases[0]))), states)

    @cached_property
    def _validation(self) -> list[_CaseBatch]:
        return self._some_batches("validation", EqualRecipe.validation_texts)

    @cached_property
    def _sample(self) -> list[_CaseBatch]:
        return self._some_batches("train", EqualRecipe.sampled_texts, self._states)

    def sampled_batches(self) -> list[Batch]:
        return [each.reference.batch for each in self._sample]

    # From a model's outputs to numbers that can be compared

    def _before_and_after(self, batch: _CaseBatch, run: Run) -> tuple[_Outputs, _Outputs]:
        return self._outputs(batch, batch.reference.before()), self._outputs(batch, batch.reference.after(run))

    def _outputs(self, batch: _CaseBatch, rows: Tensor) -> _Outputs:
        states: list[Tensor] = []
        if self._states and batch.reference.batch.watched is not None:
            rows, watched = self._states.split(rows)
            states = self._standardiser(watched)
        if not isinstance(batch.reference, WordReference):  # whose unit is the nat
            rows = self._head.levelled(rows) / self._unit**0.5
        scores, *states = (each.unflatten(0, (-1, batch.width)) for each in (rows, *states))
        return _Outputs(scores, states)

    def _compared(self, scores: Tensor) -> Tensor:
        """Of a vocabulary, the targets if there are any. They lead it, and a sole one is set against all the rest."""
        count = len(self._head.targets) if self._head.output == "words" else 0
        if count == 1:
            return torch.stack([scores[..., 0], scores[..., 1:].logsumexp(dim=-1)], dim=-1)
        return scores[..., :count] if count else scores

    @cached_property
    def _sampled_rows(self) -> list[Tensor]:
        return [each.reference.before() for each in self._sample]

    @cached_property
    def _standardiser(self) -> Standardiser:
        assert self._states is not None
        return Standardiser.of(self._states.split(torch.cat(self._sampled_rows))[1])

    @cached_property
    def _unit(self) -> float:
        if self._recipe.unit is not None:
            return self._recipe.unit
        rows = [self._states.split(each)[0] if self._states else each for each in self._sampled_rows]
        if not self._head.predicts_words:
            rows += [each.before() for each in spaced(self._kept.ordinary("train"), _SAMPLED_KEPT_BATCHES)]
        return max(float(self._head.levelled(torch.cat(rows)).var(dim=0).mean()), _TINY)

    @cached_property
    def _base_gaps(self) -> list[float]:
        """Without an edit, the mean gap of the scores, and then of each group of states."""
        by_batch = []
        for batch, rows in zip(self._sample, self._sampled_rows, strict=True):
            scores, states = self._outputs(batch, rows)
            by_batch.append(
                torch.stack([losses.gaps(self._compared(scores), batch.distance), *map(losses.gaps, states)])
            )
        return torch.cat(by_batch, dim=1).mean(dim=1).clamp_min(_TINY).tolist()


def _centre_drift(before: _Outputs, after: _Outputs, distance: Distance) -> Tensor:
    """Of each case's mean: the scores', and on average the states'."""
    drift = losses.drift_loss(before.scores.mean(dim=1), after.scores.mean(dim=1), distance)
    for old, new in zip(before.states, after.states, strict=True):
        drift = drift + losses.drift_loss(old.mean(dim=1), new.mean(dim=1)) / len(after.states)
    return drift
