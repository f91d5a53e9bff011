"""Giving a view parameters of its own."""

import torch
from torch import Tensor, nn

from causal_edit.sites import require_unquantised, unwrap


@torch.inference_mode(False)
def set_parameter(module: nn.Module, name: str, value: Tensor) -> None:
    """Give `module` a parameter of its own, like the old one. Whatever was tied to that keeps the old value."""
    old = module.get_parameter(name)
    require_unquantised(old, module)
    owner, _, leaf = name.rpartition(".")
    new = nn.Parameter(value.detach().to(old, copy=True).contiguous(), requires_grad=False)
    setattr(module.get_submodule(owner), leaf, new)


def untie_if_split(model: nn.Module) -> None:
    """Otherwise saving would drop one of the two embeddings, and loading would tie them again."""
    model = unwrap(model)
    config = getattr(model, "config", None)
    for name, source in dict(getattr(model, "all_tied_weights_keys", None) or {}).items():
        if config is not None and model.get_parameter(name) is not model.get_parameter(source):
            config.tie_word_embeddings = False
            vars(model)["all_tied_weights_keys"] = {}
