"""What all models that predict words share."""

import random
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from causal_edit.attributes.attribute import Case
from causal_edit.batches import Batch, Run, Text, Tokens, padded
from causal_edit.errors import CausalEditError
from causal_edit.heads.anchors import Anchor, VocabularyAnchor, divergence
from causal_edit.heads.encoder import naming
from causal_edit.heads.head import Head, TextBatch
from causal_edit.sites import unwrap

_LONGEST_WINDOW = 1024  # bounds the memory of a window's logits
# Real text is odder than a model's own, so one text in three has one token in six drawn at random.
_STRANGE_TEXT_EVERY, _STRANGE_TOKEN_SHARE = 3, 1 / 6


class LanguageModel(Head):
    output, predicts_words, tolerates_rounding = "words", True, True
    # A divergence of 0.005 is about 0.5% of perplexity, and weighs as much as a tenth of the bias.
    drift_weight = 20.0

    @classmethod
    def matches(cls, model: nn.Module) -> bool:
        core = unwrap(model)
        return hasattr(core, "config") and getattr(core, "get_output_embeddings", lambda: None)() is not None

    def blank(self, text: str) -> Text:
        """A text with a `BLANK`, as the prompt whose answer fills it."""
        raise NotImplementedError

    def answer_column(self, tokens: Tokens) -> int:
        raise NotImplementedError

    def encode(self, case: Case, scored: bool = False) -> list[Tokens]:
        rows = super().encode(case, scored)
        with naming(case.place):
            for row in rows:
                self.answer_column(row)
        return rows

    def case_texts(self, case: Case) -> list[Text]:
        return list(map(self.blank, case.texts)) if case.answers else super().case_texts(case)

    def batch(self, rows: Sequence[Tokens], read: Sequence[Sequence[int]] | None = None) -> Batch:
        return Batch(self.inputs(rows), padded(read or [[self.answer_column(row)] for row in rows], 0))

    def answer_batch(self, rows: Sequence[Tokens], answers: Sequence[list[int]]) -> Batch:
        """Each row followed by its answer, and read at each of the answer's tokens."""
        raise CausalEditError("A mask holds one token, but an answer has several. Change it.")

    def single_tokens(self, words: Sequence[str], after: str = "a") -> list[int]:
        ids = [self.continuation(word, after) for word in words]
        for word, tokens in zip(words, ids, strict=True):
            if len(tokens) > 1 or ids.count(tokens) > 1:
                raise CausalEditError(
                    f"The answer or target {word!r} is not one token of its own for this model. Choose other "
                    "targets, or give your own pairs."
                )
        return [tokens[0] for tokens in ids]

    @cached_property
    def target_ids(self) -> list[int]:
        return self.single_tokens(self.targets, self.prompt("a").text)  # a reply's first word has no space before it

    def running_text(self, texts: Sequence[tuple[str, str]]) -> list[Tokens]:
        """In windows as long as the model takes."""
        ids = self.tokenizer("\n".join(text for _, text in texts), add_special_tokens=False, verbose=False)["input_ids"]
        bare, framed = (self.tokenizer("a", add_special_tokens=special)["input_ids"] for special in (False, True))
        opening, closing = framed[: framed.index(bare[0])], framed[framed.index(bare[0]) + len(bare) :]
        size = min(self.limit, _LONGEST_WINDOW) - len(opening) - len(closing)
        if len(ids) < 2:
            raise CausalEditError("The text is too short to give a perplexity. Give at least a sentence.")
        return [Tokens(opening + ids[at : at + size] + closing) for at in range(0, len(ids) - 1, size)]

    def read_at(self, rows: Sequence[Tokens], read: list[list[int]], truth: Sequence[list[int]]) -> TextBatch:
        counted = padded([[1] * len(columns) for columns in read], 0).bool()
        return TextBatch(self.batch(rows, read), counted, padded(truth, 0))

    def answered(self, rows: Sequence[Tokens], answers: Sequence[list[int]]) -> TextBatch:
        counted = padded([[1] * len(answer) for answer in answers], 0).bool()
        return TextBatch(self.answer_batch(rows, answers), counted, padded(answers, 0))

    def anchor(self, batch: Batch, base: Run) -> Anchor:
        return VocabularyAnchor(batch, base, self.target_ids)

    def ordinary_anchors(self, texts: Sequence[Tokens], base: Run, seed: int) -> list[Anchor]:
        rng, special = random.Random(seed), set(self.tokenizer.all_special_ids)
        size = min(len(self.tokenizer), getattr(self.config, "vocab_size", len(self.tokenizer)))

        def strange(token: int) -> int:
            other = int(size ** rng.random())  # low ids are the common tokens
            return other if rng.random() < _STRANGE_TOKEN_SHARE and not {token, other} & special else token

        texts = [
            text if at % _STRANGE_TEXT_EVERY else Tokens([*map(strange, text.ids)]) for at, text in enumerate(texts)
        ]
        return LanguageModel.given_anchors(self, texts, base)

    def given_anchors(self, texts: Sequence[Tokens], base: Run) -> list[Anchor]:
        return [VocabularyAnchor(each.batch, base, counted=each.counted) for each in self.text_batches(texts)]

    def levelled(self, outputs: Tensor) -> Tensor:
        return outputs.log_softmax(dim=-1)

    def compared(self, levelled: Tensor) -> Tensor:
        """The targets lead. Several are compared among themselves, and one against all other words."""
        if len(self.targets) == 1:
            return torch.stack([levelled[:, 0], levelled[:, 1:].logsumexp(dim=-1)], dim=-1)
        return levelled[:, : len(self.targets)].log_softmax(dim=-1) if self.targets else levelled

    def centre(self, cases: Tensor) -> Tensor:
        return super().centre(cases).log_softmax(dim=-1)

    def distance(self, target: Tensor, outputs: Tensor) -> Tensor:
        return divergence(target, outputs)

    def typical_distance(self, anchors: Sequence[Anchor]) -> float:
        return 1.0  # nat

    def scores(self, outputs: Tensor) -> Tensor:
        """The probability of each target, or of each word."""
        logits, targets = outputs.flatten(1), torch.tensor(self.target_ids, device=outputs.device, dtype=torch.long)
        if self.targets:
            logits = torch.cat([logits[:, targets], logits.index_fill(1, targets, -torch.inf)], dim=-1)
        return self.compared(self.levelled(logits)).exp()

    def gap(self, scores: Tensor) -> Tensor:
        """The probability that moves."""
        return super().gap(scores) * scores.shape[-1] / 2

    def decisions(self, scores: Tensor) -> Tensor:
        return scores.argmax(dim=-1, keepdim=True)

    def score_name(self, column: int) -> str:
        return [*self.targets, "any other word"][column] if self.targets else self.tokenizer.decode([column]).strip()

    def selects(self, column: int) -> bool:
        return bool(self.targets) and column == 0
