"""A model by its name or folder, as the object that its head works with."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from causal_edit.errors import CausalEditError, first_line
from causal_edit.runtime.loading import load_config, load_model, load_tokenizer


def sentence_transformers_class(name: str) -> str | None:
    """The class that its folder was saved from, if that library saved it."""
    from transformers.utils import cached_file

    def file(named: str) -> str | None:
        try:
            return cached_file(name, named)
        except OSError:
            return None

    if file("modules.json") is None:
        return None
    settings = file("config_sentence_transformers.json")
    return (json.loads(Path(settings).read_bytes()) if settings else {}).get("model_type", "SentenceTransformer")


def load_for_head(name: str, settings: Mapping[str, Any] | None = None, **options: Any) -> tuple[Any, Any]:
    """(model, tokenizer). `settings` replace those of its config, and `options` go to `from_pretrained`."""
    config, kind = load_config(name), sentence_transformers_class(name)
    architecture = (config.architectures or [""])[0]
    if architecture.endswith("ForSequenceClassification") and config.num_labels > 1:
        kind = None  # a classifier, whichever library saved it
    elif kind is None and architecture.endswith("Model") and not architecture.endswith(("HeadModel", "HeadsModel")):
        kind = "SentenceTransformer"  # with no task head, that library's mean pooling is the one use that it has
    if kind not in ("SentenceTransformer", "CrossEncoder"):
        tokenizer = load_tokenizer(name)
        return load_model(name, **(settings or {}), **options), tokenizer
    import sentence_transformers

    try:
        device = None if "device_map" in options else "cpu"
        given = {"model_kwargs": options, "config_kwargs": dict(settings or {}), "trust_remote_code": False}
        model = getattr(sentence_transformers, kind)(name, device=device, **given)
    except Exception as error:  # each module and file format has exceptions of its own
        raise CausalEditError(f"Cannot load {name} as a {kind}: {first_line(error)}") from error
    return model.eval(), model.tokenizer
