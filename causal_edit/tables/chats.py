"""A cell that holds chat messages."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from causal_edit.errors import CausalEditError, printable

CHAT_COLUMNS = ("messages", "conversation", "chat")
_ROLES = ("system", "developer", "user", "assistant", "tool")


def _words(content: Any) -> str:
    """A message's content is a string, or a list of parts as in OpenAI's API."""
    return "\n".join([part["text"] for part in content] if isinstance(content, list) else [content])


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
