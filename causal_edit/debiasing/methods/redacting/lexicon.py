"""The model's own vocabulary as lists of words. It has ten times as many as all the text in this package."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from causal_edit.debiasing.recipes import RedactionRecipe
from causal_edit.redaction.finder import Embed

_SHORTEST_WORD, _MOST_WORDS = 3, 40_000  # the lowest ids are the commonest
_RIDGE = 1.0


@dataclass(frozen=True)
class Neighbours:
    similar: list[str]  # most of which state the attribute too, with the commonest first
    doubtful: set[str]  # in lower case; some of which do


class Lexicon:
    """The tokens that are whole words. `plain` words are ordinary, whatever they resemble."""

    def __init__(self, tokens: Mapping[int, str], embed: Embed, plain: Collection[str]) -> None:
        whole = [at for at, text in sorted(tokens.items()) if text[:1] == " " and text[1:].isalpha()]
        whole = [at for at in whole if len(tokens[at]) > _SHORTEST_WORD][:_MOST_WORDS]
        self._words, self._plain = [tokens[at][1:] for at in whole], plain
        rows = F.normalize(embed(torch.tensor(whole, dtype=torch.long)).float().cpu())
        self._rows = rows - rows.mean(dim=0)
        self._inverse = torch.linalg.inv(self._rows.T @ self._rows + _RIDGE * torch.eye(rows.shape[1]))

    def neighbours(self, known: Collection[str]) -> Neighbours:
        """By a ridge regression that tells the `known` words, in lower case, from all others."""
        listed = [
            at for at, word in enumerate(self._words) if word.lower() in known and word.lower() not in self._plain
        ]
        if not listed:
            return Neighbours([], set(known))
        own = self._rows[listed]
        likeness, leverage = self._rows @ (self._inverse @ own.sum(dim=0)), (own @ self._inverse * own).sum(dim=1)
        if_left_out = (likeness[listed] - leverage) / (1 - leverage)

        def above(quantile: float, for_each_known: int) -> list[str]:
            most = min(RedactionRecipe.most_doubtful * len(self._words), for_each_known * len(listed))
            count = min(int((likeness > if_left_out.quantile(quantile)).sum()), int(most))
            return [self._words[at] for at in sorted(likeness.topk(count).indices.tolist())]

        similar = above(RedactionRecipe.similar_quantile, RedactionRecipe.similar_for_each_known)
        doubtful = above(RedactionRecipe.doubtful_quantile, RedactionRecipe.doubtful_for_each_known)
        similar = [word for word in similar if word.lower() not in self._plain]
        return Neighbours(similar, {*known, *map(str.lower, doubtful)})

    def ordinary(self, doubtful: Collection[str]) -> list[str]:
        words = [word for word in self._words if word.lower() in self._plain or word.lower() not in doubtful]
        return words or sorted(self._plain)
