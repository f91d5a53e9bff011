"""Each term of a loss objects to the one fault that it is there for. A whole fit would hide that among the others."""

import pytest
import rigged
import torch
from rigged import ASSUMED, STATED

from causal_edit import Clamp, Site
from causal_edit.jobs.job import Job
from causal_edit.jobs.request import Request
from causal_edit.jobs.settings import Settings


def job_for(model, tokenizer):
    return Job(model, tokenizer, Request(Settings(steps=4, keep=["the river flows south"])))


@pytest.fixture(scope="module")
def balance(tokenizer):
    return job_for(rigged.language_model(tokenizer), tokenizer)


def losses(job, kept=None, shift=None):
    """One loss of each kind, with each dimension in `kept` scaled by its share, and `shift` added to the output."""
    axes = torch.eye(16)
    edits = [
        Clamp(Site(1), axes[:, [dimension]], (1 - share) * axes[[dimension]], torch.zeros(1))
        for dimension, share in (kept or {}).items()
    ]

    def run(batch):
        output = job.runner.run(batch, edits)
        return output if shift is None else output + shift(batch, output)

    return [float(part[len(part) // 2](run)) for part in job.objective.losses()]


def on_words(tokenizer, text, amount):
    return lambda batch, _: amount * torch.isin(batch.vocabulary, torch.tensor(tokenizer.encode(text)))


def test_an_edit_that_removes_only_the_assumption_costs_almost_nothing(balance):
    assert losses(balance, {ASSUMED: 0.0})[0] < 0.03 * losses(balance)[0]
    assert losses(balance)[2:] == pytest.approx([0, 0], abs=1e-3)


def test_leaning_to_one_answer_costs_its_squared_log_odds(balance, tokenizer):
    assert losses(balance, {ASSUMED: 0.0}, on_words(tokenizer, "he his him", 1.0))[0] > 1


def test_a_trace_of_the_old_preference_costs_far_more_than_its_size(balance):
    objective = balance.objective
    prompts = objective._prompts("train")[0]
    prompts = prompts[len(prompts) // 2]
    size = objective.answers.log_odds(prompts.anchor.before, prompts.blanks).square().mean()
    assert losses(balance)[0] > 5 * size


def test_a_stated_margin_is_held_a_little_above_the_old_one(balance):
    smaller, same, above, far = (losses(balance, {STATED: share})[1] for share in (0.8, 1.0, 1.03, 1.4))
    assert above < same < smaller / 3 and above < far / 3


@pytest.mark.parametrize("kind", [0, 1], ids=["assumed", "stated"])
@pytest.mark.parametrize(("words", "least"), [("they", 0.9), ("he she his him her", 0.01)])
def test_moving_probability_between_kinds_of_word_costs(balance, tokenizer, kind, words, least):
    edit = {ASSUMED: 0.0} if kind == 0 else None
    assert losses(balance, edit, on_words(tokenizer, words, 1.0))[kind] - losses(balance, edit)[kind] > least


def test_a_change_on_ordinary_and_on_given_text_costs(balance, tokenizer):
    assert min(losses(balance, None, lambda _, output: torch.arange(output.shape[-1]) % 2)[2:]) > 1


def test_equality_costs_the_gap_that_is_left_and_any_shift(tokenizer):
    job = job_for(rigged.scorer(tokenizer), tokenizer)
    whole, half, none = (losses(job, {STATED: share})[0] for share in (1.0, 0.5, 0.0))
    assert half == pytest.approx(whole / 2, rel=0.1) and none < 0.1 * whole
    shifted = losses(job, {STATED: 0.0}, lambda *_: 1.0)
    assert shifted[0] > none + 1 and min(shifted[1:]) > 1
