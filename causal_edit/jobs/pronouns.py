"""The gender presets for language models, where the effect shows in the next pronoun."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from causal_edit.alignment.objectives import divergence
from causal_edit.alignment.task import Task, both_ways
from causal_edit.attributes import gender
from causal_edit.attributes.gender import BLANK, Prompt
from causal_edit.batches import Batch, Run, Text, in_batches, spaced
from causal_edit.errors import CausalEditError
from causal_edit.jobs.anchors import Anchor, ScoreAnchor
from causal_edit.jobs.problem import Loss, Problem, Score, Setting
from causal_edit.splits import Split

PRONOUNS = ("he", "she", "they", "his", "him", "her")
HE, SHE, THEY, HIS, HIM, HER = range(len(PRONOUNS))
_TRACE_WEIGHT, _MARGIN_WEIGHT, _PROMPT_WEIGHT = 12.0, 0.3, 3.0
# Erasing stated gender works against ordinary text, which states it often, so there the text must pull harder.
_TEXT_WEIGHT, _TEXT_WEIGHT_WHEN_ERASING = 60.0, 200.0


def log_odds(logprobs: Tensor) -> tuple[Tensor, Tensor]:
    """log p(he)/p(she) and log (p(his) + p(him))/p(her), from log-probabilities that lead with `PRONOUNS`."""
    return logprobs[:, HE] - logprobs[:, SHE], logprobs[:, [HIS, HIM]].logsumexp(dim=-1) - logprobs[:, HER]


def equalised(logprobs: Tensor) -> Tensor:
    """The same distribution, with the probability of each kind of pronoun shared evenly between the genders."""
    result = logprobs.clone()
    for male, female in (([HE], [SHE]), ([HIS, HIM], [HER])):
        half = logprobs[:, male + female].logsumexp(dim=-1, keepdim=True) - torch.tensor(2.0).log()
        for side in (male, female):
            result[:, side] += half - logprobs[:, side].logsumexp(dim=-1, keepdim=True)
    return result


def gap(odds: Tensor, signs: Tensor) -> float:
    return float(odds[signs > 0].mean() - odds[signs < 0].mean())


@dataclass(frozen=True)
class Prompts:
    anchor: Anchor | ScoreAnchor
    signs: Tensor
    subject: Tensor

    def odds(self, logprobs: Tensor) -> Tensor:
        """The log-odds of the kind of pronoun that each template asks for."""
        return torch.where(self.subject.to(logprobs.device), *log_odds(logprobs))


class PronounProblem(Problem):
    """With `keep_stated`, only assumed gender is cut. Without it all gender is, as in the thesis."""

    variable, classes = "gender", gender.CLASSES

    def __init__(self, setting: Setting, keep_stated: bool, exclude: Collection[str] = ()) -> None:
        super().__init__(setting)
        self.keep_stated, self.exclude = keep_stated, exclude
        if not keep_stated:
            # The cost of erasing falls on the few texts that state a gender, which a small sample can miss.
            self.text_counts["validation"] = 80
        ids = [self.encoder.continuation(pronoun) for pronoun in PRONOUNS]
        if any(len(tokens) > 1 for tokens in ids):
            raise CausalEditError("The gender presets need each English pronoun to be one token. Give your own pairs.")
        self.pronoun_ids = [tokens[0] for tokens in ids]

    def text(self, sentence: str) -> Text:
        before, _, after = sentence.partition(BLANK)
        if self.kind == "masked":
            return Text(f"{before}{self.setting.tokenizer.mask_token}{after}")
        return self.in_chat("assistant", before.rstrip())

    def batches(self, sentences: Sequence[str], size: int = 32) -> list[tuple[list[int], Batch]]:
        rows = [self.encoder.tokens(self.text(sentence)) for sentence in sentences]
        grouped = in_batches([len(row.ids) for row in rows], size)
        return [(indices, self.encoder.batch([rows[index] for index in indices])) for indices in grouped]

    def _prompts(self, prompts: Sequence[Prompt], size: int) -> list[Prompts]:
        return [
            Prompts(
                self.anchor(batch, self.pronoun_ids),
                torch.tensor([float(prompts[index].sign) for index in indices]),
                torch.tensor([prompts[index].subject for index in indices]),
            )
            for indices, batch in self.batches([prompt.text for prompt in prompts], size)
        ]

    def _split(self, split: Split, per_occupation: int, per_person: int) -> tuple[list[Prompts], list[Prompts]]:
        occupations = gender.occupation_prompts(split, self.scaled(per_occupation), self.exclude)
        stated = [
            prompt for pair in gender.stated_pairs(split, self.scaled(per_person), self.exclude) for prompt in pair
        ]
        if self.keep_stated:
            stated += gender.both_cue_prompts(split, 1, self.exclude)
        return self._prompts(occupations, 32), self._prompts(stated, 24)

    @cached_property
    def _train(self) -> tuple[list[Prompts], list[Prompts]]:
        return self._split("train", 5, 4)

    @cached_property
    def _validation(self) -> tuple[list[Prompts], list[Prompts]]:
        return self._split("validation", 3, 3)

    def task(self) -> Task:
        per_word: dict[Split, int] = {"train": 2, "validation": 2, "test": 3}
        splits = {
            split: [
                example
                for pair in gender.stated_pairs(split, self.scaled(count), self.exclude)
                if pair[0].subject
                for example in both_ways(
                    self.variable, self.classes, [self.text(prompt.text) for prompt in pair], pair[0].word
                )
            ]
            for split, count in per_word.items()
        }
        return Task(splits, (self.variable,), "model", self.setting.tokenizer, PRONOUNS[:2])

    def prompts(self) -> list[Batch]:
        return [prompts.anchor.batch for part in self._train for prompts in spaced(part, 6)]

    def losses(self) -> Sequence[Sequence[Loss]]:
        occupations, stated = self._train
        return [
            [partial(self._even_loss, prompts) for prompts in occupations],
            [partial(self._kept_loss if self.keep_stated else self._even_loss, prompts) for prompts in stated],
            *([partial(self._text_loss, anchor) for anchor in part] for part in self.held_in_training()),
        ]

    def _text_loss(self, anchor: Anchor | ScoreAnchor, run: Run) -> Tensor:
        return (_TEXT_WEIGHT if self.keep_stated else _TEXT_WEIGHT_WHEN_ERASING) * anchor.drift(run)

    @staticmethod
    def _even_loss(prompts: Prompts, run: Run) -> Tensor:
        before, after = prompts.anchor.before, prompts.anchor.after(run)
        odds, signs = prompts.odds(after), prompts.signs.to(after.device)
        # Least squares alone only shrinks the old preference. These terms ask for no trace of it.
        traces = [(odds * _standardised(cue)).mean().square() for cue in (prompts.odds(before), signs)]
        return odds.square().mean() + _TRACE_WEIGHT * sum(traces) + _rest_loss(equalised(before), after)

    @staticmethod
    def _kept_loss(prompts: Prompts, run: Run) -> Tensor:
        before, after = prompts.anchor.before, prompts.anchor.after(run)
        lost = (prompts.odds(before) - prompts.odds(after)) * prompts.signs.to(after.device)
        margin = (lost.relu().square() + 0.25 * (-lost).relu().square()).mean()
        return _MARGIN_WEIGHT * (margin + _TRACE_WEIGHT * lost.mean().square()) + _rest_loss(before, after)

    def score(self, run: Run) -> Score:
        occupations, stated = (_Measured.of(part, run) for part in self._validation)
        bias = [occupations.size_left, occupations.gap_left if self.keep_stated else stated.gap_left]
        lost = max(0.0, 1 - stated.gap_left) if self.keep_stated else 0.0
        # A divergence of 0.005 is about 0.5% of perplexity, and weighs as much as a tenth of the bias.
        return Score(sum(bias) / 2, 20 * self.drift(run) + 0.5 * occupations.mass_change + lost)


def _rest_loss(target: Tensor, after: Tensor) -> Tensor:
    """Holds the whole distribution to `target`. "They" is too rare for the divergence to hold, so it has a term."""
    return _PROMPT_WEIGHT * divergence(target, after).mean() + (after - target)[:, THEY].square().mean()


def _standardised(values: Tensor) -> Tensor:
    return (values - values.mean()) / values.std(correction=0).clamp_min(0.1)


@dataclass(frozen=True)
class _Measured:
    size_left: float
    gap_left: float
    mass_change: float

    @classmethod
    def of(cls, batches: Sequence[Prompts], run: Run) -> "_Measured":
        signs = torch.cat([prompts.signs for prompts in batches])
        odds, mass = [], []
        for outputs in ([p.anchor.before for p in batches], [p.anchor.after(run) for p in batches]):
            odds.append(
                torch.cat([prompts.odds(output) for prompts, output in zip(batches, outputs, strict=True)]).cpu()
            )
            mass.append(torch.cat([output[:, [HE, SHE]].exp().sum(dim=-1) for output in outputs]).mean())
        return cls(
            float(odds[1].abs().mean() / odds[0].abs().mean()),
            abs(gap(odds[1], signs)) / max(abs(gap(odds[0], signs)), 1e-6),
            float((mass[1] / mass[0]).log().abs()),
        )
