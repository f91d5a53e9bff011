"""From a user's file to text, whichever way it was encoded."""

import codecs
import re
from pathlib import Path

from causal_edit.errors import CausalEditError
from causal_edit.files import PathLike

MAX_FILE_MB = 256
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Windows-1252 can pass for a stray UTF-8 character, but seldom for a Western letter or sign, an emoji, or two in a row.
_REAL_UTF8 = re.compile("[\u00a0-\u017f\u2010-\u2122\U00010000-\U0010ffff]|[\u0080-\ufffc]{2}")
# Western words never have this many accents together. Cyrillic or Greek in its own code page looks so.
_OTHER_CODE_PAGE = re.compile("\ufffd|[\u00c0-\u00ff]{5}")


def read_bytes(path: PathLike, limit_mb: int = MAX_FILE_MB) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as stream:
            content = stream.read(limit_mb * 2**20 + 1)
    except OSError as error:
        raise CausalEditError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(content) > limit_mb * 2**20:
        raise CausalEditError(f"{path} is over the limit of {limit_mb} MB. Use a sample of it.")
    return content


def decode_text(content: bytes, source: object) -> str:
    encoding = next((name for mark, name in _BOMS if content.startswith(mark)), None)
    sample = content[:2000]
    if encoding is None and sample.count(0) > len(sample) / 4:
        encoding = "utf-16-le" if sample[1::2].count(0) > sample[::2].count(0) else "utf-16-be"
    try:
        text = content.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        damaged = encoding is not None or _REAL_UTF8.search(content.decode("utf-8", "replace"))
        text = "" if damaged else content.decode("cp1252", "replace")
        if damaged or _OTHER_CODE_PAGE.search(text):
            line = content.count(b"\n", 0, error.start) + 1
            raise CausalEditError(
                f"{source}, line {line}: the encoding is mixed or unknown. Save it as UTF-8."
            ) from error
    if "\0" in text:
        raise CausalEditError(f"{source} is not a text file. Save it as CSV, TSV, JSON Lines or xlsx.")
    return re.sub(r"\r\r\n|\r\n?", "\n", text).rstrip("\x1a")


def read_text(path: PathLike) -> str:
    return decode_text(read_bytes(path), path)


def plain_text(text: str) -> str:
    """A tokenizer reads pasted no-break spaces as other words, and refuses the half of an emoji that JSON can hold."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text).replace("\u00a0", " ").strip()
