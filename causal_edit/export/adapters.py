"""A patch's low-rank edits as a PEFT LoRA adapter."""

import json
import warnings
from collections import defaultdict

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

from causal_edit.edits import Delta
from causal_edit.errors import CausalEditError, CausalEditWarning
from causal_edit.files import PathLike, new_folder
from causal_edit.runtime.applying import PatchLike, as_patches, checked_view
from causal_edit.sites import locate, unwrap


def export_adapter(base: nn.Module, patch: PatchLike, folder: PathLike) -> None:
    """Write a new folder that `peft.PeftModel.from_pretrained(base, folder)` loads. Only deltas have a LoRA form."""
    (found,) = as_patches([patch])
    model = unwrap(checked_view(base, [found]))
    paths = {module: path for path, module in model.named_modules()}
    by_path: dict[str, list[Delta]] = defaultdict(list)
    for edit in found.edits:
        if isinstance(edit, Delta):
            by_path[paths[locate(model, edit.site).module]].append(edit)
    if not by_path:
        raise CausalEditError("This patch has no low-rank edits to export. Use patch() or merge().")
    if others := [str(edit) for edit in found.edits if not isinstance(edit, Delta)]:
        warnings.warn(
            f"The adapter leaves out {len(others)} edit(s) that LoRA cannot hold, such as: {others[0]}.",
            CausalEditWarning,
            stacklevel=2,
        )
    rank = max(sum(len(delta.down) for delta in deltas) for deltas in by_path.values())
    tensors = {}
    for path, deltas in by_path.items():
        down, up = torch.cat([delta.down for delta in deltas]), torch.cat([delta.up for delta in deltas], dim=1)
        tensors[f"base_model.model.{path}.lora_A.weight"] = F.pad(down, (0, 0, 0, rank - len(down)))
        tensors[f"base_model.model.{path}.lora_B.weight"] = F.pad(up, (0, rank - len(down)))
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": found.base.id,
        "target_modules": sorted(by_path),
        "r": rank,
        "lora_alpha": rank,  # PEFT scales by alpha / r
        "fan_in_fan_out": type(model.get_submodule(next(iter(by_path)))).__name__ == "Conv1D",
        "inference_mode": True,
    }
    with new_folder(folder) as draft:
        (draft / "adapter_config.json").write_text(json.dumps(config, indent=2))
        safetensors.torch.save_file(tensors, draft / "adapter_model.safetensors", {"format": "pt"})
