"""Changing or watching one activation."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from causal_edit.errors import CausalEditError
from causal_edit.hooking.intercepting import Arguments
from causal_edit.hooking.patterns import pattern_tapped
from causal_edit.sites import Location, Side, Site, head_count

Transform = Callable[[Tensor], Tensor]


def first_input(args: tuple, kwargs: dict[str, Any]) -> Tensor:
    value = args[0] if args else kwargs.get("hidden_states", kwargs.get("input"))
    if not isinstance(value, Tensor):
        raise CausalEditError("This module's first argument is not a tensor. Choose another site.")
    return value


def change_input(args: tuple, kwargs: dict[str, Any], change: Transform) -> Arguments:
    changed = change(first_input(args, kwargs))
    if args:
        return (changed, *args[1:]), kwargs
    return args, {**kwargs, "hidden_states" if "hidden_states" in kwargs else "input": changed}


def change_output(output: Any, change: Transform) -> Any:
    if isinstance(output, Tensor):
        return change(output)
    if type(output) in (tuple, list) and isinstance(output[0], Tensor):
        return type(output)((change(output[0]), *output[1:]))
    if hasattr(output, "to_tuple") and isinstance(output[0], Tensor):  # a ModelOutput of transformers
        output = copy.copy(output)
        output[next(iter(output))] = change(output[0])
        return output
    raise CausalEditError(f"This module returns {type(output).__name__}, not a tensor. Choose a site inside it.")


def tapped(module: nn.Module, side: Side, change: Transform) -> AbstractContextManager:
    """Change one activation for the length of a `with` block. For private views only."""
    if side == "output":
        return module.register_forward_hook(lambda _, args, output: change_output(output, change))
    return module.register_forward_pre_hook(lambda _, args, given: change_input(args, given, change), with_kwargs=True)


def site_tapped(location: Location, site: Site, change: Transform) -> AbstractContextManager[None]:
    """`tapped`, for a site that may be some of a layer's columns, or an attention pattern."""
    if location.columns is None and site.component != "pattern":
        return tapped(location.module, site.side, change)
    if location.columns is None:
        return pattern_tapped(location.module, head_count(location, replace(site, head=None)), site.head, change)

    def change_part(hidden: Tensor) -> Tensor:
        columns = torch.tensor(location.columns, device=hidden.device)
        return hidden.index_copy(-1, columns, change(hidden.index_select(-1, columns)))

    return tapped(location.module, site.side, change_part)


def watched(module: nn.Module, see: Callable[[Any], None]) -> AbstractContextManager:
    """Show `see` the module's whole output, before any hook changes it. For private views only."""
    return module.register_forward_hook(lambda _, args, output: see(output), prepend=True)
