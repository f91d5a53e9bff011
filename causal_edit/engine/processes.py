"""Sharing work among the processes that `accelerate launch` or `torchrun` started."""

import hashlib
import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from causal_edit.errors import CausalEditError, first_line
from causal_edit.files import PathLike, write_atomically
from causal_edit.patches.record import edits_digest
from causal_edit.progress import track
from causal_edit.runtime.saving import applied_patches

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


def digest(*parts: Any) -> str:
    """A name for a piece of work, from everything that decides its result."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            hasher.update(part.detach().cpu().double().numpy().tobytes())
        else:
            hasher.update((digest(*part) if isinstance(part, list | tuple) else repr(part)).encode())
    return hasher.hexdigest()[:24]


def model_identity(model: nn.Module) -> tuple:
    """Enough to tell that kept work was done on this model."""
    sample = [weight.flatten()[:: 1 + weight.numel() // 16] for weight in model.parameters() if not weight.is_meta]
    return type(model).__name__, sample, [edits_digest(patch.edits) for patch in applied_patches(model)]


class SharedWork:
    """Independent pieces of work: shared among ranks and, given a folder, kept there as each one finishes."""

    def __init__(self, folder: PathLike | None = None, identity: Callable[[], Any] = tuple) -> None:
        self.ranks = Processes.current()
        self.folder = None if folder is None else Path(folder)
        self._identity = ""
        if self.folder is not None:
            self._identity = digest(identity())
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise CausalEditError(f"Cannot make the folder {folder}: {error.strerror}. Choose another.") from error

    def file(self, key: Any) -> Path | None:
        return None if self.folder is None else self.folder / f"{digest(self._identity, key)}.pt"

    def map(self, work: Callable[[T], Any], keys: Sequence[T], description: str) -> list[Any]:
        """`work(key)` for each key, on every rank. Results are tensors, numbers, strings and containers of those."""
        mine = self.ranks.share(list(enumerate(keys)))
        done = [(number, self._kept(work, key, description)) for number, key in track(mine, description)]
        return [result for _, result in sorted(self.ranks.gather(done), key=lambda pair: pair[0])]

    def _kept(self, work: Callable[[T], Any], key: T, description: str) -> Any:
        file = self.file((description, key))
        if file is None:
            return work(key)
        if not file.exists():
            buffer = io.BytesIO()
            torch.save(work(key), buffer)
            write_atomically(file, buffer.getvalue())
        try:
            return torch.load(file, weights_only=True)
        except Exception as error:  # torch.load has many ways to fail
            raise CausalEditError(f"The checkpoint {file} is unreadable. Delete it to start again.") from error
