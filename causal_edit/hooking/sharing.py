"""Weights that a view borrows from its base, and copies before anything that we can foresee writes to them."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from causal_edit.errors import CausalEditError
from causal_edit.sites import quantisation

_BORROWED = "_causal_edit_borrowed"
_IN_VIEW = "_causal_edit_view"


def borrow(tensor: Tensor) -> Tensor:
    """A frozen tensor of the same type, over the same storage."""
    with torch.inference_mode(tensor.is_inference()):
        if not isinstance(tensor, nn.Parameter):
            twin = tensor.detach()
        elif type(tensor) is nn.Parameter or not issubclass(type(tensor), nn.Parameter):
            twin = nn.Parameter(tensor.detach(), requires_grad=False)
        else:
            twin = tensor.data.as_subclass(type(tensor))
    vars(twin)[_BORROWED] = True
    if type(twin) is nn.Parameter and not quantisation(twin) and not twin.is_inference():
        # Every optimiser steps in place. The hook stays through freezing and unfreezing.
        twin.requires_grad_().register_post_accumulate_grad_hook(_own)
        twin.requires_grad_(False)
    return twin


def _own(tensor: Tensor) -> None:
    if type(tensor) in (Tensor, nn.Parameter) and vars(tensor).pop(_BORROWED, False):
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = tensor.data.clone()


def _own_all(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        _own(tensor)


def _before_loading(module: nn.Module, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and prefix + name in state_dict:
            _own(tensor)
            if _BORROWED in vars(tensor):
                raise CausalEditError(
                    f"{prefix}{name} is quantised ({quantisation(tensor)}) and shared with the base, so loading would "
                    "change the base too. Load the weights first, then call patch()."
                )


def _own_then(layer: nn.Module, method: str, *args: Any, **kwargs: Any) -> Any:
    _own_all(layer.parameters())
    return getattr(type(layer), method)(layer, *args, **kwargs)


def in_view(module: nn.Module) -> bool:
    return _IN_VIEW in vars(module)


def rescales_itself(module: Any) -> bool:
    """RWKV divides the weights of its later blocks in place, whenever it goes from training to inference."""
    return hasattr(module, "layers_are_rescaled") and 0 < module.config.rescale_every < len(module.blocks)


def protect(root: Any) -> None:
    """Make `load_state_dict` and PEFT's merges, which write in place, leave the base alone."""
    for module in root.modules():
        state = vars(module)
        if not in_view(module):
            state[_IN_VIEW] = True
            module.register_load_state_dict_pre_hook(_before_loading)
        for method in ("merge", "unmerge"):
            if hasattr(type(module), "get_base_layer") and hasattr(type(module), method):
                state[method] = functools.partial(_own_then, module, method)
        for block in module.blocks if rescales_itself(module) else ():
            _own_all([*block.attention.output.parameters(), *block.feed_forward.value.parameters()])
