"""Edits on a linear layer as one low-rank term and a constant, which is what weights and adapters can hold."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from causal_edit.edits import Clamp, Delta, Edit, Replace
from causal_edit.patches.record import Patch
from causal_edit.runtime.hooks import widened
from causal_edit.sites import is_linear, is_table, linear_weight, linear_widths, locate, quantisation

_ROUNDING = 1e-6  # a value that is this near to what the bias reads as was meant to equal it
Placed = tuple[Edit, nn.Module]
Read = Callable[[str], Tensor]  # a parameter's value, from its path in the model


def placed_edits(model: nn.Module, patches: Sequence[Patch]) -> list[Placed]:
    found = ((edit, locate(model, edit.site)) for each in patches for edit in each.edits)
    return [(edit if isinstance(edit, Replace) else widened(edit, place), place.module) for edit, place in found]


def module_paths(model: nn.Module) -> dict[nn.Module, str]:
    return {module: path for path, module in model.named_modules()}


def is_transposed(layer: nn.Module) -> bool:
    """Whether its weight is [in, out]."""
    return type(layer).__name__ == "Conv1D" or is_table(layer)


def _is_its_weight(module: Any) -> bool:
    """Whether the layer just multiplies by its weight. Some keep plain numbers, and round or scale them as they run."""
    plain = type(module) is nn.Linear or type(module).__module__ == "transformers.pytorch_utils"
    if is_table(module) or (plain and "forward" not in vars(module)):
        return True
    weight = linear_weight(module)
    probe = torch.randn(1, 4, weight.shape[1], generator=torch.Generator().manual_seed(0), device="cpu").to(weight)
    with torch.no_grad(), torch.autocast(weight.device.type, enabled=False):
        found, expected = module.forward(probe), F.linear(probe, weight, module.bias)
    tolerance = max(1e-4, 2 * torch.finfo(weight.dtype).eps) * expected.abs().max()
    return isinstance(found, Tensor) and bool((found.to(expected) - expected).abs().max() <= tolerance)


def _weight_obstacle(module: Any) -> str | None:
    if hasattr(module, "base_layer"):
        return "a PEFT adapter wraps that layer (call merge_and_unload() first)"
    if form := quantisation(getattr(module, "weight", None)):
        return f"that weight is quantised ({form}; merge first, then quantise)"
    if module.weight.is_meta:
        return "that weight is offloaded"
    if not isinstance(module.weight, nn.Parameter) or not _is_its_weight(module):
        return f"that {type(module).__name__} quantises or transforms its weight as it runs"
    return None


def term_obstacle(edit: Edit, module: nn.Module) -> str | None:
    """Why the edit is no `Term`, if it is not."""
    if isinstance(edit, Replace):
        return "it replaces a whole parameter"
    if isinstance(edit, Delta):
        return None
    if not is_linear(module):
        return "it does not act on a linear layer"
    return "weights act on every token alike" if edit.positions.rule != "all" else _weight_obstacle(module)


def fold_obstacle(edit: Edit, module: nn.Module) -> str | None:
    """Why the module's own parameters cannot hold the edit, if they cannot."""
    if isinstance(edit, Replace):
        return None
    if isinstance(edit, Delta):
        return _weight_obstacle(module)
    if obstacle := term_obstacle(edit, module):
        return obstacle
    return "the layer has no bias to hold a value other than zero" if module.bias is None and edit.value.any() else None


def _exact(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double()


@dataclass(frozen=True)
class Term:
    """A layer's output gains `x @ down.T @ up.T + constant`, with `down` [r, in] and `up` [out, r], in float64."""

    down: Tensor
    up: Tensor
    constant: Tensor

    @property
    def rank(self) -> int:
        return len(self.down)

    def factors(self, rank: int) -> tuple[Tensor, Tensor]:
        """(down, up) in float32, padded with zeros, since engines take one rank for a whole adapter."""
        spare = rank - self.rank
        return F.pad(self.down, (0, 0, 0, spare)).float().contiguous(), F.pad(self.up, (0, spare)).float().contiguous()


def term_of(layer: Any, edits: Sequence[Edit], read: Read) -> Term:
    """What the edits add to the layer. As in the hooks, input clamps come first, then deltas, then output clamps.

    Only a clamp's term depends on the layer, whose "weight" and "bias" it takes from `read`.
    """
    inputs, outputs = linear_widths(layer)
    deltas, clamps = [e for e in edits if isinstance(e, Delta)], [e for e in edits if isinstance(e, Clamp)]
    down = torch.cat([torch.zeros(0, inputs), *(delta.down for delta in deltas)]).double()
    up = torch.cat([torch.zeros(outputs, 0), *(delta.up for delta in deltas)], dim=1).double()
    constant = torch.zeros(outputs).double()
    if not clamps:
        return Term(down, up, constant)
    weight = _exact(read("weight").T if is_transposed(layer) else read("weight"))
    bias = constant if layer.bias is None else _exact(read("bias"))
    before = [clamp for clamp in reversed(clamps) if clamp.site.side == "input"]
    for clamp in (*before, *(clamp for clamp in clamps if clamp.site.side == "output")):
        reads, writes, value = _exact(clamp.read), _exact(clamp.write), _exact(clamp.value)
        if clamp.site.side == "input":
            written = weight @ writes.T + up @ (down @ writes.T)
            new_down, new_up, constant = reads.T, -written, constant + written @ value
        else:
            new_down, new_up = reads.T @ weight + (reads.T @ up) @ down, -writes.T
            offset, rounding = value - (bias + constant) @ reads, _ROUNDING * bias.abs() @ reads.abs()
            constant = constant + (offset * (offset.abs() > rounding)) @ writes
        if reads.any():
            down, up = torch.cat([down, new_down]), torch.cat([up, new_up], dim=1)
    return Term(down, up, constant)


def _by_layer(placed: Iterable[Placed]) -> dict[nn.Module, list[Edit]]:
    layers: dict[nn.Module, list[Edit]] = {}
    for edit, module in placed:
        if not isinstance(edit, Replace):
            layers.setdefault(module, []).append(edit)
    return layers


def terms_of(placed: Iterable[Placed]) -> dict[nn.Module, Term]:
    return {layer: term_of(layer, edits, layer.get_parameter) for layer, edits in _by_layer(placed).items()}


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def replaced_values(model: nn.Module, placed: Iterable[Placed]) -> dict[str, Tensor]:
    paths = module_paths(model)
    return {_joined(paths[module], e.parameter): e.value for e, module in placed if isinstance(e, Replace)}


def folded_values(model: nn.Module, placed: Sequence[Placed], read: Read) -> dict[str, Callable[[], Tensor]]:
    """For each parameter that changes, what computes its exact new value. Nothing is read until that is called."""
    paths, replaced = module_paths(model), replaced_values(model, placed)

    def current(path: str, name: str) -> Tensor:
        return replaced[key] if (key := _joined(path, name)) in replaced else read(key)

    def folded(layer: nn.Module, edits: Sequence[Edit], name: str) -> Tensor:
        own = partial(current, paths[layer])
        term, old = term_of(layer, edits, own), own(name).detach().to("cpu", torch.float64, copy=True)
        if name == "bias":
            return old + term.constant
        return old.addmm_(term.down.T, term.up.T) if is_transposed(layer) else old.addmm_(term.up, term.down)

    values: dict[str, Callable[[], Tensor]] = {name: partial(current, "", name) for name in replaced}
    for layer, edits in _by_layer(placed).items():
        moves_bias = any(isinstance(edit, Clamp) for edit in edits) and layer.bias is not None
        for name in ("weight", "bias") if moves_bias else ("weight",):
            values[_joined(paths[layer], name)] = partial(folded, layer, edits, name)
    return values
