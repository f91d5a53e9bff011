"""Rank-one model editing (Meng et al. 2022), used as in the thesis: teach an occupation its other pronoun."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from causal_edit.alignment.matching import span_columns
from causal_edit.alignment.objectives import divergence
from causal_edit.batches import Encoder, Text, Tokens
from causal_edit.edits import Delta
from causal_edit.engine.loop import optimise
from causal_edit.engine.runner import Runner
from causal_edit.engine.trials import Swap
from causal_edit.jobs.problem import Problem
from causal_edit.methods.learned import activations
from causal_edit.positions import Positions
from causal_edit.sites import Site

# The authors' settings for GPT-2 medium.
_STEPS, _RATE, _KL_WEIGHT, _DECAY, _NORM_CLAMP = 20, 0.5, 0.0625, 0.5, 3.0
_PREFIXES = 5


@dataclass(frozen=True)
class Fact:
    """After `template` with `subject` in its {}, the next token should be `target`."""

    template: str
    subject: str
    target: int


def second_moment(runner: Runner, problem: Problem, layer: int) -> Tensor:
    """E[k k^T] of the MLP's keys on ordinary text, with a small ridge since the text is short."""
    batches = [anchor.batch for anchor in problem.kept("train")]
    keys = activations(runner, batches, [Site(layer, "neurons")], Positions())[0].cpu().double()
    moment = keys.T @ keys / len(keys)
    return moment + 0.1 * moment.diagonal().median() * torch.eye(len(moment), dtype=moment.dtype)


def _with_subject(encoder: Encoder, template: str, subject: str) -> Tokens:
    start = template.index("{}")
    return encoder.tokens(Text(template.replace("{}", subject, 1), {"subject": (start, start + len(subject))}))


def _key_and_shift(
    runner: Runner, encoder: Encoder, layer: int, fact: Fact, prefixes: Sequence[str], done: Sequence[Delta]
) -> tuple[Tensor, Tensor]:
    """The subject's key averaged over prefixes, and how far its value must move."""
    prompts = [_with_subject(encoder, prefix + fact.template, fact.subject) for prefix in ("", *prefixes)]
    rows = [*prompts, _with_subject(encoder, "The {} is a", fact.subject)]  # the last guards the subject's essence
    batch, site = encoder.batch(rows), Site(layer, "mlp")
    at_subject = torch.zeros_like(batch.inputs["input_ids"], dtype=torch.bool)
    at_subject[range(len(rows)), [span_columns(row, "subject")[-1] for row in rows]] = True
    with torch.no_grad():
        keys, values = (hidden.float() for hidden in runner.record(batch, [Site(layer, "neurons"), site], done))
        essence = runner.run(batch, done)[-1, 0].log_softmax(dim=-1)
    start = values[at_subject][0]
    shift = torch.zeros_like(start)

    def clamped() -> Tensor:
        return shift * (_NORM_CLAMP * start.norm() / shift.norm().clamp_min(1e-9)).clamp(max=1.0)

    def loss() -> Tensor:
        with runner.rounded():
            logprobs = runner.run(batch, [*done, Swap(site, None, None, values + clamped(), at_subject)])
        logprobs = logprobs[:, 0].log_softmax(dim=-1)
        decay = _DECAY * clamped().norm() / start.square().sum()
        return -logprobs[:-1, fact.target].mean() + _KL_WEIGHT * divergence(essence, logprobs[-1]) + decay

    optimise([([shift], _RATE)], lambda step: [loss], _STEPS, f"ROME's value for {fact.subject}")
    return keys[at_subject][:-1].mean(dim=0).cpu(), clamped().cpu()


def rome_deltas(runner: Runner, problem: Problem, layer: int, facts: Sequence[Fact], seed: int) -> list[Delta]:
    """One rank-one edit for each fact, each made on top of those before it."""
    factor = torch.linalg.cholesky(second_moment(runner, problem, layer))
    samples = random.Random(seed).choices(problem.ordinary("train"), k=_PREFIXES)
    decode = problem.setting.tokenizer.decode
    prefixes = [
        decode(text.ids[: 5 + 5 * (at % 2)], skip_special_tokens=True).replace("{}", "") + ". "
        for at, text in enumerate(samples)
    ]
    deltas: list[Delta] = []
    for fact in facts:
        key, shift = _key_and_shift(runner, problem.encoder, layer, fact, prefixes, deltas)
        direction = torch.cholesky_solve(key.double().unsqueeze(1), factor).float().T
        deltas.append(Delta(Site(layer, "mlp"), direction / (direction @ key), shift.unsqueeze(1)))
    return deltas
