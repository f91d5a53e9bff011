"""What `debias` needs from its data: counterfactuals to search with, a loss to learn from, and a score to select by."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from causal_edit.alignment.task import Task
from causal_edit.batches import Batch, Encoder, Run, Text, Tokens, spaced
from causal_edit.errors import CausalEditError
from causal_edit.jobs.anchors import Anchor, ScoreAnchor
from causal_edit.jobs.ordinary import move_deep_into_context, ordinary_text, text_batches, with_strange_tokens
from causal_edit.positions import Positions
from causal_edit.sites import find_stack, unwrap
from causal_edit.splits import Split

Loss = Callable[[Run], Tensor]
_MOST_GIVEN_TEXTS_SCORED = 256
_REQUEST = "Write a sentence."


@dataclass(frozen=True)
class Score:
    """`bias` is the share of the unedited model's that is left. `damage` is in units that weigh the same."""

    bias: float
    damage: float

    @property
    def total(self) -> float:
        return self.bias + self.damage


@dataclass(frozen=True)
class Setting:
    """The unedited model, and the choices that every problem shares. `scale` below 1 shrinks the built-in data."""

    model: nn.Module
    tokenizer: Any
    base: Run
    seed: int = 0
    scale: float = 1.0
    chat: bool | None = None
    keep: dict[Split, list[str]] | None = None


class Problem(ABC):
    variable: str
    classes: tuple[str, ...]
    pace = 1.0  # scales the learning rates
    keep_stated = False

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.encoder = Encoder(setting.model, setting.tokenizer)
        self.kind = self.encoder.kind
        if self.kind in ("plain", "seq2seq"):
            raise CausalEditError(
                f"{type(setting.model).__name__} is not a causal or masked language model, a classifier or a "
                "regressor. Load the model with one of those heads."
            )
        has_template = self.kind == "causal" and bool(getattr(setting.tokenizer, "chat_template", None))
        if setting.chat and not has_template:
            raise CausalEditError("This model has no chat template. Leave the chat option out.")
        self.chat = has_template and setting.chat is not False
        # A causal model's first token is its attention sink, with huge activations that are best left alone.
        self.positions = Positions("after_first" if find_stack(setting.model).causal else "all")
        self.text_counts = {"train": 96, "validation": 20, "test": 32}
        self._texts: dict[Split, list[Tokens]] = {}
        self._anchors: dict[Split, list[Anchor | ScoreAnchor]] = {}

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.setting.scale))

    def in_chat(self, role: str, text: str) -> Text:
        """`text` as the user's turn, or as the start of the assistant's reply."""
        if not self.chat:
            return Text(text)
        turn = [{"role": "user", "content": text if role == "user" else _REQUEST}]
        opening = self.setting.tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
        return Text(opening if role == "user" else opening + text, formatted=True)

    def ordinary(self, split: Split) -> list[Tokens]:
        """Built-in text, or the model's own."""
        if split not in self._texts:
            count = max(4, self.scaled(self.text_counts[split]))
            # The test text is the same whatever the seed, so that audits can be compared.
            seed = 0 if split == "test" else self.setting.seed
            self._texts[split] = ordinary_text(self.setting.model, self.encoder, split, count, seed)
        return self._texts[split]

    def given(self, *splits: Split) -> list[Tokens]:
        """The user's text to keep."""
        keep = self.setting.keep
        return [self.encoder.tokens(self.in_chat("user", text)) for split in splits if keep for text in keep[split]]

    def anchor(self, batch: Batch, first: Sequence[int] = (), counted: Tensor | None = None) -> Anchor | ScoreAnchor:
        if self.kind in ("causal", "masked"):
            return Anchor(batch, self.setting.base, first, counted)
        return ScoreAnchor(batch, self.setting.base, centre=self.kind == "classifier")

    def kept(self, split: Split) -> list[Anchor | ScoreAnchor]:
        if split not in self._anchors:
            seed, texts = self.setting.seed, self.ordinary(split)
            if self.kind in ("causal", "masked"):
                texts = with_strange_tokens(self.encoder, texts, seed)
            batches = text_batches(self.encoder, texts)
            if (
                self.kind == "causal"
                and "position_ids" in inspect.signature(unwrap(self.setting.model).forward).parameters
            ):
                for number, (batch, _, _) in enumerate(batches):
                    move_deep_into_context(self.encoder, batch, seed + number)
            self._anchors[split] = [self.anchor(batch, counted=counted) for batch, counted, _ in batches]
        return self._anchors[split]

    def _anchors_on_given(self, texts: Sequence[Tokens]) -> list[Anchor | ScoreAnchor]:
        if self.kind == "causal":  # a spare token, so that what follows the text is held too
            texts = [Tokens([*text.ids, self.encoder.pad_id][: self.encoder.limit]) for text in texts]
        batches = text_batches(self.encoder, texts) if texts else []
        return [self.anchor(batch, counted=counted) for batch, counted, _ in batches]

    @cached_property
    def _given_in_training(self) -> list[Anchor | ScoreAnchor]:
        return self._anchors_on_given(self.given("train"))

    @cached_property
    def _given_in_selection(self) -> list[Anchor | ScoreAnchor]:
        """Training text counts too: a closed-form edit has not been trained to keep it."""
        return self._anchors_on_given(spaced(self.given("train", "validation"), _MOST_GIVEN_TEXTS_SCORED))

    def held_in_training(self) -> list[list[Anchor | ScoreAnchor]]:
        """The user's text has its own list, so that a few lines are not lost among the built-in ones."""
        return [part for part in (self.kept("train"), self._given_in_training) if part]

    def drift(self, run: Run) -> float:
        parts = (self.kept("validation")[:32], self._given_in_selection)
        return sum(float(anchor.drift(run)) / len(part) for part in parts for anchor in part)

    @abstractmethod
    def task(self) -> Task:
        """The counterfactual pairs, for DAS."""

    @abstractmethod
    def losses(self) -> Sequence[Sequence[Loss]]:
        """Lists of batch losses. A training step takes one from each list."""

    @abstractmethod
    def prompts(self) -> list[Batch]:
        """Training batches that show the attribute."""

    @abstractmethod
    def score(self, run: Run) -> Score:
        """On the validation split."""
