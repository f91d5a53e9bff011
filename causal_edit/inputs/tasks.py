"""An experiment's cases as a task for interchanges: each text should come to give its partner's output."""

import random

from causal_edit.alignment.task import Task, both_ways
from causal_edit.attributes.attribute import Case
from causal_edit.batches import spaced
from causal_edit.inputs.experiment import Experiment
from causal_edit.splits import SPLITS, Split

# The search at each layer runs on these, so they are capped.
_MOST_TEXTS = {"train": 320, "validation": 106, "test": 320}
_MOST_PAIRS_OF_BLANKS = {"train": 96, "validation": 32, "test": 40}


def _paired_cases(experiment: Experiment, split: Split, scale: float) -> list[Case]:
    if experiment.goal == "balanced":
        main_answers = next(iter(experiment.attribute.answers))
        cases = experiment.cases(split, 0)
        paired = [case for case in cases if len(case.texts) > 1 and case.answers == main_answers]
        return random.Random(0).sample(paired, min(len(paired), _MOST_PAIRS_OF_BLANKS[split]))
    cases = experiment.cases(split, scale)
    sample = spaced(cases, max(2, _MOST_TEXTS[split] // len(cases[0].texts)))
    return [case for case, _ in experiment.head.encodable(sample)]


def counterfactual_task(experiment: Experiment, scale: float = 1.0) -> Task:
    attribute, head = experiment.attribute, experiment.head
    splits = {
        split: [
            example
            for case in _paired_cases(experiment, split, scale)
            for example in both_ways(attribute.name, case.classes, head.case_texts(case), case.unit)
        ]
        for split in SPLITS
    }
    answers = tuple(head.targets) if len(head.targets) > 1 else None
    if experiment.goal == "balanced":
        answers = tuple(words[0] for words in next(iter(attribute.answers.values())))
    return Task(splits, (attribute.name,), "model", head.tokenizer, answers)
