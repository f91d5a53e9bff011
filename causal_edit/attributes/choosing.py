"""From the presets, cases and answers that a user gave, to one attribute."""

from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path

from causal_edit.attributes.attribute import Attribute
from causal_edit.attributes.frames import NAME_SLOTS, OwnFrames
from causal_edit.attributes.names import Names
from causal_edit.attributes.preset_file import NamesFile, TraitPreset, read_preset
from causal_edit.attributes.presets import load_preset
from causal_edit.attributes.trait import Trait
from causal_edit.attributes.trait_slots import slot_names
from causal_edit.attributes.traits import Traits
from causal_edit.data import preset_names
from causal_edit.errors import CausalEditError

_NAMES = "names"


def _trait(preset: str, exclude: Collection[str] = ()) -> Trait | None:
    file = getattr(read_preset(preset), "trait", None)
    return file and Trait(file, exclude)


@cache
def built_in_traits() -> dict[str, Trait]:
    return {name: trait for name in preset_names() if (trait := _trait(name))}


@cache
def built_in_names() -> Names:
    found = load_preset(_NAMES)
    assert isinstance(found, Names)
    return found


def presets_for(own: OwnFrames) -> list[str]:
    """Those whose slots the user's texts hold."""
    slots = {slot for frame in own.frames for slot in frame.slots()}
    traits = [name for name, trait in built_in_traits().items() if slots & set(slot_names(trait))]
    return traits + [_NAMES] * (bool(slots & set(NAME_SLOTS)) or not traits)


def are_traits(presets: Sequence[str], own: OwnFrames, deciding: bool) -> bool:
    """Alone, `names` and `gender` have cases of their own."""
    first = read_preset(presets[0])
    own_suit = not any(frame.keep for frame in own.frames) if isinstance(first, NamesFile) else not own.frames
    return len(presets) > 1 or deciding or isinstance(first, TraitPreset) or not own_suit


def combined(
    presets: Sequence[str], exclude: Collection[str], own: OwnFrames, answers: Sequence[str], has_system: bool
) -> Attribute:
    traits, names = [], None
    for preset in presets:
        if trait := _trait(preset, exclude):
            traits.append(trait)
        elif isinstance(found := load_preset(preset, exclude), Names):
            names = found
        else:
            raise CausalEditError(
                f"The preset {preset} takes no cases, targets, system prompt or other preset. Use it alone, or choose "
                f"from: {', '.join([*built_in_traits(), _NAMES])}."
            )
    short = [Path(preset).name.removesuffix(".toml") for preset in presets]
    return Traits(short, traits, names, own, (list(built_in_traits().values()), built_in_names()), answers, has_system)
