"""The one place that renders a chat."""

from collections.abc import Sequence
from typing import Any

from causal_edit.batches import Chat
from causal_edit.errors import CausalEditError, first_line

Messages = Sequence[tuple[str, str]]  # (role, text)
_PROBE = "Quince and marzipan."  # a system prompt that no template holds of itself


def messages_of(text: str) -> Messages:
    """Plain text is the user's turn."""
    return text.messages if isinstance(text, Chat) else [("user", text)]


def rendered(tokenizer: Any, messages: Messages, *, awaits_reply: bool) -> str:
    turns = [{"role": role, "content": text} for role, text in messages]
    try:  # a model that thinks first would otherwise be read before it had answered
        return tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=awaits_reply, enable_thinking=False
        )
    except Exception as error:  # a template is a program, and raises what it likes
        raise CausalEditError(f"The chat template refuses these messages: {first_line(error)}") from error


def has_system_role(tokenizer: Any) -> bool:
    try:
        return _PROBE in rendered(tokenizer, [("system", _PROBE), ("user", "a")], awaits_reply=True)
    except CausalEditError:
        return False
