"""Redaction: learn to find the attribute's words, then choose what to put in their place."""

from dataclasses import dataclass

from causal_edit.edits import Redact
from causal_edit.edits.redact import has_an_output_for_each_token
from causal_edit.engine.processes import Processes
from causal_edit.jobs.job import Job
from causal_edit.jobs.objective import Score
from causal_edit.methods.method import WORST_USEFUL_SCORE, Contest, Method, Plan
from causal_edit.methods.redacting.comparing import Comparison
from causal_edit.methods.redacting.training import trained_finder
from causal_edit.patches.record import Patch
from causal_edit.progress import stage

_STEPS_FOR_EACH_OF_THE_BUDGET, _FEWEST_STEPS = 6, 80
_TRAINING_SHARE = 0.75  # of the time
# A table of pairs may differ in more than a few words. If redaction leaves this much, the other methods get their turn.
_ENOUGH_FOR_A_TABLE = 0.5
_LONGEST_LENGTH = 2**31  # a tokenizer with no limit gives a number past this


def _lengths(job: Job) -> tuple[int, ...]:
    """Where a row may be cut: by the model's positions, its tokenizer, or the library that serves it."""
    positions = getattr(job.head.config, "max_position_embeddings", None)
    own = getattr(job.head.model, "max_seq_length", None)
    found = {job.head.limit, *([own, positions] if own else [])}
    return tuple(sorted(length for length in found if length and length < _LONGEST_LENGTH))


@dataclass(frozen=True)
class Redaction(Plan):
    form = "redact"

    def build(self, contest: Contest, processes: Processes) -> Patch | None:
        job = contest.job
        with stage(_TRAINING_SHARE):
            finder = trained_finder(job, self.steps)
        stand_in = None if finder is None else contest.once(Comparison).nearest_stand_in(finder)
        if finder is None or stand_in is None:
            return None
        return Patch([Redact(self.sites[0], finder, stand_in, job.attribute.name, _lengths(job))])

    def score(self, contest: Contest, patch: Patch) -> Score:
        return contest.once(Comparison).score([found for edit in patch.edits if (found := edit.redaction())])


class Redacting(Method):
    name, takes_any_stack, keeps_ordinary_text = "redact", True, False

    def obstacle(self, job: Job) -> str | None:
        if job.settings.layer is not None or job.settings.rank is not None:
            return "it has no layer or rank"
        if "equal" not in job.goals:
            return "this preset is about the next word, and names no words to redact"
        if has_an_output_for_each_token(job.runner.model):
            return "this model gives an output for each token"
        if not job.head.tokenizer.is_fast:
            return "it needs a fast tokenizer"
        return super().obstacle(job)

    def effort(self, job: Job) -> float:
        return 500.0  # the others seldom run after it

    def propose(self, contest: Contest) -> None:
        steps = max(_FEWEST_STEPS, _STEPS_FOR_EACH_OF_THE_BUDGET * contest.settings.budget)
        contest.attempt([Redaction((contest.job.site(0, "input"),), 0, None, steps)], "Fitting the redaction")

    def settles(self, contest: Contest) -> bool:
        enough = WORST_USEFUL_SCORE if contest.job.attribute.open_ended else _ENOUGH_FOR_A_TABLE
        return any(each.score.total < enough for each in contest.tried)
