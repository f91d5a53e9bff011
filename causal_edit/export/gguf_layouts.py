"""How llama.cpp lays out each architecture. Its converter reorders some weights' rows, and an adapter must too."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

_IN_A_BLOCK = re.compile(r"blk\.\d+\.(attn_(q|k|v|qkv|output)|ffn_(up|gate|down))")


@dataclass(frozen=True)
class Layout:
    architecture: str
    # "pairs": each head's rotary halves are interleaved. "fused": queries, keys and values are gathered from the heads.
    rows: Literal["same", "pairs", "fused"] = "same"
    # Where a control vector's sum lands: "mlp" if that is the same as adding to the MLP's output, "block" if a norm
    # comes between the two, and None if llama.cpp would ignore it.
    control: Literal["mlp", "block"] | None = "mlp"

    def tensor_name(self, model: Any, path: str) -> str | None:
        """Only for the weights to which llama.cpp applies an adapter. It loads one for others, and ignores it."""
        import gguf

        config, prefix = model.config.get_text_config(), f"{model.base_model_prefix}."
        (architecture,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == self.architecture)
        if model.get_submodule(path) is model.get_output_embeddings():
            return "output" if self.control and not model.config.tie_word_embeddings else None
        names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
        bare = path.replace("language_model.", "").removeprefix(prefix)
        found = names.get_name(prefix + bare) or names.get_name(bare)
        return found if found and _IN_A_BLOCK.fullmatch(found) else None

    def reordered(self, config: Any, name: str, up: Tensor) -> Tensor:
        heads, rank = config.num_attention_heads, up.shape[1]
        if self.rows == "pairs" and name.endswith(("attn_q", "attn_k")):
            heads = heads if name.endswith("q") else getattr(config, "num_key_value_heads", None) or heads
            return up.reshape(heads, 2, -1, rank).transpose(1, 2).reshape(up.shape)
        if self.rows == "fused" and name.endswith("attn_qkv"):
            return up.reshape(heads, 3, -1, rank).transpose(0, 1).reshape(up.shape)
        return up


# By transformers' `model_type`. A wrong order of rows would load without a word, so nothing is guessed.
LAYOUTS = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), Layout("llama", "pairs")),
    **{name: Layout(name, "pairs") for name in ("granite", "olmo", "smollm3")},
    **{name: Layout(name) for name in ("gemma", "gpt2", "phi3", "qwen2", "qwen3", "stablelm", "starcoder2")},
    **{name: Layout(name, control="block") for name in ("gemma2", "gemma3", "olmo2")},
    **dict.fromkeys(("bert", "distilbert", "roberta", "xlm-roberta"), Layout("bert", control=None)),
    "bloom": Layout("bloom", "fused"),
    "gemma3_text": Layout("gemma3", control="block"),
    "gpt_neox": Layout("gptneox", "fused"),
    "phi": Layout("phi2"),
    "qwen3_moe": Layout("qwen3moe"),
}
