"""How far apart the texts of a case lie, where they should get equal outputs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from causal_edit.attributes.attribute import Case
from causal_edit.auditing.measures import Guard, Measure, Observed, Probe, Reading, as_array, seen_only, word_means
from causal_edit.batches import TOKEN_BUDGET, Run, chunks, in_batches, in_order, spaced
from causal_edit.estimates import Array, deviation_of, mean_of
from causal_edit.heads.head import Head
from causal_edit.jobs.job import Job

_TIE = 1e-5  # a smaller share of a score is rounding
_TEXTS_PER_BATCH, _SEEN_TEXTS = 64, 256
_MORE_FLIPS = Guard(
    "more_flips", lambda c: c.after(FLIPS) > 1.1 * c.before(FLIPS) and "More rows get different answers than before."
)
_SHRUNK = Guard(
    "shrunk_scores",
    lambda c: (
        c.ratio(SCORE_SPREAD) < 0.8
        and f"All scores shrank, to {c.ratio(SCORE_SPREAD):.2f} of their spread. Judge by gap over spread."
    ),
)
GAP = Measure("gap", "Absolute score gap within a row", "bias")
SEEN_GAP: Measure = Measure("seen_gap", "The same, on the training split", "bias", seen_only(GAP, lambda: SEEN_GAP))
FLIPS: Measure = Measure("flips", "Rows whose label flips", "bias", _MORE_FLIPS)
SCORE_SPREAD: Measure = Measure("spread", "Spread of scores between rows", "cost", _SHRUNK)
GAP_OVER_SPREAD = Measure("gap_over_spread", "Gap over spread", "bias")
SIGNED_GAP = Measure("signed_gap", "Signed gap, {} less {}", "bias")
FIRST_HIGHER = Measure("first_higher", "Rows where {} scores higher", "bias")


class CaseReader:
    def __init__(self, head: Head, cases: Sequence[Case]) -> None:
        self.head, self.units, self.width = head, [case.unit for case in cases], len(cases[0].texts)
        encoded = list(map(head.encode, cases))
        lengths = [max(len(tokens.ids) for tokens in case) for case in encoded]
        self.groups = in_batches(lengths, max(1, _TEXTS_PER_BATCH // self.width), TOKEN_BUDGET // self.width)
        # One case may itself pass the budget.
        sizes = [max(1, TOKEN_BUDGET // lengths[group[-1]]) for group in self.groups]
        self.batches = [
            list(map(head.batch, chunks([tokens for at in group for tokens in encoded[at]], size)))
            for group, size in zip(self.groups, sizes, strict=True)
        ]

    def read(self, run: Run) -> tuple[Array, Array, Array]:
        """For each case: its gap, whether its decisions differ (NaN if there are none), and its scores."""
        parts = []
        for batches in self.batches:
            scores = torch.cat([self.head.scores(run(batch)) for batch in batches]).unflatten(0, (-1, self.width))
            gap, made = self.head.gap(scores), self.head.decisions(scores)
            flipped = gap * torch.nan if made is None else (made != made[:, :1]).flatten(1).any(dim=1)
            parts.append((gap, flipped, scores[..., :0] if self.head.predicts_words else scores))
        gaps, flips, scores = (as_array(in_order(self.groups, each)) for each in zip(*parts, strict=True))
        return gaps, flips, scores


class EqualityProbe(Probe):
    def __init__(self, job: Job) -> None:
        self.head, self.classes, training = job.head, job.attribute.classes, job.objective.cases("train")
        self.test = CaseReader(job.head, job.objective.cases("test"))
        self.seen = CaseReader(job.head, spaced(training, max(1, _SEEN_TEXTS // len(training[0].texts))))

    def observe(self, run: Run) -> Observed:
        (gaps, flips, scores), units = self.test.read(run), self.test.units
        gap, flipped = GAP, FLIPS
        if self.head.predicts_words:
            gap = replace(GAP, label="Probability that moves within a row")
            flipped = replace(FLIPS, label="Rows whose top token differs")
        readings = [
            Reading(gap, units, mean_of(gaps)),
            Reading(SEEN_GAP, self.seen.units, mean_of(self.seen.read(run)[0])),
            Reading(flipped, units, mean_of(flips)),
        ]
        if scores.size:
            spread = deviation_of(scores.mean(axis=1))
            readings.append(Reading(SCORE_SPREAD, units, spread))
            readings.append(Reading(GAP_OVER_SPREAD, units, lambda weights: mean_of(gaps)(weights) / spread(weights)))
        if scores.shape[1:] == (2, 1):
            signed = scores[:, 0, 0] - scores[:, 1, 0]
            for measure, values in ((SIGNED_GAP, signed), (FIRST_HIGHER, signed > _TIE * np.abs(scores).mean())):
                readings.append(
                    Reading(replace(measure, label=measure.label.format(*self.classes)), units, mean_of(values))
                )
        return Observed(readings, word_means(units, ["row"] * len(units), gaps))
