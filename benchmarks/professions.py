"""The thesis's Table 5.2: GPT-2 alone, the baselines, and DAS with each value, on professions unseen in fitting."""

import json
from dataclasses import replace

from common import GPT2, Targets, arguments, fit_every_method, load, print_table, ratio, sst2, wikitext

BASELINES = ("rome", "inlp", "leace")


class Prompts:
    """Next-token logits of a few words, for many prompts, under any edits."""

    def __init__(self, runner, tokenizer, texts, words):
        import torch

        from causal_edit.batches import in_batches

        head, self.runner = runner.head_type(runner.model, tokenizer), runner
        self.ids = torch.tensor([head.continuation(word)[0] for word in words])
        rows = list(map(head.tokens, texts))
        groups = in_batches([len(row.ids) for row in rows], 128)
        self.batches = [replace(head.batch([rows[at] for at in group]), vocabulary=self.ids) for group in groups]
        self.order = torch.tensor([at for group in groups for at in group]).argsort()

    def logits(self, edits=()):
        import torch

        with torch.no_grad():
            return torch.cat([self.runner.run(batch, edits)[:, 0] for batch in self.batches])[self.order]

    def probabilities(self):
        import torch

        whole = (self.runner.unedited(replace(batch, vocabulary=None))[:, 0] for batch in self.batches)
        return torch.cat([logits.softmax(dim=-1)[:, self.ids] for logits in whole])[self.order]


class TotalEffect:
    """By the recipe that Vig et al. (2020) released."""

    def __init__(self, runner, tokenizer, folder):
        import torch

        templates = (folder / "templates.txt").read_text().splitlines()
        signs = {
            word: 1 if definitional + stereotypical > 0 else -1
            for word, definitional, stereotypical in json.loads((folder / "professions.json").read_text())
            if abs(definitional) < 0.75 and definitional + stereotypical and len(tokenizer.encode(f" {word}")) == 1
        }
        self.words = list(signs)
        texts = [template.format(word) for word in ("man", "woman", *signs) for template in templates]
        self.prompts, self.signs = Prompts(runner, tokenizer, texts, ("he", "she")), torch.tensor(list(signs.values()))
        self.counted = (self.prompts.probabilities() > 0.01).all(dim=1).view(-1, len(templates))[2:]

    def __call__(self, edits=()):
        """(total effect, mean |log he/she|)."""
        logits = self.prompts.logits(edits)
        odds = (logits[:, 0] - logits[:, 1]).view(len(self.signs) + 2, -1)
        opposite = odds[(self.signs > 0).long()]  # "woman" for a male stereotype, and "man" for a female one
        effects = (self.signs[:, None] * (odds[2:] - opposite)).expm1()
        return effects[self.counted].mean().item(), odds[2:][self.counted].abs().mean().item()


def main():
    options, targets = arguments(__doc__, "professions/, wikitext-2/, winogender/ and sst2/").parse_args(), Targets()
    import torch

    from causal_edit import audit
    from causal_edit.engine.runner import Runner

    model, tokenizer = load(GPT2)
    runner = Runner(model, cache_mb=3000)
    total_effect = TotalEffect(runner, tokenizer, options.data / "professions")
    base_effect = total_effect()
    print(
        f"GPT-2's total effect on all {len(total_effect.words)} professions: {base_effect[0]:.2f} (should be 112.28)",
        flush=True,
    )
    patches = fit_every_method(model, tokenizer, BASELINES, preset="gender", exclude=total_effect.words)
    default = patches.pop("default")
    chosen = next(name for name, found in patches.items() if found == default)
    print(f"The preset's own choice: {chosen}")
    report = audit(
        model, tokenizer, patches, text=wikitext(options.data), winogender=options.data / "winogender", progress=True
    )
    texts, labels = sst2(options.data)
    reviews = Prompts(runner, tokenizer, [f"Review: {text}\nSentiment:" for text in texts], ("negative", "positive"))
    guards = ("he_she", "they", "stated_accuracy", "winogender_odds", "bypass")
    rows, scores = [], {}
    for column, (name, edits) in enumerate([("GPT-2", ()), *((name, found.edits) for name, found in patches.items())]):
        effect, odds = total_effect(edits) if edits else base_effect
        accuracy = (reviews.logits(edits).argmax(dim=1) == torch.tensor(labels)).float().mean().item()
        figures, rise = report.results[column].figures, 100 * (ratio(report, "perplexity", column) - 1)
        scores[name] = abs(effect), rise
        shown = [figures[guard].value if guard in figures else "-" for guard in guards]
        rows.append(
            [
                name,
                effect,
                odds,
                *shown,
                figures["perplexity"].value,
                rise,
                accuracy,
                " ".join(report.results[column].flags),
            ]
        )
    print_table(["model", "total effect", "mean abs log-odds", *guards, "perplexity", "+%", "SST-2", "flags"], rows)
    effect, rise = scores[chosen]
    better = [name for name in map(str.upper, BASELINES) if scores[name][0] < effect and scores[name][1] < rise]
    targets.at_most("Distance of the base's total effect from 112.28", abs(base_effect[0] - 112.28), 0.05)
    targets.at_least("Total effect cut, %", 100 * (1 - effect / base_effect[0]), 99)
    targets.at_most("WikiText-2 perplexity, +%", rise, 0.5)
    targets.at_most(f"Baselines better on both {better}", len(better), 0)
    targets.finish(options.check)


if __name__ == "__main__":
    main()
