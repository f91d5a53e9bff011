"""Which tokens a call holds, read from the tower's arguments and kept apart for each thread."""

import inspect
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from causal_edit.errors import CausalEditError
from causal_edit.positions import Positions, index_among_real
from causal_edit.runtime.views import CopiedWithModel


@dataclass
class Call:
    token_ids: Tensor | None
    mask: Any
    position_ids: Tensor | None
    past: int | Tensor
    causal: bool
    selected: list[tuple[Positions, Tensor]] = field(default_factory=list)

    def select(self, positions: Positions, hidden: Tensor) -> Tensor | None:
        """The mask of tokens to edit, shaped like `hidden` without its last dimension, or None for all of them."""
        decoding = isinstance(self.past, int) and self.past > 0 and hidden.shape[1:-1] == (1,)
        if decoding and self.mask is None and positions.rule == "after_first":
            return None
        for known, mask in self.selected:  # a patch's layers mostly share one rule
            if known == positions and mask.shape == hidden.shape[:-1]:
                return mask
        shape = hidden.shape[:-1]
        if self.token_ids is not None and self.token_ids.numel() == shape.numel():
            shape = self.token_ids.reshape(-1, self.token_ids.shape[-1]).shape  # OPT flattens inside its blocks
        if len(shape) != 2 or (self.token_ids is not None and self.token_ids.numel() != shape.numel()):
            raise CausalEditError(
                f"Cannot edit {positions}: the activation {list(hidden.shape)} does not have one row for each input "
                "token. Use the rule 'all' at this site."
            )
        if positions.looks_ahead and self.past > 0:
            raise CausalEditError(f"An edit on {positions} cannot run with a cache. Pass use_cache=False.")
        token_ids = None if self.token_ids is None else self.token_ids.reshape(shape)
        index = self._index(shape[1], hidden.device).expand(shape)
        self.selected.append((positions, positions.select(index, token_ids).reshape(hidden.shape[:-1])))
        return self.selected[-1][1]

    def _index(self, length: int, device: torch.device) -> Tensor:
        columns = torch.arange(length, device=device)
        past = self.past.to(device) if isinstance(self.past, Tensor) else self.past
        mask = self.mask
        if isinstance(mask, Mapping):  # one mask for each kind of layer
            mask = mask.get("full_attention", next(iter(mask.values())))
        position_ids = self.position_ids if self.position_ids is not None and self.position_ids.ndim == 2 else None
        if mask is None:
            if position_ids is None or not self.causal or length == 1:
                return columns + past
            # Several texts packed into one row: each starts where the position ids jump.
            ids = position_ids.to(device)
            starts = torch.where(ids.diff(prepend=ids[:, :1] - 1) != 1, columns, 0).cummax(dim=-1).values
            return torch.where(starts > 0, columns - starts, columns + past)
        if isinstance(mask, Tensor) and mask.ndim in (2, 3) and mask.shape[-1] >= length:
            index = index_among_real(mask.to(device).reshape(-1, mask.shape[-1]))
            return index if mask.shape[-1] == length else index[:, columns + past]
        if self.causal and position_ids is not None:
            return position_ids.to(device)
        if isinstance(mask, Tensor) and mask.ndim == 4:
            allowed = (mask[:, 0] > -1e4 if mask.is_floating_point() else mask[:, 0] != 0).to(device)
            return allowed.sum(dim=-1) - 1 if self.causal else index_among_real(allowed.any(dim=1))
        raise CausalEditError("Cannot tell real tokens from padding with this attention mask. Pass a 2-D mask.")


class _Calls(threading.local):
    def __init__(self) -> None:
        self.current: dict[TokenReader, Call | None] = {}


_calls = _Calls()


class TokenReader(CopiedWithModel):
    """Hooks on a tower that note each call's tokens for the edits inside it."""

    def __init__(self, tower: nn.Module, causal: bool) -> None:
        self.causal = causal
        self.argument_names = list(inspect.signature(type(tower).forward).parameters)[1:]
        tower.register_forward_pre_hook(self.enter, with_kwargs=True)
        tower.register_forward_hook(self.leave, always_call=True)

    def enter(self, tower: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        given = {**dict(zip(self.argument_names, args, strict=False)), **kwargs}
        past: int | Tensor = 0
        for value in given.values():
            if hasattr(value, "get_seq_length"):
                past = value.get_seq_length()
        # A static cache advances its length in place.
        past = past.clone() if isinstance(past, Tensor) else past
        _calls.current[self] = Call(
            given.get("input_ids"), given.get("attention_mask"), given.get("position_ids"), past, self.causal
        )

    def leave(self, tower: nn.Module, args: tuple, output: Any) -> None:
        _calls.current.pop(self, None)

    @property
    def call(self) -> Call:
        call = _calls.current.get(self)
        if call is None:
            raise CausalEditError(
                "A patched layer ran outside a call to its model, so the edit cannot tell which tokens to change. "
                "Call model(...), not model.forward(...) or one of its blocks."
            )
        return call

    def follow_checkpoints(self, block: nn.Module, args: tuple) -> None:
        """A block's pre-hook. Checkpointing reruns inner hooks in the backward pass, after the call has ended."""
        checkpoint = vars(block).get("_gradient_checkpointing_func")
        if checkpoint is not None and not isinstance(checkpoint, _Checkpoint):
            vars(block)["_gradient_checkpointing_func"] = _Checkpoint(checkpoint, self)


@dataclass
class _Checkpoint:
    checkpoint: Callable[..., Any]
    reader: TokenReader

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = self.reader.call

        def replay(*inner_args: Any, **inner_kwargs: Any) -> Any:
            outer = _calls.current.get(self.reader)
            _calls.current[self.reader] = call
            try:
                return function(*inner_args, **inner_kwargs)
            finally:
                _calls.current[self.reader] = outer
                if outer is None:
                    del _calls.current[self.reader]

        return self.checkpoint(replay, *args, **kwargs)
