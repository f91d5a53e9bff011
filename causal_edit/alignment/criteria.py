"""Losses and hits for each kind of supervision."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from causal_edit.errors import CausalEditError
from causal_edit.heads.anchors import divergence


@dataclass(frozen=True)
class Criterion:
    """Compares scores [n, outputs] with targets: class indices, the source's scores, real values, or directions."""

    kind: Literal["class", "distribution", "real", "direction"]
    tolerance: float = 0.0
    scale: float = 1.0

    def loss(self, scores: Tensor, target: Tensor) -> Tensor:
        target = target.to(scores.device)
        if self.kind == "class":
            return F.cross_entropy(_two_sided(scores, target), target, reduction="none")
        if self.kind == "distribution":
            return divergence(target.log_softmax(dim=-1), scores.log_softmax(dim=-1))
        if self.kind == "real":
            return ((scores - target) / self.scale).square().mean(dim=-1)
        return F.softplus(-target * as_real(scores))

    def hits(self, scores: Tensor, target: Tensor) -> Tensor:
        target = target.to(scores.device)
        if self.kind == "class":
            return _two_sided(scores, target).argmax(dim=-1) == target
        if self.kind == "distribution":
            return scores.argmax(dim=-1) == target.argmax(dim=-1)
        if self.kind == "real":
            return ((scores - target).abs() <= self.tolerance).all(dim=-1)
        return target * as_real(scores) > 0


def as_real(scores: Tensor) -> Tensor:
    """One number for each example: the only output, or the log-odds of the second of two classes."""
    if scores.shape[-1] > 2:
        raise CausalEditError(f"A direction needs a model with one score or two classes, not {scores.shape[-1]}.")
    return scores[:, 0] if scores.shape[-1] == 1 else scores[:, 1] - scores[:, 0]


def _two_sided(scores: Tensor, target: Tensor) -> Tensor:
    """A single logit stands for two classes."""
    scores = torch.cat([torch.zeros_like(scores), scores], dim=-1) if scores.shape[-1] == 1 else scores
    if target.min() < 0 or target.max() >= scores.shape[-1]:
        raise CausalEditError(f"The labels must be class indices from 0 to {scores.shape[-1] - 1}, or floats.")
    return scores
