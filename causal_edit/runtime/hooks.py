"""The hooks that carry out edits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from causal_edit.edits import Clamp, Delta, clamp, frozen_edit
from causal_edit.errors import CausalEditError
from causal_edit.runtime.tokens import TokenReader
from causal_edit.runtime.views import CopiedWithModel
from causal_edit.sites import Location, Side

Change = Callable[[Tensor], Tensor]
Observer = Callable[[Clamp | Delta, Tensor, Tensor], None]


def _first_input(args: tuple, kwargs: dict[str, Any]) -> Tensor:
    value = args[0] if args else kwargs.get("hidden_states", kwargs.get("input"))
    if not isinstance(value, Tensor):
        raise CausalEditError("This module's first argument is not a tensor. Choose another site.")
    return value


def change_input(args: tuple, kwargs: dict[str, Any], change: Change) -> tuple[tuple, dict[str, Any]]:
    changed = change(_first_input(args, kwargs))
    if args:
        return (changed, *args[1:]), kwargs
    return args, {**kwargs, "hidden_states" if "hidden_states" in kwargs else "input": changed}


def change_output(output: Any, change: Change) -> Any:
    if isinstance(output, Tensor):
        return change(output)
    if type(output) in (tuple, list) and isinstance(output[0], Tensor):
        return type(output)((change(output[0]), *output[1:]))
    raise CausalEditError(f"This module returns {type(output).__name__}, not a tensor. Choose a site inside it.")


class Editor(CopiedWithModel):
    """All the edits on one module: clamps on its input, then deltas, then clamps on its output."""

    def __init__(self, module: nn.Module) -> None:
        self.edits: list[Clamp | Delta] = []
        self.reader: TokenReader | None = None
        self.observer: Observer | None = None
        module.register_forward_pre_hook(self.before, with_kwargs=True, prepend=True)
        # First in line, so that recorded hidden states and other people's hooks see the edited value.
        module.register_forward_hook(self.after, with_kwargs=True, prepend=True)
        # torch.compile ignores new hooks, and would reuse the base's graph. It does notice an instance `forward`.
        vars(module).setdefault("forward", module.forward)

    def before(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        for number, edit in enumerate(self.edits):
            if isinstance(edit, Clamp) and edit.site.side == "input":
                args, kwargs = change_input(args, kwargs, self._change(number, None))
        return args, kwargs

    def after(self, module: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> Any:
        for number, edit in enumerate(self.edits):
            if isinstance(edit, Delta):
                output = change_output(output, self._change(number, _first_input(args, kwargs)))
        for number, edit in enumerate(self.edits):
            if isinstance(edit, Clamp) and edit.site.side == "output":
                output = change_output(output, self._change(number, None))
        return output

    def _change(self, number: int, inputs: Tensor | None) -> Change:
        def change(hidden: Tensor) -> Tensor:
            edit = self.edits[number]
            if (edit.read if isinstance(edit, Clamp) else edit.up).device != hidden.device:
                edit = self.edits[number] = frozen_edit(edit, hidden.device)
            if isinstance(edit, Delta):
                assert inputs is not None
                edited = edit.add(inputs, hidden)
            else:
                edited = self._clamp(edit, hidden)
            if self.observer is not None:
                self.observer(edit, hidden, edited)
            return edited

        return change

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


def _owner(hooks: dict[int, Any], kind: type) -> Any:
    owners = (getattr(hook, "__self__", None) for hook in hooks.values())
    return next((owner for owner in owners if isinstance(owner, kind)), None)


def editor_of(module: nn.Module) -> Editor | None:
    return _owner(module._forward_hooks, Editor)


def install(edit: Clamp | Delta, location: Location) -> None:
    editor = editor_of(location.module) or Editor(location.module)
    editor.edits.append(edit)
    if isinstance(edit, Delta) or edit.positions.rule == "all":
        return
    stack = location.stack
    reader = _owner(location.tower._forward_hooks, TokenReader)
    editor.reader = reader or TokenReader(location.tower, causal=stack is not None and stack.causal)
    for block in stack.blocks if stack else ():
        inside = block is not location.module and location.module in block.modules()
        if inside and _owner(block._forward_pre_hooks, TokenReader) is None:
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


@contextmanager
def watched(module: nn.Module, see: Callable[[Any], None]) -> Iterator[None]:
    """Show `see` the module's whole output, before any hook changes it. For private views only."""
    handle = module.register_forward_hook(lambda _, args, output: see(output), prepend=True)
    try:
        yield
    finally:
        handle.remove()
