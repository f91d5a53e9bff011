"""How `--help` shows a command."""

from typing import Any

from typer.core import TyperCommand, TyperGroup


class _PlainTypes:
    def get_params(self, ctx: Any) -> list[Any]:
        """A switch takes no value, and a repeatable option takes one at a time."""
        params = super().get_params(ctx)  # type: ignore[misc]
        for each in params:
            if getattr(each, "is_flag", False):
                each.metavar = ""
            elif getattr(each, "multiple", False) and each.metavar is None:
                each.metavar = "<value>"
        return params


class Command(_PlainTypes, TyperCommand):
    pass


class CommandGroup(_PlainTypes, TyperGroup):
    pass


def with_examples(*lines: str) -> dict[str, Any]:
    """The options of a command whose help ends with these."""
    return {"cls": Command, "epilog": "\n\n".join(["Examples:", *(f"causal-edit {line}" for line in lines)])}
