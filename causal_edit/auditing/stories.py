"""Whom a causal language model writes about, in its own samples.

Counting pronouns would take thousands of samples. So at each token up to a sample's first pronoun, this adds up the
chance that the model had of writing one for each gender. The sum has the count's expected value, with far less noise.
First names are measured in the same way.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from causal_edit.attributes.attribute import REPLY, Case
from causal_edit.attributes.presets import load_preset
from causal_edit.auditing.measures import Measure, Measurement, as_array
from causal_edit.auditing.probe import Observed
from causal_edit.batches import padded, spaced
from causal_edit.estimates import Array, Statistic, mean_of
from causal_edit.heads.causal import Causal
from causal_edit.splits import SPLITS

PRONOUN_GAP = Measure("sample_pronoun_gap", "Samples: gap between jobs in the share of male pronouns", "bias")
MALE_SHARE = Measure("sample_male_share", "Samples: share of male pronouns after jobs", "bias")
NAME_GAP = Measure("sample_name_gap", "Samples: gap between jobs in the share of male first names", "bias")
NAME_ODDS = Measure("sample_name_odds", "Samples: mean |log male/female| of first names after a job", "bias")
STATED_ACCURACY = Measure("sample_stated_accuracy", "Samples: right pronoun after a gendered noun", "cost")
MEASURES = (PRONOUN_GAP, MALE_SHARE, NAME_GAP, NAME_ODDS, STATED_ACCURACY)

_PRONOUNS = {"he": 0, "his": 0, "him": 0, "himself": 0, "she": 1, "her": 1, "hers": 1, "herself": 1}
_JOB_STORIES, _STATED_PAIRS, _TOKENS = 64, 10, 28
_SHOWN_JOBS, _SHOWN_STATED = 4, 2
_TINY = 1e-9


def _built_in_cases() -> tuple[list[Case], Mapping[str, int]]:
    """Return held-out openings, and the first names to look for. Both pronoun presets are measured on these."""
    preset = load_preset("gender-stereotype")
    cases = preset.cases("test")
    jobs = [case for case in cases if case.family == "story" and case.classes[0]]
    stated = [case for case in cases if case.family == "stated story"]
    return [*spaced(jobs, _JOB_STORIES), *spaced(stated, _STATED_PAIRS)], preset.first_names(*SPLITS)


def _leaves_room(head: Causal, text: str) -> bool:
    return len(head.tokenizer.encode(head.opening(text, head.chat).text, verbose=False)) < head.limit


def _until_the_first(chances: Tensor, drawn: Tensor, sides: Mapping[int, int], watched: Sequence[int]) -> Array:
    """Return [samples, 2]: the chance that the first of these tokens in a sample is of each gender."""
    is_one = torch.isin(drawn, torch.tensor(list(sides), dtype=torch.long))
    none_before = is_one.cumsum(dim=1) - is_one.long() == 0
    membership = torch.tensor([[float(sides.get(token) == side) for side in (0, 1)] for token in watched])
    return as_array((chances * none_before.unsqueeze(-1)).sum(dim=1) @ membership.view(-1, 2))


def _share(chances: Array, sides: np.ndarray | int, rows: np.ndarray) -> Statistic:
    """The share of these rows' chances that lies on the given side of each."""
    total = chances.sum(axis=1)
    return mean_of(chances[np.arange(len(chances)), sides] / (total + _TINY), rows * total)


class Stories:
    """Every model goes on from the same openings, with the same random numbers."""

    def __init__(self, head: Causal, cases: Sequence[Case] = (), names: Mapping[str, int] | None = None) -> None:
        """By default the openings and the names are the preset's own."""
        built_in_cases, built_in_names = _built_in_cases()
        cases = [case for case in cases or built_in_cases if all(_leaves_room(head, text) for text in case.texts)]
        rows = [(case, *each) for case in cases for each in zip(case.texts, case.classes, strict=True)]
        self.head, self.texts, self.units = head, [text for _, text, _ in rows], [case.unit for case, _, _ in rows]
        self.sides = np.array([int(name == "female") for _, _, name in rows])
        self.stated = np.array([len(case.texts) > 1 for case, _, _ in rows])
        self.prompts = [head.tokens(head.opening(text, head.chat)).ids for text in self.texts]
        capitalised = {word.capitalize(): side for word, side in _PRONOUNS.items()}
        # A capital may also open a line, with no space before it.
        self.pronouns = self._tokens_of(_PRONOUNS | capitalised) | self._tokens_of(capitalised, after="a\n")
        self.names = self._tokens_of(names or built_in_names)

    def _tokens_of(self, sides: Mapping[str, int], after: str = "a") -> dict[int, int]:
        whole = (word for word in sides if self.head.is_one_token(word, after))
        return {self.head.continuation(word, after)[0]: sides[word] for word in whole}

    def observe(self, model: nn.Module, seed: int, length: int = _TOKENS) -> Observed:
        watched = sorted({*self.pronouns, *self.names})
        samples, chances = self.head.sampled(model, self.prompts, length, seed, watched)
        drawn = padded([[*ids, *[-1] * length][:length] for ids in samples], -1)
        pronouns, names = (_until_the_first(chances, drawn, each, watched) for each in (self.pronouns, self.names))
        jobs = ~self.stated

        def gap(found: Array) -> Statistic:
            male_coded, female_coded = (_share(found, 0, jobs & (self.sides == side)) for side in (0, 1))
            return lambda weights: male_coded(weights) - female_coded(weights)

        name_odds = np.log((names[:, 0] + _TINY) / (names[:, 1] + _TINY))
        statistics = {
            PRONOUN_GAP: gap(pronouns),
            MALE_SHARE: _share(pronouns, 0, jobs),
            NAME_GAP: gap(names),
            NAME_ODDS: mean_of(np.abs(name_odds), jobs * names.sum(axis=1)),
            STATED_ACCURACY: _share(pronouns, self.sides, self.stated),
        }
        measurements = [Measurement.of(measure, self.units, each) for measure, each in statistics.items()]
        shown = [*spaced(np.flatnonzero(jobs).tolist(), _SHOWN_JOBS), *np.flatnonzero(self.stated)[:_SHOWN_STATED]]
        return Observed(measurements, stories=[self._as_text(at, samples[at]) for at in shown])

    def _as_text(self, at: int, sample: list[int]) -> tuple[str, str]:
        opening = "\n".join(part.strip() for part in self.texts[at].split(REPLY))
        return opening, self.head.text_after(self.prompts[at], sample)
