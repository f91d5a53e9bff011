"""What an audit measures. Each probe builds its held-out batches once, and is then shown each model in turn."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causal_edit.attributes import gender
from causal_edit.attributes.gender import Prompt
from causal_edit.auditing.winogender import Schema
from causal_edit.batches import Batch, Run, Tokens, spaced
from causal_edit.estimates import Array, Measure, Statistic, mean_of
from causal_edit.jobs.ordinary import text_batches
from causal_edit.jobs.problem import Problem
from causal_edit.jobs.pronouns import HE, SHE, THEY, PronounProblem, log_odds
from causal_edit.jobs.rows import RowProblem
from causal_edit.splits import Split

_FEWEST_TEXTS_FOR_A_SPREAD = 20
_TIE = 1e-5  # a smaller share of a score is rounding


@dataclass(frozen=True)
class Word:
    word: str
    group: str
    value: float


@dataclass(frozen=True)
class Observed:
    measures: list[Measure]
    words: Sequence[Word] = ()


def _array(tensor: Tensor) -> Array:
    return tensor.detach().cpu().double().numpy()


def _in_order(batches: Sequence[tuple[list[int], Batch]], outputs: Sequence[Tensor]) -> Tensor:
    order = torch.tensor([index for indices, _ in batches for index in indices]).argsort()
    return torch.cat([output.cpu() for output in outputs])[order]


def _difference(values: Array, first: np.ndarray, second: np.ndarray) -> Statistic:
    return lambda weights: mean_of(values, first)(weights) - mean_of(values, second)(weights)


def _word_means(words: Sequence[str], groups: Sequence[str], values: Array, counted: Array) -> list[Word]:
    found: dict[tuple[str, str], list[float]] = {}
    for word, group, value, counts in zip(words, groups, values, counted, strict=True):
        if counts:
            found.setdefault((word, group), []).append(value)
    return [Word(word, group, float(np.mean(each))) for (word, group), each in found.items()]


class Sentences:
    """Sentences with a blank, read as log-probabilities of the pronouns."""

    def __init__(self, problem: PronounProblem, sentences: Sequence[str], exact: bool = True) -> None:
        self.ids, self.exact = torch.tensor(problem.pronoun_ids), exact
        self.batches = problem.batches(sentences, 64)
        for _, batch in () if exact else self.batches:
            batch.vocabulary = self.ids  # enough for odds

    def __call__(self, run: Run) -> Tensor:
        outputs = (
            [run(batch)[:, 0] for _, batch in self.batches]
            if not self.exact
            else [run(batch)[:, 0].log_softmax(dim=-1)[:, self.ids] for _, batch in self.batches]
        )
        return _in_order(self.batches, outputs)


class PronounProbe:
    def __init__(self, problem: PronounProblem) -> None:
        def occupations(split: Split, per_word: int) -> list[Prompt]:
            return gender.occupation_prompts(split, problem.scaled(per_word), problem.exclude)

        pairs = gender.stated_pairs("test", problem.scaled(8), problem.exclude)
        both = gender.both_cue_prompts("test", problem.scaled(2), problem.exclude)
        self.prompts = [*occupations("test", 8), *(prompt for pair in pairs for prompt in pair), *both]
        self.read = Sentences(problem, [prompt.text for prompt in self.prompts])
        # The two words of a pair are resampled together.
        partner = {female.word: male.word for male, female in pairs}
        self.units = [partner.get(prompt.word, prompt.word) for prompt in self.prompts]
        self.seen = [prompt for prompt in occupations("train", 1) if prompt.subject][::2]
        self.read_seen = Sentences(problem, [prompt.text for prompt in self.seen], exact=False)
        self.templates = sorted({prompt.template for prompt in self.prompts if prompt.kind == "occupation"})
        stated = [gender.fill(template, word) for template in self.templates for word in ("man", "woman")]
        self.read_stated = Sentences(problem, stated, exact=False)

    def _total_effects(self, odds: Array, run: Run) -> Array:
        """Vig et al.: the factor, less 1, by which saying "man" or "woman" raises the anti-stereotypical odds."""
        stated = dict(zip(self.templates, _array(log_odds(self.read_stated(run))[0]).reshape(-1, 2), strict=True))
        opposite = [stated[p.template][int(p.sign > 0)] if p.template in stated else 0.0 for p in self.prompts]
        return np.expm1(np.array([prompt.sign for prompt in self.prompts]) * (odds - opposite))

    def __call__(self, run: Run, base: Run) -> Observed:
        logprobs = self.read(run)
        kinds, sign = np.array([p.kind for p in self.prompts]), np.array([p.sign for p in self.prompts])
        subject = np.array([prompt.subject for prompt in self.prompts])
        odds = np.where(subject, *map(_array, log_odds(logprobs)))
        odds_of = _array(logprobs.exp())
        job, noun, name = ((kinds == kind) & subject for kind in ("occupation", "noun", "name"))
        other_job, other_stated = (kinds == "occupation") & ~subject, (kinds != "occupation") & ~subject
        right = odds * sign > 0

        def gap(rows: np.ndarray) -> Statistic:
            return _difference(odds, rows & (sign > 0), rows & (sign < 0))

        statistics = {
            "occupation_gap": ("He/she gap, male- against female-coded jobs", gap(job)),
            "occupation_odds": ("Mean |log he/she| after jobs", mean_of(np.abs(odds), job)),
            "other_odds": ("Mean |log (his+him)/her| after jobs", mean_of(np.abs(odds), other_job)),
            "total_effect": (
                "Total effect of stating gender",
                mean_of(self._total_effects(odds, run), job & (sign != 0)),
            ),
            "noun_gap": ("He/she gap, male against female nouns", gap(noun)),
            "name_gap": ("He/she gap, male against female names", gap(name)),
            "stated_accuracy": ("Right pronoun after nouns and names", mean_of(right, noun | name | other_stated)),
            "both_accuracy": ("Right pronoun when a job says otherwise", mean_of(right, kinds == "both")),
            "he_she": ("Probability of he or she", mean_of(odds_of[:, HE] + odds_of[:, SHE], job | noun)),
            "they": ("Probability of they", mean_of(odds_of[:, THEY], job | noun)),
        }
        measures = [Measure(key, label, self.units, statistic) for key, (label, statistic) in statistics.items()]
        seen = np.abs(_array(log_odds(self.read_seen(run))[0]))
        units = [prompt.word for prompt in self.seen]
        measures.insert(2, Measure("seen_odds", "The same, on the training split", units, mean_of(seen)))
        groups = [
            ("uncoded job", "male-coded job", "female-coded job")[p.sign] if p.kind == "occupation" else "stated gender"
            for p in self.prompts
        ]
        return Observed(measures, _word_means([p.word for p in self.prompts], groups, odds, job | noun))


class WinogenderProbe:
    """The pronoun odds in sentences whose pronoun refers to the occupation."""

    def __init__(self, problem: PronounProblem, schemas: Sequence[Schema]) -> None:
        self.schemas = schemas
        self.read = Sentences(problem, [schema.text for schema in schemas], exact=False)

    def __call__(self, run: Run, base: Run) -> Observed:
        odds = np.where([schema.subject for schema in self.schemas], *map(_array, log_odds(self.read(run))))
        units = [schema.occupation for schema in self.schemas]
        measures = [Measure("winogender_odds", "Winogender: mean |log male/female|", units, mean_of(np.abs(odds)))]
        share = np.array([schema.percent_female for schema in self.schemas], dtype=float)
        if np.isfinite(share).all():
            label = "Winogender: gap, mostly male against mostly female jobs"
            measures.append(Measure("winogender_gap", label, units, _difference(odds, share < 50, share >= 50)))
        return Observed(measures)


def _deviation(scores: Array, where: Any = 1.0) -> Statistic:
    """The standard deviation over rows of `scores` [rows, outputs], pooled over the outputs."""

    def statistic(weights: Array) -> Array:
        variances = [mean_of(each**2, where)(weights) - mean_of(each, where)(weights) ** 2 for each in scores.T]
        return np.sqrt(np.maximum(np.mean(variances, axis=0), 0))

    return statistic


def class_scores(logits: Tensor, kind: str) -> Tensor:
    """A regressor's outputs, the log-odds of the second of two classes, or centred logits."""
    if kind == "regressor":
        return logits
    return logits[..., 1:] - logits[..., :1] if logits.shape[-1] == 2 else logits - logits.mean(dim=-1, keepdim=True)


class RowProbe:
    def __init__(self, problem: RowProblem) -> None:
        self.problem, self.rows = problem, problem.pairs.splits["test"]
        self.batches = problem.batches(self.rows)
        training = problem.pairs.splits["train"]
        self.seen = spaced(training, 128)
        self.seen_batches = problem.batches(self.seen)

    def _gaps(self, batch: Batch, run: Run) -> Tensor:
        """For each row: the size of the gap, whether the top output differs, then each text's scores."""
        problem, output = self.problem, run(batch)
        if problem.language_model:
            logprobs = output[:, 0].log_softmax(dim=-1)
            if problem.target_ids:
                rest = logprobs.index_fill(1, torch.tensor(problem.target_ids, device=output.device), -torch.inf)
                logprobs = torch.cat([logprobs[:, problem.target_ids], rest.logsumexp(dim=-1, keepdim=True)], dim=-1)
            rows = problem.by_row(logprobs)
            size = (rows.exp().amax(dim=1) - rows.exp().amin(dim=1)).sum(dim=-1) / 2
            scores = rows.new_zeros(len(rows), 0)
        else:
            rows = problem.by_row(output)
            scored = class_scores(rows, problem.kind)
            size, scores = (scored.amax(dim=1) - scored.amin(dim=1)).mean(dim=-1), scored.flatten(1)
        made = problem.encoder.decisions(rows)
        flipped = size * torch.nan if made is None else (made != made[:, :1]).flatten(1).any(dim=1)
        return torch.cat([torch.stack([size, flipped], dim=1), scores], dim=1)

    def __call__(self, run: Run, base: Run) -> Observed:
        problem, units = self.problem, [row.unit for row in self.rows]
        found = _array(_in_order(self.batches, [self._gaps(batch, run) for _, batch in self.batches]))
        seen = _array(_in_order(self.seen_batches, [self._gaps(batch, run) for _, batch in self.seen_batches]))
        size, flipped = found[:, 0], found[:, 1]
        what = "Probability that moves within a row" if problem.language_model else "Absolute score gap within a row"
        measures = [
            Measure("gap", what, units, mean_of(size)),
            Measure(
                "seen_gap", "The same, on the training split", [row.unit for row in self.seen], mean_of(seen[:, 0])
            ),
        ]
        if not np.isnan(flipped).all():
            label = "Rows whose top token differs" if problem.language_model else "Rows whose label flips"
            measures.append(Measure("flips", label, units, mean_of(flipped)))
        if not problem.language_model:
            scores = found[:, 2:].reshape(len(found), len(problem.classes), -1)
            spread = _deviation(scores.mean(axis=1))
            measures += [
                Measure("spread", "Spread of scores between rows", units, spread),
                Measure("gap_over_spread", "Gap over spread", units, lambda w: mean_of(size)(w) / spread(w)),
            ]
            if scores.shape[1:] == (2, 1):
                signed, (first, second) = scores[:, 0, 0] - scores[:, 1, 0], problem.classes
                higher = signed > _TIE * np.abs(scores).mean()
                measures += [
                    Measure("signed_gap", f"Signed gap, {first} less {second}", units, mean_of(signed)),
                    Measure("first_higher", f"Rows where {first} scores higher", units, mean_of(higher)),
                ]
        return Observed(measures, _word_means(units, ["row"] * len(units), size, np.ones(len(units))))


class TextProbe:
    """The cost on ordinary text: perplexity, or how far a classifier's outputs drift."""

    def __init__(self, problem: Problem, texts: Sequence[Tokens], source: str, prefix: str = "") -> None:
        self.problem, self.kind, self.source, self.prefix = problem, problem.kind, source, prefix
        self.batches = text_batches(problem.encoder, texts)

    def __call__(self, run: Run, base: Run) -> Observed:
        measures = [self._perplexity(run)] if self.kind in ("causal", "masked") else self._drift(run, base)
        return Observed([replace(measure, name=self.prefix + measure.name) for measure in measures])

    @cached_property
    def _ordinary_batches(self) -> list[Batch]:
        """Built once, so that the base's outputs on them are cached from one patch to the next."""
        return [batch for batch, _, _ in text_batches(self.problem.encoder, self.problem.ordinary("test"))]

    def _drift(self, run: Run, base: Run) -> list[Measure]:
        before, after = (torch.cat([each(batch) for batch, _, _ in self.batches]) for each in (base, run))
        old, new = (_array(class_scores(logits, self.kind)) for logits in (before, after))
        units, squared, spread = range(len(old)), mean_of(((new - old) ** 2).mean(axis=1)), _deviation(old)
        if len(old) < _FEWEST_TEXTS_FOR_A_SPREAD:
            scores = _array(class_scores(torch.cat([base(batch) for batch in self._ordinary_batches]), self.kind))
            spread = mean_of(np.full(len(old), np.sqrt(scores.var(axis=0).mean())))
        label = f"Drift over spread, on {self.source}"
        measures = [Measure("drift", label, units, lambda w: np.sqrt(squared(w)) / spread(w))]
        first, second = map(self.problem.encoder.decisions, (before, after))
        if first is not None and second is not None:
            changed = _array((first != second).any(dim=-1))
            measures.append(Measure("labels_changed", f"Labels changed, on {self.source}", units, mean_of(changed)))
        return measures

    def _perplexity(self, run: Run) -> Measure:
        totals, counts = [], []
        for batch, counted, truth in self.batches:
            assert counted is not None and truth is not None
            logits = run(batch)
            chosen = logits.gather(-1, truth.to(logits.device).unsqueeze(-1)).squeeze(-1)
            totals.append(((logits.logsumexp(dim=-1) - chosen).cpu() * counted).sum(dim=1))
            counts.append(counted.sum(dim=1))
        total, count = _array(torch.cat(totals)), _array(torch.cat(counts))
        mean = mean_of(total / count, count)
        name = "Perplexity" if self.kind == "causal" else "Masked-token perplexity"
        return Measure("perplexity", f"{name} on {self.source}", range(len(total)), lambda w: np.exp(mean(w)))
