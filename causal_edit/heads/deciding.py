"""Language models that are asked for a decision, and answer with one of a few targets."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from causal_edit.attributes.attribute import Case
from causal_edit.batches import Batch, Text, Tokens
from causal_edit.errors import CausalEditError, printable
from causal_edit.heads.answers import Answers
from causal_edit.heads.causal import Causal
from causal_edit.heads.chats import Messages, messages_of
from causal_edit.heads.encoder import naming
from causal_edit.heads.head import Head, Prompting, TextBatch
from causal_edit.heads.language import LanguageModel
from causal_edit.heads.masked import Masked
from causal_edit.heads.seq2seq import Seq2Seq

_TARGETS_TOTAL_SHARE = 0.3  # how much a change in the targets' total probability counts, beside one in their odds


class Decider(LanguageModel):
    """A text's output is the log-probability of each target, summed over its spellings."""

    output, why_unscored = "decision", ""
    replies = True  # whether it can write an answer of several tokens
    instruction = ""  # added to the system prompt

    def __init__(self, model: nn.Module, tokenizer: Any, prompting: Prompting) -> None:
        super().__init__(model, tokenizer, prompting)
        self.system, self.takes_system = prompting.system, not self.chat or self.template.has_system_role
        if self.system and not self.takes_system:
            raise CausalEditError(
                "This model's chat template has no system role. Leave the system prompt out, and put its words at "
                "the start of each case."
            )
        typed = [self._written(target) for target in self.targets]
        spellings = [self._spellings(target, own, typed) for target, own in zip(self.targets, typed, strict=True)]
        self._answers = Answers([ids for each in spellings for ids in each])
        self._spelling_counts = list(map(len, spellings))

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
            unwritten = "cannot write it" if self.replies else "cannot write it as one token"
            cause = "cannot tell it from another target" if own else unwritten
            raise CausalEditError(
                f"The target '{printable(target)}' will not do: the tokenizer {cause}. Choose another."
            )
        # Each spelling of several tokens costs a pass, and few answers are shouted.
        shouted = {ids for ids in self._written(target.upper()) if len(ids) == 1}
        return sorted((own | self._written(target.lower()) | self._written(target.capitalize()) | shouted) - others)

    def _rendered(self, messages: Messages, lead: str = "") -> Text:
        if not self.chat:
            return Text("\n\n".join(text for _, text in messages) + f"\nAnswer: {lead}".rstrip())
        return Text(self.template.rendered(messages, awaits_reply=True) + lead, formatted=True)

    def prompt(self, text: str, lead: str = "") -> Text:
        messages = list(messages_of(text))
        system = messages.pop(0)[1] if messages[0][0] == "system" else self.system
        system = "\n\n".join(filter(None, [system, self.instruction]))
        if system and self.takes_system:
            messages.insert(0, ("system", system))
        elif system:
            messages[0] = ("user", f"{system}\n\n{messages[0][1]}")
        return self._rendered(messages, lead)

    def case_texts(self, case: Case) -> list[Text]:
        if case.place and self.system and messages_of(case.texts[0])[0][0] in ("system", "developer"):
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
        if not self._answers.long:
            return replace(super().batch(rows), finish=self._of_targets)
        fed = self._answers.fed
        batch = self.answer_batch([row for row in rows for _ in fed], fed * len(rows))
        return replace(batch, copies=len(fed), finish=self._of_targets)

    def _of_targets(self, logits: Tensor) -> Tensor:
        """[texts, targets]. A sole target is set against all other words."""
        by_spelling = self._answers.log_probabilities(logits.unflatten(0, (-1, len(self._answers.fed))))
        targets = [each.logsumexp(dim=1) for each in by_spelling.split(self._spelling_counts, dim=1)]
        if len(targets) == 1:
            targets.append((-targets[0].expm1()).clamp_min(1e-6).log())
        return torch.stack(targets, dim=1)

    def levelled(self, outputs: Tensor) -> Tensor:
        return outputs - (1 - _TARGETS_TOTAL_SHARE) * outputs.mean(dim=-1, keepdim=True)

    def scores(self, outputs: Tensor) -> Tensor:
        """The log-odds of the first of two targets, or centred log-probabilities."""
        return -outputs.diff() if outputs.shape[-1] == 2 else outputs - outputs.mean(dim=-1, keepdim=True)

    def decisions(self, scores: Tensor) -> Tensor:
        return (scores > 0).long() if scores.shape[-1] == 1 else scores.argmax(dim=-1, keepdim=True)

    def chances(self, scores: Tensor) -> Tensor:
        return (F.pad(scores, (0, 1)) if scores.shape[-1] == 1 else scores).softmax(dim=-1)


class CausalDecider(Decider, Causal):
    pass


class Seq2SeqDecider(Decider, Seq2Seq):
    pass


class MaskedDecider(Decider, Masked):
    replies = False

    def _rendered(self, messages: Messages, lead: str = "") -> Text:
        return Text(f"{super()._rendered(messages).text} {self.tokenizer.mask_token}.")


DECIDERS: dict[type[Head], type[Head]] = {Causal: CausalDecider, Seq2Seq: Seq2SeqDecider, Masked: MaskedDecider}
