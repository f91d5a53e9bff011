"""Putting words into English templates so that the grammar agrees."""

import re

# The article follows the sound: a silent h, a number that starts with "eight" or "eleven", a letter's name.
_VOWEL_SOUND = re.compile(
    r"(?!eu|ewe|once\b|one\b|uni(?!mp|n|d)|u[bfklrstv][aeiou]|ukr)[aeiou]|heir|hono|hones|hour|8|1[18](\d\d)?(?!\d)",
    re.IGNORECASE,
)
_SPELT_OUT = re.compile(r"[A-Z]{1,3}\b")
_SENTENCE_START = re.compile(r"^.|(?<=[a-z0-9][.!?] )[a-z]|(?<==> )[a-z]")
_LETTERS_WITH_A_VOWEL_SOUND = "AEFHILMNORSX"


def with_article(words: str) -> str:
    vowel = words[0] in _LETTERS_WITH_A_VOWEL_SOUND if _SPELT_OUT.match(words) else _VOWEL_SOUND.match(words)
    return f"{'an' if vowel else 'a'} {words}"


def fill(template: str, word: str, side: int = 0, *, proper: bool = False, other: str = "") -> str:
    """{the}, {a}, {my} and {our} take `word` with that determiner, unless it is `proper`, and {word} takes it bare.

    {other} takes a second word with its article. Of alternatives such as [his/her], the one at `side` stays.
    """
    template = re.sub(r"\[([\w.]+(?:/[\w.]+)+)\]", lambda found: found[1].split("/")[side], template)
    phrases = {"the": f"the {word}", "my": f"my {word}", "our": f"our {word}", "a": with_article(word), "word": word}
    text = template.format(other=other and with_article(other), **(dict.fromkeys(phrases, word) if proper else phrases))
    return _SENTENCE_START.sub(lambda found: found[0].upper(), text)
