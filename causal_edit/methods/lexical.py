"""A clamp on the attribute's own words, before the first layer mixes them into the sentence.

Two words of a pair differ in far more than one shared direction, and a classifier reacts to all of it. So this makes
those words, and their neighbours in the vocabulary, alike. It touches no other token.
"""

import re
from collections import Counter
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from causal_edit.edits import Clamp
from causal_edit.fitting.runner import Runner
from causal_edit.fitting.subspaces import Whitener, principal_directions
from causal_edit.positions import Positions
from causal_edit.sites import Site
from causal_edit.tasks.batches import Tokens
from causal_edit.tasks.rows import RowProblem

_MOST_WORDS = 2000
_ARTICLES = ("a", "an", "A", "An")


def _single_tokens(problem: RowProblem, words: Sequence[str]) -> list[int]:
    encode = partial(problem.setting.tokenizer.encode, add_special_tokens=False)
    return sorted({ids[0] for word in words for ids in (encode(word), encode(f" {word}")) if len(ids) == 1})


def attribute_tokens(problem: RowProblem) -> list[int]:
    """The words of one token that tell a training row's texts apart more often than they are shared."""
    differing: Counter[str] = Counter()
    shared: Counter[str] = Counter()
    for row in problem.pairs.splits["train"]:
        texts = [set(re.findall(r"\w+", text)) for text in row.texts]
        shared.update(set.intersection(*texts))
        differing.update(set.union(*texts) - set.intersection(*texts))
    # An article changes with the next word's sound, and a piece of a word belongs to many others.
    words = [
        word for word, count in differing.most_common(_MOST_WORDS) if count > shared[word] and word not in _ARTICLES
    ]
    return _single_tokens(problem, words)


def with_neighbours(embeddings: Tensor, words: Sequence[int], count: int, never: Sequence[int]) -> list[int]:
    """`words`, and the `count` tokens that a linear discriminant finds most like them."""
    vectors = embeddings.detach().float().cpu()
    whitener = Whitener.fit(vectors[:: 1 + len(vectors) // 8192])
    likeness = vectors @ whitener.power((vectors[list(words)].mean(dim=0) - whitener.mean).unsqueeze(1), -1.0)
    return sorted({*words, *likeness.flatten().topk(min(count, len(vectors))).indices.tolist()} - set(never))


def _related_tokens(runner: Runner, problem: RowProblem, reach: int) -> list[int]:
    """The attribute's words, and `reach` times as many like them."""
    words, special = attribute_tokens(problem), problem.setting.tokenizer.all_special_ids
    embeddings = runner.core.get_input_embeddings().weight
    if len(words) < 2 or embeddings.is_meta:
        return []
    return with_neighbours(embeddings, words, min(reach * len(words), len(embeddings) // 10), special)


def word_positions(runner: Runner, problem: RowProblem, reach: int) -> Positions | None:
    """The related tokens, and the articles, which give away "an old" beside "a young"."""
    related = _related_tokens(runner, problem, reach)
    return Positions("token_ids", tuple(sorted({*related, *_single_tokens(problem, _ARTICLES)}))) if related else None


def word_clamp(runner: Runner, problem: RowProblem, reach: int, rank: int) -> Clamp | None:
    """Holds the `rank` main directions in which the related tokens differ."""
    chosen = _related_tokens(runner, problem, reach)
    if not chosen:
        return None
    # Each in the same place of the same short text, so that only the word varies.
    site, frame = Site(0, "input"), problem.encoder.tokens("the").ids
    texts = [Tokens([frame[0], token]) for token in chosen]
    hidden = runner.record(problem.encoder.batch(texts, read=[[0]] * len(texts)), [site])[0][:, 1].float().cpu()
    basis = principal_directions(hidden - hidden.mean(dim=0), rank)[0]
    return Clamp(site, basis, basis.T, hidden.mean(dim=0) @ basis, Positions("token_ids", tuple(chosen)))
