"""The text of one document: Word, PDF or plain text."""

import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from causal_edit.errors import CausalEditError
from causal_edit.tables.decoding import decode_text

WHOLE_DOCUMENTS = (".docx", ".pdf")  # any other file that is given alone has a text in each row
SUFFIXES = (*WHOLE_DOCUMENTS, ".txt", ".md")
MAX_DOCUMENT_MB, MAX_UNPACKED_MB, MAX_PAGES = 20, 100, 100
_MAX_MARKUP_MB = 20  # of a Word file's XML, whose tree takes ten times that in memory
_STAMP_LENGTH = 60  # characters, such as a scanner's mark on a page that is otherwise a picture
_WORD = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_SPELT_AS = {f"{_WORD}{tag}": text for tag, text in (("tab", "\t"), ("br", "\n"), ("cr", "\n"), ("noBreakHyphen", "-"))}
# A text box is stored twice, the second time for older programs. Moved text is also kept at its old place.
_NOT_SHOWN = (
    "{http://schemas.openxmlformats.org/markup-compatibility/2006}Fallback",
    f"{_WORD}moveFrom",
    f"{_WORD}pPr",
)


class Unreadable(CausalEditError):
    """Its message says what the file is, with no name or text: "locked with a password"."""


def _require_unpacked(size: int, limit_mb: int = MAX_UNPACKED_MB) -> None:
    if size > limit_mb * 2**20:
        raise Unreadable(f"over the limit of {limit_mb} MB unpacked")


def _pieces(element: Any) -> Iterator[str]:
    """In reading order, through tables, content controls and text boxes."""
    if element.tag == f"{_WORD}t":
        yield element.text or ""
    elif element.tag in _SPELT_AS:
        yield _SPELT_AS[element.tag]
    elif element.tag not in _NOT_SHOWN:
        yield "\n" * (element.tag == f"{_WORD}txbxContent")
        for child in element:
            yield from _pieces(child)
        yield "\n" * (element.tag == f"{_WORD}p")


def _from_word(content: bytes) -> str:
    import docx

    parts = zipfile.ZipFile(io.BytesIO(content)).infolist()
    _require_unpacked(sum(part.file_size for part in parts))
    _require_unpacked(sum(part.file_size for part in parts if part.filename.endswith(".xml")), _MAX_MARKUP_MB)
    document = docx.Document(io.BytesIO(content))

    def margins(kind: str) -> list[str]:
        links = (link for link in document.part.rels.values() if link.reltype.endswith(f"/{kind}"))
        return list(dict.fromkeys("".join(_pieces(link.target_part.element)) for link in links))

    return "".join([*margins("header"), *_pieces(document.element.body), *margins("footer")])


def _require_small_streams(content: bytes) -> None:
    """PDFium unpacks whatever it is given."""
    size, view = 0, memoryview(content)
    for stream in re.finditer(rb"(?<!end)stream\r?\n", content):
        end = content.find(b"endstream", stream.end())
        with suppress(zlib.error):
            size += len(zlib.decompressobj().decompress(view[stream.end() : end], MAX_UNPACKED_MB * 2**20 + 1))
        _require_unpacked(size)
        if end < 0:
            return


def _from_pdf(content: bytes) -> str:
    import pypdfium2

    _require_small_streams(content)
    try:
        document = pypdfium2.PdfDocument(content)
    except pypdfium2.PdfiumError as error:
        raise Unreadable("locked with a password" if "password" in str(error) else "damaged") from error
    with closing(document):
        if len(document) > MAX_PAGES:
            raise Unreadable(f"over the limit of {MAX_PAGES} pages")
        pages = [page.get_textpage().get_text_bounded() for page in document]
        for page, text in zip(document, pages, strict=True):
            if len(text.strip()) < _STAMP_LENGTH and _is_a_picture(page):
                raise Unreadable("scanned, so that a page is a picture and not text")
    return "\n".join(pages).replace("\r\n", "\n").replace("\x02", "-").replace("\ufffe", "-")  # its marks for hyphens


def _is_a_picture(page: Any) -> bool:
    from pypdfium2.raw import FPDF_PAGEOBJ_IMAGE

    bounds = (image.get_bounds() for image in page.get_objects([FPDF_PAGEOBJ_IMAGE]))
    area = sum((right - left) * (top - bottom) for left, bottom, right, top in bounds)
    return area > page.get_width() * page.get_height() / 4


def document_text(file: Path, encoding: str | None = None) -> str:
    """Raises `Unreadable` for a file that is scanned, empty, locked, damaged or past a limit."""
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_DOCUMENT_MB * 2**20 + 1)
        if len(content) > MAX_DOCUMENT_MB * 2**20:
            raise Unreadable(f"over the limit of {MAX_DOCUMENT_MB} MB")
        if content.startswith(b"\xd0\xcf\x11\xe0"):
            raise Unreadable("locked with a password, or in Word's old format")
        read = {".docx": _from_word, ".pdf": _from_pdf}.get(file.suffix.lower())
        text = read(content) if read and content else decode_text(content, file, encoding)
    except Unreadable:
        raise
    except OSError as error:
        raise Unreadable(f"not readable ({error.strerror})") from error
    except Exception as error:  # zip, XML, PDF and text each fail in their own ways
        raise Unreadable("damaged, or in another format or encoding") from error
    if not re.search(r"\w", text):
        raise Unreadable("empty, or holds only pictures")
    return text
