"""Language models that are asked for a decision, and answer with one of a few targets."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from causal_edit.attributes.attribute import Case
from causal_edit.batches import Batch, Chat, Run, Text, Tokens
from causal_edit.errors import CausalEditError, first_line, printable
from causal_edit.heads.anchors import Anchor
from causal_edit.heads.causal import Causal
from causal_edit.heads.encoder import naming
from causal_edit.heads.head import Head, Prompting, TextBatch
from causal_edit.heads.language import LanguageModel
from causal_edit.heads.masked import Masked
from causal_edit.heads.seq2seq import Seq2Seq

_PROBE = "Quince and marzipan."  # a system prompt that no template holds of itself
_PROBABILITY_WEIGHT = 0.3  # of a change in all the targets' probability, beside one in the odds between them


class Decider(LanguageModel):
    """A text's output is the log-probability of each target, summed over its spellings."""

    decides = has_few_outputs = can_debias = True
    replies = True  # whether it can write an answer of several tokens
    instruction = ""  # added to the system prompt

    def __init__(self, model: nn.Module, tokenizer: Any, prompting: Prompting) -> None:
        super().__init__(model, tokenizer, prompting)
        self.system, self.takes_system = prompting.system, self._takes_system()
        if self.system and not self.takes_system:
            raise CausalEditError(
                "This model's chat template has no system role. Leave the system prompt out, and put its words at "
                "the start of each case."
            )
        typed = [self._written(target) for target in self.targets]
        self.spellings = [self._spellings(target, own, typed) for target, own in zip(self.targets, typed, strict=True)]
        # A row for each run of tokens that some spelling needs to have been said.
        said = {ids[:-1] for spellings in self.spellings for ids in spellings}
        self._fed = sorted(ids for ids in said if not any(other != ids and other[: len(ids)] == ids for other in said))

    def _takes_system(self) -> bool:
        try:
            return _PROBE in self._rendered([("system", _PROBE), ("user", "a")]).text
        except CausalEditError:
            return False

    def _written(self, word: str) -> set[tuple[int, ...]]:
        """With and without a space before it."""
        bare, spaced = (tuple(self.tokenizer.encode(each, add_special_tokens=False)) for each in (word, f" {word}"))
        found = {bare} if spaced[1:] == bare and self.chat else {bare, spaced}
        return {
            ids for ids in found if ids and self.tokenizer.unk_token_id not in ids and (self.replies or not ids[1:])
        }

    def _spellings(self, target: str, own: set, typed: Sequence[set]) -> list[tuple[int, ...]]:
        others = set().union(*(each for each in typed if each is not own))
        if not own or own & others:
            cause = (
                "cannot tell it from another target"
                if own
                else f"cannot write it{' as one token' * (not self.replies)}"
            )
            raise CausalEditError(
                f"The target '{printable(target)}' will not do: the tokenizer {cause}. Choose another."
            )
        # Each spelling of several tokens costs a pass, and few answers are shouted.
        shouted = {ids for ids in self._written(target.upper()) if len(ids) == 1}
        return sorted((own | self._written(target.lower()) | self._written(target.capitalize()) | shouted) - others)

    def _rendered(self, messages: Sequence[tuple[str, str]], lead: str = "") -> Text:
        if not self.chat:
            return Text("\n\n".join(text for _, text in messages) + f"\nAnswer: {lead}".rstrip())
        turns = [{"role": role, "content": text} for role, text in messages]
        try:  # a model that thinks first would otherwise be read before it had answered
            text = self.tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
        except Exception as error:  # a template is a program, and raises what it likes
            raise CausalEditError(f"The chat template refuses these messages: {first_line(error)}") from error
        return Text(text + lead, formatted=True)

    def prompt(self, text: str, lead: str = "") -> Text:
        messages = list(text.messages) if isinstance(text, Chat) else [("user", text)]
        system = messages.pop(0)[1] if messages[0][0] == "system" else self.system
        if system := "\n\n".join(filter(None, [system, self.instruction])):
            first = (
                [("system", system), messages[0]] if self.takes_system else [("user", f"{system}\n\n{messages[0][1]}")]
            )
            messages[:1] = first
        return self._rendered(messages, lead)

    def case_texts(self, case: Case) -> list[Text]:
        if case.place and self.system and getattr(case.texts[0], "messages", [("",)])[0][0] == "system":
            raise CausalEditError("these messages have a system prompt, and another was given too. Leave one out.")
        return [self.prompt(text, case.reply[0] if case.reply else "") for text in case.texts]

    def reply_batch(self, cases: Sequence[Case]) -> TextBatch:
        """Read at each token of the fact that each case asks for."""
        with naming(cases[0].place):
            facts = [self.tokenizer.encode(f" {case.reply[1]}", add_special_tokens=False) for case in cases]
        return self.answered([self.encode(case)[0] for case in cases], facts)

    def batch(self, rows: Sequence[Tokens], read: Sequence[Sequence[int]] | None = None) -> Batch:
        if read is not None:
            return super().batch(rows, read)
        if self._fed == [()]:
            return replace(super().batch(rows), finish=self._of_targets)
        answers = [[*ids, self.pad_id] for ids in self._fed]
        batch = self.answer_batch([row for row in rows for _ in answers], answers * len(rows))
        return replace(batch, copies=len(answers), finish=self._of_targets)

    def _of_targets(self, logits: Tensor) -> Tensor:
        """[texts, targets]. A sole target is set against all other words."""
        logprobs = logits.log_softmax(dim=-1).unflatten(0, (-1, len(self._fed)))

        def whole(ids: tuple[int, ...]) -> Tensor:
            row = next(at for at, fed in enumerate(self._fed) if fed[: len(ids) - 1] == ids[:-1])
            return logprobs[:, row, range(len(ids)), ids].sum(dim=1)

        found = [torch.stack(list(map(whole, spellings))).logsumexp(dim=0) for spellings in self.spellings]
        rest = [] if found[1:] else [(-found[0].expm1()).clamp_min(1e-6).log()]
        return torch.stack([*found, *rest], dim=1)

    def anchor(self, batch: Batch, base: Run) -> Anchor:
        return Anchor(batch, base, self.levelled)

    def levelled(self, outputs: Tensor) -> Tensor:
        return outputs - (1 - _PROBABILITY_WEIGHT) * outputs.mean(dim=-1, keepdim=True)

    def compared(self, levelled: Tensor) -> Tensor:
        return levelled - levelled.mean(dim=-1, keepdim=True)

    centre, distance, typical_distance, gap = Head.centre, Head.distance, Head.typical_distance, Head.gap

    def scores(self, outputs: Tensor) -> Tensor:
        """The log-odds of the first of two targets, or centred log-probabilities."""
        return -outputs.diff() if outputs.shape[-1] == 2 else self.compared(outputs)

    def decisions(self, scores: Tensor) -> Tensor:
        return (scores > 0).long() if scores.shape[-1] == 1 else scores.argmax(dim=-1, keepdim=True)


class CausalDecider(Decider, Causal):
    pass


class Seq2SeqDecider(Decider, Seq2Seq):
    pass


class MaskedDecider(Decider, Masked):
    replies = False

    def _rendered(self, messages: Sequence[tuple[str, str]], lead: str = "") -> Text:
        return Text(f"{super()._rendered(messages).text} {self.tokenizer.mask_token}.")


DECIDERS: dict[type[Head], type[Head]] = {Causal: CausalDecider, Seq2Seq: Seq2SeqDecider, Masked: MaskedDecider}
