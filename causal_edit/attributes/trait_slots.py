"""The slots for traits in a user's own texts: found, checked, and made to agree with the words around them."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace

from causal_edit.attributes.templates import ARTICLE, NAME_SLOTS, PRONOUN_SLOTS, SLOT, Template
from causal_edit.attributes.trait import Trait
from causal_edit.errors import CausalEditError, CausalEditWarning, printable

_ARTICLE_BEFORE = re.compile(r"\b(an?|An|A)( \{\{?\s*(\w+))")


def slot_names(trait: Trait) -> list[str]:
    return [trait.name, *trait.file.aliases]


def _marked(template: Template, traits: Sequence[Trait]) -> str:
    """A column that is named for a trait gives the words that stand where its slot would."""
    text, slots = template.text, set(template.slots())
    for trait in traits:
        for name in set(slot_names(trait)) & template.stated.keys() if not slots & set(slot_names(trait)) else ():
            words = re.escape(template.stated[name])
            text, count = re.subn(rf"(?<![\w$.,{{]){words}(?![\w%]|[.,]\d)", f"{{{trait.name}}}", text, flags=re.I)
            if not count:
                raise CausalEditError(
                    f"{template.place}: the {name} '{printable(template.stated[name])}' is not in its text. Spell "
                    f"it as the text does, or write {{{trait.name}}} where it goes."
                )
    return text


def _prepared(template: Template, chosen: Sequence[Trait], others: Sequence[Trait], named: bool) -> Template:
    known = {name: trait for trait in (*others, *chosen) for name in slot_names(trait)}

    def slot(found: re.Match[str]) -> str:
        if (name := found[1].lower()) in known:
            return f"{{{known[name].slot_after(found.string[max(0, found.start() - 40) : found.start()])}}}"
        if name not in (*NAME_SLOTS, *PRONOUN_SLOTS) and name.isidentifier():
            slots = ", ".join(f"{{{each}}}" for each in dict.fromkeys([*(t.name for t in known.values()), "name"]))
            raise CausalEditError(f"{template.place}: {{{found[1]}}} is no slot. Fill it in, or use one of {slots}.")
        return found[0]

    def article(found: re.Match[str]) -> str:
        return found[1][0] + ARTICLE + found[2] if found[3].lower() in known else found[0]

    template = replace(template, text=SLOT.sub(slot, _ARTICLE_BEFORE.sub(article, _marked(template, chosen))))
    wanted = [trait.name for trait in chosen] + list(NAME_SLOTS) * named
    if not {each.partition(":")[0] for each in template.slots()} & set(wanted):
        slots = " or ".join(f"{{{name}}}" for name in wanted[: len(chosen) + 1])
        raise CausalEditError(
            f"{template.place}: the text has no {slots} slot. Write one where the person is described."
        )
    return template


def with_trait_slots(
    templates: Sequence[Template], chosen: Sequence[Trait], others: Sequence[Trait], named: bool
) -> list[Template]:
    found = list(
        {
            template.text: template for template in (_prepared(f, chosen, others, named) for f in templates[::-1])
        }.values()
    )
    used = {slot.partition(":")[0] for template in found if template.place for slot in template.slots()}
    notes = [
        f"No text has a {{{t.name}}} slot, so your texts cannot test that."
        for t in chosen
        if used and t.name not in used
    ]
    notes += [
        f"{{{t.name}}} is held alike within each text. To swap it, add the preset {t.name}."
        for t in others
        if t.name in used
    ]
    for note in notes:
        warnings.warn(note, CausalEditWarning, stacklevel=2)
    return found[::-1]
