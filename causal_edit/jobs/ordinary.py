"""Ordinary text, on which an edit should change nothing."""

import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from causal_edit.attributes.gender import everyday_sentences, ordinary_sentences
from causal_edit.batches import Batch, Encoder, Tokens, in_batches, padded
from causal_edit.sites import input_device
from causal_edit.splits import SPLITS, Split

_SPLIT_SEEDS = {split: number for number, split in enumerate(SPLITS)}
_TOKENS_PER_BATCH = 200


def continue_texts(
    model: nn.Module, encoder: Encoder, prompts: Sequence[list[int]], length: int, seed: int
) -> list[list[int]]:
    """Each prompt followed by `length` tokens drawn from the model's 256 likeliest.

    The noise depends on the seed alone, so two models that are given one seed differ only where they disagree.
    """
    from transformers import GenerationConfig

    view: Any = model
    ids = padded([prompt[::-1] for prompt in prompts], encoder.pad_id).flip(1).to(input_device(model))
    mask = padded([[1] * len(prompt) for prompt in prompts], 0).flip(1).to(ids.device)
    generator = torch.Generator().manual_seed(seed)
    special = encoder.tokenizer.all_special_ids

    def draw(_: Tensor, logits: Tensor) -> Tensor:
        logits[:, special] = -torch.inf
        best, order = logits.topk(min(256, logits.shape[-1]))
        totals = best.softmax(dim=-1).cumsum(dim=-1)
        point = torch.rand(len(logits), 1, generator=generator).to(logits.device) * totals[:, -1:]
        chosen = order.gather(-1, torch.searchsorted(totals, point).clamp_max(best.shape[-1] - 1))
        return logits.fill_(-torch.inf).scatter_(-1, chosen, 0.0)

    room = max(1, min(length, encoder.limit - ids.shape[1]))
    config = GenerationConfig(max_new_tokens=room, do_sample=False, repetition_penalty=1.0, pad_token_id=encoder.pad_id)
    output = view.generate(input_ids=ids, attention_mask=mask, generation_config=config, logits_processor=[draw])
    return [prompt + row[ids.shape[1] :] for prompt, row in zip(prompts, output.tolist(), strict=True)]


def ordinary_text(model: nn.Module, encoder: Encoder, split: Split, count: int, seed: int) -> list[Tokens]:
    """Built-in sentences. A causal model continues their first words, and a masked one reads them in twos."""
    sentences = ordinary_sentences(split)
    if encoder.kind in ("classifier", "regressor"):
        return [encoder.tokens(sentence) for sentence in (*sentences, *everyday_sentences(split))]
    rng = random.Random(seed)
    chosen = (rng.sample(sentences, len(sentences)) * count)[:count]
    if encoder.kind == "masked":
        return [encoder.tokens(f"{sentence} {rng.choice(sentences)}") for sentence in chosen]
    openers = [encoder.tokens(" ".join(sentence.split()[: rng.randint(3, 9)])).ids for sentence in chosen]
    samples = continue_texts(model, encoder, openers, 36, seed * len(SPLITS) + _SPLIT_SEEDS[split])
    return [Tokens(ids[:40]) for ids in samples]


def with_strange_tokens(encoder: Encoder, texts: Sequence[Tokens], seed: int) -> list[Tokens]:
    """Every third text with a sixth of its tokens drawn at random, since real text is odder than a model's own."""
    rng, special = random.Random(seed), set(encoder.tokenizer.all_special_ids)
    size = min(len(encoder.tokenizer), getattr(encoder.config, "vocab_size", 10**9))

    def swapped(token: int) -> int:
        other = int(size ** rng.random())  # low ids are the common tokens
        return other if rng.random() < 1 / 6 and not {token, other} & special else token

    return [Tokens(list(map(swapped, text.ids))) if at % 3 == 0 else text for at, text in enumerate(texts)]


def move_deep_into_context(encoder: Encoder, batch: Batch, seed: int) -> None:
    """Shift most rows of a causal model's batch to later positions, so that short texts stand for long ones."""
    rows, length = batch.inputs["input_ids"].shape
    rng, room = random.Random(seed), min(encoder.limit, 2048) - length
    shifts = torch.tensor([rng.randint(0, max(0, room)) * (row % 4 > 0) for row in range(rows)]).unsqueeze(1)
    columns = torch.arange(length)
    batch.inputs["position_ids"] = columns + shifts * (columns > 0)


def text_batches(encoder: Encoder, texts: Sequence[Tokens]) -> list[tuple[Batch, Tensor | None, Tensor | None]]:
    """(batch, which read tokens count, their true ids). A masked model has every sixth token hidden."""
    size = max(1, _TOKENS_PER_BATCH * len(texts) // sum(len(text.ids) for text in texts))
    batches: list[tuple[Batch, Tensor | None, Tensor | None]] = []
    for indices in in_batches([len(text.ids) for text in texts], size):
        rows = [texts[index] for index in indices]
        if encoder.kind not in ("causal", "masked"):
            batches.append((encoder.batch(rows), None, None))
            continue
        if encoder.kind == "causal":
            read = [list(range(max(1, len(row.ids) - 1))) for row in rows]
            truth = [row.ids[1:] or row.ids for row in rows]
        else:
            spans = (range(1, max(2, len(row.ids) - 1)) for row in rows)
            read = [list(span[index % min(6, len(span)) :: 6]) for index, span in zip(indices, spans, strict=True)]
            truth = [[row.ids[column] for column in columns] for row, columns in zip(rows, read, strict=True)]
            hidden = encoder.tokenizer.mask_token_id
            rows = [
                Tokens([hidden if column in columns else token for column, token in enumerate(row.ids)])
                for row, columns in zip(rows, read, strict=True)
            ]
        counted = padded([[1] * len(columns) for columns in read], 0).bool()
        batches.append((encoder.batch(rows, read=read), counted, padded(truth, 0)))
    return batches
