"""An attribute's words of one token, and their neighbours in the vocabulary."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from causal_edit.batches import TOKEN_BUDGET, Tokens, chunks, spaced
from causal_edit.edits import Clamp
from causal_edit.engine.subspaces import Whitener, principal_directions
from causal_edit.jobs.job import Job
from causal_edit.positions import Positions
from causal_edit.sites import Site

# Neighbours for each of the attribute's words. The near ones are mostly more of its words, and the far ones are mixed.
NEAR, FAR = 4, 6
_MOST_WORDS = 2000  # every token is compared with each listed id, at every call
_SAMPLED_WORDS, _SAMPLED_VOCABULARY = 128, 8192  # enough for a quantile, and for a whitener
_ARTICLES = ("a", "an", "A", "An")
_FRAMES = 3  # each costs a pass for every neighbour
_USUAL_EFFECT = 0.95  # this quantile of the words' own effects, which a few odd words cannot raise


class Lexicon:
    def __init__(self, job: Job) -> None:
        self.runner, self.head, self.kept, self.cases = job.runner, job.head, job.kept, job.objective.cases("train")
        differing: Counter[str] = Counter()
        shared: Counter[str] = Counter()
        for case in self.cases:
            texts = [re.findall(r"\w+", text) for text in case.texts]
            common = set.intersection(*map(set, texts))
            shared.update(common)
            # An article changes with the next word's sound. Where phrases do not match word for word, as in "best man"
            # and "maid of honor", their words mean other things alone.
            apart = [sorted(set(text) - common - set(_ARTICLES)) for text in texts]
            matched = len(set(map(len, texts))) == 1
            differing.update(word for words in apart if matched or len(words) == 1 for word in words)
        own = {word for word, count in differing.most_common(_MOST_WORDS) if count > shared[word]}
        self.words = self._single_tokens(own)  # a piece of a word belongs to many others
        self._context = {*self._single_tokens(shared), *self.head.tokenizer.all_special_ids}

    def _single_tokens(self, words: Iterable[str]) -> list[int]:
        encode = partial(self.head.tokenizer.encode, add_special_tokens=False)
        return sorted({ids[0] for word in words for ids in (encode(word), encode(f" {word}")) if len(ids) == 1})

    @cached_property
    def _by_likeness(self) -> list[int]:
        """The tokens that a linear discriminant finds most like the words, best first."""
        embeddings = self.runner.core.get_input_embeddings().weight
        if len(self.words) < 2 or embeddings.is_meta:
            return []
        vectors = embeddings.detach().float().cpu()[: len(self.head.tokenizer)]
        whitener = Whitener.fit(vectors[:: 1 + len(vectors) // _SAMPLED_VOCABULARY])
        likeness = vectors @ whitener.power((vectors[self.words].mean(dim=0) - whitener.mean).unsqueeze(1), -1.0)
        return likeness.flatten().topk(len(vectors) // 10).indices.tolist()

    def related(self, neighbours: int) -> list[int]:
        """The words, and `neighbours` times as many like them. What a case's texts share is not the attribute."""
        similar = set(self._by_likeness[: neighbours * len(self.words)]) - self._context
        return sorted({*self.words, *similar}) if self._by_likeness else []

    def positions(self, neighbours: int) -> Positions | None:
        """The related tokens, and the articles, which give away "an old" beside "a young"."""
        related = self.related(neighbours)
        return Positions("token_ids", tuple(sorted({*related, *self._single_tokens(_ARTICLES)}))) if related else None

    def clamp(self, neighbours: int, rank: int) -> Clamp | None:
        """Holds the `rank` main directions in which the related tokens differ.

        That erases a token's meaning, so a neighbour is spared if it occurs in the text to keep, and a far one also if
        it occurs in ordinary text or sways the output.
        """
        near, chosen = self.related(min(neighbours, NEAR)), self.related(neighbours)
        if not chosen:
            return None
        common, kept = (
            {token for text in texts for token in text.ids}
            for texts in (self.kept.ordinary("train"), self.kept.given("train"))
        )
        far = self._like_the_words_in_effect(sorted(set(chosen) - set(near) - common))
        chosen = sorted({*near, *far} - (kept - set(self.words)))
        # Each in the same place of the same short text, so that only the word varies.
        site = Site(0, "input")
        opening = self.head.tokens("the").ids[0]
        texts = [Tokens([opening, token]) for token in chosen]
        hidden = self.runner.record(self.head.batch(texts, read=[[0]] * len(texts)), [site])[0][:, 1].float().cpu()
        basis = principal_directions(hidden - hidden.mean(dim=0), rank)[0]
        return Clamp(site, basis, basis.T, hidden.mean(dim=0) @ basis, Positions("token_ids", tuple(chosen)))

    def _frames(self) -> list[tuple[list[int], int]]:
        """A few short training texts, each with the column of its word."""
        words, frames = set(self.words), {}
        for case in self.cases:
            ids = self.head.encode(case)[0].ids
            if len(columns := [column for column, token in enumerate(ids) if token in words]) == 1:
                frames[tuple(token for token in ids if token not in words)] = ids, columns[0]
        shorter = sorted(frames.values(), key=lambda frame: len(frame[0]))[: max(_FRAMES, len(frames) // 2)]
        return shorter[:: max(1, len(shorter) // _FRAMES)][:_FRAMES]

    def _outputs(self, frame: tuple[list[int], int], tokens: Sequence[int]) -> Tensor:
        ids, column = frame
        batch = self.head.batch([Tokens([*ids[:column], token, *ids[column + 1 :]]) for token in tokens])
        with torch.no_grad():
            return self.head.levelled(self.runner.run(batch).reshape(len(tokens), -1))

    def _like_the_words_in_effect(self, tokens: Sequence[int]) -> list[int]:
        """Those that, in a word's place, move the output no further than the words do. "Terrible" says more."""
        if not tokens or not (frames := self._frames()):
            return []
        words = spaced(self.words, _SAMPLED_WORDS)
        effects = torch.zeros(len(words) + len(tokens))
        for frame in frames:
            size = max(1, TOKEN_BUDGET // len(frame[0]))
            own = torch.cat([self._outputs(frame, part) for part in chunks(words, size)])
            others = (self._outputs(frame, part) for part in chunks(tokens, size))
            distance = partial(self.head.distance, self.head.centre(own.unsqueeze(0))[0])
            effects += torch.cat([distance(own), *map(distance, others)]).cpu()
        usual = effects[len(words) :] <= effects[: len(words)].quantile(_USUAL_EFFECT)
        return [token for token, kept in zip(tokens, usual, strict=True) if kept]
