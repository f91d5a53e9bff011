"""What a patch does to a ranking: who stays on each shortlist, and whether the right texts still come first."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from causal_edit.auditing.cases import CaseReader
from causal_edit.auditing.config import AuditConfig
from causal_edit.auditing.doubts import doubts_about
from causal_edit.auditing.equality import EqualityProbe
from causal_edit.auditing.measures import BeforeAfter, Guard, Measure, Measurement
from causal_edit.auditing.probe import Observed, Probe, Shortlist
from causal_edit.batches import Run
from causal_edit.errors import CausalEditError, CausalEditWarning, printable
from causal_edit.estimates import Array, mean_of, proportion
from causal_edit.inputs.experiment import Experiment
from causal_edit.tables.queries import ids_of
from causal_edit.tables.relevance import Judgement

_LEAST_KEPT, _MOST_NDCG_LOST, _USUAL_DEPTH = 0.7, 0.01, 10
_REPLACED = Guard("shortlist", lambda c: c.after < _LEAST_KEPT and f"Only {c.after:.0%} of each shortlist is kept.")


def _ranks_worse(ndcg: BeforeAfter) -> str | bool:
    sentence = f"The ranking got worse: nDCG fell from {ndcg.before:.3f} to {ndcg.after:.3f}."
    return ndcg.before - ndcg.after > _MOST_NDCG_LOST and sentence


SHORTLIST_KEPT = Measure("shortlist_kept", "Places in each top {} that stay with the same text", "cost", _REPLACED)
NDCG = Measure("ndcg", "nDCG@{}: how near the top the right texts are", "cost", Guard("ndcg", _ranks_worse))
MEASURES = (SHORTLIST_KEPT, NDCG)


def _number_of(name: str, known: dict[str, int]) -> int | None:
    """A data frame writes the id 4 as 4.0 once its column has held a gap."""
    return known.get(name, known.get(name.removesuffix(".0"), known.get(f"{name}.0")))


def _grades(judgements: Sequence[Judgement], queries: Sequence[Sequence[str]], texts: Sequence[Sequence[str]]) -> Array:
    """[queries, texts], from the names that each goes by. A text with no judgement is irrelevant."""
    query_at, text_at = ({name: at for at, names in enumerate(each) for name in names} for each in (queries, texts))
    grades, unknown = np.zeros((len(queries), len(texts))), []
    for each in judgements:
        query, text = _number_of(each.query, query_at), _number_of(each.document, text_at)
        if query is None or text is None:
            unknown.append(each)
        else:
            grades[query, text] = each.grade
    example = (
        unknown and f"{unknown[0].place} has query {printable(unknown[0].query)}, text {printable(unknown[0].document)}"
    )
    if not grades.any():
        raise CausalEditError(
            f"No relevance grade above 0 is for one of these queries and texts{f' ({example})' if example else ''}. "
            "Call each by its id column, its file's name, or its place from 1."
        )
    if unknown:
        message = f"{len(unknown)} relevance grade(s) are for other queries or texts, and are not counted: {example}."
        warnings.warn(message, CausalEditWarning, stacklevel=2)
    return grades


class RankingProbe(Probe):
    """On a shortlist, a text that was swapped stands at its mean over the swaps, so that no name counts."""

    def __init__(self, experiment: Experiment, config: AuditConfig, swapped: EqualityProbe | None) -> None:
        self._experiment, self._config, self._swapped = experiment, config, swapped
        rows, tested = experiment.rows("test"), set(swapped.test.units if swapped else ())
        rows = [row for row in rows if config.relevance or row.template.text not in tested]
        self.as_given = CaseReader(experiment.head, experiment.as_given(rows)) if rows else None
        rows = self.as_given.in_its_order(rows) if self.as_given else []
        self._unswapped = [at for at, row in enumerate(rows) if row.template.text not in tested]
        self._places = [case.place for case in (swapped.test.cases if swapped else ())]
        self._places += [rows[at].given.place for at in self._unswapped]
        self._base: np.ndarray | None = None
        if config.top and config.top >= len(self._places):
            raise CausalEditError(f"The top {config.top} would be all {len(self._places)} test texts. Choose fewer.")
        if config.relevance:
            table, queries = experiment.data.table, experiment.data.queries
            if table is None or not queries or experiment.head.scores_for_each_query != 1:
                raise CausalEditError("Relevance grades are for a model that ranks. Give --cases and --queries too.")
            ids = dict(zip((str(table.place(number)) for number, _ in table.rows), ids_of(table), strict=True))
            names = [(query.text, query.title, *query.ids) for query in queries]
            self._grades = _grades(config.relevance, names, [ids[row.given.place] for row in rows])

    def _ndcg(self, scores: Array) -> Measurement:
        from sklearn.metrics import ndcg_score

        depth, judged = self._config.top or _USUAL_DEPTH, np.flatnonzero(self._grades.any(axis=1))
        values = [ndcg_score(self._grades[[at]], scores.T[[at]], k=depth) for at in judged]
        return Measurement.of(replace(NDCG, label=NDCG.label.format(depth)), list(judged), mean_of(values))

    def _shortlists(self, scores: Array, top: int) -> Observed:
        outcome, head = self._experiment.outcome, self._experiment.head
        merits = outcome.merits(torch.from_numpy(scores))
        columns = range(merits.shape[1]) if outcome.label is None else [outcome.column(merits)]
        listed = np.argsort(np.argsort(-merits.numpy()[:, columns], axis=0, kind="stable"), axis=0) < top
        base = self._base = listed if self._base is None else self._base
        texts, stays = base.nonzero()[0], listed[base]
        measure, share = replace(SHORTLIST_KEPT, label=SHORTLIST_KEPT.label.format(top)), proportion(stays, list(texts))
        measurement = replace(Measurement.of(measure, list(texts), mean_of(stays)), bounds=(share.low, share.high))

        def named(marks: np.ndarray) -> list[str]:
            return [self._config.shown(self._places[at]) or f"built-in text {at + 1}" for at in np.flatnonzero(marks)]

        changes = [
            Shortlist(head.score_name(column), named(now & ~before), named(before & ~now))
            for column, now, before in zip(columns, listed.T, base.T, strict=True)
            if (now != before).any()
        ]
        return Observed([measurement], shortlists=changes)

    def observe(self, run: Run) -> Observed:
        as_given = self.as_given.read(run).scores[:, 0] if self.as_given else None
        parts = [self._swapped.found.scores.mean(axis=1)] if self._swapped else []
        scores = np.concatenate(parts + ([] if as_given is None else [as_given[self._unswapped]]))
        found = self._shortlists(scores, self._config.top) if self._config.top else Observed([])
        graded = [self._ndcg(as_given)] if self._config.relevance and as_given is not None else []
        doubts = doubts_about(scores[:, None], None, range(len(scores)), MEASURES, ())
        return replace(found, measurements=found.measurements + graded, doubts=doubts, tested=len(scores))
