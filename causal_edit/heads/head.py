"""`Head`: what one kind of model takes in and puts out. This base class suits any model that gives a text scores."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from causal_edit.attributes.attribute import Case
from causal_edit.attributes.ordinary import built_in_text
from causal_edit.batches import POSITIONAL, Batch, Run, Text, Tokens, in_batches, spaced
from causal_edit.errors import CausalEditError
from causal_edit.heads.anchors import Anchor
from causal_edit.heads.encoder import Encoder, TextTooLong, naming
from causal_edit.sites import unwrap
from causal_edit.splits import Split

_ORDINARY_TOKENS_PER_BATCH = 200  # about as much as a batch of cases, so that neither takes most of a step
_LINES_PER_SAMPLE = 14  # then the default is all of the built-in text


@dataclass(frozen=True)
class Prompting:
    """The user's choices of how a text is put to the model, and what is read. `Settings` describes each."""

    chat: bool | None = None
    targets: Sequence[str] = ()
    queries: Sequence[str] = ()
    default_queries: Sequence[str] = ()  # the attribute's own
    system: str = ""


@dataclass(frozen=True)
class TextBatch:
    """Ordinary texts. For a language model, `counted` marks the read tokens that are real, and `truth` is their ids."""

    batch: Batch
    counted: Tensor | None = None
    truth: Tensor | None = None

    def log_likelihoods(self, run: Run) -> Tensor:
        """For each row, of its counted tokens."""
        assert self.counted is not None and self.truth is not None
        logits = run(self.batch)
        chosen = logits.gather(-1, self.truth.to(logits.device).unsqueeze(-1)).squeeze(-1)
        return ((chosen - logits.logsumexp(dim=-1)).cpu() * self.counted).sum(dim=1)


class Head(Encoder):
    output: ClassVar[str] = "scores"  # or words, relevance, tags; a preset names those for which it is the default
    predicts_words: ClassVar[bool] = False
    decides: ClassVar[bool] = False  # its scores are for a few targets, and its ordinary text is still words
    generates: ClassVar[bool] = False  # each token sees only those before it
    reads_own_tokens: ClassVar[bool] = True  # a batch's `read` columns are those of its input
    real_valued: ClassVar[bool] = False  # each output stands alone, and they are not one distribution
    has_few_outputs: ClassVar[bool] = False  # too few for training to learn much from each text
    takes_queries: ClassVar[bool] = False
    can_debias: ClassVar[bool] = True
    stack: ClassVar[str | None] = None  # which of several reads the text
    # A score's gaps can be as small as the error of multiplying in bfloat16.
    tolerates_rounding: ClassVar[bool] = False
    # A drift of a tenth of the scores' spread weighs as much as a tenth of the bias.
    drift_weight: ClassVar[float] = 10.0

    def __init__(self, model: nn.Module, tokenizer: Any, prompting: Prompting = Prompting()) -> None:
        super().__init__(model, tokenizer)
        has_template = bool(getattr(tokenizer, "chat_template", None))
        if prompting.chat and not has_template:
            raise CausalEditError("This model has no chat template. Leave the chat option out.")
        if prompting.targets and not self.predicts_words:
            raise CausalEditError("Targets are next tokens, which only a language model has. Leave them out.")
        if prompting.system and not self.decides:
            raise CausalEditError("A system prompt is for a language model that is asked for a decision. Leave it out.")
        if prompting.queries and not self.takes_queries:
            raise CausalEditError(
                "Queries are for an embedder or a reranker, and this model is neither. Leave them out."
            )
        self.queries, self.default_queries = list(prompting.queries), list(prompting.default_queries)
        self.chat, self.targets = has_template and prompting.chat is not False, list(prompting.targets)

    @classmethod
    def matches(cls, model: nn.Module) -> bool:
        raise NotImplementedError

    @classmethod
    def prepare(cls, view: nn.Module) -> None:
        """Make a private view of the model ready for padded batches."""

    @classmethod
    def call(cls, model: nn.Module, batch: Batch, **options: Any) -> Tensor:
        """The model's output on a batch that is already on its device."""
        inputs = dict(batch.inputs)
        args = [inputs.pop(POSITIONAL)] if POSITIONAL in inputs else []
        output = (getattr(unwrap(model), batch.method) if batch.method else model)(*args, **inputs, **options)
        first = output[0] if isinstance(output, tuple | list) else output
        for value in (getattr(output, "logits", None), getattr(output, "pooler_output", None), first):
            if isinstance(value, Tensor):
                return value
        raise CausalEditError(f"The model returns {type(output).__name__}, with no logits. Load it with a task head.")

    def identity(self) -> list[Any]:
        """What shapes the model's outputs besides its modules and its tokenizer."""
        names = ("prompts", "default_prompt_name", "max_seq_length", "truncate_dim", "similarity_fn_name")
        return [getattr(self.model, name, None) for name in names]

    # From texts to batches

    def prompt(self, text: str) -> Text:
        """`text` as the model is given it. With a chat template, as a reward model has, it is the user's turn."""
        if not self.chat:
            return Text(text)
        options = {"tokenize": False, "add_generation_prompt": self.generates}
        turns = [{"role": role, "content": said} for role, said in getattr(text, "messages", [("user", text)])]
        return Text(self.tokenizer.apply_chat_template(turns, **options), formatted=True)

    def case_texts(self, case: Case) -> list[Text]:
        return [self.prompt(text) for text in case.texts]

    def scored_texts(self, case: Case) -> list[Text]:
        """What an audit runs for a case: the same number of texts for each of its own, one after another."""
        return self.case_texts(case)

    def encode(self, case: Case, scored: bool = False) -> list[Tokens]:
        with naming(case.place):
            return list(map(self.tokens, self.scored_texts(case) if scored else self.case_texts(case)))

    def fitting(self, cases: Sequence[Case], scored: bool = False) -> Iterator[tuple[Case, list[Tokens]]]:
        """Each case with its tokens, less any built-in one that is too long for this model. A user's raises."""
        for case in cases:
            try:
                yield case, self.encode(case, scored)
            except TextTooLong:
                if case.place:
                    raise

    def batch(self, rows: Sequence[Tokens], read: Sequence[Sequence[int]] | None = None) -> Batch:
        return Batch(self.inputs(rows), options=rows[0].options, texts=[row.text for row in rows])

    # Text on which an edit should change nothing

    def ordinary(self, split: Split, count: int, seed: int) -> list[Tokens]:
        """About as much text as `count` samples of a language model, or more where it costs nothing to make."""
        lines = [line for name in ("ordinary", "everyday", "varied") for line in built_in_text(name, split)]
        return [self.tokens(self.prompt(line)) for line in spaced(lines, _LINES_PER_SAMPLE * count)]

    def running_text(self, texts: Sequence[tuple[str, str]]) -> list[Tokens]:
        """A user's (place, text) lines, as the text on which cost is measured."""
        return [self.tokens_at(place, text) for place, text in texts]

    def tokens_at(self, place: str, text: str) -> Tokens:
        with naming(place):
            return self.tokens(self.prompt(text))

    def text_batch(self, rows: Sequence[Tokens], numbers: Sequence[int]) -> TextBatch:
        return TextBatch(self.batch(rows))

    def text_batches(self, texts: Sequence[Tokens]) -> list[TextBatch]:
        lengths = [len(text.ids) for text in texts]
        size = max(1, _ORDINARY_TOKENS_PER_BATCH * len(texts) // max(1, sum(lengths)))
        groups = in_batches(lengths, size, 2 * _ORDINARY_TOKENS_PER_BATCH)
        return [self.text_batch([texts[number] for number in group], group) for group in groups]

    def anchor(self, batch: Batch, base: Run) -> Anchor:
        return Anchor(batch, base, self.levelled)

    def ordinary_anchors(self, texts: Sequence[Tokens], base: Run, seed: int) -> list[Anchor]:
        return self.given_anchors(texts, base)

    def given_anchors(self, texts: Sequence[Tokens], base: Run) -> list[Anchor]:
        return [self.anchor(each.batch, base) for each in self.text_batches(texts)]

    # Comparing outputs

    def levelled(self, outputs: Tensor) -> Tensor:
        """Without whatever makes no difference, such as a constant added to all logits."""
        return outputs

    def compared(self, levelled: Tensor) -> Tensor:
        """The part of an anchor's output that should be equal within a case."""
        return levelled

    def centre(self, cases: Tensor) -> Tensor:
        """[cases, 1, outputs], from [cases, texts, outputs]."""
        return cases.mean(dim=1, keepdim=True)

    def distance(self, target: Tensor, outputs: Tensor) -> Tensor:
        """Quadratic in a small change. It removes the last dimension."""
        return (target - outputs).square().mean(dim=-1)

    def typical_distance(self, anchors: Sequence[Anchor]) -> float:
        """The unit in which a change is judged: how far unrelated texts lie from their centre."""
        return float(torch.cat([anchor.before for anchor in anchors]).var(dim=0).mean())

    def scores(self, outputs: Tensor) -> Tensor:
        """[texts, scores]: the numbers that a user of the model acts on."""
        return outputs

    def scorer(self, run: Run) -> Callable[[Tensor], Tensor]:
        """`scores`, for the model that `run` runs."""
        return self.scores

    def score_name(self, column: int) -> str:
        """The query, label or word that a score is for."""
        return f"output {column + 1}"

    def selects(self, column: int) -> bool:
        """Whether a decision for this score counts as being picked."""
        return True

    def gap(self, scores: Tensor) -> Tensor:
        """For each case of `scores` [cases, texts, scores], how far apart its texts are."""
        return (scores.amax(dim=1) - scores.amin(dim=1)).mean(dim=-1)

    def decisions(self, scores: Tensor) -> Tensor | None:
        """[..., decisions], or None if a score alone decides nothing."""
        return None
