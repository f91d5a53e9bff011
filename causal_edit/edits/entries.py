"""What every entry in a patch file's manifest is made of. docs/format.md describes them."""

from dataclasses import asdict
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from causal_edit.attention import PROJECTED
from causal_edit.positions import PROMPT_RULES, PositionRule, Positions
from causal_edit.sites import Component, Site

Name = Annotated[str, Field(max_length=1024)]


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False, protected_namespaces=())


class SiteEntry(Record):
    layer: int | None
    component: Component
    stack: Name | None
    path: Name | None
    head: int | None = None

    @property
    def format_version(self) -> int:
        return 2 if "head" in self.model_fields_set or self.component in (*PROJECTED, "pattern") else 1

    def opened(self) -> Site:
        return Site(**self.model_dump())


class PositionsEntry(Record):
    rule: PositionRule
    values: tuple[int, ...]

    @property
    def format_version(self) -> int:
        return 2 if self.rule in PROMPT_RULES else 1

    def opened(self) -> Positions:
        return Positions(**self.model_dump())


class Entry(Record):
    """Of an edit or an alignment."""

    site: SiteEntry

    @property
    def format_version(self) -> int:
        """The lowest that can hold it. Writing no higher one lets older releases open the file."""
        return max(part.format_version for _, part in self if isinstance(part, SiteEntry | PositionsEntry))


def site_fields(site: Site) -> dict[str, Any]:
    """Format version 1 has no `head`, and saved models hold digests that were made without it."""
    return {name: value for name, value in asdict(site).items() if name != "head" or value is not None}
