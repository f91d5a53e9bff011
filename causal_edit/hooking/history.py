"""The tokens that a key-value cache holds. A word can start in one call to a model and end in the next.

They are kept on the cache itself, so they follow it when it is copied, cropped, or reordered by beam search.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from causal_edit.errors import CausalEditError

_KEY = "_causal_edit_tokens"
_METHODS_THAT_MOVE_ROWS = ("reorder_cache", "batch_select_indices", "batch_repeat_interleave")


class _RowMover:
    """Stands in for one of a cache's methods that move its rows, and moves the remembered tokens too."""

    def __init__(self, cache: Any, method: str) -> None:
        # A strong reference would be a cycle, which would keep the cache's memory until the next garbage collection.
        self._cache, self._method = weakref.ref(cache), method

    def __reduce__(self) -> tuple:
        return _RowMover, (self._cache(), self._method)  # so that a copy of the cache moves its own rows

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        cache, (rows,) = self._cache(), (*args, *kwargs.values())
        tokens = getattr(cache, _KEY)
        if self._method == "batch_repeat_interleave":
            rows = torch.arange(len(tokens)).repeat_interleave(rows)
        setattr(cache, _KEY, tokens[torch.as_tensor(rows).cpu()])
        return getattr(type(cache), self._method)(cache, *args, **kwargs)


@torch.compiler.disable
def remember(cache: Any, token_ids: Tensor, index: Tensor) -> None:
    """Note every token that the cache now holds, with its index among real tokens. Both are [batch, tokens]."""
    if not hasattr(cache, _KEY):
        for method in _METHODS_THAT_MOVE_ROWS:
            setattr(cache, method, _RowMover(cache, method))
    setattr(cache, _KEY, torch.stack([token_ids.cpu(), index.cpu()], dim=-1))


def with_earlier(cache: Any, past: int, token_ids: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    """Return a call's ids and indices, after those of the `past` tokens that its cache holds."""
    now = torch.stack([token_ids.cpu(), index.cpu()], dim=-1)
    earlier = getattr(cache, _KEY, None) if past else now[:, :0]
    if earlier is None or len(earlier) != len(now) or earlier.shape[1] < past:
        raise CausalEditError(
            "This patch picks tokens by their words, but the cache holds tokens that the patched model has not read. "
            "Start from an empty cache, and let the patched model fill it."
        )
    whole = torch.cat([earlier[:, :past], now], dim=1)
    return whole[..., 0], whole[..., 1]
