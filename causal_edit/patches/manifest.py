"""The schema of a patch file's JSON manifest. docs/format.md describes it."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from causal_edit.attention import PROJECTED
from causal_edit.positions import PROMPT_RULES, Rule
from causal_edit.sites import Component

FORMAT_VERSION = 2  # the newest that this release reads
MAX_EDITS = 4096

Name = Annotated[str, Field(max_length=1024)]


def lowest_version(entries: Iterable[Mapping[str, Any]]) -> int:
    """The format that these edits and alignments need. Writing no higher one lets older releases open the file."""
    for entry in entries:
        site, rule = entry["site"], entry.get("positions", {}).get("rule")
        if "head" in site or site["component"] in (*PROJECTED, "pattern") or rule in PROMPT_RULES:
            return 2
    return 1


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False, protected_namespaces=())


class SiteEntry(Record):
    layer: int | None
    component: Component
    stack: Name | None
    path: Name | None
    head: int | None = None


class PositionsEntry(Record):
    rule: Rule
    values: tuple[int, ...]


class ClampEntry(Record):
    kind: Literal["clamp"]
    site: SiteEntry
    positions: PositionsEntry


class DeltaEntry(Record):
    kind: Literal["delta"]
    site: SiteEntry


class ReplaceEntry(Record):
    kind: Literal["replace"]
    site: SiteEntry
    parameter: Name


class AlignmentEntry(Record):
    variable: Name
    site: SiteEntry
    positions: PositionsEntry
    classes: tuple[Name, ...]


class Base(Record):
    """The model that a patch was made for."""

    id: Name | None = None
    revision: Name | None = None
    model_type: Name | None = None
    layers: tuple[int, ...] = ()
    fingerprint: tuple[float, ...] = ()


class Figure(Record):
    """One measure of an audit, before and after the patch, with a 95% interval for the latter."""

    name: Name
    label: Name
    before: float
    after: float
    low: float
    high: float


class Manifest(Record):
    format_version: int
    edits: tuple[Annotated[ClampEntry | DeltaEntry | ReplaceEntry, Field(discriminator="kind")], ...] = Field(
        max_length=MAX_EDITS
    )
    alignments: tuple[AlignmentEntry, ...] = Field(max_length=MAX_EDITS)
    base: Base
    recipe: dict[Name, JsonValue]
    audit: tuple[Figure, ...]
    limits: tuple[Name, ...]
    checksum: Name
