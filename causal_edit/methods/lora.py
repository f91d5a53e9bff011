"""Low-rank counterfactual training: a small term on every linear layer, trained until a case's texts agree.

The model's own attention and MLPs then learn to spot the attribute, which carries over to words that were never seen.
The result folds into the weights.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from causal_edit.batches import Batch, chunks, spaced
from causal_edit.edits import Delta
from causal_edit.engine.loop import Rated
from causal_edit.engine.processes import Processes
from causal_edit.engine.runner import SHORTCUTS
from causal_edit.engine.subspaces import Whitener, gaussian
from causal_edit.jobs.job import Job
from causal_edit.methods.activations import activations, ordinary_batches
from causal_edit.methods.learning import learn
from causal_edit.methods.method import LEARNED, Contest, Method, Plan
from causal_edit.patches.record import Patch
from causal_edit.positions import Positions
from causal_edit.runtime.hooks import watched
from causal_edit.sites import Site, linear_layers

# Tuned on all-MiniLM-L6-v2's validation split for names.
_RANK = 16  # the most that keeps that model's patch under 3 MB
_DOWN_RATE, _UP_RATE = 0.4, 0.02
_CLASSIFIER_UP_RATE = 0.012  # a classifier's scores are more easily broken than an embedding
# Steps for each of the budget's. An attribute with no end of values keeps gaining from new cases. A model with more
# weights in its blocks than MiniLM gets fewer, down to the budget itself, since each of its steps costs more.
_OPEN_ENDED_STEPS, _CLOSED_STEPS, _SMALL_MODEL = 2.5, 0.5, 11_000_000
_SAMPLED_TOKENS = 4000  # for each layer's whitener
_LAYERS_AT_ONCE = 36  # whose inputs are held in memory together


class _Term:
    """`down` is trained in whitened coordinates and `up` in units of the layer's output, so one rate suits them all."""

    def __init__(self, site: Site, layer: nn.Module, inputs: Tensor, dtype: torch.dtype, rank: int, seed: int) -> None:
        self.site, self.whitener = site, Whitener.fit(inputs, centred=False)
        with torch.no_grad():
            outputs = layer(inputs[::8].to(dtype)).float()
        self.scale = float(outputs.std(dim=0).mean())
        self.down = gaussian(inputs.shape[1], rank, seed=seed).to(inputs) / inputs.shape[1] ** 0.5
        self.up = inputs.new_zeros(outputs.shape[1], rank)

    def parameters(self, up_rate: float) -> list[Rated]:
        return [([self.down], _DOWN_RATE / len(self.down) ** 0.5), ([self.up], up_rate / self.up.shape[1] ** 0.5)]

    def delta(self) -> Delta:
        return Delta(self.site, self.whitener.power(self.down, -0.5).T, self.scale * self.up)


def _sampled_batches(job: Job) -> list[Batch]:
    batches = job.objective.prompts() + ordinary_batches(job)
    tokens = sum(batch.inputs["input_ids"].numel() for batch in batches)
    return spaced(batches, max(2, len(batches) * _SAMPLED_TOKENS // tokens))


def _layers(job: Job, blocks: Sequence[Site], batch: Batch) -> list[tuple[Site, nn.Module]]:
    """The linear layers that see each token once. A mixture's experts do not, nor do layers that pad or never run."""
    found = (linear_layers(job.runner.locate(block).module) for block in blocks)
    layers = {
        replace(block, path=path): layer for block, each in zip(blocks, found, strict=True) for path, layer in each
    }
    rows: dict[Site, int] = {}

    def count(site: Site, output: Tensor) -> None:
        rows.setdefault(site, output.shape[:-1].numel())

    with ExitStack() as stack, torch.no_grad():
        for site, layer in layers.items():
            stack.enter_context(watched(layer, partial(count, site)))
        job.runner.run(batch, without=SHORTCUTS)
    return [(site, layer) for site, layer in layers.items() if rows.get(site) == batch.inputs["input_ids"].numel()]


@dataclass(frozen=True)
class LowRankTerms(Plan):
    form, folds = "lora", True

    def build(self, contest: Contest, processes: Processes) -> Patch | None:
        job, terms = contest.job, list[_Term]()
        batches = _sampled_batches(job)
        if not (layers := _layers(job, self.sites, batches[0])):
            return None
        dtype = job.runner.record(batches[0], [job.site(0, "input")])[0].dtype
        for part in chunks(layers, _LAYERS_AT_ONCE):
            inputs = activations(
                job.runner, batches, [replace(site, component="input") for site, _ in part], Positions()
            )
            for (site, layer), rows in zip(part, inputs, strict=True):
                terms.append(_Term(site, layer, rows, dtype, self.rank, job.settings.seed * 10_007 + len(terms)))

        def edits() -> list[Delta]:
            return [term.delta() for term in terms]

        rate = _CLASSIFIER_UP_RATE if job.head.has_few_outputs else _UP_RATE
        learn(contest, self, processes, [each for term in terms for each in term.parameters(rate)], edits, rounded=True)
        return Patch(edits())


class Lora(Method):
    name, takes_any_stack = "lora", True

    def obstacle(self, job: Job) -> str | None:
        if job.settings.value is not None:
            return "it holds no value"
        return None if "equal" in job.goals else "it needs texts that should get equal outputs"

    def effort(self, job: Job) -> float:
        return 20.0 if job.attribute.open_ended else 5.0

    def propose(self, contest: Contest) -> None:
        layers = range(contest.depth) if contest.settings.layer is None else contest.layers
        smallness = min(1.0, _SMALL_MODEL / sum(each.numel() for each in contest.job.stack.blocks.parameters())) ** 0.5
        share = max(1.0, _OPEN_ENDED_STEPS * smallness) if contest.job.attribute.open_ended else _CLOSED_STEPS
        steps = max(1, round(share * contest.settings.budget))
        contest.attempt(
            [LowRankTerms(tuple(map(contest.job.site, layers)), contest.ranks(_RANK)[0], LEARNED, steps)], "Learning"
        )
