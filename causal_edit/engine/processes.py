"""Talking among the processes that `accelerate launch` or `torchrun` started."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from causal_edit.errors import CausalEditError, first_line

T = TypeVar("T")


@contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CausalEditError(
            "Another process of this job has stopped, and nothing was written. Run the same command again; with a "
            f"checkpoint folder it resumes. The cause: {first_line(error)[-120:]}"
        ) from error


@dataclass(frozen=True)
class Processes:
    index: int = 0
    count: int = 1

    @classmethod
    def current(cls) -> "Processes":
        if int(os.environ.get("WORLD_SIZE", "1")) == 1:
            return cls()
        from accelerate import PartialState

        state = PartialState(cpu=not torch.accelerator.is_available())
        return cls(state.process_index, state.num_processes)

    @property
    def first(self) -> bool:
        return self.index == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.index :: self.count]

    def gather(self, mine: list[T]) -> list[T]:
        if self.count == 1:
            return mine
        from accelerate.utils import gather_object

        with _talking():
            return gather_object(mine)

    def sum_gradients(self, parameters: Sequence[Tensor]) -> None:
        if self.count == 1:
            return
        from accelerate.utils import reduce

        flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters])
        with _talking():
            parts = reduce(flat, reduction="sum").split([parameter.numel() for parameter in parameters])
        for parameter, part in zip(parameters, parts, strict=True):
            parameter.grad = part.view_as(parameter)


ALONE = Processes()
