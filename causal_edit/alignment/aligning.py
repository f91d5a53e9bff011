"""`align` and `fix`: find where a task's variables live, judge that against controls, and hold one constant."""

import copy
import html
import itertools
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from causal_edit.alignment.boundless import boundless
from causal_edit.alignment.das import Bases, Search, in_blocks, mean_directions, projections, ranks_for
from causal_edit.alignment.interchanges import WHOLE, Interchanges, Projection
from causal_edit.alignment.matching import DEFAULT, Where, as_rule
from causal_edit.alignment.parts import chosen_part
from causal_edit.alignment.results import Accuracy
from causal_edit.alignment.task import Task, task_position
from causal_edit.engine.ambient import unaffected_by_ambient_state
from causal_edit.engine.cache import DEFAULT_CACHE_MB
from causal_edit.engine.runner import Runner
from causal_edit.engine.subspaces import gaussian
from causal_edit.errors import CausalEditError, require_choice, require_positive
from causal_edit.estimates import Estimate, proportion
from causal_edit.patches.manifest import Base
from causal_edit.patches.record import Patch, Subspace, with_edits
from causal_edit.positions import Positions, as_positions
from causal_edit.progress import showing_progress
from causal_edit.runtime.compatibility import describe_base
from causal_edit.showing import as_frame, html_table, text_table
from causal_edit.sites import Site, as_site, input_device, is_transformers_model
from causal_edit.tensors import as_tensor

Rank = int | Mapping[str, int] | Literal["learn"]
EXTRA_CONTROLS = ("arbitrary labels", "random model")


@dataclass(frozen=True, eq=False)
class Alignment:
    """What a search found, with its figures on the test split. A figure that no example has is None.

    Attributes:
        site: Where it is.
        positions: The tokens that were swapped.
        bases: Each variable's orthonormal basis, [d, k].
        iia: Interchange intervention accuracy.
        iia_changed: The same, on the examples whose output should change.
        iia_unchanged: The same, on the others.
        logit_difference: After the interchange, the target's score less that of the base's answer.
        log_odds_ratio: How much the interchange raised that.
        solved: How often the unedited model gives a base its own label. IIA means little where this is low.
        controls: The same figures under each control.
        examples: A dict for each test example.
    """

    site: Site
    positions: Where
    bases: Mapping[str, Tensor] = field(repr=False)
    iia: Estimate
    iia_changed: Estimate | None
    controls: Mapping[str, Accuracy] = field(repr=False)
    _subspaces: Sequence[Subspace] = field(repr=False)
    _base: Base = field(repr=False)
    iia_unchanged: Estimate | None = field(default=None, kw_only=True)
    log_odds_ratio: Estimate | None = field(default=None, kw_only=True)
    logit_difference: Estimate | None = field(default=None, kw_only=True)
    solved: Estimate | None = field(default=None, kw_only=True)
    examples: Sequence[dict[str, Any]] = field(default=(), repr=False, kw_only=True)

    @property
    def basis(self) -> Tensor:
        """All the variables' columns, side by side."""
        return torch.cat(list(self.bases.values()), dim=1)

    @property
    def ranks(self) -> dict[str, int]:
        """Each variable's number of dimensions."""
        return {variable: basis.shape[1] for variable, basis in self.bases.items()}

    def _figures(self) -> dict[str, dict[str, Estimate | None]]:
        results = {"this alignment": self, **self.controls}
        return {name: {at.name: getattr(found, at.name) for at in fields(Accuracy)} for name, found in results.items()}

    def to_frame(self, table: Literal["examples", "figures"] = "examples") -> Any:
        """A pandas data frame.

        Args:
            table: "examples" for a row for each test example, or "figures" for this alignment's and its controls'.
        """
        require_choice("table", table, ("examples", "figures"))
        figures = [
            {"intervention": name, "measure": measure, "value": found.value, "low": found.low, "high": found.high}
            for name, by_measure in self._figures().items()
            for measure, found in by_measure.items()
            if found is not None
        ]
        return as_frame(self.examples if table == "examples" else figures)

    def _table(self) -> list[list[str]]:
        def cell(measure: str, found: Estimate | None) -> str:
            return "-" if found is None else str(found) if measure in ("iia", "iia_changed") else f"{found:.3f}"

        header = [
            "",
            "IIA [95% interval]",
            "where the output should change",
            "should not",
            "log odds-ratio",
            "logit diff.",
        ]
        return [header, *([name, *itertools.starmap(cell, row.items())] for name, row in self._figures().items())]

    def _title(self) -> str:
        ranks = ", ".join(f"{variable} (rank {rank})" for variable, rank in self.ranks.items())
        return f"{ranks} at {self.site}, positions: {self.positions}"

    def _unedited(self) -> str:
        if self.solved is None:
            return "The bases have no labels of their own, so how often the unedited model solves the task is unknown."
        return f"The unedited model solves the task on {self.solved:.1%} of the test examples."

    def __str__(self) -> str:
        return f"{self._title()}\n{text_table(self._table())}\n{self._unedited()}"

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(self._title())}</p>{html_table(self._table())}<p>{self._unedited()}</p>"


def accuracy(search: Search, swapped: Mapping[str, Projection]) -> Accuracy:
    return Accuracy.of(
        search.data.evaluate("test", search.site, search.where, swapped), search.data.task.splits["test"]
    )


def _standard_controls(search: Search, bases: Bases) -> dict[str, Accuracy]:
    ranks = {variable: basis.shape[1] for variable, basis in bases.items()}
    noise = gaussian(search.data.width(search.site), sum(ranks.values()), seed=search.seed + 1000)
    means = {
        variable: mean_directions(search.data.contrasts(variable, search.site, search.where), rank)
        for variable, rank in ranks.items()
    }
    swaps = {
        "no intervention": {},
        "random subspace": projections(in_blocks(noise, ranks)),
        "whole vector": dict.fromkeys(ranks, WHOLE),
        "difference of means": projections(means),
    }
    return {name: accuracy(search, swapped) for name, swapped in swaps.items()}


def judged(search: Search, bases: Bases, extra: Mapping[str, Accuracy] | None = None) -> Alignment:
    data, rule = search.data, as_rule(search.where) or Positions()
    outcome, examples = data.evaluate("test", search.site, search.where, projections(bases)), data.task.splits["test"]
    solved = data.solved("test")
    return Alignment(
        search.site,
        search.where,
        bases,
        controls={**_standard_controls(search, bases), **(extra or {})},
        _subspaces=[search.subspace(variable, basis, rule) for variable, basis in bases.items()],
        _base=describe_base(data.runner.base),
        solved=None if solved is None else proportion(solved, [example.unit for example in examples]),
        examples=outcome.rows(examples, data.class_names),
        **vars(Accuracy.of(outcome, examples)),
    )


def _reinitialised(model: Any, seed: int) -> nn.Module:
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        if is_transformers_model(model):
            return type(model)(copy.deepcopy(model.config)).to(input_device(model), model.dtype)
        fresh = copy.deepcopy(model)
        for module in fresh.modules():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()
            else:
                for parameter in module.parameters(recurse=False):
                    nn.init.normal_(parameter, std=float(parameter.detach().std(correction=0)))
        return fresh


def _with_arbitrary_labels(task: Task, seed: int) -> Task:
    """Each example gets another's target, so there is nothing to find."""
    rng = random.Random(seed)
    splits = {
        split: [
            replace(example, label=other.label, imitated=next(iter(other.sources.values())))
            for example, other in zip(examples, rng.sample(list(examples), len(examples)), strict=True)
        ]
        for split, examples in task.splits.items()
    }
    return replace(task, splits=splits)


@unaffected_by_ambient_state
def align(
    model: nn.Module,
    task: Task,
    site: Site | int | str,
    *,
    positions: Where | list[int | str] = DEFAULT,
    rank: Rank = 1,
    max_rank: int = 32,
    neurons: int | Sequence[int] | Mapping[str, Sequence[int]] | None = None,
    heads: int | Sequence[int] | Mapping[str, Sequence[int]] | None = None,
    subspace: Tensor | Mapping[str, Tensor] | None = None,
    controls: Sequence[str] = (),
    steps: int = 200,
    batch_size: int = 32,
    seed: int = 0,
    cache_mb: float = DEFAULT_CACHE_MB,
    progress: bool = False,
) -> Alignment:
    """Distributed alignment search at one site. Each of the task's variables gets its own orthogonal block.

    Args:
        model: Any `nn.Module`. It is left as it was.
        task: The examples, and what each interchange should give.
        site: A `Site`, a layer's number or a module's path.
        positions: The tokens to swap. By default those in the task's rows, or all if it has none.
        rank: The subspace's dimensions, or a dict with one number for each variable. "learn" is Boundless DAS.
        max_rank: The most that Boundless DAS may take.
        neurons: Measure these neurons, and search nothing.
        heads: Measure these heads, and search nothing.
        subspace: Measure this basis [d, k], and search nothing.
        controls: Add "arbitrary labels" or "random model" to the usual ones. Each is a whole new search.
        steps: Of training.
        batch_size: The examples in a step.
        seed: The same seed gives the same result.
        cache_mb: Memory for cached activations, in MB.
        progress: Show progress on standard error.
    """
    require_positive(batch_size=batch_size, max_rank=max_rank, **{"steps + 1": steps + 1})
    controls = [controls] if isinstance(controls, str) else controls
    for control in controls:
        require_choice("control", control, EXTRA_CONTROLS)
    if isinstance(rank, str):
        require_choice("rank", rank, ["learn"])
    place, where, given = as_site(site), task_position(task, positions), (neurons, heads, subspace)

    def fit(on_model: nn.Module, on_task: Task) -> tuple[Search, Bases]:
        search = Search(
            Interchanges(Runner(on_model, cache_mb), on_task, batch_size, may_round=True), place, where, seed
        )
        if any(choice is not None for choice in given):
            return search, _given_bases(search, given)
        if isinstance(rank, str):
            return search, boundless(search, min(max_rank, search.data.width(place) // len(task.variables)), steps)
        return search, search.train(search.start(ranks_for(task, rank)), steps)

    with showing_progress(progress):
        extra = {}
        for control in controls:
            arbitrary = control == "arbitrary labels"
            other, found = (
                fit(model, _with_arbitrary_labels(task, seed)) if arbitrary else fit(_reinitialised(model, seed), task)
            )
            extra[control] = accuracy(other, projections(found))
        return judged(*fit(model, task), extra)


def _given_bases(search: Search, given: tuple[Any, Any, Any]) -> Bases:
    data, variables = search.data, search.data.task.variables
    choice = next(choice for choice in given if choice is not None)
    if set(choice) != set(variables) if isinstance(choice, Mapping) else len(variables) > 1:
        raise CausalEditError(f"Give a dict with one entry for each of the task's variables: {', '.join(variables)}.")
    bases = {}
    for variable in variables:
        parts = (part[variable] if isinstance(part, Mapping) else part for part in given)
        read, _ = chosen_part(data.runner, search.site, data.width(search.site), *parts)
        assert read is not None
        bases[variable] = read
    return bases


def fix(
    alignment: Alignment | Patch,
    value: str | Tensor = "mean",
    *,
    variable: str | None = None,
    positions: Positions | str | list[int] | None = None,
) -> Patch:
    """Make a patch that holds an aligned variable constant (section 5.3.1 of the thesis).

    Args:
        alignment: What `align` or `sweep` found. Or a patch that holds one, as `iit` and `induce` make, to which the
            clamp is then added.
        value: "null", "mean" (of the class means), a class's name, or a vector.
        variable: Which one, if there are several.
        positions: The tokens to edit. By default the alignment's, which must then be a rule.
    """
    subspaces = alignment.alignments if isinstance(alignment, Patch) else alignment._subspaces
    by_variable = {subspace.variable: subspace for subspace in subspaces}
    if not by_variable or (variable is None and len(by_variable) > 1):
        raise CausalEditError(
            f"Name one aligned variable with variable=. There are: {', '.join(by_variable) or 'none'}."
        )
    variable = next(iter(by_variable)) if variable is None else variable
    require_choice("variable", variable, by_variable)
    subspace = by_variable[variable]
    if positions is not None:
        subspace = replace(subspace, positions=as_positions(positions))
    elif isinstance(alignment, Alignment) and as_rule(alignment.positions) is None:
        raise CausalEditError(
            f"The positions '{alignment.positions}' depend on the text and cannot be saved. Pass positions='all' or "
            "'after_first'. That is a different intervention, so measure the patch."
        )
    value = as_tensor(value, "value") if isinstance(value, list | np.ndarray) else value
    edit = subspace.clamp(value if isinstance(value, Tensor) else str(value))
    if isinstance(alignment, Patch):
        return with_edits(alignment, edit)
    recipe = {"method": "das", "value": "given" if isinstance(value, Tensor) else str(value)}
    return Patch([edit], base=alignment._base, alignments=(subspace,), recipe=recipe)
