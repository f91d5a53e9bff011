"""`save_pretrained` on a patched view: the folder restores the patch through `load`, or refuses to open."""

import functools
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from causal_edit.errors import CausalEditError
from causal_edit.files import PathLike
from causal_edit.patches.hub import PATCH_FILE
from causal_edit.patches.record import Patch
from causal_edit.runtime.hooks import editor_of
from causal_edit.sites import is_transformers_model, unwrap

VARIANT = "needs_causal_edit"
_PATCHES = "_causal_edit_patches"
_PLAIN_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def applied_patches(model: nn.Module) -> tuple[Patch, ...]:
    return vars(unwrap(model)).get(_PATCHES, ())


def patch_file_name(number: int) -> str:
    return PATCH_FILE if number == 0 else f"causal_edit.{number}.safetensors"


def guard_saving(view: nn.Module, patches: Sequence[Patch]) -> None:
    model = unwrap(view)
    vars(model)[_PATCHES] = tuple(patches)
    if is_transformers_model(model):
        vars(model)["save_pretrained"] = functools.partial(_save_with_patches, model)
    for module in view.modules():
        if editor_of(module) is not None and _refuse_other_savers not in module._state_dict_pre_hooks.values():
            module.register_state_dict_pre_hook(_refuse_other_savers)


def _refuse_other_savers(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    """A submodel, a PEFT wrapper and the class's own method all go round our `save_pretrained`, but not round this."""
    callers = set()
    frame = inspect.currentframe()
    while frame is not None:
        callers.add(frame.f_code.co_name)
        frame = frame.f_back
    if "save_pretrained" in callers and _save_with_patches.__name__ not in callers:
        raise CausalEditError(
            "This save_pretrained would drop the patch. Call it on the transformers model that patch() returned "
            "(for PEFT, after merge_and_unload()), or save the unpatched model and the patch separately."
        )


def _save_with_patches(model: Any, save_directory: PathLike, *args: Any, **kwargs: Any) -> None:
    folder = Path(save_directory)
    if kwargs.pop("variant", None) is not None or kwargs.get("push_to_hub"):
        raise CausalEditError("A patched model takes no `variant` or `push_to_hub` here. Use model.push_to_hub().")
    if any(hasattr(module, "base_layer") for module in model.modules()):
        raise CausalEditError("Saving a PEFT adapter would drop the patch. Call merge_and_unload() first.")
    if folder.is_file() or any((folder / name).exists() for name in (*_PLAIN_WEIGHTS, "adapter_config.json")):
        raise CausalEditError(f"{folder} already holds weights that would load unpatched. Save to another folder.")
    type(model).save_pretrained(model, folder, *args, variant=VARIANT, **kwargs)
    if kwargs.get("is_main_process", True):
        names = [patch_file_name(number) for number in range(len(applied_patches(model)))]
        for name, each in zip(names, applied_patches(model), strict=True):
            each.save(folder / name)
        for stale in folder.glob("causal_edit.*.safetensors"):
            if stale.name not in names:
                stale.unlink()
