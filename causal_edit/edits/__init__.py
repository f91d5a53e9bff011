"""The kinds of edit, one in each file. A kind applies, checks, folds and stores itself: see `Edit`."""

from causal_edit.edits.clamp import Clamp
from causal_edit.edits.delta import Delta
from causal_edit.edits.edit import Edit
from causal_edit.edits.redact import Redact
from causal_edit.edits.replace import Replace

__all__ = ["KINDS", "Clamp", "Delta", "Edit", "Redact", "Replace"]
KINDS: dict[str, type[Edit]] = {kind.kind: kind for kind in (Clamp, Delta, Replace, Redact)}
