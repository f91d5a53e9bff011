"""A view: a module tree of its own over the base's storage."""

import copy
import functools
import types
from typing import Any, TypeVar

import torch
from torch import nn

from causal_edit.errors import CausalEditError, first_line
from causal_edit.hooking.sharing import borrow, protect

Model = TypeVar("Model", bound=nn.Module)
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_LARGEST_COPIED_BUFFER = 2**16


class CopiedWithModel:
    """Marks our own hooks, which belong to one module tree. Anyone else's are shared with the base."""


def _holds_module(function: Any, modules: set[int], depth: int = 4) -> bool:
    """Whether `function` is tied to one of `modules` through a closure, which no copy can rebind."""
    if id(function) in modules or id(getattr(function, "__self__", None)) in modules:
        return True
    held = list(getattr(function, "__defaults__", None) or ())
    held += [cell.cell_contents for cell in getattr(function, "__closure__", None) or () if cell != types.CellType()]
    if isinstance(function, functools.partial):
        held += [function.func, *function.args]
    return depth > 0 and any(_holds_module(item, modules, depth - 1) for item in held if callable(item))


def _check_forward(module: nn.Module, modules: set[int], memo: dict[int, Any]) -> Any:
    """Return the uncompiled `forward` to give the copy, if it needs one. Refuse one that would run the base."""
    forward = vars(module).get("forward")
    if forward is None or "_orig_mod" in module._modules:
        return None
    original = forward
    while hasattr(original, "_torchdynamo_orig_callable"):
        original = original._torchdynamo_orig_callable
    function = original.func if isinstance(original, functools.partial) else getattr(original, "__func__", original)
    if isinstance(original, types.FunctionType) or _holds_module(function, modules):
        raise CausalEditError(
            f"{type(module).__name__}.forward was replaced by a function that may run the unpatched model. "
            "Call patch() first and wrap its result."
        )
    if original is forward:
        return None
    memo[id(forward)] = None
    return original


def _refuse_wrong_gradients(layer: Any, args: tuple) -> None:
    """On some CPUs bitsandbytes repacks a 4-bit weight for inference, and its backward pass then misreads it."""
    repacked = getattr(getattr(layer.weight, "quant_state", None), "packing_format_for_cpu", False)
    if repacked and any(each.requires_grad for each in args) and torch.is_grad_enabled():
        raise CausalEditError(
            "This model is quantised (Params4bit), and bitsandbytes gives wrong gradients for it on this CPU. "
            "Fit the patch on the unquantised model, then apply it to this one."
        )


@torch.inference_mode(False)
def make_view(base: Model) -> Model:
    """A frozen copy of `base` that shares its weights, and keeps its class, ties and hooks."""
    if not isinstance(base, nn.Module):
        raise CausalEditError(f"Expected a torch.nn.Module, not {type(base).__name__}. Load the model first.")
    memo: dict[int, Any] = {}
    modules = {id(module) for module in base.modules()}
    uncompiled = {}
    for parameter in base.parameters():
        memo[id(parameter)] = borrow(parameter)
    for buffer in base.buffers():
        # Small buffers are copied: batch norm updates its own in place.
        memo[id(buffer)] = borrow(buffer) if buffer.numel() > _LARGEST_COPIED_BUFFER else buffer.detach().clone()
    for module in base.modules():
        state = vars(module)
        for hook in (hook for table in _HOOK_TABLES for hook in state[table].values()):
            owner = getattr(hook, "__self__", hook)
            if not isinstance(owner, CopiedWithModel) and id(owner) not in modules:
                memo[id(hook)] = hook
        # bitsandbytes keeps further names for a weight's storage, on the parameter and then in `state`.
        for holder in (state.get("state"), *module._parameters.values()):
            for value in getattr(holder, "__dict__", {}).values():
                if isinstance(value, torch.Tensor):
                    memo.setdefault(id(value), value)
        offload = state.get("_hf_hook")
        for hook in getattr(offload, "hooks", [offload]):
            for shared in (getattr(hook, "weights_map", None), getattr(hook, "tied_params_map", None)):
                memo[id(shared)] = shared
        if state.get("_compiled_call") is not None:
            memo[id(state["_compiled_call"])] = None
        if (forward := _check_forward(module, modules, memo)) is not None:
            uncompiled[id(module)] = forward
    try:
        view = copy.deepcopy(base, memo)
        for parameter in base.parameters():
            if type(parameter) is not nn.Parameter and isinstance(parameter, nn.Parameter):
                # Quantised layers move and repack this state when they first run, so each view needs its own.
                twin = vars(memo[id(parameter)])
                twin.update(copy.deepcopy({k: v for k, v in vars(parameter).items() if k not in twin}, memo))
    except (TypeError, RuntimeError) as error:
        raise CausalEditError(
            f"The model holds something that cannot be copied ({first_line(error)}). Remove it, or add it afterwards."
        ) from error
    for key, forward in uncompiled.items():
        memo[key].forward = copy.deepcopy(forward, memo)
    for module in view.modules():
        vars(module).pop("_compiled_call", None)
        vars(module).pop("_compiled_call_impl", None)
        if "quant_state" in vars(module) and _refuse_wrong_gradients not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_refuse_wrong_gradients)
    protect(view)
    return view
