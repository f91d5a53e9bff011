"""`merge`: edits folded into plain weights, exactly or not at all."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from causal_edit.edits import Clamp, Delta, Replace
from causal_edit.errors import CausalEditError
from causal_edit.runtime.applying import PatchLike, as_patches, checked_view, set_parameter, untie_if_split
from causal_edit.runtime.hooks import widened
from causal_edit.runtime.saving import holds_patch
from causal_edit.runtime.sharing import rescales_itself
from causal_edit.runtime.views import Model
from causal_edit.sites import is_linear, linear_weight, locate, quantisation


def _is_its_weight(module: Any) -> bool:
    """Whether the layer just multiplies by its weight. Some keep plain numbers, and round or scale them as they run."""
    if type(module) is nn.Linear and "forward" not in vars(module):
        return True
    weight = linear_weight(module)
    probe = torch.randn(1, 4, weight.shape[1], generator=torch.Generator().manual_seed(0), device="cpu").to(weight)
    with torch.no_grad(), torch.autocast(weight.device.type, enabled=False):
        found, expected = module.forward(probe), F.linear(probe, weight, module.bias)
    tolerance = max(1e-4, 2 * torch.finfo(weight.dtype).eps) * expected.abs().max()
    return isinstance(found, Tensor) and bool((found.to(expected) - expected).abs().max() <= tolerance)


def _obstacle(edit: Clamp | Delta, module: Any) -> str | None:
    if not is_linear(module):
        return "it does not act on a linear layer"
    if hasattr(module, "base_layer"):
        return "a PEFT adapter wraps that layer (call merge_and_unload() first)"
    if form := quantisation(getattr(module, "weight", None)):
        return f"that weight is quantised ({form}; merge first, then quantise)"
    if module.weight.is_meta:
        return "that weight is offloaded"
    if not isinstance(module.weight, nn.Parameter) or not _is_its_weight(module):
        return f"that {type(module).__name__} quantises or transforms its weight as it runs"
    if isinstance(edit, Clamp) and edit.positions.rule != "all":
        return "weights act on every token alike"
    if isinstance(edit, Clamp) and module.bias is None and edit.value.any():
        return "the layer has no bias to hold a value other than zero"
    return None


def _fold(module: Any, edits: Sequence[Clamp | Delta]) -> None:
    """In float64, and rounded once. The order is the hooks': input clamps, deltas, output clamps."""

    def exact(tensor: Tensor) -> Tensor:
        return tensor.detach().cpu().double()

    weight = exact(linear_weight(module))
    bias = weight.new_zeros(len(weight)) if module.bias is None else exact(module.bias)
    clamps = [(e.site.side, exact(e.read), exact(e.write), exact(e.value)) for e in edits if isinstance(e, Clamp)]
    for edit in edits:
        if isinstance(edit, Delta):
            weight = weight + exact(edit.up) @ exact(edit.down)
    for side, read, write, value in reversed(clamps):
        if side == "input":
            weight, bias = weight - (weight @ write.T) @ read.T, bias + weight @ (value @ write)
    for side, read, write, value in clamps:
        if side == "output":
            weight, bias = weight - write.T @ (read.T @ weight), bias + (value - bias @ read) @ write
    set_parameter(module, "weight", weight.T if type(module).__name__ == "Conv1D" else weight)
    if module.bias is not None:
        set_parameter(module, "bias", bias)


def merge(
    base: Model,
    *patches: PatchLike | Sequence[PatchLike],
    revision: str | None = None,
    token: str | bool | None = None,
) -> Model:
    """A model with the patches folded into its weights and no hooks. It shares the unchanged weights with `base`.

    Raises, naming the edit, if one cannot be folded exactly.
    """
    loaded = as_patches(patches, revision, token)
    merged = checked_view(base, loaded)
    if holds_patch(base):
        raise CausalEditError("This model is already patched. Merge all the patches into the unpatched base.")
    if any(map(rescales_itself, merged.modules())):
        raise CausalEditError("This model rescales its weights as it runs, so no edit folds exactly. Use patch().")
    edits = [edit for each in loaded for edit in each.edits]
    by_module: dict[nn.Module, list[Clamp | Delta]] = {}
    for edit in edits:
        module = locate(merged, edit.site).module
        if isinstance(edit, Replace):
            set_parameter(module, edit.parameter, edit.value)
        elif obstacle := _obstacle(edit, module):
            raise CausalEditError(
                f"Cannot merge the edit '{edit}': {obstacle}. Use patch(), or make a patch with debias --mergeable."
            )
        else:
            by_module.setdefault(module, []).append(widened(edit, locate(merged, edit.site)))
    for module, folded in by_module.items():
        _fold(module, folded)
    untie_if_split(merged)
    return merged
