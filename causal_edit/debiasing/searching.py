"""Which candidates `debias` tries, and in what order. Only validation data decides."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from causal_edit.alignment.sweeping import Found, search_cells
from causal_edit.debiasing.candidates import LEARNED, Builder, Candidate, Plan
from causal_edit.errors import CausalEditError, require_choice, require_positive
from causal_edit.jobs.rows import RowProblem
from causal_edit.methods.lexical import FAR, NEAR
from causal_edit.sites import Site, find_stack, hidden_width
from causal_edit.tables.headers import column_key

METHODS = ("das", "inlp", "leace", "rome", "difference-of-means")
DEFAULT_STEPS = 160
_SPREAD_LAYERS = 4
_MOST_LAYERS_SEARCHED = 16
_WIDE_REACH = 10  # a clamp of low rank does little harm to a word that it reaches by mistake


@dataclass(frozen=True)
class Choices:
    """What the user fixed. The rest is searched."""

    method: str = "das"
    layer: int | None = None
    rank: int | None = None
    value: str | None = None
    mergeable: bool = False
    steps: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        require_choice("method", self.method, METHODS)
        object.__setattr__(self, "value", self.value and column_key(self.value))  # as a header's names are read
        require_positive(rank=self.rank, steps=self.steps)
        if self.value is not None and self.method != "das":
            raise CausalEditError(f"A value is for the method das. {self.method} sets its own.")
        if self.rank is not None and self.method in ("leace", "difference-of-means"):
            raise CausalEditError(f"The rank of {self.method} follows from the number of classes. Leave it out.")
        if self.mergeable and (self.method not in ("das", "rome") or self.value not in (None, LEARNED)):
            raise CausalEditError("A mergeable patch is a learned one, or ROME. Leave the method and the value out.")

    @property
    def budget(self) -> int:
        return self.steps or DEFAULT_STEPS


def check_layer(layer: int | None, count: int | None) -> None:
    if layer is not None and count is not None and not 0 <= layer < count:
        raise CausalEditError(f"Layer {layer} is out of range. Choose one from 0 to {count - 1}.")


def _spread(items: Sequence[int], count: int) -> list[int]:
    return sorted({items[round(step * (len(items) - 1) / (count - 1))] for step in range(count)})


class Searcher:
    def __init__(self, builder: Builder, choices: Choices) -> None:
        self.builder, self.choices, self.problem = builder, choices, builder.problem
        stack = find_stack(builder.runner.model)
        self.depth, self.width = len(stack.blocks), hidden_width(stack.tower) or 1
        check_layer(choices.layer, self.depth)
        if choices.rank is not None and choices.rank > self.width:
            raise CausalEditError(f"Rank {choices.rank} is above the model's width. Choose one from 1 to {self.width}.")
        if choices.value is not None:
            require_choice("value", choices.value, ("null", "mean", LEARNED, *self.problem.classes))
        self.layers = _spread(range(self.depth), _MOST_LAYERS_SEARCHED) if choices.layer is None else [choices.layer]
        self.sweep: list[Found] = []

    def _ranks(self, *defaults: int) -> list[int]:
        return [self.choices.rank] if self.choices.rank else sorted({min(rank, self.width) for rank in defaults})

    def best(self) -> Candidate:
        choices = self.choices
        if choices.method == "rome":
            self._rome()
        elif choices.method != "das":
            self._erasure()
        else:
            self._find_layers()
            fixed_value = choices.value not in (None, LEARNED)
            if choices.mergeable or (self.problem.keep_stated and not fixed_value):
                self._oblique(choices.budget)
            else:
                self._thesis()
                if isinstance(self.problem, RowProblem) and choices.value is None:
                    self._beyond_one_direction()
        allowed = [each for each in self.builder.tried if choices.value in (None, each.plan.value)]
        if not allowed:
            raise CausalEditError(
                "The texts of each row look the same to this model. Check its tokenizer, and the rows."
            )
        return min(allowed, key=lambda candidate: candidate.score.total)

    def _find_layers(self) -> None:
        builder, variable = self.builder, self.problem.variable
        cells = [(Site(layer), self.problem.positions) for layer in self.layers]
        rank = self._ranks(max(1, len(self.problem.classes) - 1))[0]
        rounds = [(len(cells), 0), (4, builder.das_steps)]
        self.sweep = search_cells(builder.data, cells, {variable: rank}, rounds, self.choices.seed, builder.jobs)
        builder.found = {(each.cell[0], rank): each.bases[variable] for each in self.sweep if each.steps}

    def _thesis(self) -> None:
        """Chapter 5: one subspace at one layer. Layer, then rank, then value."""
        attempt, value = self.builder.attempt, self.choices.value
        first = "mean" if value in (None, LEARNED) else value
        plans = [Plan("das", (site,), rank, first) for site, rank in self.builder.found]
        chosen = attempt(plans, "Comparing layers")[0].plan
        ranks = self._ranks(chosen.rank, 4 * chosen.rank)
        others = ["null", *self.problem.classes] if value is None else []
        fixed = [replace(chosen, rank=rank) for rank in ranks if rank != chosen.rank]
        attempt(fixed + [replace(chosen, value=other) for other in others], "Comparing ranks and values")
        if value in (None, LEARNED):
            steps = max(1, self.choices.budget * 3 // 10)
            attempt([replace(chosen, rank=rank, value=LEARNED, steps=steps) for rank in ranks], "Learning values")

    def _oblique(self, steps: int) -> None:
        """Learned clamps at several layers, from the first where the search could interchange the attribute."""
        span = self.layers
        if self.choices.layer is None:
            # The first third has yet to build the attribute, and an edit after the last layer is felt by no token.
            inner = [layer for layer in self.layers if self.depth // 3 <= layer < self.depth - 1] or self.layers
            iia = {each.cell[0].layer: each.iia for each in self.sweep}
            works = [layer for layer in inner if iia[layer] >= 0.85 * max(iia[other] for other in inner)]
            span = [layer for layer in inner if layer >= works[0]]
            span = span if len(span) >= _SPREAD_LAYERS else inner
        component = "mlp" if self.choices.mergeable else "output"
        sites = tuple(Site(layer, component) for layer in _spread(span, _SPREAD_LAYERS))  # type: ignore[arg-type]
        (learned,) = self.builder.attempt([Plan("oblique", sites, self._ranks(4)[0], LEARNED, steps)], "Learning")
        # What was fitted to the training words falls a little short on new ones.
        self.builder.attempt([replace(learned.plan, form="scaled", gain=gain) for gain in (1.1, 1.2)], "Calibrating")

    def _beyond_one_direction(self) -> None:
        """For rows of any attribute, whose words differ in more ways than one subspace at one layer holds."""
        plans, embeddings, ranks = [], Site(0, "input"), self._ranks(len(self.problem.classes), 16)
        sites = [Site(layer) for layer in _spread(self.layers[: 1 + len(self.layers) // 2], 2)]
        if self.choices.layer is None:
            sites.append(embeddings)
            plans += [
                Plan("words", (embeddings,), rank, reach=reach) for rank in self._ranks(768) for reach in (NEAR, FAR)
            ]
            plans += [Plan("contrast on words", (embeddings,), rank, reach=_WIDE_REACH) for rank in ranks]
        plans += [Plan("contrast", (site,), rank) for site in sites for rank in ranks]
        self.builder.attempt(plans, "Comparing closed-form edits")
        self._oblique(max(1, self.choices.budget // 2))

    def _erasure(self) -> None:
        method, attempt = self.choices.method, self.builder.attempt
        ranks = self._ranks(1, 4, 16) if method == "inlp" else [len(self.problem.classes) - 1]
        by_layer = attempt([Plan(method, (Site(layer),), ranks[0]) for layer in self.layers], "Comparing layers")
        attempt([replace(each.plan, rank=rank) for each in by_layer[:3] for rank in ranks[1:]], "Comparing ranks")

    def _rome(self) -> None:
        # Its authors edit a third of the way up.
        layers = self.layers if self.choices.layer is not None else [self.depth // 6, self.depth // 3, self.depth // 2]
        ranks, attempt = self._ranks(2, 8), self.builder.attempt
        best = attempt([Plan("rome", (Site(layer, "mlp"),), ranks[0]) for layer in layers], "Comparing layers")[0]
        attempt([replace(best.plan, rank=rank) for rank in ranks[1:]], "Comparing numbers of edits")
