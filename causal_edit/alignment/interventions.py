"""`record` and `interchange`: one look inside a model, or one swap."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from causal_edit.alignment.interchanges import WHOLE, Interchanges, Projection, projection
from causal_edit.alignment.matching import Where
from causal_edit.alignment.readouts import Readout
from causal_edit.alignment.task import Example, Input, Task, as_input
from causal_edit.edits import frozen
from causal_edit.engine.ambient import unaffected_by_ambient_state
from causal_edit.engine.runner import Runner
from causal_edit.errors import CausalEditError
from causal_edit.sites import Site, as_site

Inputs = str | Sequence[str] | Tensor


def _as_inputs(inputs: Inputs) -> list[Input]:
    items = [as_input(item) for item in ([inputs] if isinstance(inputs, str) else inputs)]
    if not items:
        raise CausalEditError("There are no inputs. Give a text, a list of texts, or a tensor with the batch first.")
    return items


def chosen_part(
    runner: Runner,
    site: Site,
    width: int,
    neurons: Sequence[int] | None,
    heads: Sequence[int] | None,
    subspace: Tensor | None,
) -> Projection:
    if sum(choice is not None for choice in (neurons, heads, subspace)) > 1:
        raise CausalEditError("Give only one of neurons, heads and subspace.")
    if heads is not None:
        count = getattr(getattr(runner.locate(site).tower, "config", None), "num_attention_heads", 0)
        if site.component != "heads" or not all(0 <= head < count for head in heads):
            raise CausalEditError(f"Heads are numbered 0 to {count - 1}, and live at Site(layer, 'heads').")
        neurons = [head * (width // count) + offset for head in heads for offset in range(width // count)]
    if neurons is not None:
        if not len(neurons) or not all(0 <= neuron < width for neuron in neurons):
            raise CausalEditError(f"The neurons at {site} are numbered 0 to {width - 1}. Choose at least one.")
        subspace = nn.functional.one_hot(torch.tensor(list(dict.fromkeys(map(int, neurons)))), width).T
    if subspace is None:
        return WHOLE
    basis = frozen(subspace)
    basis = basis.unsqueeze(1) if basis.ndim == 1 else basis
    if (
        basis.ndim != 2
        or len(basis) != width
        or not torch.allclose(basis.T @ basis, torch.eye(basis.shape[1]), atol=1e-3)
    ):
        raise CausalEditError(
            f"A subspace at {site} is a [{width}, k] matrix with orthonormal columns. Try torch.linalg.qr."
        )
    return projection(basis)


@unaffected_by_ambient_state
@torch.no_grad()
def record(
    model: nn.Module,
    inputs: Inputs,
    site: Site | int | str,
    *,
    tokenizer: Any = None,
    neurons: Sequence[int] | None = None,
    heads: Sequence[int] | None = None,
    subspace: Tensor | None = None,
) -> Tensor:
    """The activation at `site`, or its coordinates in the chosen part. Texts are padded on the right."""
    site, runner = as_site(site), Runner(model, plain=True)
    readout, items = Readout(runner.model, tokenizer), _as_inputs(inputs)
    hidden = runner.record(readout.batch(items, answered=False), [site])[0].float()
    read, _ = chosen_part(runner, site, hidden.shape[-1], neurons, heads, subspace)
    return hidden if read is None else hidden @ read.to(hidden.device)


@unaffected_by_ambient_state
@torch.no_grad()
def interchange(
    model: nn.Module,
    base: Inputs,
    source: Inputs,
    site: Site | int | str,
    *,
    tokenizer: Any = None,
    positions: Where = "all",
    neurons: Sequence[int] | None = None,
    heads: Sequence[int] | None = None,
    subspace: Tensor | None = None,
    answers: Sequence[str] | None = None,
) -> Tensor:
    """The model's output [batch, outputs] on `base`, with part of the activation at `site` taken from `source`.

    A language model gives its logits for the next (or masked) token, or with `answers` a score for each.
    """
    bases, sources = _as_inputs(base), _as_inputs(source)
    if len(bases) != len(sources):
        raise CausalEditError(
            f"There are {len(bases)} bases but {len(sources)} sources. Give one source for each base."
        )
    site, runner = as_site(site), Runner(model, plain=True)
    data = Interchanges(runner, Task({}, ("part",), "model", tokenizer, tuple(answers) if answers else None))
    group = data.group([Example(one, {"part": other}, {}) for one, other in zip(bases, sources, strict=True)])
    width = runner.record(group.sources["part"].batch, [site])[0].shape[-1]
    return data.scores(group, site, positions, {"part": chosen_part(runner, site, width, neurons, heads, subspace)})
