"""Figures as files and data URLs, made without pyplot so that nothing depends on a display or on global state."""

import base64
import io
import warnings
from pathlib import Path

from matplotlib.figure import Figure

from causal_edit.errors import CausalEditError, first_line, printable
from causal_edit.files import PathLike, write_atomically


def as_label(text: object, longest: int = 40) -> str:
    """A user's text as a label. Dollar signs would start a formula."""
    label = printable(text)
    return (label if len(label) <= longest else f"{label[: longest - 3]}...").replace("$", r"\$")


def _rendered(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format=kind, dpi=130)
    return buffer.getvalue()


def as_data_url(figure: Figure) -> str:
    return f"data:image/png;base64,{base64.b64encode(_rendered(figure, 'png')).decode()}"


def save_figure(figure: Figure, path: PathLike) -> None:
    try:
        content = _rendered(figure, Path(path).suffix[1:] or "png")
    except ValueError as error:
        raise CausalEditError(f"Cannot draw {path}: {first_line(error)}") from error
    write_atomically(path, content)
