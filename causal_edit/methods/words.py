"""Clamps on the attribute's own words, before the first layer mixes them into the text. No other token is touched."""

from dataclasses import dataclass, replace

from causal_edit.engine.processes import Processes
from causal_edit.jobs.job import Job
from causal_edit.methods.contrast import EMBEDDINGS, Contrast, contrast_clamp, contrast_ranks
from causal_edit.methods.lexicon import FAR, NEAR, Lexicon
from causal_edit.methods.method import Contest, Plan
from causal_edit.patches.record import Patch

_WHOLE_RANK = 768  # all of a small model's width; more would make a file of tens of MB
_MANY_NEIGHBOURS = 10  # a clamp of low rank does little harm to a word that it covers by mistake


def _lexicon(contest: Contest) -> Lexicon:
    return Lexicon(contest.job)


@dataclass(frozen=True)
class WordsMadeAlike(Plan):
    """Two words of a pair differ in far more than one shared direction, and a classifier reacts to all of it."""

    form = "words"
    neighbours: int = NEAR

    def build(self, contest: Contest, processes: Processes) -> Patch | None:
        edit = contest.once(_lexicon).clamp(self.neighbours, self.rank)
        return None if edit is None else Patch([edit])


class ContrastOnWords(Plan):
    """On every token, the same edit would nudge each text, and flip those near a classifier's boundary."""

    form = "contrast on words"

    def build(self, contest: Contest, processes: Processes) -> Patch | None:
        positions = contest.once(_lexicon).positions(_MANY_NEIGHBOURS)
        edit = contest.once(contrast_clamp, EMBEDDINGS, self.rank)
        return None if positions is None or edit is None else Patch([replace(edit, positions=positions)])


class Words(Contrast):
    name = "words"

    def obstacle(self, job: Job) -> str | None:
        if job.attribute.open_ended:
            return "it lists the words that it edits, and would miss new ones"
        return super().obstacle(job) if job.settings.layer is None else "it acts before the first layer"

    def propose(self, contest: Contest) -> None:
        (rank,) = contest.ranks(_WHOLE_RANK)
        plans: list[Plan] = [WordsMadeAlike((EMBEDDINGS,), rank, neighbours=count) for count in (NEAR, FAR)]
        plans += [ContrastOnWords((EMBEDDINGS,), rank) for rank in contrast_ranks(contest)]
        contest.attempt(plans, "Comparing edits on words")
