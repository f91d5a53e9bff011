"""Writing files and folders whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from causal_edit.errors import CausalEditError

PathLike = str | os.PathLike[str]


def _sibling(path: Path) -> Path:
    return path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.tmp")


@contextmanager
def _writing(path: PathLike) -> Iterator[Path]:
    try:
        # Resolved, so that a symbolic link is written through and not replaced.
        yield Path(path).expanduser().resolve()
    except OSError as error:
        raise CausalEditError(
            f"Cannot write {path}: {error.strerror or error}. Choose a path in an existing, writable folder."
        ) from error


def check_writable(path: PathLike, *, folder: bool = False) -> None:
    """Fail now, before long work, if `path` could not be written afterwards."""
    with _writing(path) as target:
        if folder and target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise CausalEditError(f"{path} already exists and is not an empty folder. Choose a new folder.")
        if not folder and target.exists() and not target.is_file():
            raise CausalEditError(f"Cannot write {path}: it is a folder or a device. Give a file name.")
        probe = _sibling(target)
        probe.touch()
        probe.unlink()


def write_atomically(path: PathLike, content: bytes) -> None:
    """Replace `path` in one step. The new file's mode follows the umask."""
    check_writable(path)
    with _writing(path) as target:
        draft = _sibling(target)
        try:
            with draft.open("xb") as stream:
                stream.write(content)
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def new_folder(path: PathLike) -> Iterator[Path]:
    """A scratch folder that becomes `path` if the block ends without an error."""
    check_writable(path, folder=True)
    with _writing(path) as target:
        draft = _sibling(target)
        try:
            draft.mkdir()
            yield draft
            for file in draft.iterdir():
                if file.is_file():  # safetensors writes mode 0600 whatever the umask
                    file.chmod(draft.stat().st_mode & 0o666)
            if target.exists():
                target.rmdir()
            draft.rename(target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
