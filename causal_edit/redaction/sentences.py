"""Redaction in a SentenceTransformer or a CrossEncoder. Those are given texts, so the texts themselves are redacted:
then any pooling gets the true mask, and a long text is cut only after its names have gone."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from causal_edit.hooking.intercepting import Arguments
from causal_edit.redaction.hooks import AroundTower, RedactingTower

_MARK = "causal_edit_redacted"  # among the features. Those without it are redacted as tokens, by the tower
_TEXT_KEYS = ("text", "content")


def _with_texts(item: Any, change: Callable[[str], str]) -> Any:
    """An input is a text, a pair, a dict of modalities or a chat."""
    if isinstance(item, str):
        return change(item)
    if isinstance(item, Mapping):
        return {key: _with_texts(value, change) if key in _TEXT_KEYS else value for key, value in item.items()}
    if hasattr(item, "tolist"):
        return _with_texts(item.tolist(), change)
    return type(item)(_with_texts(each, change) for each in item) if type(item) in (list, tuple) else item


class AroundInputModule(AroundTower):
    """On the module that tokenizes and holds the transformers model."""

    def __init__(self, module: Any, tower: RedactingTower) -> None:
        super().__init__(module, tower)
        # The module's own is set to truncate, and a fast tokenizer that changes its settings fails in threads.
        self.tokenizer = copy.deepcopy(module.tokenizer)
        tower.redactor.texts(self.tokenizer, [""])
        self._preprocess, vars(module)["preprocess"] = module.preprocess, self.preprocess

    @staticmethod
    def suits(module: nn.Module, tower: nn.Module) -> bool:
        is_input_module = hasattr(type(module), "preprocess") and hasattr(type(module), "auto_model")
        return is_input_module and tower in module.modules()

    def preprocess(self, inputs: Sequence[Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        redacted: dict[str, str] = {}
        inputs = _with_texts(list(inputs), lambda text: redacted.setdefault(text, text))
        redacted = dict(zip(redacted, self.tower.redactor.texts(self.tokenizer, list(redacted)), strict=True))
        return {**self._preprocess(_with_texts(inputs, redacted.__getitem__), *args, **kwargs), _MARK: True}

    def before(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Arguments:
        features, others = (args[0], args[1:]) if args else (kwargs.pop("features"), ())
        if _MARK in features:
            self.tower.start_done(self)
        return ({name: value for name, value in features.items() if name != _MARK}, *others), kwargs
