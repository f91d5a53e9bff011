"""A patch in words: the summary that `inspect` prints, and the Hub's model card."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from causal_edit.errors import printable
from causal_edit.patches.hub import is_repo_id
from causal_edit.patches.manifest import Base, Figure

GENERAL_LIMIT = "A patch changes what was measured, on the base model named here. It does not make a model unbiased."
_MOST_EDITS_LISTED = 12


class Described(Protocol):
    """What the words are made from. `Patch` has all of it, and imports this module."""

    @property
    def edits(self) -> Sequence[object]: ...
    @property
    def base(self) -> Base: ...
    @property
    def alignments(self) -> Sequence[Any]: ...
    @property
    def recipe(self) -> Mapping[str, Any]: ...
    @property
    def audit(self) -> Sequence[Figure]: ...
    @property
    def limits(self) -> Sequence[str]: ...


def markdown_text(text: object) -> str:
    """Text that stays text in Markdown: no tags, links, tables or emphasis."""
    # Bare addresses become links too, unless their punctuation is an entity.
    risky = r"[\\`*_{}\[\]<>#!|~$&@]|:(?=//)|(?<=www)\.|^[-+=]"
    return re.sub(risky, lambda match: f"&#{ord(match[0])};", printable(text))


def number(value: float) -> str:
    return f"{value:.3g}" if abs(value) < 10 else f"{value:.2f}"


def edit_lines(patch: Described) -> list[str]:
    lines = [str(edit) for edit in patch.edits[:_MOST_EDITS_LISTED]]
    if len(patch.edits) > _MOST_EDITS_LISTED:
        lines.append(f"... and {len(patch.edits) - _MOST_EDITS_LISTED} more edits")
    return lines


def _recipe_lines(patch: Described) -> list[str]:
    return [f"{key}: {value}" for key, value in sorted(patch.recipe.items()) if not isinstance(value, list | dict)]


def _figure_rows(patch: Described) -> list[tuple[str, str, str]]:
    rows = []
    for figure in patch.audit:
        interval = f" [{number(figure.low)}, {number(figure.high)}]" if figure.low < figure.high else ""
        rows.append((figure.label, number(figure.before), number(figure.after) + interval))
    return rows


def summary(patch: Described) -> list[str]:
    base = patch.base
    made_for = f"{base.id or 'an unnamed model'} ({base.model_type or 'any architecture'})"
    sections = {
        "Made for": [made_for + (f", revision {base.revision}" if base.revision else "")],
        "Edits": edit_lines(patch),
        "Alignments": [
            f"{found.variable} ({', '.join(found.classes)}): rank {found.basis.shape[1]} at {found.site}"
            for found in patch.alignments
        ],
        "Made with": _recipe_lines(patch),
        "Measured on held-out data [95% interval]": [f"{a}: {b} -> {c}" for a, b, c in _figure_rows(patch)],
        "Limits": [*patch.limits, GENERAL_LIMIT],
    }
    return [line for title, body in sections.items() if body for line in (title, *(f"  {text}" for text in body))]


def model_card(patch: Described, repo_id: str) -> str:
    from huggingface_hub import ModelCardData

    # Only a well-formed id reaches the metadata and the code block, where nothing can be escaped.
    base_id = patch.base.id if patch.base.id and is_repo_id(patch.base.id) else None
    data = ModelCardData(base_model=base_id, library_name="causal-edit", tags=["causal-edit", "model-editing"])
    if base_id:
        data["base_model_relation"] = "adapter"

    def bullets(title: str, lines: list[str]) -> list[str]:
        return [f"## {title}", "", *(f"- {markdown_text(line)}" for line in lines), ""] if lines else []

    figures = [f"| {' | '.join(map(markdown_text, row))} |" for row in _figure_rows(patch)]
    table = ["| Measure | Before | After [95% interval] |", "|---|---|---|", *figures]
    return "\n".join(
        [
            *("---", data.to_yaml(), "---", ""),
            *(f"# A causal-edit patch for {markdown_text(patch.base.id or 'a PyTorch model')}", ""),
            *("```python", "from causal_edit import patch", "", f'model = patch(base, "{repo_id}")', "```", ""),
            *bullets("What it does", edit_lines(patch)),
            *("## Measured on held-out data", "", *(table if figures else ["This patch carries no audit."]), ""),
            *bullets("How it was made", _recipe_lines(patch)),
            *bullets("Limits", [*patch.limits, GENERAL_LIMIT]),
        ]
    )
