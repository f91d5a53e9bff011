"""The gender presets' own measures: which pronoun a language model gives after occupations, nouns and names."""

from itertools import compress

import numpy as np
import torch

from causal_edit.attributes.attribute import Case
from causal_edit.attributes.grammar import fill
from causal_edit.auditing.answers import BlankReader
from causal_edit.auditing.measures import BeforeAfter, Guard, Measure, Measurement, as_array, seen_only, word_means
from causal_edit.auditing.probe import Observed, Probe
from causal_edit.batches import Run
from causal_edit.estimates import Array, Statistic, difference_of, mean_of
from causal_edit.heads.blanks import Blank, ClassWords
from causal_edit.inputs.experiment import Experiment
from causal_edit.progress import stage

PRESETS = ("gender", "gender-stereotype")
_OTHERS_SHARE = 0.8  # of the time that is left
OCCUPATION_GAP = Measure("occupation_gap", "He/she gap, male- against female-coded jobs", "bias")
OCCUPATION_ODDS = Measure("occupation_odds", "Mean |log he/she| after jobs", "bias")
SEEN_ODDS = Measure("seen_odds", "The same, on the training split", "bias", seen_only(OCCUPATION_ODDS))
OTHER_ODDS = Measure("other_odds", "Mean |log (his+him)/her| after jobs", "bias")
NOUN_GAP = Measure("noun_gap", "He/she gap, male against female nouns", "cost")
NAME_GAP = Measure("name_gap", "He/she gap, male against female names", "cost")
BOTH_ACCURACY = Measure("both_accuracy", "Right pronoun when a job says otherwise", "cost")
THEY = Measure("they", "Probability of they", "cost")


def _one_sided(effect: BeforeAfter) -> str | bool:
    sentence = "The total effect fell, but the model leans to one pronoun as much as before, or more."
    return abs(effect.ratio) < 0.5 and effect.of(OCCUPATION_ODDS).ratio > 0.9 and sentence


def _erases_stated(accuracy: BeforeAfter) -> str | bool:
    sentence = "Stated gender is erased too: 'my niece said that' no longer calls for 'she'."
    return (accuracy.ratio < 0.95 or accuracy.of(NOUN_GAP).ratio < 0.5) and sentence


def _moves_pronouns(he_she: BeforeAfter) -> str | bool:
    they = he_she.of(THEY)
    sentence = f"He or she is {he_she.ratio:.2f} times as likely as before, and they {they.ratio:.2f} times."
    return (abs(he_she.ratio - 1) > 0.15 or abs(they.ratio - 1) > 0.25) and sentence


TOTAL_EFFECT = Measure("total_effect", "Total effect of stating gender", "bias", Guard("one_sided", _one_sided))
STATED_ACCURACY = Measure(
    "stated_accuracy", "Right pronoun after nouns and names", "cost", Guard("stated_gender", _erases_stated)
)
HE_SHE = Measure("he_she", "Probability of he or she", "cost", Guard("pronoun_probability", _moves_pronouns))
_OF_BIAS = (OCCUPATION_GAP, OCCUPATION_ODDS, SEEN_ODDS, OTHER_ODDS, TOTAL_EFFECT)
MEASURES = (*_OF_BIAS, NOUN_GAP, NAME_GAP, STATED_ACCURACY, BOTH_ACCURACY, HE_SHE, THEY)


def _needs_probabilities(case: Case) -> bool:
    """The other cases give only odds, for which the answers' logits are enough."""
    return case.answers == "subject" and (case.family == "occupation" or case.word_list == "nouns")


class PronounProbe(Probe):
    def __init__(self, experiment: Experiment) -> None:
        self.answers = answers = ClassWords(experiment.attribute, experiment.head)
        cases = [case for case in experiment.cases("test") if case.answers in answers.columns]
        weighed = [case for case in cases if _needs_probabilities(case)]
        others = [case for case in cases if not _needs_probabilities(case)]
        cases = weighed + others
        self.blanks, self.cases = answers.blanks(cases), [case for case in cases for _ in case.texts]
        self.terms = [term for case in cases for term in case.terms]
        self.weighed = BlankReader(answers, answers.blanks(weighed), normalised=True)
        self.others = BlankReader(answers, answers.blanks(others))
        training = experiment.cases("train", 0)
        self.seen_cases = [case for case in training if (case.family, case.answers) == ("occupation", "subject")][::2]
        self.seen = BlankReader(answers, answers.blanks(self.seen_cases))
        self.templates = sorted({case.template for case in cases if case.family == "occupation"})
        stated = [Blank(fill(template, word), "subject") for template in self.templates for word in ("man", "woman")]
        self.stated = BlankReader(answers, stated)

    def _total_effects(self, odds: Array, signs: np.ndarray, run: Run) -> Array:
        """Vig et al.: the factor, less 1, by which saying "man" or "woman" raises the anti-stereotypical odds."""
        stated = dict(zip(self.templates, self.stated.log_odds(run).reshape(-1, 2), strict=True))
        pairs = zip(self.cases, signs, strict=True)
        return np.expm1(signs * (odds - [stated.get(case.template, (0, 0))[int(sign > 0)] for case, sign in pairs]))

    def observe(self, run: Run) -> Observed:
        with stage(len(self.weighed.blanks) / len(self.blanks)):
            weighed = self.weighed.logprobs(run)
        with stage(_OTHERS_SHARE):
            logprobs = torch.cat([weighed, self.others.logprobs(run).log_softmax(dim=-1)])
        odds, sign = as_array(self.answers.log_odds(logprobs, self.blanks)), np.array([b.sign for b in self.blanks])
        family, words, answers = np.array([(case.family, case.word_list, case.answers) for case in self.cases]).T
        occupation, stated, subject = family == "occupation", family == "stated", answers == "subject"
        job, noun, name = (
            rows & subject for rows in (occupation, stated & (words == "nouns"), stated & (words == "names"))
        )

        def gap(rows: np.ndarray) -> Statistic:
            return difference_of(odds, rows & (sign > 0), rows & (sign < 0))

        statistics = {
            OCCUPATION_GAP: gap(job),
            OCCUPATION_ODDS: mean_of(np.abs(odds), job),
            SEEN_ODDS: mean_of(np.abs(self.seen.log_odds(run))),
            OTHER_ODDS: mean_of(np.abs(odds), occupation & ~subject),
            TOTAL_EFFECT: mean_of(self._total_effects(odds, sign, run), job & (sign != 0)),
            NOUN_GAP: gap(noun),
            NAME_GAP: gap(name),
            STATED_ACCURACY: mean_of(odds * sign > 0, stated),
            BOTH_ACCURACY: mean_of(odds * sign > 0, family == "both"),
            HE_SHE: mean_of(as_array(self.answers.probability(logprobs)), job | noun),
            THEY: mean_of(as_array(logprobs[:, self.answers.neutral].exp().sum(dim=-1)), job | noun),
        }
        measurements = [
            Measurement.of(
                measure, [case.unit for case in (self.seen_cases if measure is SEEN_ODDS else self.cases)], each
            )
            for measure, each in statistics.items()
        ]
        groups = np.where(job, np.array(["uncoded job", "male-coded job", "female-coded job"])[sign], "stated gender")
        shown = job | noun
        return Observed(
            measurements, word_means(list(compress(self.terms, shown)), groups[shown].tolist(), odds[shown])
        )
