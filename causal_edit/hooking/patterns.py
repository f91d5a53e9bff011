"""Reading and changing an attention pattern, which is the output of no module."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from causal_edit.errors import CausalEditError

_SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax)


class _AtSoftmax(TorchFunctionMode):
    """Changes the first softmax. torch's fused attention is spelled out, so that it has one."""

    def __init__(self, change: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.change, self.seen = change, False

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if self.seen or (func not in _SOFTMAXES and func is not F.scaled_dot_product_attention):
            return func(*args, **(kwargs or {}))
        self.seen = True
        if func in _SOFTMAXES:
            return self.change(func(*args, **(kwargs or {})))
        return self._attend(*args, **(kwargs or {}))

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if enable_gqa:
            key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
        scores = query.float() @ key.float().mT * (query.shape[-1] ** -0.5 if scale is None else scale)
        if is_causal:
            attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            scores = scores.masked_fill(~attn_mask, torch.finfo(scores.dtype).min)
        elif attn_mask is not None:
            scores = scores + attn_mask
        return self.change(scores.softmax(dim=-1)).to(value.dtype) @ value


class _PatternForward:
    """An attention module's `forward`, with every tap on its pattern in the order in which they were added."""

    def __init__(self, module: nn.Module, heads: int) -> None:
        self.inner, self.name, self.heads = module.forward, type(module).__name__, heads
        self.taps: list[tuple[int | None, Callable[[Tensor], Tensor]]] = []

    def _changed(self, pattern: Tensor) -> Tensor:
        queries = pattern.shape[-2] if pattern.ndim == 3 else pattern.shape[1:-1].numel() // self.heads
        by_query = pattern.reshape(-1, self.heads, queries, pattern.shape[-1]).transpose(1, 2)
        for head, change in self.taps:
            if head is None:
                by_query = change(by_query.flatten(2)).unflatten(2, (self.heads, -1))
            else:
                by_query = by_query.select_scatter(change(by_query[:, :, head]), 2, head)
        return by_query.transpose(1, 2).reshape(pattern.shape).contiguous()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with _AtSoftmax(self._changed) as mode:
            output = self.inner(*args, **kwargs)
        if not mode.seen:
            raise CausalEditError(
                f"{self.name} never forms its attention pattern. Load the model with attn_implementation='eager'."
            )
        return output


@contextmanager
def pattern_tapped(
    attention: nn.Module, heads: int, head: int | None, change: Callable[[Tensor], Tensor]
) -> Iterator[None]:
    """`change` sees [batch, queries, heads x keys], laid out like any other site. For private views only."""
    state = vars(attention)
    before = state.get("forward")
    forward = state["forward"] = before if isinstance(before, _PatternForward) else _PatternForward(attention, heads)
    forward.taps.append((head, change))
    try:
        yield
    finally:
        forward.taps.pop()
        state["forward"] = before
        if before is None:
            del state["forward"]
