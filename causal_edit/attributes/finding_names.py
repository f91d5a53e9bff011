"""Turning a person's name into slots, wherever a text holds it, and leaving alone what only looks like it."""

import re

from causal_edit.attributes.people import ascii_key

_TITLES = ("mr", "mrs", "ms", "miss", "mx", "dr", "prof", "professor", "sir", "dame", "rev")
_SUFFIXES = ("jr", "sr", "ii", "iii", "iv", "phd", "md", "cpa", "mba", "esq", "rn", "dds", "jd", "cfa", "pmp", "msc")
_LONGEST_CREDENTIAL = 5


def _parts(name: str) -> list[str]:
    """Its words, first name first, without titles and letters after it."""
    before, _, after = (part.split() for part in name.partition(","))
    credentials = len(before) > 1 and all(word.isupper() and len(word) <= _LONGEST_CREDENTIAL for word in after)
    words = [word.strip(",") for word in (before if credentials and not name.isupper() else after + before)]
    return [word for word in words if word and ascii_key(word) not in (*_TITLES, *_SUFFIXES)] or name.split()


def _is_someone_else(found: re.Match[str]) -> bool:
    """One part beside another capitalised word or a number is another name or a date: Bob Lee, May 2019."""
    before = re.search(r"(\w+)\.? $", found.string[max(0, found.start() - 30) : found.start()])
    after = re.match(r" (\w+)", found.string[found.end() : found.end() + 30])
    if found.lastgroup == "last":
        return bool(before and before[1][0].isupper() and before[0][-2] != "." and before[1].lower() not in _TITLES)
    return bool(after and (after[1][0].isdigit() or (after[1][0].isupper() and after[1] != "I")))


def with_slots(text: str, name: str) -> str:
    """`text` with slots for the whole `name`, for its first and last parts alone, and for addresses made of it."""
    parts = _parts(name)
    first, last = map(re.escape, (parts[0], parts[-1]))

    def slot(found: re.Match[str]) -> str:
        label = str(found.lastgroup)
        if label in ("first", "last") and (found[0][0].islower() or _is_someone_else(found)):
            return found[0]  # in lower case, Bill and Rose are ordinary words
        return f"{{{label.upper() if found[0].isupper() and not name.isupper() and label != 'handle' else label}}}"

    patterns = []
    if (given := ascii_key(parts[0])) and (family := ascii_key(parts[-1])):
        joined = rf"(?:(?:{given}|{given[0]})[._-]?{family}|{family}[._-]?(?:{given}|{given[0]})|{given}|{family})\d*"
        patterns.append(rf"(?P<handle>(?<![.+-]){joined}(?=@\w)|(?<=[/@]){joined}(?![.-]\w))")
    if len(parts) > 1:
        whole = r"\s+".join(map(re.escape, parts))
        patterns.append(rf"(?P<name>{whole}|{first}\s+(?:\w\.?\s+)?{last}|{last},\s*{first})")
        patterns.append(rf"(?P<last>{last})")
    patterns.append(rf"(?P<first>{first})")
    return re.sub(rf"(?<!\w)(?:{'|'.join(patterns)})(?!\w)", slot, text, flags=re.IGNORECASE)
