"""Gradient checkpointing for a frozen model whose edits are hooks that end with the forward pass."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.utils.checkpoint import checkpoint


def _untouched(value: Any) -> Any:
    """A block adds to its cache of keys and values, and must find it the same when it runs again."""
    from transformers import Cache

    if not isinstance(value, Cache) or not hasattr(value, "layers"):
        return value
    value = copy.copy(value)
    value.layers = list(map(copy.copy, value.layers))
    return value


def recomputed(forward: Callable[..., Any], restoring: Callable[[], AbstractContextManager]) -> Callable[..., Any]:
    """`forward`, keeping only its inputs. It runs again in the backward pass, inside `restoring()`."""

    def run(args: tuple, kwargs: dict[str, Any]) -> Any:
        return forward(*map(_untouched, args), **{name: _untouched(value) for name, value in kwargs.items()})

    def contexts() -> tuple[AbstractContextManager, AbstractContextManager]:
        return nullcontext(), restoring()

    return lambda *args, **kwargs: checkpoint(run, args, kwargs, use_reentrant=False, context_fn=contexts)
