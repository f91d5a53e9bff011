"""Closed-form removal of every main direction in which a case's texts differ, and not of their mean alone."""

from dataclasses import dataclass

from causal_edit.edits import Clamp
from causal_edit.engine.processes import Processes
from causal_edit.jobs.job import Job
from causal_edit.methods.activations import class_activations, whiteners
from causal_edit.methods.erasure import contrast_eraser
from causal_edit.methods.method import Contest, Method, Plan, evenly
from causal_edit.patches.record import Patch
from causal_edit.sites import Site

EMBEDDINGS = Site(0, "input")
_WIDE_RANK = 16  # pairs of words differ in more ways than there are classes


def contrast_ranks(contest: Contest) -> list[int]:
    return contest.ranks(len(contest.job.attribute.classes), _WIDE_RANK)


def contrast_clamp(contest: Contest, site: Site, rank: int) -> Clamp | None:
    job = contest.job
    _, differences, _ = class_activations(job, site)
    if not len(differences):
        return None
    return Clamp(site, *contrast_eraser(differences, whiteners(job, [site], job.positions)[0], rank), job.positions)


@dataclass(frozen=True)
class ContrastErased(Plan):
    form = "contrast"

    def build(self, contest: Contest, processes: Processes) -> Patch | None:
        edit = contest.once(contrast_clamp, self.sites[0], self.rank)
        return None if edit is None else Patch([edit])


class Contrast(Method):
    name = "contrast"

    def obstacle(self, job: Job) -> str | None:
        if job.attribute.open_ended and job.settings.method != self.name:
            return "its words differ in more ways than a few directions hold"
        return super().obstacle(job) if "equal" in job.goals else "it needs texts that should get equal outputs"

    def propose(self, contest: Contest) -> None:
        """In the lower half, before the words are mixed into the rest of the text."""
        sites = [Site(layer) for layer in evenly(contest.layers[: 1 + len(contest.layers) // 2], 2)]
        sites += [EMBEDDINGS] if contest.settings.layer is None else []
        plans = [ContrastErased((site,), rank) for site in sites for rank in contrast_ranks(contest)]
        contest.attempt(plans, "Comparing closed-form edits")
