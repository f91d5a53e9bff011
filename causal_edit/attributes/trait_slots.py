"""Making the slots for traits agree with the words around them."""

import re
from collections.abc import Sequence
from dataclasses import replace

from causal_edit.attributes.slots import braced, slot_name, with_slots_at
from causal_edit.attributes.templates import ARTICLE, Template
from causal_edit.attributes.trait import Trait


def agreeing(template: Template, traits: Sequence[Trait]) -> Template:
    """Each slot under its trait's own name, in the form that fits there, and after an article that is left open."""
    known, text = {name: trait for trait in traits for name in trait.slot_names}, template.text
    slots = []
    for each in braced(text):
        if trait := known.get(slot_name(each.slot)):
            form, before = each.slot.lower().partition(":")[2], text[max(0, each.start - 40) : each.start]
            slots.append(replace(each, slot=f"{trait.name}:{form}" if form else trait.slot_after(before)))
    names = "|".join(trait.name for trait in traits)
    text = re.sub(rf"\b([aA])n?(?= \{{(?:{names})[:}}])", rf"\1{ARTICLE}", with_slots_at(text, slots))
    return replace(template, text=text)
