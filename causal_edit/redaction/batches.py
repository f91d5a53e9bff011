"""A model's arguments with their rows redacted, and its outputs put back in the caller's shape."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from causal_edit.errors import CausalEditError
from causal_edit.redaction.redactor import Redacted

_NOT_OF_THE_TEXT = ("labels", "decoder_")  # arguments that may have the shape of the ids by chance


@dataclass(frozen=True)
class Rows:
    """A call's token ids. `columns` holds where each row's real tokens are."""

    ids: list[list[int]]
    columns: list[list[int]]
    shape: torch.Size

    @classmethod
    def given(cls, ids: Any, mask: Any) -> "Rows":
        if not isinstance(ids, Tensor) or ids.ndim != 2:
            raise CausalEditError(
                "This patch redacts words, so it needs a [batch, tokens] tensor of input_ids, not inputs_embeds."
            )
        mask = torch.ones_like(ids) if mask is None else mask
        if not isinstance(mask, Tensor) or mask.shape != ids.shape:
            raise CausalEditError("This patch redacts words, so it needs an attention_mask in the shape of input_ids.")
        columns = [[column for column, real in enumerate(row) if real] for row in mask.tolist()]
        real = [[row[column] for column in each] for row, each in zip(ids.tolist(), columns, strict=True)]
        return cls(real, columns, ids.shape)


@dataclass(frozen=True)
class Move:
    """One row's new tokens: the caller's column that each came from, and the column that it goes to."""

    ids: Sequence[int]
    sources: Sequence[int]
    targets: Sequence[int]

    @classmethod
    def of(cls, row: Redacted, columns: Sequence[int], start: int = 0) -> "Move":
        return cls(row.ids, [columns[place] for place in row.places], range(start, start + len(row.ids)))


def moved_arguments(
    arguments: Mapping[str, Any], rows: Rows, moves: Mapping[int, Move], width: int, pad_id: int
) -> dict[str, Any]:
    """Whatever has a value for each token moves with the tokens. Rows with no move stay as they are."""
    ids = arguments["input_ids"]
    given = (
        {**arguments, "attention_mask": torch.ones_like(ids)} if arguments.get("attention_mask") is None else arguments
    )
    moved = dict(given)
    for name, value in given.items():
        shaped = isinstance(value, Tensor) and value.shape in (rows.shape, (1, rows.shape[1]))
        if not shaped or name.startswith(_NOT_OF_THE_TEXT):
            continue
        old = value.expand(rows.shape)
        moved[name] = new = old[:, :width].clone()
        for row, move in moves.items():
            # The gap closes, so the tokens take the row's first positions.
            sources = rows.columns[row][: len(move.ids)] if name == "position_ids" else move.sources
            new[row] = pad_id if name == "input_ids" else 0
            new[row, move.targets] = new.new_tensor(move.ids) if name == "input_ids" else old[row, sources]
    return moved


def _put_back(states: Tensor, rows: Rows, moves: Mapping[int, Move]) -> Tensor:
    """Each state goes to its token's place, and the row's other places get their mean. So the first, the last and the
    mean over the caller's mask are those of the redacted row."""
    restored = states.clone()
    for row, move in moves.items():
        real, places = states[row, move.targets], list(move.sources)
        places[0], places[-1] = rows.columns[row][0], rows.columns[row][-1]
        restored[row] = real.float().mean(dim=0).to(states)
        restored[row, places] = real
    return restored


def in_callers_shape(output: Any, rows: Rows, moves: Mapping[int, Move], prefix: str = "") -> Any:
    """For every tensor of states [batch, tokens, width] in a model's output, or in its fields with this `prefix`."""
    if isinstance(output, Tensor):
        return _put_back(output, rows, moves) if output.ndim == 3 and output.shape[:2] == rows.shape else output
    if type(output) in (tuple, list):
        return type(output)(in_callers_shape(each, rows, moves) for each in output)
    if hasattr(output, "to_tuple"):  # a ModelOutput of transformers
        output = copy.copy(output)
        for name, value in list(output.items()):
            output[name] = in_callers_shape(value, rows, moves) if name.startswith(prefix) else value
    return output
