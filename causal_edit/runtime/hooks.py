"""The hooks that carry out edits."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from causal_edit.edits import Clamp, Delta, clamp, frozen_edit
from causal_edit.errors import CausalEditError
from causal_edit.positions import PROMPT_RULES
from causal_edit.runtime.intercepting import Arguments, Interceptor
from causal_edit.runtime.patterns import pattern_tapped
from causal_edit.runtime.prompts import follow_prompts
from causal_edit.runtime.tokens import TokenReader, reader_for
from causal_edit.sites import Location, Side, Site, head_count, linear_widths

Change = Callable[[Tensor], Tensor]
Observer = Callable[[Clamp | Delta, Tensor, Tensor], None]


def _first_input(args: tuple, kwargs: dict[str, Any]) -> Tensor:
    value = args[0] if args else kwargs.get("hidden_states", kwargs.get("input"))
    if not isinstance(value, Tensor):
        raise CausalEditError("This module's first argument is not a tensor. Choose another site.")
    return value


def change_input(args: tuple, kwargs: dict[str, Any], change: Change) -> Arguments:
    changed = change(_first_input(args, kwargs))
    if args:
        return (changed, *args[1:]), kwargs
    return args, {**kwargs, "hidden_states" if "hidden_states" in kwargs else "input": changed}


def change_output(output: Any, change: Change) -> Any:
    if isinstance(output, Tensor):
        return change(output)
    if type(output) in (tuple, list) and isinstance(output[0], Tensor):
        return type(output)((change(output[0]), *output[1:]))
    if hasattr(output, "to_tuple") and isinstance(output[0], Tensor):  # a ModelOutput of transformers
        output = copy.copy(output)
        output[next(iter(output))] = change(output[0])
        return output
    raise CausalEditError(f"This module returns {type(output).__name__}, not a tensor. Choose a site inside it.")


def widened(edit: Clamp | Delta, location: Location) -> Clamp | Delta:
    """A clamp on some of a layer's columns, such as one head's, as the same clamp on all of them."""
    if location.columns is None or isinstance(edit, Delta):
        return edit
    width, columns = linear_widths(location.module)[edit.site.side == "output"], torch.tensor(location.columns)
    read, write = (
        part.new_zeros(width, part.shape[1]).index_copy(0, columns, part) for part in (edit.read, edit.write.T)
    )
    return replace(edit, read=read, write=write.T)


class Editor(Interceptor):
    """All the edits on one module: clamps on its input, then deltas, then clamps on its output."""

    def __init__(self, module: nn.Module) -> None:
        self.edits: list[Clamp | Delta] = []
        self.widened: list[Clamp | Delta] = []  # each of `edits`, as it is carried out
        self.reader: TokenReader | None = None
        self.observer: Observer | None = None
        self.has_run = False
        self._copies: dict[tuple[int, str], Clamp | Delta] = {}
        self.attach(module)

    def require_run(self, parent: nn.Module, args: tuple, output: Any) -> None:
        """A hook for the module's parent. Fused kernels, for one, read a layer's weight and never call it."""
        if not self.has_run:
            raise CausalEditError(
                f"{type(parent).__name__} ran without calling {self.edits[0].site}, so the edit there had no effect. "
                "Edit the module around it, or fold the edit into the weights with merge()."
            )

    def before(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Arguments:
        for number, edit in enumerate(self.edits):
            if isinstance(edit, Clamp) and edit.site.side == "input":
                args, kwargs = change_input(args, kwargs, self._change(number, None))
        return args, kwargs

    def after(self, module: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> Any:
        self.has_run = True
        for number, edit in enumerate(self.edits):
            if isinstance(edit, Delta):
                output = change_output(output, self._change(number, _first_input(args, kwargs)))
        for number, edit in enumerate(self.edits):
            if isinstance(edit, Clamp) and edit.site.side == "output":
                output = change_output(output, self._change(number, None))
        return output

    def _change(self, number: int, inputs: Tensor | None) -> Change:
        def change(hidden: Tensor) -> Tensor:
            edit = self._on_device(number, hidden.device)
            if isinstance(edit, Delta):
                assert inputs is not None
                edited = edit.add(inputs, hidden)
            else:
                edited = self._clamp(edit, hidden)
            if self.observer is not None:
                self.observer(self.edits[number], hidden, edited)
            return edited

        return change

    def _on_device(self, number: int, device: torch.device) -> Clamp | Delta:
        if device.type == "cpu":
            return self.widened[number]
        key = (number, str(device))  # a copy for each device, since replicas share one editor
        if key not in self._copies:
            self._copies[key] = frozen_edit(self.widened[number], device)
        return self._copies[key]

    def _clamp(self, edit: Clamp, hidden: Tensor) -> Tensor:
        if hidden.shape[-1] != edit.read.shape[0]:
            raise CausalEditError(
                f"The patch has width {edit.read.shape[0]} at {edit.site}, but the model has {hidden.shape[-1]}. "
                "Use the model that the patch was made for."
            )
        mask = None
        if edit.positions.rule != "all":
            assert self.reader is not None
            mask = self.reader.call.select(edit.positions, hidden)
        return clamp(hidden, edit.read, edit.write, edit.value, mask)


def install(edit: Clamp | Delta, location: Location, model: nn.Module) -> None:
    module = location.module
    blocks = location.stack.blocks if location.stack else ()
    around = [block for block in blocks if block is not module and module in block.modules()]
    editor = Editor.on(module) or Editor(module)
    if isinstance(edit, Clamp) or edit.up.any():  # training leaves a delta at zero on a layer that never runs
        for parent in (each for block in around for each in block.modules() if module in each.children()):
            if editor.require_run not in parent._forward_hooks.values():
                parent.register_forward_hook(editor.require_run)
    editor.edits.append(edit)
    with torch.inference_mode(False), torch.device("cpu"):
        editor.widened.append(widened(edit, location))
    if isinstance(edit, Clamp) and edit.positions.rule != "all":
        editor.reader = reader_for(location, model)
        if edit.positions.rule in PROMPT_RULES:
            follow_prompts(location.tower, model)
        for block in around:
            if editor.reader.follow_checkpoints not in block._forward_pre_hooks.values():
                block.register_forward_pre_hook(editor.reader.follow_checkpoints)


@contextmanager
def tapped(module: nn.Module, side: Side, change: Change | Delta) -> Iterator[None]:
    """Change one activation for the length of a block. For private views only."""
    if isinstance(change, Delta):
        handle = module.register_forward_hook(lambda _, args, output: change.add(args[0], output), prepend=True)
    elif side == "input":
        handle = module.register_forward_pre_hook(
            lambda _, args, kwargs: change_input(args, kwargs, change), with_kwargs=True
        )
    else:
        handle = module.register_forward_hook(lambda _, args, output: change_output(output, change))
    try:
        yield
    finally:
        handle.remove()


def site_tapped(location: Location, site: Site, change: Change | Delta) -> AbstractContextManager[None]:
    """`tapped`, for a site that may be some of a layer's columns, or an attention pattern."""
    if isinstance(change, Delta) or (location.columns is None and site.component != "pattern"):
        return tapped(location.module, site.side, change)
    if location.columns is None:
        return pattern_tapped(location.module, head_count(location, replace(site, head=None)), site.head, change)

    def change_part(hidden: Tensor) -> Tensor:
        columns = torch.tensor(location.columns, device=hidden.device)
        return hidden.index_copy(-1, columns, change(hidden.index_select(-1, columns)))

    return tapped(location.module, site.side, change_part)


@contextmanager
def watched(module: nn.Module, see: Callable[[Any], None]) -> Iterator[None]:
    """Show `see` the module's whole output, before any hook changes it. For private views only."""
    handle = module.register_forward_hook(lambda _, args, output: see(output), prepend=True)
    try:
        yield
    finally:
        handle.remove()
