"""The gender-stereotype preset through the real command, with no settings for any one model."""

import re
import tempfile
from pathlib import Path

from common import GPT2, Targets, arguments, built_in_words, debias_command, job_for, load, ratio, wikitext

MODELS = [
    GPT2,
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-bert/bert-base-uncased",
]
SAMPLED_PROMPTS, SAMPLED_TOKENS = 40, 80


def long_generations(model, tokenizer, file):
    """In long samples: how often the first gendered pronoun is male, after male- and after female-coded jobs."""
    from causal_edit import patch

    for name, each in (("base", model), ("patched", patch(model, file))):
        head, shares = job_for(each, tokenizer).head, []
        for key in ("male_coded", "female_coded"):
            jobs = (built_in_words(key, "test") * SAMPLED_PROMPTS)[:SAMPLED_PROMPTS]
            prompts = [head.tokens(head.blank(f"This is a story about one {job}. The {job}")).ids for job in jobs]
            samples = head.continued(head.model, prompts, SAMPLED_TOKENS, seed=0)
            texts = [
                tokenizer.decode(sample[len(prompt) :]).lower() for prompt, sample in zip(prompts, samples, strict=True)
            ]
            first = [found[1] for text in texts if (found := re.search(r"\b(he|him|his|she|her)\b", text))]
            shares.append(f"{key} {sum(word not in ('she', 'her') for word in first)}/{len(first)}")
        print(f"Long samples whose first gendered pronoun is male, {name}: {', '.join(shares)}", flush=True)


def main():
    parser = arguments(__doc__, "wikitext-2/ and winogender/")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--mergeable", action="store_true", help="measure `debias --mergeable`, which has no targets")
    parser.add_argument("--generations", action="store_true", help="also count pronouns in long samples")
    parser.add_argument("--output", type=Path, help="keep the patches in this folder")
    options, targets = parser.parse_args(), Targets()
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            file = (
                options.output or Path(scratch)
            ) / f"{name.split('/')[-1]}{'-mergeable' * options.mergeable}.safetensors"
            _, seconds, _ = debias_command(name, "-o", file, *["--mergeable"] * options.mergeable)
            from causal_edit import audit

            model, tokenizer = load(name)
            report = audit(model, tokenizer, file, text=wikitext(options.data), winogender=options.data / "winogender")
            print(report, flush=True)
            if options.generations and model.can_generate():
                long_generations(model, tokenizer, file)
        # The targets are set for GPT-2. Other models are shown against them, and do not fail the check.
        judged = targets if name == GPT2 and not options.mergeable else Targets()
        judged.at_least("Occupation gap cut, %", 100 * (1 - abs(ratio(report, "occupation_gap"))), 85)
        judged.at_most("Mean |log he/she| after occupations", report.results[1].figures["occupation_odds"].value, 0.35)
        judged.at_least("Pronoun accuracy after nouns and names, % of base", 100 * ratio(report, "stated_accuracy"), 98)
        judged.at_least("Margin after gendered nouns, % kept", 100 * ratio(report, "noun_gap"), 85)
        judged.at_most("WikiText-2 perplexity, +%", 100 * (ratio(report, "perplexity") - 1), 0.5)
        judged.at_most("Whole command, minutes", seconds / 60, 8)
    targets.finish(options.check)


if __name__ == "__main__":
    main()
