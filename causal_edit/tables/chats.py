"""A cell that holds chat messages."""

import ast
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from causal_edit.errors import CausalEditError, printable

CHAT_COLUMNS = ("messages", "conversation", "chat")
_TEXT_KEYS = ("text", "content")
_ROLES = ("system", "developer", "user", "assistant", "tool")


def _words(content: Any) -> str:
    """A message's content is a string, or a list of parts as in OpenAI's API."""
    return "\n".join([part["text"] for part in content] if isinstance(content, list) else [content])


def with_texts(item: Any, change: Callable[[str], str]) -> Any:
    """A text, a pair, a chat or a message's parts, with each text in it changed."""
    if isinstance(item, str):
        return change(item)
    if isinstance(item, Mapping):
        return {key: with_texts(value, change) if key in _TEXT_KEYS else value for key, value in item.items()}
    if hasattr(item, "tolist"):
        return with_texts(item.tolist(), change)
    if isinstance(item, Sequence) and not isinstance(item, bytes):
        changed = [with_texts(each, change) for each in item]
        return tuple(changed) if isinstance(item, tuple) else changed
    return item


def is_chat(cell: str) -> bool:
    return re.match(r"""\[\s*\{\s*['"](role|content)['"]""", cell) is not None


def read_chat(cell: str, place: str) -> list[tuple[str, str]]:
    """(role, text) for each message. A data frame writes Python's own notation to a CSV file, and not JSON."""
    for parse in (lambda text: json.loads(text, strict=False), ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
            messages = [(str(each["role"]).strip().lower(), _words(each["content"])) for each in parse(cell)]
            if odd := [role for role, _ in messages if role not in _ROLES]:  # a template may drop such a turn
                raise CausalEditError(f"{place}: '{printable(odd[0][:40])}' is no role. Use {', '.join(_ROLES)}.")
            if messages and messages[-1][0] == "user":
                return messages
    raise CausalEditError(
        f"{place}: these are not chat messages that end with the user's. Write them as in "
        '[{"role": "user", "content": "..."}].'
    )
