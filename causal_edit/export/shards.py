"""A folder of safetensors shards, read one tensor at a time."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from causal_edit.errors import CausalEditError, first_line
from causal_edit.runtime.loading import load_config, model_class
from causal_edit.sites import quantisation

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


def shard_names(folder: Path) -> list[str]:
    """The safetensors files that `from_pretrained` would read, if there are any."""
    if (folder / WEIGHTS).is_file():
        return [WEIGHTS]
    if not (folder / INDEX).is_file():
        return []
    try:
        names = sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
        if any(Path(name).name != name for name in names):
            raise ValueError("it names a file in another folder")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CausalEditError(f"Cannot read {folder / INDEX}: {first_line(error)}. Get the model again.") from error
    return names


def open_shard(file: Path, backend: Any = "pread") -> Any:
    """By default each tensor is read into memory of its own, which is given back with it."""
    try:
        return safe_open(file, "pt", backend=backend)
    except (OSError, SafetensorError) as error:
        raise CausalEditError(f"Cannot read {file}: {first_line(error)}. Get the model again.") from error


def _empty_model(folder: Path) -> Any:
    from accelerate import init_empty_weights

    config = load_config(folder)
    kind = model_class(config)
    with init_empty_weights(include_buffers=False):  # some buffers are computed, and never stored
        return getattr(kind, "from_config", kind)(config).eval().requires_grad_(False)


class Shards:
    """`model` has its weights mapped from the files, so it takes no memory until they are touched. Use `read` instead.

    `stored` gives the shard and key of each parameter that the files hold as it is. Others are absent, quantised, or
    fused and split as they load. If the model is not `whole`, some of the last two kinds are there, and it cannot run.
    """

    def __init__(self, folder: Path) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

        self.folder, self.shards, self.model = folder, shard_names(folder), _empty_model(folder)
        self.stored: dict[str, tuple[str, str]] = {}
        self.whole = getattr(self.model.config, "quantization_config", None) is None
        state, steps = self.model.state_dict(), get_model_conversion_mapping(self.model)
        renamings = [step for step in steps if isinstance(step, WeightRenaming)]
        converters = [step for step in steps if isinstance(step, WeightConverter)]
        mapped = {}
        for shard in self.shards:
            with open_shard(folder / shard, "mmap") as tensors:
                for key in tensors.offset_keys():
                    name, converted = rename_source_key(key, renamings, converters, self.model.base_model_prefix, state)
                    if name not in state and key in state:
                        name, converted = key, None
                    if name not in state:
                        continue
                    tensor = tensors.get_tensor(key)
                    packed = state[name].is_floating_point() and quantisation(tensor)
                    if converted or packed or tensor.shape != state[name].shape:
                        self.whole = False
                    else:
                        mapped[name], self.stored[name] = tensor, (shard, key)
        ties = getattr(self.model, "all_tied_weights_keys", None) or {}
        self.tied = {*ties, *ties.values()}
        for one, other in (*((source, name) for name, source in ties.items()), *ties.items()):
            if one not in mapped and other in mapped:
                mapped[one], self.stored[one] = mapped[other], self.stored[other]
        for name, each in state.items():
            if name not in mapped and each.is_meta:
                mapped[name] = torch.zeros((), dtype=each.dtype).expand(each.shape)
        self.model.load_state_dict(mapped, strict=False, assign=True)

    def read(self, name: str) -> Tensor:
        if name not in self.stored:
            return self.model.get_parameter(name)
        shard, key = self.stored[name]
        with open_shard(self.folder / shard) as tensors:
            return tensors.get_tensor(key)
