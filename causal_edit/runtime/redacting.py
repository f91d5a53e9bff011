"""`redact`: the texts that a patched model reads, for engines that run the base model."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from causal_edit.batches import chunks
from causal_edit.errors import CausalEditError
from causal_edit.redaction.hooks import RedactingTower
from causal_edit.redaction.redactor import Redactor
from causal_edit.redaction.sentences import AroundInputModule

_TEXTS_AT_ONCE = 256


def redactor_of(model: nn.Module) -> Redactor | None:
    tower = RedactingTower.within(model)
    return tower.redactor if tower is not None and tower.redactor.finders else None


def redacted_texts(redactor: Redactor, tokenizer: Any, texts: list[str]) -> list[str]:
    return [text for part in chunks(texts, _TEXTS_AT_ONCE) for text in redactor.texts(tokenizer, part)]


def redact(model: nn.Module, tokenizer: Any = None, texts: Iterable[str] | None = None) -> list[str]:
    """Give texts as a redacted model reads them, with a stand-in for each run of words that it finds.

    The base model, in any engine, gives them the outputs that `model` gives the originals. This is no tool for privacy:
    it misses some names.

    Args:
        model: What `patch` returned for a redaction.
        tokenizer: Its tokenizer. For a `SentenceTransformer` or a `CrossEncoder`, give the texts here instead.
        texts: The texts. Redact a reranker's queries as well as its documents.
    """
    if texts is None and not hasattr(tokenizer, "is_fast"):
        tokenizer, texts = None, tokenizer
    tower = RedactingTower.within(model) if isinstance(model, nn.Module) else None
    if tower is None:
        raise CausalEditError(
            "This model redacts nothing. Pass what patch() returned for a patch of the method redact."
        )
    own = next(filter(None, map(AroundInputModule.on, model.modules())), None)
    tokenizer = own.tokenizer if own else getattr(model, "tokenizer", None) if tokenizer is None else tokenizer
    if not hasattr(tokenizer, "is_fast"):
        raise CausalEditError("Text needs a tokenizer. Pass the model's: redact(model, tokenizer, texts).")
    given = list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str) else None
    if given is None or not all(isinstance(text, str) for text in given):
        raise CausalEditError("Give the texts as a list of strings. For a pair or a chat, redact each of its texts.")
    return redacted_texts(tower.redactor, tokenizer, given) if tower.redactor.finders else given
