"""Where an attention module keeps its heads: how many there are, and which outputs are queries, keys and values."""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn

PROJECTED = ("query", "key", "value")
_COUNT_NAMES = ("num_heads", "num_attention_heads", "n_heads", "n_head")
_FUSED_NAME = re.compile(r"(^|\.)(c_attn|query_key_value|qkv_proj|Wqkv)$")
# The order of a fused layer's outputs shows nowhere in a model's structure, so any that is not listed is refused.
_ALL_QUERIES_FIRST = ("gpt2", "gpt_bigcode", "modernbert", "mpt", "phi3")
_GROUP_BY_GROUP = ("bloom", "falcon", "gpt_neox", "persimmon")


def count_heads(attention: nn.Module, config: Any) -> int | None:
    """The module's own count comes first, since it can differ between layers and between stacks."""
    counts = [vars(module).get(name) for module in attention.modules() for name in _COUNT_NAMES]
    counts.append(getattr(config, "num_attention_heads", None))
    return next((count for count in counts if isinstance(count, int) and count > 0), None)


def find_projection(
    widths: Mapping[str, int], component: str, heads: int, head_width: int, config: Any
) -> tuple[str, list[int]] | None:
    """Of the layers with these output `widths`, the one that computes `component`, and its columns in head order."""
    own_name = re.compile(rf"(^|\.)(w?{component[0]}|{component})(_proj|_lin)?$")
    for name, width in widths.items():
        if own_name.search(name):
            count, rest = divmod(width, head_width)
            fits = not rest and (count == heads if component == "query" else heads % count == 0)
            return (name, list(range(width))) if fits else None
    for name, width in widths.items():
        if _FUSED_NAME.search(name) and (slots := _fused_slots(width // head_width, heads, config)):
            chosen = [at for at, slot in enumerate(slots) if slot == component]
            return name, [at * head_width + offset for at in chosen for offset in range(head_width)]
    return None


def _fused_slots(count: int, heads: int, config: Any) -> list[str]:
    """What each of a fused layer's `count` head-wide runs of outputs is."""
    kind, groups = getattr(config, "model_type", None), (count - heads) // 2
    if groups < 1 or heads % groups or heads + 2 * groups != count:
        return []
    if kind in _GROUP_BY_GROUP or (kind == "gpt_bigcode" and not config.multi_query):
        return (["query"] * (heads // groups) + ["key", "value"]) * groups
    return ["query"] * heads + ["key"] * groups + ["value"] * groups if kind in _ALL_QUERIES_FIRST else []
