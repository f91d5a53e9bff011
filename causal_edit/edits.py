"""The three edits. Every method reduces to these, and the runtime knows nothing else."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from causal_edit.errors import CausalEditError
from causal_edit.positions import Positions, as_positions
from causal_edit.sites import Site, as_site


def _without_autocast(tensor: Tensor) -> AbstractContextManager:
    kind = tensor.device.type
    casting = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if casting else nullcontext()


def clamp(hidden: Tensor, read: Tensor | None, write: Tensor | None, value: Tensor, mask: Tensor | None) -> Tensor:
    """`hidden + (value - hidden @ read) @ write` where `mask` holds, computed in at least float32.

    `value` is a constant [k], or one [..., k] per token for an interchange. Without `read` the whole vector is set.
    """
    mask = None if mask is None else mask.to(hidden.device).reshape(*hidden.shape[:-1], 1)
    if read is None or write is None:
        edited = value.to(hidden).expand_as(hidden)
        return edited if mask is None else torch.where(mask, edited, hidden)
    precise = hidden.to(torch.promote_types(hidden.dtype, torch.float32))
    with _without_autocast(hidden):
        moves = value.to(precise) - precise @ read.to(precise)
        if mask is not None:
            moves = torch.where(mask, moves, 0)  # k numbers for each token, where masking the result would take d
        return (precise + moves @ write.to(precise)).to(hidden.dtype)


def as_tensor(value: Any, name: str) -> Tensor:
    """A tensor as it is, and an array or nested lists as a float32 copy."""
    if isinstance(value, Tensor):
        return value
    try:
        return torch.tensor(value.copy() if hasattr(value, "strides") else value, dtype=torch.float32)
    except (TypeError, ValueError, RuntimeError) as error:
        raise CausalEditError(f"{name} must be a tensor or an array of numbers, not {type(value).__name__}.") from error


def _normalise(edit: "Edit", *tensors: str) -> None:
    """An edit takes a layer's number for a site, and arrays for tensors, as the functions do."""
    object.__setattr__(edit, "site", as_site(edit.site))
    for name in tensors:
        object.__setattr__(edit, name, as_tensor(getattr(edit, name), name))


def _shapes(edit: "Edit") -> str:
    return ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors_of(edit).items())


@dataclass(frozen=True, eq=False)
class Clamp:
    """`h + (value - h @ read) @ write` at the chosen tokens, with `read` [d, k], `write` [k, d] and `value` [k]."""

    site: Site
    read: Tensor = field(repr=False)
    write: Tensor = field(repr=False)
    value: Tensor = field(repr=False)
    positions: Positions = field(default_factory=Positions)

    def __post_init__(self) -> None:
        _normalise(self, "read", "write", "value")
        object.__setattr__(self, "positions", as_positions(self.positions))
        if self.site.component == "pattern":
            raise CausalEditError("An attention pattern has no fixed width to clamp. Use the query, key or heads.")
        shape = self.read.shape
        if len(shape) != 2 or 0 in shape or self.write.shape != shape[::-1] or self.value.shape != shape[1:]:
            raise CausalEditError(
                f"A clamp needs the shapes read [d, k], write [k, d], value [k], not {_shapes(self)}."
            )

    @classmethod
    def adding(cls, site: Site | int | str, vector: Any, positions: Positions | str | list[int] = "all") -> "Clamp":
        """`h + vector` at the chosen tokens: a clamp that reads nothing."""
        write = as_tensor(vector, "vector")
        if write.ndim != 1:
            raise CausalEditError(f"The vector to add must have the shape [d], not {list(write.shape)}.")
        read = write.new_zeros(len(write), 1)
        return cls(as_site(site), read, write[None], write.new_ones(1), as_positions(positions))

    def __str__(self) -> str:
        if is_additive(self):
            return f"Add a vector of norm {(self.value @ self.write).norm():.3g} at {self.site}, on {self.positions}"
        return f"Clamp {self.read.shape[1]} of {self.read.shape[0]} dimensions at {self.site}, on {self.positions}"


@dataclass(frozen=True, eq=False)
class Delta:
    """Adds `up @ down` to a linear layer's weight, with `down` [r, in] and `up` [out, r].

    An embedding table counts as a linear layer whose input is one-hot.
    """

    site: Site
    down: Tensor = field(repr=False)
    up: Tensor = field(repr=False)

    def __post_init__(self) -> None:
        _normalise(self, "down", "up")
        if self.down.ndim != 2 or self.up.ndim != 2 or self.up.shape[1] != self.down.shape[0] or not self.up.numel():
            raise CausalEditError(f"A delta needs the shapes down [r, in] and up [out, r], not {_shapes(self)}.")

    def add(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        # A device map moves the input inside the layer, so only the output says where the layer runs.
        device, dtype = (
            outputs.device,
            torch.promote_types(outputs.dtype, torch.promote_types(inputs.dtype, torch.float32)),
        )
        down, up = self.down.to(device, dtype), self.up.to(device, dtype)
        with _without_autocast(outputs):
            low = inputs.to(device, dtype) @ down.T if inputs.is_floating_point() else down.T[inputs.to(device)]
            return (outputs + low @ up.T).to(outputs.dtype)

    def __str__(self) -> str:
        return f"Add a rank-{self.down.shape[0]} term to the linear layer at {self.site}"


@dataclass(frozen=True, eq=False)
class Replace:
    """Gives the module at `site` its own `value` for one parameter, such as "weight" or "attn.c_proj.bias"."""

    site: Site
    parameter: str
    value: Tensor = field(repr=False)

    def __post_init__(self) -> None:
        _normalise(self, "value")

    def __str__(self) -> str:
        return f"Replace the parameter {self.parameter} {list(self.value.shape)} at {self.site}"


Edit = Clamp | Delta | Replace
AnyEdit = TypeVar("AnyEdit", bound=Edit)


def is_additive(edit: Edit) -> bool:
    return isinstance(edit, Clamp) and not edit.read.any()


def scaled_edit(edit: Edit, strength: float) -> Edit:
    """The edit that makes `strength` times the change."""
    if isinstance(edit, Replace):
        raise CausalEditError(f"The edit '{edit}' has no strength: it is made or not. Leave strength at 1.")
    if isinstance(edit, Delta):
        return replace(edit, up=strength * edit.up)
    return (
        replace(edit, value=strength * edit.value) if is_additive(edit) else replace(edit, write=strength * edit.write)
    )


def tensors_of(edit: Edit) -> dict[str, Tensor]:
    values = {item.name: getattr(edit, item.name) for item in fields(edit)}
    return {name: value for name, value in values.items() if isinstance(value, Tensor)}


def frozen(tensor: Tensor, device: torch.device | str = "cpu") -> Tensor:
    """A float32 copy that shares nothing with the original, and that autograd can use whenever it was made."""
    with torch.inference_mode(False):
        return tensor.detach().to(device, torch.float32).clone(memory_format=torch.contiguous_format)


def frozen_edit(edit: AnyEdit, device: torch.device | str = "cpu") -> AnyEdit:
    copies: dict = {name: frozen(tensor, device) for name, tensor in tensors_of(edit).items()}
    return replace(edit, **copies)
