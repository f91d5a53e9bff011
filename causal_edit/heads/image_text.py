"""Batches for the two towers of CLIP and SigLIP."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from causal_edit.batches import Batch, chunks, padded
from causal_edit.errors import CausalEditError
from causal_edit.images import ImageLike, open_image
from causal_edit.positions import Positions
from causal_edit.sites import find_stack, unwrap


class Towers:
    """The two families differ only in the token that they pool: a causal tower's end-of-text, or the last column."""

    def __init__(self, model: nn.Module, processor: Any) -> None:
        core = unwrap(model)
        if not all(hasattr(core, name) for name in ("get_text_features", "get_image_features", "logit_scale")):
            raise CausalEditError(f"{type(core).__name__} is not an image-text model. Use a CLIP or SigLIP model.")
        if not (hasattr(processor, "tokenizer") and hasattr(processor, "image_processor")):
            raise CausalEditError("Pass the model's processor, from AutoProcessor, and not its tokenizer alone.")
        self.tokenizer, self.image_processor, self.dtype = processor.tokenizer, processor.image_processor, core.dtype
        self.length = core.config.text_config.max_position_embeddings
        self.causal = core.config.model_type == "clip" or find_stack(core, "text").causal
        self.pooled = (
            Positions("token_ids", (self.tokenizer.eos_token_id,)) if self.causal else Positions("last_column")
        )
        self.scale = float(core.logit_scale.detach().exp())

    def overlong(self, texts: Sequence[str]) -> int:
        parts = (self.tokenizer(list(part), verbose=False)["input_ids"] for part in chunks(texts, 1024))
        return sum(len(ids) > self.length for part in parts for ids in part)

    def text_batch(self, texts: Sequence[str]) -> Batch:
        whole = self.tokenizer(list(texts), verbose=False)["input_ids"]
        rows = [ids if len(ids) <= self.length else [*ids[: self.length - 1], ids[-1]] for ids in whole]
        pad = self.tokenizer.pad_token_id
        if self.causal:
            read = [[ids.index(self.tokenizer.eos_token_id)] for ids in rows]
        else:  # SigLIP was trained on full-length rows with no mask
            rows, read = [ids + [pad] * (self.length - len(ids)) for ids in rows], [[self.length - 1]] * len(rows)
        return Batch({"input_ids": padded(rows, pad)}, torch.tensor(read), method="get_text_features")

    def image_batch(self, images: Sequence[ImageLike]) -> Batch:
        # Stated, since an image one or three pixels high would be misread.
        options = {"return_tensors": "pt", "input_data_format": "channels_last"}
        pixels = self.image_processor([open_image(image) for image in images], **options)["pixel_values"]
        return Batch({"pixel_values": pixels.to(self.dtype)}, method="get_image_features")
