"""`merge`: edits folded into plain weights, exactly or not at all."""

from collections.abc import Sequence

from torch import nn

from causal_edit.errors import CausalEditError
from causal_edit.export.folding import folded_values, placed_edits
from causal_edit.export.refusals import Commands
from causal_edit.export.rounding import Rounding
from causal_edit.hooking.parameters import set_parameter, untie_if_split
from causal_edit.hooking.sharing import rescales_itself
from causal_edit.hooking.views import Model
from causal_edit.patches.record import Patch
from causal_edit.runtime.applying import PatchLike, as_patches, checked_view
from causal_edit.runtime.saving import holds_patch


def require_foldable(model: nn.Module, patches: Sequence[Patch], commands: Commands) -> None:
    if holds_patch(model):
        raise CausalEditError("This model is already patched. Merge all the patches into the unpatched base.")
    if any(map(rescales_itself, model.modules())):
        raise CausalEditError("This model rescales its weights as it runs, so no edit folds exactly. Use patch().")
    for edit, module in placed_edits(model, patches):
        if obstacle := edit.fold_obstacle(module):
            advice = commands.advice("merged", model, patches)
            raise CausalEditError(f"Cannot merge the edit '{edit}': {obstacle}. {advice}")


def fold_into(view: nn.Module, patches: Sequence[Patch]) -> Rounding:
    """Give the view parameters of its own that hold the edits. They are computed in float64, and rounded once."""
    old, rounding = dict(view.named_parameters(remove_duplicate=False)), Rounding()
    for name, exact in folded_values(view, placed_edits(view, patches), old.__getitem__).items():
        set_parameter(view, name, rounding.rounded(old[name], exact(), old[name].dtype))
    untie_if_split(view)
    return rounding


def merge(
    base: Model,
    *patches: PatchLike | Sequence[PatchLike],
    revision: str | None = None,
    token: str | bool | None = None,
) -> Model:
    """A model with the patches folded into its weights and no hooks. It shares the unchanged weights with `base`.

    Raises, naming the edit, if one cannot be folded exactly. Warns if rounding to the weights' type eats the edit.
    """
    loaded = as_patches(patches, revision, token)
    merged = checked_view(base, loaded)
    require_foldable(merged, loaded, Commands())
    if (rounding := fold_into(merged, loaded)).eats_the_edit:
        rounding.warn("Load the base in float32 and merge into that, or use patch().")
    return merged
