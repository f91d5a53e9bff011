"""Which tokens an edit touches: a closed set of rules that can be saved."""

import numbers
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from causal_edit.errors import CausalEditError, require_choice

PositionRule = Literal[
    "all", "after_first", "indices", "token_ids", "last", "last_column", "prompt", "last_prompt", "generated"
]
PROMPT_RULES = ("prompt", "last_prompt", "generated")


@dataclass(frozen=True)
class Positions:
    """A rule that picks tokens.

    - `all`, `after_first`: every token, or every token but the first real one.
    - `indices`: the tokens whose index among real (unpadded) tokens is in `values`.
    - `token_ids`: the tokens whose id is in `values`.
    - `last`, `last_column`: the last real token, or the last column even if it is padding. Both depend on what
      comes later, so a model that generates refuses them.
    - `prompt`, `last_prompt`, `generated`: the tokens that `generate` was given, the last of them, or those that it
      adds. Outside `generate` the whole input is the prompt, and `generated` is refused.

    Attributes:
        rule: One of those names.
        values: The indices or the ids, for the two rules that take them.
    """

    rule: PositionRule = "all"
    values: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        require_choice("position rule", self.rule, get_args(PositionRule))
        given = [self.values] if isinstance(self.values, numbers.Integral) else self.values
        values = (int(value) if isinstance(value, numbers.Integral) else value for value in given)
        object.__setattr__(self, "values", tuple(values))
        if bool(self.values) != (self.rule in ("indices", "token_ids")):
            raise CausalEditError("The position rules 'indices' and 'token_ids' need values, and the others take none.")
        if not all(isinstance(value, int) and 0 <= value < 2**31 for value in self.values):
            raise CausalEditError("Position values must be whole numbers from 0 up. For the end, use the rule 'last'.")

    @property
    def looks_ahead(self) -> bool:
        return self.rule in ("last", "last_column")

    def select(self, index: Tensor, token_ids: Tensor | None) -> Tensor:
        """A boolean [batch, tokens] mask. `index` is each token's index among real tokens, and -1 for padding."""
        if self.rule == "all":
            return torch.ones_like(index, dtype=torch.bool)
        if self.rule == "after_first":
            return index > 0
        if self.rule == "prompt":
            return index >= 0
        if self.rule == "generated":
            raise CausalEditError(
                "Only generate() knows which tokens are generated. Call that, or use the rule 'all' or 'indices'."
            )
        if self.rule in ("last", "last_prompt"):
            return index == index.amax(dim=-1, keepdim=True)
        if self.rule == "last_column":
            return (torch.arange(index.shape[-1], device=index.device) == index.shape[-1] - 1).expand_as(index)
        keys = index if self.rule == "indices" else token_ids
        if keys is None:
            raise CausalEditError("This patch picks tokens by id, so it needs input_ids, not inputs_embeds.")
        return (keys.unsqueeze(-1) == torch.tensor(self.values, device=keys.device)).any(dim=-1)

    def __str__(self) -> str:
        listed = ", ".join(map(str, self.values[:8])) + (", ..." if len(self.values) > 8 else "")
        return {
            "all": "every token",
            "after_first": "every token but the first",
            "indices": f"tokens at index {listed}",
            "token_ids": f"{len(self.values):,} listed token(s) of the vocabulary",
            "last": "the last token",
            "last_column": "the last column",
            "prompt": "the prompt's tokens",
            "last_prompt": "the prompt's last token",
            "generated": "generated tokens",
        }[self.rule]


def as_positions(given: object) -> Positions:
    """A string is a rule, and a number or a list of them gives indices."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, Positions):
        return given
    if isinstance(given, str):
        return Positions(given)  # type: ignore[arg-type]
    if isinstance(given, int | list | range):
        return Positions("indices", (given,) if isinstance(given, int) else tuple(given))
    raise CausalEditError(f"An edit's positions are a rule such as 'all', or a list of indices, not {given!r}.")


def index_among_real(attention_mask: Tensor) -> Tensor:
    """From a [batch, tokens] mask: each token's index among the real ones, and -1 for padding."""
    real = attention_mask != 0
    return torch.where(real, real.cumsum(dim=-1) - 1, -1)
