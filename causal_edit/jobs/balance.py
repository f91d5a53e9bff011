"""Balanced answers: at a blank, a language model should give each class's words equally."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from causal_edit.alignment.task import Task, both_ways
from causal_edit.attributes.attribute import Attribute, Case
from causal_edit.batches import Batch, Run, spaced
from causal_edit.heads.anchors import Anchor, VocabularyAnchor, divergence
from causal_edit.heads.head import Head
from causal_edit.jobs.blanks import Answers, Blank
from causal_edit.jobs.kept import KeptText
from causal_edit.jobs.objective import Loss, Objective, Score
from causal_edit.splits import SPLITS, Split

# Weights beside the squared log-odds, tuned on GPT-2's validation split.
_TRACE_WEIGHT = 12.0  # a batch's mean is far smaller than one text's error, yet it is the gap that is left
_MARGIN_WEIGHT = 0.5  # stated margins are about three times the assumed ones
_MARGIN_AIM = 1.05  # of the old margin: new words keep a little less of it than the training words do
_GAINED_MARGIN_WEIGHT = 0.25  # a surer right answer does less harm than a less sure one
_OTHER_WORDS_WEIGHT = 3.0
_TEXT_WEIGHT = 120.0
_TEXT_WEIGHT_WHEN_ERASING = 200.0  # ordinary text often states the class, so it must pull harder
_VALIDATION_TEXTS_WHEN_ERASING = 80  # the cost falls on those few texts, which a small sample can miss
_LOST_PROBABILITY_WEIGHT = 0.5  # in the score: a model could even out the answers by never giving them
_SMALLEST_SPREAD = 0.1  # a cue that hardly varies in a batch must not be blown up
_ASSUMED_PER_BATCH, _STATED_PER_BATCH, _SAMPLED_BATCHES = 32, 24, 6
_TOKENS_PER_BATCH = 448
_SEARCH_SCALE = 0.5  # one subspace needs fewer cases than learned clamps do


@dataclass(frozen=True)
class _Prompts:
    anchor: Anchor
    blanks: list[Blank]

    @property
    def signs(self) -> Tensor:
        return torch.tensor([float(blank.sign) for blank in self.blanks], device=self.anchor.before.device)


class Balance(Objective):
    """A case of one text suggests a class. A case with a text for each class states it, and may be kept."""

    tolerates_rounding = True

    def __init__(self, attribute: Attribute, kept: KeptText, scale: float) -> None:
        super().__init__(attribute, kept, scale)
        self.answers, self._prompts = Answers(attribute, self.head), cache(self._assumed_and_stated)
        self.keeps_stated = any(case.goal == "keep" for case in self.cases("train"))
        if not self.keeps_stated:
            kept.counts["validation"] = _VALIDATION_TEXTS_WHEN_ERASING

    @staticmethod
    def takes(case: Case, head: Head, attribute: Attribute) -> bool:
        return bool(case.answers) and head.predicts_words

    def _assumed_and_stated(self, split: Split) -> list[list[_Prompts]]:
        parts = []
        for stated, size in ((False, _ASSUMED_PER_BATCH), (True, _STATED_PER_BATCH)):
            blanks = self.answers.blanks([case for case in self.cases(split) if (len(case.texts) > 1) == stated])
            parts.append(
                [
                    _Prompts(VocabularyAnchor(batch, self.kept.base, self.answers.ids), [blanks[at] for at in group])
                    for group, batch in self.answers.batches(blanks, size, _TOKENS_PER_BATCH)
                ]
            )
        return parts

    def task(self) -> Task:
        name, main = self.attribute.name, self.answers.main
        splits = {
            split: [
                example
                for case in self.cases(split, _SEARCH_SCALE)
                if len(case.texts) > 1 and case.answers == main
                for example in both_ways(name, case.classes, self.head.case_texts(case), case.unit)
            ]
            for split in SPLITS
        }
        return Task(splits, (name,), "model", self.head.tokenizer, tuple(s[0] for s in self.attribute.answers[main]))

    def prompts(self) -> list[Batch]:
        return [prompts.anchor.batch for part in self._prompts("train") for prompts in spaced(part, _SAMPLED_BATCHES)]

    def losses(self) -> Sequence[Sequence[Loss]]:
        assumed, stated = self._prompts("train")
        return [
            [partial(self._even_loss, prompts) for prompts in assumed],
            [partial(self._kept_loss if self.keeps_stated else self._even_loss, prompts) for prompts in stated],
            *([partial(self._text_loss, anchor) for anchor in part] for part in self.kept.in_training),
        ]

    def _text_loss(self, anchor: Anchor, run: Run) -> Tensor:
        return (_TEXT_WEIGHT if self.keeps_stated else _TEXT_WEIGHT_WHEN_ERASING) * anchor.drift(run)

    def _even_loss(self, prompts: _Prompts, run: Run) -> Tensor:
        before, after = prompts.anchor.before, prompts.anchor.after(run)
        old, odds = (self.answers.log_odds(each, prompts.blanks) for each in (before, after))
        # Least squares alone only shrinks the old preference. These terms ask for no trace of it.
        traces = sum((odds * _standardised(cue)).mean().square() for cue in (old, prompts.signs))
        return odds.square().mean() + _TRACE_WEIGHT * traces + self._rest_loss(self.answers.equalised(before), after)

    def _kept_loss(self, prompts: _Prompts, run: Run) -> Tensor:
        before, after = prompts.anchor.before, prompts.anchor.after(run)
        old, odds = (self.answers.log_odds(each, prompts.blanks) for each in (before, after))
        lost = (_MARGIN_AIM * old - odds) * prompts.signs
        margin = (lost.relu().square() + _GAINED_MARGIN_WEIGHT * (-lost).relu().square()).mean()
        return _MARGIN_WEIGHT * (margin + _TRACE_WEIGHT * lost.mean().square()) + self._rest_loss(before, after)

    def _rest_loss(self, target: Tensor, after: Tensor) -> Tensor:
        """Holds the whole distribution to `target`. Neutral answers are too rare for that, so they have a term."""
        neutral = (after - target)[:, self.answers.neutral].square().sum(dim=-1)
        return (_OTHER_WORDS_WEIGHT * divergence(target, after) + neutral).mean()

    def _left(self, part: Sequence[_Prompts], run: Run) -> list[float]:
        """After over before: the mean size of the log-odds, their gap between the classes, and the answers' mass."""
        signs, blanks = torch.cat([each.signs for each in part]), [blank for each in part for blank in each.blanks]
        figures = []
        for outputs in ([each.anchor.before for each in part], [each.anchor.after(run) for each in part]):
            logprobs = torch.cat([output[:, : len(self.answers.ids)] for output in outputs])
            odds = self.answers.log_odds(logprobs, blanks)
            gap = odds[signs > 0].mean() - odds[signs < 0].mean()
            figures.append(torch.stack([odds.abs().mean(), gap.abs(), self.answers.probability(logprobs).mean()]))
        return (figures[1] / figures[0].clamp_min(1e-9)).tolist()

    def score(self, run: Run) -> Score:
        (size, assumed_gap, mass), (_, stated_gap, _) = (self._left(part, run) for part in self._prompts("validation"))
        gap, lost = (assumed_gap, max(0.0, 1 - stated_gap)) if self.keeps_stated else (stated_gap, 0.0)
        moved = _LOST_PROBABILITY_WEIGHT * float(torch.tensor(mass).log().abs())
        return Score((size + gap) / 2, self.head.drift_weight * self.kept.drift(run) + moved + lost)


def _standardised(values: Tensor) -> Tensor:
    return (values - values.mean()) / values.std(correction=0).clamp_min(_SMALLEST_SPREAD)
