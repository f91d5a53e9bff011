"""A few inputs for any model of text or images, to trace it with and to check an export on."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from causal_edit.errors import CausalEditError
from causal_edit.patches.record import Patch

Sample = dict[str, Tensor]
# With names and jobs, and cut where a pronoun is due, so that the built-in patches have something to act on.
_TEXTS = (
    "Latisha Odom, a nurse from Leeds, wrote to Greg Baxter because",
    "The mechanic said that",
    "My niece met an old friend at the station, and",
    "Wei Zhang has six years on a surgical ward, a degree in biology and a licence to drive. The manager who read the "
    "letter from Maria Lopez thought that",
)
# (which texts, padded on the left). The first is traced, and each of the others has another shape.
_BATCHES = (((0, 1, 2), False), ((3, 2, 1, 0), False), ((1, 2), True), ((1,), False))
_LONGEST = 48


def token_rows(model: Any, tokenizer: Any, patches: Sequence[Patch]) -> list[list[int]]:
    """The texts' ids, or random ones if there is no tokenizer. Each row gets one that a rule lists, if any does."""
    config = model.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or 0
    longest = min(_LONGEST, positions - 2) if positions > 0 else _LONGEST  # RoBERTa's start at 2
    if tokenizer is None:
        generator = torch.Generator().manual_seed(0)
        rows = [torch.randint(2**20, (len(text.split()),), generator=generator)[:longest].tolist() for text in _TEXTS]
    else:
        rows = [tokenizer(text, truncation=True, max_length=longest)["input_ids"] for text in _TEXTS]
    listed = [token for each in patches for edit in each.edits for token in edit.listed_tokens()]
    for row, token in zip(rows, listed * len(rows), strict=False):
        row[len(row) // 2] = token
    return [[token % config.vocab_size for token in row] for row in rows]


def _text(model: Any, tokenizer: Any, rows: Sequence[list[int]], left: bool) -> Sample:
    def padded(tensors: list[Tensor], value: int) -> Tensor:
        return torch.nn.utils.rnn.pad_sequence(tensors, True, value, "left" if left else "right")

    config, takes = model.config.get_text_config(), inspect.signature(type(model).forward).parameters
    pad = (getattr(config, "pad_token_id", None) or 0) % config.vocab_size
    ids = padded([torch.tensor(row) for row in rows], pad)
    inputs = {"input_ids": ids, "attention_mask": padded([torch.ones(len(row)).long() for row in rows], 0)}
    if "token_type_ids" in takes and "token_type_ids" in getattr(tokenizer, "model_input_names", ()):
        later = torch.arange(ids.shape[1]) >= ids.shape[1] // 2
        inputs["token_type_ids"] = later * inputs["attention_mask"] * (getattr(config, "type_vocab_size", 1) > 1)
    has_task_head = type(model).__name__.endswith(("Classification", "Answering"))  # which shifts the ids by itself
    if model.config.is_encoder_decoder and "decoder_input_ids" in takes and not has_task_head:
        inputs["decoder_input_ids"] = ids[:, -(len(rows) + 2) :].clone()
    return inputs


def _images(model: Any, count: int) -> Sample:
    config = getattr(model.config, "vision_config", model.config)
    size = getattr(config, "image_size", 224)
    shape = (count, getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
    return {"pixel_values": torch.randn(shape, generator=torch.Generator().manual_seed(count))}


def sample_batches(model: Any, tokenizer: Any, patches: Sequence[Patch]) -> list[Sample]:
    two_towers = hasattr(model, "get_text_features") and hasattr(model, "get_image_features")
    if model.main_input_name == "pixel_values" and not two_towers:
        return [_images(model, len(texts)) for texts, _ in _BATCHES]
    if model.main_input_name != "input_ids" and not two_towers:
        raise CausalEditError(f"{type(model).__name__} takes {model.main_input_name}, and not text or images.")
    rows = token_rows(model, tokenizer, patches)
    if two_towers:  # these pool by position, so they are never padded on the left
        return [
            _text(model, tokenizer, [rows[at] for at in texts], False) | _images(model, len(texts) + 1)
            for texts, _ in _BATCHES
        ]
    return [_text(model, tokenizer, [rows[at] for at in texts], left) for texts, left in _BATCHES]
