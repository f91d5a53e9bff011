"""A causal model for each split, whose inputs take only that split's words."""

import copy
from collections.abc import Sequence

from causal_edit.errors import CausalEditError, require_choice
from causal_edit.scm import SCM
from causal_edit.splits import FEWEST_UNITS, SPLITS, Split, split_by_unit

SHARES: dict[Split, float] = {"train": 0.65, "validation": 0.15, "test": 0.2}  # as a hash would give


def _words_by_split(scm: SCM, name: str, held: Sequence[str]) -> dict[Split, list]:
    # Inputs that draw on one list, such as two names in a sentence, must agree on where each word goes.
    related = [scm.inputs[other] for other in held if scm.inputs[other].keys() & scm.inputs[name].keys()]
    words = list(dict.fromkeys(word for domain in related for word in domain))
    if len(words) < FEWEST_UNITS:
        raise CausalEditError(f"{name} has {len(words)} values, too few to hold any out. Give {FEWEST_UNITS} or more.")
    return split_by_unit(words, list(map(str, words)))


def restricted_models(scm: SCM, held: Sequence[str]) -> dict[Split, SCM]:
    models = {split: copy.copy(scm) for split in SPLITS}
    for name in held:
        require_choice("input to hold out", name, scm.inputs)
    for name in held:
        for split, words in _words_by_split(scm, name, held).items():
            domain = {word: scm.inputs[name][word] for word in words if scm.inputs[name].get(word)}
            if not domain:
                raise CausalEditError(f"No value of {name} falls in the {split} split. Give it more values.")
            models[split].inputs = {**models[split].inputs, name: domain}
    return models
