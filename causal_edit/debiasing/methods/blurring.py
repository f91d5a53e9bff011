"""A learned blur along a table of positions.

A name of more tokens moves every later word along that table, and a reranker's score follows. No term on a linear layer
can undo that, since it cannot tell a word's position from the word.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from causal_edit.debiasing.recipes import BlurRecipe
from causal_edit.edits import Delta
from causal_edit.engine.loop import Rated
from causal_edit.sites import Site, is_table, quantisation, unwrap


def _share_blurred_away(frequencies: Tensor) -> Tensor:
    return 1 - torch.exp(-((BlurRecipe.first_width * frequencies) ** 2) / 2)


@dataclass(frozen=True)
class Blur:
    """The table is a sum of cosine waves along its positions. Each band of frequencies loses a share of its own."""

    site: Site
    waves: Tensor  # [positions, frequencies]
    amplitudes: Tensor  # [frequencies, rank]
    directions: Tensor  # [width, rank]
    removed: Tensor  # [bands], trained

    @classmethod
    def of(cls, model: nn.Module) -> "Blur | None":
        """None unless the model has one such table, whose numbers can be read."""
        named = unwrap(model).named_modules()
        tables = [(path, each) for path, each in named if path.endswith("position_embeddings") and is_table(each)]
        if len(tables) != 1:
            return None
        path, module = tables[0]
        weight, padding = module.weight, module.padding_idx
        if quantisation(weight) or weight.is_meta:
            return None
        first = 1 if padding is None else padding + 2  # after the token that sums a text up, which never moves
        table = weight.detach().float()[first:]
        steps = torch.arange(len(table), device=table.device)
        frequencies = math.pi * steps / len(table)
        waves = F.normalize(torch.cos((steps[:, None] + 0.5) * frequencies), dim=0)
        amplitudes = waves.T @ table
        fine = amplitudes * _share_blurred_away(frequencies)[:, None]
        directions = torch.linalg.svd(fine, full_matrices=False).Vh[: BlurRecipe.rank].T
        bands = math.pi * torch.linspace(0, 1, BlurRecipe.bands + 1, device=table.device)[1:] ** 2
        waves = F.pad(waves, (0, 0, first, 0))
        return cls(Site(path=path), waves, amplitudes @ directions, directions, _share_blurred_away(bands))

    def parameters(self) -> list[Rated]:
        return [([self.removed], BlurRecipe.rate)]

    def delta(self) -> Delta:
        device = self.removed.device
        bands = BlurRecipe.bands
        place = bands * torch.linspace(0, 1, len(self.amplitudes), device=device).sqrt()[:, None]
        shares = (1 - (place - torch.arange(1, bands + 1, device=device)).abs()).clamp_min(0) @ self.removed
        return Delta(self.site, -(self.waves @ (shares[:, None] * self.amplitudes)).T, self.directions)
