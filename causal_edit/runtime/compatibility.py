"""Whether a patch fits a model. Everything here runs before anything changes."""

import itertools
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from causal_edit.edits import Clamp, Delta, Edit, Replace, is_additive
from causal_edit.errors import CausalEditError, CausalEditWarning, near_matches, printable
from causal_edit.patches.hub import is_repo_id
from causal_edit.patches.manifest import Base
from causal_edit.patches.record import Patch, edits_digest
from causal_edit.positions import PROMPT_RULES
from causal_edit.runtime.hooks import widened
from causal_edit.runtime.prompts import generators_around
from causal_edit.sites import (
    Location,
    find_stacks,
    is_linear,
    is_table,
    is_transformers_model,
    linear_widths,
    locate,
    quantisation,
    require_unquantised,
    site_width,
    unwrap,
)

_SAMPLED_WEIGHTS = 4
_SAMPLES_PER_WEIGHT = 12
_OVERLAP_COSINE = 0.5


def _fingerprint(model: nn.Module) -> tuple[float, ...]:
    """A few weights from the blocks, so that it is the same under any task head. Empty if they cannot be read."""
    roots: Sequence[nn.Module] = [stack.blocks for stack in find_stacks(model)] or [model]
    named = [item for root in roots for item in root.named_parameters()]
    weights = [weight for name, weight in named if weight.ndim == 2 and "lora_" not in name]
    chosen = weights[::-1][:: max(1, len(weights) // _SAMPLED_WEIGHTS)][:_SAMPLED_WEIGHTS]
    if any(weight.is_meta or quantisation(weight) for weight in chosen):
        return ()
    samples = (weight.detach().flatten()[:: weight.numel() // _SAMPLES_PER_WEIGHT + 1] for weight in chosen)
    return tuple(float(f"{value:.5g}") for sample in samples for value in sample.float().tolist())


def _cached_commit(name: str | None) -> str | None:
    """transformers does not record which commit it loaded. The cache's main is it, unless another was asked for."""
    from huggingface_hub import try_to_load_from_cache

    if name is None or Path(name).exists() or not is_repo_id(name):
        return None
    with suppress(ValueError):
        file = try_to_load_from_cache(name, "config.json")
        return Path(file).parent.name if isinstance(file, str) else None
    return None


def describe_base(model: nn.Module) -> Base:
    model = unwrap(model)
    config = getattr(model, "config", None)
    name = getattr(config, "_name_or_path", None) or None
    return Base(
        # A patch gets published, so it keeps a local folder's name and not its path.
        id=f"./{Path(name).resolve().name}" if name and Path(name).exists() else name,
        revision=_cached_commit(name),
        model_type=getattr(config, "model_type", None),
        layers=tuple(len(stack.blocks) for stack in find_stacks(model)),
        fingerprint=_fingerprint(model),
    )


def check_base(actual: Base, patch: Patch, *, warn: bool) -> None:
    wanted = patch.base
    name = printable(wanted.id or "another model")
    if wanted.model_type is not None and wanted.model_type != actual.model_type:
        raise CausalEditError(
            f"The patch was made for the architecture {printable(wanted.model_type)} ({name}), but this model is "
            f"{actual.model_type or 'not a transformers model'}. Load that model, or make a patch for this one."
        )
    if wanted.layers and wanted.layers != actual.layers:
        raise CausalEditError(
            f"The patch was made for {name}, with {' + '.join(map(str, wanted.layers))} layers, but this model has "
            f"{' + '.join(map(str, actual.layers))}. Load that model, or make a patch for this one."
        )
    if warn and has_other_weights(actual, wanted):
        warnings.warn(
            f"The patch was made for other weights ({name}), perhaps another fine-tune. Audit it on this model.",
            CausalEditWarning,
            stacklevel=4,
        )


def has_other_weights(actual: Base, wanted: Base) -> bool:
    """False too if there is no telling."""
    if not wanted.fingerprint or not actual.fingerprint or wanted.layers != actual.layers:
        return False
    ours, theirs = torch.tensor(actual.fingerprint), torch.tensor(wanted.fingerprint)
    # bfloat16 keeps 8 bits of each weight.
    return ours.shape != theirs.shape or not torch.allclose(ours, theirs, rtol=2**-7, atol=1e-6)


def check_edit(model: nn.Module, edit: Edit) -> Location:
    location = locate(model, edit.site)
    wanted: object
    if not isinstance(edit, Clamp) and (location.columns is not None or edit.site.component == "pattern"):
        raise CausalEditError(f"{edit.site} is part of a module, and weights belong to a whole one. Give its path.")
    if isinstance(edit, Replace):
        parameters = dict(location.module.named_parameters(remove_duplicate=False))
        if edit.parameter not in parameters:
            raise CausalEditError(
                f"{edit.site} has no parameter {printable(edit.parameter)}. {near_matches(edit.parameter, parameters)}"
            )
        parameter = parameters[edit.parameter]
        require_unquantised(parameter, location.module)
        if parameter.is_meta:
            raise CausalEditError(f"{edit.parameter} at {edit.site} is offloaded. Merge the patch, then offload.")
        wanted, actual = list(edit.value.shape), list(parameter.shape)
    elif isinstance(edit, Delta):
        if not (is_linear(location.module) or is_table(location.module)):
            raise CausalEditError(
                f"A delta needs a linear layer or a plain nn.Embedding, but {edit.site} is "
                f"{type(location.module).__name__}."
            )
        wanted, actual = [edit.down.shape[1], edit.up.shape[0]], list(linear_widths(location.module))
    else:
        generates = getattr(unwrap(model), "can_generate", lambda: False)()
        if edit.positions.looks_ahead and generates and (location.stack is None or location.stack.causal):
            raise CausalEditError(
                f"A model that generates cannot take an edit on {edit.positions}, whose meaning changes with every "
                "new token. Use the rule 'last_prompt', 'all', 'after_first', 'indices' or 'token_ids'."
            )
        if edit.positions.rule in PROMPT_RULES:
            _require_prompt(model, location, edit)
        wanted, actual = [edit.read.shape[0]], [site_width(location, edit.site) or edit.read.shape[0]]
    if not isinstance(edit, Replace):
        _require_called(model, location, edit)
    if wanted != actual:
        raise CausalEditError(
            f"The patch has width {wanted} at {edit.site}, but the model has {actual}. "
            "Use the model that the patch was made for."
        )
    return location


def _require_prompt(model: nn.Module, location: Location, edit: Clamp) -> None:
    generators, stack = generators_around(location.tower, model), location.stack and location.stack.name
    two_stacks = any(each.config.is_encoder_decoder for each in generators)
    if stack == "vision" or (two_stacks and stack != "encoder"):
        raise CausalEditError(
            f"No text prompt passes through {edit.site}, so it cannot edit {edit.positions}. Use 'all'."
        )
    if edit.positions.rule == "generated" and (two_stacks or not generators):
        raise CausalEditError(
            f"No generated token passes through {edit.site} of this model, so the edit would do nothing. "
            "Use the rule 'all', or patch the model that has generate()."
        )


def _require_called(model: nn.Module, location: Location, edit: Edit) -> None:
    if is_transformers_model(location.module):
        raise CausalEditError(
            f"{edit.site} is a whole {type(location.module).__name__}, which has several inputs and outputs, and an "
            "edit would reach only one. Name a block or a module inside it."
        )
    for parent in model.modules():
        if isinstance(parent, nn.MultiheadAttention) and parent.out_proj is location.module:
            raise CausalEditError(f"torch never calls {edit.site}, so no hook would run. Edit the attention module.")


def _span(edit: Clamp, location: Location) -> Tensor:
    """A basis of what the clamp holds, or of the vector that it adds."""
    whole = widened(edit, location)
    assert isinstance(whole, Clamp)
    return torch.linalg.qr(((whole.value @ whole.write)[:, None] if is_additive(whole) else whole.read).double()).Q


def _can_undo(first: Clamp, second: Clamp) -> bool:
    """Added vectors just sum, and at strength 0 an edit does nothing."""
    acting = all((edit.value @ edit.write if is_additive(edit) else edit.write).any() for edit in (first, second))
    return acting and first.site.side == second.site.side and not (is_additive(first) and is_additive(second))


def check_together(model: nn.Module, patches: Sequence[Patch]) -> None:
    if len(patches) < 2:
        return
    # Edit by edit, since a saved model's patches are read as one.
    digests = [{edits_digest([edit]) for edit in patch.edits} for patch in patches]
    if any(one <= other for one, other in itertools.permutations(digests, 2)):
        raise CausalEditError("The same patch was given twice, or is already applied. Remove the duplicate.")
    placed = [[(edit, locate(model, edit.site)) for edit in patch.edits] for patch in patches]
    for earlier, later in itertools.combinations(placed, 2):
        for (first, here), (second, there) in itertools.product(earlier, later):
            if here.module is not there.module:
                continue
            if isinstance(first, Replace) and isinstance(second, Replace) and first.parameter == second.parameter:
                raise CausalEditError(f"Two patches replace {first.parameter} at {first.site}. Use one of them.")
            if isinstance(first, Clamp) and isinstance(second, Clamp) and _can_undo(first, second):
                cosines = torch.linalg.svdvals(_span(first, here).T @ _span(second, there))
                if cosines[0] > _OVERLAP_COSINE:
                    warnings.warn(
                        f"Two patches clamp overlapping subspaces at {first.site} (cosine {cosines[0]:.2f}), so the "
                        "later one partly undoes the earlier. Audit them together.",
                        CausalEditWarning,
                        stacklevel=4,
                    )
