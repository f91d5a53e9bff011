"""A layer's clamps, as parameters to train."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from causal_edit.debiasing.methods.attention_das.layers import ValueLayer
from causal_edit.debiasing.recipes import AttentionDasRecipe as Recipe
from causal_edit.edits import Clamp
from causal_edit.engine.loop import Rated
from causal_edit.engine.subspaces import completed
from causal_edit.positions import Positions


@dataclass(frozen=True)
class ValueClamp:
    """Its read is in the whitened coordinates of the values, and its write in those of the Fisher information.

    A step of one size then changes ordinary text about as much in any direction, and in any model.
    """

    layer: ValueLayer
    positions: Positions
    read: Tensor  # [d, k]
    write: Tensor  # [d, k]
    shift: Tensor  # [k], of the value from the mean, in standard deviations
    pace: float = 1.0  # times the learning rates

    @classmethod
    def holding(cls, layer: ValueLayer, positions: Positions, rank: int, seed: int) -> "ValueClamp":
        """Start by reading what moves the pronouns, and by undoing part of it in the way that costs least."""
        read, write = (_basis(each, rank, seed) for each in _whitened_slopes(layer))
        read[:, 1:] *= Recipe.first_later_reads
        write[:, 0] *= Recipe.first_strength
        return cls(layer, positions, read, write, read.new_zeros(rank))

    @classmethod
    def amplifying(cls, layer: ValueLayer, positions: Positions) -> "ValueClamp":
        """Start by strengthening a stated word's gender a little. The words after it can no longer pass that on."""
        read = F.normalize(layer.values.power(layer.contrast, -0.5), dim=0)
        write = -Recipe.first_boost * F.normalize(_whitened_slopes(layer)[1][:, :1], dim=0)
        return cls(layer, positions, read, write, read.new_zeros(1), Recipe.boost_pace)

    def parameters(self) -> list[Rated]:
        rate = self.pace * Recipe.turn_rate / len(self.read) ** 0.5
        return [([self.read, self.write], rate), ([self.shift], Recipe.value_rate)]

    def clamp(self) -> Clamp:
        values, fisher = self.layer.values, self.layer.fisher
        read, write = values.power(self.read, -0.5), _write_unit(self.layer) * fisher.power(self.write, -0.5)
        return Clamp(self.layer.site, read, write.T, values.mean @ read + self.shift, self.positions)

    def cost(self) -> Tensor:
        """Estimate the KL divergence on ordinary text, to second order. It needs no pass, so no sample can hide it."""
        write = self.clamp().write.T
        moves = self.read.T @ self.read + torch.outer(self.shift, self.shift)
        return (moves * (write.T @ self.layer.fisher.power(write, 1.0))).sum() / 2


def _whitened_slopes(layer: ValueLayer) -> tuple[Tensor, Tensor]:
    return layer.values.power(layer.slopes, 0.5), layer.fisher.power(layer.slopes, -0.5)


def _write_unit(layer: ValueLayer) -> Tensor:
    """Return the scale at which a unit read and a unit write along the pronouns' slope make a projection."""
    read, write = (each[:, 0].norm() for each in _whitened_slopes(layer))
    return read / write.clamp_min(torch.finfo(write.dtype).tiny)


def _basis(directions: Tensor, rank: int, seed: int) -> Tensor:
    """A model that has no first name as one token gives no slope for them."""
    found = directions[:, directions.norm(dim=0) > 0]
    return completed(F.normalize(found, dim=0).cpu(), rank, seed).to(directions.device).contiguous()
