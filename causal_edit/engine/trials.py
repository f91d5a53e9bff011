"""Edits as they are tried during fitting."""

from causal_edit.edits import Edit
from causal_edit.edits.clamp import Swap

Trial = Swap | Edit
