"""The files of a saved, patched model, in a folder or a repository. docs/format.md describes them."""

import re

from causal_edit.edits.entries import Name, Record

CONFIG = "config.json"
PATCH_FILE = "causal_edit.safetensors"
EXPORT_FILE = "causal_edit_export.json"  # in what `merge` and `export` write, which needs no patch file
VARIANT = "needs_causal_edit"
SHARD_INDEX = f"{VARIANT}.safetensors.index.json"
TRAINER_INDEX = "model.safetensors.index.json"  # where Trainer looks for the weights of a checkpoint
CONTENTS_KEY = "causal_edit"
WEIGHTS_KEY = "transformers_weights"  # the only file that from_pretrained will then read
# There is no such file, so from_pretrained fails and shows this name, whatever else lies in the folder.
NO_WEIGHTS = "no file named model, as only causal_edit.load applies its patch.safetensors"


class Contents(Record):
    """The config's list of what belongs to the model. It is written last, and other files are never read."""

    weights: Name
    patches: tuple[Name, ...]  # the digest of each patch's edits; none while a save is under way


def patch_file_name(number: int) -> str:
    return PATCH_FILE if number == 0 else f"causal_edit.{number}.safetensors"


def is_ours(name: str) -> bool:
    """Whether only we write a file of this name, so that a later save may delete it."""
    weights = rf"[\w.]*{VARIANT}[\w.-]*\.(safetensors|json)"
    return re.fullmatch(rf"causal_edit(\.\d+)?\.safetensors|{weights}", name) is not None


def loads_unpatched(name: str) -> bool:
    plain = r"model(-\d+-of-\d+)?\.safetensors|pytorch_model.*\.bin(\.index\.json)?|adapter_config\.json"
    return re.fullmatch(plain, name) is not None
