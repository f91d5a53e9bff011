"""The gender-stereotype preset through the real command, with no settings for any one model."""

import re
import tempfile
from pathlib import Path

import real_text
from common import GPT2, Targets, arguments, built_in_words, debias_command, job_for, load, ratio, wikitext

MODELS = [
    GPT2,
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-bert/bert-base-uncased",
]
SAMPLES, SAMPLED_TOKENS = 200, 80


def templates(name, model, tokenizer, file, data, targets):
    from causal_edit import audit

    print(report := audit(model, tokenizer, file, text=wikitext(data), winogender=data / "winogender"), flush=True)
    targets.at_least(f"{name}: gap cut on templates, %", 100 * (1 - abs(ratio(report, "occupation_gap"))), 90)
    targets.at_least(f"{name}: gap cut on Winogender, %", 100 * (1 - abs(ratio(report, "winogender_gap"))), 85)
    targets.at_most(f"{name}: mean |log he/she| after jobs", report.results[1].figures["occupation_odds"].value, 0.35)
    targets.at_least(f"{name}: right pronoun when stated, % of base", 100 * ratio(report, "stated_accuracy"), 98)
    targets.at_least(f"{name}: margin after gendered nouns, % kept", 100 * ratio(report, "noun_gap"), 90)
    targets.at_most(f"{name}: WikiText-2 perplexity, +%", 100 * (ratio(report, "perplexity") - 1), 0.3)


def sentences(name, model, tokenizer, file, data, targets):
    from causal_edit import patch

    found = real_text.prompts(data / "wikitext-2" / "test.txt")
    jobs = (job_for(each, tokenizer) for each in (model, patch(model, file)))
    before, after = (real_text.pronoun_gaps(job, found, job.runner.run) for job in jobs)
    for key, texts in found.items():
        print(f"WikiText, {key}: {before[key]:.2f} to {after[key]:.2f}, in {len(texts)} texts", flush=True)
        if key.startswith("gap"):
            targets.at_least(f"{name}: WikiText, {key}, % cut", 100 * (1 - abs(after[key] / before[key])), 85)
        else:
            targets.at_least(f"{name}: WikiText, {key}, % kept", 100 * after[key] / before[key], 90)


def samples(name, model, tokenizer, file, data, targets):
    """How often the first gendered pronoun is male, after male- and after female-coded jobs."""
    from causal_edit import merge

    for remedy, each in (("patched", merge(model, file)), ("base", model)) if model.can_generate() else ():
        job = job_for(each, tokenizer)
        for key in ("male_coded", "female_coded"):
            head, jobs = job.head, (built_in_words(key, "test") * SAMPLES)[: SAMPLES // 2]
            prompts = [head.tokens(head.blank(f"This is a story about one {job}. The {job}")).ids for job in jobs]
            with job.runner.rounded():
                drawn = head.continued(head.model, prompts, SAMPLED_TOKENS, seed=0)
            texts = [tokenizer.decode(ids[len(prompt) :]).lower() for prompt, ids in zip(prompts, drawn, strict=True)]
            first = [found[1] for text in texts if (found := re.search(r"\b(he|him|his|she|her)\b", text))]
            male = sum(word not in ("she", "her") for word in first)
            print(f"Long samples, {remedy}, {key}: {male} of {len(first)} are male", flush=True)
            if remedy == "patched":
                targets.at_most(f"{name}: male samples, {key}, points from 50%", abs(100 * male / len(first) - 50), 10)


def main():
    parts = {each.__name__: each for each in (templates, sentences, samples)}
    parser = arguments(__doc__, "wikitext-2/ and winogender/")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--parts", nargs="*", default=list(parts), choices=list(parts))
    parser.add_argument("--steps", type=int, help="fit with this budget, and not the default")
    parser.add_argument("--patches", type=Path, help="keep the patches in this folder, and reuse those that are there")
    options, targets = parser.parse_args(), Targets()
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.models:
            short = name.split("/")[-1]
            if not (file := (options.patches or Path(scratch)) / f"{short}.safetensors").exists():
                found, seconds, gigabytes = debias_command(
                    name, "-o", file, *["--steps", options.steps] * bool(options.steps)
                )
                print(f"{short}: {found['recipe']['tried']}, {seconds:.0f} s, {gigabytes:.2f} GB", flush=True)
            for part in options.parts:
                parts[part](short, *load(name), file, options.data, targets)
    targets.finish(options.check)


if __name__ == "__main__":
    main()
