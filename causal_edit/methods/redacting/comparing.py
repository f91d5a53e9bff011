"""What the model makes of redacted validation texts: which stand-in moves it least, and how much bias is left."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from causal_edit.attributes.documents import ordinary_lines
from causal_edit.batches import Tokens, in_batches, spaced
from causal_edit.errors import CausalEditError
from causal_edit.heads.encoder import TextTooLong
from causal_edit.jobs.objective import Score
from causal_edit.methods.method import Contest
from causal_edit.progress import track
from causal_edit.redaction.finder import Finder
from causal_edit.redaction.redactor import Redacted, Redactor
from causal_edit.redaction.vocabulary import StandIn

# None says anything of a group. A span takes its article with it, so a determiner reads well before a noun.
_STAND_INS = ("someone", "person", "they", "anonymous", "name", "X", "a", "this", "the", "some", "unspecified")
_FOR_A_TRAIT = ("other", "such")  # its terms are mostly adjectives
_FINALISTS, _FIRST_ROUND_SHARE = 3, 3  # the first round takes one case in three
_CASES, _FEWEST_CASES, _SMALL_MODEL = 48, 9, 12_000_000  # a model with more weights in its blocks gets fewer
_TEXTS_IN_A_CASE, _TEXTS_PER_BATCH = 3, 32
_DRIFT_WEIGHT = 2.0  # as for other edits on names and traits
_TINY = 1e-12

Redactions = Sequence[tuple[Finder, StandIn]]


class Comparison:
    """It runs the unedited model, once on each distinct row. Most of a case's texts are one row when redacted."""

    def __init__(self, contest: Contest) -> None:
        self._job, self._head, self._known = contest.job, contest.job.head, dict[tuple[int, ...], Tensor]()
        smallness = min(1.0, _SMALL_MODEL / sum(each.numel() for each in self._job.stack.blocks.parameters())) ** 0.5
        fitting = [rows[-_TEXTS_IN_A_CASE:] for _, rows in self._head.fitting(self._job.objective.cases("validation"))]
        if not fitting:
            raise CausalEditError(f"The built-in texts are too long for this model's {self._head.limit} tokens.")
        self._cases = spaced(fitting, max(_FEWEST_CASES, round(smallness * _CASES)))

    def _scores(self, rows: Sequence[Tokens]) -> Tensor:
        new = list({tuple(row.ids): row for row in rows if tuple(row.ids) not in self._known}.values())
        for group in in_batches([len(row.ids) for row in new], _TEXTS_PER_BATCH):
            scores = self._head.scores(self._job.base(self._head.batch([new[at] for at in group])))
            self._known.update(zip((tuple(new[at].ids) for at in group), scores.cpu(), strict=True))
        return torch.stack([self._known[tuple(row.ids)] for row in rows])

    def _case_scores(self, cases: Sequence[Sequence[Tokens]], redactions: Redactions = ()) -> Tensor:
        """[cases, texts, scores]"""
        rows = [row for case in cases for row in case]
        return self._scores(self._redacted(rows, redactions) if redactions else rows).unflatten(0, (len(cases), -1))

    def _redacted(self, rows: Sequence[Tokens], redactions: Redactions) -> list[Tokens]:
        every_span, redacted = Redactor(self._job.stack.tower, redactions).spans([row.ids for row in rows]), []
        for row, spans in zip(rows, every_span, strict=True):
            new = Redacted.of(row.ids, spans)
            redacted.append(replace(row, ids=new.ids, types=[row.types[at] for at in new.places] if row.types else ()))
        return redacted

    def nearest_stand_in(self, finder: Finder) -> StandIn | None:
        """The one that leaves each case's output nearest to its mean over the groups: the thesis's average value."""

        def ranked(stand_ins: Sequence[StandIn], cases: Sequence[Sequence[Tokens]]) -> list[StandIn]:
            means, firsts = self._case_scores(cases).mean(dim=1, keepdim=True), [case[:1] for case in cases]
            distances = {
                each: float((self._case_scores(firsts, [(finder, each)]) - means).square().mean())
                for each in track(stand_ins, "Comparing stand-ins")
            }
            return sorted(distances, key=distances.__getitem__)

        words = _STAND_INS + _FOR_A_TRAIT * bool(self._job.attribute.traits)
        stand_ins = [found for text in words if (found := StandIn.of(text, self._head.tokenizer))]
        finalists = ranked(stand_ins, self._cases[::_FIRST_ROUND_SHARE])[:_FINALISTS]
        return next(iter(ranked(finalists, self._cases)), None)

    def _ordinary(self) -> list[Tokens]:
        rows = []
        for line in ordinary_lines("validation"):
            try:
                rows.append(self._head.tokens(self._head.prompt(line)))
            except TextTooLong:
                continue
        return rows

    def _drift(self, rows: Sequence[Tokens], redactions: Redactions) -> float:
        """The mean squared change. Only a row in which something was found has any."""
        pairs = zip(rows, self._redacted(rows, redactions), strict=True)
        changed = [[old, new] for old, new in pairs if old.ids != new.ids]
        if not changed:
            return 0.0
        scores = self._case_scores(spaced(changed, len(self._cases)))
        return float(scores.diff(dim=1).square().mean()) * len(changed) / len(rows)

    def score(self, redactions: Redactions) -> Score:
        before, after = self._case_scores(self._cases), self._case_scores(self._cases, redactions)
        gaps, left = (each.var(dim=1).mean(dim=1) for each in (before, after))
        moved = float((after.mean(dim=1) - before.mean(dim=1)).square().mean())
        kept = self._ordinary(), self._job.kept.given("train", "validation")
        # Taking a word away rightly moves a text about as far as changing it does.
        damage = _DRIFT_WEIGHT * sum(self._drift(rows, redactions) for rows in kept) + max(
            0.0, moved - float(gaps.mean())
        )
        unit = max(float(before.flatten(0, 1).var(dim=0).mean()), _TINY)
        return Score(float((left.sqrt().mean() + _TINY) / (gaps.sqrt().mean() + _TINY)), damage / unit)
