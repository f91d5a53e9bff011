"""Keeping edits in force while a model's modules are wrapped and replaced, or raising when they are not."""

from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from causal_edit.errors import CausalEditError
from causal_edit.hooking.editor import Carrier, Editor, carriers_in
from causal_edit.hooking.intercepting import Arguments, Interceptor
from causal_edit.hooking.sharing import in_view, protect
from causal_edit.runtime.saving import holds_patch, refuse_saving, refuse_saving_around, refuse_saving_by_head
from causal_edit.sites import is_transformers_model, unwrap


class PresenceCheck(Interceptor):
    """Checks, at each call of a model, that every edited module is still part of it."""

    def __init__(self, model: nn.Module) -> None:
        self.carriers: list[Carrier] = []
        self._links: list[tuple[nn.Module, str, nn.Module]] = []
        self.attach(model, first=False)

    def before(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Arguments:
        for parent, name, child in self._links:
            if parent._modules.get(name) is not child:
                self.trace()
                break
        return args, kwargs

    def trace(self) -> None:
        """Note the way to each edited module, so that a call need not search the model."""
        paths = {module: path for path, module in self.module.named_modules()}
        links = []
        for carrier in self.carriers:
            if carrier.module not in paths:
                raise CausalEditError(
                    f"The module at {carrier.edits[0].site} was replaced or removed after patch(), and its edit went "
                    "with it. Resize, quantise or rebuild the model first, then call patch()."
                )
            parent = self.module
            for name in filter(None, paths[carrier.module].split(".")):
                links.append((parent, name, parent := parent.get_submodule(name)))
        self._links = list(dict.fromkeys(links))


def guard_edits(view: nn.Module) -> None:
    """Guard the model, and each transformers model inside it, since those are also called alone."""
    for model in dict.fromkeys([unwrap(view), *filter(is_transformers_model, view.modules())]):
        if carriers := carriers_in(model):
            guard = PresenceCheck.on(model) or PresenceCheck(model)
            guard.carriers += [carrier for carrier in carriers if carrier not in guard.carriers]
            guard.trace()


def _inside_adapter(module: nn.Module) -> nn.Module | None:
    return module._modules.get("base_layer") or module._modules.get("original_module")


def _follow_adapter(old: nn.Module, new: nn.Module) -> None:
    """A site is the layer with its adapter, so the edits move out when PEFT wraps it, and back when PEFT merges."""
    copies = new._modules.get("modules_to_save") or old._modules.get("modules_to_save")
    if _inside_adapter(new) is not old and not (_inside_adapter(old) is not None and new in old.modules()):
        return
    protect(new)
    editor = Editor.on(old)
    if copies is not None and any(Editor.on(each) for each in list(old.modules())[1:]):
        raise CausalEditError(
            f"PEFT's modules_to_save copies a {type(old).__name__} that holds edits. Add the adapter, then patch()."
        )
    if editor is not None:
        for stale in filter(None, map(Editor.on, [old, *(copies.children() if copies is not None else ())])):
            stale.detach()
        editor.attach(new)


def _on_assignment(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    if new is None:
        return
    old = parent._modules.get(name)
    if old is not None and old is not new and in_view(parent):
        _follow_adapter(old, new)
    shadowed = old is None and in_view(new) and isinstance(getattr(type(parent), name, None), property)
    if shadowed and isinstance(getattr(parent, name, None), nn.Module):
        raise CausalEditError(
            f"{type(parent).__name__}.{name} is read-only, so assigning to it would leave the model unpatched. "
            "Pass the whole model to patch(), and use what it returns."
        )
    if old is not None and hasattr(type(parent), "save_in_root") and holds_patch(new):
        refuse_saving_around(parent)
    if hasattr(type(parent), "save_pretrained") and "save_pretrained" not in vars(parent) and holds_patch(new):
        refuse_saving(parent)
        if is_transformers_model(parent):
            parent.register_state_dict_pre_hook(refuse_saving_by_head)


# Nothing else tells us that PEFT has wrapped a layer. The hook acts only on views and on what is built around them.
register_module_module_registration_hook(_on_assignment)
