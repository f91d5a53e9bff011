"""The one trainable low-rank term (Hu et al. 2021), for `debias`, `iit` and `induce`."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from causal_edit.edits import Delta
from causal_edit.engine.subspaces import Whitener, gaussian
from causal_edit.sites import Site, linear_widths


@dataclass(frozen=True)
class LoraTerm:
    """Adds `scale * up @ down` to a linear layer. With a `whitener`, `down` reads the layer's whitened input."""

    site: Site
    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    whitener: Whitener | None = None
    scale: float = 1.0

    @classmethod
    def at_zero(cls, site: Site, layer: nn.Module, rank: int, seed: int, number: int, device: torch.device) -> Self:
        """The `number`th term of a fit. Each row of `down` starts with a norm of about 1."""
        inputs, outputs = linear_widths(layer)
        down = gaussian(rank, inputs, seed=seed * 10_007 + number) / inputs**0.5
        return cls(site, down.to(device), torch.zeros(outputs, rank, device=device))

    def in_units_of(self, whitener: Whitener, outputs: Tensor) -> Self:
        """Of its layer's inputs and `outputs`, so that one learning rate suits every layer of every model."""
        # The median is blind to the first token's huge outputs in a causal model.
        squares = (outputs - outputs.median(dim=0).values).square().mean(dim=1)
        return replace(self, whitener=whitener, scale=float(squares[squares > 0].median().nan_to_num().sqrt()))

    def squared_norm(self) -> Tensor:
        """Of its change to an output, for an input that is typical in every direction."""
        return ((self.down @ self.down.T) * (self.up.T @ self.up)).sum() / len(self.up)

    def delta(self) -> Delta:
        if self.whitener is None:
            return Delta(self.site, self.down, self.up)
        return Delta(self.site, self.whitener.power(self.down.T, -0.5).T, self.scale * self.up)
