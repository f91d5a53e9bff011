"""`audit`: what each patch fixed and what it cost, on held-out data."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from causal_edit.auditing.report import Report
from causal_edit.auditing.running import Extras, run_audit
from causal_edit.auditing.winogender import read_winogender
from causal_edit.batches import Tokens
from causal_edit.engine.runner import Runner
from causal_edit.errors import CausalEditError
from causal_edit.files import PathLike
from causal_edit.jobs.problem import Problem
from causal_edit.jobs.problems import Data
from causal_edit.patches.record import Patch
from causal_edit.progress import showing_progress
from causal_edit.runtime.applying import PatchLike, as_patches
from causal_edit.tables.texts import read_texts

_LONGEST_WINDOW = 1024
Patches = PatchLike | Sequence[PatchLike] | Mapping[str, PatchLike]


def named_patches(patches: Patches | None) -> list[tuple[str, Patch]]:
    if isinstance(patches, Mapping):
        return [(name, as_patches([each])[0]) for name, each in patches.items()]
    given: list[Any] = [] if patches is None else list(patches) if isinstance(patches, list | tuple) else [patches]
    loaded = as_patches(given)
    names = ["patched" if isinstance(each, Patch) else Path(each).name.removesuffix(".safetensors") for each in given]
    unique = [name if [*names, "base"].count(name) == 1 else f"{name} {at}" for at, name in enumerate(names, start=1)]
    return list(zip(unique, loaded, strict=True))


def _as_tokens(problem: Problem, texts: Sequence[tuple[str, str]]) -> list[Tokens]:
    """A language model reads the lines as running text, in windows as long as it takes."""
    encoder, tokenizer = problem.encoder, problem.setting.tokenizer
    if problem.kind not in ("causal", "masked"):
        return [encoder.tokens_at(place, text) for place, text in texts]
    ids = tokenizer("\n".join(text for _, text in texts), add_special_tokens=False, verbose=False)["input_ids"]
    bare, framed = (tokenizer("a", add_special_tokens=special)["input_ids"] for special in (False, True))
    opening, closing = framed[: framed.index(bare[0])], framed[framed.index(bare[0]) + len(bare) :]
    size = min(encoder.limit, _LONGEST_WINDOW) - len(opening) - len(closing)
    windows = [Tokens(opening + ids[at : at + size] + closing) for at in range(0, len(ids) - 1, size)]
    if not windows:
        raise CausalEditError("The text is too short to give a perplexity. Give at least a sentence.")
    return windows


def audit(
    model: nn.Module,
    tokenizer: Any,
    patches: Patches | None = None,
    *,
    pairs: Any = None,
    columns: Sequence[str] | None = None,
    targets: Sequence[str] | None = None,
    text: Any = None,
    winogender: PathLike | None = None,
    exclude: Collection[str] | None = None,
    chat: bool | None = None,
    generations: int = 0,
    seed: int = 0,
    progress: bool = False,
) -> Report:
    """Measure `model` alone, and under each of `patches` (one, a list, or a dict by name).

    The data is the test split of the built-in gender data, or of `pairs`: the split that `debias` never fits or
    selects on. Cost is measured on `text` (a file or a list), by default built-in text or the model's own samples.
    """
    data = Data.read(None, pairs, columns, None, targets, exclude, chat)
    named, texts = named_patches(patches), None if text is None else read_texts(text)
    schemas = None if winogender is None else read_winogender(winogender)
    runner = Runner(model)
    problem = data.problem(runner, tokenizer, seed)
    name = Path(text).name if isinstance(text, str | Path) else "the given text" if texts else ""
    extras = Extras(_as_tokens(problem, texts) if texts else None, name, schemas, generations)
    with showing_progress(progress):
        return run_audit(runner, problem, named, extras)
