"""Unit-length embeddings from the two towers. Those of image files are computed once, and kept on disk."""

import hashlib
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from causal_edit.batches import chunks
from causal_edit.engine.processes import ALONE, Processes
from causal_edit.engine.runner import Runner
from causal_edit.engine.sharing import digest, model_identity
from causal_edit.errors import CausalEditError, first_line
from causal_edit.files import PathLike, user_path
from causal_edit.heads.image_text import Towers
from causal_edit.images import ImageLike, image_bytes, open_image
from causal_edit.progress import track

_IMAGES_AT_ONCE, _TEXTS_AT_ONCE = 8, 32


@torch.no_grad()
def embed_texts(runner: Runner, towers: Towers, texts: Sequence[str]) -> Tensor:
    parts = [
        runner.run(towers.text_batch(chunk)).cpu() for chunk in track(chunks(texts, _TEXTS_AT_ONCE), "Embedding texts")
    ]
    return F.normalize(torch.cat(parts), dim=-1)


@torch.no_grad()
def embed_images(runner: Runner, towers: Towers, images: Sequence[ImageLike]) -> Tensor:
    parts = [runner.run(towers.image_batch(chunk)).cpu() for chunk in chunks(images, _IMAGES_AT_ONCE)]
    return F.normalize(torch.cat(parts), dim=-1)


class ImageCache:
    """One SQLite file for each model and processor, keyed by a hash of each image's bytes."""

    def __init__(self, runner: Runner, towers: Towers, folder: PathLike | None = None) -> None:
        self.runner, self.towers = runner, towers
        default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "causal_edit"
        name = digest(model_identity(runner.base), str(towers.dtype), towers.image_processor.to_json_string())
        self.file = user_path(folder or default) / f"images-{name}.sqlite"
        self.keys: dict[Path, str] = {}

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.file, timeout=120)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS images (key TEXT PRIMARY KEY, vector BLOB)")
                yield database
        except (OSError, sqlite3.Error) as error:
            raise CausalEditError(
                f"Cannot use the image cache {self.file} ({first_line(error)}). Delete it, or choose another folder."
            ) from error

    def _known(self) -> set[str]:
        with self._open() as database:
            return {key for (key,) in database.execute("SELECT key FROM images")}

    def check(self, paths: Sequence[Path]) -> dict[Path, str]:
        """What is wrong with each image that cannot be used. One that is already cached is not decoded again."""
        known, problems = self._known(), {}
        for path in track(list(dict.fromkeys(paths)), "Checking images"):
            try:
                self.keys[path] = hashlib.sha256(image_bytes(path)).hexdigest()
                if self.keys[path] not in known:
                    open_image(path)
            except CausalEditError as error:
                problems[path] = str(error).removeprefix("Cannot open the image ").rstrip(".")
        return problems

    def embed(self, paths: Sequence[Path], processes: Processes = ALONE) -> Tensor:
        """[images, width], for paths that passed `check`."""
        known = self._known()
        missing = processes.gather([[path for path in dict.fromkeys(paths) if self.keys[path] not in known]])
        wanted = list(dict.fromkeys(path for part in missing for path in part))
        for chunk in track(processes.share(chunks(wanted, _IMAGES_AT_ONCE)), "Embedding images"):
            self._store(chunk)
        processes.gather([None])
        # Processes on other machines have caches of their own.
        known = self._known()
        for chunk in chunks([path for path in wanted if self.keys[path] not in known], _IMAGES_AT_ONCE):
            self._store(chunk)
        with self._open() as database:
            query = "SELECT vector FROM images WHERE key = ?"
            rows = [np.frombuffer(database.execute(query, (self.keys[path],)).fetchone()[0], "<f4") for path in paths]
        return torch.from_numpy(np.stack(rows))

    def _store(self, paths: Sequence[Path]) -> None:
        vectors = embed_images(self.runner, self.towers, paths).numpy().astype("<f4")
        with self._open() as database:
            rows = [(self.keys[path], vector.tobytes()) for path, vector in zip(paths, vectors, strict=True)]
            database.executemany("INSERT OR REPLACE INTO images VALUES (?, ?)", rows)
