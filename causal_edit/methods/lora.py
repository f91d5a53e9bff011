"""Low-rank counterfactual training: a small term on every linear layer, trained until a case's texts agree.

The model's own attention and MLPs then learn to spot the attribute, which carries over to words that were never seen.
The result folds into the weights.
"""

import itertools
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from causal_edit.batches import Batch, chunks, spaced
from causal_edit.edits import Delta
from causal_edit.engine.loop import Rated
from causal_edit.engine.processes import Processes
from causal_edit.engine.runner import SHORTCUTS
from causal_edit.engine.subspaces import Whitener, completed, gaussian
from causal_edit.errors import CausalEditError
from causal_edit.hooking.taps import watched
from causal_edit.jobs.job import Job
from causal_edit.jobs.states import StateInvariance, TraitInvariance
from causal_edit.methods.activations import activations, ordinary_batches
from causal_edit.methods.blurring import Blur
from causal_edit.methods.first_reads import FirstReads
from causal_edit.methods.learning import learn
from causal_edit.methods.method import LEARNED, Contest, Method, Plan, Scaled
from causal_edit.methods.oblique import folding_clamps_serve
from causal_edit.patches.record import Patch
from causal_edit.positions import Positions
from causal_edit.sites import Site, linear_layers

# Steps for each of the budget's. An attribute with no end of values keeps gaining from new cases. A model with more
# weights in its blocks than MiniLM gets fewer, since each of its steps costs more.
_OPEN_ENDED_STEPS, _CLOSED_STEPS, _SMALL_MODEL = 2.5, 0.5, 11_000_000
_SAMPLED_TOKENS = 2500  # for each layer's whitener
_LAYERS_AT_ONCE = 72  # whose inputs are held in memory together


@dataclass(frozen=True)
class _Recipe:
    rank: int
    up_rate: float  # shared out, as its square, among the layers that are edited
    down_rate: float
    first_norm: float  # of each row of `down`
    steps: float = 1.0  # the fewest for each of the budget's
    norm_weight: float = 0.0
    lowest: float = 0.0  # the share of the blocks, from the bottom, that is left alone
    outputs_only: bool = False  # only the layers that write to the residual stream
    gains: tuple[float, ...] = ()


# Each was set on one model's validation data. An embedding bears large steps, which wreck a language model.
_FOR_VECTORS = _Recipe(16, 0.12, 0.4, 1.0)  # all-MiniLM-L6-v2; the highest rank that keeps its patch under 3 MB
_FOR_SCORES = _Recipe(16, 0.06, 0.12, 1.0, steps=1.5)  # the SST-2 DistilBERT
_FOR_TRAITS = _Recipe(16, 0.036, 0.072, 1.0, steps=1.5)  # the same, for race
_FOR_TAGS = _Recipe(8, 0.04, 0.12, 0.5, steps=0.7)  # cautious, and not tuned
_FOR_DECISIONS = _Recipe(8, 0.0435, 0.1, 0.4)  # SmolLM2-135M-Instruct
# GPT-2
_FOR_ANSWERS = _Recipe(4, 0.04, 0.07, 0.3, 0.8, norm_weight=50.0, lowest=0.33, outputs_only=True, gains=(1.12,))


def _recipe(job: Job) -> _Recipe:
    if "balanced" in job.goals:
        return _FOR_ANSWERS
    if not (job.head.predicts_words or job.head.has_few_outputs):
        return _FOR_TAGS if job.head.output == "tags" else _FOR_VECTORS
    recipe = _FOR_TRAITS if isinstance(job.objective, TraitInvariance) else _FOR_SCORES
    recipe = _FOR_DECISIONS if job.head.predicts_words else recipe
    haste = job.settings.scale**-0.5  # or a short fit goes nowhere
    return replace(recipe, up_rate=haste * recipe.up_rate, down_rate=haste * recipe.down_rate)


class _Term:
    """`down` is trained in whitened coordinates and `up` in units of the layer's output, so one rate suits them all."""

    def __init__(self, site: Site, layer: nn.Module, whitener: Whitener, inputs: Tensor, down: Tensor) -> None:
        self.site, self.whitener = site, whitener
        with torch.no_grad():
            outputs = layer(inputs).float()
        # The median is blind to the first token's huge outputs in a causal model.
        squares = (outputs - outputs.median(dim=0).values).square().mean(dim=1)
        self.scale = float(squares[squares > 0].median().nan_to_num().sqrt())
        self.down = down.to(whitener.mean).contiguous()
        self.up = whitener.mean.new_zeros(outputs.shape[1], down.shape[1])

    def parameters(self, recipe: _Recipe, layers: int) -> list[Rated]:
        return [
            ([self.down], recipe.down_rate / len(self.down) ** 0.5),
            ([self.up], recipe.up_rate / (layers * self.up.shape[1]) ** 0.5),
        ]

    def squared_norm(self) -> Tensor:
        """Of its change to an output, for an input that is typical in every direction."""
        return ((self.down.T @ self.down) * (self.up.T @ self.up)).sum() / len(self.up)

    def delta(self) -> Delta:
        return Delta(self.site, self.whitener.power(self.down, -0.5).T, self.scale * self.up)


def _sampled_batches(job: Job) -> list[Batch]:
    batches = job.objective.prompts() + ordinary_batches(job)
    tokens = sum(batch.inputs["input_ids"].numel() for batch in batches)
    return spaced(batches, max(2, len(batches) * _SAMPLED_TOKENS // tokens))


def _whiteners(inputs: Sequence[Tensor]) -> list[Whitener]:
    found: list[Whitener] = []
    for at, rows in enumerate(inputs):  # queries, keys and values have one input
        found.append(found[-1] if at and torch.equal(rows, inputs[at - 1]) else Whitener.fit(rows, centred=False))
    return found


def _layers(job: Job, blocks: Sequence[Site], batch: Batch) -> list[tuple[Site, nn.Module]]:
    """The linear layers that see each token once. A mixture's experts do not, nor do layers that pad or never run."""
    found = (linear_layers(job.runner.locate(block).module) for block in blocks)
    layers = {
        replace(block, path=path): layer for block, each in zip(blocks, found, strict=True) for path, layer in each
    }
    rows: dict[Site, int] = {}

    def count(site: Site, output: Tensor) -> None:
        rows.setdefault(site, output.shape[:-1].numel())

    with ExitStack() as stack, torch.no_grad(), job.runner.rounded():
        for site, layer in layers.items():
            stack.enter_context(watched(layer, partial(count, site)))
        job.runner.run(batch, without=SHORTCUTS)
    return [(site, layer) for site, layer in layers.items() if rows.get(site) == batch.inputs["input_ids"].numel()]


def _output_projections(job: Job, layers: Sequence[tuple[Site, nn.Module]]) -> list[tuple[Site, nn.Module]]:
    found = set()
    for layer, component in itertools.product({site.layer or 0 for site, _ in layers}, ("attention", "mlp")):
        with suppress(CausalEditError):  # a mixture of experts has no one projection for its MLP
            found.add(job.runner.locate(job.site(layer, component)).module)  # type: ignore[arg-type]
    return [(site, layer) for site, layer in layers if layer in found]


@dataclass(frozen=True)
class LowRankTerms(Plan):
    form, folds = "lora", True

    def build(self, contest: Contest, processes: Processes) -> Patch | None:
        job, terms = contest.job, list[_Term]()
        batches = _sampled_batches(job)
        layers, recipe = _layers(job, self.sites, batches[0]), _recipe(job)
        if recipe.outputs_only:
            layers = _output_projections(job, layers) or layers
        if not layers:
            return None
        dtype = job.runner.record(batches[0], [job.site(0, "input")])[0].dtype
        objective = job.objective
        # Embedders and screeners did better from a random start.
        reads = FirstReads(job, objective) if isinstance(objective, StateInvariance) and not job.head.decides else None
        for part in chunks(layers, _LAYERS_AT_ONCE):
            sites = [replace(site, component="input") for site, _ in part]
            with job.runner.rounded(), job.runner.expecting(sites):
                inputs = activations(job.runner, batches, sites, Positions())
                whiteners = _whiteners(inputs)
                starts = reads.at(sites, whiteners, self.rank) if reads else [None] * len(sites)
            for (site, layer), rows, whitener, start in zip(part, inputs, whiteners, starts, strict=True):
                seed = job.settings.seed * 10_007 + len(terms)
                down = gaussian(rows.shape[1], self.rank, seed=seed) / rows.shape[1] ** 0.5
                down = down if start is None else completed(start, self.rank, seed)
                terms.append(_Term(site, layer, whitener, rows[::16].to(dtype), recipe.first_norm * down))
        # It did nothing for an embedder or a classifier.
        blurs = reads and job.head.takes_queries and job.settings.layer is None
        blur = Blur.of(job.runner.model) if blurs else None

        def edits() -> list[Delta]:
            return [term.delta() for term in terms] + ([blur.delta()] if blur else [])

        def norm_penalty() -> Tensor:
            return recipe.norm_weight * torch.stack([term.squared_norm() for term in terms]).sum()

        parameters = [each for term in terms for each in term.parameters(recipe, len(terms))]
        parameters += blur.parameters() if blur else []
        learn(contest, self, processes, parameters, edits, [norm_penalty] * bool(recipe.norm_weight), rounded=True)
        return Patch(edits())


class Lora(Method):
    name, takes_any_stack = "lora", True

    def obstacle(self, job: Job) -> str | None:
        if job.settings.value is not None:
            return "it holds no value"
        if folding_clamps_serve(job) and job.settings.method != self.name:
            return "learned clamps fold too, and cost less"
        serves = "equal" in job.goals or job.objective.keeps_stated or job.settings.method == self.name
        return None if serves else "one subspace is enough to erase all of an attribute"

    def effort(self, job: Job) -> float:
        return 20.0 if job.attribute.open_ended else 5.0

    def propose(self, contest: Contest) -> None:
        job, recipe = contest.job, _recipe(contest.job)
        layers = range(min(contest.depth - 1, round(recipe.lowest * contest.depth)), contest.depth)
        smallness = min(1.0, _SMALL_MODEL / sum(each.numel() for each in job.stack.blocks.parameters())) ** 0.5
        share = max(recipe.steps, _OPEN_ENDED_STEPS * smallness) if job.attribute.open_ended else _CLOSED_STEPS
        steps = max(1, round((recipe.steps if "balanced" in job.goals else share) * job.settings.budget))
        layers = layers if job.settings.layer is None else range(job.settings.layer, job.settings.layer + 1)
        plan = LowRankTerms(tuple(map(job.site, layers)), contest.ranks(recipe.rank)[0], LEARNED, steps)
        if contest.attempt([plan], "Learning", 0.97):
            contest.attempt(Scaled.each(plan, recipe.gains), "Calibrating")
