"""Trainable changes to weights, on a runner's private view: LoRA terms, or whole parameters."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor, nn

from causal_edit.edits import Delta, Edit, Replace
from causal_edit.engine.lora import LoraTerm
from causal_edit.engine.runner import Runner
from causal_edit.errors import CausalEditError
from causal_edit.hooking.parameters import set_parameter
from causal_edit.sites import Site, is_linear, linear_layers


class Trainable(Protocol):
    parameters: list[Tensor]

    def trial(self) -> Sequence[Delta]:
        """The edits to run with while training."""

    def result(self) -> Sequence[Edit]:
        """The edits to save."""


class LowRankWeights:
    """A low-rank term on every linear layer inside `sites`."""

    def __init__(self, runner: Runner, sites: Sequence[Site], rank: int, seed: int) -> None:
        self._deltas: list[Delta] = []
        for site in sites:
            module = runner.locate(site).module
            for path, layer in [("", module)] if is_linear(module) else linear_layers(module):
                inner = Site(site.layer, stack=site.stack, path=".".join(filter(None, (site.path, path))))
                self._deltas.append(
                    LoraTerm.at_zero(inner, layer, rank, seed, len(self._deltas), runner.device).delta()
                )
        if not self._deltas:
            raise CausalEditError("There is no linear layer to train there. Choose other layers, or lora_rank=None.")
        self.parameters = [tensor for delta in self._deltas for tensor in (delta.down, delta.up)]

    def trial(self) -> Sequence[Delta]:
        return self._deltas

    def result(self) -> Sequence[Edit]:
        return self._deltas


class FullWeights:
    """The view's own copy of every parameter inside `sites`."""

    def __init__(self, runner: Runner, sites: Sequence[Site]) -> None:
        self._places: list[tuple[Site, nn.Module, str]] = []
        for site in sites:
            module = runner.locate(site).module
            for name, parameter in list(module.named_parameters()):
                set_parameter(module, name, parameter)
                self._places.append((site, module, name))
        self.parameters: list[Tensor] = [module.get_parameter(name) for _, module, name in self._places]
        runner.trained_from = min(site.layer or 0 for site in sites)

    def trial(self) -> Sequence[Delta]:
        return ()

    def result(self) -> Sequence[Edit]:
        return [Replace(site, name, module.get_parameter(name)) for site, module, name in self._places]


def trainable(runner: Runner, sites: Sequence[Site], lora_rank: int | None, seed: int) -> Trainable:
    return FullWeights(runner, sites) if lora_rank is None else LowRankWeights(runner, sites, lora_rank, seed)
